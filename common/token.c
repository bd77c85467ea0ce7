#include "common/token.h"

#include <stdlib.h>
#include <string.h>

#include "common/files.h"
#include "common/utf8.h"

/* A file may hold a NUL before its `size`, which is refused. */
static rumor_status trim(rumor_arena *arena, const char *source, const char *text, size_t size,
                         const char **token, rumor_error *err)
{
    static const char space[] = " \t\r\n";
    const char *start = text + rumor_utf8_mark_size(text, size);
    start += strspn(start, space);
    const char *end = start;
    while (*end > ' ' && *end <= '~') {
        end++;
    }
    if (end == start || end + strspn(end, space) != text + size) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s must hold one token of printable ASCII without spaces", source);
    }
    *token = rumor_arena_printf(arena, "%.*s", (int)(end - start), start);
    return *token ? RUMOR_OK : rumor_fail_memory(err, "a token");
}

rumor_status rumor_token_copy(rumor_arena *arena, const char *source, const char *text,
                              const char **token, rumor_error *err)
{
    return trim(arena, source, text, strlen(text), token, err);
}

rumor_status rumor_token_read(rumor_arena *arena, const char *path, size_t limit,
                              const char **token, rumor_error *err)
{
    char *text;
    size_t size;
    RUMOR_TRY(rumor_file_read(path, limit, &text, &size, err));
    rumor_status status = trim(arena, path, text, size, token, err);
    free(text);
    return status;
}
