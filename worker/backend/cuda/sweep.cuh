/* How a block of threads goes over its chunk of a pass. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_SWEEP_CUH
#define RUMOR_WORKER_BACKEND_CUDA_SWEEP_CUH

#include "worker/backend/cuda/optim_lanes.cuh"
#include "worker/kernels/visit.h"

namespace
{

constexpr int WARP = 32;
constexpr int THREADS = 256;
/* Leaves the writing pass its registers, with three times the loads in flight that memory needs. */
constexpr int BLOCKS_PER_SM = 3;

static_assert(sizeof(rumor_pass) <= 4096);
static_assert(RUMOR_CHUNK % (THREADS * LANES) == 0);

/* Every thread of the block calls it. The order of additions is fixed. */
template <int BLOCK, typename T>
__device__ __forceinline__ void store_block_sums(const T (&own)[RUMOR_SUM_COUNT], rumor_sums *out)
{
    __shared__ T warps[RUMOR_SUM_COUNT][BLOCK / WARP];
#pragma unroll
    for (int sum = 0; sum < RUMOR_SUM_COUNT; sum++) {
        T value = own[sum];
#pragma unroll
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            value += __shfl_down_sync(0xFFFFFFFFU, value, distance);
        }
        if (threadIdx.x % WARP == 0) {
            warps[sum][threadIdx.x / WARP] = value;
        }
    }
    __syncthreads();
    if (threadIdx.x < RUMOR_SUM_COUNT) {
        T total = 0;
        for (int warp = 0; warp < BLOCK / WARP; warp++) {
            total += warps[threadIdx.x][warp];
        }
        out->of[threadIdx.x] = static_cast<float>(total);
    }
}

/* Flat buffers and masters always are; the caller's tensors need not be. */
__device__ __forceinline__ bool is_aligned(const rumor_span &span)
{
    uintptr_t addresses =
        reinterpret_cast<uintptr_t>(span.weight) | reinterpret_cast<uintptr_t>(span.bound_gradient);
    return addresses % (LANES * rumor_element_bytes(span.form.weight_type)) == 0;
}

__device__ __forceinline__ void visit_any(const rumor_pass &pass, rumor_pass_kind kind,
                                          const rumor_span &span, rumor_lane_sums &sums)
{
    bool aligned = is_aligned(span);
#pragma unroll 1
    for (int first = threadIdx.x * LANES; first < span.count; first += THREADS * LANES) {
        int count = min(LANES, span.count - first);
        rumor_place at = {static_cast<size_t>(first), count, aligned && count == LANES};
        rumor_visit(&pass, kind, &span, at, &sums);
    }
}

/* A full, aligned chunk of a known form. The check has so little to do that it loads all at once.
 */
template <rumor_pass_kind KIND, rumor_dtype TYPE>
__device__ __forceinline__ bool visit_plain(const rumor_pass &pass, rumor_span span,
                                            rumor_lane_sums &sums)
{
    constexpr int ROUNDS = RUMOR_CHUNK / (THREADS * LANES);
    constexpr int UNROLL = KIND == RUMOR_PASS_NORM ? ROUNDS : 1;
    bool plain = KIND == RUMOR_PASS_NORM ? span.form.gradient_type == TYPE
                                         : rumor_form_is_plain(&span.form, TYPE);
    if (!plain || !span.gradient || span.count != RUMOR_CHUNK || !is_aligned(span)) {
        return false;
    }
    span.form = rumor_plain_form(TYPE);
#pragma unroll UNROLL
    for (int round = 0; round < ROUNDS; round++) {
        rumor_place at = {static_cast<size_t>((round * THREADS + threadIdx.x) * LANES), LANES,
                          true};
        rumor_visit(&pass, KIND, &span, at, &sums);
    }
    return true;
}

__device__ __forceinline__ uint32_t own_chunk(const rumor_pass &pass)
{
    return pass.range.first_chunk + blockIdx.x;
}

__device__ __forceinline__ void store_partials(const rumor_pass &pass, const rumor_lane_sums &sums)
{
    float own[RUMOR_SUM_COUNT];
#pragma unroll
    for (int sum = 0; sum < RUMOR_SUM_COUNT; sum++) {
        const float *of = sums.of[sum].of;
        own[sum] = (of[0] + of[1]) + (of[2] + of[3]);
    }
    store_block_sums<THREADS>(own, &pass.tables.partials[own_chunk(pass)]);
}

template <rumor_pass_kind KIND>
__device__ __forceinline__ void visit_chunk(const rumor_pass &pass, rumor_lane_sums &sums)
{
    rumor_span span;
    if (rumor_span_open(&pass, KIND, own_chunk(pass), &span) &&
        !visit_plain<KIND, RUMOR_FP32>(pass, span, sums) &&
        !visit_plain<KIND, RUMOR_BF16>(pass, span, sums)) {
        visit_any(pass, KIND, span, sums);
    }
}

} // namespace

#endif
