/* A GPU's table of model kernels: cuBLAS, and the launchers of model_launch.h. */
#include <cublas_v2.h>
#include <stdlib.h>

#include "worker/backend/cuda/model_launch.h"
#include "worker/backend/model_linear.h"

struct gpu {
    rumor_model_kernels base;
    rumor_device device;
    cudaStream_t stream;
    cublasHandle_t blas;
    void *loss_parts;
};

static struct gpu *gpu_of(rumor_model_kernels *self)
{
    return (struct gpu *)self;
}

/* Make the device current, and only then evaluate `call`. */
#define ON_DEVICE(gpu, action, call, err)                                                          \
    (rumor_cuda_select(&(gpu)->device, err) != RUMOR_OK                                            \
         ? RUMOR_DEVICE                                                                            \
         : rumor_cuda_check(&(gpu)->device, call, action, err))

static rumor_status check_blas(const struct gpu *gpu, cublasStatus_t result, const char *action,
                               rumor_error *err)
{
    if (result == CUBLAS_STATUS_SUCCESS) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_DEVICE, "cannot %s on %s: %s", action, gpu->device.name,
                      cublasGetStatusString(result));
}

static void close_kernels(rumor_model_kernels *self)
{
    struct gpu *gpu = gpu_of(self);
    if (gpu->blas && rumor_cuda_select(&gpu->device, NULL) == RUMOR_OK) {
        cublasDestroy(gpu->blas);
    }
    gpu->device.ops->release(&gpu->device, gpu->loss_parts);
    free(gpu);
}

/* cuBLAS stays in its default mode, which is full fp32 and not TF32. */
static rumor_status prepare(struct gpu *gpu, rumor_error *err)
{
    RUMOR_TRY(gpu->device.ops->allocate(
        &gpu->device, RUMOR_CUDA_LOSS_PARTS * sizeof(rumor_loss_sums), &gpu->loss_parts, err));
    RUMOR_TRY(rumor_cuda_select(&gpu->device, err));
    cublasHandle_t blas;
    RUMOR_TRY(check_blas(gpu, cublasCreate(&blas), "start cuBLAS", err));
    gpu->blas = blas;
    return check_blas(gpu, cublasSetStream(blas, gpu->stream), "give cuBLAS a stream", err);
}

static rumor_status open_kernels(const rumor_device *device, uint32_t threads, void *stream,
                                 rumor_model_kernels **out, rumor_error *err)
{
    (void)threads;
    struct gpu *gpu = malloc(sizeof *gpu);
    if (!gpu) {
        return rumor_fail_memory(err, "the model kernels");
    }
    *gpu = (struct gpu){.base = {&rumor_cuda_model_ops}, .device = *device, .stream = stream};
    rumor_status status = prepare(gpu, err);
    if (status != RUMOR_OK) {
        close_kernels(&gpu->base);
        return status;
    }
    *out = &gpu->base;
    return RUMOR_OK;
}

static rumor_status sum_rows(rumor_model_kernels *self, size_t rows, size_t columns,
                             const float *matrix, rumor_gradient_out out, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "sum rows",
                     rumor_cuda_launch_sum_rows(rows, columns, matrix, out, gpu->stream), err);
}

static rumor_status multiply(rumor_model_kernels *self, const rumor_product *product,
                             rumor_gradient_out out, rumor_error *err)
{
    size_t count = product->rows * product->columns;
    if (!out.data || count == 0 || product->inner == 0) {
        return sum_rows(self, 0, count, NULL, out, err); /* a sum of no terms */
    }
    struct gpu *gpu = gpu_of(self);
    RUMOR_TRY(rumor_cuda_select(&gpu->device, err));
    int rows = (int)product->rows;
    int columns = (int)product->columns;
    int inner = (int)product->inner;
    float one = 1;
    float keep = out.accumulate ? 1 : 0;
    /* cuBLAS is column-major, so it sees every matrix transposed: ask it for b' * a'. */
    cublasStatus_t result =
        cublasSgemm(gpu->blas, product->b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                    product->a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, columns, rows, inner, &one,
                    product->b, product->b_transposed ? inner : columns, product->a,
                    product->a_transposed ? rows : inner, &keep, out.data, columns);
    return check_blas(gpu, result, "multiply matrices", err);
}

static rumor_status activation_forward(rumor_model_kernels *self, rumor_activation kind,
                                       size_t count, const float *x, float *y, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "run an activation",
                     rumor_cuda_launch_activation(kind, count, x, y, gpu->stream), err);
}

static rumor_status activation_backward(rumor_model_kernels *self, rumor_activation kind,
                                        size_t count, const float *x, const float *dy,
                                        rumor_gradient_out dx, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "run an activation backward",
                     rumor_cuda_launch_activation_gradient(kind, count, x, dy, dx, gpu->stream),
                     err);
}

static rumor_status add(rumor_model_kernels *self, size_t count, const float *a, const float *b,
                        float *y, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "add tensors", rumor_cuda_launch_sum(count, a, b, y, gpu->stream), err);
}

static rumor_status layernorm_forward(rumor_model_kernels *self, const rumor_layernorm *op,
                                      float *y, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "run layernorm", rumor_cuda_launch_layernorm(op, y, gpu->stream), err);
}

static rumor_status layernorm_backward(rumor_model_kernels *self, const rumor_layernorm *op,
                                       const float *dy, rumor_gradient_out dx,
                                       rumor_gradient_out dweight, rumor_gradient_out dbias,
                                       rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    RUMOR_TRY(sum_rows(self, op->rows, op->features, dy, dbias, err));
    return ON_DEVICE(gpu, "run layernorm backward",
                     rumor_cuda_launch_layernorm_gradients(op, dy, dx, dweight, gpu->stream), err);
}

static rumor_status loss_forward(rumor_model_kernels *self, const rumor_loss *op,
                                 rumor_loss_sums *sums, rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "compute the loss",
                     rumor_cuda_launch_loss(op, gpu->loss_parts, sums, gpu->stream), err);
}

static rumor_status loss_backward(rumor_model_kernels *self, const rumor_loss *op, float scale,
                                  const float *device_scale, rumor_gradient_out dx,
                                  rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "compute the loss's gradient",
                     rumor_cuda_launch_loss_gradient(op, scale, device_scale, dx, gpu->stream),
                     err);
}

static rumor_status move(rumor_model_kernels *self, const rumor_block_move *block, bool accumulate,
                         rumor_error *err)
{
    struct gpu *gpu = gpu_of(self);
    return ON_DEVICE(gpu, "move a block", rumor_cuda_launch_move(block, accumulate, gpu->stream),
                     err);
}

const struct rumor_model_ops rumor_cuda_model_ops = {
    .open = open_kernels,
    .close = close_kernels,
    .linear_forward = rumor_linear_forward,
    .linear_backward = rumor_linear_backward,
    .activation_forward = activation_forward,
    .activation_backward = activation_backward,
    .add = add,
    .layernorm_forward = layernorm_forward,
    .layernorm_backward = layernorm_backward,
    .loss_forward = loss_forward,
    .loss_backward = loss_backward,
    .move = move,
    .multiply = multiply,
    .sum_rows = sum_rows,
};
