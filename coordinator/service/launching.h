/* Launching, as the loop sees it: it hands what is committed to the Kubernetes launcher, with a
 * clerk of its own, and turns what that finds into events. */
#ifndef RUMOR_COORDINATOR_SERVICE_LAUNCHING_H
#define RUMOR_COORDINATOR_SERVICE_LAUNCHING_H

#include "coordinator/service/state.h"

/* Start a pass if one is due. Only when no job is touched. */
void rumor_launching_advance(rumor_service *service);
/* Refuse a new job whose pods would have what the operator has not allowed. */
rumor_status rumor_launching_admit(const rumor_service *service, const Rumor__V1__JobSpec *spec,
                                   rumor_error *err);
/* After someone has created, changed, cancelled or deleted the job. */
void rumor_launching_hasten(const rumor_job *job);
/* Before a change to `workers` is stored. */
void rumor_launching_resize(rumor_job *job, uint32_t workers);
/* Why nobody will start the pods that it asks for, or NULL. */
const char *rumor_launching_obstacle(const rumor_job *job);
/* Add to the view's `reason` why the job's pods do not run. */
rumor_status rumor_launching_explain(const rumor_job *job, rumor_arena *arena, Rumor__V1__Job *view,
                                     rumor_error *err);

/* Cut the pass short. */
void rumor_launching_close(rumor_launching *launching);
void rumor_launching_destroy(rumor_launching *launching);

#endif
