#include "worker/exchange/buckets.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/exchange/slices.h"
#include "worker/exchange/watch.h"

/* A bucket costs messages, and is worth more of them where bytes are dear enough to round. */
enum { FEWEST_EXACT_VALUES = 1 << 18, FEWEST_ROUNDED_VALUES = 1 << 15 };

struct rumor_buckets {
    const rumor_kit *kit;
    rumor_range ranges[RUMOR_MOST_BUCKETS];
    uint32_t count;
    rumor_slices *slices; /* NULL on the first wire */
    rumor_watch *watch;   /* NULL unless they overlap */

    uint32_t epoch;
    rumor_forecast forecast;
    uint32_t early_sent;
    /* Of postings that nobody has waited for. */
    rumor_ticket tickets[2 * RUMOR_MOST_BUCKETS];
    uint32_t ticket_count;
};

/* Elsewhere the backward pass has transfers of its own, or other teams' sums must come first. */
static bool can_overlap(const rumor_kit *kit)
{
    return kit->sync->traits->lock_step && !kit->sync->is_sharded &&
           kit->layout->own_group_count == 0;
}

static void cut(rumor_buckets *self, const rumor_range *range, bool rounds)
{
    const rumor_kit *kit = self->kit;
    size_t fewest = rounds ? FEWEST_ROUNDED_VALUES : FEWEST_EXACT_VALUES;
    size_t wanted = can_overlap(kit) ? kit->layout->flat_count / fewest : 1;
    uint32_t parts = (uint32_t)RUMOR_MAX(RUMOR_MIN(wanted, (size_t)RUMOR_MOST_BUCKETS), 1);
    for (uint32_t i = 0; i < parts; i++) {
        rumor_range part = rumor_engine_cut(kit->optimizer, i, parts);
        uint32_t end = RUMOR_MIN(part.first_chunk + part.chunk_count, range->chunk_count);
        if (end > part.first_chunk) {
            self->ranges[self->count++] =
                rumor_engine_chunks(kit->optimizer, part.first_chunk, end - part.first_chunk);
        }
    }
}

rumor_status rumor_buckets_create(const rumor_kit *kit, const rumor_range *range,
                                  rumor_buckets **out, rumor_error *err)
{
    rumor_buckets *self = *out = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "the buckets of gradients");
    }
    self->kit = kit;
    bool rounds = kit->sync->traits->lock_step && kit->sync->wire != rumor_wires;
    cut(self, range, rounds);
    if (rounds && self->count > 0) {
        RUMOR_TRY(rumor_slices_create(kit, self->ranges, self->count, &self->slices, err));
    }
    return self->count > 1 ? rumor_watch_create(kit, self->ranges, self->count, &self->watch, err)
                           : RUMOR_OK;
}

void rumor_buckets_destroy(rumor_buckets *buckets)
{
    if (buckets) {
        rumor_watch_destroy(buckets->watch);
        rumor_slices_destroy(buckets->slices);
    }
    free(buckets);
}

uint32_t rumor_buckets_count(const rumor_buckets *buckets)
{
    return buckets->count;
}

bool rumor_buckets_overlap(const rumor_buckets *buckets)
{
    return buckets->watch != NULL;
}

static bool rounds(const rumor_buckets *self, const Rumor__V1__Team *team)
{
    return self->slices && team->size > 1 && team->n_members == team->size;
}

const rumor_wire *rumor_buckets_wire(const rumor_buckets *buckets, const Rumor__V1__Team *team)
{
    return rounds(buckets, team) ? buckets->kit->sync->wire : rumor_wires;
}

const void *rumor_buckets_box(const rumor_buckets *buckets, size_t index)
{
    return rumor_slices_box(buckets->slices, index);
}

/* A newcomer has no forecast, so nobody keeps one. */
static void follow_epoch(rumor_buckets *self)
{
    uint32_t epoch = rumor_channel_epoch(self->kit->channel);
    if (self->epoch == epoch) {
        return;
    }
    self->epoch = epoch;
    self->forecast = (rumor_forecast){0};
    self->early_sent = self->ticket_count = 0;
    if (self->watch) {
        rumor_watch_restart(self->watch, false);
    }
}

static rumor_status send_rounded(rumor_buckets *self, const Rumor__V1__Team *team,
                                 rumor_bucket_set set, bool is_idle, void *stream, rumor_error *err)
{
    for (uint32_t i = 0; i < self->count; i++) {
        if (set >> i & 1U) {
            RUMOR_TRY(rumor_slices_gather(self->slices, team, i, is_idle, stream, err));
        }
    }
    rumor_ticket *tickets = &self->tickets[self->ticket_count];
    self->ticket_count += 2;
    return rumor_slices_post(self->slices, team, set, stream, tickets, err);
}

/* Parts of one collective share its round trips, but NCCL may then add them in another order. */
static rumor_status send_exact(rumor_buckets *self, const Rumor__V1__Team *team,
                               rumor_bucket_set set, bool is_idle, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    rumor_reduce_part parts[RUMOR_MOST_BUCKETS];
    size_t count = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        if (!(set >> i & 1U)) {
            continue;
        }
        parts[count] = rumor_kit_flat_part(kit, &self->ranges[i]);
        RUMOR_TRY(rumor_engine_gather_box(kit->optimizer, &self->ranges[i], is_idle, rumor_wires,
                                          (rumor_rounding){0}, parts[count++].data, stream, err));
        if (!kit->device->is_host || set >> i == 1) {
            RUMOR_TRY(rumor_channel_start_reduce(kit->channel, team, parts, count, stream,
                                                 &self->tickets[self->ticket_count++], err));
            count = 0;
        }
    }
    return RUMOR_OK;
}

static rumor_status send_set(rumor_buckets *self, const Rumor__V1__Team *team, rumor_bucket_set set,
                             bool is_idle, void *stream, rumor_error *err)
{
    if (set == 0) {
        return RUMOR_OK;
    }
    return rounds(self, team) ? send_rounded(self, team, set, is_idle, stream, err)
                              : send_exact(self, team, set, is_idle, stream, err);
}

static rumor_bucket_set next_early(const rumor_buckets *self)
{
    const rumor_forecast *forecast = &self->forecast;
    return self->early_sent < forecast->early_count ? 1U << forecast->order[self->early_sent] : 0;
}

static rumor_bucket_set rehearsed(const rumor_buckets *self)
{
    return self->forecast.watched & ~self->forecast.early;
}

/* The mark comes before the gather, so that a write between them counts as a change. */
static rumor_status send_announced(rumor_buckets *self, const Rumor__V1__Team *team,
                                   rumor_bucket_set due, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_watch_bind(self->watch, err));
    rumor_status status = rumor_watch_mark(self->watch, due & rehearsed(self), stream, err);
    for (; status == RUMOR_OK && (due & next_early(self)); self->early_sent++) {
        status = rumor_watch_mark(self->watch, next_early(self), stream, err);
        if (status == RUMOR_OK) {
            status = send_set(self, team, next_early(self), false, stream, err);
        }
    }
    RUMOR_TRY(rumor_watch_unbind(self->watch, err));
    return status;
}

static rumor_bucket_set find_due(const rumor_buckets *self)
{
    return rumor_watch_due(self->watch, self->forecast.collectives);
}

bool rumor_buckets_announce(rumor_buckets *buckets, uint32_t tensor, void *gradient)
{
    follow_epoch(buckets);
    rumor_watch_announce(buckets->watch, tensor, gradient);
    return (find_due(buckets) & (rehearsed(buckets) | next_early(buckets))) != 0;
}

rumor_status rumor_buckets_advance(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                   void *stream, rumor_error *err)
{
    return send_announced(buckets, team, find_due(buckets), stream, err);
}

/* No member knows how far the others have got, so all send the rest as it stands. */
rumor_status rumor_buckets_make_way(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                    void *stream, rumor_error *err)
{
    follow_epoch(buckets);
    if (rumor_watch_count_collective(buckets->watch) != buckets->forecast.collectives) {
        return RUMOR_OK;
    }
    RUMOR_TRY(send_announced(buckets, team, buckets->forecast.watched, stream, err));
    return rumor_buckets_wait(buckets, err);
}

rumor_status rumor_buckets_send_rest(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                     bool is_idle, void *stream, rumor_findings *own,
                                     rumor_error *err)
{
    follow_epoch(buckets);
    for (; next_early(buckets); buckets->early_sent++) {
        RUMOR_TRY(send_set(buckets, team, next_early(buckets), is_idle, stream, err));
    }
    rumor_bucket_set all = (1U << buckets->count) - 1;
    RUMOR_TRY(send_set(buckets, team, all & ~buckets->forecast.early, is_idle, stream, err));
    return buckets->watch ? rumor_watch_report(buckets->watch, is_idle, stream, own, err)
                          : RUMOR_OK;
}

/* In order, since a posting that stands behind another shows no progress. */
rumor_status rumor_buckets_wait(rumor_buckets *buckets, rumor_error *err)
{
    uint32_t count = buckets->ticket_count;
    buckets->ticket_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        RUMOR_TRY(rumor_channel_wait(buckets->kit->channel, buckets->tickets[i], err));
    }
    return RUMOR_OK;
}

rumor_status rumor_buckets_mend(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                const rumor_findings *agreed, bool is_idle, void *stream,
                                bool *had_to, rumor_error *err)
{
    rumor_bucket_set misses = rumor_forecast_misses(&buckets->forecast, agreed);
    *had_to = misses != 0;
    return send_set(buckets, team, misses, is_idle, stream, err);
}

rumor_status rumor_buckets_conclude(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                    const rumor_findings *agreed, void *stream, rumor_error *err)
{
    buckets->early_sent = 0;
    if (buckets->watch) {
        rumor_forecast_learn(&buckets->forecast, agreed);
        rumor_watch_restart(buckets->watch, true);
    }
    return rumor_buckets_unpack(buckets, team, stream, err);
}

rumor_status rumor_buckets_send_present(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                        const double *present, bool is_idle, void *stream,
                                        rumor_error *err)
{
    const rumor_engine_layout *layout = buckets->kit->layout;
    rumor_bucket_set set = 0;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        const rumor_engine_tensor *tensor = &layout->tensors[i];
        for (uint32_t bucket = 0; present[i] > 0 && bucket < buckets->count; bucket++) {
            const rumor_range *range = &buckets->ranges[bucket];
            bool is_in = tensor->flat_begin < range->begin + range->count &&
                         range->begin < tensor->flat_begin + tensor->count;
            set |= (rumor_bucket_set)is_in << bucket;
        }
    }
    return send_set(buckets, team, set, is_idle, stream, err);
}

rumor_status rumor_buckets_unpack(rumor_buckets *buckets, const Rumor__V1__Team *team, void *stream,
                                  rumor_error *err)
{
    return rounds(buckets, team) ? rumor_slices_unpack(buckets->slices, team, stream, err)
                                 : RUMOR_OK;
}
