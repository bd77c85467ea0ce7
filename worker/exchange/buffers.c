#include "worker/exchange/buffers.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/macros.h"
#include "worker/exchange/windows.h"

enum {
    /* A round on a graph carries a sixteenth of the model's size, and at least this. */
    GRAPH_SHARE = 16,
    LEAST_GRAPH_BYTES = 64 << 10,
    /* A team sends only what differs, so it compares the model's size, and at least this. */
    LEAST_TEAM_BYTES = 16 << 20,
    WORDS_AT_ONCE = 1 << 16,
    /* A bid has a grade, a step and a place in the team, in the 53 bits of a double. */
    BEST_GRADE = 15,
    PLACES = 1 << 17,
};

/* A window as it travels with a round. */
typedef struct {
    uint64_t round; /* after which the first node sent these values; 0 if it never did */
    char bytes[];
} parcel;

struct rumor_buffers {
    const rumor_kit *kit;
    rumor_arena arena;
    uint32_t last_step; /* UINT32_MAX while the caller trains */
    bool listens;
    rumor_windows windows;
    /* For a team. */
    char *staged; /* pinned */
    double *bids; /* for each pane its hash and the negation, and last for the whole window */
    double *words;
    /* For a graph. The parcels are pinned. */
    parcel *sent;
    parcel *received[RUMOR_MAX_INBOXES];
    uint64_t *rounds; /* for each window, as in a parcel */
    size_t in_flight; /* a window */
};

static size_t team_bytes(const rumor_kit *kit)
{
    return RUMOR_MAX(kit->layout->flat_count * sizeof(float), LEAST_TEAM_BYTES);
}

static size_t window_capacity(const rumor_kit *kit)
{
    size_t share = kit->layout->flat_count * sizeof(float) / GRAPH_SHARE;
    return kit->sync->traits->uses_graph ? RUMOR_MAX(share, LEAST_GRAPH_BYTES) : team_bytes(kit);
}

static rumor_status make_room(rumor_buffers *buffers, rumor_error *err)
{
    const rumor_kit *kit = buffers->kit;
    rumor_arena *arena = &buffers->arena;
    rumor_windows *windows = &buffers->windows;
    if (!rumor_windows_plan(kit->layout, window_capacity(kit), arena, windows)) {
        return rumor_fail_memory(err, "a list of the buffers");
    }
    buffers->bids = RUMOR_NEW(arena, double, 2 * windows->most_panes + 1);
    buffers->words =
        RUMOR_NEW(arena, double, RUMOR_MIN(windows->most_bytes / sizeof(uint32_t), WORDS_AT_ONCE));
    buffers->rounds = RUMOR_NEW(arena, uint64_t, windows->count);
    if (!buffers->bids || !buffers->words || !buffers->rounds) {
        return rumor_fail_memory(err, "room to compare buffers");
    }
    return kit->device->ops->allocate_pinned(kit->device, windows->most_bytes,
                                             (void **)&buffers->staged, err);
}

rumor_status rumor_buffers_create(const rumor_kit *kit, rumor_buffers **out, rumor_error *err)
{
    *out = NULL;
    rumor_buffers *buffers = calloc(1, sizeof *buffers);
    if (!buffers) {
        return rumor_fail_memory(err, "a list of the buffers");
    }
    buffers->kit = kit;
    buffers->last_step = UINT32_MAX;
    rumor_status status = make_room(buffers, err);
    if (status == RUMOR_OK && buffers->windows.count > 0) {
        *out = buffers;
    } else {
        rumor_buffers_destroy(buffers);
    }
    return status;
}

void rumor_buffers_destroy(rumor_buffers *buffers)
{
    if (!buffers) {
        return;
    }
    rumor_device *device = buffers->kit->device;
    device->ops->release_pinned(device, buffers->staged);
    device->ops->release_pinned(device, buffers->sent);
    for (size_t i = 0; i < RUMOR_MAX_INBOXES; i++) {
        device->ops->release_pinned(device, buffers->received[i]);
    }
    rumor_arena_free(&buffers->arena);
    free(buffers);
}

void rumor_buffers_finish(rumor_buffers *buffers)
{
    if (buffers) {
        buffers->last_step = rumor_channel_progress(buffers->kit->channel).step;
    }
}

void rumor_buffers_set_listening(rumor_buffers *buffers, bool listens)
{
    if (buffers) {
        buffers->listens = listens;
    }
}

static rumor_status fetch(rumor_buffers *buffers, const rumor_window *window, char *to,
                          void *stream, rumor_error *err)
{
    rumor_device *device = buffers->kit->device;
    for (size_t i = 0; i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        RUMOR_TRY(device->ops->copy(device, to + pane->place, rumor_pane_address(pane), pane->bytes,
                                    stream, err));
    }
    return RUMOR_OK;
}

static rumor_status store(rumor_buffers *buffers, const rumor_pane *pane, const char *from,
                          void *stream, rumor_error *err)
{
    rumor_device *device = buffers->kit->device;
    return device->ops->copy(device, rumor_pane_address(pane), from, pane->bytes, stream, err);
}

static bool team_differs(const rumor_buffers *buffers, size_t pane)
{
    return buffers->bids[2 * pane] != -buffers->bids[2 * pane + 1];
}

/* The soundest wins, then whoever trained longest, and then the first. Listeners come last. */
static double bid_for_window(const rumor_buffers *buffers, const rumor_window *window,
                             const Rumor__V1__Team *team)
{
    size_t spoiled = 0;
    for (size_t i = 0; i < window->count; i++) {
        spoiled += rumor_pane_count_spoiled(&window->panes[i], buffers->staged);
    }
    double grade = BEST_GRADE - fmin(ceil(log2((double)spoiled + 1)), BEST_GRADE);
    double bid = (ldexp(grade, 32) + buffers->last_step) * PLACES + (PLACES - 1 - team->index);
    return buffers->listens ? bid - ldexp(1, DBL_MANT_DIG) : bid;
}

/* As a sum in which the others' terms are 0. A double holds any word exactly. */
static rumor_status broadcast(rumor_buffers *buffers, const Rumor__V1__Team *team, bool is_source,
                              size_t bytes, void *stream, rumor_error *err)
{
    uint32_t *words = (void *)buffers->staged;
    size_t total = bytes / sizeof *words;
    for (size_t done = 0; done < total; done += WORDS_AT_ONCE) {
        rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, buffers->words,
                                  RUMOR_MIN(total - done, WORDS_AT_ONCE)};
        for (size_t i = 0; i < part.count; i++) {
            buffers->words[i] = is_source ? words[done + i] : 0;
        }
        RUMOR_TRY(rumor_channel_reduce(buffers->kit->channel, team, &part, 1, stream, err));
        for (size_t i = 0; i < part.count; i++) {
            words[done + i] = (uint32_t)buffers->words[i];
        }
    }
    return RUMOR_OK;
}

static rumor_status settle_differences(rumor_buffers *buffers, const rumor_window *window,
                                       const Rumor__V1__Team *team, bool is_source, void *stream,
                                       rumor_error *err)
{
    size_t bytes = 0;
    for (size_t i = 0; i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        if (team_differs(buffers, i)) {
            memmove(buffers->staged + bytes, buffers->staged + pane->place, pane->bytes);
            bytes += rumor_pane_span(pane);
        }
    }
    RUMOR_TRY(broadcast(buffers, team, is_source, bytes, stream, err));
    const char *next = buffers->staged;
    for (size_t i = 0; !is_source && i < window->count; i++) {
        if (team_differs(buffers, i)) {
            RUMOR_TRY(store(buffers, &window->panes[i], next, stream, err));
            next += rumor_pane_span(&window->panes[i]);
        }
    }
    return RUMOR_OK;
}

static rumor_status agree_on(rumor_buffers *buffers, const rumor_window *window,
                             const Rumor__V1__Team *team, void *stream, rumor_error *err)
{
    RUMOR_TRY(fetch(buffers, window, buffers->staged, stream, err));
    RUMOR_TRY(buffers->kit->device->ops->synchronize(buffers->kit->device, stream, err));
    for (size_t i = 0; i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        buffers->bids[2 * i] =
            (double)(XXH3_64bits(buffers->staged + pane->place, pane->bytes) >> 11);
        buffers->bids[2 * i + 1] = -buffers->bids[2 * i];
    }
    double own_bid = buffers->bids[2 * window->count] = bid_for_window(buffers, window, team);
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, buffers->bids, 2 * window->count + 1};
    RUMOR_TRY(rumor_channel_reduce(buffers->kit->channel, team, &part, 1, stream, err));
    bool is_source = own_bid == buffers->bids[2 * window->count];
    return settle_differences(buffers, window, team, is_source, stream, err);
}

/* At most `most` windows, going on where the last occasion stopped. */
static rumor_status agree_on_some(rumor_buffers *buffers, const Rumor__V1__Team *team,
                                  uint32_t occasion, size_t most, void *stream, rumor_error *err)
{
    if (!buffers || team->size < 2) {
        return RUMOR_OK;
    }
    const rumor_windows *windows = &buffers->windows;
    size_t count = RUMOR_MIN(most, windows->count);
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(agree_on(buffers, &windows->list[(occasion * count + i) % windows->count], team,
                           stream, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_buffers_agree(rumor_buffers *buffers, const Rumor__V1__Team *team,
                                 uint32_t occasion, void *stream, rumor_error *err)
{
    size_t most = buffers ? team_bytes(buffers->kit) / window_capacity(buffers->kit) : 0;
    return agree_on_some(buffers, team, occasion, most, stream, err);
}

rumor_status rumor_buffers_agree_on_all(rumor_buffers *buffers, const Rumor__V1__Team *team,
                                        void *stream, rumor_error *err)
{
    return agree_on_some(buffers, team, 0, SIZE_MAX, stream, err);
}

static rumor_status need_parcel(rumor_buffers *buffers, parcel **out, rumor_error *err)
{
    size_t bytes = sizeof(parcel) + buffers->windows.most_bytes;
    rumor_device *device = buffers->kit->device;
    return *out ? RUMOR_OK : device->ops->allocate_pinned(device, bytes, (void **)out, err);
}

rumor_status rumor_buffers_begin_epoch(rumor_buffers *buffers, size_t inboxes, rumor_error *err)
{
    if (!buffers) {
        return RUMOR_OK;
    }
    /* The first node may be another one now. */
    memset(buffers->rounds, 0, buffers->windows.count * sizeof *buffers->rounds);
    for (size_t i = 0; i < inboxes; i++) {
        RUMOR_TRY(need_parcel(buffers, &buffers->received[i], err));
    }
    return need_parcel(buffers, &buffers->sent, err);
}

rumor_status rumor_buffers_snapshot(rumor_buffers *buffers, uint32_t round, bool node_is_idle,
                                    void *stream, rumor_error *err)
{
    if (!buffers) {
        return RUMOR_OK;
    }
    /* A window stays for a whole period of the graph, or it might always take the same edge. */
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(buffers->kit->channel);
    size_t window = buffers->in_flight = round / assignment->n_rounds % buffers->windows.count;
    if (assignment->nodes->index == 0 && !buffers->listens) {
        buffers->rounds[window] = (uint64_t)round + 1;
    }
    /* A node that has finished would hand on old values. */
    buffers->sent->round = node_is_idle ? 0 : buffers->rounds[window];
    return fetch(buffers, &buffers->windows.list[window], buffers->sent->bytes, stream, err);
}

rumor_transfer *rumor_buffers_add_transfer(const rumor_buffers *buffers, rumor_transfer *next,
                                           uint32_t peer, bool is_send, size_t inbox)
{
    if (!buffers) {
        return next;
    }
    *next =
        (rumor_transfer){.peer = peer,
                         .is_send = is_send,
                         .on_host = true,
                         .data = is_send ? buffers->sent : buffers->received[inbox],
                         .bytes = sizeof(parcel) + buffers->windows.list[buffers->in_flight].bytes};
    return next + 1;
}

static bool parcels_differ(const rumor_pane *pane, const parcel *own, const parcel *theirs)
{
    return memcmp(own->bytes + pane->place, theirs->bytes + pane->place, pane->bytes) != 0;
}

rumor_status rumor_buffers_adopt(rumor_buffers *buffers, size_t inbox, bool is_old, void *stream,
                                 rumor_error *err)
{
    if (!buffers) {
        return RUMOR_OK;
    }
    const rumor_window *window = &buffers->windows.list[buffers->in_flight];
    parcel *own = buffers->sent;
    const parcel *theirs = buffers->received[inbox];
    int64_t sounder_by = 0;
    for (size_t i = 0; i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        if (parcels_differ(pane, own, theirs)) {
            sounder_by += (int64_t)rumor_pane_count_spoiled(pane, own->bytes) -
                          (int64_t)rumor_pane_count_spoiled(pane, theirs->bytes);
        }
    }
    if (sounder_by < 0 || (sounder_by == 0 && !is_old && theirs->round <= own->round)) {
        return RUMOR_OK;
    }
    buffers->rounds[buffers->in_flight] = own->round = theirs->round;
    /* What was equal in the snapshots keeps its changes since, as a counter must. */
    for (size_t i = 0; i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        if (parcels_differ(pane, own, theirs)) {
            memcpy(own->bytes + pane->place, theirs->bytes + pane->place, pane->bytes);
            RUMOR_TRY(store(buffers, pane, theirs->bytes + pane->place, stream, err));
        }
    }
    return RUMOR_OK;
}
