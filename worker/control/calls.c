/* The few calls that the training thread makes itself, on a connection of their own. */
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/utf8.h"
#include "worker/control/internal.h"

enum { PARTING_TIMEOUT_MS = 2000, ASK_AGAIN_MS = 25 };

/* `identity` and `standing` (may be NULL) point into `request`, and are renewed at each attempt. */
typedef struct {
    const char *method;
    const void *request;
    Rumor__V1__Identity **identity;
    Rumor__V1__Standing **standing;
} own_call;

static rumor_status call_once(rumor_control *control, const own_call *call, int64_t timeout_ms,
                              rumor_arena *arena, void *response, rumor_error *err)
{
    pthread_mutex_lock(&control->mutex);
    *call->identity = rumor_identity_build(control, arena);
    if (call->standing) {
        *call->standing = rumor_standing_build(control, arena);
    }
    pthread_mutex_unlock(&control->mutex);
    if (!*call->identity || (call->standing && !*call->standing)) {
        return rumor_fail_memory(err, "a request");
    }
    rumor_client *client = NULL;
    RUMOR_TRY(
        rumor_client_create(control->settings.coordinator, control->settings.token, &client, err));
    rumor_status status =
        rumor_client_call(client, call->method, call->request, timeout_ms, arena, response, err);
    rumor_client_destroy(client);
    return status;
}

static rumor_status call_until_answered(rumor_control *control, const own_call *call,
                                        rumor_arena *arena, void *response, rumor_error *err)
{
    double patience_seconds = control->seat.spec->timeouts->join_seconds;
    double deadline_seconds = rumor_now_seconds() + patience_seconds;
    int64_t timeout_ms = rumor_control_call_timeout_ms(control);
    for (uint32_t attempt = 0;;) {
        /* Planning a large model can outlast any fixed timeout. */
        rumor_status status =
            call_once(control, call, timeout_ms * (attempt + 1), arena, response, err);
        /* After RUMOR_PRECONDITION the control thread joins again. */
        if (!rumor_is_unanswered(status) && status != RUMOR_PRECONDITION) {
            return status;
        }
        if (rumor_now_seconds() >= deadline_seconds) {
            return rumor_fail_within(err, RUMOR_TIMEOUT, "waited %.0f s for the coordinator at %s",
                                     patience_seconds, control->settings.coordinator);
        }
        if (!rumor_control_back_off(control, &attempt)) {
            return rumor_control_look(control).verdict != RUMOR_OK
                       ? rumor_control_explain(control, err)
                       : rumor_fail(err, RUMOR_CANCELLED,
                                    "stopped while waiting for the coordinator");
        }
    }
}

rumor_status rumor_control_declare(rumor_control *control, const Rumor__V1__Layout *layout,
                                   bool warming_up, rumor_error *err)
{
    Rumor__V1__DeclareRequest request = RUMOR__V1__DECLARE_REQUEST__INIT;
    pthread_mutex_lock(&control->mutex);
    request.layout = control->layout = rumor_message_copy(&control->layout_arena, layout);
    control->standing.warming_up = warming_up;
    pthread_mutex_unlock(&control->mutex);
    if (!request.layout) {
        return rumor_fail_memory(err, "the model's layout");
    }
    rumor_arena arena = {0};
    Rumor__V1__DeclareResponse *response = NULL;
    own_call call = {"Declare", &request, &request.identity, NULL};
    request.gpu = control->seat.device.uuid;
    rumor_status status = call_until_answered(control, &call, &arena, &response, err);
    if (status == RUMOR_OK && response && response->shares_gpu) {
        rumor_link_share_gpu(control->seat.link);
    }
    rumor_arena_free(&arena);
    return status;
}

rumor_status rumor_control_fetch_plan(rumor_control *control, uint32_t features, rumor_arena *arena,
                                      Rumor__V1__GetTasksResponse **tasks, rumor_error *err)
{
    Rumor__V1__GetTasksRequest request = RUMOR__V1__GET_TASKS_REQUEST__INIT;
    request.features = features;
    own_call call = {"GetTasks", &request, &request.identity, NULL};
    RUMOR_TRY(call_until_answered(control, &call, arena, tasks, err));
    return *tasks && (*tasks)->plan ? RUMOR_OK
                                    : rumor_fail(err, RUMOR_INVALID, "job '%s' declares no model",
                                                 control->settings.job);
}

/* A reason may be the caller's own text, and the coordinator refuses a call that is not UTF-8. */
static char *fit_reason(const char *reason, rumor_error *room)
{
    rumor_error_set(room, RUMOR_OK, "%s", reason);
    if (!rumor_utf8_is_valid(room->message, strlen(room->message))) {
        rumor_utf8_keep_ascii(room->message);
    }
    return room->message;
}

rumor_worker_options rumor_control_locate(const rumor_control *control)
{
    const rumor_settings *settings = &control->settings;
    return (rumor_worker_options){.coordinator = settings->coordinator,
                                  .job = settings->job,
                                  .token = settings->token,
                                  .rank = (int32_t)control->seat.rank};
}

void rumor_control_fail_job(rumor_control *control, const char *reason)
{
    rumor_error room;
    Rumor__V1__ReportRequest request = RUMOR__V1__REPORT_REQUEST__INIT;
    request.fatal = fit_reason(reason && *reason ? reason : "no reason was given", &room);
    rumor_arena arena = {0};
    Rumor__V1__DirectiveResponse *response = NULL;
    own_call call = {"Report", &request, &request.identity, &request.standing};
    (void)call_once(control, &call, PARTING_TIMEOUT_MS, &arena, &response, NULL);
    rumor_arena_free(&arena);
}

static rumor_status ask_to_leave(rumor_control *control, Rumor__V1__LeaveRequest *request,
                                 rumor_arena *arena, Rumor__V1__LeaveResponse **response)
{
    own_call call = {"Leave", request, &request->identity, &request->standing};
    int64_t deadline_ms =
        rumor_now_ms() + PARTING_TIMEOUT_MS + rumor_control_call_timeout_ms(control);
    while (rumor_now_ms() < deadline_ms) {
        rumor_status status = call_once(control, &call, PARTING_TIMEOUT_MS, arena, response, NULL);
        rumor_control_drop_epoch(control);
        if (status != RUMOR_OK || !(*response)->ask_again) {
            return status;
        }
        nanosleep(&(struct timespec){.tv_nsec = ASK_AGAIN_MS * 1000000L}, NULL);
        request->first_asked_ms = (*response)->first_asked_ms;
    }
    return RUMOR_TIMEOUT;
}

bool rumor_control_leave(rumor_control *control, const char *reason, bool can_save,
                         uint32_t *save_step)
{
    pthread_mutex_lock(&control->mutex);
    rumor_status verdict = control->verdict.code;
    bool is_out = control->has_left || (verdict != RUMOR_OK && !(control->was_removed && can_save));
    control->leaving = true;
    *save_step = control->progress.step;
    pthread_mutex_unlock(&control->mutex);
    if (is_out) {
        /* Nobody says who keeps the state, and only a job that has succeeded needs it no more. */
        return can_save && verdict != RUMOR_ENDED;
    }
    rumor_error room;
    Rumor__V1__LeaveRequest request = RUMOR__V1__LEAVE_REQUEST__INIT;
    request.reason = fit_reason(reason, &room);
    request.can_save = can_save;
    rumor_arena arena = {0};
    Rumor__V1__LeaveResponse *response = NULL;
    rumor_status status = ask_to_leave(control, &request, &arena, &response);
    /* With no answer it may be the last holder, for all it knows. */
    bool saves = can_save && (status != RUMOR_OK || response->save_first);
    if (status == RUMOR_OK && saves) {
        *save_step = response->save_step;
    }
    rumor_arena_free(&arena);

    pthread_mutex_lock(&control->mutex);
    control->has_left = !saves || status != RUMOR_OK;
    pthread_mutex_unlock(&control->mutex);
    return saves;
}
