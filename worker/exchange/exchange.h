/* Models on their way between nodes, and the push-sum weight that goes with them.
 *
 * The model is cut into *fragments*. A round moves each of them once, in order, and ends when the
 * last has been mixed:
 *
 *     idle -> due -> in flight -> arrived -> idle
 *
 * An exact mean takes them from due to idle, and a new epoch takes those under way back to due. */
#ifndef RUMOR_WORKER_EXCHANGE_EXCHANGE_H
#define RUMOR_WORKER_EXCHANGE_EXCHANGE_H

#include "worker/exchange/buffers.h"

typedef struct rumor_exchange rumor_exchange;

typedef enum {
    RUMOR_FRAGMENT_IDLE,
    RUMOR_FRAGMENT_DUE,
    RUMOR_FRAGMENT_IN_FLIGHT,
    RUMOR_FRAGMENT_ARRIVED,
} rumor_fragment_state;

rumor_status rumor_exchange_create(const rumor_kit *kit, rumor_buffers *buffers, uint32_t fragments,
                                   rumor_exchange **out, rumor_error *err);
/* Accepts NULL. The link must have let go of the boxes. */
void rumor_exchange_destroy(rumor_exchange *exchange);

/* How many fragments may be under way at once. */
uint32_t rumor_exchange_depth(const rumor_exchange *exchange);

/* Fit the boxes to the epoch's graph, and start again from a weight of 1. */
rumor_status rumor_exchange_begin_epoch(rumor_exchange *exchange, rumor_error *err);

/* What a copy of the state carries. */
typedef struct {
    double weight;      /* push-sum's w */
    bool round_pending; /* some fragment is not idle */
    /* The weights are old, as after a heal. Peers leave them out, and this node takes theirs in
     * their place, which ends the listening. Where all nodes listen, they mix as usual. */
    bool listens;
} rumor_exchange_state;

rumor_exchange_state rumor_exchange_get_state(const rumor_exchange *exchange);
/* With nothing in flight. A pending round starts over. It may start the listening, but never ends
 * it. */
void rumor_exchange_set_state(rumor_exchange *exchange, rumor_exchange_state state);
/* The weights have been made as new as the peers' in some other way. */
void rumor_exchange_stop_listening(rumor_exchange *exchange);

rumor_fragment_state rumor_fragment_get_state(const rumor_exchange *exchange, uint32_t fragment);
/* Nothing happens to one that is not idle. */
void rumor_fragment_make_due(rumor_exchange *exchange, uint32_t fragment);

/* The next two add to the coming writing pass: first the mixes, and then the snapshots. */

/* For one that has arrived, with its local outer step if the job has those. If it is the round's
 * last, the round must be committed first.
 * `is_untouched`: nothing but rumor_exchange_apply has written weights since its snapshot. */
rumor_status rumor_fragment_add_mix(rumor_exchange *exchange, uint32_t fragment, bool is_untouched,
                                    void *stream, rumor_error *err);
/* For one that is idle or due, which is due afterwards. */
void rumor_fragment_add_snapshot(rumor_exchange *exchange, uint32_t fragment, uint32_t round);
/* Queue that pass. `update` may be NULL. */
rumor_status rumor_exchange_apply(rumor_exchange *exchange, const rumor_update *update,
                                  void *stream, rumor_error *err);

/* Send that snapshot along its round's edges, once the pass is queued. A node is *idle* when all
 * its callers have finished. */
rumor_status rumor_fragment_post(rumor_exchange *exchange, uint32_t fragment, bool node_is_idle,
                                 void *stream, rumor_error *err);
/* For one that is in flight: the updates since its snapshot, and whether this rank's own transfers
 * have yet to end. */
uint32_t rumor_fragment_age(const rumor_exchange *exchange, uint32_t fragment);
bool rumor_fragment_is_pending(const rumor_exchange *exchange, uint32_t fragment);
/* Wait until it has arrived, together with the node's other ranks. That may show that this
 * worker's weights have run away. */
rumor_status rumor_fragment_collect(rumor_exchange *exchange, uint32_t fragment, void *stream,
                                    rumor_error *err);
/* For one that has arrived: the highest step at which it was sent. */
uint32_t rumor_fragment_heard_step(const rumor_exchange *exchange, uint32_t fragment);

/* Whether the rounds so far prove that every node is idle. */
bool rumor_exchange_all_are_idle(const rumor_exchange *exchange);

/* Make each of `values` the highest among the ranks of this node that must decide alike: those
 * that hold the same tensors, and above a staleness of 1 all of them. */
rumor_status rumor_exchange_agree(const rumor_exchange *exchange, double *values, size_t count,
                                  rumor_error *err);

#endif
