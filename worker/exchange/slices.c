#include "worker/exchange/slices.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

#include "common/macros.h"
#include "common/split.h"
#include "common/team.h"
#include "worker/codec/codec.h"

enum { GRAIN = RUMOR_FLAT_ALIGNMENT };

_Static_assert((int)RUMOR_MOST_MESHED <= (int)RUMOR_MAX_INBOXES, "an owner sums in one turn");

/* Buckets that travel together. The transport thread reads it. */
typedef struct {
    const rumor_slices *slices;
    rumor_bucket_set buckets;
    uint32_t size, index; /* of the team */
    rumor_rounding rounding;
} batch;

struct rumor_slices {
    const rumor_kit *kit;
    rumor_device device;
    const rumor_wire *wire;
    const rumor_range *buckets;
    uint32_t count;
    char *box;
    char *inbox;
    batch batches[RUMOR_MOST_BUCKETS]; /* by their first bucket */
    rumor_transfer transfers[2 * RUMOR_MOST_BUCKETS * RUMOR_MOST_MESHED];
};

static size_t bytes_of(const rumor_slices *self, size_t values)
{
    return values / self->wire->block_values * self->wire->block_bytes;
}

/* An owner's slice may be a grain longer than an equal share, once for each sender. */
static size_t inbox_begin(size_t flat_begin, uint32_t bucket)
{
    return flat_begin + (size_t)bucket * RUMOR_MOST_MESHED * GRAIN;
}

static size_t value_count(const rumor_slices *self)
{
    return self->buckets[self->count - 1].begin + self->buckets[self->count - 1].count;
}

rumor_status rumor_slices_create(const rumor_kit *kit, const rumor_range *buckets, uint32_t count,
                                 rumor_slices **out, rumor_error *err)
{
    rumor_slices *self = *out = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "the slices of the gradients");
    }
    self->kit = kit;
    self->device = *kit->device;
    self->wire = kit->sync->wire;
    self->buckets = buckets;
    self->count = count;
    size_t values = value_count(self);
    size_t bytes = bytes_of(self, values + inbox_begin(values, count));
    rumor_status status =
        self->device.ops->allocate(&self->device, bytes, (void **)&self->box, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "allreduce needs two copies of the gradients in %s",
                                 self->wire->name);
    }
    self->inbox = self->box + bytes_of(self, values);
    return RUMOR_OK;
}

void rumor_slices_destroy(rumor_slices *slices)
{
    if (slices) {
        slices->device.ops->release(&slices->device, slices->box);
    }
    free(slices);
}

void *rumor_slices_box(const rumor_slices *slices, size_t index)
{
    return slices->box + bytes_of(slices, index);
}

static rumor_coding slice_of(const batch *self, uint32_t bucket, uint32_t owner)
{
    assert(self->size > 1);
    const rumor_range *range = &self->slices->buckets[bucket];
    size_t grains = range->count / GRAIN;
    return (rumor_coding){
        .wire = self->slices->wire,
        .begin = range->begin + rumor_split_begin(grains, self->size, owner) * GRAIN,
        .count = rumor_split_count(grains, self->size, owner) * GRAIN,
        .rounding = self->rounding,
    };
}

/* Where the owner finds a member's part of its slice. */
static void *addend_of(const batch *self, uint32_t bucket, uint32_t member)
{
    const rumor_slices *slices = self->slices;
    rumor_coding own = slice_of(self, bucket, self->index);
    if (member == self->index) {
        return rumor_slices_box(slices, own.begin);
    }
    size_t begin = inbox_begin(slices->buckets[bucket].begin, bucket);
    return slices->inbox + bytes_of(slices, begin + member * own.count);
}

/* The mean, since a sum could outgrow fp16. */
static rumor_status sum_own_slices(void *context, void *stream, rumor_error *err)
{
    const batch *self = context;
    rumor_device device = self->slices->device;
    const void *boxes[RUMOR_MOST_MESHED];
    float weights[RUMOR_MOST_MESHED];
    const rumor_terms terms = {.count = self->size, .boxes = boxes, .weights = weights};
    for (rumor_bucket_set left = self->buckets; left; left &= left - 1) {
        uint32_t bucket = (uint32_t)ffs((int)left) - 1;
        for (uint32_t member = 0; member < self->size; member++) {
            boxes[member] = addend_of(self, bucket, member);
            weights[member] = 1 / (float)self->size;
        }
        rumor_coding own = slice_of(self, bucket, self->index);
        RUMOR_TRY(rumor_codec_pack_sum(&device, &own, &terms, addend_of(self, bucket, self->index),
                                       stream, err));
    }
    return RUMOR_OK;
}

/* Each member rounds with random bits of its own, and the owners with yet others. */
static rumor_rounding rounding_of(const rumor_slices *self, uint32_t stage)
{
    const uint64_t numbers[] = {rumor_channel_progress(self->kit->channel).step, stage};
    return rumor_codec_random(numbers, RUMOR_COUNT(numbers));
}

rumor_status rumor_slices_gather(rumor_slices *slices, const Rumor__V1__Team *team, uint32_t bucket,
                                 bool is_idle, void *stream, rumor_error *err)
{
    const rumor_range *range = &slices->buckets[bucket];
    return rumor_engine_gather_box(slices->kit->optimizer, range, is_idle, slices->wire,
                                   rounding_of(slices, team->index),
                                   rumor_slices_box(slices, range->begin), stream, err);
}

/* Each begins with its neighbour, so that not all send to one member at once. */
static size_t list_transfers(const batch *self, const uint32_t *members, bool to_owners,
                             rumor_transfer *out)
{
    const rumor_slices *slices = self->slices;
    size_t count = 0;
    for (rumor_bucket_set left = self->buckets; left; left &= left - 1) {
        uint32_t bucket = (uint32_t)ffs((int)left) - 1;
        size_t own_bytes = bytes_of(slices, slice_of(self, bucket, self->index).count);
        for (uint32_t i = 1; i < self->size; i++) {
            uint32_t other = (self->index + i) % self->size;
            rumor_coding theirs = slice_of(self, bucket, other);
            if (theirs.count > 0) {
                out[count++] = (rumor_transfer){.peer = members[other],
                                                .is_send = to_owners,
                                                .data = rumor_slices_box(slices, theirs.begin),
                                                .bytes = bytes_of(slices, theirs.count)};
            }
            if (own_bytes > 0) {
                out[count++] = (rumor_transfer){
                    .peer = members[other],
                    .is_send = !to_owners,
                    .data = addend_of(self, bucket, to_owners ? other : self->index),
                    .bytes = own_bytes};
            }
        }
    }
    return count;
}

rumor_status rumor_slices_post(rumor_slices *slices, const Rumor__V1__Team *team,
                               rumor_bucket_set buckets, void *stream, rumor_ticket tickets[2],
                               rumor_error *err)
{
    rumor_channel *channel = slices->kit->channel;
    batch *own = &slices->batches[ffs((int)buckets) - 1];
    *own = (batch){slices, buckets, team->size, team->index, rounding_of(slices, team->size)};
    size_t count = list_transfers(own, team->members, true, slices->transfers);
    RUMOR_TRY(rumor_channel_post_unconfirmed(channel, slices->transfers, count, stream, &tickets[0],
                                             err));
    count = list_transfers(own, team->members, false, slices->transfers);
    return rumor_channel_post_prepared(channel, (rumor_preparation){sum_own_slices, own},
                                       slices->transfers, count, stream, &tickets[1], err);
}

rumor_status rumor_slices_unpack(rumor_slices *slices, const Rumor__V1__Team *team, void *stream,
                                 rumor_error *err)
{
    const void *box = slices->box;
    const float weight = (float)team->size;
    const rumor_coding all = {.wire = slices->wire, .count = value_count(slices)};
    const rumor_terms terms = {.count = 1, .boxes = &box, .weights = &weight};
    return rumor_codec_unpack_sum(&slices->device, &all, &terms, slices->kit->flat, stream, err);
}
