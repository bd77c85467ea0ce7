/* Opening and closing a worker, and the calls that only look at it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/methods.h"
#include "common/sized.h"
#include "proto/json.h"
#include "worker/session/declared.h"
#include "worker/session/internal.h"

enum { CONNECT_SECONDS = 600 };

void rumor_worker_options_init(rumor_worker_options *options)
{
    *options = (rumor_worker_options){
        .size = sizeof *options, .rank = -1, .connect_seconds = CONNECT_SECONDS};
}

static rumor_status start(rumor_worker *worker, rumor_error *err)
{
    RUMOR_TRY(rumor_control_open(&worker->options, &worker->control, err));
    const rumor_seat *seat = worker->seat = rumor_control_seat(worker->control);
    worker->device = seat->device;
    worker->channel = rumor_channel_create(worker->control);
    worker->world = rumor_world_create(worker->control, &worker->options,
                                       rumor_session_serve_in_meeting, worker);
    worker->job_json = rumor_json_print(seat->spec, false);
    if (!worker->channel || !worker->world || !worker->job_json) {
        return rumor_fail_memory(err, "a worker");
    }
    RUMOR_TRY(rumor_session_read_sync(worker, seat->spec->sync, err));
    return rumor_session_take_place(worker, err);
}

static void destroy(rumor_worker *worker)
{
    rumor_world_detach(worker->world);
    rumor_session_dismantle(worker);
    rumor_channel_destroy(worker->channel);
    rumor_session_free_grids(worker);
    rumor_arena_free(&worker->arena);
    free(worker->job_json);
    free(worker->facts);
    free(worker);
}

rumor_status rumor_worker_open(const rumor_worker_options *options, rumor_worker **out,
                               rumor_error *err)
{
    *out = NULL;
    rumor_worker *worker = calloc(1, sizeof *worker);
    if (!worker) {
        return rumor_fail_memory(err, "a worker");
    }
    worker->pid = getpid();
    rumor_worker_options_init(&worker->options);
    rumor_status status = options ? rumor_sized_read(&worker->options, sizeof worker->options,
                                                     options, "rumor_worker_options", err)
                                  : RUMOR_OK;
    if (worker->options.connect_seconds == 0) {
        worker->options.connect_seconds = CONNECT_SECONDS;
    }
    if (status == RUMOR_OK) {
        status = start(worker, err);
    }
    if (status != RUMOR_OK) {
        destroy(worker);
        return status;
    }
    *out = worker;
    return RUMOR_OK;
}

void rumor_worker_close(rumor_worker *worker)
{
    if (!worker || worker->pid != getpid()) {
        return;
    }
    rumor_control_set_in_library(worker->control, true);
    rumor_session_depart(worker);
    destroy(worker);
}

rumor_status rumor_world_open(rumor_worker *worker, rumor_world **out, rumor_error *err)
{
    *out = NULL;
    RUMOR_TRY(rumor_world_start(worker->world, err));
    rumor_channel_stop_short_of_others(worker->channel);
    *out = worker->world;
    return RUMOR_OK;
}

const char *rumor_worker_device(const rumor_worker *worker)
{
    return worker->device.name;
}

const char *rumor_worker_job(const rumor_worker *worker)
{
    return worker->job_json;
}

const Rumor__V1__JobSpec *rumor_worker_spec(const rumor_worker *worker)
{
    return worker->seat->spec;
}

void rumor_worker_get_info(const rumor_worker *worker, rumor_worker_info *info)
{
    const rumor_origin *origin = &worker->origin;
    rumor_progress progress = rumor_channel_progress(worker->channel);
    rumor_holding_view holding =
        worker->recovery ? rumor_recovery_look(worker->recovery) : (rumor_holding_view){0};
    const rumor_traits *traits = worker->sync.traits;
    rumor_accord accord = rumor_channel_agreed(worker->channel);
    rumor_pending_update pending =
        worker->stepper ? rumor_stepper_pending(worker->stepper) : (rumor_pending_update){0};
    rumor_worker_info known = {
        .size = info->size,
        .rank = origin->rank,
        .workers = origin->replicas * origin->shards,
        .live = origin->live,
        .replica = origin->replica,
        .replicas = origin->replicas,
        .epoch = rumor_channel_epoch(worker->channel),
        .step = progress.step,
        .round = progress.round,
        .is_leader = origin->is_leader,
        .is_first = rumor_control_look(worker->control).is_first,
        .heals = holding.heals,
        .host_workers = rumor_control_host_workers(worker->control),
        .resumes = holding.resumes,
        .host_index = rumor_control_host_index(worker->control),
        .lr_scale = worker->stepper ? rumor_stepper_rate_scale(worker->stepper)
                                    : worker->seat->spec->lr_scale,
        .batches = holding.batches,
        .has_stopped = accord.stops_training != 0,
        .notes_revision = rumor_control_look(worker->control).notes_revision,
        .agreed_revision = (uint32_t)-accord.negated_notes_revision,
        .gradient_norm = pending.gradient_norm,
        .substep = pending.substep,
        .lock_step = traits->lock_step,
        .uses_graph = traits->uses_graph,
        .shares_gradients = worker->sync.shares_gradients,
        .runs_ahead = worker->sync.staleness > 1,
        .overlaps_backward =
            worker->stepper && rumor_gradients_overlap(rumor_stepper_gradients(worker->stepper)),
    };
    memcpy(info, &known, RUMOR_MIN(info->size, sizeof known));
}

int rumor_worker_is_interrupted(const rumor_worker *worker)
{
    return worker->phase == RUMOR_AWAY ||
           rumor_control_look(worker->control).up_epoch != rumor_channel_epoch(worker->channel);
}

void rumor_worker_request_stop(rumor_worker *worker)
{
    rumor_control_request_stop(worker->control);
}

void rumor_worker_fail(rumor_worker *worker, const char *reason)
{
    rumor_control_fail_job(worker->control, reason);
}

void rumor_worker_expect(rumor_worker *worker, uint32_t total_steps, uint32_t batch)
{
    rumor_channel_expect(worker->channel, total_steps);
    rumor_meter_expect(rumor_control_meter(worker->control), total_steps, batch);
}

rumor_status rumor_worker_log(rumor_worker *worker, const char *name, double value,
                              rumor_error *err)
{
    return rumor_meter_add_value(rumor_control_meter(worker->control), name ? name : "", value,
                                 err);
}

void rumor_worker_compare_start(rumor_worker *worker, uint64_t batches_hash,
                                uint64_t gradients_hash)
{
    rumor_control_set_hashes(worker->control, batches_hash, gradients_hash);
}
