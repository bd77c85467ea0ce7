/* Which batch starts next. They go in order, but for one thing: on a GPU, a group's all-reduce does
 * not wait for a round that is in flight with other groups.
 *
 * A round is followed by the group's all-gathers of what it brought, so the all-reduce has to pass
 * those too. Whether it does depends on when the round ends, yet all members must launch in one
 * order. So they vote before each all-gather, and it goes first unless all have the all-reduce
 * ready while their round is still in flight. */
#include "worker/link/internal.h"

#include "common/clock.h"
#include "common/macros.h"

/* A collective runs alone: its later steps must not pair up with another batch's transfers. */
static bool has_turn(const rumor_link *link, const rumor_batch *batch)
{
    return !link->running ||
           (link->transport->concurrent && !batch->is_collective && !link->running->is_collective);
}

/* The event is polled, not waited for on the GPU: an abort would have to wait for it there. */
static rumor_status check_stream(rumor_link *link, rumor_batch *batch, int64_t *limit_us,
                                 rumor_error *err)
{
    rumor_device *device = &link->options.device;
    bool is_reached = batch->is_reached;
    if (!is_reached) {
        RUMOR_TRY(device->ops->query_event(device, batch->event, &is_reached, err));
    }
    if (is_reached) {
        batch->is_reached = true;
        link->blocked_since = 0;
        return RUMOR_OK;
    }
    double now = rumor_now_seconds();
    if (link->blocked_since == 0) {
        link->blocked_since = now;
    }
    int64_t interval_us = rumor_poll_interval_us(now - link->blocked_since);
    *limit_us = RUMOR_MIN(*limit_us, interval_us);
    return RUMOR_OK;
}

static bool is_group_gather(const rumor_batch *batch)
{
    return batch->in_group && !batch->schedule.collective.reduces;
}

/* Only a round is in flight. Its signals cannot mix with the group's, which go to other ranks. */
static bool runs_round(const rumor_link *link)
{
    const rumor_batch *round = link->running;
    if (!round || round->next_running || !round->wants_confirmation) {
        return false;
    }
    for (size_t i = 0; i < round->count; i++) {
        if (rumor_roster_is_group_neighbour(&link->roster, round->operations[i].transfer.peer)) {
            return false;
        }
    }
    return true;
}

/* This thread may make no CUDA call beside a kernel, so it goes by what the caller has seen of the
 * stream; see rumor_link_await_stream. */
static rumor_batch *find_overtaker(rumor_link *link)
{
    if (!link->roster.group || !runs_round(link)) {
        return NULL;
    }
    pthread_mutex_lock(&link->mutex);
    rumor_batch *batch = link->queue.unstarted;
    while (batch && is_group_gather(batch)) {
        batch = batch->next;
    }
    pthread_mutex_unlock(&link->mutex);
    return batch && batch->in_group && batch->is_reached ? batch : NULL;
}

/* A member whose value is 1 wants the all-gather to go first. */
static rumor_status hold_vote(rumor_link *link, rumor_batch *gather, rumor_batch **next,
                              int64_t *limit_us, rumor_error *err)
{
    rumor_vote *vote = &link->vote;
    if (!vote->is_open) {
        vote->overtaker = find_overtaker(link);
        if (link->running && !vote->overtaker) {
            return RUMOR_OK;
        }
        vote->is_open = true;
        vote->spread = (rumor_spread){.roster = &link->roster,
                                      .signal = link->transport->signal,
                                      .transport_state = link->transport_state,
                                      .bytes = 1,
                                      .value = {vote->overtaker == NULL}};
    }
    bool moved = false;
    RUMOR_TRY(rumor_spread_advance(&vote->spread, &moved, err));
    vote->is_open = !vote->spread.done;
    gather->pending = vote->is_open ? (int32_t)vote->spread.receive.transfer.peer : RUMOR_NO_RANK;
    if (vote->spread.done) {
        gather->won_vote = vote->spread.value[0] != 0;
        *next = gather->won_vote ? NULL : vote->overtaker;
    }
    *limit_us = moved ? 0 : *limit_us;
    return RUMOR_OK;
}

bool rumor_vote_can_go_on(const rumor_vote *vote)
{
    return vote->is_open && vote->spread.receive.done && vote->spread.send.done;
}

rumor_status rumor_turns_next(rumor_link *link, rumor_batch **next, int64_t *limit_us,
                              rumor_error *err)
{
    *next = NULL;
    pthread_mutex_lock(&link->mutex);
    rumor_batch *first = link->queue.unstarted;
    pthread_mutex_unlock(&link->mutex);
    if (!first) {
        return RUMOR_OK;
    }
    if (is_group_gather(first) && !first->won_vote) {
        return hold_vote(link, first, next, limit_us, err);
    }
    if (has_turn(link, first)) {
        RUMOR_TRY(check_stream(link, first, limit_us, err));
        *next = first->is_reached ? first : NULL;
    } else if (find_overtaker(link) == first) {
        *next = first;
    }
    return RUMOR_OK;
}
