/* The wires' codecs on a GPU. */
#include "worker/backend/cuda/codec.cuh"

#include "worker/backend/cuda/codec_lanes.cuh"
#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/cuda/sweep.cuh"

#include "worker/kernels/visit_blocks.h"

namespace
{

/* An encoding kernel has one load in flight a thread, and so needs many threads to fill the bus. */
constexpr int CODEC_BLOCKS_PER_SM = 4; /* the most that capability 7.5 allows */
constexpr int ANY_BITS = -1;

constexpr int blocks_per_sm(rumor_block_work work)
{
    bool only_encodes = work == RUMOR_BLOCKS_ENCODE_GRADIENTS || work == RUMOR_BLOCKS_ENCODE_CHANGE;
    return only_encodes ? CODEC_BLOCKS_PER_SM : BLOCKS_PER_SM;
}

static_assert(sizeof(rumor_recoding) <= 4096);

/* Calls `visit` with each of this thread's blocks among the `count` values from `first`. These are
 * the values that it takes in a pass by lanes. A warp stays together, for its shuffles. */
template <typename Visit>
__device__ __forceinline__ void visit_blocks(size_t first, int count, bool aligned, Visit visit)
{
    int own = static_cast<int>(threadIdx.x) / BLOCK_THREADS * RUMOR_BLOCK;
    int warp = static_cast<int>(threadIdx.x) / WARP * WARP * LANES;
    if (aligned && count == RUMOR_CHUNK) {
#pragma unroll 1
        for (int done = 0; done < RUMOR_CHUNK; done += THREADS * LANES) {
            visit(rumor_place{first + done + own, RUMOR_BLOCK, true});
        }
        return;
    }
#pragma unroll 1
    for (int done = 0; done + warp < count; done += THREADS * LANES) {
        int left = count - done - own;
        visit(rumor_place{first + done + own, left > 0 ? min(left, int{RUMOR_BLOCK}) : 0, false});
    }
}

template <int CODE_BITS>
__global__ void __launch_bounds__(THREADS, CODEC_BLOCKS_PER_SM)
    recode_kernel(const __grid_constant__ rumor_recoding recoding)
{
    rumor_recoding_form form = recoding.form;
    form.format.code_bits = CODE_BITS;
    size_t first = size_t{blockIdx.x} * RUMOR_CHUNK;
    size_t left = recoding.count - first;
    visit_blocks(first, left < RUMOR_CHUNK ? static_cast<int>(left) : int{RUMOR_CHUNK}, true,
                 [&](rumor_place at) { rumor_visit_recoding(&recoding, form, at); });
}

/* Gradients have the least to do for each byte, so their kernels know the wire. */
template <rumor_block_work WORK, int CODE_BITS = ANY_BITS>
__global__ void __launch_bounds__(THREADS, blocks_per_sm(WORK))
    block_kernel(const __grid_constant__ rumor_pass pass)
{
    if (WORK == RUMOR_BLOCKS_MIX && pass.updates) {
        rumor_lane_sums unused = {};
        visit_chunk<RUMOR_PASS_WRITE>(pass, unused);
    }
    rumor_lane_sums sums = {};
    rumor_span span;
    rumor_span_open(&pass, pass.kind, own_chunk(pass), &span);
    rumor_format format = pass.blocks.format;
    format.code_bits = CODE_BITS == ANY_BITS ? format.code_bits : CODE_BITS;
    visit_blocks(0, span.count, is_aligned(span),
                 [&](rumor_place at) { rumor_visit_block(&pass, WORK, format, &span, at, &sums); });
    if (WORK == RUMOR_BLOCKS_MIX) {
        store_partials(pass, sums);
    }
}

template <int CODE_BITS>
constexpr rumor_pass_kernel gradient_kernel =
    block_kernel<RUMOR_BLOCKS_ENCODE_GRADIENTS, CODE_BITS>;

} // namespace

rumor_pass_kernel rumor_cuda_block_kernel(const rumor_block_pass &blocks)
{
    int bits = blocks.format.code_bits;
    switch (blocks.work) {
    case RUMOR_BLOCKS_ENCODE_GRADIENTS:
        return bits == 8 ? gradient_kernel<8> : bits == 4 ? gradient_kernel<4> : gradient_kernel<0>;
    case RUMOR_BLOCKS_ENCODE_CHANGE:
        return block_kernel<RUMOR_BLOCKS_ENCODE_CHANGE>;
    case RUMOR_BLOCKS_APPLY_CHANGE:
        return block_kernel<RUMOR_BLOCKS_APPLY_CHANGE>;
    default:
        return block_kernel<RUMOR_BLOCKS_MIX>;
    }
}

rumor_recoding_kernel rumor_cuda_recoding_kernel(const rumor_recoding_form &form)
{
    int bits = form.format.code_bits;
    return bits == 8 ? recode_kernel<8> : bits == 4 ? recode_kernel<4> : recode_kernel<0>;
}

cudaError_t rumor_cuda_load_codecs()
{
    return load_kernels(block_kernel<RUMOR_BLOCKS_MIX>, gradient_kernel<8>, gradient_kernel<4>,
                        gradient_kernel<0>, block_kernel<RUMOR_BLOCKS_ENCODE_CHANGE>,
                        block_kernel<RUMOR_BLOCKS_APPLY_CHANGE>, recode_kernel<8>, recode_kernel<4>,
                        recode_kernel<0>);
}
