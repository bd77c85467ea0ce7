#include "worker/recovery/shadows.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/sized.h"

enum { BLOCK_BYTES = 4 << 20, DOUBLES_AT_ONCE = 512, BITS_PAST_A_DOUBLE = 11 };

typedef struct {
    const rumor_kit *kit;
    void *stream;
    double share;
    rumor_arena arena;
    rumor_tensor *tensors;
    size_t *bytes;
    uint32_t count;
    /* By tensor: the shares of all who update it, and the highest of their claims. */
    double *totals;
    double *claims;
    char *block;
    float *floats;
} levelling;

static rumor_status reduce(const levelling *self, rumor_reduce_kind kind, void *data, size_t count,
                           rumor_error *err)
{
    rumor_channel *channel = self->kit->channel;
    rumor_reduce_part part = {kind, data, count};
    return rumor_channel_reduce(channel, rumor_channel_assignment(channel)->replicas, &part, 1,
                                self->stream, err);
}

static rumor_status copy_now(const levelling *self, void *to, const void *from, size_t bytes,
                             rumor_error *err)
{
    return rumor_device_copy_now(self->kit->device, to, from, bytes, self->stream, err);
}

/* Equal numbers have a highest that is also their lowest. */
typedef struct {
    double hash, negated;
} bid;

static bid bid_for(uint64_t hash)
{
    return (bid){(double)(hash >> BITS_PAST_A_DOUBLE), -(double)(hash >> BITS_PAST_A_DOUBLE)};
}

static rumor_status reduce_doubles(const levelling *self, rumor_reduce_kind kind, void *doubles,
                                   size_t count, rumor_error *err)
{
    for (size_t done = 0; done < count; done += DOUBLES_AT_ONCE) {
        size_t some = RUMOR_MIN(count - done, (size_t)DOUBLES_AT_ONCE);
        RUMOR_TRY(reduce(self, kind, (char *)doubles + done * sizeof(double), some, err));
    }
    return RUMOR_OK;
}

static rumor_status compare(const levelling *self, bid *bids, size_t count, rumor_error *err)
{
    return reduce_doubles(self, RUMOR_MAX_HOST_DOUBLES, bids, 2 * count, err);
}

static bool differs(bid highest)
{
    return highest.hash != -highest.negated;
}

/* `form` gets a hash of all but their values. */
static rumor_status list(levelling *self, uint64_t *form, rumor_error *err)
{
    const rumor_hooks *hooks = self->kit->hooks;
    const rumor_tensor *listed = NULL;
    RUMOR_TRY(hooks->list_shadows(hooks->context, &listed, &self->count, err));
    self->tensors = RUMOR_NEW(&self->arena, rumor_tensor, self->count);
    self->bytes = RUMOR_NEW(&self->arena, size_t, self->count);
    if (!self->tensors || !self->bytes) {
        return rumor_fail_memory(err, "a list of the shadows");
    }
    for (uint32_t i = 0; i < self->count; i++) {
        rumor_tensor *tensor = &self->tensors[i];
        RUMOR_TRY(rumor_sized_read(tensor, sizeof *tensor, (const char *)listed + i * listed->size,
                                   "rumor_tensor", err));
        size_t bytes = rumor_dtype_size(tensor->dtype);
        bool is_whole = bytes > 0 && (tensor->shape || tensor->dims == 0);
        for (uint32_t dim = 0; is_whole && dim < tensor->dims; dim++) {
            bytes *= tensor->shape[dim];
        }
        if (!is_whole || (!tensor->data && bytes > 0)) {
            return rumor_fail(err, RUMOR_INVALID,
                              "list_shadows: tensor %u needs a known type, a shape and data", i);
        }
        self->bytes[i] = bytes;
        uint64_t facts[] = {bytes, tensor->dtype, tensor->role};
        *form = XXH3_64bits_withSeed(facts, sizeof facts, *form);
    }
    return RUMOR_OK;
}

static double share_in(const levelling *self, uint32_t index)
{
    return self->tensors[index].flags & RUMOR_TENSOR_IDLE ? 0 : self->share;
}

/* The highest is that of the first replica that updates the tensor, or else of the first. */
static double claim_to(const levelling *self, uint32_t index)
{
    const Rumor__V1__Team *replicas = rumor_channel_assignment(self->kit->channel)->replicas;
    double place = replicas->index + (share_in(self, index) > 0 ? 0.0 : replicas->size);
    return self->share > 0 ? -place : -INFINITY;
}

static rumor_status weigh(levelling *self, rumor_error *err)
{
    self->totals = RUMOR_NEW(&self->arena, double, self->count);
    self->claims = RUMOR_NEW(&self->arena, double, self->count);
    if (!self->totals || !self->claims) {
        return rumor_fail_memory(err, "the mean of the shadows");
    }
    for (uint32_t i = 0; i < self->count; i++) {
        self->totals[i] = share_in(self, i);
        self->claims[i] = claim_to(self, i);
    }
    RUMOR_TRY(reduce_doubles(self, RUMOR_SUM_HOST_DOUBLES, self->totals, self->count, err));
    return reduce_doubles(self, RUMOR_MAX_HOST_DOUBLES, self->claims, self->count, err);
}

/* In `floats`, by way of `flat`. */
static rumor_status sum(const levelling *self, size_t count, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    for (size_t done = 0; done < count; done += kit->layout->flat_count) {
        size_t some = RUMOR_MIN(count - done, kit->layout->flat_count);
        RUMOR_TRY(copy_now(self, kit->flat, self->floats + done, some * sizeof(float), err));
        RUMOR_TRY(reduce(self, RUMOR_SUM_FLOATS, kit->flat, some, err));
        RUMOR_TRY(copy_now(self, self->floats + done, kit->flat, some * sizeof(float), err));
    }
    return RUMOR_OK;
}

static rumor_status take_mean(const levelling *self, uint32_t index, size_t bytes, rumor_error *err)
{
    rumor_dtype dtype = self->tensors[index].dtype;
    double share = share_in(self, index) / self->totals[index];
    size_t count = bytes / rumor_dtype_size(dtype);
    rumor_dtype_convert(self->floats, RUMOR_FP32, self->block, dtype, count);
    for (size_t i = 0; i < count; i++) {
        self->floats[i] = share > 0 ? (float)(self->floats[i] * share) : 0;
    }
    RUMOR_TRY(sum(self, count, err));
    rumor_dtype_convert(self->block, dtype, self->floats, RUMOR_FP32, count);
    return RUMOR_OK;
}

/* Two bytes to a float, which a sum with zeros keeps. */
static rumor_status take_first(const levelling *self, uint32_t index, size_t bytes,
                               rumor_error *err)
{
    size_t count = (bytes + 1) / 2;
    rumor_dtype_convert(self->floats, RUMOR_FP32, self->block, RUMOR_INT16, count);
    if (self->claims[index] != claim_to(self, index)) {
        memset(self->floats, 0, count * sizeof(float));
    }
    RUMOR_TRY(sum(self, count, err));
    rumor_dtype_convert(self->block, RUMOR_INT16, self->floats, RUMOR_FP32, count);
    return RUMOR_OK;
}

static size_t block_bytes(const levelling *self, uint32_t index, size_t done)
{
    return RUMOR_MIN(self->bytes[index] - done, (size_t)BLOCK_BYTES);
}

static rumor_status hash_blocks(const levelling *self, bid *bids, rumor_error *err)
{
    for (uint32_t i = 0; i < self->count; i++) {
        for (size_t done = 0; done < self->bytes[i]; done += BLOCK_BYTES) {
            size_t bytes = block_bytes(self, i, done);
            RUMOR_TRY(
                copy_now(self, self->block, (char *)self->tensors[i].data + done, bytes, err));
            *bids++ = bid_for(XXH3_64bits(self->block, bytes));
        }
    }
    return RUMOR_OK;
}

static rumor_status level_block(const levelling *self, uint32_t index, size_t done,
                                rumor_error *err)
{
    const rumor_tensor *tensor = &self->tensors[index];
    size_t bytes = block_bytes(self, index, done);
    char *own = (char *)tensor->data + done;
    RUMOR_TRY(copy_now(self, self->block, own, bytes, err));
    bool has_mean = tensor->role == RUMOR_TRAINABLE && rumor_dtype_is_float(tensor->dtype) &&
                    self->totals[index] > 0;
    RUMOR_TRY(has_mean ? take_mean(self, index, bytes, err) : take_first(self, index, bytes, err));
    return copy_now(self, own, self->block, bytes, err);
}

/* Only the blocks that differ travel: none in lock step, and none of what is frozen. */
static rumor_status level_blocks(levelling *self, rumor_error *err)
{
    size_t largest = 0;
    size_t blocks = 0;
    for (uint32_t i = 0; i < self->count; i++) {
        largest = RUMOR_MAX(largest, block_bytes(self, i, 0));
        blocks += (self->bytes[i] + BLOCK_BYTES - 1) / BLOCK_BYTES;
    }
    self->block = RUMOR_NEW(&self->arena, char, largest + 1);
    self->floats = RUMOR_NEW(&self->arena, float, largest / 2 + 1);
    bid *bids = RUMOR_NEW(&self->arena, bid, blocks);
    if (!self->block || !self->floats || !bids) {
        return rumor_fail_memory(err, "the mean of the shadows");
    }
    RUMOR_TRY(weigh(self, err));
    RUMOR_TRY(hash_blocks(self, bids, err));
    RUMOR_TRY(compare(self, bids, blocks, err));
    for (uint32_t i = 0; i < self->count; i++) {
        for (size_t done = 0; done < self->bytes[i]; done += BLOCK_BYTES) {
            RUMOR_TRY(differs(*bids++) ? level_block(self, i, done, err) : RUMOR_OK);
        }
    }
    return RUMOR_OK;
}

static rumor_status level(levelling *self, rumor_error *err)
{
    uint64_t form = 0;
    RUMOR_TRY(list(self, &form, err));
    bid forms = bid_for(form);
    RUMOR_TRY(compare(self, &forms, 1, err));
    /* Other lists leave them each worker's own, which is no reason to lose the model. */
    return differs(forms) || self->kit->layout->flat_count == 0 ? RUMOR_OK
                                                                : level_blocks(self, err);
}

rumor_status rumor_shadows_level(const rumor_kit *kit, double share, void *stream, rumor_error *err)
{
    if (!kit->hooks->list_shadows || rumor_channel_assignment(kit->channel)->replicas->size < 2) {
        return RUMOR_OK;
    }
    levelling self = {.kit = kit, .stream = stream, .share = share};
    rumor_status status = level(&self, err);
    rumor_arena_free(&self.arena);
    return status;
}
