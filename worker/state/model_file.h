/* model.safetensors: whole tensors under their own names.
 *
 * It is written under another name before it is scored, so that neither a bad score nor a failing
 * evaluation costs a model. */
#ifndef RUMOR_WORKER_STATE_MODEL_FILE_H
#define RUMOR_WORKER_STATE_MODEL_FILE_H

#include "worker/state/destination.h"
#include "worker/state/state.h"

#define RUMOR_MODEL_FILE "model.safetensors"

/* The RUMOR_SCOPE_MODEL images of a replica's ranks, which stay where they are. */
typedef struct {
    const rumor_safetensors *headers;
    size_t count;
    rumor_status (*read)(void *context, size_t shard, size_t tensor, size_t offset, size_t bytes,
                         void *to, rumor_error *err);
    void *context;
} rumor_model_shards;

typedef struct {
    char job_id[NAME_MAX / 2];
    char unscored[NAME_MAX];
    char earlier[NAME_MAX]; /* where an earlier run's model went; "" if there was none */
} rumor_model_names;

/* `epoch` tells the attempts of one job apart. */
rumor_model_names rumor_model_names_make(const char *job_id, uint32_t epoch);
/* What a rank knows of the file's size, which is all of it unless the model has several stages. */
uint64_t rumor_model_least_bytes(const rumor_state *state);

rumor_status rumor_model_write(rumor_destination *destination, const rumor_model_names *names,
                               const rumor_model_shards *shards, rumor_error *err);
/* Make it RUMOR_MODEL_FILE. With `keeps_earlier`, one that this job did not write is kept. */
rumor_status rumor_model_settle(rumor_destination *destination, rumor_model_names *names,
                                bool keeps_earlier, rumor_error *err);
void rumor_model_discard(rumor_destination *destination, const rumor_model_names *names);
/* Remove the note of whose model it is, which a job that has succeeded has no more use for. */
void rumor_model_forget(rumor_destination *destination, const char *job_id);

#endif
