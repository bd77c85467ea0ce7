/* The process grid and its queries. */
#include <rumor/grid.h>

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/error.h"
#include "common/macros.h"
#include "common/sized.h"

struct axis {
    char *name;
    uint32_t size;
    uint32_t stride;
};

struct rumor_grid {
    uint32_t rank_count;
    uint32_t axis_count;
    struct axis axes[RUMOR_GRID_MAX_AXES];
};

/* Indices on some of a grid's axes, by position. */
struct selection {
    bool fixed[RUMOR_GRID_MAX_AXES];
    uint32_t index[RUMOR_GRID_MAX_AXES];
};

static const struct axis *find_axis(const rumor_grid *grid, const char *name)
{
    for (uint32_t i = 0; name && i < grid->axis_count; i++) {
        if (strcmp(grid->axes[i].name, name) == 0) {
            return &grid->axes[i];
        }
    }
    return NULL;
}

static const struct axis *axis_or_unit(const rumor_grid *grid, const char *name)
{
    static const struct axis unit = {.size = 1, .stride = 1};
    const struct axis *axis = find_axis(grid, name);
    return axis ? axis : &unit;
}

static uint32_t index_on(const struct axis *axis, uint32_t rank)
{
    return rank / axis->stride % axis->size;
}

static rumor_status add_axis(rumor_grid *grid, const char *name, uint32_t size, rumor_error *err)
{
    const uint32_t position = grid->axis_count;
    if (!name || !name[0]) {
        return rumor_fail(err, RUMOR_INVALID, "grid.axes[%u]: an axis needs a name", position);
    }
    if (find_axis(grid, name)) {
        return rumor_fail(err, RUMOR_INVALID, "grid.axes[%u]: the name '%s' is repeated", position,
                          name);
    }
    if (size == 0) {
        return rumor_fail(err, RUMOR_INVALID, "grid.dims[%u]: axis '%s' has size 0; the least is 1",
                          position, name);
    }
    if (__builtin_mul_overflow(grid->rank_count, size, &grid->rank_count)) {
        return rumor_fail(err, RUMOR_INVALID, "grid.dims: their product is above %u", UINT32_MAX);
    }
    char *copy = strdup(name);
    if (!copy) {
        return rumor_fail_memory(err, "a grid");
    }
    for (uint32_t i = 0; i < position; i++) {
        grid->axes[i].stride *= size;
    }
    grid->axes[grid->axis_count++] = (struct axis){copy, size, 1};
    return RUMOR_OK;
}

rumor_status rumor_grid_create(const char *const *axes, const uint32_t *dims, uint32_t axis_count,
                               rumor_grid **out, rumor_error *err)
{
    *out = NULL;
    if (axis_count == 0 || axis_count > RUMOR_GRID_MAX_AXES) {
        return rumor_fail(err, RUMOR_INVALID, "grid.axes: a grid has 1 to %d axes, not %u",
                          RUMOR_GRID_MAX_AXES, axis_count);
    }
    rumor_grid *grid = calloc(1, sizeof *grid);
    if (!grid) {
        return rumor_fail_memory(err, "a grid");
    }
    grid->rank_count = 1;
    for (uint32_t i = 0; i < axis_count; i++) {
        rumor_status status = add_axis(grid, axes[i], dims[i], err);
        if (status != RUMOR_OK) {
            rumor_grid_destroy(grid);
            return status;
        }
    }
    *out = grid;
    return RUMOR_OK;
}

rumor_status rumor_grid_create_pipe_data(uint32_t workers, rumor_grid **out, rumor_error *err)
{
    static const char *const axes[] = {"pipe", "data"};
    *out = NULL;
    if (workers == 0) {
        return rumor_fail(err, RUMOR_INVALID, "workers: 0 cannot be factored into a grid");
    }
    uint32_t dims[] = {1, 1};
    uint32_t turn = 0;
    for (uint32_t prime = 2; prime <= workers / prime; prime++) {
        for (; workers % prime == 0; workers /= prime) {
            dims[turn++ % 2] *= prime;
        }
    }
    dims[turn % 2] *= workers;
    return rumor_grid_create(axes, dims, RUMOR_COUNT(axes), out, err);
}

void rumor_grid_destroy(rumor_grid *grid)
{
    for (uint32_t i = 0; grid && i < grid->axis_count; i++) {
        free(grid->axes[i].name);
    }
    free(grid);
}

uint32_t rumor_grid_rank_count(const rumor_grid *grid)
{
    return grid->rank_count;
}

uint32_t rumor_grid_axis_count(const rumor_grid *grid)
{
    return grid->axis_count;
}

const char *rumor_grid_axis_name(const rumor_grid *grid, uint32_t position)
{
    return position < grid->axis_count ? grid->axes[position].name : NULL;
}

uint32_t rumor_grid_axis_size(const rumor_grid *grid, const char *axis)
{
    const struct axis *found = find_axis(grid, axis);
    return found ? found->size : 0;
}

static rumor_status check_rank(const rumor_grid *grid, uint32_t rank, rumor_error *err)
{
    if (rank >= grid->rank_count) {
        return rumor_fail(err, RUMOR_INVALID, "rank %u is out of range; the grid has ranks 0 to %u",
                          rank, grid->rank_count - 1);
    }
    return RUMOR_OK;
}

static rumor_status check_index(const char *name, const struct axis *axis, uint32_t index,
                                rumor_error *err)
{
    if (index >= axis->size) {
        return rumor_fail(err, RUMOR_INVALID, "index %u is out of range; axis '%s' has 0 to %u",
                          index, name, axis->size - 1);
    }
    return RUMOR_OK;
}

static rumor_status check_room(const void *array, size_t capacity, size_t needed, rumor_error *err)
{
    if (array && capacity < needed) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "the result needs room for %zu, and has it for %zu",
                          needed, capacity);
    }
    return RUMOR_OK;
}

static rumor_status select_axes(const rumor_grid *grid, const char *const *axes,
                                const uint32_t *indices, uint32_t count,
                                struct selection *selection, rumor_error *err)
{
    *selection = (struct selection){0};
    for (uint32_t i = 0; i < count; i++) {
        const struct axis *axis = find_axis(grid, axes[i]);
        if (!axis) {
            return rumor_fail(err, RUMOR_INVALID, "the grid has no axis '%s'",
                              axes[i] ? axes[i] : "");
        }
        if (selection->fixed[axis - grid->axes]) {
            return rumor_fail(err, RUMOR_INVALID, "axis '%s' is given twice", axis->name);
        }
        RUMOR_TRY(check_index(axis->name, axis, indices[i], err));
        selection->fixed[axis - grid->axes] = true;
        selection->index[axis - grid->axes] = indices[i];
    }
    return RUMOR_OK;
}

/* The selected ranks are numbered in row-major order of the axes that are not fixed. */
static uint32_t selected_rank(const rumor_grid *grid, const struct selection *selection,
                              uint32_t number)
{
    uint32_t rank = 0;
    for (uint32_t i = grid->axis_count; i-- > 0;) {
        const struct axis *axis = &grid->axes[i];
        if (selection->fixed[i]) {
            rank += selection->index[i] * axis->stride;
        } else {
            rank += number % axis->size * axis->stride;
            number /= axis->size;
        }
    }
    return rank;
}

rumor_status rumor_grid_coord(const rumor_grid *grid, uint32_t rank, uint32_t *coord,
                              rumor_error *err)
{
    RUMOR_TRY(check_rank(grid, rank, err));
    for (uint32_t i = 0; i < grid->axis_count; i++) {
        coord[i] = index_on(&grid->axes[i], rank);
    }
    return RUMOR_OK;
}

rumor_status rumor_grid_rank(const rumor_grid *grid, const char *const *axes,
                             const uint32_t *indices, uint32_t count, uint32_t *rank,
                             rumor_error *err)
{
    struct selection selection;
    RUMOR_TRY(select_axes(grid, axes, indices, count, &selection, err));
    for (uint32_t i = 0; i < grid->axis_count; i++) {
        if (!selection.fixed[i]) {
            return rumor_fail(err, RUMOR_INVALID, "the index on axis '%s' is missing",
                              grid->axes[i].name);
        }
    }
    *rank = selected_rank(grid, &selection, 0);
    return RUMOR_OK;
}

rumor_status rumor_grid_filter(const rumor_grid *grid, const char *const *axes,
                               const uint32_t *indices, uint32_t count, uint32_t *ranks,
                               uint32_t capacity, uint32_t *rank_count, rumor_error *err)
{
    struct selection selection;
    RUMOR_TRY(select_axes(grid, axes, indices, count, &selection, err));
    *rank_count = 1;
    for (uint32_t i = 0; i < grid->axis_count; i++) {
        *rank_count *= selection.fixed[i] ? 1 : grid->axes[i].size;
    }
    RUMOR_TRY(check_room(ranks, capacity, *rank_count, err));
    for (uint32_t i = 0; ranks && i < *rank_count; i++) {
        ranks[i] = selected_rank(grid, &selection, i);
    }
    return RUMOR_OK;
}

rumor_status rumor_grid_slice(const rumor_grid *grid, const char *axis, uint32_t index,
                              uint32_t *ranks, uint32_t capacity, uint32_t *rank_count,
                              rumor_error *err)
{
    return rumor_grid_filter(grid, &axis, &index, 1, ranks, capacity, rank_count, err);
}

rumor_status rumor_grid_groups(const rumor_grid *grid, const char *axis, uint32_t *ranks,
                               uint32_t capacity, uint32_t *rank_count, rumor_error *err)
{
    const struct axis *along = find_axis(grid, axis);
    *rank_count = along ? grid->rank_count : 0;
    RUMOR_TRY(check_room(ranks, capacity, *rank_count, err));
    if (!along || !ranks) {
        return RUMOR_OK;
    }
    struct selection selection = {0};
    selection.fixed[along - grid->axes] = true;
    for (uint32_t i = 0; i < grid->rank_count; i++) {
        selection.index[along - grid->axes] = i % along->size;
        ranks[i] = selected_rank(grid, &selection, i / along->size);
    }
    return RUMOR_OK;
}

static bool is_omitted(const rumor_label_options *options, const char *name)
{
    for (uint32_t i = 0; i < options->omit_count; i++) {
        if (options->omit[i] && strcmp(options->omit[i], name) == 0) {
            return true;
        }
    }
    return false;
}

/* As snprintf, but the capacity is either enough or 0. */
static size_t print_label(const rumor_grid *grid, uint32_t rank, const rumor_label_options *options,
                          char *label, size_t capacity)
{
    size_t length = 0;
    for (uint32_t i = 0; i < grid->axis_count; i++) {
        const struct axis *axis = &grid->axes[i];
        if (!is_omitted(options, axis->name)) {
            length += (size_t)snprintf(label ? label + length : NULL, label ? capacity - length : 0,
                                       "%s%s%s%02u", length > 0 ? options->outer : "", axis->name,
                                       options->inner, index_on(axis, rank));
        }
    }
    return length;
}

rumor_status rumor_grid_label(const rumor_grid *grid, uint32_t rank,
                              const rumor_label_options *options, char *label, size_t capacity,
                              size_t *size, rumor_error *err)
{
    static const char *const usually_omitted[] = {"data", "pipe"};
    RUMOR_TRY(check_rank(grid, rank, err));
    rumor_label_options resolved = {0};
    if (options) {
        RUMOR_TRY(
            rumor_sized_read(&resolved, sizeof resolved, options, "rumor_label_options", err));
    }
    resolved.inner = resolved.inner ? resolved.inner : "_";
    resolved.outer = resolved.outer ? resolved.outer : "-";
    if (!resolved.omit) {
        resolved.omit = usually_omitted;
        resolved.omit_count = RUMOR_COUNT(usually_omitted);
    }
    *size = print_label(grid, rank, &resolved, NULL, 0) + 1;
    RUMOR_TRY(check_room(label, capacity, *size, err));
    if (label) {
        label[0] = '\0';
        print_label(grid, rank, &resolved, label, capacity);
    }
    return RUMOR_OK;
}

rumor_status rumor_grid_pipeline_view(const rumor_grid *grid, uint32_t rank,
                                      rumor_pipeline_view *view, rumor_error *err)
{
    RUMOR_TRY(check_rank(grid, rank, err));
    if (view->size < sizeof *view) {
        return rumor_fail(err, RUMOR_INVALID, "set the pipeline view's size to its sizeof");
    }
    const struct axis *pipe = axis_or_unit(grid, "pipe");
    const struct axis *data = axis_or_unit(grid, "data");
    const struct axis *model = axis_or_unit(grid, "model");
    *view = (rumor_pipeline_view){
        .size = sizeof *view,
        .stage = index_on(pipe, rank),
        .stages = pipe->size,
        .replica = index_on(data, rank),
        .replicas = data->size,
        .shard = index_on(model, rank),
        .shards = model->size,
        .is_first_stage = index_on(pipe, rank) == 0,
        .is_last_stage = index_on(pipe, rank) == pipe->size - 1,
    };
    return RUMOR_OK;
}

rumor_status rumor_grid_replica_ranks(const rumor_grid *grid, uint32_t rank, uint32_t *ranks,
                                      uint32_t capacity, uint32_t *rank_count, rumor_error *err)
{
    RUMOR_TRY(check_rank(grid, rank, err));
    const struct axis *data = find_axis(grid, "data");
    if (!data) {
        return rumor_grid_filter(grid, NULL, NULL, 0, ranks, capacity, rank_count, err);
    }
    return rumor_grid_slice(grid, "data", index_on(data, rank), ranks, capacity, rank_count, err);
}

rumor_status rumor_grid_stage_rank(const rumor_grid *grid, uint32_t rank, uint32_t stage,
                                   const char *const *axes, const uint32_t *indices, uint32_t count,
                                   uint32_t *out, rumor_error *err)
{
    const struct axis *pipe = axis_or_unit(grid, "pipe");
    struct selection selection;
    RUMOR_TRY(check_rank(grid, rank, err));
    RUMOR_TRY(check_index("pipe", pipe, stage, err));
    RUMOR_TRY(select_axes(grid, axes, indices, count, &selection, err));
    for (uint32_t i = 0; i < grid->axis_count; i++) {
        const struct axis *axis = &grid->axes[i];
        if (axis == pipe && selection.fixed[i]) {
            return rumor_fail(err, RUMOR_INVALID, "axis 'pipe' is given by the stage already");
        }
        if (!selection.fixed[i]) {
            selection.fixed[i] = true;
            selection.index[i] = axis == pipe ? stage : index_on(axis, rank);
        }
    }
    *out = selected_rank(grid, &selection, 0);
    return RUMOR_OK;
}
