/* An epoch's peers and its group: a value that never changes. */
#ifndef RUMOR_WORKER_LINK_PEERS_H
#define RUMOR_WORKER_LINK_PEERS_H

#include "common/arena.h"
#include "worker/link/link.h"
#include "worker/transport/transport.h"

/* Zero is no epoch. */
typedef struct {
    rumor_arena arena;
    Rumor__V1__Assignment *assignment; /* a copy, with its peers in rank order */
    /* The ranks that share gradients at every step, if they may get a communicator of their own. */
    const Rumor__V1__Team *group;
} rumor_peers;

/* Copy and check an assignment. Leaves `peers` empty on failure. */
rumor_status rumor_peers_init(rumor_peers *peers, const Rumor__V1__Assignment *assignment,
                              const rumor_link_options *options, bool wants_group,
                              rumor_error *err);
void rumor_peers_free(rumor_peers *peers);

/* A peer's place among the assignment's peers. */
rumor_status rumor_peers_find(const rumor_peers *peers, uint32_t rank, size_t *slot,
                              rumor_error *err);
/* Both are false where there is no group. */
bool rumor_peers_is_group(const rumor_peers *peers, const Rumor__V1__Team *team);
bool rumor_peers_is_group_neighbour(const rumor_peers *peers, uint32_t rank);
/* Fill in the operations' slots. */
rumor_status rumor_peers_place(const rumor_peers *peers, rumor_operation *operations, size_t count,
                               rumor_error *err);

#endif
