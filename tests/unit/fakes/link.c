/* A fake link's way from phase to phase. A fibre stands for its transport thread. */
#include "tests/unit/fakes/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/fakes/holdings.h"

enum { LATEST_MS = 25 };

fake_network_settings fake_network;

static rumor_link *links;

int64_t fake_link_delay_ms(void)
{
    return 1 + (fake_chance(fake_network.trouble) ? fake_below(LATEST_MS) : 0);
}

void fake_link_count_traffic(rumor_link *from, rumor_link *to, size_t bytes)
{
    from->sent[to->options.rank] += bytes;
    from->total_sent += bytes;
    to->received[from->options.rank] += bytes;
}

void fake_link_alert(rumor_link *link)
{
    link->has_news = true;
    fake_wake(link);
}

void fake_network_notice(void)
{
    for (rumor_link *link = links; link; link = link->next) {
        fake_link_alert(link);
    }
}

static void alert_peers(const rumor_link *link)
{
    for (rumor_link *other = links; other; other = other->next) {
        if (other->peer_pids[link->options.rank] == link->pid) {
            fake_link_alert(other);
        }
    }
}

rumor_link *fake_link_peer(const rumor_link *link, uint32_t rank)
{
    rumor_link *peer = links;
    while (peer && peer->pid != link->peer_pids[rank]) {
        peer = peer->next;
    }
    return peer && peer->kept_epoch == link->kept_epoch ? peer : NULL;
}

static void publish(rumor_link *link, rumor_link_phase phase)
{
    link->state.phase = phase;
    fake_wake(&link->state);
    if (link->options.changed) {
        link->options.changed(link->options.context);
    }
}

static int64_t reset(rumor_link *link)
{
    int64_t aborting_ms = fake_network.aborting_ms ? fake_network.aborting_ms() : 0;
    if (fake_now_ms() < aborting_ms) {
        return aborting_ms;
    }
    fake_postings_interrupt(link);
    rumor_link_state *state = &link->state;
    link->kept_epoch = state->epoch;
    link->has_opened = false;
    link->notice_ms = 0;
    memset(link->peer_pids, 0, sizeof link->peer_pids);
    memset(link->sent, 0, sizeof link->sent);
    memset(link->received, 0, sizeof link->received);
    alert_peers(link);
    snprintf(state->address, sizeof state->address, "pid %u", link->pid);
    publish(link, RUMOR_LINK_READY);
    return FAKE_NEVER;
}

static void fail(rumor_link *link, int32_t peer, const char *why)
{
    fake_postings_interrupt(link);
    link->state.failed_peer = fake_network.is_silent ? RUMOR_NO_RANK : peer;
    rumor_error_set(&link->state.failure, RUMOR_UNAVAILABLE, "%s", why);
    publish(link, RUMOR_LINK_FAILED);
}

typedef struct {
    int32_t lost;
    int32_t awaited;
    uint64_t unreached; /* by rank */
} survey;

static survey survey_peers(const rumor_link *link)
{
    survey found = {RUMOR_NO_RANK, RUMOR_NO_RANK, 0};
    for (uint32_t rank = FAKE_MOST_RANKS; rank-- > 0;) {
        if (link->peer_pids[rank] == 0) {
            continue;
        }
        const rumor_link *peer = fake_link_peer(link, rank);
        bool is_blocked =
            fake_network.is_blocked && fake_network.is_blocked(link->options.rank, rank);
        bool is_cut = fake_network.is_cut && !link->is_relayed[rank] &&
                      fake_network.is_cut(link->options.rank, rank);
        bool is_lost =
            is_cut ? link->state.phase == RUMOR_LINK_UP : !peer && !fake_network.is_silent;
        if (is_blocked || is_lost) {
            found.lost = (int32_t)rank;
        }
        if (is_blocked || is_cut || !peer || !peer->has_opened) {
            found.awaited = (int32_t)rank;
            found.unreached |= UINT64_C(1) << rank;
        }
    }
    return found;
}

/* Returns when to look again. */
static int64_t look_after(rumor_link *link)
{
    if (link->state.phase == RUMOR_LINK_OPENING && !link->has_opened) {
        link->has_opened = true;
        link->open_deadline_ms = fake_now_ms() + link->options.timeout_ms;
        alert_peers(link);
    }
    survey peers = survey_peers(link);
    if (peers.lost != RUMOR_NO_RANK && link->notice_ms == 0) {
        link->notice_ms = fake_now_ms() + fake_link_delay_ms();
    }
    if (peers.lost != RUMOR_NO_RANK && fake_now_ms() >= link->notice_ms) {
        fail(link, peers.lost, "connection reset");
        return FAKE_NEVER;
    }
    int64_t notice_ms = peers.lost != RUMOR_NO_RANK ? link->notice_ms : FAKE_NEVER;
    if (link->state.phase == RUMOR_LINK_UP) {
        int64_t done_ms = fake_postings_advance(link);
        int64_t background_ms = fake_background_advance(link);
        return RUMOR_MIN(RUMOR_MIN(done_ms, background_ms), notice_ms);
    }
    if (peers.awaited == RUMOR_NO_RANK) {
        publish(link, RUMOR_LINK_UP);
    } else if (fake_now_ms() >= link->open_deadline_ms) {
        rumor_unreached *unreached = &link->state.unreached;
        for (uint32_t rank = 0; rank < FAKE_MOST_RANKS; rank++) {
            if (peers.unreached >> rank & 1) {
                unreached->ranks[unreached->count++] = rank;
            }
        }
        fail(link, peers.awaited, "no connection");
    }
    return RUMOR_MIN(link->open_deadline_ms, notice_ms);
}

static void *run_link(void *argument)
{
    rumor_link *link = argument;
    while (!link->is_stopping) {
        link->has_news = false;
        int64_t next_ms = FAKE_NEVER;
        if (link->state.phase == RUMOR_LINK_RESETTING) {
            next_ms = reset(link);
        } else if (link->state.phase == RUMOR_LINK_OPENING || link->state.phase == RUMOR_LINK_UP) {
            next_ms = look_after(link);
        }
        if (!link->has_news) {
            fake_wait(link, next_ms);
        }
    }
    fake_postings_interrupt(link);
    return NULL;
}

static void unplug(void *thing, size_t size)
{
    (void)size;
    rumor_link **place = &links;
    while (*place != thing) {
        place = &(*place)->next;
    }
    *place = (*place)->next;
    alert_peers(thing);
}

rumor_status rumor_link_create(const rumor_link_options *options, rumor_link **out,
                               rumor_error *err)
{
    (void)err;
    fake_require(fake_self() && options->rank < FAKE_MOST_RANKS && options->timeout_ms > 0);
    rumor_link *link = *out = calloc(1, sizeof *link);
    link->options = *options;
    link->pid = fake_self()->pid;
    link->state = (rumor_link_state){.phase = RUMOR_LINK_READY, .failed_peer = RUMOR_NO_RANK};
    link->next = links;
    links = link;
    fake_hold(link, unplug, 0);
    link->fibre = fake_start(run_link, link);
    return RUMOR_OK;
}

void rumor_link_destroy(rumor_link *link)
{
    if (!link) {
        return;
    }
    link->is_stopping = true;
    fake_link_alert(link);
    fake_join(link->fibre, FAKE_NEVER, NULL);
    fake_let_go(link, unplug);
    unplug(link, 0);
    free(link);
}

void rumor_link_share_gpu(rumor_link *link)
{
    (void)link;
}

void rumor_link_reset(rumor_link *link, uint32_t epoch)
{
    link->state = (rumor_link_state){
        .epoch = epoch, .phase = RUMOR_LINK_RESETTING, .failed_peer = RUMOR_NO_RANK};
    fake_link_alert(link);
}

rumor_status rumor_link_open(rumor_link *link, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    (void)err;
    if (link->state.phase != RUMOR_LINK_READY || link->state.epoch != assignment->epoch ||
        assignment->epoch == 0) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < assignment->n_peers; i++) {
        const Rumor__V1__Peer *peer = assignment->peers[i];
        fake_require(peer->rank < FAKE_MOST_RANKS && strncmp(peer->address, "pid ", 4) == 0);
        link->peer_pids[peer->rank] = (uint32_t)strtoul(peer->address + 4, NULL, 10);
        link->is_relayed[peer->rank] = peer->is_relayed;
    }
    link->state.phase = RUMOR_LINK_OPENING;
    fake_link_alert(link);
    return RUMOR_OK;
}

void rumor_link_get_state(rumor_link *link, rumor_link_state *state)
{
    *state = link->state;
}

void rumor_link_traffic(rumor_link *link, uint32_t peer, uint64_t *sent, uint64_t *received)
{
    *sent = link->sent[peer];
    *received = link->received[peer];
}

rumor_route_speed rumor_link_speed(rumor_link *link, uint32_t peer)
{
    (void)link, (void)peer;
    return (rumor_route_speed){0};
}

Rumor__V1__PeerRoute rumor_link_route(rumor_link *link, uint32_t peer)
{
    (void)link, (void)peer;
    return RUMOR__V1__PEER_ROUTE__PEER_ROUTE_UNKNOWN;
}

uint64_t rumor_link_total_sent(rumor_link *link)
{
    return link->total_sent;
}

bool fake_link_enter(rumor_link *link, const Rumor__V1__Assignment *assignment)
{
    rumor_link_reset(link, assignment->epoch);
    /* The coordinator gives no assignment before all are ready. */
    for (size_t ready = 0; ready < assignment->n_peers || link->kept_epoch != assignment->epoch;) {
        fake_sleep(1);
        ready = 0;
        for (const rumor_link *other = links; other; other = other->next) {
            for (size_t i = 0; i < assignment->n_peers; i++) {
                ready += other->options.rank == assignment->peers[i]->rank &&
                         other->kept_epoch == assignment->epoch;
            }
        }
    }
    rumor_link_open(link, assignment, NULL);
    while (link->state.phase == RUMOR_LINK_OPENING) {
        fake_wait(&link->state, FAKE_NEVER);
    }
    return link->state.phase == RUMOR_LINK_UP;
}
