/* The public calls that train: they check their moment, stop the stall clock, and remember the end.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/sized.h"
#include "common/suggest.h"
#include "worker/declared.h"
#include "worker/sync/worker.h"

typedef enum { ANY_TIME, BEFORE_JOINING, ONCE_JOINED } moment;

static rumor_status begin_call(rumor_worker *worker, moment when, rumor_error *err)
{
    if (worker->pid != getpid()) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "a forked process cannot use its parent's worker");
    }
    if (worker->end.code != RUMOR_OK) {
        return rumor_fail(err, worker->end.code, "%s", worker->end.message);
    }
    if (when != ANY_TIME && (when == ONCE_JOINED) != (worker->state.optimizer != NULL)) {
        return rumor_fail(err, RUMOR_PRECONDITION, "this worker has %s joined",
                          when == ONCE_JOINED ? "not yet" : "already");
    }
    worker->call_depth++;
    rumor_control_set_in_library(worker->control, true);
    return RUMOR_OK;
}

/* The same for a call that works on the caller's stream. */
static rumor_status begin_work(rumor_worker *worker, moment when, void *stream, rumor_error *err)
{
    RUMOR_TRY(begin_call(worker, when, err));
    worker->stream = stream;
    return RUMOR_OK;
}

/* A failure leaves the state in doubt, so the worker goes no further. */
static rumor_status end_call(rumor_worker *worker, rumor_status status, const rumor_error *problem,
                             rumor_error *err)
{
    bool ends = status != RUMOR_OK && status != RUMOR_INTERRUPTED;
    if (ends) {
        rumor_error_set(&worker->end, status, "%s", problem->message);
    }
    if (worker->call_depth == 1 && worker->end.code != RUMOR_OK) {
        rumor_leaving_depart(worker);
    }
    if (--worker->call_depth == 0) {
        rumor_control_set_in_library(worker->control, false);
    }
    if (ends) {
        return rumor_fail(err, worker->end.code, "%s", worker->end.message);
    }
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail(err, status, "%s", problem->message);
}

static rumor_status load_first_model(rumor_worker *worker, void *stream, rumor_error *err)
{
    const Rumor__V1__ModelSpec *model = worker->seat->spec->model;
    if (!model) {
        return RUMOR_OK;
    }
    if (!*model->init) {
        return rumor_facts_add(worker, (rumor_fact){.name = "model.init", .value = "none"}, err);
    }
    rumor_safetensors file = {0};
    const rumor_safetensors *image = &file;
    rumor_status status = rumor_safetensors_open(model->init, &file, err);
    if (status == RUMOR_OK) {
        rumor_scope tensors = {.kind = RUMOR_SCOPE_MODEL};
        status = rumor_state_load(&worker->state, tensors, &image, 1, stream, err);
        if (status != RUMOR_OK) {
            rumor_error_prefix(err, "%s", model->init);
        }
    }
    if (status == RUMOR_OK) {
        char hash[40];
        (void)snprintf(hash, sizeof hash, "the file of hash %016" PRIx64,
                       XXH3_64bits(file.bytes, file.size));
        status = rumor_facts_add(worker, (rumor_fact){.name = "model.init", .value = hash}, err);
    }
    rumor_safetensors_free(&file);
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail_within(err, status, "model.init");
}

static rumor_status check_optimizer(const rumor_worker *worker, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->state.layout;
    if (strcmp(layout->device.name, worker->device.name) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "the tensors are on %s, but this worker runs on %s",
                          layout->device.name, worker->device.name);
    }
    for (size_t i = 0; i < layout->own_group_count; i++) {
        const Rumor__V1__GroupSpec *group = layout->own_groups[i];
        if (worker->method.algorithm != RUMOR_ALLREDUCE ||
            worker->origin.replicas % ((uint64_t)group->size * group->stride) != 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "an override's group needs sync.algorithm 'allreduce', and its size "
                              "times its stride must divide the %u replicas",
                              worker->origin.replicas);
        }
    }
    return RUMOR_OK;
}

static rumor_status prepare(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_optimizer *optimizer = worker->state.optimizer;
    RUMOR_TRY(check_optimizer(worker, err));
    rumor_status status = load_first_model(worker, stream, err);
    if (status != RUMOR_OK) {
        rumor_control_fail_job(worker->control, err->message);
        return status;
    }
    RUMOR_TRY(rumor_saving_begin(worker, err));
    if (worker->method.outer_every > 0) {
        RUMOR_TRY(rumor_engine_add_outer(optimizer, err));
        RUMOR_TRY(rumor_engine_export(optimizer, rumor_engine_anchor(optimizer), 1, stream, err));
    }
    RUMOR_TRY(rumor_final_mean_reserve(worker, err));
    RUMOR_TRY(rumor_buffers_prepare(worker, err));
    return rumor_gradients_prepare(worker, err);
}

static rumor_status join(rumor_worker *worker, rumor_optimizer *optimizer, const rumor_hooks *hooks,
                         void *stream, rumor_error *err)
{
    if (!optimizer) {
        return rumor_fail(err, RUMOR_INVALID, "joining needs an optimizer");
    }
    rumor_state *state = &worker->state;
    state->optimizer = optimizer;
    state->layout = rumor_engine_describe(optimizer);
    state->device = &worker->device;
    state->replica = worker->origin.replica;
    state->stretch.replicas = worker->origin.replicas;
    state->weight = 1;
    if (hooks) {
        RUMOR_TRY(rumor_sized_read_grown(&state->hooks, sizeof *hooks,
                                         offsetof(rumor_hooks, save_own), hooks, "rumor_hooks",
                                         err));
    }
    if (strcmp(worker->state.layout->kind, "none") != 0) {
        worker->state.hooks.update = NULL;
        worker->state.hooks.add_gradient = NULL;
    }
    RUMOR_TRY(prepare(worker, stream, err));

    worker->warming_up = worker->state.hooks.slow_first_step && !worker->method.is_sharded;
    rumor_arena arena = {0};
    const Rumor__V1__Layout *layout = rumor_facts_describe(worker, &arena);
    rumor_status status =
        layout ? rumor_control_declare(worker->control, layout, worker->warming_up, err)
               : rumor_fail_memory(err, "the model's layout");
    rumor_arena_free(&arena);
    RUMOR_TRY(status);
    rumor_control_set_activity(worker->control, RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING);
    return rumor_epoch_await(worker, stream, err);
}

rumor_status rumor_worker_join(rumor_worker *worker, rumor_optimizer *optimizer,
                               const rumor_hooks *hooks, void *stream, rumor_error *err)
{
    RUMOR_TRY(begin_work(worker, BEFORE_JOINING, stream, err));
    rumor_error problem = {0};
    return end_call(worker, join(worker, optimizer, hooks, stream, &problem), &problem, err);
}

static void come_back(rumor_worker *worker)
{
    if (worker->is_away) {
        worker->is_away = false;
        rumor_control_set_activity(worker->control, RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING);
    }
}

rumor_status rumor_worker_next(rumor_worker *worker, void *stream, uint32_t *step, rumor_error *err)
{
    RUMOR_TRY(begin_work(worker, ONCE_JOINED, stream, err));
    come_back(worker);
    if (worker->in_step) {
        rumor_engine_discard(worker->state.optimizer);
    }
    rumor_error problem = {0};
    rumor_status status = rumor_step_begin(worker, stream, &problem);
    worker->in_step = status == RUMOR_OK;
    if (step) {
        *step = worker->state.progress.step;
    }
    return end_call(worker, status, &problem, err);
}

rumor_status rumor_worker_step(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(begin_work(worker, ONCE_JOINED, stream, err));
    come_back(worker);
    rumor_error problem = {0};
    return end_call(worker, rumor_step_take(worker, stream, &problem), &problem, err);
}

rumor_status rumor_worker_finish(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(begin_work(worker, ONCE_JOINED, stream, err));
    come_back(worker);
    rumor_error problem = {0};
    RUMOR_TRY(end_call(worker, rumor_finish_serve(worker, stream, &problem), &problem, err));
    rumor_error_set(&worker->end, RUMOR_ENDED, "this worker has finished");
    return RUMOR_OK;
}

rumor_status rumor_worker_away(rumor_worker *worker, rumor_error *err)
{
    RUMOR_TRY(begin_call(worker, ONCE_JOINED, err));
    worker->is_away = true;
    worker->in_step = false;
    /* Steps from the model that it left with would be thrown away. */
    worker->solo_steps_left = 0;
    rumor_control_set_activity(worker->control, RUMOR__V1__ACTIVITY__ACTIVITY_AWAY);
    return end_call(worker, RUMOR_OK, NULL, err);
}

rumor_status rumor_worker_back(rumor_worker *worker, void *stream, rumor_error *err)
{
    RUMOR_TRY(begin_work(worker, ONCE_JOINED, stream, err));
    come_back(worker);
    rumor_error problem = {0};
    return end_call(worker, rumor_epoch_await(worker, stream, &problem), &problem, err);
}

static rumor_status reduce_along(rumor_worker *worker, size_t axis, const rumor_reduce_part *part,
                                 void *stream, uint32_t *ranks, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = worker->epoch.assignment;
    worker->calls_collectives = true;
    if (rumor_epoch_is_visiting(worker)) {
        *ranks = 1;
        return RUMOR_OK;
    }
    if (!worker->epoch.is_ready || !assignment->mixes) {
        return rumor_sync_interrupt(worker, err);
    }
    *ranks = assignment->axes[axis]->size;
    return rumor_sync_reduce(worker, assignment->axes[axis], part, 1, stream, err);
}

rumor_status rumor_worker_allreduce(rumor_worker *worker, const char *axis, float *values,
                                    size_t count, void *stream, uint32_t *ranks, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = worker->seat->spec->grid;
    size_t position = 0;
    RUMOR_TRY(rumor_choose("all-reduce", "axis", axis ? axis : "", (const void *)grid->axes,
                           grid->n_axes, sizeof(char *), &position, err));
    if (worker->method.staleness > 1 && strcmp(grid->axes[position], "data") == 0) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "at a staleness above 1 replicas skip steps, so they cannot all-reduce");
    }
    if (worker->is_away) {
        return rumor_fail(err, RUMOR_PRECONDITION, "a worker that is away cannot all-reduce");
    }
    RUMOR_TRY(begin_call(worker, ONCE_JOINED, err));
    rumor_error problem = {0};
    rumor_reduce_part part = {.reduction = RUMOR_SUM_FLOATS, .count = count};
    part.data = values;
    uint32_t members = 0;
    rumor_status status = reduce_along(worker, position, &part, stream, &members, &problem);
    if (ranks) {
        *ranks = members;
    }
    return end_call(worker, status, &problem, err);
}

static rumor_status fetch_plan(rumor_worker *worker, uint32_t features, rumor_arena *arena,
                               Rumor__V1__RankPlan **plan, rumor_error *err)
{
    Rumor__V1__GetTasksResponse *tasks = NULL;
    RUMOR_TRY(rumor_control_fetch_plan(worker->control, features, arena, &tasks, err));
    *plan = tasks->plan;
    for (size_t i = 0; i < tasks->n_graph; i++) {
        rumor_fact fact = {tasks->graph[i]->name, tasks->graph[i]->value, .is_the_jobs = true};
        RUMOR_TRY(rumor_facts_add(worker, fact, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_worker_fetch_plan(rumor_worker *worker, uint32_t features, rumor_arena *arena,
                                     Rumor__V1__RankPlan **plan, rumor_error *err)
{
    RUMOR_TRY(begin_call(worker, ANY_TIME, err));
    rumor_error problem = {0};
    rumor_status status = fetch_plan(worker, features, arena, plan, &problem);
    return end_call(worker, status, &problem, err);
}

rumor_status rumor_worker_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                               void *stream, rumor_ticket *ticket, rumor_error *err)
{
    rumor_status status = rumor_link_post(worker->seat->link, worker->epoch.number, transfers,
                                          count, stream, ticket, err);
    return rumor_sync_checked(worker, status, err);
}

rumor_status rumor_worker_confirm(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (worker->device.is_host || !worker->method.is_sharded) {
        return RUMOR_OK;
    }
    RUMOR_TRY(begin_call(worker, ONCE_JOINED, err));
    rumor_error problem = {0};
    double nothing = 0;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &nothing, 1};
    rumor_status status =
        rumor_sync_reduce(worker, worker->epoch.assignment->replica, &part, 1, stream, &problem);
    return end_call(worker, status, &problem, err);
}

rumor_status rumor_worker_pool_alarms(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (!worker->method.is_sharded) {
        return RUMOR_OK;
    }
    RUMOR_TRY(begin_call(worker, ONCE_JOINED, err));
    rumor_error problem = {0};
    double alarm = rumor_control_look(worker->control).refusals != worker->heeded_refusals;
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &alarm, 1};
    rumor_status status =
        rumor_sync_reduce(worker, worker->epoch.assignment->replica, &part, 1, stream, &problem);
    worker->pools_alarms = true;
    worker->is_alarmed = status == RUMOR_OK && alarm > 0;
    return end_call(worker, status, &problem, err);
}

rumor_status rumor_worker_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err)
{
    RUMOR_TRY(begin_call(worker, ONCE_JOINED, err));
    rumor_error problem = {0};
    return end_call(worker, rumor_sync_wait(worker, ticket, &problem), &problem, err);
}
