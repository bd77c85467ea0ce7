/* Opening and closing a worker, and the calls that only look at it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/placement.h"
#include "common/sized.h"
#include "proto/json.h"
#include "worker/declared.h"
#include "worker/sync/worker.h"

enum { CONNECT_SECONDS = 600 };

void rumor_worker_options_init(rumor_worker_options *options)
{
    *options = (rumor_worker_options){
        .size = sizeof *options, .rank = -1, .connect_seconds = CONNECT_SECONDS};
}

static rumor_status read_method(const rumor_seat *seat, rumor_method *method, rumor_error *err)
{
    const Rumor__V1__JobSpec *spec = seat->spec;
    const Rumor__V1__SyncSpec *sync = spec->sync;
    if (strcmp(sync->algorithm, "allreduce") == 0) {
        method->algorithm = RUMOR_ALLREDUCE;
    } else if (strcmp(sync->algorithm, "average") == 0) {
        method->algorithm = RUMOR_AVERAGE;
    } else if (strcmp(sync->algorithm, "gossip") != 0) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED, "this worker does not know the algorithm '%s'",
                          sync->algorithm);
    }
    method->every = sync->every;
    method->staleness = sync->staleness;
    method->shares_gradients = method->algorithm == RUMOR_ALLREDUCE || sync->group->size > 1;
    method->is_sharded = rumor_shard_count(spec->grid) > 1;
    method->needs_peers = method->shares_gradients || method->is_sharded;
    method->counts_replicated = rumor_axis_index(spec->grid, "model", seat->rank) == 0;
    if (sync->outer) {
        method->outer_every = sync->outer->every;
        method->outer = (rumor_outer){.nesterov = strcmp(sync->outer->kind, "nesterov") == 0,
                                      .momentum = sync->outer->momentum,
                                      .lr = sync->outer->lr};
    }
    return rumor_dtype_parse("sync.wire", sync->wire, &method->wire, err);
}

static rumor_status find_origin(rumor_worker *worker, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = worker->seat->spec->grid;
    uint32_t rank = worker->seat->rank;
    const char *sharding = "";
    for (size_t i = 0; sharding && i < grid->n_axes; i++) {
        if (grid->dims[i] > 1 && strcmp(grid->axes[i], "data") != 0) {
            sharding = rumor_arena_printf(&worker->arena, "%s%s%s=%u", sharding,
                                          *sharding ? "," : "", grid->axes[i], grid->dims[i]);
        }
    }
    worker->origin = (rumor_origin){.rank = rank,
                                    .replica = rumor_axis_index(grid, "data", rank),
                                    .shard = rumor_shard_of(grid, rank),
                                    .shards = rumor_shard_count(grid),
                                    .sharding = sharding};
    return sharding ? rumor_epoch_adopt_grid(worker, grid, err)
                    : rumor_fail_memory(err, "the grid");
}

static rumor_status start(rumor_worker *worker, rumor_error *err)
{
    RUMOR_TRY(rumor_control_open(&worker->options, &worker->control, err));
    worker->seat = rumor_control_seat(worker->control);
    worker->meter = rumor_control_meter(worker->control);
    worker->device = worker->seat->device;
    const Rumor__V1__JobSpec *spec = worker->seat->spec;
    worker->lr_scale = spec->lr_scale;
    worker->job_json = rumor_json_print(spec, false);
    if (!worker->job_json) {
        return rumor_fail_memory(err, "the job's text");
    }
    RUMOR_TRY(read_method(worker->seat, &worker->method, err));
    return find_origin(worker, err);
}

static void destroy(rumor_worker *worker)
{
    rumor_saving_free(worker);
    /* Before the buffers, which the link may still be using. */
    rumor_control_close(worker->control);
    if (worker->device.ops) {
        rumor_gossip_free(worker);
        rumor_buffers_free(worker);
        worker->device.ops->release(&worker->device, worker->finish.reserve);
        worker->device.ops->release(&worker->device, worker->flat);
        worker->device.ops->release(&worker->device, worker->finish.model);
    }
    for (rumor_grid_version *version = worker->grids; version; version = version->older) {
        rumor_grid_destroy(version->grid);
    }
    free(worker->job_json);
    rumor_arena_free(&worker->epoch.arena);
    rumor_arena_free(&worker->arena);
    free(worker->state.facts);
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
    rumor_leaving_depart(worker);
    /* A thread that is stuck on a dead disk still uses the worker. */
    if (rumor_saving_flush(worker, NULL) == RUMOR_OK) {
        destroy(worker);
    }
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

const rumor_grid *rumor_worker_grid(const rumor_worker *worker)
{
    return worker->grids->grid;
}

void rumor_worker_get_info(const rumor_worker *worker, rumor_worker_info *info)
{
    const rumor_origin *origin = &worker->origin;
    rumor_worker_info known = {
        .size = info->size,
        .rank = origin->rank,
        .workers = origin->replicas * origin->shards,
        .live = origin->live,
        .replica = origin->replica,
        .replicas = origin->replicas,
        .epoch = worker->epoch.number,
        .step = worker->state.progress.step,
        .round = worker->state.progress.round,
        .is_leader = worker->is_leader,
        .heals = worker->heals,
        .host_workers = rumor_control_host_workers(worker->control),
        .resumes = worker->resumes,
        .host_index = rumor_control_host_index(worker->control),
        .lr_scale = worker->lr_scale,
        .batches = rumor_stretch_batches(&worker->state.stretch, worker->state.progress.step),
    };
    memcpy(info, &known, RUMOR_MIN(info->size, sizeof known));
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
    rumor_meter_expect(worker->meter, total_steps, batch);
}

rumor_status rumor_worker_log(rumor_worker *worker, const char *name, double value,
                              rumor_error *err)
{
    return rumor_meter_add_value(worker->meter, name ? name : "", value, err);
}

void rumor_worker_compare_start(rumor_worker *worker, uint64_t batches_hash,
                                uint64_t gradients_hash)
{
    rumor_control_set_hashes(worker->control, batches_hash, gradients_hash);
}
