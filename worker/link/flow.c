/* The running postings of both queues; see flow.h. */
#include "worker/link/flow.h"

#include <stdlib.h>

#include "common/clock.h"
#include "worker/link/confirmation.h"
#include "worker/link/turns.h"

struct rumor_flow {
    rumor_flow_parts parts;
    rumor_router_traits traits;
    rumor_turns *turns;
    rumor_workspace workspace;
    rumor_posting *running[RUMOR_QUEUES];
};

rumor_status rumor_flow_create(const rumor_flow_parts *parts, rumor_flow **out, rumor_error *err)
{
    rumor_flow *flow = *out = malloc(sizeof *flow);
    if (!flow) {
        return rumor_fail_memory(err, "a link");
    }
    *flow = (rumor_flow){.parts = *parts, .traits = rumor_router_get_traits(parts->router)};
    RUMOR_TRY(rumor_workspace_init(&flow->workspace, parts->device, err));
    flow->turns = rumor_turns_create(parts->device, parts->peers, parts->router,
                                     parts->queues[RUMOR_STEP_QUEUE]);
    return flow->turns ? RUMOR_OK : rumor_fail_memory(err, "a link");
}

void rumor_flow_destroy(rumor_flow *flow)
{
    if (flow) {
        rumor_workspace_free(&flow->workspace);
        free(flow->turns);
    }
    free(flow);
}

static rumor_status start_hop(rumor_flow *flow, rumor_posting *posting, rumor_error *err)
{
    posting->finished = 0;
    posting->count =
        rumor_circulant_transfers(&posting->circulant, posting->hop, posting->operations);
    RUMOR_TRY(rumor_peers_place(flow->parts.peers, posting->operations, posting->count, err));
    rumor_router_start(flow->parts.router, posting->operations, posting->count);
    return RUMOR_OK;
}

static bool transport_can_run(const rumor_flow *flow, const rumor_posting *posting)
{
    const rumor_circulant *circulant = &posting->circulant;
    const rumor_collective *collective = &circulant->collective;
    return rumor_router_runs_collective(flow->parts.router, posting->in_group) &&
           (posting->in_group || circulant->size == flow->parts.peers->assignment->members) &&
           (collective->reduces || collective->parts[0].count % circulant->size == 0);
}

static rumor_status prepare(rumor_workspace *workspace, rumor_preparation preparation,
                            rumor_error *err)
{
    RUMOR_TRY(rumor_workspace_open(workspace, err));
    RUMOR_TRY(preparation.run(preparation.context, workspace->stream, err));
    return workspace->device.ops->synchronize(&workspace->device, workspace->stream, err);
}

static rumor_status start_for_step(rumor_flow *flow, rumor_posting *posting, rumor_error *err)
{
    rumor_circulant *circulant = &posting->circulant;
    if (posting->preparation.run) {
        RUMOR_TRY(prepare(&flow->workspace, posting->preparation, err));
    }
    posting->started_seconds = rumor_now_seconds();
    if (!posting->is_collective || circulant->levels == 0) {
        rumor_router_start(flow->parts.router, posting->operations, posting->count);
        return RUMOR_OK;
    }
    if (transport_can_run(flow, posting)) {
        posting->count = rumor_circulant_as_ring(circulant, posting->operations);
        RUMOR_TRY(rumor_peers_place(flow->parts.peers, posting->operations, posting->count, err));
        rumor_router_start_collective(flow->parts.router, &circulant->collective, posting->in_group,
                                      posting->operations, posting->count);
        return RUMOR_OK;
    }
    posting->has_hops = true;
    RUMOR_TRY(rumor_circulant_place(circulant, &flow->workspace, err));
    return start_hop(flow, posting, err);
}

static void note_start(rumor_flow *flow, rumor_queue_kind queue, rumor_posting *posting)
{
    posting->next_running = flow->running[queue];
    flow->running[queue] = posting;
    rumor_queue_note_start(flow->parts.queues[queue], posting);
}

rumor_status rumor_flow_start(rumor_flow *flow, int64_t *limit_us, rumor_error *err)
{
    rumor_posting *posting = NULL;
    while ((posting = rumor_queue_unstarted(flow->parts.queues[RUMOR_BACKGROUND_QUEUE], NULL))) {
        note_start(flow, RUMOR_BACKGROUND_QUEUE, posting);
        rumor_router_start(flow->parts.router, posting->operations, posting->count);
    }
    for (;;) {
        RUMOR_TRY(rumor_turns_next(flow->turns, flow->running[RUMOR_STEP_QUEUE], &posting, limit_us,
                                   err));
        if (!posting) {
            return RUMOR_OK;
        }
        note_start(flow, RUMOR_STEP_QUEUE, posting);
        RUMOR_TRY(start_for_step(flow, posting, err));
    }
}

/* For waiters. A posting waits first for what it receives: a send is seldom what holds it up. */
static void take_stock(rumor_posting *posting)
{
    const rumor_operation *operations = posting->operations;
    bool counts = posting->confirmations == 0;
    for (; posting->finished < posting->count && operations[posting->finished].done;
         posting->finished++) {
        posting->finished_bytes += counts ? operations[posting->finished].transfer.bytes : 0;
    }
    uint64_t bytes = posting->finished_bytes;
    const rumor_operation *awaited = NULL;
    for (size_t i = posting->finished; i < posting->count; i++) {
        const rumor_operation *at = &operations[i];
        if (counts) {
            bytes += at->done ? at->transfer.bytes : at->moved_bytes;
        }
        if (!awaited || (awaited->transfer.is_send && !at->done && !at->transfer.is_send)) {
            awaited = at;
        }
    }
    atomic_store_explicit(&posting->moved_bytes, bytes, memory_order_relaxed);
    if (awaited) {
        posting->pending = (int32_t)awaited->transfer.peer;
    }
}

/* The posting's operations are all done. It is `over` unless others follow them. */
static rumor_status go_on(rumor_flow *flow, rumor_posting *posting, bool *over, rumor_error *err)
{
    const rumor_flow_parts *parts = &flow->parts;
    if (posting->confirmations == 0) {
        rumor_ledger_book(parts->ledger, posting->operations, posting->count);
    }
    if (posting->has_hops && posting->hop + 1 < rumor_circulant_hops(&posting->circulant)) {
        RUMOR_TRY(
            rumor_circulant_combine(&posting->circulant, posting->hop, &flow->workspace, err));
        posting->hop++;
        return start_hop(flow, posting, err);
    }
    bool is_due = false;
    if (flow->traits.aborts_look_done) {
        RUMOR_TRY(rumor_confirmation_advance(posting, parts->peers, parts->ledger, &is_due, err));
    }
    if (is_due) {
        posting->finished = 0;
        rumor_router_start_on_base(parts->router, posting->operations, posting->count);
    }
    *over = !is_due;
    return RUMOR_OK;
}

static rumor_status collect(rumor_flow *flow, rumor_queue_kind queue, bool *moved, rumor_error *err)
{
    for (rumor_posting **at = &flow->running[queue]; *at;) {
        rumor_posting *posting = *at;
        bool over = false;
        take_stock(posting);
        if (posting->finished == posting->count) {
            *moved = true;
            RUMOR_TRY(go_on(flow, posting, &over, err));
        }
        if (over) {
            *at = posting->next_running;
            rumor_queue_finish(flow->parts.queues[queue], posting);
        } else {
            at = &posting->next_running;
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_flow_collect(rumor_flow *flow, bool *moved, rumor_error *err)
{
    *moved |= rumor_turns_have_news(flow->turns);
    RUMOR_TRY(collect(flow, RUMOR_STEP_QUEUE, moved, err));
    return collect(flow, RUMOR_BACKGROUND_QUEUE, moved, err);
}

void rumor_flow_interrupt(rumor_flow *flow)
{
    rumor_turns_reset(flow->turns);
    for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
        flow->running[queue] = NULL;
        rumor_queue_interrupt(flow->parts.queues[queue]);
    }
}
