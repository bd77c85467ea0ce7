#include "worker/backend/model_kernels.h"

rumor_status rumor_model_kernels_open(const rumor_device *device, uint32_t threads, void *stream,
                                      rumor_model_kernels **out, rumor_error *err)
{
    *out = NULL;
    const struct rumor_model_ops *ops =
        device->is_host ? &rumor_cpu_model_ops : rumor_cuda_table(RUMOR_CUDA_MODEL_SYMBOL);
    if (!ops) {
        return rumor_fail(err, RUMOR_DEVICE, "librumor-cuda.so has no model kernels for %s",
                          device->name);
    }
    return ops->open(device, threads, stream, out, err);
}

void rumor_model_kernels_close(rumor_model_kernels *kernels)
{
    if (kernels) {
        kernels->ops->close(kernels);
    }
}
