/* What a checkpoint says of the model's file, so that one can be made with no program at hand.
 *
 * The metadata "model" lists that file's tensors, each with the stored one that has its values.
 * Tied weights are thus stored once. Those that the state lacks are stored as "state/model/NAME".
 */
#ifndef RUMOR_WORKER_STATE_MODEL_LIST_H
#define RUMOR_WORKER_STATE_MODEL_LIST_H

#include "worker/state/frozen.h"

#define RUMOR_MODEL_KEY "model"

/* Zero is none. */
typedef struct {
    char *text;
    rumor_stored_tensor *tensors; /* that the state lacks, on the host */
    size_t count;
    rumor_metadata *rows; /* of those */
    size_t row_count;
    /* Private. */
    rumor_spool values;
    rumor_arena arena;
} rumor_model_list;

/* It calls the `list_model` hook, and keeps nothing of it. Free the list even after a failure. */
rumor_status rumor_model_list_draw(const rumor_state *state, void *stream, rumor_model_list *list,
                                   rumor_error *err);
void rumor_model_list_free(rumor_model_list *list);

typedef struct {
    const char *name;
    const char *source;
    bool is_averaged; /* else it is the first replica's */
    bool is_complex;  /* its source has pairs of fp32, in a last dimension */
    /* Of its own replica group, or 0. */
    uint32_t group_size;
    uint32_t group_stride;
} rumor_model_item;

/* A file without a list has its stored tensors in place of one, and their floats are averaged. */
rumor_status rumor_model_list_read(const rumor_safetensors *header, const rumor_frozen_list *frozen,
                                   rumor_arena *arena, rumor_model_item **items, size_t *count,
                                   rumor_error *err);

#endif
