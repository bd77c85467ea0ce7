/* The process grid: named axes over the ranks, row-major with the last axis fastest. `data` indexes
 * replicas, `pipe` stages and `model` shards. Include <rumor.h> instead of this file.
 *
 * A grid never changes, so any thread may query it. A query that fills an array always reports the
 * full count: pass NULL and capacity 0 to learn it. Any other capacity that is too small is
 * RUMOR_EXHAUSTED. */
#ifndef RUMOR_GRID_H
#define RUMOR_GRID_H

#include <rumor/status.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { RUMOR_GRID_MAX_AXES = 32 };

typedef struct rumor_grid rumor_grid;

/* Copies its arguments. Refuses size 0, empty or repeated names and a product above UINT32_MAX. The
 * caller owns *out, which is NULL on failure. */
RUMOR_API rumor_status rumor_grid_create(const char *const *axes, const uint32_t *dims,
                                         uint32_t axis_count, rumor_grid **out, rumor_error *err);
/* Axes `pipe` and `data`, dealt the ascending prime factors of `workers` in turn: 12 is 6 x 2. */
RUMOR_API rumor_status rumor_grid_create_pipe_data(uint32_t workers, rumor_grid **out,
                                                   rumor_error *err);
/* Accepts NULL. */
RUMOR_API void rumor_grid_destroy(rumor_grid *grid);

RUMOR_API uint32_t rumor_grid_rank_count(const rumor_grid *grid);
RUMOR_API uint32_t rumor_grid_axis_count(const rumor_grid *grid);
/* NULL past the last axis. The grid owns the text. */
RUMOR_API const char *rumor_grid_axis_name(const rumor_grid *grid, uint32_t position);
/* 0 for an unknown axis. */
RUMOR_API uint32_t rumor_grid_axis_size(const rumor_grid *grid, const char *axis);

/* A rank's index on every axis, in the grid's order; `coord` holds rumor_grid_axis_count values. */
RUMOR_API rumor_status rumor_grid_coord(const rumor_grid *grid, uint32_t rank, uint32_t *coord,
                                        rumor_error *err);
/* The rank with indices[i] on axes[i]. Every axis must be named once, in any order. */
RUMOR_API rumor_status rumor_grid_rank(const rumor_grid *grid, const char *const *axes,
                                       const uint32_t *indices, uint32_t count, uint32_t *rank,
                                       rumor_error *err);

/* The ascending ranks with indices[i] on axes[i], for any of the axes. */
RUMOR_API rumor_status rumor_grid_filter(const rumor_grid *grid, const char *const *axes,
                                         const uint32_t *indices, uint32_t count, uint32_t *ranks,
                                         uint32_t capacity, uint32_t *rank_count, rumor_error *err);
/* The same for one axis. */
RUMOR_API rumor_status rumor_grid_slice(const rumor_grid *grid, const char *axis, uint32_t index,
                                        uint32_t *ranks, uint32_t capacity, uint32_t *rank_count,
                                        rumor_error *err);
/* The groups of ranks that differ only on `axis`, one after another in row-major order of the other
 * axes. Each is rumor_grid_axis_size long. *rank_count is 0 for an unknown axis. */
RUMOR_API rumor_status rumor_grid_groups(const rumor_grid *grid, const char *axis, uint32_t *ranks,
                                         uint32_t capacity, uint32_t *rank_count, rumor_error *err);

typedef struct {
    uint32_t size; /* sizeof(rumor_label_options) */
    uint32_t omit_count;
    const char *const *omit; /* axes to leave out. NULL: `data` and `pipe` */
    const char *inner;       /* between a name and its index. NULL: "_" */
    const char *outer;       /* between axes. NULL: "-" */
} rumor_label_options;

/* A name such as "model_01". `options` may be NULL. *size counts bytes, with the closing NUL. */
RUMOR_API rumor_status rumor_grid_label(const rumor_grid *grid, uint32_t rank,
                                        const rumor_label_options *options, char *label,
                                        size_t capacity, size_t *size, rumor_error *err);

/* A rank as a pipeline sees it. Here an axis that the grid lacks has size 1 and index 0. */
typedef struct {
    uint32_t size;              /* sizeof(rumor_pipeline_view), set by the caller */
    uint32_t stage, stages;     /* along `pipe` */
    uint32_t replica, replicas; /* along `data` */
    uint32_t shard, shards;     /* along `model` */
    uint32_t is_first_stage, is_last_stage;
} rumor_pipeline_view;

RUMOR_API rumor_status rumor_grid_pipeline_view(const rumor_grid *grid, uint32_t rank,
                                                rumor_pipeline_view *view, rumor_error *err);
/* The ascending ranks that hold one copy of the model together with `rank`. */
RUMOR_API rumor_status rumor_grid_replica_ranks(const rumor_grid *grid, uint32_t rank,
                                                uint32_t *ranks, uint32_t capacity,
                                                uint32_t *rank_count, rumor_error *err);
/* The rank that stands where `rank` does, but at `stage` and with indices[i] on axes[i]. `count`
 * may be 0. */
RUMOR_API rumor_status rumor_grid_stage_rank(const rumor_grid *grid, uint32_t rank, uint32_t stage,
                                             const char *const *axes, const uint32_t *indices,
                                             uint32_t count, uint32_t *out, rumor_error *err);

#ifdef __cplusplus
}
#endif

#endif
