/* Launching, as the loop sees it: it hands what is committed to the Kubernetes launcher, with a
 * clerk of its own, and turns what that finds into events. */
#ifndef RUMOR_COORDINATOR_SERVICE_LAUNCHING_H
#define RUMOR_COORDINATOR_SERVICE_LAUNCHING_H

#include "coordinator/service/state.h"

/* Start a pass if one is due. Only when no job is touched. */
void rumor_launching_advance(rumor_service *service);
/* After someone has created, changed, cancelled or deleted the job. */
void rumor_launching_hasten(const rumor_job *job);
/* Before a change to `workers` is stored. */
void rumor_launching_resize(rumor_job *job, uint32_t workers);
/* Why nobody will start the pods that it asks for, or NULL. */
const char *rumor_launching_obstacle(const rumor_job *job);

/* Cut the pass short. */
void rumor_launching_close(rumor_launching *launching);
void rumor_launching_destroy(rumor_launching *launching);

#endif
