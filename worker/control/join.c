/* Getting a rank, at the start and after being dropped. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/random.h"
#include "worker/control/internal.h"
#include "worker/control/process_id.h"

enum { FIRST_PAUSE_MS = 20, LONGEST_PAUSE_MS = 1000, SLICE_MS = 100, FIRST_TIMEOUT_MS = 5000 };

bool rumor_is_unanswered(rumor_status status)
{
    /* A coordinator's own trouble, such as a full disk, passes and is no reason to stop training.
     */
    return status == RUMOR_UNAVAILABLE || status == RUMOR_TIMEOUT || status == RUMOR_INTERRUPTED ||
           status == RUMOR_EXHAUSTED || status == RUMOR_INTERNAL || status == RUMOR_ABORTED;
}

bool rumor_control_outlasts(rumor_control *control, rumor_status status)
{
    bool is_refusal = status == RUMOR_NOT_FOUND || status == RUMOR_UNAUTHENTICATED ||
                      status == RUMOR_DENIED || status == RUMOR_UNIMPLEMENTED;
    pthread_mutex_lock(&control->mutex);
    bool outlasts = is_refusal && control->standing.done_epoch != 0;
    if (outlasts && !control->is_refused) {
        control->is_refused = true;
        control->refusals++;
        rumor_control_announce(control);
    }
    pthread_mutex_unlock(&control->mutex);
    return outlasts;
}

int64_t rumor_control_call_timeout_ms(const rumor_control *control)
{
    const Rumor__V1__JobSpec *spec = control->seat.spec;
    /* A long poll takes a third of the lease, which leaves time for another attempt. */
    return spec ? RUMOR_MAX((int64_t)(spec->timeouts->lease_seconds * 1000 * 2 / 3), 500)
                : FIRST_TIMEOUT_MS;
}

static bool caller_wants_stop(rumor_control *control)
{
    bool on_control_thread = control->has_thread && pthread_equal(control->thread, pthread_self());
    return !on_control_thread && rumor_control_should_stop(control);
}

static int64_t pause_after(uint32_t attempts)
{
    return (int64_t)FIRST_PAUSE_MS << RUMOR_MIN(attempts, 10);
}

bool rumor_control_back_off(rumor_control *control, uint32_t *attempt)
{
    int64_t longest_ms = LONGEST_PAUSE_MS;
    if (control->seat.spec) {
        longest_ms = RUMOR_MIN(longest_ms, rumor_control_call_timeout_ms(control) / 4);
    }
    int64_t pause_ms = RUMOR_MIN(pause_after(*attempt), longest_ms);
    uint64_t seed = (uint64_t)(rumor_now_seconds() * 1e9) ^ (uint64_t)getpid();
    int64_t deadline_ms =
        rumor_now_ms() + pause_ms / 2 + rumor_random_below(&seed, (uint32_t)pause_ms / 2 + 1);
    (*attempt)++;
    for (;;) {
        if (caller_wants_stop(control)) {
            return false;
        }
        pthread_mutex_lock(&control->mutex);
        bool goes_on = !control->closing && control->verdict.code == RUMOR_OK;
        if (goes_on) {
            rumor_cond_wait_until(&control->changed, &control->mutex,
                                  RUMOR_MIN(deadline_ms, rumor_now_ms() + SLICE_MS));
        }
        pthread_mutex_unlock(&control->mutex);
        if (!goes_on || rumor_now_ms() >= deadline_ms) {
            return goes_on;
        }
    }
}

rumor_status rumor_job_verdict(const rumor_control *control, const char *state, const char *reason,
                               rumor_error *err)
{
    const char *job = control->settings.job;
    if (strcmp(state, "succeeded") == 0) {
        return rumor_fail(err, RUMOR_ENDED, "job '%s' has already succeeded%s%s", job,
                          *reason ? ": " : "", reason);
    }
    if (strcmp(state, "removed") == 0) {
        return rumor_fail(err, RUMOR_ENDED, "job '%s' goes on without this worker: %s", job,
                          reason);
    }
    if (strcmp(state, "cancelled") == 0) {
        return rumor_fail(err, RUMOR_CANCELLED, "job '%s' was cancelled", job);
    }
    if (strcmp(state, "failed") == 0) {
        return rumor_fail(err, RUMOR_ABORTED, "job '%s' failed: %s", job, reason);
    }
    return RUMOR_OK;
}

static rumor_status take_new_id(rumor_control *control, char *previous_id, rumor_error *err)
{
    uint64_t bits[2];
    if (getentropy(bits, sizeof bits) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes for a worker's id: %m");
    }
    pthread_mutex_lock(&control->mutex);
    /* Leaving under the old id, it would count its new self as a holder that stays. */
    bool leaving = control->leaving;
    if (!leaving) {
        memcpy(previous_id, control->worker_id, RUMOR_ID_BYTES);
        (void)snprintf(control->worker_id, RUMOR_ID_BYTES, "%016" PRIx64 "%016" PRIx64, bits[0],
                       bits[1]);
        control->version = 0;
    }
    pthread_mutex_unlock(&control->mutex);
    return leaving ? rumor_fail(err, RUMOR_CANCELLED, "this worker has left the job") : RUMOR_OK;
}

static rumor_status ask_for_rank(rumor_control *control, char *previous_id, rumor_arena *arena,
                                 Rumor__V1__JoinResponse **joined, rumor_error *err)
{
    rumor_settings *settings = &control->settings;
    Rumor__V1__JoinRequest request = RUMOR__V1__JOIN_REQUEST__INIT;
    int64_t rank = control->seat.spec ? control->seat.rank : settings->rank;
    if (rank >= 0) {
        request.has_rank_case = RUMOR__V1__JOIN_REQUEST__HAS_RANK_RANK;
        request.rank = (uint32_t)rank;
        request.rank_is_wish = settings->rank_is_wish && !control->seat.spec;
    }
    request.host = settings->host;
    request.pid = (uint32_t)getpid();
    request.process_id = rumor_process_id();
    request.backends = settings->backends;
    request.n_backends = settings->backend_count;
    request.previous_worker_id = previous_id;

    Rumor__V1__DeclareRequest declaration = RUMOR__V1__DECLARE_REQUEST__INIT;
    pthread_mutex_lock(&control->mutex);
    request.identity = declaration.identity = rumor_identity_build(control, arena);
    request.standing = rumor_standing_build(control, arena);
    declaration.layout = control->layout;
    declaration.gpu = control->seat.device.uuid;
    pthread_mutex_unlock(&control->mutex);
    if (!request.identity || !request.standing) {
        return rumor_fail_memory(err, "a request to join");
    }

    int64_t timeout_ms = rumor_control_call_timeout_ms(control);
    RUMOR_TRY(rumor_client_call(control->client, "Join", &request, timeout_ms, arena, joined, err));
    if (!(*joined)->settled || !declaration.layout) {
        return RUMOR_OK;
    }
    Rumor__V1__DeclareResponse *declared = NULL;
    return rumor_client_call(control->client, "Declare", &declaration, timeout_ms, arena, &declared,
                             err);
}

rumor_status rumor_control_join(rumor_control *control, rumor_arena *arena,
                                Rumor__V1__JoinResponse **out, rumor_error *err)
{
    const Rumor__V1__JobSpec *spec = control->seat.spec;
    double patience_seconds =
        spec ? spec->timeouts->join_seconds : control->options->connect_seconds;
    double deadline_seconds = rumor_now_seconds() + patience_seconds;
    char previous_id[RUMOR_ID_BYTES];
    RUMOR_TRY(take_new_id(control, previous_id, err));

    rumor_error problem = {0};
    bool has_waited = false;
    for (uint32_t attempt = 0;;) {
        rumor_arena_free(arena);
        rumor_status status = ask_for_rank(control, previous_id, arena, out, &problem);
        if (status == RUMOR_OK) {
            pthread_mutex_lock(&control->mutex);
            control->host_index = (*out)->host_index;
            control->joined_late = (*out)->has_started;
            control->mean_epoch = (*out)->mean_epoch;
            control->was_removed = strcmp((*out)->ended, "removed") == 0;
            pthread_mutex_unlock(&control->mutex);
            RUMOR_TRY(rumor_job_verdict(control, (*out)->ended, (*out)->reason, err));
            if ((*out)->settled) {
                return RUMOR_OK;
            }
            rumor_error_set(&problem, RUMOR_TIMEOUT, "the other workers have not come");
            while (attempt > 0 && pause_after(attempt) > (*out)->ask_again_ms) {
                attempt--;
            }
        } else if (status == RUMOR_PRECONDITION) {
            /* Dropped before the answer arrived, and an id is never reused. */
            RUMOR_TRY(take_new_id(control, previous_id, err));
        } else if ((rumor_is_unanswered(status) && status != RUMOR_EXHAUSTED) ||
                   rumor_control_outlasts(control, status) ||
                   /* A coordinator that has only just come up may not have the job yet. */
                   (status == RUMOR_NOT_FOUND && !spec && has_waited)) {
            if (!has_waited) {
                rumor_control_say(control, "waiting to join: %s", problem.message);
            }
            has_waited = true;
        } else {
            return rumor_fail(err, status, "%s", problem.message);
        }
        if (rumor_now_seconds() >= deadline_seconds) {
            return rumor_fail(err, RUMOR_TIMEOUT, "could not join job '%s' at %s in %.0f s: %s",
                              control->settings.job, control->settings.coordinator,
                              patience_seconds, problem.message);
        }
        if (!rumor_control_back_off(control, &attempt)) {
            return rumor_fail(err, RUMOR_CANCELLED, "stopped while waiting to join job '%s'",
                              control->settings.job);
        }
    }
}
