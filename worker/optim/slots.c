/* The state as a list of named pieces, for copies, checkpoints and the caller. */
#include <string.h>

#include "common/dtype.h"
#include "worker/optim/internal.h"

/* The tensor, its master, its moments, its step count, and the two of the outer step. */
enum { ENTRIES_PER_TENSOR = RUMOR_MOMENT_COUNT + 5, SHARED_ENTRIES = 2 };

static void add_entry(rumor_optimizer *optimizer, rumor_state_entry entry)
{
    optimizer->entries[optimizer->entry_count++] = entry;
}

static void add_flat_entry(rumor_optimizer *optimizer, rumor_state_kind kind, uint32_t part,
                           const char *slot, rumor_dtype dtype, void *flat)
{
    char *data = (char *)flat + optimizer->parts[part].flat_begin * rumor_dtype_size(dtype);
    add_entry(optimizer, (rumor_state_entry){kind, (int32_t)optimizer->part_tensors[part], slot,
                                             dtype, data, optimizer->parts[part].count});
}

static void add_part_entries(rumor_optimizer *optimizer, uint32_t index)
{
    const rumor_tables *tables = &optimizer->tables;
    const rumor_part *part = &optimizer->parts[index];
    int32_t tensor = (int32_t)optimizer->part_tensors[index];
    if (part->master) {
        add_entry(optimizer, (rumor_state_entry){RUMOR_STATE_MASTER, tensor, "master", RUMOR_FP32,
                                                 part->master, part->count});
    }
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        if (tables->moments[i]) {
            add_flat_entry(optimizer, RUMOR_STATE_MOMENT, index,
                           optimizer->program.kind->moments[i].name, tables->moment_types[i],
                           tables->moments[i]);
        }
    }
    add_entry(optimizer, (rumor_state_entry){RUMOR_STATE_SCALAR, tensor, "step", RUMOR_INT64,
                                             &tables->steps[index], 1});
}

static void add_loss_scale_entries(rumor_optimizer *optimizer)
{
    rumor_scalars *scalars = optimizer->tables.scalars;
    add_entry(optimizer, (rumor_state_entry){RUMOR_STATE_SCALAR, RUMOR_NO_TENSOR, "loss_scale",
                                             RUMOR_FP32, &scalars->loss_scale, 1});
    add_entry(optimizer, (rumor_state_entry){RUMOR_STATE_SCALAR, RUMOR_NO_TENSOR, "quiet_steps",
                                             RUMOR_INT32, &scalars->quiet_steps, 1});
}

rumor_status rumor_slots_list(rumor_optimizer *optimizer, rumor_error *err)
{
    size_t count = optimizer->layout.tensor_count;
    uint32_t *tensor_parts = RUMOR_NEW(&optimizer->arena, uint32_t, count);
    optimizer->entry_starts = RUMOR_NEW(&optimizer->arena, size_t, count + 2);
    optimizer->entries = RUMOR_NEW(&optimizer->arena, rumor_state_entry,
                                   count * ENTRIES_PER_TENSOR + SHARED_ENTRIES);
    if (!tensor_parts || !optimizer->entry_starts || !optimizer->entries) {
        return rumor_fail_memory(err, "the list of the optimizer's state");
    }
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        tensor_parts[optimizer->part_tensors[i]] = i;
    }
    if (optimizer->spec->dynamic_loss_scale) {
        add_loss_scale_entries(optimizer);
    }
    for (size_t i = 0; i < count; i++) {
        const rumor_engine_tensor *tensor = &optimizer->tensors[i];
        optimizer->entry_starts[i + 1] = optimizer->entry_count;
        add_entry(optimizer, (rumor_state_entry){RUMOR_STATE_TENSOR, (int32_t)i, "",
                                                 tensor->tensor.dtype, NULL, tensor->count});
        if (tensor->tensor.role == RUMOR_TRAINABLE && rumor_optimizer_updates(optimizer)) {
            add_part_entries(optimizer, tensor_parts[i]);
        }
    }
    optimizer->entry_starts[count + 1] = optimizer->entry_count;
    return RUMOR_OK;
}

rumor_status rumor_engine_add_outer(rumor_optimizer *optimizer, rumor_error *err)
{
    if (optimizer->anchor) {
        return RUMOR_OK;
    }
    size_t count = optimizer->layout.flat_count;
    RUMOR_TRY(rumor_memory_allocate(optimizer, 2 * count, sizeof(float), &optimizer->anchor, err));
    optimizer->outer_momentum = optimizer->anchor + count;
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        add_flat_entry(optimizer, RUMOR_STATE_OUTER, i, "outer_anchor", RUMOR_FP32,
                       optimizer->anchor);
        add_flat_entry(optimizer, RUMOR_STATE_OUTER, i, "outer_momentum", RUMOR_FP32,
                       optimizer->outer_momentum);
    }
    return RUMOR_OK;
}

void rumor_engine_remove_outer(rumor_optimizer *optimizer)
{
    if (optimizer->anchor) {
        rumor_memory_release(optimizer, optimizer->anchor);
        optimizer->anchor = optimizer->outer_momentum = NULL;
        optimizer->entry_count = optimizer->entry_starts[optimizer->layout.tensor_count + 1];
    }
}

float *rumor_engine_anchor(rumor_optimizer *optimizer)
{
    return optimizer->anchor;
}

size_t rumor_engine_state_count(const rumor_optimizer *optimizer)
{
    return optimizer->entry_count;
}

rumor_state_entry rumor_engine_state(const rumor_optimizer *optimizer, size_t index)
{
    rumor_state_entry entry = optimizer->entries[index];
    if (entry.kind == RUMOR_STATE_TENSOR) {
        entry.data = optimizer->tensors[entry.tensor].tensor.data;
    }
    return entry;
}

typedef struct {
    const rumor_state_entry *entries;
    size_t count;
    const char *owner;
} slot_list;

static rumor_status find_slots(const rumor_optimizer *optimizer, int32_t tensor, slot_list *out,
                               rumor_error *err)
{
    if (tensor < RUMOR_NO_TENSOR || tensor >= (int64_t)optimizer->layout.tensor_count) {
        return rumor_fail(err, RUMOR_INVALID, "there is no tensor %d among the optimizer's %zu",
                          tensor, optimizer->layout.tensor_count);
    }
    bool shared = tensor == RUMOR_NO_TENSOR;
    /* A tensor's first entry is the tensor itself, which the caller has. */
    size_t first = optimizer->entry_starts[tensor + 1] + (shared ? 0 : 1);
    out->entries = optimizer->entries + first;
    out->count = optimizer->entry_starts[tensor + 2] - first;
    out->owner = shared ? "the optimizer" : optimizer->tensors[tensor].tensor.name;
    return RUMOR_OK;
}

rumor_status rumor_optimizer_get_slot(const rumor_optimizer *optimizer, int32_t tensor,
                                      uint32_t index, rumor_slot *slot, rumor_error *err)
{
    slot_list slots;
    RUMOR_TRY(find_slots(optimizer, tensor, &slots, err));
    if (slot->size < sizeof *slot) {
        return rumor_fail(err, RUMOR_INVALID, "rumor_slot.size is %u; set it to %zu", slot->size,
                          sizeof *slot);
    }
    if (index >= slots.count) {
        return rumor_fail(err, RUMOR_NOT_FOUND, "%s has %zu slots", slots.owner, slots.count);
    }
    slot->name = slots.entries[index].slot;
    slot->dtype = slots.entries[index].dtype;
    slot->count = slots.entries[index].count;
    return RUMOR_OK;
}

rumor_status rumor_optimizer_find_slot(const rumor_optimizer *optimizer, int32_t tensor,
                                       const char *name, size_t bytes, void **data,
                                       rumor_error *err)
{
    slot_list slots;
    RUMOR_TRY(find_slots(optimizer, tensor, &slots, err));
    for (size_t i = 0; i < slots.count; i++) {
        const rumor_state_entry *entry = &slots.entries[i];
        if (strcmp(entry->slot, name) != 0) {
            continue;
        }
        if (bytes != entry->count * rumor_dtype_size(entry->dtype)) {
            return rumor_fail(err, RUMOR_INVALID, "%s of %s holds %zu values of %s, not %zu bytes",
                              name, slots.owner, entry->count, rumor_dtype_name(entry->dtype),
                              bytes);
        }
        *data = entry->data;
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_NOT_FOUND, "%s has no slot '%s'", slots.owner, name);
}

rumor_status rumor_optimizer_read_slot(rumor_optimizer *optimizer, int32_t tensor, const char *name,
                                       void *to, size_t bytes, void *stream, rumor_error *err)
{
    void *data = NULL;
    RUMOR_TRY(rumor_optimizer_find_slot(optimizer, tensor, name, bytes, &data, err));
    return rumor_device_copy_now(&optimizer->layout.device, to, data, bytes, stream, err);
}

rumor_status rumor_optimizer_write_slot(rumor_optimizer *optimizer, int32_t tensor,
                                        const char *name, const void *from, size_t bytes,
                                        void *stream, rumor_error *err)
{
    void *data = NULL;
    RUMOR_TRY(rumor_optimizer_find_slot(optimizer, tensor, name, bytes, &data, err));
    optimizer->masters_unsettled = true;
    return rumor_device_copy_now(&optimizer->layout.device, data, from, bytes, stream, err);
}
