#include "worker/runtime/identity.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "common/dtype.h"

enum { TEXT_BYTES = 128 };

static rumor_status declare_array(rumor_worker *worker, const char *name, const rumor_array *array,
                                  rumor_error *err)
{
    if (!array->data) {
        return RUMOR_OK;
    }
    size_t bytes = array->samples * array->features * rumor_dtype_size(array->dtype);
    char text[TEXT_BYTES];
    (void)snprintf(text, sizeof text, "%" PRIu64 " samples of %s with the hash %016" PRIx64,
                   array->samples, rumor_dtype_name(array->dtype), XXH3_64bits(array->data, bytes));
    return rumor_worker_declare(worker, name, text, err);
}

rumor_status rumor_identity_declare(rumor_worker *worker, const Rumor__V1__JobSpec *spec,
                                    const rumor_dataset *train, rumor_error *err)
{
    char text[TEXT_BYTES];
    (void)snprintf(text, sizeof text, "%" PRIu64, (uint64_t)spec->train->seed);
    RUMOR_TRY(rumor_worker_declare(worker, "train.seed", text, err));
    (void)snprintf(text, sizeof text, "%.7g", spec->data->scale);
    RUMOR_TRY(rumor_worker_declare(worker, "data.scale", text, err));
    RUMOR_TRY(declare_array(worker, "data.train.x", &train->x, err));
    return declare_array(worker, "data.train.y", &train->y, err);
}
