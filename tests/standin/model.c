/* A declared model's kernels on the stand-in: the CPU's, run as soon as their stream is idle. */
#include <stdlib.h>

#include "tests/standin/gpu.h"
#include "worker/backend/model_kernels.h"

typedef struct {
    rumor_model_kernels base;
    rumor_model_kernels *cpu;
    cudaStream_t stream;
    int ordinal;
} kernels;

static rumor_model_kernels *begin(rumor_model_kernels *self)
{
    cudaSetDevice(((kernels *)self)->ordinal);
    cudaStreamSynchronize(((kernels *)self)->stream);
    standin_enter();
    standin_expose(true);
    return ((kernels *)self)->cpu;
}

static rumor_status end(rumor_status status)
{
    standin_expose(false);
    standin_leave(cudaSuccess);
    return status;
}

#define ON_CPU(name, ...) end(rumor_cpu_model_ops.name(begin(self), __VA_ARGS__, err))

static rumor_status open_kernels(const rumor_device *device, uint32_t threads, void *stream,
                                 rumor_model_kernels **out, rumor_error *err)
{
    (void)threads;
    rumor_model_kernels *cpu = NULL;
    RUMOR_TRY(rumor_cpu_model_ops.open(device, 1, NULL, &cpu, err));
    kernels *self = standin_alloc(sizeof *self);
    *self = (kernels){{&rumor_cuda_model_ops}, cpu, stream, device->ordinal};
    *out = &self->base;
    return RUMOR_OK;
}

static void close_kernels(rumor_model_kernels *self)
{
    rumor_cpu_model_ops.close(((kernels *)self)->cpu);
    free(self);
}

static rumor_status linear_forward(rumor_model_kernels *self, const rumor_linear *op, float *y,
                                   rumor_error *err)
{
    return ON_CPU(linear_forward, op, y);
}

static rumor_status linear_backward(rumor_model_kernels *self, const rumor_linear *op,
                                    const float *dy, rumor_gradient_out dx,
                                    rumor_gradient_out dweight, rumor_gradient_out dbias,
                                    rumor_error *err)
{
    return ON_CPU(linear_backward, op, dy, dx, dweight, dbias);
}

static rumor_status activation_forward(rumor_model_kernels *self, rumor_activation kind,
                                       size_t count, const float *x, float *y, rumor_error *err)
{
    return ON_CPU(activation_forward, kind, count, x, y);
}

static rumor_status activation_backward(rumor_model_kernels *self, rumor_activation kind,
                                        size_t count, const float *x, const float *dy,
                                        rumor_gradient_out dx, rumor_error *err)
{
    return ON_CPU(activation_backward, kind, count, x, dy, dx);
}

static rumor_status add(rumor_model_kernels *self, size_t count, const float *a, const float *b,
                        float *y, rumor_error *err)
{
    return ON_CPU(add, count, a, b, y);
}

static rumor_status layernorm_forward(rumor_model_kernels *self, const rumor_layernorm *op,
                                      float *y, rumor_error *err)
{
    return ON_CPU(layernorm_forward, op, y);
}

static rumor_status layernorm_backward(rumor_model_kernels *self, const rumor_layernorm *op,
                                       const float *dy, rumor_gradient_out dx,
                                       rumor_gradient_out dweight, rumor_gradient_out dbias,
                                       rumor_error *err)
{
    return ON_CPU(layernorm_backward, op, dy, dx, dweight, dbias);
}

static rumor_status loss_forward(rumor_model_kernels *self, const rumor_loss *op,
                                 rumor_loss_sums *sums, rumor_error *err)
{
    return ON_CPU(loss_forward, op, sums);
}

static rumor_status loss_backward(rumor_model_kernels *self, const rumor_loss *op, float scale,
                                  const float *device_scale, rumor_gradient_out dx,
                                  rumor_error *err)
{
    return ON_CPU(loss_backward, op, scale, device_scale, dx);
}

static rumor_status move(rumor_model_kernels *self, const rumor_block_move *block, bool accumulate,
                         rumor_error *err)
{
    return ON_CPU(move, block, accumulate);
}

/* `multiply` and `sum_rows` are called only from within a backend's own linear operator. */
const struct rumor_model_ops rumor_cuda_model_ops = {
    .open = open_kernels,
    .close = close_kernels,
    .linear_forward = linear_forward,
    .linear_backward = linear_backward,
    .activation_forward = activation_forward,
    .activation_backward = activation_backward,
    .add = add,
    .layernorm_forward = layernorm_forward,
    .layernorm_backward = layernorm_backward,
    .loss_forward = loss_forward,
    .loss_backward = loss_backward,
    .move = move,
};
