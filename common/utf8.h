/* Checking, cutting and mending UTF-8 text. */
#ifndef RUMOR_COMMON_UTF8_H
#define RUMOR_COMMON_UTF8_H

#include <stdbool.h>
#include <stddef.h>

/* Whether JSON can carry the text. */
bool rumor_utf8_is_valid(const char *text, size_t size);

/* Where the character that holds text[offset] starts, which is a safe place to cut. */
size_t rumor_utf8_character_start(const char *text, size_t offset);

/* The size of the byte order mark that the text starts with, or 0. */
size_t rumor_utf8_mark_size(const char *text, size_t size);

/* Whether the text starts with one of U+0080 to U+009F, which terminals obey as they do escapes.
 * They are two bytes long. */
bool rumor_utf8_starts_with_c1(const char *text);

/* Turn every byte outside ASCII into '?', for text that may not be valid. */
void rumor_utf8_keep_ascii(char *text);

#endif
