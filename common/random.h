/* Seeded numbers that are the same on every machine (SplitMix64). Not for secrets. */
#ifndef RUMOR_COMMON_RANDOM_H
#define RUMOR_COMMON_RANDOM_H

#include <stdint.h>

static inline uint64_t rumor_random_next(uint64_t *state)
{
    uint64_t bits = *state += 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
}

/* In [0, 1). */
static inline double rumor_random_unit(uint64_t *state)
{
    return (double)(rumor_random_next(state) >> 11) * 0x1p-53;
}

static inline uint32_t rumor_random_below(uint64_t *state, uint32_t limit)
{
    return (uint32_t)((rumor_random_next(state) >> 32) * limit >> 32);
}

#endif
