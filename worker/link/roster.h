/* An epoch's peers, and the bytes moved with each. */
#ifndef RUMOR_WORKER_LINK_ROSTER_H
#define RUMOR_WORKER_LINK_ROSTER_H

#include "common/arena.h"
#include "worker/link/transport.h"

/* Zero is an empty roster. */
typedef struct {
    rumor_arena arena;
    Rumor__V1__Assignment *assignment; /* a copy, with its peers in rank order */
    uint64_t *sent, *received;         /* by slot */
} rumor_roster;

/* Copy and check an assignment to `rank`. Leaves `roster` empty on failure. */
rumor_status rumor_roster_init(rumor_roster *roster, const Rumor__V1__Assignment *assignment,
                               uint32_t rank, rumor_error *err);
void rumor_roster_free(rumor_roster *roster);

/* A peer's place among the assignment's peers. */
rumor_status rumor_roster_find(const rumor_roster *roster, uint32_t rank, size_t *slot,
                               rumor_error *err);
/* Fill in the operations' slots. */
rumor_status rumor_roster_address(const rumor_roster *roster, rumor_operation *operations,
                                  size_t count, rumor_error *err);
/* Book finished operations, and return the bytes that they sent. */
uint64_t rumor_roster_book(rumor_roster *roster, const rumor_operation *operations, size_t count);

#endif
