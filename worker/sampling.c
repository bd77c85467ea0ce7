/* Which samples a replica reads at a step. A shuffled pass is a keyed permutation that is computed
 * position by position, so that a worker can resume anywhere with no state and no table. */
#include <rumor.h>

#include "common/random.h"

enum { FEISTEL_ROUNDS = 8, MIN_HALF_BITS = 3 };

static uint64_t scramble(uint64_t value)
{
    return rumor_random_next(&value);
}

/* A Feistel network permutes the numbers of 2 * half_bits bits. Applying it again until the
 * result is below `samples` leaves a permutation of those. */
static uint64_t permute(uint64_t position, uint64_t samples, uint32_t half_bits, uint64_t key)
{
    uint64_t mask = (1ULL << half_bits) - 1;
    do {
        uint64_t left = position >> half_bits;
        uint64_t right = position & mask;
        for (uint64_t round = 0; round < FEISTEL_ROUNDS; round++) {
            uint64_t mixed = (left + scramble(key ^ (round << 32 | right))) & mask;
            left = right;
            right = mixed;
        }
        position = left << half_bits | right;
    } while (position >= samples);
    return position;
}

static void fill_from(const rumor_sampling *sampling, __uint128_t first, uint64_t *indices)
{
    uint64_t samples = sampling->samples > 0 ? sampling->samples : 1;
    /* Narrower networks favour some orders. */
    uint32_t half_bits = MIN_HALF_BITS;
    while (half_bits < 32 && (samples - 1) >> (2 * half_bits) != 0) {
        half_bits++;
    }
    uint64_t pass = (uint64_t)(first / samples);
    uint64_t position = (uint64_t)(first % samples);
    for (uint32_t i = 0; i < sampling->batch; i++) {
        uint64_t key = scramble(scramble(sampling->seed) + pass);
        indices[i] = sampling->shuffle ? permute(position, samples, half_bits, key) : position;
        if (++position == samples) {
            position = 0;
            pass++;
        }
    }
}

void rumor_sample_indices(const rumor_sampling *sampling, uint32_t step, uint64_t *indices)
{
    __uint128_t batches = (__uint128_t)step * sampling->replicas + sampling->replica;
    fill_from(sampling, batches * sampling->batch, indices);
}

void rumor_sample_indices_from(const rumor_sampling *sampling, uint64_t position, uint64_t *indices)
{
    fill_from(sampling, position, indices);
}
