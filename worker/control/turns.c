/* Turns, which the taker decides on without asking. Where its term ends within a step, it keeps the
 * turns of that step, and the next taker leaves those alone until it has ended the step or is lost.
 */
#include "common/clock.h"
#include "worker/control/internal.h"

static bool has_term(const rumor_control *control)
{
    return control->turns.term > control->standing.ended_term;
}

static void report_soon(rumor_control *control)
{
    control->turns.has_news = true;
    rumor_control_wake(control);
}

static void end_term(rumor_control *control)
{
    if (has_term(control)) {
        control->standing.ended_term = control->turns.term;
        control->standing.reserved_steps = control->turns.steps;
        report_soon(control);
    }
}

void rumor_turns_follow_activity(rumor_control *control)
{
    /* Peers wait for one that lingers, and it is recalled if they go on. */
    if (control->standing.activity != RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING &&
        !control->standing.lingers) {
        end_term(control);
    }
}

void rumor_turns_obey(rumor_control *control, const Rumor__V1__Directive *directive)
{
    rumor_turns *turns = &control->turns;
    if (directive->turn_term <= control->standing.ended_term) {
        end_term(control);
        return;
    }
    turns->term = directive->turn_term;
    turns->first_free_step = directive->reserved_steps;
    bool knows_all = true;
    for (size_t i = 0; i < directive->n_turns; i++) {
        knows_all &= rumor_notes_put(&turns->taken, directive->turns[i], NULL) == RUMOR_OK;
    }
    if (!knows_all || !directive->takes_turns) {
        end_term(control);
    }
    rumor_turns_follow_activity(control);
}

void rumor_turns_forfeit(rumor_control *control)
{
    control->standing.ended_term = control->turns.term;
    control->standing.reserved_steps = 0;
}

void rumor_control_end_turns(rumor_control *control)
{
    rumor_turns *turns = &control->turns;
    pthread_mutex_lock(&control->mutex);
    if (turns->has_taken || control->standing.reserved_steps != 0) {
        for (size_t i = 0; i < turns->taken.count; i++) {
            (void)rumor_notes_put(&turns->done, turns->taken.all[i], NULL);
        }
        report_soon(control);
    }
    turns->has_taken = false;
    turns->steps = control->standing.reserved_steps = 0;
    turns->ended_ms = rumor_now_ms();
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_begin_turns(rumor_control *control, uint32_t step)
{
    pthread_mutex_lock(&control->mutex);
    control->turns.steps = step + 1;
    pthread_mutex_unlock(&control->mutex);
}

/* A coordinator that is down appoints nobody else. But a worker that has stood still, or has lost
 * its peers too, may be the one that is missing. */
static bool may_have_been_dropped(const rumor_control *control)
{
    int64_t lease_ago_ms =
        rumor_now_ms() - (int64_t)(control->seat.spec->timeouts->lease_seconds * 1000);
    return control->answered_ms < lease_ago_ms &&
           (control->turns.ended_ms < lease_ago_ms || control->epoch_is_broken);
}

rumor_status rumor_control_take_turn(rumor_control *control, const char *name, uint32_t due_step,
                                     bool *is_taken, rumor_error *err)
{
    rumor_turns *turns = &control->turns;
    Rumor__V1__Note turn = RUMOR__V1__NOTE__INIT;
    turn.name = (char *)name;
    turn.number = due_step;
    RUMOR_TRY(rumor_note_check(&turn, err));
    pthread_mutex_lock(&control->mutex);
    bool is_due = (has_term(control) || control->standing.reserved_steps != 0) &&
                  due_step >= turns->first_free_step && due_step < turns->steps &&
                  rumor_notes_lack(&turns->taken, &turn) && !may_have_been_dropped(control);
    rumor_status status = is_due ? rumor_notes_put(&turns->taken, &turn, err) : RUMOR_OK;
    *is_taken = is_due && status == RUMOR_OK;
    turns->has_taken |= *is_taken;
    pthread_mutex_unlock(&control->mutex);
    return status;
}
