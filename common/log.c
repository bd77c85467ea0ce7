#include "common/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "common/utf8.h"

static _Atomic rumor_log_level lowest_level = RUMOR_LOG_INFO;

void rumor_log_set_level(rumor_log_level level)
{
    lowest_level = level;
}

void rumor_log_scrub(char *text)
{
    for (; *text; text++) {
        if ((unsigned char)*text < ' ' || *text == '\x7F') {
            *text = '?';
        } else if (rumor_utf8_starts_with_c1(text)) {
            text[0] = text[1] = '?';
        }
    }
}

void rumor_log(rumor_log_level level, const char *format, ...)
{
    static const char *const names[] = {"debug", "info", "warning", "error"};
    if (level < lowest_level) {
        return;
    }
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    rumor_log_scrub(message);

    struct timespec now;
    struct tm utc;
    char stamp[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    fprintf(stderr, "%s.%03ldZ %s %s\n", stamp, now.tv_nsec / 1000000, names[level], message);
}
