/* The kernels that work in a wire's blocks. Each block of threads takes RUMOR_CHUNK values. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_CODEC_CUH
#define RUMOR_WORKER_BACKEND_CUDA_CODEC_CUH

#include <cuda_runtime.h>

#include "worker/kernels/pass.h"

using rumor_pass_kernel = void (*)(rumor_pass);
using rumor_recoding_kernel = void (*)(rumor_recoding);

rumor_pass_kernel rumor_cuda_block_kernel(const rumor_block_pass &blocks);
rumor_recoding_kernel rumor_cuda_recoding_kernel(const rumor_recoding_form &form);
/* See load_kernels. */
cudaError_t rumor_cuda_load_codecs();

#endif
