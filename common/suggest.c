#include "common/suggest.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/macros.h"
#include "common/utf8.h"

enum { LONGEST_WORD = 64, MOST_LISTED = 24 };

/* Lower case and without separators, so that `weight-decay` is nearest to `weightDecay`. */
static size_t fold(const char *word, char folded[static LONGEST_WORD])
{
    size_t length = 0;
    for (; *word && length < LONGEST_WORD; word++) {
        if (!strchr("_- ", *word)) {
            folded[length++] = (char)tolower((unsigned char)*word);
        }
    }
    return length;
}

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    unsigned char cost[LONGEST_WORD + 1][LONGEST_WORD + 1] = {{0}};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = (unsigned char)(i + j);
                continue;
            }
            int best = RUMOR_MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
            best = RUMOR_MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                best = RUMOR_MIN(best, cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[a_length][b_length];
}

/* SIZE_MAX when `known` is no plausible reading of `word`. */
static size_t unlikeness(const char *word, const char *known)
{
    char a[LONGEST_WORD];
    char b[LONGEST_WORD];
    size_t a_length = fold(word, a);
    size_t b_length = fold(known, b);
    size_t distance = edit_distance(a, a_length, b, b_length);
    size_t shared = RUMOR_MIN(a_length, b_length);
    bool same_start = shared >= 3 && memcmp(a, b, shared) == 0;
    return same_start || 2 * distance <= RUMOR_MAX(a_length, b_length) ? distance : SIZE_MAX;
}

static const char *name_at(const void *rows, size_t stride, size_t index)
{
    return *(const char *const *)((const char *)rows + index * stride);
}

/* How much of `word` to quote: all of a short one, and whole characters of a long one. */
static int quoted_length(const char *word)
{
    return (int)rumor_utf8_character_start(word, strnlen(word, LONGEST_WORD));
}

rumor_status rumor_choose(const char *path, const char *what, const char *word, const void *rows,
                          size_t count, size_t stride, size_t *index, rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(word, name_at(rows, stride, i)) == 0) {
            *index = i;
            return RUMOR_OK;
        }
    }
    const char *nearest = NULL;
    size_t least = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        size_t distance = unlikeness(word, name_at(rows, stride, i));
        if (distance < least) {
            least = distance;
            nearest = name_at(rows, stride, i);
        }
    }
    rumor_error said;
    rumor_error_set(&said, RUMOR_INVALID, "%s%sunknown %s '%.*s'", path, *path ? ": " : "", what,
                    quoted_length(word), word);
    if (nearest) {
        rumor_error_set(&said, RUMOR_INVALID, "%s; did you mean '%s'?", said.message, nearest);
    }
    for (size_t i = 0; count <= MOST_LISTED && i < count; i++) {
        const char *opening = nearest ? " Choose from " : "; choose from ";
        rumor_error_set(&said, RUMOR_INVALID, "%s%s%s", said.message, i == 0 ? opening : ", ",
                        name_at(rows, stride, i));
    }
    return rumor_fail(err, RUMOR_INVALID, "%s", said.message);
}
