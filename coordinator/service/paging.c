#include "coordinator/service/paging.h"

#include <stdlib.h>
#include <string.h>

enum { LARGEST_PAGE = 1000 };

uint32_t rumor_page_size(uint32_t asked)
{
    return asked == 0 || asked > LARGEST_PAGE ? LARGEST_PAGE : asked;
}

rumor_status rumor_page_token_read(const char *token, int64_t *number, rumor_error *err)
{
    if (token[strspn(token, "0123456789")] != '\0') {
        return rumor_fail(err, RUMOR_INVALID, "pageToken: '%s' is no nextPageToken of this list",
                          token);
    }
    if (token[0]) {
        *number = strtoll(token, NULL, 10);
    }
    return RUMOR_OK;
}

rumor_status rumor_page_token_write(rumor_arena *arena, uint32_t number, char **token,
                                    rumor_error *err)
{
    *token = rumor_arena_printf(arena, "%u", number);
    return *token ? RUMOR_OK : rumor_fail_memory(err, "a page token");
}
