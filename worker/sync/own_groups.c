/* Tensors that have a replica group of their own are saved with every group's values. */
#include <string.h>

#include "common/placement.h"
#include "worker/sync/worker.h"

/* Sum, over all replicas, a table in which each group's first member has filled its own row. */
static rumor_status sum_rows(rumor_worker *worker, const rumor_engine_tensor *entry, float *table,
                             double *filled, rumor_group_values *out, void *stream,
                             rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    rumor_device *device = &worker->device;
    size_t row_bytes = entry->count * sizeof(float);
    uint32_t own_row =
        rumor_group_of(worker->state.layout->own_groups[entry->own_group], worker->origin.replica);
    if (assignment->own_groups[entry->own_group]->index == 0) {
        filled[own_row] = 1;
        RUMOR_TRY(device->ops->copy(device, table + own_row * entry->count,
                                    worker->flat + entry->flat_begin, row_bytes, stream, err));
    }
    const rumor_reduce_part parts[] = {{RUMOR_SUM_FLOATS, table, out->groups * entry->count},
                                       {RUMOR_SUM_HOST_DOUBLES, filled, out->groups}};
    RUMOR_TRY(rumor_sync_reduce(worker, assignment->replicas, parts, 2, stream, err));
    RUMOR_TRY(
        rumor_device_copy_now(device, out->values, table, out->groups * row_bytes, stream, err));
    for (uint32_t row = 0; row < out->groups; row++) {
        if (filled[row] == 0) {
            rumor_control_warn(worker->control, "a replica group has no live member; the model "
                                                "file holds the leader's values in its place");
            memcpy(out->values + row * entry->count, out->values + own_row * entry->count,
                   row_bytes);
        }
    }
    return RUMOR_OK;
}

static rumor_status gather_tensor(rumor_worker *worker, const rumor_engine_tensor *entry,
                                  rumor_group_values *out, void *stream, rumor_error *err)
{
    uint32_t group_size = worker->state.layout->own_groups[entry->own_group]->size;
    out->groups = worker->origin.replicas / group_size;
    out->values = RUMOR_NEW(&worker->arena, float, out->groups * entry->count);
    double *filled = RUMOR_NEW(&worker->arena, double, out->groups);
    if (!out->values || !filled) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    rumor_device *device = &worker->device;
    void *table = NULL;
    RUMOR_TRY(
        device->ops->allocate(device, out->groups * entry->count * sizeof(float), &table, err));
    rumor_status status = sum_rows(worker, entry, table, filled, out, stream, err);
    device->ops->release(device, table);
    return status;
}

rumor_status rumor_own_groups_gather(rumor_worker *worker, void *stream, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    if (layout->own_group_count == 0 || !*worker->seat->spec->output) {
        return RUMOR_OK;
    }
    rumor_group_values *grouped =
        RUMOR_NEW(&worker->arena, rumor_group_values, layout->tensor_count);
    if (!grouped) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    for (size_t t = 0; t < layout->tensor_count; t++) {
        const rumor_engine_tensor *entry = &layout->tensors[t];
        if (entry->own_group != RUMOR_COMMON_GROUP && entry->tensor.role == RUMOR_TRAINABLE) {
            RUMOR_TRY(gather_tensor(worker, entry, &grouped[t], stream, err));
        }
    }
    worker->finish.grouped = grouped;
    return RUMOR_OK;
}
