/* A link's life, and the control thread's orders to it. */
#include "worker/link/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/thread.h"

static rumor_status keep_options(rumor_link *link, rumor_error *err)
{
    rumor_link_options *options = &link->options;
    if (!options->advertise || !*options->advertise || options->timeout_ms <= 0) {
        return rumor_fail(err, RUMOR_INVALID, "a link needs an address to advertise and a timeout");
    }
    if (options->secret_size == 0) {
        return rumor_fail(err, RUMOR_INVALID, "a link needs the job's secret");
    }
    uint8_t *secret = RUMOR_NEW(&link->arena, uint8_t, options->secret_size);
    options->advertise = rumor_arena_strdup(&link->arena, options->advertise);
    if (!secret || !options->advertise) {
        return rumor_fail_memory(err, "a link");
    }
    options->secret = memcpy(secret, options->secret, options->secret_size);
    return RUMOR_OK;
}

static rumor_status start(rumor_link *link, rumor_error *err)
{
    const rumor_device *device = &link->options.device;
    RUMOR_TRY(keep_options(link, err));
    RUMOR_TRY(rumor_router_create(&link->options, &link->router, err));
    link->ledger = rumor_ledger_create();
    rumor_queue *step = rumor_queue_create(RUMOR_STEP_QUEUE, device);
    rumor_queue *background = rumor_queue_create(RUMOR_BACKGROUND_QUEUE, device);
    link->queues[RUMOR_STEP_QUEUE] = step;
    link->queues[RUMOR_BACKGROUND_QUEUE] = background;
    if (!link->ledger || !step || !background) {
        return rumor_fail_memory(err, "a link");
    }
    const rumor_flow_parts parts = {
        device, &link->peers, link->router, link->ledger, {step, background}};
    RUMOR_TRY(rumor_flow_create(&parts, &link->flow, err));
    RUMOR_TRY(rumor_thread_start(&link->thread, "rumor-link", rumor_link_thread, link, err));
    link->has_thread = true;
    return RUMOR_OK;
}

rumor_status rumor_link_create(const rumor_link_options *options, rumor_link **out,
                               rumor_error *err)
{
    *out = NULL;
    rumor_link *link = calloc(1, sizeof *link);
    if (!link) {
        return rumor_fail_memory(err, "a link");
    }
    link->options = *options;
    link->pid = getpid();
    link->outcome = (rumor_link_state){.phase = RUMOR_LINK_READY, .failed_peer = RUMOR_NO_RANK};
    pthread_mutex_init(&link->mutex, NULL);
    rumor_status status = start(link, err);
    if (status != RUMOR_OK) {
        rumor_link_destroy(link);
        return status;
    }
    *out = link;
    return RUMOR_OK;
}

void rumor_link_destroy(rumor_link *link)
{
    if (!link || link->pid != getpid()) {
        return;
    }
    if (link->has_thread) {
        pthread_mutex_lock(&link->mutex);
        link->orders.stops = true;
        pthread_mutex_unlock(&link->mutex);
        rumor_router_wake(link->router);
        pthread_join(link->thread, NULL);
    }
    rumor_router_destroy(link->router);
    link->options.device.ops->destroy_event(&link->options.device, link->mark);
    rumor_flow_destroy(link->flow);
    rumor_queue_destroy(link->queues[RUMOR_STEP_QUEUE]);
    rumor_queue_destroy(link->queues[RUMOR_BACKGROUND_QUEUE]);
    rumor_ledger_destroy(link->ledger);
    rumor_peers_free(&link->peers);
    rumor_arena_free(&link->arena);
    pthread_mutex_destroy(&link->mutex);
    free(link);
}

void rumor_link_share_gpu(rumor_link *link)
{
    rumor_router_share_gpu(link->router);
}

void rumor_link_set_background_share(rumor_link *link, double bytes_for_each_step_byte)
{
    rumor_router_set_background_share(link->router, bytes_for_each_step_byte);
}

void rumor_link_reset(rumor_link *link, uint32_t epoch)
{
    pthread_mutex_lock(&link->mutex);
    link->orders.resets++;
    link->orders.epoch = epoch;
    link->orders.opens = false;
    pthread_mutex_unlock(&link->mutex);
    rumor_router_wake(link->router);
}

rumor_status rumor_link_open(rumor_link *link, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    rumor_peers peers;
    bool wants_group = rumor_router_get_traits(link->router).runs_collectives;
    RUMOR_TRY(rumor_peers_init(&peers, assignment, &link->options, wants_group, err));
    pthread_mutex_lock(&link->mutex);
    if (rumor_link_phase_now(link) == RUMOR_LINK_READY && link->orders.epoch == assignment->epoch &&
        assignment->epoch != 0) {
        rumor_peers previous = link->peers;
        link->peers = peers;
        peers = previous;
        link->orders.opens = true;
    }
    pthread_mutex_unlock(&link->mutex);
    rumor_router_wake(link->router);
    rumor_peers_free(&peers);
    return RUMOR_OK;
}

void rumor_link_get_state(rumor_link *link, rumor_link_state *state)
{
    pthread_mutex_lock(&link->mutex);
    rumor_link_phase phase = rumor_link_phase_now(link);
    *state = phase == RUMOR_LINK_RESETTING
                 ? (rumor_link_state){.epoch = link->orders.epoch, .failed_peer = RUMOR_NO_RANK}
                 : link->outcome;
    state->phase = phase;
    pthread_mutex_unlock(&link->mutex);
}

static rumor_ledger_entry read_entry(rumor_link *link, uint32_t peer)
{
    pthread_mutex_lock(&link->mutex);
    uint32_t epoch = link->orders.epoch;
    pthread_mutex_unlock(&link->mutex);
    return rumor_ledger_read(link->ledger, epoch, peer);
}

rumor_route_speed rumor_link_speed(rumor_link *link, uint32_t peer)
{
    return read_entry(link, peer).speed;
}

Rumor__V1__PeerRoute rumor_link_route(rumor_link *link, uint32_t peer)
{
    return read_entry(link, peer).route;
}

void rumor_link_traffic(rumor_link *link, uint32_t peer, uint64_t *sent, uint64_t *received)
{
    rumor_ledger_entry entry = read_entry(link, peer);
    *sent = entry.sent;
    *received = entry.received;
}

uint64_t rumor_link_total_sent(rumor_link *link)
{
    return rumor_ledger_total_sent(link->ledger);
}
