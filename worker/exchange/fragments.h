/* What exchange.c and mixing.c share. */
#ifndef RUMOR_WORKER_EXCHANGE_FRAGMENTS_H
#define RUMOR_WORKER_EXCHANGE_FRAGMENTS_H

#include <assert.h>

#include "worker/exchange/exchange.h"
#include "worker/exchange/rack.h"

/* How far a snapshot is trusted. The higher, the less. */
enum { SPEAKS, LISTENS, HAS_RUN_AWAY };

/* What a node's ranks agree on when a fragment has arrived. */
typedef struct {
    double listens;
    double heard_step;
    double standings[RUMOR_MAX_INBOXES];
} arrival;

typedef struct {
    rumor_range range;
    rumor_fragment_state state;
    double weight;
    bool listens;
    bool is_replaced; /* by its peers' weights, in the coming pass */
    rumor_mix pass;   /* its part of the coming one */
    /* Of its last snapshot. */
    uint32_t round;
    uint32_t age;
    uint32_t rack;
    bool was_idle;
    rumor_load load;
} model_fragment;

struct rumor_exchange {
    const rumor_kit *kit;
    rumor_buffers *buffers; /* they go with the first fragment */
    rumor_arena arena;
    uint32_t idle_rounds;
    bool has_heard_training; /* while idle */
    uint32_t listened_rounds;
    uint32_t count;
    model_fragment *fragments;
    rumor_mix *passes;
    uint32_t depth;
    uint32_t rack_count;
    uint32_t next_rack;
    rumor_rack *racks;
    arrival *arrivals; /* for each rack */
};

static inline const Rumor__V1__Assignment *assignment_of(const rumor_exchange *self)
{
    return rumor_channel_assignment(self->kit->channel);
}

static inline bool has_any(const Rumor__V1__OwnRound *edges)
{
    return edges->n_sends + edges->n_receives > 0;
}

static inline void move(model_fragment *fragment, rumor_fragment_state from,
                        rumor_fragment_state to)
{
    assert(fragment->state == from);
    (void)from;
    fragment->state = to;
}

static inline void tell_buffers(const rumor_exchange *self)
{
    rumor_buffers_set_listening(self->buffers, rumor_exchange_get_state(self).listens);
}

/* News reaches at least one more node in each period. */
static inline uint64_t rounds_to_reach_all(const rumor_exchange *self)
{
    const Rumor__V1__Assignment *assignment = assignment_of(self);
    return (uint64_t)assignment->nodes->size * assignment->n_rounds + 1;
}

#endif
