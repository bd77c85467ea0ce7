/* The updates of a step that has several. */
#include "worker/session/internal.h"

static rumor_status check_substep(const rumor_worker *worker, uint32_t number, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->kit.layout;
    if (number == 0 || !worker->hooks.update) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a substep needs a number from 1, the optimizer kind 'none' and an "
                          "`update` hook");
    }
    if (!rumor_phase_is_in_step(worker->phase)) {
        return rumor_fail(err, RUMOR_PRECONDITION, "a substep must follow rumor_worker_next");
    }
    bool is_plain = layout->own_group_count == 0;
    for (size_t i = 0; i < layout->section_count; i++) {
        is_plain &= !layout->sections[i].replicated;
    }
    return is_plain ? RUMOR_OK
                    : rumor_fail(err, RUMOR_INVALID,
                                 "substeps cannot average tensors that are replicated or have a "
                                 "group of their own");
}

static rumor_status take_substep(rumor_worker *worker, rumor_substep substep, void *stream,
                                 rumor_error *err)
{
    RUMOR_TRY(check_substep(worker, substep.number, err));
    if (worker->phase != RUMOR_STEPPING) {
        return RUMOR_OK;
    }
    rumor_step_report report;
    rumor_status status = rumor_stepper_substep(worker->stepper, substep, stream, &report, err);
    if (report.is_half_applied) {
        rumor_recovery_note_half_step(worker->recovery);
    }
    /* The step finds out that the epoch is over. */
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}

rumor_status rumor_worker_substep(rumor_worker *worker, uint32_t number, uint32_t are_means,
                                  void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_OUTSIDE_HOOKS, stream, err));
    rumor_error problem = {0};
    rumor_substep substep = {.number = number, .are_means = are_means != 0};
    return rumor_call_end(worker, take_substep(worker, substep, stream, &problem), &problem, err);
}
