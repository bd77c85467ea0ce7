/* A worker's files: when it saves and restores checkpoints, and the final model. */
#ifndef RUMOR_WORKER_SYNC_SAVING_H
#define RUMOR_WORKER_SYNC_SAVING_H

#include "worker/state/checkpoint.h"

typedef struct {
    rumor_checkpoint_writer writer;
    uint32_t period;          /* the last one saved, or not to be */
    int64_t saved_on_request; /* a step, or -1 */
    int64_t next_offer_ms;
    uint32_t fell_back_epoch; /* in which it restored an older checkpoint than it was told to */
} rumor_saving;

/* saving.c */

/* Before the worker enters the job. A fault that every worker would meet fails the job. */
rumor_status rumor_saving_begin(rumor_worker *worker, rumor_error *err);
/* Wait for a write in progress. After a failure its thread still uses the worker. */
rumor_status rumor_saving_flush(rumor_worker *worker, rumor_error *err);
/* Accepts a worker that never began. */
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
/* Save it under `step` unless that is done, and return when the file is written. */
rumor_status rumor_saving_parting(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err);
/* Where that was saved and how to resume from it, as a sentence; "" before. */
const char *rumor_saving_whereabouts(const rumor_worker *worker);

/* own_groups.c and publish.c */

/* Fill `finish.grouped` from every replica's `flat`. */
rumor_status rumor_own_groups_gather(rumor_worker *worker, void *stream, rumor_error *err);
rumor_status rumor_publish(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                           rumor_error *err);

#endif
