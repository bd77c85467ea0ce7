#include "common/grid_message.h"

#include <stdbool.h>
#include <string.h>

rumor_status rumor_grid_from_spec(const Rumor__V1__GridSpec *spec, rumor_grid **out,
                                  rumor_error *err)
{
    *out = NULL;
    if (spec->n_dims != spec->n_axes) {
        return rumor_fail(err, RUMOR_INVALID,
                          "grid.dims: give one size for each axis; there are %zu for %zu",
                          spec->n_dims, spec->n_axes);
    }
    return rumor_grid_create((const char *const *)spec->axes, spec->dims, (uint32_t)spec->n_axes,
                             out, err);
}

static rumor_status default_axes(rumor_arena *arena, Rumor__V1__GridSpec *spec, rumor_error *err)
{
    char **axes = RUMOR_NEW(arena, char *, 1);
    char *name = rumor_arena_strdup(arena, "data");
    if (!axes || !name) {
        return rumor_fail_memory(err, "a grid");
    }
    axes[0] = name;
    spec->axes = axes;
    spec->n_axes = 1;
    return RUMOR_OK;
}

static rumor_status default_dims(rumor_arena *arena, Rumor__V1__GridSpec *spec, uint32_t workers,
                                 rumor_error *err)
{
    const bool is_pipe_data = spec->n_axes == 2 && strcmp(spec->axes[0], "pipe") == 0 &&
                              strcmp(spec->axes[1], "data") == 0;
    if (spec->n_axes != 1 && !is_pipe_data) {
        return rumor_fail(err, RUMOR_INVALID,
                          "grid.dims: give one size for each axis; they may be left out only for "
                          "a single axis or for the axes pipe, data");
    }
    spec->dims = RUMOR_NEW(arena, uint32_t, spec->n_axes);
    if (!spec->dims) {
        return rumor_fail_memory(err, "a grid");
    }
    spec->n_dims = spec->n_axes;
    spec->dims[0] = workers;
    if (is_pipe_data) {
        rumor_grid *grid;
        RUMOR_TRY(rumor_grid_create_pipe_data(workers, &grid, err));
        spec->dims[0] = rumor_grid_axis_size(grid, "pipe");
        spec->dims[1] = rumor_grid_axis_size(grid, "data");
        rumor_grid_destroy(grid);
    }
    return RUMOR_OK;
}

rumor_status rumor_grid_normalize(rumor_arena *arena, Rumor__V1__GridSpec *spec, uint32_t workers,
                                  rumor_error *err)
{
    if (spec->n_axes == 0) {
        RUMOR_TRY(default_axes(arena, spec, err));
    }
    if (spec->n_dims == 0) {
        RUMOR_TRY(default_dims(arena, spec, workers, err));
    }
    rumor_grid *grid;
    RUMOR_TRY(rumor_grid_from_spec(spec, &grid, err));
    const uint32_t ranks = rumor_grid_rank_count(grid);
    rumor_grid_destroy(grid);
    if (ranks != workers) {
        return rumor_fail(err, RUMOR_INVALID, "grid.dims: their product is %u, but workers is %u",
                          ranks, workers);
    }
    return RUMOR_OK;
}

static rumor_status describe_rank(rumor_arena *arena, const rumor_grid *grid, uint32_t rank,
                                  Rumor__V1__GridRank *out, rumor_error *err)
{
    size_t size;
    RUMOR_TRY(rumor_grid_label(grid, rank, NULL, NULL, 0, &size, err));
    out->rank = rank;
    out->n_coord = rumor_grid_axis_count(grid);
    out->coord = RUMOR_NEW(arena, uint32_t, out->n_coord);
    out->label = RUMOR_NEW(arena, char, size);
    if (!out->coord || !out->label) {
        return rumor_fail_memory(err, "the ranks of a grid");
    }
    RUMOR_TRY(rumor_grid_coord(grid, rank, out->coord, err));
    return rumor_grid_label(grid, rank, NULL, out->label, size, &size, err);
}

static rumor_status describe_axis(rumor_arena *arena, const rumor_grid *grid, const char *axis,
                                  Rumor__V1__AxisGroups *out, rumor_error *err)
{
    const uint32_t size = rumor_grid_axis_size(grid, axis);
    uint32_t count = rumor_grid_rank_count(grid);
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, count);
    out->axis = rumor_arena_strdup(arena, axis);
    out->n_lists = count / size;
    out->lists = rumor_message_array(arena, &rumor__v1__rank_list__descriptor, out->n_lists);
    if (!ranks || !out->axis || !out->lists) {
        return rumor_fail_memory(err, "the groups of a grid");
    }
    for (size_t i = 0; i < out->n_lists; i++) {
        out->lists[i]->n_ranks = size;
        out->lists[i]->ranks = ranks + i * size;
    }
    return rumor_grid_groups(grid, axis, ranks, count, &count, err);
}

rumor_status rumor_grid_describe(rumor_arena *arena, const rumor_grid *grid, Rumor__V1__Grid **out,
                                 rumor_error *err)
{
    Rumor__V1__Grid *whole = *out = rumor_message_new(arena, &rumor__v1__grid__descriptor);
    if (!whole) {
        return rumor_fail_memory(err, "a grid");
    }
    whole->n_ranks = rumor_grid_rank_count(grid);
    whole->ranks = rumor_message_array(arena, &rumor__v1__grid_rank__descriptor, whole->n_ranks);
    whole->n_groups = rumor_grid_axis_count(grid);
    whole->groups =
        rumor_message_array(arena, &rumor__v1__axis_groups__descriptor, whole->n_groups);
    if (!whole->ranks || !whole->groups) {
        return rumor_fail_memory(err, "a grid");
    }
    for (uint32_t rank = 0; rank < whole->n_ranks; rank++) {
        RUMOR_TRY(describe_rank(arena, grid, rank, whole->ranks[rank], err));
    }
    for (uint32_t i = 0; i < whole->n_groups; i++) {
        RUMOR_TRY(describe_axis(arena, grid, rumor_grid_axis_name(grid, i), whole->groups[i], err));
    }
    return RUMOR_OK;
}
