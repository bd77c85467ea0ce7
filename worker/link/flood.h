/* Agreeing by signals among members who each know only their own peers. */
#ifndef RUMOR_WORKER_LINK_FLOOD_H
#define RUMOR_WORKER_LINK_FLOOD_H

#include "worker/link/peers.h"

/* One message each way with some of the peers. */
typedef struct {
    const Rumor__V1__Assignment *assignment;
    rumor_signal *signal;
    void *context;
    rumor_operation *operations; /* room for two a peer */
    size_t count;
} rumor_swap;

/* Both messages stay in place until the swap is done. */
void rumor_swap_add(rumor_swap *swap, size_t slot, void *out, void *in, size_t bytes);
/* If so, it is empty again. */
bool rumor_swap_is_done(rumor_swap *swap);

typedef struct {
    uint8_t flag;
    uint8_t bootstrap[RUMOR_BOOTSTRAP_BYTES];
} rumor_flood_value;

/* Finds the members that a chosen set of edges connects, and the bitwise OR of their values. */
typedef struct {
    rumor_swap swap;
    bool *edges; /* by slot: those still in use */
    size_t bytes;
    uint8_t *own, *heard; /* messages: one, and one for each slot */
    bool has_begun;
} rumor_flood;

/* False when memory runs out. */
bool rumor_flood_init(rumor_flood *flood, rumor_arena *arena,
                      const Rumor__V1__Assignment *assignment, rumor_signal *signal, void *context);
/* `edges` is by slot, and both ends of each must agree. */
void rumor_flood_begin(rumor_flood *flood, const bool *edges, const rumor_flood_value *value);
/* True once it is done. */
bool rumor_flood_advance(rumor_flood *flood);

const rumor_flood_value *rumor_flood_result(const rumor_flood *flood);
bool rumor_flood_has_found(const rumor_flood *flood, uint32_t index);
/* How many of the members that it has found come before this index of the epoch's. */
uint32_t rumor_flood_count_before(const rumor_flood *flood, uint32_t index);

#endif
