/* A token or a name that someone has put in a file or a variable. */
#ifndef RUMOR_COMMON_WORD_H
#define RUMOR_COMMON_WORD_H

#include <stddef.h>

#include "common/error.h"

/* Cut off, in place, what an editor or `echo` puts around it. `source` starts the error. */
rumor_status rumor_word_trim(const char *source, char *text, size_t size, const char **word,
                             rumor_error *err);

#endif
