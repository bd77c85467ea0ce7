/* A thread that copies between a GPU and pinned memory. Any CUDA call can be held up behind a
 * kernel that waits for a peer, and the transport thread must stay free to abort that kernel. */
#ifndef RUMOR_WORKER_LINK_COPIER_H
#define RUMOR_WORKER_LINK_COPIER_H

#include <stdatomic.h>

#include "worker/transport/transport.h"

enum { RUMOR_COPY_BYTES = 1 << 20 };

typedef struct rumor_copier rumor_copier;

typedef struct rumor_copy {
    void *pinned; /* if NULL, the copier allocates RUMOR_COPY_BYTES, which the caller releases */
    void *on_device;
    size_t bytes;
    bool to_device;
    atomic_bool done;
    struct rumor_copy *next;
} rumor_copy;

/* It wakes the transport thread whenever it has news. Destroy *out after a failure too. */
rumor_status rumor_copier_create(const rumor_transport_options *options, rumor_copier **out,
                                 rumor_error *err);
/* Accepts NULL. */
void rumor_copier_destroy(rumor_copier *copier);

void rumor_copier_add(rumor_copier *copier, rumor_copy *copy);
/* Fails if a copy has. */
rumor_status rumor_copier_check(rumor_copier *copier, rumor_error *err);
/* Forget the copies that have not begun, wait for the rest, and forget a failure. */
void rumor_copier_settle(rumor_copier *copier);

#endif
