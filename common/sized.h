/* Public structs start with their size, so that programs and the library can be of different ages.
 */
#ifndef RUMOR_COMMON_SIZED_H
#define RUMOR_COMMON_SIZED_H

#include <stdint.h>
#include <string.h>

#include "common/error.h"

/* Copy a caller's struct that has grown by pointers since it had `first_size`. Fields that it lacks
 * stay as they are. A longer one is accepted while the fields unknown here are zero. */
static inline rumor_status rumor_sized_read_grown(void *to, size_t size, size_t first_size,
                                                  const void *from, const char *type,
                                                  rumor_error *err)
{
    uint32_t given = 0;
    memcpy(&given, from, sizeof given);
    if (given < size && (given < first_size || (given - first_size) % sizeof(void *) != 0)) {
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
    memcpy(to, from, given < size ? given : size);
    return RUMOR_OK;
}

static inline rumor_status rumor_sized_read(void *to, size_t size, const void *from,
                                            const char *type, rumor_error *err)
{
    return rumor_sized_read_grown(to, size, size, from, type, err);
}

#endif
