/* Whom a member of a team talks to in a collective. Collectives run on a circulant graph (Traeff,
 * 2024), which moves the least possible bytes in ceil(log2 size) rounds for any size. */
#ifndef RUMOR_COMMON_TEAM_H
#define RUMOR_COMMON_TEAM_H

#include <stdint.h>

enum { RUMOR_MAX_SKIPS = 32 };

/* Halve `size`, rounding up, until 1: size 11 gives 6, 3, 2, 1. Returns how many there are. */
static inline uint32_t rumor_team_skips(uint32_t size, uint32_t skips[RUMOR_MAX_SKIPS])
{
    uint32_t count = 0;
    while (size > 1) {
        size -= size / 2;
        skips[count++] = size;
    }
    return count;
}

/* In a team of up to this size every member may connect to every other. */
enum { RUMOR_MOST_MESHED = 64 };

#endif
