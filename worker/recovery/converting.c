/* Bringing the replicas under the rules of a new sync: what must be identical becomes the mean,
 * or where there is none, such as of a counter, the first replica's.
 *
 * Only what differs travels. Each array changes at once and is sound before and after, so nothing
 * is committed, and an epoch that breaks is simply followed by another that converts. */
#include <string.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/team.h"
#include "worker/exchange/gradients.h"
#include "worker/recovery/internal.h"
#include "worker/state/extras.h"

/* The link needs room for half of what it sums at once. */
enum { CHUNK = 1 << 16, SLICE = 1 << 20 };

typedef struct {
    rumor_recovery *recovery;
    const rumor_kit *kit;
    void *stream;
    rumor_arena arena;
    float *floats; /* a chunk on the host */
    void *stored;  /* the same in an entry's own type */
    const Rumor__V1__Team *team;
    bool counts; /* this replica does, in the team's means */
    double members;
} conversion;

static rumor_status copy_now(const conversion *self, void *to, const void *from, size_t bytes,
                             rumor_error *err)
{
    return rumor_device_copy_now(self->kit->device, to, from, bytes, self->stream, err);
}

static rumor_status reduce(const conversion *self, rumor_reduce_kind kind, void *data, size_t count,
                           rumor_error *err)
{
    rumor_reduce_part part = {kind, data, count};
    return rumor_channel_reduce(self->kit->channel, self->team, &part, 1, self->stream, err);
}

static rumor_status team_differs(const conversion *self, uint64_t hash, bool *differs,
                                 rumor_error *err)
{
    double bids[] = {(double)(hash >> 11), -(double)(hash >> 11)};
    RUMOR_TRY(reduce(self, RUMOR_MAX_HOST_DOUBLES, bids, RUMOR_COUNT(bids), err));
    *differs = bids[0] != -bids[1];
    return RUMOR_OK;
}

static rumor_status take_mean(const conversion *self, float *values, size_t count, rumor_error *err)
{
    rumor_device *device = self->kit->device;
    if (!self->counts) {
        RUMOR_TRY(device->ops->zero(device, values, count * sizeof(float), self->stream, err));
    }
    for (size_t done = 0; done < count; done += SLICE) {
        RUMOR_TRY(
            reduce(self, RUMOR_SUM_FLOATS, values + done, RUMOR_MIN(count - done, SLICE), err));
    }
    for (size_t done = 0; done < count; done += CHUNK) {
        size_t some = RUMOR_MIN(count - done, CHUNK);
        RUMOR_TRY(copy_now(self, self->floats, values + done, some * sizeof(float), err));
        for (size_t i = 0; i < some; i++) {
            self->floats[i] = (float)(self->floats[i] / self->members);
        }
        RUMOR_TRY(copy_now(self, values + done, self->floats, some * sizeof(float), err));
    }
    return RUMOR_OK;
}

/* Section by section, so that tensors which several shards hold get the same bits in each. */
static rumor_status level_flat(const conversion *self, bool *has_changed, rumor_error *err)
{
    const rumor_engine_layout *layout = self->kit->layout;
    for (size_t i = 0; i < layout->section_count; i++) {
        float *values = self->kit->flat + layout->sections[i].range.begin;
        size_t count = layout->sections[i].range.count;
        uint64_t hash = 0;
        for (size_t done = 0; done < count; done += CHUNK) {
            size_t bytes = RUMOR_MIN(count - done, CHUNK) * sizeof(float);
            RUMOR_TRY(copy_now(self, self->floats, values + done, bytes, err));
            hash = XXH3_64bits_withSeed(self->floats, bytes, hash);
        }
        bool differs = false;
        RUMOR_TRY(team_differs(self, hash, &differs, err));
        RUMOR_TRY(differs ? take_mean(self, values, count, err) : RUMOR_OK);
        *has_changed |= differs;
    }
    return RUMOR_OK;
}

static rumor_status clear_flat(const conversion *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    return kit->device->ops->zero(kit->device, kit->flat, kit->layout->flat_count * sizeof(float),
                                  self->stream, err);
}

static rumor_status level_weights(conversion *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    RUMOR_TRY(clear_flat(self, err));
    RUMOR_TRY(rumor_engine_export(kit->optimizer, NULL, kit->flat, 1, self->stream, err));
    bool has_changed = false;
    RUMOR_TRY(level_flat(self, &has_changed, err));
    return has_changed ? rumor_engine_import(kit->optimizer, NULL, kit->flat, 1, self->stream, err)
                       : RUMOR_OK;
}

static rumor_status move_entry(const conversion *self, const rumor_state_entry *entry, bool to_flat,
                               rumor_error *err)
{
    float *flat = self->kit->flat + self->kit->layout->tensors[entry->tensor].flat_begin;
    size_t size = rumor_dtype_size(entry->dtype);
    for (size_t done = 0; done < entry->count; done += CHUNK) {
        size_t some = RUMOR_MIN(entry->count - done, CHUNK);
        char *own = (char *)entry->data + done * size;
        if (to_flat) {
            RUMOR_TRY(copy_now(self, self->stored, own, some * size, err));
            rumor_dtype_convert(self->floats, RUMOR_FP32, self->stored, entry->dtype, some);
            RUMOR_TRY(copy_now(self, flat + done, self->floats, some * sizeof(float), err));
        } else {
            RUMOR_TRY(copy_now(self, self->floats, flat + done, some * sizeof(float), err));
            rumor_dtype_convert(self->stored, entry->dtype, self->floats, RUMOR_FP32, some);
            RUMOR_TRY(copy_now(self, own, self->stored, some * size, err));
        }
    }
    return RUMOR_OK;
}

static bool is_of_slot(const rumor_state_entry *entry, const rumor_state_entry *like)
{
    return entry->kind == like->kind && strcmp(entry->slot, like->slot) == 0;
}

static rumor_status move_slot(const conversion *self, const rumor_state_entry *like, bool to_flat,
                              rumor_error *err)
{
    for (size_t i = 0; i < rumor_engine_state_count(self->kit->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(self->kit->optimizer, i);
        RUMOR_TRY(is_of_slot(&entry, like) ? move_entry(self, &entry, to_flat, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

static bool begins_slot(const rumor_optimizer *optimizer, size_t index)
{
    rumor_state_entry entry = rumor_engine_state(optimizer, index);
    for (size_t i = index; i-- > 0;) {
        rumor_state_entry earlier = rumor_engine_state(optimizer, i);
        if (is_of_slot(&earlier, &entry)) {
            return false;
        }
    }
    return true;
}

static rumor_status level_slots(conversion *self, rumor_state_kind kind, rumor_error *err)
{
    for (size_t i = 0; i < rumor_engine_state_count(self->kit->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(self->kit->optimizer, i);
        if (entry.kind != kind || !begins_slot(self->kit->optimizer, i)) {
            continue;
        }
        bool has_changed = false;
        RUMOR_TRY(clear_flat(self, err));
        RUMOR_TRY(move_slot(self, &entry, true, err));
        RUMOR_TRY(level_flat(self, &has_changed, err));
        RUMOR_TRY(has_changed ? move_slot(self, &entry, false, err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

/* From the team's first member. With each skip twice as many have the bytes. */
static rumor_status broadcast(const conversion *self, void *bytes, size_t size, rumor_error *err)
{
    const Rumor__V1__Team *team = self->team;
    uint32_t skips[RUMOR_MAX_SKIPS];
    for (uint32_t k = rumor_team_skips(team->size, skips); k-- > 0;) {
        uint32_t reached = k > 0 ? skips[k - 1] : team->size;
        bool is_send = team->index + skips[k] < reached;
        if (is_send || (team->index >= skips[k] && team->index < reached)) {
            rumor_transfer transfer = {is_send ? team->ahead[k] : team->behind[k], is_send, true,
                                       bytes, size};
            rumor_ticket ticket = 0;
            RUMOR_TRY(
                rumor_channel_post(self->kit->channel, &transfer, 1, self->stream, &ticket, err));
            RUMOR_TRY(rumor_channel_wait(self->kit->channel, ticket, err));
        }
    }
    return RUMOR_OK;
}

/* `packed` may be NULL, to only count the bytes. */
static rumor_status move_scalars(const conversion *self, char *packed, bool packs, size_t *size,
                                 rumor_error *err)
{
    *size = 0;
    for (size_t i = 0; i < rumor_engine_state_count(self->kit->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(self->kit->optimizer, i);
        size_t bytes = entry.kind == RUMOR_STATE_SCALAR ? rumor_dtype_size(entry.dtype) : 0;
        if (packed && bytes > 0) {
            RUMOR_TRY(packs ? copy_now(self, packed + *size, entry.data, bytes, err)
                            : copy_now(self, entry.data, packed + *size, bytes, err));
        }
        *size += bytes;
    }
    return RUMOR_OK;
}

static rumor_status level_scalars(conversion *self, rumor_error *err)
{
    size_t size = 0;
    RUMOR_TRY(move_scalars(self, NULL, true, &size, err));
    char *packed = RUMOR_NEW(&self->arena, char, size);
    if (!packed) {
        return rumor_fail_memory(err, "the optimizer's counters");
    }
    RUMOR_TRY(move_scalars(self, packed, true, &size, err));
    RUMOR_TRY(broadcast(self, packed, size, err));
    RUMOR_TRY(move_scalars(self, packed, false, &size, err));
    return rumor_engine_restored(self->kit->optimizer, false, self->stream, err);
}

static rumor_status level_extra_state(conversion *self, rumor_error *err)
{
    rumor_extras extras;
    rumor_spool unused = {0};
    rumor_status status =
        rumor_extras_fetch(rumor_holding_state(self->recovery), &unused, &extras, err);
    rumor_spool_close(&unused);
    RUMOR_TRY(status);
    bool differs = false;
    RUMOR_TRY(
        team_differs(self, XXH3_64bits(extras.extra.bytes, extras.extra.size), &differs, err));
    if (!differs) {
        return RUMOR_OK;
    }
    uint64_t size = extras.extra.size;
    RUMOR_TRY(broadcast(self, &size, sizeof size, err));
    if (self->team->index == 0) {
        return broadcast(self, (void *)extras.extra.bytes, size, err);
    }
    char *bytes = RUMOR_NEW(&self->arena, char, size);
    if (!bytes) {
        return rumor_fail_memory(err, "the first replica's extra state");
    }
    RUMOR_TRY(broadcast(self, bytes, size, err));
    extras = (rumor_extras){.extra = {RUMOR_EXTRA_STATE, bytes, size}};
    rumor_state *state = rumor_holding_begin_load(self->recovery, false);
    return rumor_holding_end_load(self->recovery,
                                  rumor_extras_give(state, &extras, state->progress.step, err));
}

/* A replica that listens has old weights, and counts only if no other is there. */
static rumor_status meet(conversion *self, const Rumor__V1__Team *team, rumor_error *err)
{
    rumor_guard *guard = self->kit->guard;
    self->team = team;
    self->counts = !rumor_exchange_get_state(self->recovery->exchange).listens;
    self->members = self->counts;
    RUMOR_TRY(rumor_guard_measure(guard, self->stream, err));
    rumor_magnitude magnitude = rumor_guard_magnitude(guard);
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {{RUMOR_SUM_HOST_DOUBLES, &self->members, 1},
                                 rumor_guard_place_bid(magnitude, &bid)};
    RUMOR_TRY(rumor_channel_reduce(self->kit->channel, team, parts, RUMOR_COUNT(parts),
                                   self->stream, err));
    self->counts |= self->members == 0;
    self->members = self->members > 0 ? self->members : team->size;
    return rumor_guard_judge(guard, magnitude, &bid, err);
}

static rumor_status level_sharers(conversion *self, const Rumor__V1__Team *team, rumor_error *err)
{
    RUMOR_TRY(meet(self, team, err));
    RUMOR_TRY(level_weights(self, err));
    if (!self->counts) {
        rumor_exchange_stop_listening(self->recovery->exchange);
    }
    RUMOR_TRY(level_slots(self, RUMOR_STATE_MOMENT, err));
    RUMOR_TRY(self->kit->sync->shares_anchor ? RUMOR_OK
                                             : level_slots(self, RUMOR_STATE_OUTER, err));
    RUMOR_TRY(level_scalars(self, err));
    RUMOR_TRY(rumor_buffers_agree_on_all(self->recovery->buffers, team, self->stream, err));
    return level_extra_state(self, err);
}

/* A fault may have left one shard of a replica an outer step ahead, so the shards' means can differ
 * in the tensors that all of them hold. */
static rumor_status align_outer_state(conversion *self, const Rumor__V1__Team *replicators,
                                      rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    self->team = replicators;
    self->counts = replicators->index == 0;
    self->members = 1;
    for (size_t i = 0; i < rumor_engine_state_count(kit->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(kit->optimizer, i);
        if (entry.kind != RUMOR_STATE_OUTER || !begins_slot(kit->optimizer, i)) {
            continue;
        }
        RUMOR_TRY(clear_flat(self, err));
        RUMOR_TRY(move_slot(self, &entry, true, err));
        for (size_t k = 0; k < kit->layout->section_count; k++) {
            const rumor_section *section = &kit->layout->sections[k];
            float *values = kit->flat + section->range.begin;
            RUMOR_TRY(section->replicated ? take_mean(self, values, section->range.count, err)
                                          : RUMOR_OK);
        }
        RUMOR_TRY(move_slot(self, &entry, false, err));
    }
    return RUMOR_OK;
}

static rumor_status convert(conversion *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    const Rumor__V1__Team *sharers =
        kit->sync->traits->lock_step ? assignment->replicas : assignment->group;
    RUMOR_TRY(sharers->size > 1 ? level_sharers(self, sharers, err) : RUMOR_OK);
    if (kit->sync->shares_anchor && assignment->replicas->size > 1) {
        RUMOR_TRY(meet(self, assignment->replicas, err));
        RUMOR_TRY(level_slots(self, RUMOR_STATE_OUTER, err));
        const Rumor__V1__Team *replicators = rumor_gradients_replicators(kit);
        RUMOR_TRY(replicators ? align_outer_state(self, replicators, err) : RUMOR_OK);
    }
    rumor_progress progress = rumor_channel_progress(kit->channel);
    double outer_steps = progress.outer_steps;
    self->team = assignment->replicas;
    RUMOR_TRY(reduce(self, RUMOR_MAX_HOST_DOUBLES, &outer_steps, 1, err));
    self->team = assignment->replica;
    RUMOR_TRY(reduce(self, RUMOR_MAX_HOST_DOUBLES, &outer_steps, 1, err));
    progress.outer_steps = (uint32_t)outer_steps;
    return rumor_channel_commit(kit->channel, progress, err);
}

rumor_status rumor_convert(rumor_recovery *self, void *stream, rumor_error *err)
{
    conversion work = {.recovery = self, .kit = self->kit, .stream = stream};
    work.floats = RUMOR_NEW(&work.arena, float, CHUNK);
    work.stored = RUMOR_NEW(&work.arena, float, CHUNK);
    rumor_status status = work.floats && work.stored ? convert(&work, err)
                                                     : rumor_fail_memory(err, "a change of sync");
    rumor_arena_free(&work.arena);
    return status;
}
