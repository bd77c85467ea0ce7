/* Laying trainable tensors end to end, those that are shared alike next to each other. */
#include "common/macros.h"
#include "worker/optim/internal.h"

static int32_t find_own_group(const rumor_engine_layout *layout, const Rumor__V1__GroupSpec *group)
{
    for (size_t i = 0; group && i < layout->own_group_count; i++) {
        const Rumor__V1__GroupSpec *known = layout->own_groups[i];
        if (known->size == group->size && known->stride == group->stride) {
            return (int32_t)i;
        }
    }
    return RUMOR_COMMON_GROUP;
}

static void assign_own_groups(rumor_optimizer *optimizer)
{
    rumor_engine_layout *layout = &optimizer->layout;
    for (size_t i = 0; i < optimizer->spec->n_overrides; i++) {
        Rumor__V1__GroupSpec *group = optimizer->spec->overrides[i]->group;
        if (group && find_own_group(layout, group) == RUMOR_COMMON_GROUP) {
            layout->own_groups[layout->own_group_count++] = group;
        }
    }
    for (size_t i = 0; i < layout->tensor_count; i++) {
        rumor_engine_tensor *tensor = &optimizer->tensors[i];
        if (tensor->tensor.role == RUMOR_TRAINABLE &&
            !(tensor->tensor.flags & RUMOR_TENSOR_EXTERNAL)) {
            tensor->own_group = find_own_group(
                layout, rumor_optimizer_own_group(optimizer->spec, tensor->tensor.name));
        }
    }
    optimizer->tables.sharing_count = 1 + (uint32_t)layout->own_group_count;
}

static bool same_hypers(const rumor_hypers *left, const rumor_hypers *right)
{
    bool same = true;
    for (size_t i = 0; i < RUMOR_HYPER_COUNT; i++) {
        same = same && left->of[i] == right->of[i];
    }
    return same;
}

static uint32_t intern_hypers(rumor_optimizer *optimizer, const rumor_tensor *tensor)
{
    rumor_hypers values = rumor_program_hypers(optimizer->spec, tensor->name);
    for (uint32_t i = 0; i < optimizer->hyper_count; i++) {
        if (optimizer->hyper_groups[i] == tensor->group &&
            same_hypers(&optimizer->hypers[i], &values)) {
            return i;
        }
    }
    optimizer->hypers[optimizer->hyper_count] = values;
    optimizer->hyper_groups[optimizer->hyper_count] = tensor->group;
    return optimizer->hyper_count++;
}

static void add_part(rumor_optimizer *optimizer, uint32_t tensor_index)
{
    rumor_engine_tensor *tensor = &optimizer->tensors[tensor_index];
    rumor_tables *tables = &optimizer->tables;
    uint32_t index = tables->part_count++;
    /* Split tensors' norms come first and in the model's order, to be summed over ranks. */
    uint32_t split_id = tensor->tensor.split_id;
    uint32_t norms = split_id > 0 ? split_id - 1 : optimizer->split_tensors + index;
    tensor->flat_begin = optimizer->layout.flat_count;
    optimizer->parts[index] = (rumor_part){
        .count = tensor->count,
        .flat_begin = tensor->flat_begin,
        .dtype = tensor->tensor.dtype,
        .first_chunk = tables->chunk_count,
        .hypers = intern_hypers(optimizer, &tensor->tensor),
        .sharing = (uint32_t)(tensor->own_group + 1),
        .norms = rumor_whole_segment(optimizer) + 1 + norms,
        .replicated = tensor->tensor.flags & RUMOR_TENSOR_REPLICATED,
        .external = tensor->tensor.flags & RUMOR_TENSOR_EXTERNAL,
    };
    optimizer->part_tensors[index] = tensor_index;
    optimizer->part_sections[index] = (uint32_t)optimizer->layout.section_count;
    optimizer->bindings[index].weight = tensor->tensor.data;
    optimizer->layout.flat_count += rumor_padded_count(tensor->count);
    tables->chunk_count += rumor_chunk_count(tensor->count);
}

static void add_section(rumor_optimizer *optimizer, rumor_section *sections, int32_t own_group,
                        uint32_t flags)
{
    rumor_engine_layout *layout = &optimizer->layout;
    size_t begin = layout->flat_count;
    uint32_t first_chunk = optimizer->tables.chunk_count;
    uint32_t parts_before = optimizer->tables.part_count;
    for (uint32_t i = 0; i < layout->tensor_count; i++) {
        const rumor_engine_tensor *tensor = &optimizer->tensors[i];
        if (tensor->tensor.role == RUMOR_TRAINABLE && tensor->own_group == own_group &&
            (tensor->tensor.flags & (RUMOR_TENSOR_REPLICATED | RUMOR_TENSOR_EXTERNAL)) == flags) {
            add_part(optimizer, i);
        }
    }
    if (optimizer->tables.part_count > parts_before) {
        sections[layout->section_count++] =
            (rumor_section){{begin, layout->flat_count - begin, first_chunk,
                             optimizer->tables.chunk_count - first_chunk},
                            own_group,
                            flags == RUMOR_TENSOR_REPLICATED,
                            flags == RUMOR_TENSOR_EXTERNAL};
    }
}

rumor_status rumor_layout_build(rumor_optimizer *optimizer, rumor_error *err)
{
    rumor_arena *arena = &optimizer->arena;
    rumor_engine_layout *layout = &optimizer->layout;
    size_t most = layout->tensor_count;
    rumor_section *sections = RUMOR_NEW(arena, rumor_section, most);
    layout->own_groups = RUMOR_NEW(arena, Rumor__V1__GroupSpec *, optimizer->spec->n_overrides);
    optimizer->parts = RUMOR_NEW(arena, rumor_part, most);
    optimizer->part_tensors = RUMOR_NEW(arena, uint32_t, most);
    optimizer->part_sections = RUMOR_NEW(arena, uint32_t, most);
    optimizer->bindings = RUMOR_NEW(arena, rumor_binding, most);
    optimizer->accumulated = RUMOR_NEW(arena, bool, most);
    optimizer->hypers = RUMOR_NEW(arena, rumor_hypers, most);
    optimizer->hyper_groups = RUMOR_NEW(arena, uint32_t, most);
    if (!sections || !layout->own_groups || !optimizer->parts || !optimizer->part_tensors ||
        !optimizer->part_sections || !optimizer->bindings || !optimizer->accumulated ||
        !optimizer->hypers || !optimizer->hyper_groups) {
        return rumor_fail_memory(err, "the optimizer's tables");
    }
    assign_own_groups(optimizer);
    for (int32_t group = RUMOR_COMMON_GROUP; group < (int32_t)layout->own_group_count; group++) {
        add_section(optimizer, sections, group, 0);
        add_section(optimizer, sections, group, RUMOR_TENSOR_REPLICATED);
        add_section(optimizer, sections, group, RUMOR_TENSOR_EXTERNAL);
    }
    layout->sections = sections;
    optimizer->bindings_changed = true;
    optimizer->hypers_changed = true;
    return RUMOR_OK;
}

/* An empty range at the start of the chunk that holds this share of the flat space. */
static rumor_range boundary_at(const rumor_optimizer *optimizer, uint32_t index, uint32_t ranges)
{
    size_t position = (size_t)((__uint128_t)optimizer->layout.flat_count * index / ranges);
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        const rumor_part *part = &optimizer->parts[i];
        if (position < part->flat_begin + rumor_padded_count(part->count)) {
            size_t chunks = (position - part->flat_begin) / RUMOR_CHUNK;
            return (rumor_range){.begin = part->flat_begin + chunks * RUMOR_CHUNK,
                                 .first_chunk = part->first_chunk + (uint32_t)chunks};
        }
    }
    return (rumor_range){.begin = position, .first_chunk = optimizer->tables.chunk_count};
}

rumor_range rumor_engine_cut(const rumor_optimizer *optimizer, uint32_t index, uint32_t ranges)
{
    rumor_range range = boundary_at(optimizer, index, ranges);
    rumor_range next = boundary_at(optimizer, index + 1, ranges);
    range.count = next.begin - range.begin;
    range.chunk_count = next.first_chunk - range.first_chunk;
    return range;
}

uint32_t rumor_engine_chunk_count(const rumor_optimizer *optimizer)
{
    return optimizer->tables.chunk_count;
}

/* The last part that starts at or before the chunk, since an empty one holds none. */
uint32_t rumor_layout_part_of(const rumor_optimizer *optimizer, uint32_t chunk)
{
    uint32_t low = 0;
    uint32_t high = optimizer->tables.part_count;
    while (high - low > 1) {
        uint32_t middle = low + (high - low) / 2;
        *(optimizer->parts[middle].first_chunk <= chunk ? &low : &high) = middle;
    }
    return low;
}

rumor_chunk rumor_engine_chunk(const rumor_optimizer *optimizer, uint32_t chunk)
{
    uint32_t index = rumor_layout_part_of(optimizer, chunk);
    const rumor_part *part = &optimizer->parts[index];
    size_t first = (size_t)(chunk - part->first_chunk) * RUMOR_CHUNK;
    return (rumor_chunk){optimizer->part_tensors[index], first,
                         RUMOR_MIN(part->count - first, (size_t)RUMOR_CHUNK),
                         part->flat_begin + first};
}

static size_t chunk_begin(const rumor_optimizer *optimizer, uint32_t chunk)
{
    return chunk < optimizer->tables.chunk_count ? rumor_engine_chunk(optimizer, chunk).flat_begin
                                                 : optimizer->layout.flat_count;
}

rumor_range rumor_engine_chunks(const rumor_optimizer *optimizer, uint32_t first, uint32_t count)
{
    size_t begin = chunk_begin(optimizer, first);
    return (rumor_range){begin, chunk_begin(optimizer, first + count) - begin, first, count};
}
