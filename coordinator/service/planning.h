/* Making blueprints beside the loop, on behalf of a call. */
#ifndef RUMOR_COORDINATOR_SERVICE_PLANNING_H
#define RUMOR_COORDINATOR_SERVICE_PLANNING_H

#include "coordinator/service/state.h"

/* Gets the new blueprint, which the call keeps alive, and ends as a rumor_handler does. */
typedef rumor_status rumor_planned(rumor_service *service, rumor_job *job, rumor_call *call,
                                   rumor_blueprint *blueprint);

/* `job` is NULL for a spec of the call's own. A job has one blueprint in the making at a time:
 * other calls that want one are made again afterwards, and so is this one if the job has changed
 * meanwhile. Ends as a rumor_handler does. */
rumor_status rumor_planning_start(rumor_service *service, rumor_job *job, rumor_call *call,
                                  rumor_proposal proposal, rumor_planned *then);

/* Give the job a plan, for `features` unless that is 0, and then make the call again. */
rumor_status rumor_planning_complete(rumor_job *job, rumor_call *call, uint32_t features);

#endif
