/* What the training thread tells the control thread, and what it sees in return. */
#include <stdarg.h>
#include <stdio.h>

#include "common/clock.h"
#include "worker/control/internal.h"

/* Training must go on while the coordinator is away. */
enum { LONGEST_REST_MS = 2000 };

void rumor_control_announce(rumor_control *control)
{
    control->changes++;
    pthread_cond_broadcast(&control->changed);
}

void rumor_control_wake(rumor_control *control)
{
    if (control->in_long_poll) {
        control->in_long_poll = false;
        rumor_client_interrupt(control->client);
    }
    rumor_control_announce(control);
}

static void report_and_unlock(rumor_control *control)
{
    control->has_news = true;
    rumor_control_wake(control);
    pthread_mutex_unlock(&control->mutex);
}

Rumor__V1__Identity *rumor_identity_build(rumor_control *control, rumor_arena *arena)
{
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.job = control->settings.job;
    identity.job_id = control->job_id;
    identity.worker_id = control->worker_id;
    identity.release = RUMOR_VERSION;
    return rumor_message_copy(arena, &identity);
}

Rumor__V1__Standing *rumor_standing_build(rumor_control *control, rumor_arena *arena)
{
    rumor_turns_follow_activity(control);
    control->standing.sequence++;
    Rumor__V1__Standing standing = control->standing;
    Rumor__V1__Progress progress = RUMOR__V1__PROGRESS__INIT;
    progress.outer_steps = control->progress.outer_steps;
    progress.step = control->progress.step;
    progress.round = control->progress.round;
    progress.blurred_epoch = control->progress.blurred_epoch;
    progress.substeps = control->progress.substeps;
    standing.progress = &progress;
    standing.result = &control->result;
    standing.figures = &control->figures;
    standing.needs_lock_step = control->needs_lock_step;
    standing.warning = control->warning.message;
    standing.stalled_seconds = rumor_control_stalled_seconds(control);

    Rumor__V1__LinkFailure failure = RUMOR__V1__LINK_FAILURE__INIT;
    failure.epoch = control->failure_epoch;
    failure.message = control->failure.message;
    failure.unreached = control->unreached.ranks;
    failure.n_unreached = control->unreached.count;
    if (control->failure_peer != RUMOR_NO_RANK) {
        failure.has_peer_case = RUMOR__V1__LINK_FAILURE__HAS_PEER_PEER;
        failure.peer = (uint32_t)control->failure_peer;
    }
    standing.failure = failure.epoch ? &failure : NULL;
    standing.turns = control->turns.done.all;
    standing.n_turns = control->turns.done.count;
    return rumor_noting_list_own(control, arena, &standing) ? rumor_message_copy(arena, &standing)
                                                            : NULL;
}

void rumor_control_say(rumor_control *control, const char *format, ...)
{
    if (!control->options->log) {
        return;
    }
    char message[sizeof control->warning.message + 256];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    control->options->log(control->options->context, message);
}

void rumor_control_warn(rumor_control *control, const char *message)
{
    rumor_control_say(control, "%s", message);
    pthread_mutex_lock(&control->mutex);
    rumor_error_set(&control->warning, RUMOR_OK, "%s", message);
    report_and_unlock(control);
}

void rumor_control_request_stop(rumor_control *control)
{
    atomic_store(&control->stop_requested, true);
}

bool rumor_control_should_stop(rumor_control *control)
{
    const rumor_worker_options *options = control->options;
    if (options->should_stop && options->should_stop(options->context)) {
        rumor_control_request_stop(control);
    }
    return atomic_load(&control->stop_requested);
}

rumor_view rumor_control_look(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    bool is_up = control->standing.up_epoch == control->epoch && !control->epoch_is_broken;
    rumor_view view = {
        .changes = control->changes,
        .verdict = control->verdict.code,
        .up_epoch = is_up ? control->epoch : 0,
        .mean_epoch = control->mean_epoch,
        .paused = control->paused,
        .was_removed = control->was_removed,
        .leads = control->leads,
        .is_first = control->is_first,
        .is_visitor = control->standing.warming_up && control->standing.mixed_epoch == 0,
        .stop_requested = atomic_load(&control->stop_requested),
        .stops_training = control->standing.stops_training,
        .notes_revision = control->standing.notes_revision,
        .wants_save = control->wants_save,
        .save_step = control->save_step,
        .lr_scale = control->lr_scale,
        .refusals = control->refusals,
        .traffic_pulse = control->traffic_pulse,
        .rest = control->rest != control->standing.rested ? control->rest : 0,
        .silent_ms = rumor_now_ms() - control->answered_ms,
    };
    pthread_mutex_unlock(&control->mutex);
    return view;
}

void rumor_control_await(rumor_control *control, const rumor_view *view, int64_t timeout_ms)
{
    int64_t deadline_ms = rumor_now_ms() + timeout_ms;
    pthread_mutex_lock(&control->mutex);
    while (control->changes == view->changes &&
           rumor_cond_wait_until(&control->changed, &control->mutex, deadline_ms)) {
    }
    pthread_mutex_unlock(&control->mutex);
}

rumor_status rumor_control_explain(rumor_control *control, rumor_error *err)
{
    pthread_mutex_lock(&control->mutex);
    rumor_status status = control->verdict.code;
    if (status != RUMOR_OK) {
        rumor_error_set(err, status, "%s", control->verdict.message);
    } else {
        status = rumor_fail(err, RUMOR_TIMEOUT, "waited %.0f s for the coordinator at %s: %s",
                            (double)(rumor_now_ms() - control->answered_ms) / 1000,
                            control->settings.coordinator, control->silence.message);
    }
    pthread_mutex_unlock(&control->mutex);
    return status;
}

Rumor__V1__Assignment *rumor_control_take_assignment(rumor_control *control, uint32_t epoch,
                                                     rumor_arena *arena)
{
    pthread_mutex_lock(&control->mutex);
    Rumor__V1__Assignment *assignment =
        control->assigned_epoch == epoch ? control->assignment : NULL;
    if (assignment) {
        rumor_arena_free(arena);
        *arena = control->assignment_arena;
        control->assignment_arena = (rumor_arena){0};
        control->assignment = NULL;
    }
    pthread_mutex_unlock(&control->mutex);
    return assignment;
}

/* On success the mutex is held. */
static bool lock_in_epoch(rumor_control *control, uint32_t epoch)
{
    pthread_mutex_lock(&control->mutex);
    if (control->epoch == epoch) {
        return true;
    }
    pthread_mutex_unlock(&control->mutex);
    return false;
}

bool rumor_control_commit(rumor_control *control, uint32_t epoch, rumor_progress progress)
{
    if (!lock_in_epoch(control, epoch)) {
        return false;
    }
    control->progress = progress;
    pthread_mutex_unlock(&control->mutex);
    return true;
}

bool rumor_control_commit_state(rumor_control *control, uint32_t epoch, rumor_progress progress)
{
    if (!lock_in_epoch(control, epoch)) {
        return false;
    }
    control->progress = progress;
    control->standing.holding = true;
    report_and_unlock(control);
    return true;
}

void rumor_control_commit_step(rumor_control *control, uint32_t step)
{
    pthread_mutex_lock(&control->mutex);
    control->progress.step = step;
    pthread_mutex_unlock(&control->mutex);
}

bool rumor_control_commit_done(rumor_control *control, uint32_t epoch, bool mixes,
                               const Rumor__V1__Result *result)
{
    if (!lock_in_epoch(control, epoch)) {
        return false;
    }
    control->standing.holding = true;
    control->standing.done_epoch = epoch;
    if (mixes) {
        control->standing.mixed_epoch = epoch;
    }
    control->result = *result;
    (void)snprintf(control->model_path, sizeof control->model_path, "%s", result->model);
    control->result.model = control->model_path;
    /* What it logged while it scored the final model. */
    control->flushes_meter |= control->standing.activity == RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED;
    report_and_unlock(control);
    return true;
}

void rumor_control_set_copying(rumor_control *control, rumor_copying copying)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.copy_donor = copying.donor;
    control->standing.copy_bytes = copying.bytes;
    control->standing.copied_bytes = copying.received_bytes;
    control->standing.copy_seconds = copying.seconds;
    control->standing.link_is_idle = copying.link_is_idle;
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_note_traffic(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.traffic_pulse++;
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_set_activity(rumor_control *control, Rumor__V1__Activity activity)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.activity = activity;
    control->standing.lingers = false;
    control->standing.borrowing = 0;
    if (activity == RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED) {
        control->standing.finish_round = control->progress.round;
        control->standing.warming_up = false;
        control->flushes_meter = true;
    }
    report_and_unlock(control);
}

void rumor_control_linger(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_AWAY;
    control->standing.lingers = true;
    report_and_unlock(control);
}

uint32_t rumor_control_begin_borrowing(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_AWAY;
    control->standing.lingers = false;
    uint32_t number = control->standing.borrowing = ++control->standing.sequence;
    control->standing.borrowed_epoch = 0;
    report_and_unlock(control);
    return number;
}

void rumor_control_end_borrowing(rumor_control *control, uint32_t epoch)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.borrowing = 0;
    control->standing.borrowed_epoch = epoch;
    report_and_unlock(control);
}

void rumor_control_set_large_state(rumor_control *control, bool is_large)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.has_large_state = is_large;
    report_and_unlock(control);
}

void rumor_control_set_current(rumor_control *control, uint32_t epoch)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.current_epoch = epoch;
    report_and_unlock(control);
}

void rumor_control_rest(rumor_control *control)
{
    int64_t deadline_ms = rumor_now_ms() + LONGEST_REST_MS;
    pthread_mutex_lock(&control->mutex);
    uint32_t epoch = control->epoch;
    uint32_t rest = control->standing.rested = control->rest;
    control->has_news = true;
    rumor_control_wake(control);
    while (rest != 0 && control->rest == rest && control->epoch == epoch &&
           rumor_cond_wait_until(&control->changed, &control->mutex, deadline_ms)) {
    }
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_set_warm(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    if (!control->standing.warming_up) {
        pthread_mutex_unlock(&control->mutex);
        return;
    }
    control->standing.warming_up = false;
    report_and_unlock(control);
}

void rumor_control_set_checkpoint(rumor_control *control, uint32_t step, uint32_t round)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.has_checkpoint_case = RUMOR__V1__STANDING__HAS_CHECKPOINT_CHECKPOINT_STEP;
    control->standing.checkpoint_step = step;
    control->standing.checkpoint_round = round;
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_set_hashes(rumor_control *control, uint64_t batches, uint64_t gradients)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.batches_hash = batches;
    control->standing.gradients_hash = gradients;
    report_and_unlock(control);
}

void rumor_control_lose_state(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.holding = false;
    report_and_unlock(control);
}

void rumor_control_set_in_library(rumor_control *control, bool inside)
{
    atomic_store(&control->outside_since_ms, inside ? 0 : rumor_now_ms());
}

double rumor_control_stalled_seconds(rumor_control *control)
{
    int64_t since_ms = atomic_load(&control->outside_since_ms);
    return since_ms ? (double)(rumor_now_ms() - since_ms) / 1000 : 0;
}

void rumor_control_note_failure(rumor_control *control, int32_t peer, const char *message)
{
    control->epoch_is_broken = true;
    control->failure_epoch = control->epoch;
    control->failure_peer = peer;
    control->unreached.count = 0;
    rumor_error_set(&control->failure, RUMOR_UNAVAILABLE, "%s", message);
    control->has_news = true;
    rumor_control_wake(control);
}

void rumor_control_break_epoch(rumor_control *control, uint32_t epoch, int32_t peer,
                               const char *message)
{
    if (!lock_in_epoch(control, epoch)) {
        return;
    }
    if (!control->epoch_is_broken) {
        rumor_control_note_failure(control, peer, message);
    }
    rumor_link_reset(control->seat.link, 0);
    pthread_mutex_unlock(&control->mutex);
}

void rumor_control_drop_epoch(rumor_control *control)
{
    pthread_mutex_lock(&control->mutex);
    control->epoch = 0;
    rumor_link_reset(control->seat.link, 0);
    rumor_control_announce(control);
    pthread_mutex_unlock(&control->mutex);
}

const rumor_seat *rumor_control_seat(const rumor_control *control)
{
    return &control->seat;
}

const char *rumor_control_job_id(const rumor_control *control)
{
    return control->job_id;
}

bool rumor_control_joined_late(rumor_control *control)
{
    return atomic_load(&control->joined_late);
}

rumor_meter *rumor_control_meter(rumor_control *control)
{
    return control->meter;
}

uint32_t rumor_control_host_workers(rumor_control *control)
{
    int64_t stated = control->settings.local_workers;
    return stated > 0 ? (uint32_t)stated : atomic_load(&control->host_workers);
}

uint32_t rumor_control_host_index(rumor_control *control)
{
    int64_t stated = control->settings.local_rank;
    return stated >= 0 ? (uint32_t)stated : atomic_load(&control->host_index);
}
