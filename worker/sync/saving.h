/* A worker's files: when it saves and restores checkpoints, and the final model. */
#ifndef RUMOR_WORKER_SYNC_SAVING_H
#define RUMOR_WORKER_SYNC_SAVING_H

#include "worker/state/output.h"
#include "worker/state/rescue.h"

typedef struct {
    rumor_provenance provenance;
    rumor_output *output; /* NULL if the job has none */
    rumor_rescue rescue;
    void *spare; /* memory that is given back for a save that must not fail */

    uint32_t period;       /* the last one saved, or not to be */
    int64_t parted_step;   /* or -1 */
    int64_t restored_step; /* or -1 */
    int64_t next_offer_ms;
    uint32_t fell_back_epoch; /* in which it restored an older checkpoint than it was told to */
    bool has_failed_job;
    rumor_error whereabouts;

    rumor_group_values *group_room; /* for `finish.grouped` */
    char model_path[PATH_MAX];
    bool model_went_astray;
} rumor_saving;

/* saving.c and restoring.c */

/* Before the worker enters the job. A fault that every worker would meet fails the job. */
rumor_status rumor_saving_begin(rumor_worker *worker, rumor_error *err);
/* Wait for a write in progress. One that is stuck is a warning, and has no use for the worker. */
rumor_status rumor_saving_flush(rumor_worker *worker, rumor_error *err);
/* Before the control thread is closed. Accepts a worker that never began. */
void rumor_saving_free(rumor_worker *worker);

/* Tell the coordinator which checkpoint this worker could resume from. */
rumor_status rumor_saving_offer(rumor_worker *worker, rumor_error *err);
/* The same, at most once a second. */
rumor_status rumor_saving_offer_again(rumor_worker *worker, rumor_error *err);
rumor_status rumor_saving_restore(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err);
/* After a heal: the checkpoints that fell due before this step are not this worker's to save. */
void rumor_saving_skip_before(rumor_worker *worker, uint32_t step);
/* As each step begins. */
rumor_status rumor_saving_periodic(rumor_worker *worker, void *stream, rumor_error *err);

/* Whether this worker has a state that is worth saving. */
bool rumor_saving_has_state(const rumor_worker *worker);
/* Save it under `step` unless that is done, in the output or else in a rescue folder, and return
 * when the file is written. */
rumor_status rumor_saving_parting(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err);
/* Where that was saved and how to resume from it, as a sentence; "" before. */
const char *rumor_saving_whereabouts(const rumor_worker *worker);

/* What those files share with publish.c. */

enum { RUMOR_HOST_BYTES = 256 };

void rumor_saving_note_restored(rumor_worker *worker);
/* After this, nothing is pruned. */
void rumor_saving_fail_job(rumor_worker *worker, const char *reason);
void rumor_saving_hold_spare(rumor_worker *worker, bool holds);
/* The name of the machine that has the rescue folder. */
void rumor_saving_host(char host[RUMOR_HOST_BYTES]);

/* own_groups.c and publish.c */

/* A script without an output saves its model itself. */
bool rumor_publish_keeps_model(const rumor_worker *worker);
rumor_status rumor_own_groups_reserve(rumor_worker *worker, rumor_error *err);
/* Fill `finish.grouped` from every replica's `flat`. */
rumor_status rumor_own_groups_gather(rumor_worker *worker, void *stream, rumor_error *err);
rumor_status rumor_publish(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                           rumor_error *err);

#endif
