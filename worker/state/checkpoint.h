/* Checkpoints: OUTPUT/checkpoints/step-N/rank-R.safetensors, each an image of one rank's state.
 *
 * Ranks write without waiting for each other, so the files alone say what a folder is good for. It
 * is *usable* with a file for every shard, and *complete* with one from every rank that was live.
 * A header is checked whenever it is read; a file is *verified* once all of it has been, and the
 * frozen tensors that it refers to. */
#ifndef RUMOR_WORKER_STATE_CHECKPOINT_H
#define RUMOR_WORKER_STATE_CHECKPOINT_H

#include <pthread.h>

#include "common/files.h"
#include "worker/state/load.h"
#include "worker/state/model_list.h"

enum { RUMOR_CHECKPOINT_FORMAT = 3 };

#define RUMOR_RANK_FILES "rank-+([0-9]).safetensors"
#define RUMOR_STEP_FOLDERS "step-+([0-9])"
#define RUMOR_FACTS_TENSOR "state/facts"

/* Who writes or reads a file. */
typedef struct {
    uint32_t rank;
    uint32_t replica;
    uint32_t replicas;
    uint32_t shard;
    uint32_t shards;
    uint32_t live;
    const char *sharding; /* the axes other than `data`, such as "pipe=2,model=2" */
    bool is_leader;       /* not stored */
    bool parting;         /* saved by the last workers on their way out */
    bool is_in_lock_step; /* false in a file that does not say */
    bool listens;         /* it has just healed, and its weights are old */
    const char *outer;    /* the rule of its outer steps; NULL if it has none, or does not say */
} rumor_origin;

/* provenance.c: whose a checkpoint is. */

typedef struct {
    const char *job_id;
    char *facts; /* a JSON object */
    char facts_hash[17];
} rumor_provenance;

/* It borrows `job_id`. */
rumor_status rumor_provenance_make(const rumor_state *state, const char *job_id,
                                   rumor_provenance *out, rumor_error *err);
void rumor_provenance_free(rumor_provenance *provenance);

/* checkpoint_file.c: one file. */

typedef enum {
    RUMOR_FILE_UNVERIFIED,
    RUMOR_FILE_VERIFIED,
    RUMOR_FILE_DAMAGED,
    RUMOR_FILE_UNUSED, /* of another job, or of a grid that its folder has left behind */
} rumor_file_condition;

typedef struct {
    const char *path;
    rumor_safetensors header;
    rumor_frozen_list frozen;
    rumor_reading reading; /* once it is loaded from */
    uint32_t format;
    const char *job_id; /* "" in format 1 */
    rumor_origin origin;
    rumor_progress progress;
    double saved_ms;
    rumor_file_condition condition;
} rumor_checkpoint_file;

/* It borrows `path`. A later format is RUMOR_UNIMPLEMENTED. */
rumor_status rumor_checkpoint_file_open(rumor_destination *destination, const char *path,
                                        rumor_checkpoint_file *file, rumor_error *err);
/* Its own bytes. `weights` is a JSON object of the names that must be finite in a file without
 * checksums, which lasts as long as the destination. */
rumor_status rumor_checkpoint_file_verify(rumor_destination *destination,
                                          const rumor_checkpoint_file *file,
                                          const struct json_t *weights, rumor_error *err);
/* RUMOR_PRECONDITION names the first fact that differs, and RUMOR_INVALID is damage. */
rumor_status rumor_checkpoint_file_compare(rumor_destination *destination,
                                           const rumor_checkpoint_file *file,
                                           const rumor_state *state, rumor_error *err);
/* What it counts for in a mean: push-sum's w, or next to nothing if its writer listened. */
double rumor_checkpoint_file_weight(const rumor_checkpoint_file *file);
void rumor_checkpoint_file_close(rumor_checkpoint_file *file);

/* checkpoint_plan.c: a file that is about to be written. */

typedef struct {
    char name[64]; /* within an output */
    rumor_outline outline;
    rumor_safetensors header;
    rumor_frozen_tensor *frozen; /* which the outline leaves out */
    size_t frozen_count;
    size_t first_frozen;
    rumor_model_list model;
    void *stream;
    rumor_arena arena;
} rumor_checkpoint_plan;

/* It calls the hooks. Free the plan even after a failure. */
rumor_status rumor_checkpoint_plan_draw(const rumor_state *state, const rumor_origin *origin,
                                        const rumor_provenance *provenance, uint32_t step,
                                        void *stream, rumor_checkpoint_plan *plan,
                                        rumor_error *err);
/* Straight from the tensors. */
rumor_status rumor_checkpoint_plan_write(rumor_checkpoint_plan *plan,
                                         rumor_destination *destination, rumor_error *err);
void rumor_checkpoint_plan_free(rumor_checkpoint_plan *plan);

/* What a plan would write, in host memory. Zero is none. It may be moved by assignment. */
typedef struct {
    char name[sizeof((rumor_checkpoint_plan *)0)->name];
    rumor_safetensors image;
    rumor_frozen_tensor *frozen; /* those that the destination may lack */
    size_t frozen_count;
    rumor_arena arena;
} rumor_checkpoint_copy;

/* RUMOR_NO_MEMORY if it would take more than `most_bytes`. Free it even after a failure. */
rumor_status rumor_checkpoint_copy_take(rumor_checkpoint_plan *plan, rumor_destination *destination,
                                        uint64_t most_bytes, rumor_checkpoint_copy *copy,
                                        rumor_error *err);
/* For a chore. */
rumor_status rumor_checkpoint_copy_write(rumor_checkpoint_copy *copy,
                                         rumor_destination *destination, rumor_error *err);
void rumor_checkpoint_copy_free(rumor_checkpoint_copy *copy);

/* checkpoint_folders.c: which checkpoint the files amount to. */

/* What a job knows of the checkpoints under its output. Any thread may use it once it is vetted. */
typedef struct {
    rumor_destination *destination;
    struct json_t *jobs; /* the ids whose files it may use and remove: its own, and those vetted */
    struct json_t *weights; /* the names of the trainable tensors */
    pthread_mutex_t mutex;
    struct json_t *damaged; /* files that failed verification */
} rumor_shelf;

/* It borrows `destination`. Close it even after a failure. */
rumor_status rumor_shelf_open(rumor_shelf *shelf, rumor_destination *destination,
                              const char *job_id, const rumor_state *state, rumor_error *err);
void rumor_shelf_close(rumor_shelf *shelf);
/* Its folders, the newest first. */
rumor_status rumor_shelf_list(rumor_destination *destination, rumor_arena *arena,
                              rumor_listing *folders, rumor_error *err);
/* 0 for one that has been renamed. */
uint32_t rumor_folder_step(const char *folder);

typedef enum {
    RUMOR_LOOK_AT_ANY_JOB, /* at headers, whoever wrote them */
    RUMOR_LOOK_AT_HEADERS,
    RUMOR_LOOK_VERIFYING,   /* it is usable only with a verified file for every shard */
    RUMOR_LOOK_PAST_FROZEN, /* the same, but the files of frozen tensors are not asked for */
} rumor_look;

/* Zero is none. */
typedef struct {
    rumor_shelf *shelf;
    rumor_look look;
    const char *folder;
    uint32_t step; /* the folder's */
    /* The folders that it has files from. Ranks that part on their own can be a step apart. */
    uint32_t first_step;
    uint32_t last_step;
    uint32_t round;
    rumor_checkpoint_file *files;
    size_t file_count;
    size_t own_count; /* of those, the ones in `folder` */
    size_t used_count;
    uint32_t shards;
    const char *sharding;
    const Rumor__V1__GroupSpec *kin; /* if set, files of the reader's group are picked first */
    bool usable;
    bool complete;
    bool has_damage;    /* in it, or in a newer one that was passed over */
    rumor_error damage; /* the files among those that were not known before */
    bool is_in_doubt;   /* one could not be read through, which others may manage */
    bool lacks_frozen;  /* some of that damage is a frozen tensor's */
    rumor_arena arena;
} rumor_checkpoint;

/* One folder. Close it even after a failure. A later format is an error. */
rumor_status rumor_checkpoint_open(rumor_shelf *shelf, const char *folder, rumor_look look,
                                   rumor_checkpoint *checkpoint, rumor_error *err);
/* The checkpoint to resume from, at `last_step` or before: the newest usable one, or the one before
 * it if that was cut short. `usable` is false if there is none. If none verifies, one that lacks
 * only frozen tensors will do, since its readers may have them. */
rumor_status rumor_checkpoint_find(rumor_shelf *shelf, uint32_t last_step, rumor_look look,
                                   rumor_checkpoint *found, rumor_error *err);
void rumor_checkpoint_close(rumor_checkpoint *checkpoint);

/* The file that a replica takes a shard from; NULL if there is none. */
rumor_checkpoint_file *rumor_checkpoint_pick(const rumor_checkpoint *checkpoint, uint32_t replica,
                                             uint32_t shard);
/* Whether a file is of that replica's group under `kin`. */
bool rumor_checkpoint_is_kin(const rumor_checkpoint *checkpoint, const rumor_checkpoint_file *file,
                             uint32_t replica);
/* Its condition then says how that went. */
rumor_status rumor_checkpoint_verify(rumor_checkpoint *checkpoint, rumor_checkpoint_file *file,
                                     rumor_error *err);
/* Verify files until all that a replica picks are. Any reader comes to the same ones. */
rumor_status rumor_checkpoint_choose(rumor_checkpoint *checkpoint, uint32_t replica,
                                     rumor_error *err);

/* provenance.c */

/* Compare other jobs' checkpoints with this training, and add those that match to the shelf's
 * `jobs`. RUMOR_PRECONDITION names the first difference. `has_others` says whether there is any
 * file that is not known to be this job's. With `places_vary`, a tensor may have been another
 * shard's. */
rumor_status rumor_shelf_vet(rumor_shelf *shelf, const rumor_state *state,
                             const rumor_provenance *provenance, const rumor_origin *reader,
                             bool places_vary, bool *has_others, rumor_error *err);

/* checkpoint_pruning.c, for chores. Files that the job may not use stay, with their folders.
 * Frozen tensors go with the last file that refers to them. */

/* Remove what is older than two checkpoints that verify. `damage` names files that did not. */
rumor_status rumor_checkpoint_prune(rumor_shelf *shelf, rumor_error *damage, rumor_error *err);
/* Remove the parting checkpoints, which a job that has succeeded has no use for. */
rumor_status rumor_checkpoint_remove_parting(rumor_shelf *shelf, rumor_error *err);
/* Remove one rank's files from before `step`, except for the `spared` newest of them. */
rumor_status rumor_checkpoint_remove_rank(rumor_destination *destination, uint32_t rank,
                                          uint32_t step, uint32_t spared, rumor_error *err);

/* checkpoint_restore.c */

/* The shard whose file a reader looks at first. Others follow in a ring. */
uint32_t rumor_checkpoint_first_shard(const rumor_checkpoint *checkpoint,
                                      const rumor_origin *reader);
bool rumor_checkpoint_is_alike(const rumor_checkpoint *checkpoint, const rumor_origin *reader);
rumor_status rumor_checkpoint_progress(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                       rumor_progress *progress, rumor_error *err);
/* Load the files of the reader's replica, or of the one that stands in for it. With the whole state
 * come its weight and pending round, but not its progress, which the caller commits first. */
rumor_status rumor_checkpoint_restore(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                      rumor_scope scope, rumor_state *state, void *stream,
                                      rumor_error *err);
/* Load the tensors of one replica group of their own, from the newest files of the reader's group
 * that any folder has. `step` gets theirs, or 0 if there are none, and then nothing is loaded. */
rumor_status rumor_checkpoint_restore_group(rumor_checkpoint *checkpoint,
                                            const rumor_origin *reader, rumor_scope scope,
                                            rumor_state *state, void *stream, uint32_t *step,
                                            rumor_error *err);
/* What the `save_own` hook gave this very rank, or else another. */
rumor_status rumor_checkpoint_restore_own(rumor_checkpoint *checkpoint, const rumor_origin *reader,
                                          rumor_state *state, rumor_error *err);

#endif
