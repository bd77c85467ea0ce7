/* Public structs start with their size, so that programs and the library can be of different ages.
 */
#ifndef RUMOR_COMMON_SIZED_H
#define RUMOR_COMMON_SIZED_H

#include <stdint.h>
#include <string.h>

#include "common/error.h"

/* Copy a caller's struct. A longer one is accepted while the fields unknown here are zero. When a
 * struct grows, its earlier sizes must stay accepted too. */
static inline rumor_status rumor_sized_read(void *to, size_t size, const void *from,
                                            const char *type, rumor_error *err)
{
    uint32_t given = 0;
    memcpy(&given, from, sizeof given);
    if (given < size) {
        return rumor_fail(err, RUMOR_INVALID, "%s.size is %u; set it to sizeof(%s)", type, given,
                          type);
    }
    for (size_t i = size; i < given; i++) {
        if (((const char *)from)[i] != 0) {
            return rumor_fail(err, RUMOR_UNIMPLEMENTED,
                              "%s sets a field that this version of the library does not know",
                              type);
        }
    }
    memcpy(to, from, size);
    return RUMOR_OK;
}

#endif
