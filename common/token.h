/* A token or a name that someone has put in a file or a variable. */
#ifndef RUMOR_COMMON_TOKEN_H
#define RUMOR_COMMON_TOKEN_H

#include <stddef.h>

#include "common/arena.h"
#include "common/error.h"

/* A copy without what an editor or `echo` puts around it. `source` starts the error. */
rumor_status rumor_token_copy(rumor_arena *arena, const char *source, const char *text,
                              const char **token, rumor_error *err);

/* The same for a file of at most `limit` bytes. */
rumor_status rumor_token_read(rumor_arena *arena, const char *path, size_t limit,
                              const char **token, rumor_error *err);

#endif
