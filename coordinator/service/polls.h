/* Workers' calls between the cluster and their answer, long polls above all. */
#ifndef RUMOR_COORDINATOR_SERVICE_POLLS_H
#define RUMOR_COORDINATOR_SERVICE_POLLS_H

#include "coordinator/service/state.h"

/* Take a call that the cluster has just seen. It has its answer already, or `poll.answer` and
 * `poll.rank`. */
void rumor_polls_add(rumor_job *job, rumor_call *call);

/* After the cluster has advanced. Returns when the next poll is due. */
int64_t rumor_polls_advance(rumor_job *job, const uint32_t *woken, size_t woken_count,
                            int64_t now_ms);

void rumor_polls_refuse(rumor_job *job, const rumor_error *why);
/* Take an unanswered call back; NULL when there is none. */
rumor_call *rumor_polls_pop(rumor_job *job);

#endif
