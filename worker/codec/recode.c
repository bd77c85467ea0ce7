/* The codecs that stand alone. Each is one recoding. */
#include "common/random.h"
#include "worker/backend/cpu/optim.h"
#include "worker/backend/cuda/optim.h"
#include "worker/codec/codec.h"

rumor_rounding rumor_codec_random(const uint64_t *numbers, size_t count)
{
    uint64_t key = count;
    for (size_t i = 0; i < count; i++) {
        uint64_t state = rumor_random_next(&key) ^ numbers[i];
        key = rumor_random_next(&state);
    }
    return (rumor_rounding){.random = true, .key = key};
}

static rumor_status check(const rumor_coding *coding, const rumor_terms *terms, rumor_error *err)
{
    if (terms->count > RUMOR_MAX_INBOXES) {
        return rumor_fail(err, RUMOR_INTERNAL, "one sum takes at most %d boxes, not %u",
                          RUMOR_MAX_INBOXES, terms->count);
    }
    bool needs_blocks = coding->wire->code_bits > 0 ||
                        (coding->rounding.random && coding->wire->dtype != RUMOR_FP32);
    if (needs_blocks && (coding->begin | coding->count) % RUMOR_BLOCK != 0) {
        return rumor_fail(err, RUMOR_INTERNAL, "%zu values from %zu are not whole blocks of %s",
                          coding->count, coding->begin, coding->wire->name);
    }
    return RUMOR_OK;
}

static rumor_status run(const rumor_device *device, const rumor_recoding *recoding, void *stream,
                        rumor_error *err)
{
    bool on_host = !device || device->is_host;
    const rumor_optim_kernels *kernels =
        on_host ? &rumor_cpu_optim_kernels : rumor_cuda_table(RUMOR_CUDA_OPTIM_SYMBOL);
    const char *failure = kernels ? kernels->recode(on_host ? 0 : device->ordinal, recoding, stream)
                                  : "librumor-cuda.so has no codecs";
    return failure ? rumor_fail(err, RUMOR_DEVICE, "cannot run a codec on %s: %s",
                                on_host ? "cpu" : device->name, failure)
                   : RUMOR_OK;
}

static rumor_status recode(const rumor_device *device, const rumor_coding *coding,
                           const rumor_terms *terms, bool encodes, void *to, void *stream,
                           rumor_error *err)
{
    RUMOR_TRY(check(coding, terms, err));
    rumor_recoding recoding = {
        .form = {.format = {coding->wire->dtype, coding->wire->code_bits},
                 .rounding = coding->rounding,
                 .has_start = terms->start != NULL,
                 .has_residual = encodes && coding->residual,
                 .encodes = encodes,
                 .sends = rumor_is_worth_sending(coding->count) && to != terms->start},
        .begin = coding->begin,
        .count = coding->count,
        .start = terms->start,
        .residual = coding->residual,
        .to = to,
    };
    for (uint32_t i = 0; i < terms->count; i++) {
        if (terms->weights[i] != 0) {
            recoding.form.sends &= to != terms->boxes[i];
            recoding.weights[recoding.form.box_count] = terms->weights[i];
            recoding.boxes[recoding.form.box_count++] = terms->boxes[i];
        }
    }
    return run(device, &recoding, stream, err);
}

rumor_status rumor_codec_pack(rumor_device *device, const rumor_coding *coding, const float *from,
                              void *box, void *stream, rumor_error *err)
{
    return recode(device, coding, &(rumor_terms){.start = from}, true, box, stream, err);
}

rumor_status rumor_codec_unpack(rumor_device *device, const rumor_coding *coding, const void *box,
                                float *to, void *stream, rumor_error *err)
{
    const float whole = 1;
    rumor_terms terms = {.count = 1, .boxes = &box, .weights = &whole};
    return recode(device, coding, &terms, false, to, stream, err);
}

rumor_status rumor_codec_pack_sum(rumor_device *device, const rumor_coding *coding,
                                  const rumor_terms *terms, void *box, void *stream,
                                  rumor_error *err)
{
    return recode(device, coding, terms, true, box, stream, err);
}

rumor_status rumor_codec_unpack_sum(rumor_device *device, const rumor_coding *coding,
                                    const rumor_terms *terms, float *to, void *stream,
                                    rumor_error *err)
{
    return recode(device, coding, terms, false, to, stream, err);
}
