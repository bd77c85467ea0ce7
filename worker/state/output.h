/* A job's output folder, as one of its workers uses it. What goes wrong in the background becomes
 * an event of the job. */
#ifndef RUMOR_WORKER_STATE_OUTPUT_H
#define RUMOR_WORKER_STATE_OUTPUT_H

#include "worker/state/checkpoint.h"
#include "worker/state/claim.h"

typedef struct {
    rumor_destination *destination;
    rumor_shelf shelf;
    /* Private. */
    rumor_claim *claim;
    pthread_mutex_t mutex;
    rumor_control *control; /* NULL once it is closed, for threads that were stuck */
} rumor_output;

/* Touches no file. */
rumor_status rumor_output_open(rumor_control *control, const rumor_state *state, rumor_output **out,
                               rumor_error *err);
/* Accepts NULL. Nothing uses `control` afterwards. */
void rumor_output_close(rumor_output *output);

/* See that no other job is using it, that its checkpoints are good and this training's, and that it
 * takes a model; offer the one to resume from. After a failure it can still be used, and other
 * jobs' files are safe from it. */
rumor_status rumor_output_begin(rumor_output *output, const rumor_state *state,
                                const rumor_provenance *provenance, const rumor_origin *reader,
                                rumor_error *err);

/* Tell the coordinator which checkpoint this worker could resume from, by the headers. Without
 * `waits` it does so in the background, unless it is busy. */
void rumor_output_offer(rumor_output *output, bool waits);
void rumor_output_prune_in_background(rumor_output *output);
void rumor_output_remove_parting(rumor_output *output);
void rumor_output_warn_of_damage(rumor_output *output, const rumor_error *damage);

/* From a copy in the background where there is room for one, and else at once. The leader then
 * prunes. */
rumor_status rumor_output_save(rumor_output *output, rumor_checkpoint_plan *plan, uint32_t step,
                               const rumor_origin *origin, rumor_error *err);

#endif
