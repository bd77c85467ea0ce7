#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/macros.h"
#include "common/utf8.h"

void rumor_error_set(rumor_error *err, rumor_status code, const char *format, ...)
{
    if (!err) {
        return;
    }
    /* Formatted apart, since an argument may be err->message itself. */
    rumor_error fresh = {.code = code};
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof fresh.message) {
        /* Its last character may be incomplete, which JSON would refuse. */
        fresh.message[rumor_utf8_character_start(fresh.message, sizeof fresh.message - 2)] = '\0';
    }
    *err = fresh;
}

void rumor_error_prefix(rumor_error *err, const char *format, ...)
{
    if (!err) {
        return;
    }
    char context[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    rumor_error_set(err, err->code, "%s: %s", context, err->message);
}

const char *rumor_status_name(rumor_status status)
{
    static const char *const names[] = {
        [RUMOR_OK] = "ok",
        [RUMOR_INVALID] = "invalid",
        [RUMOR_NO_MEMORY] = "no_memory",
        [RUMOR_NOT_FOUND] = "not_found",
        [RUMOR_EXISTS] = "exists",
        [RUMOR_PRECONDITION] = "precondition",
        [RUMOR_UNAUTHENTICATED] = "unauthenticated",
        [RUMOR_DENIED] = "denied",
        [RUMOR_EXHAUSTED] = "exhausted",
        [RUMOR_UNAVAILABLE] = "unavailable",
        [RUMOR_TIMEOUT] = "timeout",
        [RUMOR_ABORTED] = "aborted",
        [RUMOR_UNIMPLEMENTED] = "unimplemented",
        [RUMOR_INTERNAL] = "internal",
        [RUMOR_IO] = "io",
        [RUMOR_DEVICE] = "device",
        [RUMOR_INTERRUPTED] = "interrupted",
        [RUMOR_ENDED] = "ended",
        [RUMOR_CANCELLED] = "cancelled",
    };
    return (size_t)status < RUMOR_COUNT(names) ? names[status] : "unknown";
}
