#include "common/utf8.h"

#include <jansson.h>
#include <string.h>

bool rumor_utf8_is_valid(const char *text, size_t size)
{
    json_auto_t *checked = json_stringn(text, size);
    return checked != NULL;
}

size_t rumor_utf8_character_start(const char *text, size_t offset)
{
    while (offset > 0 && ((unsigned char)text[offset] & 0xC0U) == 0x80U) {
        offset--;
    }
    return offset;
}

size_t rumor_utf8_mark_size(const char *text, size_t size)
{
    static const char mark[] = "\xEF\xBB\xBF";
    return size >= strlen(mark) && memcmp(text, mark, strlen(mark)) == 0 ? strlen(mark) : 0;
}

void rumor_utf8_keep_ascii(char *text)
{
    for (; *text; text++) {
        if ((unsigned char)*text >= 0x80U) {
            *text = '?';
        }
    }
}

bool rumor_utf8_starts_with_c1(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    return bytes[0] == 0xC2 && bytes[1] >= 0x80 && bytes[1] <= 0x9F;
}
