/* How every kernel is launched. Unlike <<< >>>, it is plain C++, which lets the tests compile the
 * kernels for the host, and it returns this launch's error and not the thread's last. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_LAUNCH_CUH
#define RUMOR_WORKER_BACKEND_CUDA_LAUNCH_CUH

#include <cuda_runtime.h>

/* An empty grid has nothing to do. */
template <typename... Parameters, typename... Arguments>
cudaError_t launch_kernel(void (*kernel)(Parameters...), dim3 grid, unsigned threads,
                          cudaStream_t stream, const Arguments &...arguments)
{
    if (grid.x == 0 || grid.y == 0) {
        return cudaSuccess;
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/* CUDA loads a kernel at its first use, and that can wait for a transfer which waits for a peer. */
template <typename... Kernels> cudaError_t load_kernels(Kernels... kernels)
{
    cudaFuncAttributes attributes;
    cudaError_t result = cudaSuccess;
    ((result = result == cudaSuccess ? cudaFuncGetAttributes(&attributes, kernels) : result), ...);
    return result;
}

#endif
