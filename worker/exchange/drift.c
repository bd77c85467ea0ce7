#include "worker/exchange/drift.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "common/dtype.h"
#include "worker/backend/fingerprint.h"

/* A comparison reads every weight. The first few are for what a program does in every step. */
enum { FIRST_STEPS = 3, STEPS_APART = 16, BITS_PAST_A_DOUBLE = 11 };

static const rumor_drift_bid NO_BID = {-INFINITY, -INFINITY};

struct rumor_drift {
    const rumor_kit *kit;
    rumor_range range;
    rumor_specimen *specimens; /* for each tensor */
    rumor_fingerprint *print;  /* on the device */
    rumor_fingerprint print_on_host;

    uint32_t epoch;
    uint32_t calm_steps; /* in this epoch, since the weights last differed */
    rumor_drift_bid bid;
    bool was_found;
};

rumor_status rumor_drift_create(const rumor_kit *kit, const rumor_range *range, rumor_drift **out,
                                rumor_error *err)
{
    rumor_drift *self = *out = calloc(1, sizeof *self);
    if (self) {
        self->kit = kit;
        self->range = *range;
        self->bid = NO_BID;
        self->specimens = calloc(kit->layout->tensor_count + 1, sizeof *self->specimens);
    }
    if (!self || !self->specimens) {
        return rumor_fail_memory(err, "what a step needs");
    }
    return kit->device->ops->allocate(kit->device, sizeof *self->print, (void **)&self->print, err);
}

void rumor_drift_destroy(rumor_drift *drift)
{
    if (drift) {
        drift->kit->device->ops->release(drift->kit->device, drift->print);
        free(drift->specimens);
    }
    free(drift);
}

static size_t list_weights(rumor_drift *self)
{
    const rumor_engine_layout *layout = self->kit->layout;
    size_t count = 0;
    for (size_t i = 0; i < layout->tensor_count; i++) {
        const rumor_engine_tensor *own = &layout->tensors[i];
        if (own->tensor.role == RUMOR_TRAINABLE && own->flat_begin >= self->range.begin &&
            own->flat_begin < self->range.begin + self->range.count) {
            size_t bytes = own->count * rumor_dtype_size(own->tensor.dtype);
            self->specimens[count++] = (rumor_specimen){own->tensor.data, bytes, own->flat_begin};
        }
    }
    return count;
}

static bool is_due(const rumor_drift *self)
{
    const rumor_kit *kit = self->kit;
    bool is_untouched = kit->layout->weights_untouched && !kit->hooks->update;
    return !is_untouched && (self->calm_steps < FIRST_STEPS || self->calm_steps % STEPS_APART == 0);
}

rumor_status rumor_drift_measure(rumor_drift *drift, void *stream, rumor_error *err)
{
    uint32_t epoch = rumor_channel_epoch(drift->kit->channel);
    if (drift->epoch != epoch) {
        drift->epoch = epoch;
        drift->calm_steps = 0;
        drift->bid = NO_BID;
        drift->was_found = false;
    }
    if (!is_due(drift)) {
        return RUMOR_OK;
    }
    rumor_device *device = drift->kit->device;
    size_t count = list_weights(drift);
    RUMOR_TRY(rumor_fingerprint_take(device, drift->specimens, count, drift->print, stream, err));
    RUMOR_TRY(rumor_device_copy_now(device, &drift->print_on_host, drift->print,
                                    sizeof drift->print_on_host, stream, err));
    uint64_t bits = XXH3_64bits(&drift->print_on_host, sizeof drift->print_on_host);
    double hash = (double)(bits >> BITS_PAST_A_DOUBLE);
    drift->bid = (rumor_drift_bid){hash, -hash};
    return RUMOR_OK;
}

rumor_drift_bid rumor_drift_place_bid(const rumor_drift *drift)
{
    return drift->bid;
}

/* Equal numbers have a highest that is also their lowest. */
void rumor_drift_judge(rumor_drift *drift, const rumor_drift_bid *highest)
{
    drift->bid = NO_BID;
    drift->was_found = highest->hash > -highest->negated;
    drift->calm_steps = drift->was_found ? 0 : drift->calm_steps + 1;
}

bool rumor_drift_was_found(const rumor_drift *drift)
{
    return drift->was_found;
}
