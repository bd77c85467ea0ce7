/* A folder that a worker writes to: the job's output, or a rescue folder. No call waits for ever on
 * it, and a file of any size goes through one chunk of memory. */
#ifndef RUMOR_WORKER_STATE_DESTINATION_H
#define RUMOR_WORKER_STATE_DESTINATION_H

#include "common/draft.h"
#include "common/formats/safetensors.h"
#include "worker/state/errand.h"

typedef struct rumor_destination rumor_destination;

/* Runs on the folder's thread, which may outlive the caller: it uses only what the destination or
 * its argument keeps alive. */
typedef rumor_status (*rumor_chore)(rumor_destination *destination, void *argument,
                                    rumor_error *err);

struct rumor_destination {
    char path[PATH_MAX];
    double patience_seconds; /* without progress */
    /* Asked on the folder's thread before a file is written. May be NULL. */
    rumor_status (*may_write)(void *context, const char *path, rumor_error *err);
    void *context;
    struct json_t *saved_frozen; /* see rumor_frozen_renew */
    /* For chores. */
    rumor_draft draft;
    char *chunk;
    struct json_t *good_files; /* see frozen.h */
    /* Private. */
    rumor_errand errand;
    rumor_chore chore;
    _Atomic pthread_t doer; /* of the chore */
    atomic_bool has_doer;
    void *argument;
    rumor_status status;
    rumor_error problem;
};

rumor_status rumor_destination_open(const char *path, rumor_destination **out, rumor_error *err);
/* Accepts NULL. False if a chore is stuck, which then keeps the destination for ever. */
bool rumor_destination_close(rumor_destination *destination);

/* Wait for the chore in progress. RUMOR_TIMEOUT if it is stuck. */
rumor_status rumor_destination_wait(rumor_destination *destination, rumor_error *err);
bool rumor_destination_is_idle(rumor_destination *destination);
/* Give back the chunk that reads and writes go through. False if a chore is stuck. */
bool rumor_destination_drop_chunk(rumor_destination *destination);
/* After that wait, start a chore on a copy of `argument`. */
rumor_status rumor_destination_start(rumor_destination *destination, rumor_chore chore,
                                     const void *argument, size_t size, rumor_error *err);
/* The same, and wait for its status and for what it makes of `argument`. Within a chore it is a
 * plain call, as is every wait. */
rumor_status rumor_destination_run(rumor_destination *destination, rumor_chore chore,
                                   void *argument, size_t size, rumor_error *err);

/* For a chore: open the draft of a file, named from the folder. */
rumor_status rumor_destination_draft(rumor_destination *destination, const char *name, size_t size,
                                     rumor_error *err);

typedef struct {
    const rumor_safetensors *header;
    bool is_sealed; /* its last tensor is the checksums */
    /* Bytes of a tensor, in whole elements. Called on the caller's thread. */
    rumor_status (*read)(void *context, size_t tensor, size_t offset, size_t bytes, void *to,
                         rumor_error *err);
    void *context;
} rumor_contents;

rumor_status rumor_destination_write(rumor_destination *destination, const char *name,
                                     const rumor_contents *contents, rumor_error *err);

/* Write something to a destination, perhaps not for the first time. */
typedef struct {
    rumor_status (*write)(void *context, rumor_destination *destination, rumor_error *err);
    void *context;
} rumor_cargo;

/* With another patience than the destination's own. */
rumor_status rumor_destination_deliver(rumor_destination *destination, rumor_cargo cargo,
                                       double patience_seconds, rumor_error *err);

#endif
