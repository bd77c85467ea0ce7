/* A fingerprint as the sum of each word scrambled with its place, so that threads need no order. */
#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/cuda/runtime.h"

extern "C" {
#include "worker/backend/fingerprint.h"
}

namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned WARP = 32;
constexpr size_t BYTES_A_BLOCK = 1 << 17;

/* A kernel's argument, so it stays below 4 KB. */
struct tray {
    static constexpr size_t MOST = 128;
    rumor_specimen specimens[MOST];
    size_t count;
};

/* SplitMix64's output function, which no two words leave alike. */
__device__ __forceinline__ uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    return bits ^ (bits >> 31);
}

/* This thread's share of the words from one byte of a specimen up to another. */
template <typename WORD>
__device__ __forceinline__ uint64_t sum_words(const rumor_specimen &specimen, size_t begin,
                                              size_t end)
{
    const WORD *words = static_cast<const WORD *>(specimen.data);
    uint64_t origin = scramble(specimen.label + 1);
    uint64_t sum = 0;
    size_t first = begin / sizeof(WORD) + size_t{blockIdx.x} * THREADS + threadIdx.x;
#pragma unroll 4
    for (size_t i = first; i < end / sizeof(WORD); i += size_t{gridDim.x} * THREADS) {
        sum += scramble(words[i] ^ (origin + i * sizeof(WORD)) * 0x9E3779B97F4A7C15ULL);
    }
    return sum;
}

__global__ void add(const __grid_constant__ tray given, rumor_fingerprint *out)
{
    __shared__ uint64_t of_warps[THREADS / WARP];
    uint64_t sum = 0;
    for (size_t i = 0; i < given.count; i++) {
        const rumor_specimen &specimen = given.specimens[i];
        bool is_aligned = reinterpret_cast<uintptr_t>(specimen.data) % sizeof(uint64_t) == 0;
        size_t wide = is_aligned ? specimen.bytes - specimen.bytes % sizeof(uint64_t) : 0;
        sum += sum_words<uint64_t>(specimen, 0, wide);
        sum += sum_words<uint16_t>(specimen, wide, specimen.bytes);
    }
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        sum += __shfl_down_sync(0xFFFFFFFFU, sum, distance);
    }
    if (threadIdx.x % WARP == 0) {
        of_warps[threadIdx.x / WARP] = sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        for (unsigned warp = 1; warp < THREADS / WARP; warp++) {
            sum += of_warps[warp];
        }
        out->words[blockIdx.x] += sum;
    }
}

rumor_status add_all(rumor_device *device, const rumor_specimen *specimens, size_t count,
                     rumor_fingerprint *out, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_cuda_select(device, err));
    for (size_t next = 0; next < count;) {
        tray given = {};
        size_t bytes = 0;
        for (; next < count && given.count < tray::MOST; next++) {
            given.specimens[given.count++] = specimens[next];
            bytes += specimens[next].bytes;
        }
        size_t blocks = bytes / BYTES_A_BLOCK + 1;
        blocks = blocks < RUMOR_FINGERPRINT_WORDS ? blocks : size_t{RUMOR_FINGERPRINT_WORDS};
        cudaError_t result = launch_kernel(add, static_cast<unsigned>(blocks), THREADS,
                                           static_cast<cudaStream_t>(stream), given, out);
        RUMOR_TRY(rumor_cuda_check(device, result, "take a fingerprint", err));
    }
    return RUMOR_OK;
}

} // namespace

const rumor_fingerprint_kernels rumor_cuda_fingerprint_kernels = {add_all};
