/* The leader's replica scores the final model, and the leader writes it. */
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
    RUMOR_TRY(device->ops->copy(device, out->values, table, out->groups * row_bytes, stream, err));
    RUMOR_TRY(device->ops->synchronize(device, stream, err));
    for (uint32_t row = 0; row < out->groups; row++) {
        if (filled[row] == 0 && worker->origin.replica == rumor_axis_index(assignment->grid, "data",
                                                                           assignment->leader)) {
            rumor_control_warn(worker->control, "a replica group has no live member; the model "
                                                "file holds the leader's values in its place");
            memcpy(out->values + row * entry->count, out->values + own_row * entry->count,
                   row_bytes);
        }
    }
    return RUMOR_OK;
}

static rumor_status gather_tensor(rumor_worker *worker, const rumor_engine_tensor *entry,
                                  rumor_arena *arena, rumor_group_values *out, void *stream,
                                  rumor_error *err)
{
    uint32_t group_size = worker->state.layout->own_groups[entry->own_group]->size;
    out->groups = worker->origin.replicas / group_size;
    out->values = RUMOR_NEW(arena, float, out->groups * entry->count);
    double *filled = RUMOR_NEW(arena, double, out->groups);
    if (!out->values || !filled) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    rumor_device *device = &worker->device;
    void *table = NULL;
    RUMOR_TRY(device->ops->allocate(device, (out->groups * entry->count + 1) * sizeof(float),
                                    &table, err));
    rumor_status status = sum_rows(worker, entry, table, filled, out, stream, err);
    device->ops->release(device, table);
    return status;
}

/* Tensors with a replica group of their own are saved with every group's values. */
static rumor_status gather_groups(rumor_worker *worker, rumor_arena *arena,
                                  rumor_group_values **grouped, void *stream, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    if (layout->own_group_count == 0) {
        return RUMOR_OK;
    }
    *grouped = RUMOR_NEW(arena, rumor_group_values, layout->tensor_count);
    if (!*grouped) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    RUMOR_TRY(rumor_sync_need_flat(worker, &worker->flat, err));
    RUMOR_TRY(rumor_engine_export(worker->state.optimizer, worker->flat, 1, stream, err));
    for (size_t t = 0; t < layout->tensor_count; t++) {
        const rumor_engine_tensor *entry = &layout->tensors[t];
        if (entry->own_group != RUMOR_COMMON_GROUP && entry->tensor.role == RUMOR_TRAINABLE) {
            RUMOR_TRY(gather_tensor(worker, entry, arena, &(*grouped)[t], stream, err));
        }
    }
    return RUMOR_OK;
}

/* images[0] is the leader's own. */
static rumor_status write_model(rumor_worker *worker, rumor_safetensors *images, rumor_arena *arena,
                                rumor_error *err)
{
    const char *output = worker->seat->spec->output;
    for (uint32_t shard = 1; shard < worker->origin.shards; shard++) {
        uint32_t peer =
            rumor_rank_at(worker->epoch.assignment->grid, worker->origin.replica, shard);
        RUMOR_TRY(rumor_image_receive(worker, peer, &images[shard], err));
    }
    const char *path = rumor_arena_printf(arena, "%s/model.safetensors", output);
    if (!path) {
        return rumor_fail_memory(err, "the model's path");
    }
    RUMOR_TRY(rumor_model_file_write(path, images, worker->origin.shards, err));
    rumor_error problem;
    if (rumor_checkpoint_remove_parting(output, &problem) != RUMOR_OK) {
        rumor_control_warn(worker->control, problem.message);
    }
    return RUMOR_OK;
}

static rumor_status save_model(rumor_worker *worker, const rumor_group_values *grouped,
                               rumor_arena *arena, void *stream, rumor_error *err)
{
    rumor_safetensors *images = RUMOR_NEW(arena, rumor_safetensors, worker->origin.shards);
    if (!images) {
        return rumor_fail_memory(err, "the model's pieces");
    }
    rumor_capture model = {.scope = {.kind = RUMOR_SCOPE_MODEL}, .grouped = grouped};
    RUMOR_TRY(rumor_state_capture(&worker->state, &model, stream, &images[0], err));
    rumor_status status =
        worker->is_leader
            ? write_model(worker, images, arena, err)
            : rumor_image_send(worker, worker->epoch.assignment->leader, &images[0], err);
    for (uint32_t shard = 0; shard < worker->origin.shards; shard++) {
        rumor_safetensors_free(&images[shard]);
    }
    return status;
}

static rumor_status publish(rumor_worker *worker, rumor_arena *arena, void *stream,
                            Rumor__V1__Result *result, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    bool saves = *worker->seat->spec->output != '\0';
    rumor_group_values *grouped = NULL;
    if (saves) {
        RUMOR_TRY(gather_groups(worker, arena, &grouped, stream, err));
    }
    if (worker->origin.replica != rumor_axis_index(assignment->grid, "data", assignment->leader)) {
        return RUMOR_OK;
    }
    const rumor_hooks *hooks = &worker->state.hooks;
    if (hooks->evaluate) {
        rumor_evaluation evaluation = {0};
        RUMOR_TRY(hooks->evaluate(hooks->context, &evaluation, err));
        result->loss = evaluation.loss;
        result->accuracy = evaluation.accuracy;
    }
    return saves ? save_model(worker, grouped, arena, stream, err) : RUMOR_OK;
}

rumor_status rumor_publish(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                           rumor_error *err)
{
    rumor_arena arena = {0};
    rumor_status status = publish(worker, &arena, stream, result, err);
    rumor_arena_free(&arena);
    return status;
}
