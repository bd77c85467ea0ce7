/* A belt for each peer and direction, with a few chunks under way; see staging.h. Belts share no
 * limit, or receives that wait for a late peer could hold up the sends that it waits for. */
#include "worker/link/staging.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/link/copier.h"

enum { CHUNKS_A_BELT = 4 };

typedef struct chunk {
    enum { PREPARING, TRAVELLING, LANDING } stage;
    rumor_operation *whole;
    size_t offset;
    rumor_operation operation;
    rumor_copy copy; /* done unless the copier has it; it keeps its pinned memory */
    struct chunk *next;
} chunk;

typedef struct {
    rumor_operation *first, *last; /* not wholly cut */
    size_t cut_bytes;              /* of the first */
    chunk *chunks;                 /* in order */
} belt;

struct rumor_staging {
    const rumor_transport_options *options;
    rumor_carry *carry;
    void *context;
    rumor_copier *copier;
    belt *belts;
    size_t belt_count;
    chunk *spares;
};

rumor_status rumor_staging_create(const rumor_transport_options *options, rumor_carry *carry,
                                  void *context, rumor_staging **out, rumor_error *err)
{
    rumor_staging *self = *out = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "a link");
    }
    *self = (rumor_staging){.options = options, .carry = carry, .context = context};
    return rumor_copier_create(options, &self->copier, err);
}

void rumor_staging_destroy(rumor_staging *staging)
{
    if (!staging) {
        return;
    }
    rumor_copier_destroy(staging->copier);
    rumor_device device = staging->options->device;
    while (staging->spares) {
        chunk *spare = staging->spares;
        staging->spares = spare->next;
        device.ops->release_pinned(&device, spare->copy.pinned);
        free(spare);
    }
    free(staging);
}

rumor_status rumor_staging_open(rumor_staging *staging, size_t peer_count, rumor_error *err)
{
    staging->belts = calloc(2 * peer_count + 1, sizeof *staging->belts);
    staging->belt_count = staging->belts ? 2 * peer_count : 0;
    return staging->belts ? RUMOR_OK : rumor_fail_memory(err, "the routes");
}

static void drop_oldest(rumor_staging *self, belt *way)
{
    chunk *oldest = way->chunks;
    way->chunks = oldest->next;
    oldest->next = self->spares;
    self->spares = oldest;
}

void rumor_staging_close(rumor_staging *staging)
{
    rumor_copier_settle(staging->copier);
    for (size_t i = 0; i < staging->belt_count; i++) {
        while (staging->belts[i].chunks) {
            drop_oldest(staging, &staging->belts[i]);
        }
    }
    free(staging->belts);
    staging->belts = NULL;
    staging->belt_count = 0;
}

void rumor_staging_start(rumor_staging *staging, rumor_operation *operations, size_t count)
{
    for (rumor_operation *at = operations; at < operations + count; at++) {
        belt *way = &staging->belts[2 * at->slot + at->transfer.is_send];
        at->next = NULL;
        *(way->first ? &way->last->next : &way->first) = at;
        way->last = at;
    }
}

static bool is_staged(const rumor_operation *whole)
{
    return !whole->transfer.on_host && whole->transfer.bytes > 0;
}

static void copy_chunk(rumor_staging *self, chunk *part, size_t bytes)
{
    part->copy.on_device = (char *)part->whole->transfer.data + part->offset;
    part->copy.bytes = bytes;
    part->copy.to_device = !part->whole->transfer.is_send;
    rumor_copier_add(self->copier, &part->copy);
}

/* NULL when memory runs out. */
static chunk *cut_chunk(rumor_staging *self, belt *way)
{
    chunk *part = self->spares ? self->spares : calloc(1, sizeof *part);
    if (!part) {
        return NULL;
    }
    self->spares = part->next;
    rumor_operation *whole = way->first;
    *part = (chunk){.whole = whole,
                    .offset = way->cut_bytes,
                    .operation = {.transfer = whole->transfer, .slot = whole->slot},
                    .copy = {.pinned = part->copy.pinned, .done = true}};
    rumor_transfer *transfer = &part->operation.transfer;
    if (is_staged(whole)) {
        transfer->bytes = RUMOR_MIN(transfer->bytes - part->offset, (size_t)RUMOR_COPY_BYTES);
        /* An empty copy gets a receive its pinned memory. */
        if (transfer->is_send || !part->copy.pinned) {
            copy_chunk(self, part, transfer->is_send ? transfer->bytes : 0);
        }
    }
    way->cut_bytes += transfer->bytes;
    if (way->cut_bytes == whole->transfer.bytes) {
        way->first = whole->next;
        way->cut_bytes = 0;
    }
    return part;
}

static void land(rumor_staging *self, belt *way)
{
    for (chunk *part = way->chunks; part; part = part->next) {
        if (part->stage == TRAVELLING && part->operation.done) {
            part->stage = LANDING;
            if (is_staged(part->whole) && !part->whole->transfer.is_send) {
                copy_chunk(self, part, part->operation.transfer.bytes);
            }
        }
    }
    for (chunk *part; (part = way->chunks); drop_oldest(self, way)) {
        rumor_operation *whole = part->whole;
        if (part->stage != LANDING || !part->copy.done) {
            whole->moved_bytes = part->offset + part->operation.moved_bytes;
            return;
        }
        whole->moved_bytes = part->offset + part->operation.transfer.bytes;
        whole->done = whole->moved_bytes == whole->transfer.bytes;
    }
}

static rumor_status refill(rumor_staging *self, belt *way, rumor_error *err)
{
    chunk **at = &way->chunks;
    for (size_t i = 0; i < CHUNKS_A_BELT && (*at || way->first); i++, at = &(*at)->next) {
        *at = *at ? *at : cut_chunk(self, way);
        if (!*at) {
            return rumor_fail_memory(err, "a chunk of a transfer");
        }
    }
    return RUMOR_OK;
}

/* True if any has left. */
static bool send_off(rumor_staging *self, const belt *way)
{
    bool any = false;
    for (chunk *part = way->chunks; part; part = part->next) {
        if (part->stage != PREPARING) {
            continue;
        }
        if (!part->copy.done) {
            break;
        }
        rumor_transfer *transfer = &part->operation.transfer;
        transfer->data = is_staged(part->whole) ? part->copy.pinned : transfer->data;
        transfer->on_host = true;
        part->stage = TRAVELLING;
        self->carry(self->context, &part->operation);
        any = true;
    }
    return any;
}

rumor_status rumor_staging_advance(rumor_staging *staging, rumor_error *err)
{
    bool has_news = false;
    for (belt *way = staging->belts; way < staging->belts + staging->belt_count; way++) {
        land(staging, way);
        RUMOR_TRY(refill(staging, way, err));
        has_news |= send_off(staging, way);
    }
    if (has_news) {
        rumor_poller_wake(staging->options->poller);
    }
    return rumor_copier_check(staging->copier, err);
}
