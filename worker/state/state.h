/* A rank's training state, to and from safetensors images in host memory.
 *
 * Heals, checkpoints, `model.init` and the final model all use the same image. A tensor is stored
 * under its own name and its optimizer state as "state/SLOT/NAME", always row-major. The metadata
 * "rows/NAME" places a piece of a tensor that is split over ranks. */
#ifndef RUMOR_WORKER_STATE_STATE_H
#define RUMOR_WORKER_STATE_STATE_H

#include "common/formats/safetensors.h"
#include "worker/control/control.h"
#include "worker/optim/engine.h"

#define RUMOR_EXTRA_STATE "state/extra"
#define RUMOR_OWN_STATE "state/own"

/* Where the replicas are in the order of samples. Each resize begins a new stretch of it. */
typedef struct {
    uint32_t resizes;
    uint32_t replicas;
    uint32_t first_step;
    uint64_t batches; /* drawn before that step */
} rumor_stretch;

static inline uint64_t rumor_stretch_batches(const rumor_stretch *stretch, uint32_t step)
{
    /* A worker that is behind the stretch counts backwards. */
    return stretch->batches + (uint64_t)(((int64_t)step - stretch->first_step) * stretch->replicas);
}

/* Something that says what is being trained. */
typedef struct {
    const char *name; /* "the seed" */
    const char *value;
    bool is_the_jobs; /* it came from the coordinator, so workers cannot differ in it */
} rumor_fact;

typedef struct {
    rumor_optimizer *optimizer;
    const rumor_engine_layout *layout;
    rumor_device *device;
    rumor_hooks hooks;
    uint32_t replica;
    const rumor_fact *facts;
    size_t fact_count;

    rumor_progress progress;
    rumor_stretch stretch;
    double weight;      /* push-sum's w */
    bool round_pending; /* the round `progress.round` is due or in flight */
    bool has_own_state; /* it has begun a step or been given one, so a heal leaves that alone */
} rumor_state;

typedef enum {
    RUMOR_SCOPE_ALL,
    RUMOR_SCOPE_COMMON, /* all but the tensors that have a replica group of their own */
    RUMOR_SCOPE_UNFROZEN,
    RUMOR_SCOPE_TOP_UP, /* buffers and the loss scale */
    RUMOR_SCOPE_OWN_GROUP,
    RUMOR_SCOPE_OUTER,
    RUMOR_SCOPE_REPLICATED, /* with the loss scale */
    RUMOR_SCOPE_LOSS_SCALE,
    RUMOR_SCOPE_WEIGHTS, /* with their masters, but for those with a replica group of their own */
    RUMOR_SCOPE_MODEL,   /* the caller's tensors alone */
} rumor_scope_kind;

typedef struct {
    rumor_scope_kind kind;
    int32_t own_group;
    bool only_outer; /* of those, only the outer anchor and momentum */
    bool only_replicated;
    /* Besides: the outer anchor and momentum of every tensor, and all of replicated tensors. */
    bool with_outer;
    bool with_replicated;
} rumor_scope;

/* Whether a scope has the step and the caller's extra state. */
static inline bool rumor_scope_is_whole(rumor_scope scope)
{
    return scope.kind == RUMOR_SCOPE_ALL || scope.kind == RUMOR_SCOPE_COMMON ||
           scope.kind == RUMOR_SCOPE_UNFROZEN || scope.kind == RUMOR_SCOPE_TOP_UP;
}

bool rumor_scope_has(rumor_scope scope, const rumor_state *state, const rumor_state_entry *entry);

/* An entry's name in an image, and its tensor, or NULL if it is a scalar. */
const char *rumor_entry_name(const rumor_state *state, const rumor_state_entry *entry,
                             rumor_arena *arena);
const rumor_tensor *rumor_entry_tensor(const rumor_state *state, const rumor_state_entry *entry);

/* A JSON object from each tensor's name to its number. NULL when memory runs out. */
struct json_t *rumor_state_numbers(const rumor_state *state);

/* Every replica group's values of one tensor, group after group. */
typedef struct {
    uint32_t groups; /* 0: the tensor is stored as this rank has it */
    float *values;
} rumor_group_values;

/* Bytes on the host, stored as a tensor. */
typedef struct {
    const char *name;
    const void *bytes;
    size_t size;
} rumor_blob;

typedef struct {
    rumor_scope scope;
    const rumor_metadata *metadata;
    size_t metadata_count;
    const rumor_group_values *grouped;  /* one for each tensor; may be NULL */
    const rumor_stored_tensor *tensors; /* further ones, on the host */
    size_t tensor_count;
    const rumor_blob *blobs; /* they end the image, in this order */
    size_t blob_count;
} rumor_capture;

/* Take each entry from the first images that hold its rows. Optimizer state that none has keeps its
 * value; a tensor that none has is an error. A failure may leave the state half written. */
rumor_status rumor_state_load(rumor_state *state, rumor_scope scope,
                              const rumor_safetensors *const *images, size_t count, void *stream,
                              rumor_error *err);

/* A metadata value from 0 to `limit`. */
rumor_status rumor_image_number(const rumor_safetensors *image, const char *key, double limit,
                                double *number, rumor_error *err);
rumor_status rumor_image_count(const rumor_safetensors *image, const char *key, uint32_t *count,
                               rumor_error *err);
rumor_status rumor_image_progress(const rumor_safetensors *image, rumor_progress *progress,
                                  rumor_error *err);
rumor_status rumor_image_stretch(const rumor_safetensors *image, rumor_stretch *stretch,
                                 rumor_error *err);

/* Where a stored tensor's rows belong in the whole tensor. */
typedef struct {
    uint64_t first;
    uint64_t count;
    uint64_t total;
    uint32_t groups; /* the size of its leading group dimension, or 0 */
} rumor_rows;

rumor_status rumor_image_rows(const rumor_safetensors *image, const rumor_stored_tensor *stored,
                              rumor_rows *rows, rumor_error *err);

/* "[256, 784]". NULL when memory runs out. */
char *rumor_shape_text(rumor_arena *arena, const uint64_t *shape, uint32_t dims);
/* What the ranks of a shard must agree on. NULL when memory runs out. */
Rumor__V1__Layout *rumor_state_describe(const rumor_engine_layout *engine, rumor_arena *arena);

#endif
