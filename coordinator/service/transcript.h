/* Turning what a process printed into text that is safe to store and show, and reading it. */
#ifndef RUMOR_COORDINATOR_SERVICE_TRANSCRIPT_H
#define RUMOR_COORDINATOR_SERVICE_TRANSCRIPT_H

#include "common/arena.h"

/* UTF-8 with the same newlines, no longer than the bytes, and with no other control character but
 * tabs. Terminal escapes are left out, and other bytes become '?'. NULL when memory runs out. */
char *rumor_transcript_clean(rumor_arena *arena, const char *bytes, size_t size);

/* Overwrite a random secret with '*', also where a cut or a line break left only a piece of it. */
void rumor_transcript_hide(char *text, const char *secret);

/* The end of a text that has at most `most` bytes, from the start of a line if there is one. */
const char *rumor_transcript_end(const char *text, size_t most);

/* Part of one line of a text. */
typedef struct {
    const char *start;
    int length;
} rumor_excerpt;

/* The last line that is not blank, or an empty one. */
rumor_excerpt rumor_transcript_last_line(const char *text);
/* Such as "KeyError: 'x'", if the text ends in a traceback of Python's; else empty. */
rumor_excerpt rumor_transcript_exception(const char *text);

#endif
