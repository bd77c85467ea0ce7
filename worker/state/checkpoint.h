/* Checkpoints: OUTPUT/checkpoints/step-N/rank-R.safetensors, each an image of one rank's state.
 *
 * Ranks write without waiting for each other, so the files alone say what a folder is good for. It
 * is *usable* with a file for every shard, and *complete* with one from every rank that was live.
 */
#ifndef RUMOR_WORKER_STATE_CHECKPOINT_H
#define RUMOR_WORKER_STATE_CHECKPOINT_H

#include <pthread.h>

#include "worker/state/state.h"

enum { RUMOR_CHECKPOINT_FORMAT = 1 };

/* Who writes or reads a file. */
typedef struct {
    uint32_t rank;
    uint32_t replica;
    uint32_t replicas;
    uint32_t shard;
    uint32_t shards;
    uint32_t live;
    const char *sharding; /* the axes other than `data`, such as "pipe=2,model=2" */
    bool parting;         /* saved by the last workers on their way out */
} rumor_origin;

typedef struct {
    rumor_safetensors image;
    rumor_origin origin;
    rumor_progress progress;
    double saved_ms;
} rumor_checkpoint_file;

/* Zero is none. */
typedef struct {
    const char *folder;
    uint32_t step; /* the folder's */
    uint32_t round;
    rumor_checkpoint_file *files;
    size_t file_count;
    bool usable;
    bool complete;
    rumor_error damage; /* the last file that could not be read */
    rumor_arena arena;
} rumor_checkpoint;

/* The checkpoint to resume from, at `last_step` or before: the newest usable one, or the one before
 * it if that was cut short. `usable` is false if there is none. A later format is an error. */
rumor_status rumor_checkpoint_find(const char *output, uint32_t last_step, rumor_checkpoint *found,
                                   rumor_error *err);
void rumor_checkpoint_close(rumor_checkpoint *checkpoint);

/* The file that a replica takes a shard from; NULL if there is none. */
const rumor_checkpoint_file *rumor_checkpoint_pick(const rumor_checkpoint *checkpoint,
                                                   uint32_t replica, uint32_t shard);

/* Remove what is older than the checkpoint to resume from and the one before it. */
rumor_status rumor_checkpoint_prune(const char *output, rumor_error *err);
/* Remove the parting checkpoints, which a job that has succeeded has no use for. */
rumor_status rumor_checkpoint_remove_parting(const char *output, rumor_error *err);

/* Load the files of the reader's replica, or of the one that stands in for it. With the whole state
 * come its weight and pending round, but not its progress, which the caller commits first. */
rumor_status rumor_checkpoint_restore(const rumor_checkpoint *checkpoint,
                                      const rumor_origin *reader, rumor_scope scope,
                                      rumor_state *state, void *stream, rumor_error *err);
rumor_status rumor_checkpoint_restore_own(const rumor_checkpoint *checkpoint,
                                          const rumor_origin *reader, rumor_state *state,
                                          rumor_error *err);
rumor_progress rumor_checkpoint_progress(const rumor_checkpoint *checkpoint,
                                         const rumor_origin *reader);

/* Tell the coordinator which checkpoint this worker could resume from. On any thread. */
rumor_status rumor_checkpoint_offer(rumor_control *control, rumor_error *err);

/* Saves one checkpoint at a time, off the training thread. Failures become the job's events. */
typedef struct {
    rumor_control *control;
    const char *output;
    /* Private. */
    pthread_t thread;
    bool is_busy;
    rumor_safetensors image;
    char *path;
    uint32_t step;
    bool prunes;
} rumor_checkpoint_writer;

/* Copy the state now and write it in the background. */
rumor_status rumor_checkpoint_save(rumor_checkpoint_writer *writer, const rumor_state *state,
                                   const rumor_origin *origin, uint32_t step, bool prunes,
                                   void *stream, rumor_error *err);
/* Wait for the write in progress, for at most the job's stallSeconds. */
rumor_status rumor_checkpoint_flush(rumor_checkpoint_writer *writer, rumor_error *err);

#endif
