#include "worker/exchange/watch.h"

#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/backend/fingerprint.h"
#include "worker/optim/sources.h"

typedef struct {
    rumor_bucket_set buckets;
    /* Announcements in this step and the last, and the more of the last two. */
    uint32_t seen, seen_before, expected;
} watched_tensor;

enum { WHEN_MARKED, AT_THE_STEP, MOMENTS };

typedef struct {
    rumor_fingerprint of[RUMOR_MOST_BUCKETS][MOMENTS];
} album;

struct rumor_watch {
    const rumor_kit *kit;
    const rumor_range *buckets;
    uint32_t count;
    rumor_arena arena;
    /* For each tensor. */
    watched_tensor *tensors;
    void **announced;
    void **bound;
    rumor_specimen *specimens; /* and two more */
    album *prints;             /* on the device */
    album prints_on_host;

    bool expects_any;
    uint32_t awaited[RUMOR_MOST_BUCKETS]; /* tensors */
    uint32_t announcements;
    uint32_t collectives;
    rumor_bucket_set marked;
    rumor_findings findings;
};

/* The part of a tensor that lies in a bucket, in elements from the tensor's first. */
static rumor_range overlap(const rumor_engine_tensor *tensor, const rumor_range *bucket)
{
    size_t begin = RUMOR_MAX(tensor->flat_begin, bucket->begin);
    size_t end = RUMOR_MIN(tensor->flat_begin + tensor->count, bucket->begin + bucket->count);
    bool has_any = tensor->tensor.role == RUMOR_TRAINABLE && end > begin;
    return (rumor_range){.begin = begin - tensor->flat_begin, .count = has_any ? end - begin : 0};
}

rumor_status rumor_watch_create(const rumor_kit *kit, const rumor_range *buckets, uint32_t count,
                                rumor_watch **out, rumor_error *err)
{
    rumor_watch *self = *out = calloc(1, sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "the buckets of gradients");
    }
    size_t tensors = kit->layout->tensor_count;
    self->kit = kit;
    self->buckets = buckets;
    self->count = count;
    self->tensors = RUMOR_NEW(&self->arena, watched_tensor, tensors);
    self->announced = RUMOR_NEW(&self->arena, void *, tensors);
    self->bound = RUMOR_NEW(&self->arena, void *, tensors);
    self->specimens = RUMOR_NEW(&self->arena, rumor_specimen, tensors + 2);
    if (!self->tensors || !self->announced || !self->bound || !self->specimens) {
        return rumor_fail_memory(err, "the buckets of gradients");
    }
    for (size_t i = 0; i < tensors; i++) {
        for (uint32_t bucket = 0; bucket < count; bucket++) {
            bool is_in = overlap(&kit->layout->tensors[i], &buckets[bucket]).count > 0;
            self->tensors[i].buckets |= (rumor_bucket_set)is_in << bucket;
        }
    }
    return kit->device->ops->allocate(kit->device, sizeof(album), (void **)&self->prints, err);
}

void rumor_watch_destroy(rumor_watch *watch)
{
    if (watch) {
        watch->kit->device->ops->release(watch->kit->device, watch->prints);
        rumor_arena_free(&watch->arena);
    }
    free(watch);
}

void rumor_watch_restart(rumor_watch *watch, bool was_whole)
{
    memset(watch->awaited, 0, sizeof watch->awaited);
    watch->expects_any = false;
    for (size_t i = 0; i < watch->kit->layout->tensor_count; i++) {
        watched_tensor *tensor = &watch->tensors[i];
        if (was_whole) {
            tensor->expected = RUMOR_MAX(tensor->seen, tensor->seen_before);
            tensor->seen_before = tensor->seen;
        }
        tensor->seen = 0;
        watch->announced[i] = NULL;
        watch->expects_any |= tensor->expected > 0;
        for (uint32_t bucket = 0; tensor->expected > 0 && bucket < watch->count; bucket++) {
            watch->awaited[bucket] += tensor->buckets >> bucket & 1U;
        }
    }
    watch->announcements = watch->collectives = watch->marked = 0;
    watch->findings = (rumor_findings){0};
}

void rumor_watch_announce(rumor_watch *watch, uint32_t tensor, void *gradient)
{
    watched_tensor *own = &watch->tensors[tensor];
    if (own->buckets == 0) {
        return;
    }
    watch->announced[tensor] = gradient;
    watch->announcements++;
    watch->findings.collectives = watch->collectives;
    own->seen++;
    for (uint32_t bucket = 0; bucket < watch->count; bucket++) {
        if (own->buckets >> bucket & 1U) {
            watch->findings.of[bucket].position = watch->announcements;
            watch->awaited[bucket] -= own->seen == own->expected;
        }
    }
}

uint32_t rumor_watch_count_collective(rumor_watch *watch)
{
    return watch->collectives++;
}

rumor_bucket_set rumor_watch_due(const rumor_watch *watch, uint32_t collectives)
{
    rumor_bucket_set due = 0;
    for (uint32_t bucket = 0; bucket < watch->count; bucket++) {
        due |= (rumor_bucket_set)(watch->awaited[bucket] == 0) << bucket;
    }
    return watch->expects_any && watch->collectives >= collectives ? due & ~watch->marked : 0;
}

rumor_status rumor_watch_bind(rumor_watch *watch, rumor_error *err)
{
    rumor_engine_list_gradients(watch->kit->optimizer, watch->bound);
    return rumor_optimizer_bind(watch->kit->optimizer, NULL, watch->announced, err);
}

rumor_status rumor_watch_unbind(rumor_watch *watch, rumor_error *err)
{
    return rumor_optimizer_bind(watch->kit->optimizer, NULL, watch->bound, err);
}

/* With no `gradients` there are none. */
static rumor_status take_print(rumor_watch *self, uint32_t bucket, void *const *gradients,
                               int moment, void *stream, rumor_error *err)
{
    const rumor_engine_layout *layout = self->kit->layout;
    size_t count = 0;
    for (size_t i = 0; gradients && i < layout->tensor_count; i++) {
        if (gradients[i] && self->tensors[i].buckets >> bucket & 1U) {
            rumor_range part = overlap(&layout->tensors[i], &self->buckets[bucket]);
            size_t size = rumor_dtype_size(layout->tensors[i].tensor.dtype);
            self->specimens[count++] =
                (rumor_specimen){(char *)gradients[i] + part.begin * size, part.count * size, i};
        }
    }
    rumor_scaler scaler = rumor_engine_scaler(self->kit->optimizer);
    const float *figures[] = {scaler.grad_scale, scaler.found_inf};
    for (size_t i = 0; self->announcements > 0 && gradients && i < RUMOR_COUNT(figures); i++) {
        if (figures[i]) {
            self->specimens[count++] =
                (rumor_specimen){figures[i], sizeof(float), layout->tensor_count + i};
        }
    }
    return rumor_fingerprint_take(self->kit->device, self->specimens, count,
                                  &self->prints->of[bucket][moment], stream, err);
}

rumor_status rumor_watch_mark(rumor_watch *watch, rumor_bucket_set buckets, void *stream,
                              rumor_error *err)
{
    for (uint32_t bucket = 0; bucket < watch->count; bucket++) {
        if ((buckets & ~watch->marked) >> bucket & 1U) {
            RUMOR_TRY(take_print(watch, bucket, watch->announced, WHEN_MARKED, stream, err));
        }
    }
    watch->marked |= buckets;
    return RUMOR_OK;
}

rumor_status rumor_watch_report(rumor_watch *watch, bool is_idle, void *stream, rumor_findings *out,
                                rumor_error *err)
{
    *out = watch->findings;
    if (watch->marked == 0) {
        return RUMOR_OK;
    }
    rumor_engine_list_gradients(watch->kit->optimizer, watch->bound);
    for (uint32_t bucket = 0; bucket < watch->count; bucket++) {
        if (watch->marked >> bucket & 1U) {
            RUMOR_TRY(
                take_print(watch, bucket, is_idle ? NULL : watch->bound, AT_THE_STEP, stream, err));
        }
    }
    RUMOR_TRY(rumor_device_copy_now(watch->kit->device, &watch->prints_on_host, watch->prints,
                                    sizeof(album), stream, err));
    for (uint32_t bucket = 0; bucket < watch->count; bucket++) {
        const rumor_fingerprint *both = watch->prints_on_host.of[bucket];
        if (watch->marked >> bucket & 1U) {
            bool is_same = memcmp(&both[WHEN_MARKED], &both[AT_THE_STEP], sizeof *both) == 0;
            /* Then the step reads none of what was fingerprinted. */
            is_same &= !rumor_engine_accumulates(watch->kit->optimizer);
            out->of[bucket].verdict = is_same ? RUMOR_HELD : RUMOR_CHANGED;
        }
    }
    return RUMOR_OK;
}
