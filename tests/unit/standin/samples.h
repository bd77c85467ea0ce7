/* Small kernels, each right until it is given a fault. */
#ifndef RUMOR_TESTS_UNIT_STANDIN_SAMPLES_H
#define RUMOR_TESTS_UNIT_STANDIN_SAMPLES_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { SAMPLE_THREADS = 64, SAMPLE_ROUNDS = 2 };

typedef enum {
    NO_FAULT,
    NO_BARRIER_AFTER_WRITE,
    NO_BARRIER_AFTER_READ,
    TWO_WRITERS,
    SLOT_LEFT_UNWRITTEN,
    SLOT_PAST_THE_END,
    THREAD_SKIPS_BARRIER,
    TWO_BARRIERS,
    MASK_LACKS_CALLER,
    MASK_LACKS_SOURCE,
    MASKS_DIFFER,
    LANE_SKIPS_SHUFFLE,
    LANE_HAS_ENDED,
    SOURCE_BEYOND_WARP,
} sample_fault;

/* In shared memory that starts as slot[i] = i, each round sets slot[i] = slot[i + 1], cyclically.
 * Each of two blocks writes its SAMPLE_THREADS slots to `out`. */
cudaError_t sample_rotate(float *out, sample_fault fault);
/* out[i] is the sum of the thread numbers in i's half of a warp, plus that of the lane one up. */
cudaError_t sample_shuffle(float *out, sample_fault fault);
/* One float4. `by_intrinsic` goes through __ldcg and __stwb. */
cudaError_t sample_copy(float *to, const float *from, int by_intrinsic, cudaStream_t stream);
/* Every thread writes its number to *out. */
cudaError_t sample_overwrite(float *out, unsigned blocks, unsigned threads);

#ifdef __cplusplus
}
#endif

#endif
