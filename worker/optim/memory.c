/* An optimizer's device memory: its tables and state, and their first values. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "worker/optim/internal.h"

rumor_status rumor_memory_allocate(rumor_optimizer *optimizer, size_t count, size_t size, void *out,
                                   rumor_error *err)
{
    rumor_device *device = &optimizer->layout.device;
    void **block = &optimizer->blocks[optimizer->block_count];
    rumor_status status = device->ops->allocate(device, count * size, block, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "the optimizer's state");
    }
    optimizer->block_count++;
    memcpy(out, (const void *)block, sizeof *block);
    return RUMOR_OK;
}

void rumor_memory_release(rumor_optimizer *optimizer, void *block)
{
    rumor_device *device = &optimizer->layout.device;
    for (size_t i = 0; i < optimizer->block_count; i++) {
        if (optimizer->blocks[i] == block) {
            optimizer->blocks[i] = optimizer->blocks[--optimizer->block_count];
            device->ops->release(device, block);
            return;
        }
    }
}

static rumor_status allocate_copy(rumor_optimizer *optimizer, const void *host, size_t count,
                                  size_t size, void *out, rumor_error *err)
{
    RUMOR_TRY(rumor_memory_allocate(optimizer, count, size, out, err));
    void *copy = optimizer->blocks[optimizer->block_count - 1];
    return rumor_device_copy_now(&optimizer->layout.device, copy, host, count * size, NULL, err);
}

static bool needs_master(const rumor_optimizer *optimizer, const rumor_part *part)
{
    return rumor_optimizer_updates(optimizer) && part->dtype != RUMOR_FP32;
}

static rumor_status create_masters(rumor_optimizer *optimizer, rumor_error *err)
{
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        if (needs_master(optimizer, &optimizer->parts[i])) {
            optimizer->master_count += rumor_padded_count(optimizer->parts[i].count);
        }
    }
    float *next = NULL;
    RUMOR_TRY(rumor_memory_allocate(optimizer, optimizer->master_count, sizeof *next, &next, err));
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        if (needs_master(optimizer, &optimizer->parts[i])) {
            optimizer->parts[i].master = next;
            next += rumor_padded_count(optimizer->parts[i].count);
        }
    }
    return RUMOR_OK;
}

static rumor_status create_values(rumor_optimizer *optimizer, rumor_error *err)
{
    rumor_tables *tables = &optimizer->tables;
    size_t count = optimizer->layout.flat_count;
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        tables->moment_types[i] = optimizer->program.moment_types[i];
        if (optimizer->program.has_moment[i]) {
            RUMOR_TRY(rumor_memory_allocate(optimizer, count,
                                            rumor_dtype_size(tables->moment_types[i]),
                                            &tables->moments[i], err));
        }
    }
    if (optimizer->micro_batches > 1) {
        RUMOR_TRY(
            rumor_memory_allocate(optimizer, count, sizeof(float), &optimizer->accumulators, err));
    }
    RUMOR_TRY(create_masters(optimizer, err));
    rumor_scalars scalars = {.loss_scale = (float)optimizer->spec->loss_scale,
                             .gradient_norm = NAN};
    RUMOR_TRY(allocate_copy(optimizer, &scalars, 1, sizeof scalars, &tables->scalars, err));
    return rumor_memory_allocate(optimizer, tables->part_count, sizeof *tables->steps,
                                 &tables->steps, err);
}

static void describe_chunks(const rumor_optimizer *optimizer, uint32_t *chunk_parts,
                            rumor_segment *segments)
{
    uint32_t whole = rumor_whole_segment(optimizer);
    for (uint32_t i = 0; i <= whole; i++) {
        segments[i].total = i;
    }
    segments[whole].chunk_count = optimizer->tables.chunk_count;
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        const rumor_part *part = &optimizer->parts[i];
        uint32_t count = rumor_chunk_count(part->count);
        for (uint32_t chunk = 0; chunk < count; chunk++) {
            chunk_parts[part->first_chunk + chunk] = i;
        }
        rumor_segment *sharing = &segments[part->sharing];
        if (sharing->chunk_count == 0) {
            sharing->first_chunk = part->first_chunk;
        }
        sharing->chunk_count += count;
        segments[whole + 1 + i] = (rumor_segment){part->first_chunk, count, part->norms};
    }
}

static rumor_status create_chunk_tables(rumor_optimizer *optimizer, size_t segment_count,
                                        rumor_error *err)
{
    rumor_tables *tables = &optimizer->tables;
    uint32_t *chunk_parts = calloc((size_t)tables->chunk_count + 1, sizeof *chunk_parts);
    rumor_segment *segments = calloc(segment_count, sizeof *segments);
    rumor_status status = RUMOR_OK;
    if (chunk_parts && segments) {
        describe_chunks(optimizer, chunk_parts, segments);
        status = allocate_copy(optimizer, chunk_parts, tables->chunk_count, sizeof *chunk_parts,
                               &tables->chunk_parts, err);
    } else {
        status = rumor_fail_memory(err, "the optimizer's tables");
    }
    if (status == RUMOR_OK) {
        status = allocate_copy(optimizer, segments, segment_count, sizeof *segments,
                               &tables->segments, err);
    }
    free(segments);
    free(chunk_parts);
    return status;
}

static rumor_status create_tables(rumor_optimizer *optimizer, rumor_error *err)
{
    rumor_tables *tables = &optimizer->tables;
    size_t parts = tables->part_count;
    size_t segments = rumor_whole_segment(optimizer) + 1 + parts;
    const struct {
        void *out;
        size_t count;
        size_t size;
    } zeroed[] = {
        {&tables->bindings, parts, sizeof *tables->bindings},
        {&tables->hypers, optimizer->hyper_count, sizeof *tables->hypers},
        {&tables->factors, parts, sizeof *tables->factors},
        {&tables->partials, tables->chunk_count, sizeof *tables->partials},
        {&tables->totals, segments + optimizer->split_tensors, sizeof *tables->totals},
    };
    for (size_t i = 0; i < RUMOR_COUNT(zeroed); i++) {
        RUMOR_TRY(
            rumor_memory_allocate(optimizer, zeroed[i].count, zeroed[i].size, zeroed[i].out, err));
    }
    RUMOR_TRY(create_chunk_tables(optimizer, segments, err));
    return allocate_copy(optimizer, optimizer->parts, parts, sizeof *tables->parts, &tables->parts,
                         err);
}

rumor_status rumor_memory_create(rumor_optimizer *optimizer, rumor_error *err)
{
    RUMOR_TRY(create_values(optimizer, err));
    RUMOR_TRY(create_tables(optimizer, err));
    if (optimizer->spec->initial_accumulator_value != 0) {
        rumor_pass fill = rumor_pass_new(optimizer, RUMOR_PASS_FILL);
        fill.scale = (float)optimizer->spec->initial_accumulator_value;
        RUMOR_TRY(rumor_pass_run(optimizer, &fill, NULL, err));
    }
    return rumor_engine_restored(optimizer, true, NULL, err);
}

rumor_status rumor_engine_restored(rumor_optimizer *optimizer, bool masters_from_weights,
                                   void *stream, rumor_error *err)
{
    rumor_device *device = &optimizer->layout.device;
    if (masters_from_weights && optimizer->master_count > 0) {
        rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_MASTERS);
        pass.follows_edits = false;
        RUMOR_TRY(rumor_pass_run(optimizer, &pass, stream, err));
    }
    /* Work that is still queued could set the flag again. */
    RUMOR_TRY(device->ops->synchronize(device, stream, err));
    optimizer->tables.report->non_finite = 0;
    optimizer->masters_unsettled = true;
    rumor_engine_discard(optimizer);
    return RUMOR_OK;
}
