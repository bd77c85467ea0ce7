/* A chunk's sums. It comes after the lanes. */
#ifndef RUMOR_WORKER_BACKEND_CPU_OPTIM_SUMS_H
#define RUMOR_WORKER_BACKEND_CPU_OPTIM_SUMS_H

#include "worker/kernels/visit.h"

/* Element i adds to column i mod 16 whatever the register's width, so that replicas on different
 * processors get the same norm and stay identical. */
enum { COLUMNS = 16, BANKS = COLUMNS / LANES };

RUMOR_INLINE float add_columns(const rumor_lane_sums *banks, int sum)
{
    typedef float quarter __attribute__((vector_size(COLUMNS / 4 * sizeof(float))));
    quarter quarters[4];
    for (int bank = 0; bank < BANKS; bank++) {
        memcpy(&quarters[bank * 4 / BANKS], &banks[bank].of[sum], sizeof(lane));
    }
    quarter total = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
    return (total[0] + total[1]) + (total[2] + total[3]);
}

RUMOR_INLINE void store_partials(const rumor_pass *pass, uint32_t chunk,
                                 const rumor_lane_sums *banks)
{
    for (int sum = 0; sum < RUMOR_SUM_COUNT; sum++) {
        pass->tables.partials[chunk].of[sum] = add_columns(banks, sum);
    }
}

#endif
