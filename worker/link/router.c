/* Choosing routes, and opening the base transport before the others; see router.h. */
#include "worker/link/router.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/link/site.h"
#include "worker/link/staging.h"

/* A dying process closes its sockets one after the other, and the base's may come last. */
enum { BLAME_MS = 100 };

static const double USUAL_BACKGROUND_SHARE = 1.0 / 8;
/* As good as no limit, and its product with any count of bytes still fits an integer. */
static const double LARGEST_BACKGROUND_SHARE = 1e6;

/* A failed start of NCCL across machines is one doubt, and a slow one two. With so many in a row, a
 * worker keeps NCCL to its machine. Where it has worked before, a newcomer is the likelier cause.
 */
enum { DOUBTS_AT_FIRST = 2, DOUBTS_LATER = 6 };

typedef enum { CLOSED, CONNECTING, STARTING, UP } router_phase;

struct rumor_router {
    rumor_transport_options options;
    _Atomic double background_share;
    int64_t start_timeout_ms;
    const rumor_transport *table[RUMOR_MAX_TRANSPORTS];
    void *states[RUMOR_MAX_TRANSPORTS];
    size_t count;
    size_t base;            /* the last */
    rumor_staging *staging; /* NULL on the CPU */
    unsigned doubts, most_doubts;

    router_phase phase;
    const rumor_peers *peers;
    rumor_arena arena;
    size_t *routes[RUMOR_QUEUES]; /* by slot: a row of the table */
    size_t opened;                /* the first row that has been */
    rumor_scout *scout;           /* while it lasts */
    const rumor_site *site;       /* NULL unless a transport moves device memory */
    bool is_on_trial;             /* that transport is starting across machines */
    int64_t start_deadline_ms;
};

static bool reaches(const rumor_router *router, size_t row, size_t slot)
{
    const rumor_transport *transport = router->table[row];
    const Rumor__V1__Assignment *assignment = router->peers->assignment;
    if (transport->moves_device_memory) {
        return router->site && router->site->is_near[slot];
    }
    return (row == router->base || !assignment->forces_tls) &&
           (!transport->reaches ||
            transport->reaches(router->states[row], assignment->peers[slot]));
}

/* It has come up, and beats those that did so before it. */
static void take_routes(rumor_router *router, size_t row)
{
    const rumor_transport *transport = router->table[row];
    for (size_t slot = 0; slot < router->peers->assignment->n_peers; slot++) {
        if (reaches(router, row, slot) &&
            (!transport->has_connected || transport->has_connected(router->states[row], slot))) {
            router->routes[RUMOR_STEP_QUEUE][slot] = row;
            if (!transport->moves_device_memory) {
                router->routes[RUMOR_BACKGROUND_QUEUE][slot] = row;
            }
        }
    }
}

static void carry_chunk(void *context, rumor_operation *chunk)
{
    const rumor_router *router = context;
    size_t row = router->routes[RUMOR_STEP_QUEUE][chunk->slot];
    router->table[row]->start(router->states[row], chunk, 1);
}

static void signal_while_opening(void *router, rumor_operation *operations, size_t count)
{
    rumor_router_start_on_base(router, operations, count);
    rumor_router_wake(router);
}

rumor_status rumor_router_create(const rumor_link_options *options, rumor_router **out,
                                 rumor_error *err)
{
    rumor_router *router = *out = calloc(1, sizeof *router);
    if (!router) {
        return rumor_fail_memory(err, "a link");
    }
    router->options = (rumor_transport_options){.device = options->device,
                                                .rank = options->rank,
                                                .machine = options->machine,
                                                .advertise = options->advertise,
                                                .secret = options->secret,
                                                .secret_size = options->secret_size,
                                                .timeout_ms = options->timeout_ms,
                                                .background_share = &router->background_share,
                                                .wake = rumor_poller_wake};
    router->background_share = USUAL_BACKGROUND_SHARE;
    router->most_doubts = DOUBTS_AT_FIRST;
    router->start_timeout_ms = RUMOR_MAX(options->nccl_timeout_ms, options->timeout_ms);
    RUMOR_TRY(rumor_poller_create(&router->options.poller, err));
    RUMOR_TRY(rumor_transport_table(&options->device, router->table, &router->count, err));
    router->base = router->count - 1;
    for (size_t row = router->count; row-- > 0;) {
        RUMOR_TRY(router->table[row]->create(&router->options, &router->states[row], err));
    }
    return options->device.is_host
               ? RUMOR_OK
               : rumor_staging_create(&router->options, carry_chunk, router, &router->staging, err);
}

void rumor_router_destroy(rumor_router *router)
{
    if (router) {
        for (size_t row = 0; row < router->count; row++) {
            router->table[row]->destroy(router->states[row]);
        }
        rumor_staging_destroy(router->staging);
        rumor_poller_destroy(router->options.poller);
        rumor_arena_free(&router->arena);
    }
    free(router);
}

rumor_router_traits rumor_router_get_traits(const rumor_router *router)
{
    rumor_router_traits traits = {.concurrent = true};
    for (size_t row = 0; row < router->count; row++) {
        traits.concurrent &= router->table[row]->concurrent;
        traits.aborts_look_done |= router->table[row]->aborts_look_done;
        traits.runs_collectives |= router->table[row]->start_collective != NULL;
    }
    return traits;
}

void rumor_router_share_gpu(rumor_router *router)
{
    for (size_t row = 0; row < router->count; row++) {
        if (router->table[row]->share_gpu) {
            router->table[row]->share_gpu(router->states[row]);
        }
    }
}

void rumor_router_set_background_share(rumor_router *router, double share)
{
    router->background_share =
        share > 0 ? RUMOR_MIN(share, LARGEST_BACKGROUND_SHARE) : USUAL_BACKGROUND_SHARE;
}

void rumor_router_wake(rumor_router *router)
{
    rumor_poller_wake(router->options.poller);
}

static bool gives_up(rumor_router *router, size_t row, rumor_status status, rumor_error *err)
{
    const rumor_transport *transport = router->table[row];
    return transport->gives_up && transport->gives_up(router->states[row], status, err);
}

rumor_status rumor_router_prepare(rumor_router *router, rumor_link_state *state)
{
    const char *address = router->table[router->base]->address(router->states[router->base]);
    memcpy(state->address, address, strnlen(address, sizeof state->address - 1));
    const rumor_device *device = &router->options.device;
    rumor_status status =
        device->is_host ? RUMOR_OK : device->ops->adopt_thread(device, &state->failure);
    state->is_hopeless = status != RUMOR_OK && gives_up(router, 0, status, &state->failure);
    return status;
}

static rumor_status open_transport(rumor_router *router, size_t row, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = router->peers->assignment;
    bool *carries = RUMOR_NEW(&router->arena, bool, assignment->n_peers);
    if (!carries) {
        return rumor_fail_memory(err, "the routes");
    }
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        carries[slot] = reaches(router, row, slot);
    }
    rumor_transport_epoch epoch = {assignment, carries, signal_while_opening, router, NULL, NULL};
    if (router->table[row]->moves_device_memory) {
        epoch.site = &router->site->members;
        epoch.group = &router->site->group;
        router->is_on_trial = router->site->spans_machines;
    }
    router->opened = row;
    return router->table[row]->open(router->states[row], &epoch, err);
}

rumor_status rumor_router_open(rumor_router *router, const rumor_peers *peers, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = peers->assignment;
    rumor_arena_free(&router->arena);
    for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
        router->routes[queue] = RUMOR_NEW(&router->arena, size_t, assignment->n_peers);
        if (!router->routes[queue]) {
            return rumor_fail_memory(err, "the routes");
        }
    }
    RUMOR_TRY(router->staging ? rumor_staging_open(router->staging, assignment->n_peers, err)
                              : RUMOR_OK);
    router->peers = peers;
    router->scout = NULL;
    router->site = NULL;
    take_routes(router, router->base);
    router->phase = CONNECTING;
    return open_transport(router, router->base, err);
}

static bool stays_on_machine(const rumor_router *router)
{
    return router->doubts >= router->most_doubts;
}

static bool has_waited_long(const rumor_router *router)
{
    return rumor_now_ms() >= router->start_deadline_ms - router->start_timeout_ms / 2;
}

static void lose_trial(rumor_router *router)
{
    router->is_on_trial = false;
    router->doubts += has_waited_long(router) ? 2 : 1;
}

static void close_others(rumor_router *router)
{
    /* The first member whose time runs out ends the epoch for all. */
    if (router->is_on_trial && has_waited_long(router)) {
        lose_trial(router);
    }
    router->is_on_trial = false;
    router->phase = CLOSED;
    router->opened = router->base;
    for (size_t row = 0; row < router->base; row++) {
        router->table[row]->close(router->states[row]);
    }
    if (router->staging) {
        rumor_staging_close(router->staging);
    }
}

void rumor_router_halt(rumor_router *router)
{
    router->table[router->base]->halt(router->states[router->base]);
    close_others(router);
}

/* Peers hear of it first, since an abort can take seconds. */
void rumor_router_close(rumor_router *router)
{
    router->table[router->base]->close(router->states[router->base]);
    close_others(router);
}

/* Stable, so each peer's stay in order; and it moves nothing if all take one route. */
static void sort_by_route(const size_t *routes, rumor_operation *operations, size_t count)
{
    for (size_t i = 1; i < count; i++) {
        for (size_t k = i; k > 0 && routes[operations[k - 1].slot] > routes[operations[k].slot];
             k--) {
            rumor_operation later = operations[k - 1];
            operations[k - 1] = operations[k];
            operations[k] = later;
        }
    }
}

void rumor_router_start(rumor_router *router, rumor_operation *operations, size_t count)
{
    rumor_queue_kind queue = count > 0 ? operations->queue : RUMOR_STEP_QUEUE;
    const size_t *routes = router->routes[queue];
    sort_by_route(routes, operations, count);
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
        size_t row = routes[operations[begin].slot];
        while (end < count && routes[operations[end].slot] == row) {
            end++;
        }
        if (router->staging && queue == RUMOR_STEP_QUEUE &&
            !router->table[row]->moves_device_memory) {
            rumor_staging_start(router->staging, operations + begin, end - begin);
        } else {
            router->table[row]->start(router->states[row], operations + begin, end - begin);
        }
    }
}

void rumor_router_start_on_base(void *router, rumor_operation *operations, size_t count)
{
    const rumor_router *self = router;
    self->table[self->base]->start(self->states[self->base], operations, count);
}

bool rumor_router_runs_collective(const rumor_router *router, bool in_group)
{
    const rumor_site *site = router->site;
    return site && (in_group ? site->group.size > 0 : site->is_whole_epoch);
}

void rumor_router_start_collective(rumor_router *router, const rumor_collective *collective,
                                   bool in_group, rumor_operation *operations, size_t count)
{
    size_t row = 0;
    while (!router->table[row]->start_collective) {
        row++;
    }
    router->table[row]->start_collective(router->states[row], collective, in_group, operations,
                                         count);
}

static rumor_status begin_scouting(rumor_router *router, size_t row, rumor_error *err)
{
    const rumor_scout_parts parts = {.options = &router->options,
                                     .peers = router->peers,
                                     .base = router->table[router->base],
                                     .base_state = router->states[router->base],
                                     .signal = signal_while_opening,
                                     .context = router,
                                     .make_bootstrap = router->table[row]->make_bootstrap,
                                     .stays_on_machine = stays_on_machine(router)};
    return rumor_scout_begin(&parts, &router->arena, &router->scout, err);
}

/* All that have been opened are up. */
static rumor_status open_next(rumor_router *router, rumor_error *err)
{
    if (router->opened == 0) {
        router->phase = UP;
        return RUMOR_OK;
    }
    size_t row = router->opened - 1;
    if (router->table[row]->moves_device_memory) {
        RUMOR_TRY(router->scout ? RUMOR_OK : begin_scouting(router, row, err));
        RUMOR_TRY(rumor_scout_advance(router->scout, &router->site, err));
        if (!router->site) {
            return RUMOR_OK;
        }
        router->scout = NULL;
    }
    return open_transport(router, row, err);
}

/* `row` gets the transport that was last dealt with. */
static rumor_status advance_others(rumor_router *router, size_t *row,
                                   rumor_transport_report *report, rumor_error *err)
{
    if (router->phase == CONNECTING) {
        router->phase = STARTING;
        router->start_deadline_ms = rumor_now_ms() + router->start_timeout_ms;
    }
    for (size_t i = router->count; i-- > router->opened;) {
        report->up = i == router->base;
        if (i != router->base) {
            *row = i;
            RUMOR_TRY(router->table[i]->advance(router->states[i], report, err));
        }
        if (router->phase == STARTING && i == router->opened && report->up) {
            take_routes(router, i);
            *row = i > 0 ? i - 1 : 0;
            RUMOR_TRY(open_next(router, err));
        }
    }
    if (router->phase == UP && router->is_on_trial) {
        router->is_on_trial = false;
        router->doubts = 0;
        router->most_doubts = DOUBTS_LATER;
    }
    if (router->phase != UP && rumor_now_ms() >= router->start_deadline_ms) {
        return rumor_fail(err, RUMOR_TIMEOUT, "%s did not connect the epoch's %u members in %g s",
                          router->table[*row]->name, router->peers->assignment->members,
                          (double)router->start_timeout_ms / 1e3);
    }
    return RUMOR_OK;
}

static void sleep_for(rumor_router *router, size_t first_row, int64_t limit_us)
{
    for (size_t row = first_row; row < router->count; row++) {
        const rumor_transport *transport = router->table[row];
        if (transport->longest_sleep_us) {
            int64_t longest_us = transport->longest_sleep_us(router->states[row]);
            limit_us = RUMOR_MIN(limit_us, longest_us);
        }
    }
    rumor_poller_sleep(router->options.poller, limit_us);
}

static rumor_status advance_base(rumor_router *router, rumor_transport_report *report,
                                 rumor_error *err)
{
    return router->table[router->base]->advance(router->states[router->base], report, err);
}

/* For a failure that names no peer. If the base fails too, its error replaces that one. */
static rumor_status await_culprit(rumor_router *router, rumor_transport_report *report,
                                  rumor_error *err)
{
    int64_t deadline_ms = rumor_now_ms() + BLAME_MS;
    for (int64_t left_ms = BLAME_MS; left_ms > 0; left_ms = deadline_ms - rumor_now_ms()) {
        sleep_for(router, router->base, left_ms * 1000);
        RUMOR_TRY(advance_base(router, report, err));
    }
    return RUMOR_OK;
}

/* What a peer left in shared memory before it went has arrived. */
static void drain_others(rumor_router *router)
{
    for (size_t row = 0; router->phase == UP && row < router->base; row++) {
        if (!router->table[row]->moves_device_memory) {
            rumor_transport_report ignored = {0};
            router->table[row]->advance(router->states[row], &ignored, NULL);
        }
    }
}

/* Of a failure that names no peer. */
static rumor_status judge(rumor_router *router, size_t row, rumor_status status,
                          rumor_router_report *report, rumor_error *err)
{
    /* Noted at once, since a member that fails too may end the epoch meanwhile. */
    bool was_on_trial = router->is_on_trial;
    if (was_on_trial && status != RUMOR_UNAVAILABLE) {
        lose_trial(router);
    }
    if (status != RUMOR_PRECONDITION) {
        RUMOR_TRY(await_culprit(router, &report->transports, err));
    }
    if (router->is_on_trial) {
        lose_trial(router);
    }
    if (was_on_trial && stays_on_machine(router)) {
        const rumor_error cause = *err;
        rumor_error_set(err, status, "%.700s; this worker's machine now uses TLS to other machines",
                        cause.message);
    }
    report->is_hopeless =
        !was_on_trial && router->phase != UP && gives_up(router, row, status, err);
    return RUMOR_OK;
}

rumor_status rumor_router_advance(rumor_router *router, rumor_router_report *report,
                                  rumor_error *err)
{
    rumor_transport_report *all = &report->transports;
    rumor_status status = advance_base(router, all, err);
    if (status != RUMOR_OK) {
        drain_others(router);
        return status;
    }
    if (router->phase == CLOSED || !all->up) {
        return RUMOR_OK;
    }
    size_t row = 0;
    status = advance_others(router, &row, all, err);
    if (status != RUMOR_OK && all->peer == RUMOR_NO_RANK) {
        RUMOR_TRY(judge(router, row, status, report, err));
    }
    all->up = router->phase == UP;
    if (status == RUMOR_OK && router->staging) {
        return rumor_staging_advance(router->staging, err);
    }
    const Rumor__V1__Assignment *assignment = router->peers->assignment;
    if (status != RUMOR_OK && all->up && assignment->members == 2 && assignment->n_peers == 1) {
        all->peer = (int32_t)assignment->peers[0]->rank;
    }
    return status;
}

void rumor_router_sleep(rumor_router *router, int64_t limit_us)
{
    sleep_for(router, 0, limit_us);
}

Rumor__V1__PeerRoute rumor_router_route(const rumor_router *router, size_t slot)
{
    size_t row = router->routes[RUMOR_STEP_QUEUE][slot];
    return row == router->base ? RUMOR__V1__PEER_ROUTE__PEER_ROUTE_TLS : router->table[row]->route;
}

rumor_route_speed rumor_router_speed(rumor_router *router, size_t slot)
{
    size_t row = router->routes[RUMOR_STEP_QUEUE][slot];
    rumor_route_speed speed = router->table[row]->speed
                                  ? router->table[row]->speed(router->states[row], slot)
                                  : (rumor_route_speed){0};
    if (speed.round_trip_seconds == 0) {
        speed.round_trip_seconds = router->table[router->base]
                                       ->speed(router->states[router->base], slot)
                                       .round_trip_seconds;
    }
    return speed;
}
