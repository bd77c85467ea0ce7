/* What the CUDA backend supplies to the GPU's transport: NCCL, which moves data and knows nothing
 * of who is alive. The rules of transport.h apply. */
#ifndef RUMOR_WORKER_LINK_NCCL_H
#define RUMOR_WORKER_LINK_NCCL_H

#include "worker/link/transport.h"

typedef struct {
    rumor_device device;
    uint32_t rank;
    /* Called on any thread when `progress` has something to do. */
    void (*wake)(void *context);
    void *context;
} rumor_nccl_options;

/* Transfers, or a collective and the operations that stand for it. */
typedef struct {
    bool in_group; /* a collective of the group, as opposed to one of all members */
    const rumor_collective *collective;
    rumor_operation *operations;
    size_t count;
} rumor_nccl_work;

/* RUMOR_PRECONDITION means that NCCL objects to how it is used, and RUMOR_UNAVAILABLE that another
 * member is the cause. */
typedef struct {
    rumor_status (*create)(const rumor_nccl_options *options, void **self, rumor_error *err);
    void (*destroy)(void *self);
    void (*share_gpu)(void *self);

    /* Start the GPU for this thread. */
    rumor_status (*prepare)(void *self, rumor_error *err);
    /* An id for one communicator. This process must live until all members have joined it. */
    rumor_status (*make_id)(uint8_t id[RUMOR_BOOTSTRAP_BYTES], rumor_error *err);
    /* `group` may be NULL. Otherwise its members have one `group_id`. */
    rumor_status (*open)(void *self, const Rumor__V1__Assignment *assignment,
                         const Rumor__V1__Team *group, const uint8_t *group_id, rumor_error *err);
    void (*close)(void *self);

    /* With nothing in flight, except that a group's collective may follow transfers that are. */
    void (*start)(void *self, const rumor_nccl_work *work);
    rumor_status (*progress)(void *self, bool *up, rumor_error *err);
    int64_t (*longest_sleep_us)(void *self);
} rumor_nccl;

#define RUMOR_NCCL_TRANSPORT_SYMBOL "rumor_nccl_transport"
RUMOR_API extern const rumor_nccl rumor_nccl_transport;

#endif
