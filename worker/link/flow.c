/* Batches on the transport thread: starting them in order, stepping collectives, finishing. */
#include "worker/link/internal.h"

/* A batch waits first for what it receives: a send is seldom what holds it up. */
static void note_pending(rumor_batch *batch)
{
    const rumor_operation *operations = batch->operations;
    while (batch->finished < batch->count && operations[batch->finished].done) {
        batch->finished++;
    }
    if (batch->finished == batch->count) {
        return;
    }
    size_t i = batch->finished;
    while (i < batch->count && (operations[i].done || operations[i].transfer.is_send)) {
        i++;
    }
    batch->pending = (int32_t)operations[i < batch->count ? i : batch->finished].transfer.peer;
}

static rumor_status start_operations(rumor_link *link, rumor_batch *batch, rumor_error *err)
{
    batch->finished = 0;
    if (batch->count == 0) {
        return RUMOR_OK;
    }
    const rumor_transport *transport = link->transport;
    rumor_start *start = batch->confirmations > 0 ? transport->signal : transport->start;
    return start(link->transport_state, batch->operations, batch->count, err);
}

static rumor_status start_step(rumor_link *link, rumor_batch *batch, rumor_error *err)
{
    batch->count = rumor_schedule_transfers(&batch->schedule, batch->step, batch->operations);
    RUMOR_TRY(rumor_roster_address(&link->roster, batch->operations, batch->count, err));
    return start_operations(link, batch, err);
}

static bool backend_can_run(const rumor_link *link, const rumor_batch *batch)
{
    const rumor_schedule *schedule = &batch->schedule;
    const rumor_collective *collective = &schedule->collective;
    return link->transport->start_collective &&
           (batch->in_group || schedule->size == link->roster.assignment->members) &&
           (collective->reduces || collective->parts[0].count % schedule->size == 0);
}

static rumor_status start_batch(rumor_link *link, rumor_batch *batch, rumor_error *err)
{
    rumor_schedule *schedule = &batch->schedule;
    batch->is_stepwise = false;
    batch->confirmations = 0;
    if (!batch->is_collective || schedule->rounds == 0) {
        return start_operations(link, batch, err);
    }
    if (backend_can_run(link, batch)) {
        batch->finished = 0;
        batch->count = rumor_schedule_as_ring(schedule, batch->operations);
        RUMOR_TRY(rumor_roster_address(&link->roster, batch->operations, batch->count, err));
        return link->transport->start_collective(link->transport_state, &schedule->collective,
                                                 batch->in_group, batch->operations, batch->count,
                                                 err);
    }
    batch->is_stepwise = true;
    batch->step = 0;
    RUMOR_TRY(rumor_schedule_place(schedule, &link->workspace, err));
    return start_step(link, batch, err);
}

rumor_status rumor_flow_start(rumor_link *link, int64_t *limit_us, rumor_error *err)
{
    for (;;) {
        rumor_batch *batch = NULL;
        RUMOR_TRY(rumor_turns_next(link, &batch, limit_us, err));
        if (!batch) {
            return RUMOR_OK;
        }
        batch->next_running = link->running;
        link->running = batch;
        RUMOR_TRY(start_batch(link, batch, err));
        /* One that overtakes is done and gone before any other starts. */
        pthread_mutex_lock(&link->mutex);
        if (link->queue.unstarted == batch) {
            link->queue.unstarted = batch->next;
        }
        pthread_mutex_unlock(&link->mutex);
    }
}

static uint32_t confirmations_due(const rumor_link *link, const rumor_batch *batch)
{
    if (!link->transport->aborts_look_done) {
        return 0;
    }
    return batch->is_collective ? batch->schedule.rounds : batch->wants_confirmation;
}

/* A rank starts nothing after it has aborted, so a later signal vouches for its transfers. */
static rumor_status start_confirmation(rumor_link *link, rumor_batch *batch, rumor_error *err)
{
    if (batch->is_collective) {
        batch->count =
            rumor_schedule_barrier(&batch->schedule, batch->confirmations, batch->operations);
        RUMOR_TRY(rumor_roster_address(&link->roster, batch->operations, batch->count, err));
    }
    for (size_t i = 0; i < batch->count; i++) {
        batch->operations[i].transfer.bytes = 0;
        batch->operations[i].done = false;
    }
    batch->confirmations++;
    return start_operations(link, batch, err);
}

/* The batch's operations are all done. It is `over` unless it has another step. */
static rumor_status end_step(rumor_link *link, rumor_batch *batch, bool *over, rumor_error *err)
{
    pthread_mutex_lock(&link->mutex);
    link->total_sent += rumor_roster_book(&link->roster, batch->operations, batch->count);
    pthread_mutex_unlock(&link->mutex);
    if (batch->is_stepwise && batch->step + 1 < rumor_schedule_steps(&batch->schedule)) {
        RUMOR_TRY(rumor_schedule_combine(&batch->schedule, batch->step, &link->workspace, err));
        batch->step++;
        return start_step(link, batch, err);
    }
    *over = batch->confirmations == confirmations_due(link, batch);
    return *over ? RUMOR_OK : start_confirmation(link, batch, err);
}

rumor_status rumor_flow_collect(rumor_link *link, bool *moved, rumor_error *err)
{
    *moved |= rumor_vote_can_go_on(&link->vote);
    for (rumor_batch **at = &link->running; *at;) {
        rumor_batch *batch = *at;
        bool over = false;
        note_pending(batch);
        if (batch->finished == batch->count) {
            *moved = true;
            RUMOR_TRY(end_step(link, batch, &over, err));
        }
        if (!over) {
            at = &batch->next_running;
            continue;
        }
        *at = batch->next_running;
        pthread_mutex_lock(&link->mutex);
        rumor_queue_finish(&link->queue, batch);
        pthread_mutex_unlock(&link->mutex);
        pthread_cond_broadcast(&link->settled);
    }
    return RUMOR_OK;
}

void rumor_flow_interrupt(rumor_link *link)
{
    link->running = NULL;
    link->vote.is_open = false;
    link->blocked_since = 0;
    pthread_mutex_lock(&link->mutex);
    rumor_queue_interrupt(&link->queue);
    pthread_mutex_unlock(&link->mutex);
    pthread_cond_broadcast(&link->settled);
}
