#include "worker/channel/channel.h"

#include <stdlib.h>

#include "common/clock.h"
#include "worker/channel/waiting.h"

struct rumor_channel {
    rumor_control *control;
    rumor_link *link;
    bool is_open;
    uint32_t epoch;
    uint32_t opened_epoch;
    rumor_arena arena;
    const Rumor__V1__Assignment *assignment;
    rumor_progress progress;
    uint32_t expected_steps;
    bool stops_short;
    rumor_accord accord;
    uint32_t heeded_refusals;
    bool is_alarmed;
    double stop_seconds; /* when a move first found that the worker is to stop, or 0 */
};

rumor_channel *rumor_channel_create(rumor_control *control)
{
    rumor_channel *channel = calloc(1, sizeof *channel);
    if (channel) {
        channel->control = control;
        channel->link = rumor_control_seat(control)->link;
    }
    return channel;
}

void rumor_channel_destroy(rumor_channel *channel)
{
    if (channel) {
        rumor_arena_free(&channel->arena);
        free(channel);
    }
}

void rumor_channel_stop_short_of_others(rumor_channel *channel)
{
    channel->stops_short = true;
}

uint32_t rumor_channel_jump_target(const rumor_channel *channel, uint32_t heard_step)
{
    return heard_step - (channel->stops_short && heard_step > 0);
}

rumor_status rumor_channel_interrupt(rumor_channel *channel, rumor_error *err)
{
    channel->is_open = false;
    return rumor_fail(err, RUMOR_INTERRUPTED, "epoch %u ended during a transfer", channel->epoch);
}

static rumor_status checked(rumor_channel *channel, rumor_status status, rumor_error *err)
{
    return status == RUMOR_INTERRUPTED ? rumor_channel_interrupt(channel, err) : status;
}

rumor_status rumor_channel_enter(rumor_channel *channel, uint32_t epoch, rumor_error *err)
{
    channel->epoch = epoch;
    channel->is_open = false;
    const Rumor__V1__Assignment *assignment =
        rumor_control_take_assignment(channel->control, epoch, &channel->arena);
    if (!assignment) {
        return rumor_channel_interrupt(channel, err);
    }
    channel->assignment = assignment;
    return RUMOR_OK;
}

rumor_status rumor_channel_open(rumor_channel *channel, const Rumor__V1__Result *result,
                                rumor_error *err)
{
    if (!rumor_control_commit_done(channel->control, channel->epoch, channel->assignment->mixes,
                                   result)) {
        return rumor_channel_interrupt(channel, err);
    }
    channel->is_open = true;
    channel->opened_epoch = channel->epoch;
    return RUMOR_OK;
}

bool rumor_channel_is_open(const rumor_channel *channel)
{
    return channel->is_open;
}

rumor_status rumor_channel_check(rumor_channel *channel, rumor_error *err)
{
    return channel->is_open && rumor_control_look(channel->control).up_epoch == channel->epoch
               ? RUMOR_OK
               : rumor_channel_interrupt(channel, err);
}

rumor_status rumor_channel_withdraw(rumor_channel *channel, const char *reason, rumor_error *err)
{
    if (channel->opened_epoch != channel->epoch) {
        rumor_control_break_epoch(channel->control, channel->epoch, RUMOR_NO_RANK, reason);
    }
    return rumor_channel_interrupt(channel, err);
}

uint32_t rumor_channel_epoch(const rumor_channel *channel)
{
    return channel->epoch;
}

const Rumor__V1__Assignment *rumor_channel_assignment(const rumor_channel *channel)
{
    return channel->assignment;
}

rumor_link *rumor_channel_link(const rumor_channel *channel)
{
    return channel->link;
}

rumor_status rumor_channel_post(rumor_channel *channel, const rumor_transfer *transfers,
                                size_t count, void *stream, rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status = rumor_link_post_confirmed(channel->link, channel->epoch, transfers, count,
                                                    stream, ticket, err);
    return checked(channel, status, err);
}

rumor_status rumor_channel_post_unconfirmed(rumor_channel *channel, const rumor_transfer *transfers,
                                            size_t count, void *stream, rumor_ticket *ticket,
                                            rumor_error *err)
{
    rumor_status status =
        rumor_link_post(channel->link, channel->epoch, transfers, count, stream, ticket, err);
    return checked(channel, status, err);
}

rumor_status rumor_channel_post_prepared(rumor_channel *channel, rumor_preparation preparation,
                                         const rumor_transfer *transfers, size_t count,
                                         void *stream, rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status = rumor_link_post_prepared(channel->link, channel->epoch, preparation,
                                                   transfers, count, stream, ticket, err);
    return checked(channel, status, err);
}

rumor_status rumor_channel_post_background(rumor_channel *channel, const rumor_transfer *transfers,
                                           size_t count, rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status =
        rumor_link_post_background(channel->link, channel->epoch, transfers, count, ticket, err);
    return checked(channel, status, err);
}

rumor_status rumor_channel_gather(rumor_channel *channel, void *data, size_t count,
                                  size_t element_bytes, void *stream, rumor_ticket *ticket,
                                  rumor_error *err)
{
    rumor_status status =
        rumor_link_allgather(channel->link, channel->epoch, channel->assignment->group, data, count,
                             element_bytes, stream, ticket, err);
    return checked(channel, status, err);
}

bool rumor_channel_is_pending(rumor_channel *channel, rumor_ticket ticket)
{
    return rumor_link_wait(channel->link, ticket, 0, NULL) == RUMOR_TIMEOUT;
}

rumor_status rumor_channel_mark_stream(rumor_channel *channel, void *stream, rumor_error *err)
{
    return rumor_link_mark_stream(channel->link, stream, err);
}

rumor_status rumor_channel_wait(rumor_channel *channel, rumor_ticket ticket, rumor_error *err)
{
    const Rumor__V1__SyncSpec *sync = channel->assignment ? channel->assignment->sync : NULL;
    uint32_t every = sync ? sync->every : 1;
    return checked(channel,
                   rumor_await_posting(channel->control, channel->epoch, every, ticket, err), err);
}

rumor_status rumor_channel_start_move(rumor_channel *channel, uint32_t peer, bool is_send,
                                      void *data, size_t bytes, rumor_ticket *ticket,
                                      rumor_error *err)
{
    /* A long copy is many short waits, none of which would give way to a stop. */
    if (channel->stop_seconds == 0 && rumor_control_should_stop(channel->control)) {
        channel->stop_seconds = rumor_now_seconds();
    }
    if (channel->stop_seconds > 0 &&
        rumor_now_seconds() - channel->stop_seconds > RUMOR_STOP_GRACE_SECONDS) {
        return rumor_channel_withdraw(channel, "it was asked to stop", err);
    }
    rumor_transfer transfer = {.peer = peer, .is_send = is_send, .on_host = true, .bytes = bytes};
    transfer.data = data;
    return rumor_channel_post_background(channel, &transfer, 1, ticket, err);
}

rumor_status rumor_channel_move(rumor_channel *channel, uint32_t peer, bool is_send, void *data,
                                size_t bytes, rumor_error *err)
{
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_channel_start_move(channel, peer, is_send, data, bytes, &ticket, err));
    return rumor_channel_wait(channel, ticket, err);
}

rumor_status rumor_channel_start_reduce(rumor_channel *channel, const Rumor__V1__Team *team,
                                        const rumor_reduce_part *parts, size_t count, void *stream,
                                        rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    if (team->size < 2) {
        return RUMOR_OK;
    }
    rumor_status status = rumor_link_allreduce(channel->link, channel->epoch, team, parts, count,
                                               stream, ticket, err);
    return checked(channel, status, err);
}

rumor_status rumor_channel_reduce(rumor_channel *channel, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_error *err)
{
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_channel_start_reduce(channel, team, parts, count, stream, &ticket, err));
    return rumor_channel_wait(channel, ticket, err);
}

rumor_accord rumor_channel_heard(const rumor_channel *channel)
{
    rumor_view view = rumor_control_look(channel->control);
    return (rumor_accord){view.stops_training, -(double)view.notes_revision};
}

rumor_accord rumor_channel_agreed(const rumor_channel *channel)
{
    return channel->accord;
}

void rumor_channel_agree(rumor_channel *channel, rumor_accord accord)
{
    if (accord.stops_training > channel->accord.stops_training) {
        /* Whoever asked for it may not live to tell the coordinator. */
        rumor_control_stop_training(channel->control, false);
        channel->accord.stops_training = 1;
    }
    channel->accord.negated_notes_revision = accord.negated_notes_revision;
}

rumor_status rumor_channel_widen_accord(rumor_channel *channel, rumor_accord *accord, void *stream,
                                        rumor_error *err)
{
    /* A declared model neither stops early nor keeps notes. */
    if (rumor_control_seat(channel->control)->spec->model) {
        return RUMOR_OK;
    }
    struct {
        rumor_accord accord;
        double alarm;
    } bid = {*accord, rumor_control_look(channel->control).refusals != channel->heeded_refusals};
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &bid, sizeof bid / sizeof(double)};
    RUMOR_TRY(rumor_channel_reduce(channel, channel->assignment->replica, &part, 1, stream, err));
    *accord = bid.accord;
    channel->is_alarmed |= bid.alarm > 0;
    return RUMOR_OK;
}

bool rumor_channel_take_alarm(rumor_channel *channel)
{
    bool was_alarmed = channel->is_alarmed;
    if (was_alarmed) {
        channel->is_alarmed = false;
        channel->heeded_refusals = rumor_control_look(channel->control).refusals;
    }
    return was_alarmed;
}

rumor_progress rumor_channel_progress(const rumor_channel *channel)
{
    return channel->progress;
}

void rumor_channel_expect(rumor_channel *channel, uint32_t total_steps)
{
    channel->expected_steps = total_steps;
}

uint32_t rumor_channel_expected_steps(const rumor_channel *channel)
{
    return channel->expected_steps;
}

rumor_status rumor_channel_commit(rumor_channel *channel, rumor_progress progress, rumor_error *err)
{
    if (!rumor_control_commit(channel->control, channel->epoch, progress)) {
        return rumor_channel_interrupt(channel, err);
    }
    channel->progress = progress;
    return RUMOR_OK;
}

rumor_status rumor_channel_commit_state(rumor_channel *channel, rumor_progress progress,
                                        rumor_error *err)
{
    if (!rumor_control_commit_state(channel->control, channel->epoch, progress)) {
        return rumor_channel_interrupt(channel, err);
    }
    channel->progress = progress;
    return RUMOR_OK;
}

void rumor_channel_commit_alone(rumor_channel *channel)
{
    rumor_control_commit_step(channel->control, ++channel->progress.step);
}
