/* Starting and stopping the control thread and the link. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/thread.h"
#include "worker/control/internal.h"
#include "worker/transport/tcp/interfaces.h"

/* NCCL's first communicator loads its kernels, which takes far longer than a lease. */
enum { NCCL_TIMEOUT_MS = 60000 };

/* With the mutex held. */
static bool joins_running_job(const rumor_control *control)
{
    const Rumor__V1__Assignment *assignment = control->assignment;
    return !control->standing.holding && assignment && !assignment->has_restore_case &&
           assignment->start && assignment->start->step > 0;
}

/* Otherwise the workers would be left out one by one, and the last would train alone. But a job
 * that is under way does not end for a newcomer's fault. */
static void give_up_on_link(rumor_control *control, const rumor_error *failure)
{
    pthread_mutex_lock(&control->mutex);
    bool is_newcomer = joins_running_job(control);
    if (is_newcomer && control->verdict.code == RUMOR_OK) {
        control->leaving = true;
        rumor_error_set(&control->verdict, RUMOR_DEVICE, "%s", failure->message);
    }
    pthread_mutex_unlock(&control->mutex);
    if (!is_newcomer) {
        rumor_control_fail_job(control, failure->message);
    }
}

static void notice_link(void *context)
{
    rumor_control *control = context;
    rumor_link_state link;
    rumor_link_get_state(control->seat.link, &link);
    if (link.is_hopeless) {
        give_up_on_link(control, &link.failure);
    }
    pthread_mutex_lock(&control->mutex);
    rumor_control_wake(control);
    pthread_mutex_unlock(&control->mutex);
}

static rumor_status find_addresses(rumor_control *control, const Rumor__V1__JoinResponse *joined,
                                   rumor_error *err)
{
    const char *told = control->settings.advertise;
    char found[RUMOR_ADDRESS_BYTES];
    if (!told) {
        rumor_interfaces_list(rumor_client_local_address(control->client), joined->seen_from,
                              found);
    }
    const char *host = told ? told + strspn(told, " ") : found;
    control->advertise = rumor_arena_strdup(&control->arena, told ? told : found);
    control->host = rumor_arena_printf(&control->arena, "%.*s", (int)strcspn(host, ", "), host);
    return control->advertise && control->host ? RUMOR_OK
                                               : rumor_fail_memory(err, "this worker's addresses");
}

static rumor_status take_seat(rumor_control *control, const Rumor__V1__JoinResponse *joined,
                              rumor_error *err)
{
    const rumor_settings *settings = &control->settings;
    rumor_seat *seat = &control->seat;
    (void)snprintf(control->job_id, sizeof control->job_id, "%s", joined->job_id);
    seat->rank = joined->rank;
    control->host_workers = joined->host_workers;
    seat->spec = joined->spec ? rumor_message_copy(&control->arena, joined->spec) : NULL;
    if (!seat->spec) {
        return rumor_fail_memory(err, "the job");
    }
    control->lr_scale = seat->spec->lr_scale;
    control->answered_ms = rumor_now_ms();

    RUMOR_TRY(find_addresses(control, joined, err));
    rumor_link_options link = {
        .rank = seat->rank,
        .machine = settings->machine,
        .advertise = control->advertise,
        .secret = joined->link_secret.data,
        .secret_size = joined->link_secret.len,
        /* Longer than a lease, so that a frozen peer is dropped as such and not as a bad link. */
        .timeout_ms = (int64_t)(seat->spec->timeouts->lease_seconds * 1500),
        .nccl_timeout_ms = NCCL_TIMEOUT_MS,
        .changed = notice_link,
        .context = control,
    };
    const Rumor__V1__JoinResponse *kept = rumor_message_copy(&control->arena, joined);
    if (!kept) {
        return rumor_fail_memory(err, "the job");
    }
    control->link_secret = kept->link_secret;
    RUMOR_TRY(rumor_settings_pick_device(settings, joined, &seat->device, err));
    link.device = seat->device;
    return rumor_link_create(&link, &seat->link, err);
}

static rumor_status start(rumor_control *control, rumor_arena *scratch, rumor_error *err)
{
    rumor_settings *settings = &control->settings;
    control->meter = rumor_meter_create();
    if (!control->meter) {
        return rumor_fail_memory(err, "a worker's figures");
    }
    RUMOR_TRY(rumor_settings_read(control->options, &control->arena, settings, err));
    RUMOR_TRY(rumor_client_create(settings->coordinator, settings->token, &control->client, err));
    Rumor__V1__JoinResponse *joined = NULL;
    rumor_error problem;
    rumor_status status = rumor_control_join(control, scratch, &joined, &problem);
    if (status != RUMOR_OK) {
        bool lacks_gpu = settings->why_no_gpu.code != RUMOR_OK && strstr(problem.message, "cuda");
        return lacks_gpu ? rumor_fail(err, status, "%s (%s)", problem.message,
                                      settings->why_no_gpu.message)
                         : rumor_fail(err, status, "%s", problem.message);
    }
    RUMOR_TRY(take_seat(control, joined, err));

    /* The thread starts by taking the mutex, and so sees who it is. */
    pthread_mutex_lock(&control->mutex);
    status = rumor_thread_start(&control->thread, "rumor-control", rumor_control_run, control, err);
    control->has_thread = status == RUMOR_OK;
    pthread_mutex_unlock(&control->mutex);
    return status;
}

rumor_status rumor_control_open(const rumor_worker_options *options, rumor_control **out,
                                rumor_error *err)
{
    *out = NULL;
    rumor_control *control = calloc(1, sizeof *control);
    if (!control) {
        return rumor_fail_memory(err, "a worker");
    }
    control->options = options;
    pthread_mutex_init(&control->mutex, NULL);
    rumor_cond_init(&control->changed);
    rumor__v1__standing__init(&control->standing);
    rumor__v1__figures__init(&control->figures);
    rumor__v1__result__init(&control->result);

    rumor_arena scratch = {0};
    rumor_status status = start(control, &scratch, err);
    rumor_arena_free(&scratch);
    if (status != RUMOR_OK) {
        rumor_control_close(control);
        return status;
    }
    *out = control;
    return RUMOR_OK;
}

void rumor_control_close(rumor_control *control)
{
    if (!control) {
        return;
    }
    if (control->has_thread) {
        pthread_mutex_lock(&control->mutex);
        control->closing = true;
        rumor_client_interrupt(control->client);
        rumor_control_announce(control);
        pthread_mutex_unlock(&control->mutex);
        pthread_join(control->thread, NULL);
    }
    rumor_link_destroy(control->seat.link);
    rumor_client_destroy(control->client);
    rumor_meter_destroy(control->meter);
    rumor_notes_free(&control->notes);
    rumor_notes_free(&control->turns.taken);
    rumor_notes_free(&control->turns.done);
    rumor_arena_free(&control->assignment_arena);
    rumor_arena_free(&control->layout_arena);
    rumor_arena_free(&control->arena);
    pthread_cond_destroy(&control->changed);
    pthread_mutex_destroy(&control->mutex);
    free(control);
}
