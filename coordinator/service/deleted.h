/* The jobs that were deleted last. A worker whose job is unknown trains on, in case the
 * coordinator has lost its database, so those of a deleted job must be told that it has ended. */
#ifndef RUMOR_COORDINATOR_SERVICE_DELETED_H
#define RUMOR_COORDINATOR_SERVICE_DELETED_H

#include "coordinator/service/state.h"

/* Before the job is removed. Its long polls are deferred, to be answered from here. */
void rumor_deleted_add(rumor_job *job);
void rumor_deleted_free(rumor_service *service);

/* Finish the call, and give true, if it has the id or the token of such a job. */
bool rumor_deleted_answer(const rumor_service *service, const Rumor__V1__Identity *identity,
                          rumor_call *call);
/* As rumor_service_job_of_token. */
int64_t rumor_deleted_job_of_token(const rumor_service *service, const char *token);

#endif
