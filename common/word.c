#include "common/word.h"

#include <string.h>

#include "common/utf8.h"

rumor_status rumor_word_trim(const char *source, char *text, size_t size, const char **word,
                             rumor_error *err)
{
    static const char space[] = " \t\r\n";
    char *start = text + rumor_utf8_mark_size(text, size);
    start += strspn(start, space);
    char *end = start;
    while (*end > ' ' && *end <= '~') {
        end++;
    }
    if (end == start || end + strspn(end, space) != text + size) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s must hold one token of printable ASCII without spaces", source);
    }
    *end = '\0';
    *word = start;
    return RUMOR_OK;
}
