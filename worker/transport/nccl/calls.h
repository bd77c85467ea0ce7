/* The NCCL and CUDA calls that join a communicator and move data through it. */
#ifndef RUMOR_WORKER_TRANSPORT_NCCL_CALLS_H
#define RUMOR_WORKER_TRANSPORT_NCCL_CALLS_H

#include <nccl.h>

#include "worker/backend/scratch.h"
#include "worker/transport/transport.h"

/* Transfers, or a collective and the operations that stand for it. */
typedef struct {
    bool in_group; /* a collective of the group, as opposed to one of all members */
    const rumor_collective *collective;
    rumor_operation *operations;
    size_t count;
} rumor_nccl_work;

typedef struct {
    ncclUniqueId id;
    uint32_t size, index;
    int most_blocks; /* of a kernel, each of which takes up an SM while it waits for a peer */
    const uint32_t *indices; /* by slot, if it carries transfers */
} rumor_nccl_seat;

typedef struct {
    rumor_device device;
    void *stream, *event;
    rumor_scratch staging; /* the device's copy of host buffers */

    rumor_nccl_seat seat;
    ncclComm_t comm; /* NULL while there is none */
    rumor_nccl_work work;
} rumor_nccl_calls;

/* RUMOR_PRECONDITION when NCCL objects to how it is used, RUMOR_UNAVAILABLE when another member is
 * the cause, and RUMOR_DEVICE otherwise. */
rumor_status rumor_nccl_check(ncclResult_t result, const char *action, rumor_error *err);

/* Call `free` after a failure too. */
rumor_status rumor_nccl_calls_init(rumor_nccl_calls *self, const rumor_device *device,
                                   rumor_error *err);
void rumor_nccl_calls_free(rumor_nccl_calls *self);

/* Calls for an attendant, which take a rumor_nccl_calls. After the first two, NCCL is in progress
 * for a while. */
rumor_status rumor_nccl_join(void *calls, rumor_error *err);
rumor_status rumor_nccl_launch(void *calls, rumor_error *err);
/* Wait for the kernel, and bring back what it left for the host. */
rumor_status rumor_nccl_finish(void *calls, rumor_error *err);

#endif
