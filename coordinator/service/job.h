/* The jobs in memory: finding, adding, advancing and removing them. */
#ifndef RUMOR_COORDINATOR_SERVICE_JOB_H
#define RUMOR_COORDINATOR_SERVICE_JOB_H

#include "coordinator/service/state.h"

/* The index of the first job whose name is not below this one. */
size_t rumor_job_position(const rumor_service *service, const char *name);
rumor_job *rumor_job_find(const rumor_service *service, const char *name);
/* The same, but only if it is still the job with that key. */
rumor_job *rumor_job_find_again(const rumor_service *service, const char *name, int64_t key);

/* A new job under a name that is free, and its first change. */
rumor_status rumor_job_create(rumor_service *service, rumor_blueprint *blueprint, rumor_job **out,
                              rumor_error *err);
/* Every stored job. It blocks, so it is only for the start. */
rumor_status rumor_jobs_load(rumor_service *service, rumor_error *err);
/* Forget a job in memory, refusing its long polls. */
void rumor_job_remove(rumor_job *job);
/* After a failed commit: throw away what memory has of it, and read it from the store again. */
void rumor_job_reload(rumor_job *job);
/* The same a little later, after a change that could not even be queued. */
void rumor_job_break(rumor_job *job, const rumor_error *cause);

/* Make this the job's blueprint, without storing it. */
rumor_status rumor_job_adopt(rumor_job *job, rumor_blueprint *blueprint, rumor_error *err);

/* Have it advanced at the end of this turn. */
void rumor_job_touch(rumor_job *job);
/* Act on what its cluster was told and on the time: record the changes, then answer or park its
 * calls. Afterwards job->changeset covers all that the cluster shows. */
void rumor_job_advance(rumor_job *job);

/* All but the token. The spec is the blueprint's own. */
rumor_status rumor_job_describe(const rumor_job *job, rumor_arena *arena, Rumor__V1__Job **out,
                                rumor_error *err);

#endif
