/* The mean of one stored tensor over several replicas' checkpoint files, a block at a time. */
#ifndef RUMOR_WORKER_STATE_STORED_MEAN_H
#define RUMOR_WORKER_STATE_STORED_MEAN_H

#include "worker/state/checkpoint.h"

typedef struct rumor_stored_mean rumor_stored_mean;

/* `output` has the frozen tensors. NULL when memory runs out. */
rumor_stored_mean *rumor_stored_mean_create(rumor_arena *arena, rumor_destination *output);

/* In a file, or among its frozen tensors; NULL if it has none of that name. */
const rumor_stored_tensor *rumor_stored_find(const rumor_checkpoint_file *file, const char *name);

typedef struct {
    const char *name;
    const rumor_checkpoint_file *const *files;
    size_t file_count; /* one, unless the tensor is of floats */
} rumor_stored_terms;

/* Whole elements, in the tensor's own type. Each file counts with its push-sum weight, and a master
 * for its weight. `differ` is set if the files' values do. */
rumor_status rumor_stored_mean_read(rumor_stored_mean *mean, const rumor_stored_terms *terms,
                                    size_t offset, size_t bytes, void *to, bool *differ,
                                    rumor_error *err);

#endif
