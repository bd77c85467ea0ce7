/* The process grid as jobs and documents spell it. */
#ifndef RUMOR_COMMON_GRID_MESSAGE_H
#define RUMOR_COMMON_GRID_MESSAGE_H

#include <rumor/grid.h>
#include <rumor/v1/topology.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

/* Fill in a job's grid, in place: no axes mean `data`; one axis, or `pipe, data`, need no dims.
 * RUMOR_INVALID starts with "grid.axes" or "grid.dims". Idempotent. */
rumor_status rumor_grid_normalize(rumor_arena *arena, Rumor__V1__GridSpec *spec, uint32_t workers,
                                  rumor_error *err);

/* The caller owns *out. */
rumor_status rumor_grid_from_spec(const Rumor__V1__GridSpec *spec, rumor_grid **out,
                                  rumor_error *err);

/* Every rank with its coordinates and label, and the groups along every axis. */
rumor_status rumor_grid_describe(rumor_arena *arena, const rumor_grid *grid, Rumor__V1__Grid **out,
                                 rumor_error *err);

#endif
