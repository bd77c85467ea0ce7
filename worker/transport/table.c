/* The table of transports. A peer's route is the first one that reaches it. */
#include "worker/transport/shm/transport.h"

rumor_status rumor_transport_table(const rumor_device *device,
                                   const rumor_transport *table[RUMOR_MAX_TRANSPORTS],
                                   size_t *count, rumor_error *err)
{
    *count = 0;
    if (!device->is_host) {
        const rumor_transport *nccl = rumor_cuda_table("rumor_nccl_transport");
        if (!nccl) {
            return rumor_fail(err, RUMOR_DEVICE, "the CUDA backend has no NCCL transport");
        }
        table[(*count)++] = nccl;
    }
    table[(*count)++] = &rumor_shm_transport;
    table[(*count)++] = &rumor_tcp_transport;
    return RUMOR_OK;
}
