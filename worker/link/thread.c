/* The transport thread's loop, which takes the link from phase to phase. */
#include "worker/link/internal.h"

#include <sys/prctl.h>

enum { LONGEST_SLEEP_US = 60 * 1000 * 1000, TIMER_SLACK_NS = 5000 };

typedef struct {
    rumor_link *link;
    /* As they were when this turn of the loop began. */
    rumor_link_orders orders;
    rumor_link_phase phase;

    rumor_link_state state;
    bool has_opened; /* the router */
} link_loop;

static bool read_orders(link_loop *loop)
{
    pthread_mutex_lock(&loop->link->mutex);
    loop->orders = loop->link->orders;
    loop->phase = rumor_link_phase_now(loop->link);
    pthread_mutex_unlock(&loop->link->mutex);
    return !loop->orders.stops;
}

static void publish(link_loop *loop, rumor_link_phase phase)
{
    rumor_link *link = loop->link;
    loop->state.phase = phase;
    pthread_mutex_lock(&link->mutex);
    link->outcome = loop->state;
    link->outcome_resets = loop->orders.resets;
    bool counts = link->orders.resets == loop->orders.resets;
    pthread_mutex_unlock(&link->mutex);
    if (counts && link->options.changed) {
        link->options.changed(link->options.context);
    }
}

static void reset(link_loop *loop)
{
    rumor_router *router = loop->link->router;
    rumor_router_close(router);
    rumor_flow_interrupt(loop->link->flow);
    loop->has_opened = false;
    loop->state = (rumor_link_state){.epoch = loop->orders.epoch, .failed_peer = RUMOR_NO_RANK};
    rumor_status status = rumor_router_prepare(router, &loop->state);
    publish(loop, status == RUMOR_OK ? RUMOR_LINK_READY : RUMOR_LINK_FAILED);
}

/* The failure is told first, since halting can take seconds. */
static void fail(link_loop *loop, const rumor_router_report *report, const rumor_error *failure)
{
    loop->state.failed_peer = report->transports.peer;
    loop->state.unreached = report->transports.unreached;
    loop->state.is_hopeless = report->is_hopeless;
    loop->state.failure = *failure;
    publish(loop, RUMOR_LINK_FAILED);
    rumor_router_halt(loop->link->router);
    rumor_flow_interrupt(loop->link->flow);
}

static void note_speeds(rumor_link *link)
{
    for (size_t slot = 0; slot < link->peers.assignment->n_peers; slot++) {
        rumor_ledger_note_route(link->ledger, slot, rumor_router_route(link->router, slot),
                                rumor_router_speed(link->router, slot));
    }
}

static rumor_status keep_opening(link_loop *loop, rumor_router_report *report, int64_t *limit_us,
                                 rumor_error *err)
{
    rumor_link *link = loop->link;
    if (!loop->has_opened) {
        loop->has_opened = true;
        RUMOR_TRY(rumor_ledger_begin_epoch(link->ledger, &link->peers, err));
        RUMOR_TRY(rumor_router_open(link->router, &link->peers, err));
    }
    RUMOR_TRY(rumor_router_advance(link->router, report, err));
    if (report->transports.up) {
        note_speeds(link);
        publish(loop, RUMOR_LINK_UP);
        *limit_us = 0;
    }
    return RUMOR_OK;
}

static rumor_status move_data(rumor_link *link, rumor_router_report *report, int64_t *limit_us,
                              rumor_error *err)
{
    RUMOR_TRY(rumor_flow_start(link->flow, limit_us, err));
    rumor_status status = rumor_router_advance(link->router, report, err);
    /* Also after a failure: what a peer delivered before it left has arrived. */
    bool moved = false;
    rumor_status collected =
        rumor_flow_collect(link->flow, &moved, status == RUMOR_OK ? err : NULL);
    if (moved) {
        *limit_us = 0;
    }
    if (status == RUMOR_OK && report->transports.has_measured) {
        note_speeds(link);
    }
    return status == RUMOR_OK ? collected : status;
}

static void take_turn(link_loop *loop)
{
    rumor_link *link = loop->link;
    int64_t limit_us = LONGEST_SLEEP_US;
    rumor_router_report report = {.transports.peer = RUMOR_NO_RANK};
    rumor_error failure;
    rumor_status status = RUMOR_OK;
    if (loop->phase == RUMOR_LINK_RESETTING) {
        reset(loop);
    } else if (loop->phase == RUMOR_LINK_OPENING) {
        status = keep_opening(loop, &report, &limit_us, &failure);
    } else if (loop->phase == RUMOR_LINK_UP) {
        status = move_data(link, &report, &limit_us, &failure);
    } else {
        rumor_router_advance(link->router, &report, NULL);
    }
    if (status != RUMOR_OK) {
        fail(loop, &report, &failure);
    } else if (limit_us > 0) {
        rumor_router_sleep(link->router, limit_us);
    }
}

void *rumor_link_thread(void *argument)
{
    link_loop loop = {.link = argument};
    /* The default of 50 microseconds would be added to every look at a GPU. */
    prctl(PR_SET_TIMERSLACK, (unsigned long)TIMER_SLACK_NS);
    while (read_orders(&loop)) {
        take_turn(&loop);
    }
    rumor_router_close(loop.link->router);
    rumor_flow_interrupt(loop.link->flow);
    return NULL;
}
