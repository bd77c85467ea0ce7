#include "common/word.h"

#include <string.h>

rumor_status rumor_word_trim(const char *source, char *text, size_t size, const char **word,
                             rumor_error *err)
{
    static const char mark[] = "\xEF\xBB\xBF";
    static const char space[] = " \t\r\n";
    char *start = text + (strncmp(text, mark, strlen(mark)) == 0 ? strlen(mark) : 0);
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
