/* Frozen tensors are stored once for all ranks and steps, each in a file whose name is its hash:
 * OUTPUT/checkpoints/frozen/HASH.safetensors. A rank's file only refers to them.
 *
 * Where files cannot be renamed, each writer adds a tag of its own to the name, so that none ever
 * touches a file that a checkpoint may need. Any copy that has the hash will do. */
#ifndef RUMOR_WORKER_STATE_FROZEN_H
#define RUMOR_WORKER_STATE_FROZEN_H

#include <xxhash.h>

#include "worker/state/destination.h"
#include "worker/state/outline.h"

/* A smaller one is not worth a file. */
enum { RUMOR_FROZEN_LEAST_BYTES = 64 << 10, RUMOR_FROZEN_HASH_DIGITS = 32 };

#define RUMOR_FROZEN_KEY "frozen"

/* XXH3-128 of the whole file. */
typedef struct {
    char text[RUMOR_FROZEN_HASH_DIGITS + 1];
} rumor_frozen_hash;

/* frozen_tensor.c: a tensor in memory, and what a rank's file says of it. */

rumor_frozen_hash rumor_frozen_hash_of(const XXH3_state_t *state);

/* Set the first four fields and zero the rest. */
typedef struct {
    rumor_stored_tensor stored;
    rumor_source source;
    rumor_device *device;
    void *stream;
    /* Of its file. A copy in host memory has only these two, and the values with the header. */
    rumor_safetensors header;
    rumor_frozen_hash hash;
} rumor_frozen_tensor;

/* Fill in the rest. It reads every value, since nothing tells when a script changes one. */
rumor_status rumor_frozen_tensor_hash(rumor_frozen_tensor *tensor, rumor_error *err);
rumor_status rumor_frozen_tensor_read(const rumor_frozen_tensor *tensor, size_t offset,
                                      size_t bytes, void *to, rumor_error *err);
void rumor_frozen_tensor_free(rumor_frozen_tensor *tensor);

/* The value of RUMOR_FROZEN_KEY. NULL when memory runs out. */
const char *rumor_frozen_describe(const rumor_frozen_tensor *tensors, size_t count,
                                  rumor_arena *arena);

typedef struct {
    rumor_stored_tensor stored; /* without a place */
    rumor_frozen_hash hash;
} rumor_frozen_reference;

/* Zero is empty. It may be moved by assignment. */
typedef struct {
    rumor_frozen_reference *references;
    size_t count;
    /* Private. */
    struct json_t *index;
    rumor_arena arena;
} rumor_frozen_list;

/* Free it even after a failure. */
rumor_status rumor_frozen_list_read(const rumor_safetensors *header, rumor_frozen_list *list,
                                    rumor_error *err);
void rumor_frozen_list_free(rumor_frozen_list *list);
/* NULL when there is none. Constant time. */
const rumor_frozen_reference *rumor_frozen_list_find(const rumor_frozen_list *list,
                                                     const char *name);

/* frozen_store.c: the files. A destination remembers those that it has read through or written,
 * for as long as they do not change. */

typedef struct {
    char path[PATH_MAX];
    size_t size;
} rumor_frozen_file;

/* A good copy. RUMOR_INVALID if it is missing or damaged. */
rumor_status rumor_frozen_find(rumor_destination *destination, const rumor_frozen_hash *hash,
                               rumor_frozen_file *file, rumor_error *err);
/* Whether one is remembered, which reads no file. */
rumor_status rumor_frozen_recall(rumor_destination *destination, const rumor_frozen_hash *hash,
                                 bool *is_there, rumor_error *err);
/* As a save begins. A file that the last save did not refer to may be old enough to be swept before
 * this one's reference is there, so its time is set to now. */
rumor_status rumor_frozen_renew(rumor_destination *destination, const rumor_frozen_tensor *tensors,
                                size_t count, rumor_error *err);
/* Write it unless there is a good copy. */
rumor_status rumor_frozen_store(rumor_destination *destination, const rumor_frozen_tensor *tensor,
                                rumor_error *err);

/* The rest is for chores. */

/* Read every file again when it is next needed: a disk can decay and not say so. */
void rumor_frozen_forget(rumor_destination *destination);
bool rumor_frozen_has_any(const rumor_destination *destination);
/* Remove surplus copies, and what is not among `wanted`, a JSON object of hashes. A file that is
 * about to be referred to must stay, so only those from before `obsolete_seconds` go. */
rumor_status rumor_frozen_sweep(rumor_destination *destination, const struct json_t *wanted,
                                double obsolete_seconds, rumor_error *err);
/* If it is empty. */
void rumor_frozen_remove_folder(const rumor_destination *destination);
/* When a file was last written, by its disk's clock; 0 if it is not there. */
double rumor_file_written_seconds(const char *path);

#endif
