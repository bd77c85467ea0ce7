/* Small macros that C lacks. They may evaluate an argument twice. */
#ifndef RUMOR_COMMON_MACROS_H
#define RUMOR_COMMON_MACROS_H

#define RUMOR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RUMOR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RUMOR_MAX(a, b) ((a) > (b) ? (a) : (b))

#endif
