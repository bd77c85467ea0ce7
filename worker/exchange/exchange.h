/* Models on their way between nodes, and the push-sum weight that goes with them.
 *
 * The model is cut into *fragments*, each with boxes of its own size. A round moves every fragment
 * once, together or one after another, and ends when the last has been mixed:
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

/* Fit the boxes to the epoch's graph, and start again from a weight of 1. */
rumor_status rumor_exchange_begin_epoch(rumor_exchange *exchange, rumor_error *err);

/* What a copy of the state carries. */
typedef struct {
    double weight;      /* push-sum's w */
    bool round_pending; /* some fragment is not idle */
} rumor_exchange_state;

rumor_exchange_state rumor_exchange_get_state(const rumor_exchange *exchange);
/* With nothing in flight. A pending round starts over. */
void rumor_exchange_set_state(rumor_exchange *exchange, rumor_exchange_state state);

rumor_fragment_state rumor_fragment_get_state(const rumor_exchange *exchange, uint32_t fragment);
/* Nothing happens to one that is not idle. */
void rumor_fragment_make_due(rumor_exchange *exchange, uint32_t fragment);

/* Its part of a writing pass, which does nothing until one of the next two calls adds to it. */
rumor_mix rumor_fragment_begin_pass(rumor_exchange *exchange, uint32_t fragment);
/* For one that has arrived. If it is the round's last, the round must be committed first. */
rumor_status rumor_fragment_add_mix(rumor_exchange *exchange, uint32_t fragment, rumor_mix *pass,
                                    void *stream, rumor_error *err);
/* For one that is due. */
void rumor_fragment_add_snapshot(const rumor_exchange *exchange, rumor_mix *pass);

/* Send that snapshot along the round's edges, once the pass is queued. A node is *idle* when all
 * its callers have finished. */
rumor_status rumor_fragment_post(rumor_exchange *exchange, uint32_t fragment, bool node_is_idle,
                                 void *stream, rumor_error *err);
/* For one that is in flight: whether rumor_fragment_collect would have to wait. */
bool rumor_fragment_is_pending(const rumor_exchange *exchange, uint32_t fragment);
/* Wait until it has arrived. That may show that this worker's weights have run away. */
rumor_status rumor_fragment_collect(rumor_exchange *exchange, uint32_t fragment, rumor_error *err);
/* For one that has arrived: the highest step at which it was sent. */
uint32_t rumor_fragment_heard_step(const rumor_exchange *exchange, uint32_t fragment);

/* Whether the rounds so far prove that every node is idle. */
bool rumor_exchange_all_are_idle(const rumor_exchange *exchange);

#endif
