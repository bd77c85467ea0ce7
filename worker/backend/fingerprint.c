#include "worker/backend/fingerprint.h"

#include <xxhash.h>

rumor_status rumor_fingerprint_take(rumor_device *device, const rumor_specimen *specimens,
                                    size_t count, rumor_fingerprint *out, void *stream,
                                    rumor_error *err)
{
    RUMOR_TRY(device->ops->zero(device, out, sizeof *out, stream, err));
    if (device->is_host) {
        for (size_t i = 0; i < count; i++) {
            out->words[0] = XXH3_64bits_withSeed(specimens[i].data, specimens[i].bytes,
                                                 out->words[0] + specimens[i].label);
        }
        return RUMOR_OK;
    }
    const rumor_fingerprint_kernels *kernels = rumor_cuda_table(RUMOR_CUDA_FINGERPRINT_SYMBOL);
    return kernels ? kernels->add(device, specimens, count, out, stream, err)
                   : rumor_fail(err, RUMOR_DEVICE, "librumor-cuda.so takes no fingerprints");
}
