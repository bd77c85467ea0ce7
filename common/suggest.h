/* Refusing an unknown word with the nearest known one. */
#ifndef RUMOR_COMMON_SUGGEST_H
#define RUMOR_COMMON_SUGGEST_H

#include <stddef.h>

#include "common/error.h"

/* Find `word` in a table of `count` rows, `stride` bytes apart, that each start with a
 * `const char *`. Otherwise fail with "PATH: unknown WHAT 'word'; did you mean 'x'? ...".
 * An empty `path` is left out. */
rumor_status rumor_choose(const char *path, const char *what, const char *word, const void *rows,
                          size_t count, size_t stride, size_t *index, rumor_error *err);

#define RUMOR_CHOOSE(path, what, word, rows, index, err)                                           \
    rumor_choose(path, what, word, rows, sizeof(rows) / sizeof *(rows), sizeof *(rows), index, err)

#endif
