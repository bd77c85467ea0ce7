/* The step's postings go in order, but for one thing: on a GPU, a group's all-reduce does not wait
 * for a round that is in flight with other groups.
 *
 * A round is followed by the group's all-gathers of what it brought, so the all-reduce has to pass
 * those too. Whether it does depends on when the round ends, yet all members must launch in one
 * order. So they vote before each all-gather, and it goes first unless all have the all-reduce
 * ready while their round is still in flight. */
#include "worker/link/turns.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/link/group_or.h"

struct rumor_turns {
    rumor_device device;
    const rumor_peers *peers;
    rumor_router *router;
    rumor_queue *queue;
    bool concurrent;

    double blocked_since; /* when the next posting began to wait for the caller's stream, or 0 */
    bool is_voting;
    rumor_group_or vote;
    rumor_posting *overtaker; /* in the vote; NULL if this member has none */
};

rumor_turns *rumor_turns_create(const rumor_device *device, const rumor_peers *peers,
                                rumor_router *router, rumor_queue *queue)
{
    rumor_turns *turns = malloc(sizeof *turns);
    if (turns) {
        *turns = (rumor_turns){.device = *device,
                               .peers = peers,
                               .router = router,
                               .queue = queue,
                               .concurrent = rumor_router_get_traits(router).concurrent};
    }
    return turns;
}

void rumor_turns_reset(rumor_turns *turns)
{
    turns->is_voting = false;
    turns->blocked_since = 0;
}

/* A collective runs alone: its later hops must not pair up with another posting's transfers. */
static bool has_turn(const rumor_turns *turns, const rumor_posting *running,
                     const rumor_posting *posting)
{
    bool waits = posting->is_collective || posting->preparation.run;
    return !running || (turns->concurrent && !waits && !running->is_collective);
}

/* The event is polled, not waited for on the GPU: an abort would have to wait for it there. */
static rumor_status check_stream(rumor_turns *turns, rumor_posting *posting, int64_t *limit_us,
                                 rumor_error *err)
{
    bool is_reached = posting->is_reached;
    if (!is_reached) {
        RUMOR_TRY(turns->device.ops->query_event(&turns->device, posting->event, &is_reached, err));
    }
    if (is_reached) {
        posting->is_reached = true;
        turns->blocked_since = 0;
        return RUMOR_OK;
    }
    double now = rumor_now_seconds();
    if (turns->blocked_since == 0) {
        turns->blocked_since = now;
    }
    int64_t interval_us = rumor_poll_interval_us(now - turns->blocked_since);
    *limit_us = RUMOR_MIN(*limit_us, interval_us);
    return RUMOR_OK;
}

static bool is_group_gather(const rumor_posting *posting)
{
    return posting->in_group && !posting->circulant.collective.reduces;
}

/* Only a round is in flight. Its signals cannot mix with the group's, which go to other ranks. */
static bool is_lone_round(const rumor_peers *peers, const rumor_posting *running)
{
    if (!running || running->next_running || !running->wants_confirmation) {
        return false;
    }
    for (size_t i = 0; i < running->count; i++) {
        if (rumor_peers_is_group_neighbour(peers, running->operations[i].transfer.peer)) {
            return false;
        }
    }
    return true;
}

/* This thread may make no CUDA call beside a kernel, so it goes by what the caller has seen of the
 * stream; see rumor_link_await_stream. */
static rumor_posting *find_overtaker(rumor_turns *turns, const rumor_posting *running)
{
    if (!turns->peers->group || !is_lone_round(turns->peers, running)) {
        return NULL;
    }
    rumor_posting *posting = rumor_queue_unstarted(turns->queue, is_group_gather);
    return posting && posting->in_group && posting->is_reached ? posting : NULL;
}

/* A member whose value is 1 wants the all-gather to go first. */
static rumor_status hold_vote(rumor_turns *turns, const rumor_posting *running,
                              rumor_posting *gather, rumor_posting **next, int64_t *limit_us,
                              rumor_error *err)
{
    rumor_group_or *vote = &turns->vote;
    if (!turns->is_voting) {
        turns->overtaker = find_overtaker(turns, running);
        if (running && !turns->overtaker) {
            return RUMOR_OK;
        }
        *vote = (rumor_group_or){.peers = turns->peers,
                                 .signal = rumor_router_start_on_base,
                                 .context = turns->router,
                                 .value = turns->overtaker == NULL};
    }
    bool moved = false;
    RUMOR_TRY(rumor_group_or_advance(vote, &moved, err));
    turns->is_voting = !vote->done;
    gather->pending = turns->is_voting ? (int32_t)vote->receive.transfer.peer : RUMOR_NO_RANK;
    if (vote->done) {
        gather->won_vote = vote->value != 0;
        *next = gather->won_vote ? NULL : turns->overtaker;
    }
    *limit_us = moved ? 0 : *limit_us;
    return RUMOR_OK;
}

bool rumor_turns_have_news(const rumor_turns *turns)
{
    return turns->is_voting && turns->vote.receive.done && turns->vote.send.done;
}

rumor_status rumor_turns_next(rumor_turns *turns, const rumor_posting *running,
                              rumor_posting **next, int64_t *limit_us, rumor_error *err)
{
    *next = NULL;
    rumor_posting *first = rumor_queue_unstarted(turns->queue, NULL);
    if (!first) {
        return RUMOR_OK;
    }
    if (is_group_gather(first) && !first->won_vote) {
        return hold_vote(turns, running, first, next, limit_us, err);
    }
    if (has_turn(turns, running, first)) {
        RUMOR_TRY(check_stream(turns, first, limit_us, err));
        *next = first->is_reached ? first : NULL;
    } else if (find_overtaker(turns, running) == first) {
        *next = first;
    }
    return RUMOR_OK;
}
