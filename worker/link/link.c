/* A link's life, and the control thread's orders to it. */
#include "worker/link/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/thread.h"

static rumor_status keep_options(rumor_link *link, rumor_error *err)
{
    rumor_link_options *options = &link->options;
    if (!options->advertise || !*options->advertise || options->timeout_ms <= 0) {
        return rumor_fail(err, RUMOR_INVALID, "a link needs an address to advertise and a timeout");
    }
    options->nccl_timeout_ms = RUMOR_MAX(options->nccl_timeout_ms, options->timeout_ms);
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
    RUMOR_TRY(rumor_workspace_init(&link->workspace, device, err));
    RUMOR_TRY(keep_options(link, err));
    link->transport = device->is_host ? &rumor_tcp_transport : &rumor_gpu_transport;
    RUMOR_TRY(link->transport->create(&link->options, &link->transport_state, err));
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
    link->state = (rumor_link_state){.phase = RUMOR_LINK_READY, .failed_peer = RUMOR_NO_RANK};
    pthread_mutex_init(&link->mutex, NULL);
    rumor_cond_init(&link->settled);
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
        link->stopping = true;
        pthread_mutex_unlock(&link->mutex);
        link->transport->wake(link->transport_state);
        pthread_join(link->thread, NULL);
    }
    if (link->transport) {
        link->transport->destroy(link->transport_state);
    }
    link->options.device.ops->destroy_event(&link->options.device, link->mark);
    rumor_queue_free(&link->queue, &link->options.device);
    rumor_workspace_free(&link->workspace);
    rumor_roster_free(&link->roster);
    rumor_arena_free(&link->arena);
    pthread_cond_destroy(&link->settled);
    pthread_mutex_destroy(&link->mutex);
    free(link);
}

void rumor_link_share_gpu(rumor_link *link)
{
    if (link->transport->share_gpu) {
        link->transport->share_gpu(link->transport_state);
    }
}

void rumor_link_reset(rumor_link *link, uint32_t epoch, bool makes_bootstrap)
{
    pthread_mutex_lock(&link->mutex);
    link->state = (rumor_link_state){
        .epoch = epoch, .phase = RUMOR_LINK_RESETTING, .failed_peer = RUMOR_NO_RANK};
    link->makes_bootstrap = makes_bootstrap && epoch != 0;
    link->resets++;
    pthread_mutex_unlock(&link->mutex);
    link->transport->wake(link->transport_state);
}

rumor_status rumor_link_open(rumor_link *link, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    rumor_roster roster;
    RUMOR_TRY(rumor_roster_init(&roster, assignment, &link->options, err));
    pthread_mutex_lock(&link->mutex);
    if (link->state.phase == RUMOR_LINK_READY && link->state.epoch == assignment->epoch &&
        assignment->epoch != 0) {
        rumor_roster previous = link->roster;
        link->roster = roster;
        roster = previous;
        link->state.phase = RUMOR_LINK_OPENING;
    }
    pthread_mutex_unlock(&link->mutex);
    link->transport->wake(link->transport_state);
    rumor_roster_free(&roster);
    return RUMOR_OK;
}

void rumor_link_get_state(rumor_link *link, rumor_link_state *state)
{
    pthread_mutex_lock(&link->mutex);
    *state = link->state;
    pthread_mutex_unlock(&link->mutex);
}

void rumor_link_traffic(rumor_link *link, uint32_t peer, uint64_t *sent, uint64_t *received)
{
    size_t slot = 0;
    pthread_mutex_lock(&link->mutex);
    const rumor_roster *roster = &link->roster;
    bool known = rumor_roster_find(roster, peer, &slot, NULL) == RUMOR_OK &&
                 roster->assignment->epoch == link->state.epoch;
    *sent = known ? roster->sent[slot] : 0;
    *received = known ? roster->received[slot] : 0;
    pthread_mutex_unlock(&link->mutex);
}

uint64_t rumor_link_total_sent(rumor_link *link)
{
    pthread_mutex_lock(&link->mutex);
    uint64_t total = link->total_sent;
    pthread_mutex_unlock(&link->mutex);
    return total;
}
