/* Loading the state from checkpoint files, a chunk at a time. */
#ifndef RUMOR_WORKER_STATE_LOAD_H
#define RUMOR_WORKER_STATE_LOAD_H

#include "worker/state/frozen.h"
#include "worker/state/reading.h"

/* An image, or a file's header with what it takes to read the rest. */
typedef struct {
    const rumor_safetensors *header;
    const rumor_frozen_list *frozen; /* may be NULL */
    const rumor_reading *reading;    /* NULL for an image */
    bool has_foreign_outer;          /* its outer state is that of another rule, and is not taken */
    bool is_split_otherwise;         /* than the reader's replica */
} rumor_load_source;

/* As rumor_state_load. A frozen tensor that has the recorded hash is left as it is. Outer state
 * that the sources lack starts afresh, with their weights as its anchor. */
rumor_status rumor_load(rumor_state *state, rumor_scope scope, const rumor_load_source *sources,
                        size_t count, void *stream, rumor_error *err);
/* Give the `restore_own` hook a source's bytes. */
rumor_status rumor_load_own(rumor_state *state, const rumor_load_source *source, bool is_own,
                            rumor_error *err);
/* Whether the headers have every tensor that a load would need. */
rumor_status rumor_load_check(const rumor_state *state, const rumor_load_source *sources,
                              size_t count, rumor_error *err);

#endif
