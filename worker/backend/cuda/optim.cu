/* The optimizer's kernels on a GPU. A block takes a chunk, so that one launch serves all tensors.
 */
#include "worker/backend/cuda/optim.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/cuda/optim_lanes.cuh"
#include "worker/kernels/visit.h"

namespace
{

constexpr int WARP = 32;
constexpr int THREADS = 256;
/* Leaves the writing pass its registers, with three times the loads in flight that memory needs. */
constexpr int BLOCKS_PER_SM = 3;
constexpr int SUM_THREADS = 1024;
/* In 8-byte words. A kernel's arguments may take 4 KB, or 32 KB on all that CUDA 13 supports. */
constexpr size_t SMALL_UPLOAD = 500;
constexpr size_t LARGE_UPLOAD = CUDART_VERSION >= 13000 ? 4000 : SMALL_UPLOAD;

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

/* The passes of every step. */
template <rumor_pass_kind KIND>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    sweep_kernel(const __grid_constant__ rumor_pass pass)
{
    rumor_lane_sums sums = {};
    rumor_span span;
    if (rumor_span_open(&pass, KIND, own_chunk(pass), &span) &&
        !visit_plain<KIND, RUMOR_FP32>(pass, span, sums) &&
        !visit_plain<KIND, RUMOR_BF16>(pass, span, sums)) {
        visit_any(pass, KIND, span, sums);
    }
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

/* CUDA loads a kernel at its first use, and that can wait for a transfer which waits for a peer. */
template <typename... Kernels> cudaError_t load_kernels(Kernels... kernels)
{
    cudaFuncAttributes attributes;
    cudaError_t result = cudaSuccess;
    ((result = result == cudaSuccess ? cudaFuncGetAttributes(&attributes, kernels) : result), ...);
    return result;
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
    return failure_of(result);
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

} // namespace

const rumor_optim_kernels rumor_cuda_optim_kernels = {
    cuda_open, cuda_close, cuda_upload, cuda_prepare, cuda_sweep, cuda_sum, cuda_finish,
};
