/* Local folders for what cannot go to the job's output. Each is laid out as an output. */
#ifndef RUMOR_WORKER_STATE_RESCUE_H
#define RUMOR_WORKER_STATE_RESCUE_H

#include <stdint.h>

#include "worker/state/destination.h"

enum { RUMOR_RESCUE_PLACES = 5 };

/* Set the first two fields and zero the rest. */
typedef struct {
    const char *job;
    const char *job_id;
    rumor_destination *places[RUMOR_RESCUE_PLACES];
} rumor_rescue;

/* Whether the fault was the folder's, so that another may do. */
static inline bool rumor_is_folders_fault(rumor_status status)
{
    return status == RUMOR_IO || status == RUMOR_NOT_FOUND || status == RUMOR_TIMEOUT ||
           status == RUMOR_EXISTS || status == RUMOR_NO_MEMORY;
}

/* Write to the first place that takes it, and set *where. The error is that of the first. */
rumor_status rumor_rescue_write(rumor_rescue *rescue, double patience_seconds, rumor_cargo cargo,
                                rumor_destination **where, rumor_error *err);
/* Remove a rank's checkpoints from before `step`, whichever process wrote them, except for the
 * `spared` newest in each place. */
void rumor_rescue_prune(rumor_rescue *rescue, uint32_t rank, uint32_t step, uint32_t spared);
/* It removes the folders that are empty. */
void rumor_rescue_close(rumor_rescue *rescue);

#endif
