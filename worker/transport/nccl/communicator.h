/* One non-blocking NCCL communicator and its stream, with one group of calls in flight at a time.
 * All of this is for the transport thread, and none of it waits for a peer. */
#ifndef RUMOR_WORKER_TRANSPORT_NCCL_COMMUNICATOR_H
#define RUMOR_WORKER_TRANSPORT_NCCL_COMMUNICATOR_H

#include "worker/transport/nccl/attendant.h"
#include "worker/transport/nccl/calls.h"

typedef enum {
    RUMOR_COMMUNICATOR_IDLE,
    RUMOR_COMMUNICATOR_CALLING,  /* the attendant is inside NCCL */
    RUMOR_COMMUNICATOR_STARTING, /* NCCL is joining, or has yet to put its kernel on the stream */
    RUMOR_COMMUNICATOR_RUNNING,  /* the attendant waits for the kernel */
} rumor_communicator_phase;

/* Zero is one that has never joined. */
typedef struct {
    rumor_attendant attendant;
    rumor_communicator_phase phase;
    double called_at;
    rumor_nccl_calls calls; /* the attendant's, while it has a call */
} rumor_communicator;

/* On any thread, once aborted. */
void rumor_communicator_free(rumor_communicator *self);

rumor_status rumor_communicator_join(rumor_communicator *self,
                                     const rumor_transport_options *options,
                                     const rumor_nccl_seat *seat, rumor_error *err);
/* Only when idle. */
void rumor_communicator_launch(rumor_communicator *self, const rumor_nccl_work *work);
/* Move on to the next phase if it has come. Work is done when the phase is idle again. */
rumor_status rumor_communicator_poll(rumor_communicator *self, rumor_error *err);
/* It was asked to join or to launch, and has not done so yet. */
bool rumor_communicator_is_launching(const rumor_communicator *self);

/* At most one of them may be launching. May take seconds. Afterwards the GPU touches none of the
 * buffers. */
void rumor_communicators_abort(rumor_communicator *all, size_t count);

#endif
