/* An epoch's peers, and the bytes moved with each. */
#ifndef RUMOR_WORKER_LINK_ROSTER_H
#define RUMOR_WORKER_LINK_ROSTER_H

#include "common/arena.h"
#include "worker/link/transport.h"

/* Zero is an empty roster. */
struct rumor_roster {
    rumor_arena arena;
    Rumor__V1__Assignment *assignment; /* a copy, with its peers in rank order */
    uint64_t *sent, *received;         /* by slot */
    /* The ranks that share gradients at every step, if they get a communicator of their own. */
    const Rumor__V1__Team *group;
};

/* Copy and check an assignment. Leaves `roster` empty on failure. */
rumor_status rumor_roster_init(rumor_roster *roster, const Rumor__V1__Assignment *assignment,
                               const rumor_link_options *options, rumor_error *err);
void rumor_roster_free(rumor_roster *roster);

/* A peer's place among the assignment's peers. */
rumor_status rumor_roster_find(const rumor_roster *roster, uint32_t rank, size_t *slot,
                               rumor_error *err);
/* Both are false where there is no group. */
bool rumor_roster_is_group(const rumor_roster *roster, const Rumor__V1__Team *team);
bool rumor_roster_is_group_neighbour(const rumor_roster *roster, uint32_t rank);
/* Fill in the operations' slots. */
rumor_status rumor_roster_address(const rumor_roster *roster, rumor_operation *operations,
                                  size_t count, rumor_error *err);
/* Book finished operations, and return the bytes that they sent. */
uint64_t rumor_roster_book(rumor_roster *roster, const rumor_operation *operations, size_t count);

#endif
