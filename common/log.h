/* Log lines on standard error. For the programs: the library never prints. */
#ifndef RUMOR_COMMON_LOG_H
#define RUMOR_COMMON_LOG_H

typedef enum {
    RUMOR_LOG_DEBUG,
    RUMOR_LOG_INFO,
    RUMOR_LOG_WARNING,
    RUMOR_LOG_ERROR,
} rumor_log_level;

/* Lines below `level` are dropped. At first that is RUMOR_LOG_INFO. */
void rumor_log_set_level(rumor_log_level level);

/* One whole line with the time in UTC and the level, from any thread. Control characters become
 * '?', so that a user's text cannot forge a line. */
void rumor_log(rumor_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Replace control characters in place, for text from elsewhere that goes to a terminal. */
void rumor_log_scrub(char *text);

#endif
