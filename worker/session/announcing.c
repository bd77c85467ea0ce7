/* The caller's word that a gradient is ready. It comes for every tensor, so most calls only count.
 */
#include <unistd.h>

#include "worker/optim/sources.h"
#include "worker/session/internal.h"

static rumor_status advance(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_OUTSIDE_HOOKS, err));
    worker->averaging.has_sent_early = true;
    rumor_error problem = {0};
    rumor_status status =
        rumor_gradients_advance(rumor_stepper_gradients(worker->stepper), stream, &problem);
    /* The step finds out that the epoch is over. */
    return rumor_call_end(worker, status == RUMOR_INTERRUPTED ? RUMOR_OK : status, &problem, err);
}

rumor_status rumor_worker_announce(rumor_worker *worker, uint32_t tensor, void *gradient,
                                   void *stream, rumor_error *err)
{
    if (worker->phase != RUMOR_STEPPING || worker->call_depth > 0 || worker->averaging.is_on) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_engine_check_gradient(worker->kit.optimizer, tensor, gradient, err));
    worker->has_announced = true;
    bool is_due =
        rumor_gradients_announce(rumor_stepper_gradients(worker->stepper), tensor, gradient);
    return is_due && worker->pid == getpid() ? advance(worker, stream, err) : RUMOR_OK;
}
