/* One non-blocking NCCL communicator and its stream, with one group of calls in flight at a time.
 * Nothing here waits for a peer. All of it runs on the transport thread, which is what makes an
 * abort safe. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_NCCL_COMMUNICATOR_H
#define RUMOR_WORKER_BACKEND_CUDA_NCCL_COMMUNICATOR_H

#include <nccl.h>

#include "worker/backend/cuda/nccl/watcher.h"
#include "worker/backend/cuda/runtime.h"
#include "worker/backend/scratch.h"
#include "worker/link/transport.h"

/* Set `device` and `wake_fd`, and zero the rest. */
typedef struct {
    rumor_device device;
    int wake_fd; /* an eventfd, written when launched work is done */

    /* Made at the first join. */
    cudaStream_t stream;
    rumor_watcher watcher;
    rumor_scratch staging; /* the device's copy of host buffers */

    ncclComm_t comm; /* NULL while there is none */
    const Rumor__V1__Assignment *assignment;
    /* In flight: transfers, or a collective and the operations that stand for it. */
    rumor_operation *operations;
    size_t count;
    const rumor_collective *collective;
} rumor_communicator;

/* On any thread, while there is no communicator. */
void rumor_communicator_free(rumor_communicator *self);

/* An id for one communicator. This process must live until all members have joined it. */
rumor_status rumor_communicator_make_id(rumor_link_state *state, rumor_error *err);

rumor_status rumor_communicator_join(rumor_communicator *self,
                                     const Rumor__V1__Assignment *assignment, rumor_error *err);
/* Only when idle. `collective` may be NULL. */
rumor_status rumor_communicator_launch(rumor_communicator *self, const rumor_collective *collective,
                                       rumor_operation *operations, size_t count, rumor_error *err);
/* `idle`: it has joined, and what was launched is done. */
rumor_status rumor_communicator_poll(rumor_communicator *self, bool *idle, rumor_error *err);
/* May take seconds. Afterwards the GPU touches none of the buffers. */
void rumor_communicator_abort(rumor_communicator *self);

#endif
