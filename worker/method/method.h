/* A way to average: what happens to the model around each step.
 *
 * The stepper shares gradients, commits and checks the weights, whatever the method. Only `step`
 * and `start_round` must not be NULL. */
#ifndef RUMOR_WORKER_METHOD_METHOD_H
#define RUMOR_WORKER_METHOD_METHOD_H

#include "worker/exchange/exchange.h"
#include "worker/exchange/gradients.h"

/* What a method is called with. */
typedef struct {
    const rumor_kit *kit;
    rumor_exchange *exchange;
    rumor_buffers *buffers;
    rumor_gradients *gradients;
    void *state; /* its own, zeroed at first */
    void *stream;
    double lr_scale;
    bool has_finished; /* the caller has */
    bool node_is_idle; /* and so have all callers of its node */
    /* Set by the method when it learns that every node is idle, and no round is needed any more. */
    bool job_is_idle;
    double disagreement; /* set by a method whose passes do not measure it */
} rumor_turn;

typedef struct {
    size_t state_bytes;
    /* How many the exchange cuts the model into; NULL for one. */
    uint32_t (*count_fragments)(const rumor_sync *sync);
    /* By how much it multiplies an update, which a caller's own must be told; NULL for 1. */
    double (*update_scale)(const rumor_sync *sync);
    /* For what `state` points to. `destroy` follows a failure too, and the link has by then let go
     * of all memory. */
    rumor_status (*create)(rumor_turn *turn, rumor_error *err);
    void (*destroy)(rumor_turn *turn);
    /* End any thread that uses the link. It may be repeated, and `destroy` follows. */
    void (*stop)(rumor_turn *turn);
    /* On entering the next epoch, of any purpose, before its copies. The channel has its
     * assignment, and transfers work. */
    rumor_status (*enter_epoch)(rumor_turn *turn, rumor_error *err);
    /* Once the members have agreed on their step and round. */
    rumor_status (*begin_epoch)(rumor_turn *turn, rumor_error *err);
    /* While the epoch is open: wait for what the step needs. `next` has the step counted, and is
     * committed afterwards. */
    rumor_status (*before_step)(rumor_turn *turn, rumor_progress *next, rumor_error *err);
    /* The committed step's writing pass, and whatever follows it. If the channel is no longer
     * open, the step is taken alone and nothing of `next` but the step was committed. */
    rumor_status (*step)(rumor_turn *turn, const rumor_update *update, rumor_error *err);
    /* Start a round outside a step: one that an earlier epoch left pending, or for an idle node,
     * the next. */
    rumor_status (*start_round)(rumor_turn *turn, rumor_error *err);
    /* For an idle node: complete what is in flight. */
    rumor_status (*drain)(rumor_turn *turn, rumor_error *err);
} rumor_method;

#define METHOD(word, ...) extern const rumor_method rumor_method_##word;
#include "common/methods.def"
#undef METHOD

#endif
