#include "coordinator/service/transcript.h"

#include <string.h>

#include "common/utf8.h"

enum {
    SHORTEST_HIDDEN_BYTES = 8,
    /* After an exception come the rest of its message, and what is printed on the way out. */
    MOST_LINES_AFTER_EXCEPTION = 20,
};

static const char *skip_range(const char *next, const char *end, char low, char high)
{
    while (next < end && *next >= low && *next <= high) {
        next++;
    }
    return next;
}

/* `next` follows the ESC. The forms are those of ECMA-48. */
static const char *skip_escape(const char *next, const char *end)
{
    if (next < end && *next == ']') {
        while (next < end && *next != '\a' && *next != '\033' && *next != '\n') {
            next++;
        }
        return next;
    }
    bool is_sequence = next < end && *next == '[';
    next = is_sequence ? skip_range(next + 1, end, ' ', '?') : skip_range(next, end, ' ', '/');
    return next < end && *next >= '0' && *next <= '~' ? next + 1 : next;
}

/* 0 for a control character, or for a byte that starts no character. */
static size_t printable_size(const char *next, const char *end)
{
    unsigned char first = (unsigned char)*next;
    if (first < 0x80) {
        return (first >= ' ' && first != 0x7F) || first == '\n' || first == '\t';
    }
    size_t size = first >= 0xF0 ? 4 : first >= 0xE0 ? 3 : 2;
    bool is_whole = size <= (size_t)(end - next) && rumor_utf8_is_valid(next, size);
    return is_whole && !rumor_utf8_starts_with_c1(next) ? size : 0;
}

char *rumor_transcript_clean(rumor_arena *arena, const char *bytes, size_t size)
{
    char *text = RUMOR_NEW(arena, char, size + 1);
    if (!text || size == 0) {
        return text;
    }
    size_t length = 0;
    for (const char *next = bytes, *end = bytes + size; next < end;) {
        size_t taken = printable_size(next, end);
        memcpy(text + length, next, taken);
        length += taken;
        next += taken;
        if (taken > 0) {
            continue;
        }
        char control = *next++;
        if (control == '\033') {
            next = skip_escape(next, end);
        } else if (control == '\b' && length > 0 && text[length - 1] != '\n') {
            length = rumor_utf8_character_start(text, length - 1);
        } else if (control != '\b' && control != '\a' && control != '\r') {
            text[length++] = '?';
        }
    }
    text[length] = '\0';
    return text;
}

void rumor_transcript_hide(char *text, const char *secret)
{
    for (char *next = text; *next;) {
        size_t longest = 0;
        for (const char *from = strchr(secret, *next); from; from = strchr(from + 1, *next)) {
            size_t same = 1;
            while (from[same] && from[same] == next[same]) {
                same++;
            }
            longest = same > longest ? same : longest;
        }
        if (longest >= SHORTEST_HIDDEN_BYTES) {
            memset(next, '*', longest);
        }
        next++;
    }
}

const char *rumor_transcript_end(const char *text, size_t most)
{
    size_t length = strlen(text);
    if (length <= most) {
        return text;
    }
    size_t cut = length - most;
    const char *newline = memchr(text + cut - 1, '\n', most);
    while (rumor_utf8_character_start(text, cut) != cut) {
        cut++;
    }
    return newline ? newline + 1 : text + cut;
}

rumor_excerpt rumor_transcript_last_line(const char *text)
{
    size_t length = strlen(text);
    while (length > 0 && strchr(" \t\n", text[length - 1])) {
        length--;
    }
    const char *newline = memrchr(text, '\n', length);
    const char *start = newline ? newline + 1 : text;
    return (rumor_excerpt){start, (int)(text + length - start)};
}

/* PyTorch puts such as "[rank3]: " before each line of a traceback. */
static const char *skip_label(const char *line)
{
    if (strncmp(line, "[rank", 5) != 0) {
        return line;
    }
    const char *after = line + 5 + strspn(line + 5, "0123456789");
    return strncmp(after, "]: ", 3) == 0 ? after + 3 : line;
}

rumor_excerpt rumor_transcript_exception(const char *text)
{
    rumor_excerpt found = {text, 0};
    size_t lines_after = 0;
    bool is_in_frames = false;
    for (const char *line = text; *line;) {
        line = skip_label(line);
        size_t length = strcspn(line, "\n");
        if (strncmp(line, "  File \"", 8) == 0) {
            is_in_frames = true;
        } else if (is_in_frames && length > 0 && *line != ' ') {
            found = (rumor_excerpt){line, (int)length};
            lines_after = 0;
            is_in_frames = false;
        } else {
            lines_after++;
        }
        line += length + (line[length] == '\n');
    }
    return lines_after <= MOST_LINES_AFTER_EXCEPTION ? found : (rumor_excerpt){text, 0};
}
