/* The optimizer's kernels on a GPU. A block takes a chunk, so that one launch serves all tensors.
 */
#include "worker/backend/cuda/optim.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "worker/backend/cuda/codec.cuh"
#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/cuda/sweep.cuh"

namespace
{

constexpr int SUM_THREADS = 1024;
/* In 8-byte words. A kernel's arguments may take 4 KB, or 32 KB on all that CUDA 13 supports. */
constexpr size_t SMALL_UPLOAD = 500;
constexpr size_t LARGE_UPLOAD = CUDART_VERSION >= 13000 ? 4000 : SMALL_UPLOAD;

/* The passes of every step. */
template <rumor_pass_kind KIND>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sweep_kernel(const __grid_constant__ rumor_pass pass)
{
    rumor_lane_sums sums = {};
    visit_chunk<KIND>(pass, sums);
    store_partials(pass, sums);
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    other_sweep_kernel(const __grid_constant__ rumor_pass pass)
{
    rumor_lane_sums sums = {};
    rumor_span span;
    if (pass.kind != RUMOR_PASS_WRITE &&
        rumor_span_open(&pass, pass.kind, own_chunk(pass), &span)) {
        visit_any(pass, pass.kind, span, sums);
    }
    store_partials(pass, sums);
}

__global__ void __launch_bounds__(SUM_THREADS) sum_kernel(const rumor_tables tables, uint32_t first)
{
    rumor_segment segment = tables.segments[first + blockIdx.x];
    const rumor_sums *partials = tables.partials + segment.first_chunk;
    double own[RUMOR_SUM_COUNT] = {};
#pragma unroll 4
    for (uint32_t chunk = threadIdx.x; chunk < segment.chunk_count; chunk += SUM_THREADS) {
#pragma unroll
        for (int sum = 0; sum < RUMOR_SUM_COUNT; sum++) {
            own[sum] += partials[chunk].of[sum];
        }
    }
    store_block_sums<SUM_THREADS>(own, &tables.totals[segment.total]);
}

__global__ void prepare_kernel(const __grid_constant__ rumor_pass pass)
{
    uint32_t part = blockIdx.x * WARP + threadIdx.x;
    if (part < pass.tables.part_count) {
        rumor_prepare_part(&pass, part);
    }
}

__global__ void finish_kernel(const __grid_constant__ rumor_pass pass)
{
    rumor_finish_pass(&pass);
}

template <size_t WORDS> struct payload {
    uint64_t words[WORDS];
};

/* Arguments are copied at the launch, so the host may run any number of steps ahead with no
 * staging buffer to wait for. */
template <size_t WORDS>
__global__ void upload_kernel(uint64_t *to, uint32_t count,
                              const __grid_constant__ payload<WORDS> from)
{
    uint32_t word = blockIdx.x * WARP + threadIdx.x;
    if (word < count) {
        to[word] = from.words[word];
    }
}

struct cuda_state {
    int ordinal;
};

/* It clears the runtime's last error, which the host program would take for its own. */
const char *failure_of(cudaError_t result)
{
    if (result == cudaSuccess) {
        return nullptr;
    }
    cudaGetLastError();
    return cudaGetErrorString(result);
}

template <typename... Parameters, typename... Arguments>
const char *launch(void *state, void *stream, uint32_t blocks, int threads,
                   void (*kernel)(Parameters...), const Arguments &...arguments)
{
    cudaError_t result = cudaSetDevice(static_cast<cuda_state *>(state)->ordinal);
    if (result == cudaSuccess) {
        result =
            launch_kernel(kernel, blocks, threads, static_cast<cudaStream_t>(stream), arguments...);
    }
    return failure_of(result);
}

uint32_t warps_for(size_t count)
{
    return static_cast<uint32_t>((count + WARP - 1) / WARP);
}

const char *cuda_open(int ordinal, uint32_t, uint32_t, rumor_kernel_context *context)
{
    auto *state = static_cast<cuda_state *>(calloc(1, sizeof(cuda_state)));
    if (!state) {
        return "out of memory";
    }
    state->ordinal = ordinal;
    context->state = state;
    context->name = "cuda";
    cudaError_t result = cudaSetDevice(ordinal);
    if (result == cudaSuccess) {
        /* With unified addressing, the device reaches pinned memory at the host's address. */
        result = cudaHostAlloc(&context->report, sizeof(rumor_report), cudaHostAllocMapped);
    }
    if (result == cudaSuccess) {
        *context->report = {};
        result = load_kernels(sweep_kernel<RUMOR_PASS_WRITE>, sweep_kernel<RUMOR_PASS_NORM>,
                              other_sweep_kernel, sum_kernel, prepare_kernel, finish_kernel,
                              upload_kernel<SMALL_UPLOAD>, upload_kernel<LARGE_UPLOAD>);
    }
    return failure_of(result == cudaSuccess ? rumor_cuda_load_codecs() : result);
}

void cuda_close(rumor_kernel_context *context)
{
    if (context->report) {
        failure_of(cudaFreeHost(context->report));
    }
    free(context->state);
}

template <size_t WORDS>
const char *upload_words(void *state, uint64_t *to, const char *from, size_t words, void *stream)
{
    const char *failure = nullptr;
    for (size_t done = 0; done < words && !failure; done += WORDS) {
        auto count = static_cast<uint32_t>(std::min(WORDS, words - done));
        payload<WORDS> piece = {};
        memcpy(piece.words, from + done * sizeof *to, count * sizeof *to);
        failure = launch(state, stream, warps_for(count), WARP, upload_kernel<WORDS>, to + done,
                         count, piece);
    }
    return failure;
}

const char *cuda_upload(void *state, void *to, const void *from, size_t bytes, void *stream)
{
    size_t words = bytes / sizeof(uint64_t);
    auto upload = words <= SMALL_UPLOAD ? upload_words<SMALL_UPLOAD> : upload_words<LARGE_UPLOAD>;
    return upload(state, static_cast<uint64_t *>(to), static_cast<const char *>(from), words,
                  stream);
}

const char *cuda_prepare(void *state, const rumor_pass *pass, void *stream)
{
    return launch(state, stream, warps_for(pass->tables.part_count), WARP, prepare_kernel, *pass);
}

const char *cuda_sweep(void *state, const rumor_pass *pass, void *stream)
{
    auto kernel = pass->kind == RUMOR_PASS_WRITE  ? sweep_kernel<RUMOR_PASS_WRITE>
                  : pass->kind == RUMOR_PASS_NORM ? sweep_kernel<RUMOR_PASS_NORM>
                                                  : other_sweep_kernel;
    if (pass->blocks.work != RUMOR_BLOCKS_NONE) {
        kernel = rumor_cuda_block_kernel(pass->blocks);
    }
    return launch(state, stream, pass->range.chunk_count, THREADS, kernel, *pass);
}

const char *cuda_sum(void *state, const rumor_tables *tables, uint32_t first, uint32_t count,
                     void *stream)
{
    return launch(state, stream, count, SUM_THREADS, sum_kernel, *tables, first);
}

const char *cuda_finish(void *state, const rumor_pass *pass, void *stream)
{
    return launch(state, stream, 1, 1, finish_kernel, *pass);
}

const char *cuda_recode(int ordinal, const rumor_recoding *recoding, void *stream)
{
    cuda_state state = {ordinal};
    auto blocks = static_cast<uint32_t>((recoding->count + RUMOR_CHUNK - 1) / RUMOR_CHUNK);
    return launch(&state, stream, blocks, THREADS, rumor_cuda_recoding_kernel(recoding->form),
                  *recoding);
}

} // namespace

const rumor_optim_kernels rumor_cuda_optim_kernels = {
    cuda_open,  cuda_close, cuda_upload, cuda_prepare,
    cuda_sweep, cuda_sum,   cuda_finish, cuda_recode,
};
