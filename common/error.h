/* Filling and passing on a rumor_error. */
#ifndef RUMOR_COMMON_ERROR_H
#define RUMOR_COMMON_ERROR_H

#include <rumor/status.h>

void rumor_error_set(rumor_error *err, rumor_status code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Put "context: " before the message that `err` already holds. */
void rumor_error_prefix(rumor_error *err, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Macros, so that static analysis sees the status. They evaluate `code` twice. */
#define rumor_fail(err, code, ...) (rumor_error_set((err), (code), __VA_ARGS__), (code))
#define rumor_fail_within(err, code, ...) (rumor_error_prefix((err), __VA_ARGS__), (code))
#define rumor_fail_memory(err, what) rumor_fail((err), RUMOR_NO_MEMORY, "cannot allocate %s", what)

/* Return a failure to the caller. Only for functions with nothing to release. */
#define RUMOR_TRY(call)                                                                            \
    do {                                                                                           \
        rumor_status tried = (call);                                                               \
        if (tried != RUMOR_OK) {                                                                   \
            return tried;                                                                          \
        }                                                                                          \
    } while (0)

#endif
