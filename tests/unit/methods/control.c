/* As much of the control thread as a channel needs. The test decides when an epoch is over. */
#include "tests/unit/methods/nodes.h"
#include "worker/control/meter.h"

const rumor_seat *rumor_control_seat(const rumor_control *control)
{
    return &control->seat;
}

rumor_view rumor_control_look(rumor_control *control)
{
    return (rumor_view){.up_epoch = control->epoch};
}

Rumor__V1__Assignment *rumor_control_take_assignment(rumor_control *control, uint32_t epoch,
                                                     rumor_arena *arena)
{
    (void)arena;
    return control->epoch == epoch ? control->assignment : NULL;
}

bool rumor_control_commit(rumor_control *control, uint32_t epoch, rumor_progress progress)
{
    (void)progress;
    return control->epoch == epoch;
}

bool rumor_control_commit_state(rumor_control *control, uint32_t epoch, rumor_progress progress)
{
    return rumor_control_commit(control, epoch, progress);
}

bool rumor_control_commit_done(rumor_control *control, uint32_t epoch, bool mixes,
                               const Rumor__V1__Result *result)
{
    (void)mixes, (void)result;
    return control->epoch == epoch;
}

void rumor_control_commit_step(rumor_control *control, uint32_t step)
{
    (void)control, (void)step;
}

bool rumor_control_should_stop(rumor_control *control)
{
    (void)control;
    return false;
}

void rumor_control_stop_training(rumor_control *control, bool waits)
{
    (void)control, (void)waits;
}

void rumor_control_break_epoch(rumor_control *control, uint32_t epoch, int32_t peer,
                               const char *message)
{
    fake_fail("rank %u broke epoch %u (peer %d): %s", control->seat.rank, epoch, peer, message);
}

rumor_meter *rumor_control_meter(rumor_control *control)
{
    (void)control;
    return NULL;
}

void rumor_meter_add_wait(rumor_meter *meter, int32_t peer, double seconds)
{
    (void)meter, (void)peer, (void)seconds;
}

void rumor_control_note_traffic(rumor_control *control)
{
    (void)control;
}
