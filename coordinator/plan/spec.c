#include "coordinator/plan/spec.h"

#include <float.h>
#include <stdio.h>
#include <string.h>

#include "common/defaults.h"
#include "common/grid_message.h"
#include "common/optimizer/optimizer.h"
#include "common/placement.h"
#include "common/suggest.h"
#include "coordinator/plan/peers/peers.h"
#include "coordinator/plan/spec_parts.h"
#include "coordinator/plan/traits.h"

enum { HOUR_SECONDS = 3600, MONTH_SECONDS = 30 * 24 * HOUR_SECONDS, LARGEST_BATCH = 1 << 24 };

static rumor_status check_name(const char *name, rumor_error *err)
{
    if (!*name) {
        return rumor_fail(err, RUMOR_INVALID, "name: required");
    }
    if (!rumor_spec_is_dns_name(name, false)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "name: must be a DNS label (at most %d lower-case letters, digits and "
                          "inner hyphens), not '%s'",
                          RUMOR_MAX_NAME_LENGTH, name);
    }
    return RUMOR_OK;
}

static rumor_status normalize_size(rumor_arena *arena, Rumor__V1__JobSpec *spec, rumor_error *err)
{
    if (spec->workers == 0) {
        return rumor_fail(err, RUMOR_INVALID, "workers: required, and at least 1");
    }
    RUMOR_TRY(rumor_spec_range("workers", spec->workers, 1, RUMOR_MAX_WORKERS, err));
    RUMOR_DEFAULT_FIELD(spec, min_workers, 1);
    RUMOR_TRY(rumor_spec_range("minWorkers", spec->min_workers, 1, spec->workers, err));
    RUMOR_TRY(
        rumor_spec_ensure(arena, (void *)&spec->grid, &rumor__v1__grid_spec__descriptor, err));
    return rumor_grid_normalize(arena, spec->grid, spec->workers, err);
}

static rumor_status normalize_timeouts(rumor_arena *arena, Rumor__V1__JobSpec *spec,
                                       rumor_error *err)
{
    RUMOR_TRY(
        rumor_spec_ensure(arena, (void *)&spec->timeouts, &rumor__v1__timeouts__descriptor, err));
    Rumor__V1__Timeouts *limits = spec->timeouts;
    RUMOR_DEFAULT_FIELD(limits, lease_seconds, 5);
    RUMOR_DEFAULT_FIELD(limits, join_seconds, 600);
    RUMOR_DEFAULT_FIELD(limits, stall_seconds, 300);
    RUMOR_TRY(
        rumor_spec_range("timeouts.leaseSeconds", limits->lease_seconds, 0.1, HOUR_SECONDS, err));
    RUMOR_TRY(
        rumor_spec_range("timeouts.joinSeconds", limits->join_seconds, 0.1, MONTH_SECONDS, err));
    RUMOR_TRY(
        rumor_spec_range("timeouts.awaySeconds", limits->away_seconds, 0, MONTH_SECONDS, err));
    return rumor_spec_range("timeouts.stallSeconds", limits->stall_seconds, 0.1, MONTH_SECONDS,
                            err);
}

static rumor_status normalize_network(Rumor__V1__NetworkSpec *network, rumor_error *err)
{
    static const char *const choices[] = {"auto", "tls", "private"};
    size_t choice;
    network->routes = *network->routes ? network->routes : "auto";
    return RUMOR_CHOOSE("network.routes", "choice", network->routes, choices, &choice, err);
}

/* Each in-edge costs its node a copy of the model. */
static rumor_status check_in_edges(const Rumor__V1__TopologySpec *topology, uint32_t nodes,
                                   rumor_error *err)
{
    rumor_arena scratch = {0};
    rumor_schedule *schedule = NULL;
    rumor_status status = rumor_schedule_create(&scratch, topology, NULL, nodes, &schedule, err);
    uint32_t most = status == RUMOR_OK ? rumor_schedule_most_receives(schedule) : 0;
    rumor_arena_free(&scratch);
    if (most > RUMOR_MAX_IN_EDGES) {
        return rumor_fail(err, RUMOR_INVALID,
                          "topology: a node would receive %u models in one round, and the limit is "
                          "%d; use fewer peers, the graph `exact`, or the algorithm `%s`",
                          most, RUMOR_MAX_IN_EDGES,
                          rumor_traits_suggest(RUMOR_ABILITY_MEAN_OF_MODELS));
    }
    return status;
}

static rumor_status normalize_topology(rumor_arena *arena, Rumor__V1__JobSpec *spec, bool must_fit,
                                       rumor_error *err)
{
    RUMOR_TRY(rumor_spec_ensure(arena, (void *)&spec->topology,
                                &rumor__v1__topology_spec__descriptor, err));
    RUMOR_TRY(rumor_topology_normalize(arena, spec->topology, err));
    uint32_t group_size = spec->sync->group->size;
    uint32_t nodes = rumor_axis_size(spec->grid, "data") / group_size;
    rumor_error problem;
    rumor_status status =
        must_fit ? rumor_topology_check(spec->topology, nodes, &problem) : RUMOR_OK;
    if (status != RUMOR_OK && nodes != spec->workers) {
        return rumor_fail(err, status, "%s (a node here is %u workers)", problem.message,
                          spec->workers / nodes);
    }
    if (status != RUMOR_OK) {
        return rumor_fail(err, status, "%s", problem.message);
    }
    bool uses_graph =
        rumor_sync_is_auto(spec->sync) || rumor_traits_of(spec->sync->algorithm)->uses_graph;
    return uses_graph ? check_in_edges(spec->topology, nodes, err) : RUMOR_OK;
}

static rumor_status normalize_optimizer(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                        rumor_error *err)
{
    Rumor__V1__OptimizerSpec *optimizer = spec->optimizer;
    RUMOR_TRY(rumor_optimizer_normalize(arena, optimizer, err));
    if (spec->model && strcmp(optimizer->kind, "none") == 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "optimizer.kind: `none` leaves the update to your own loop; a declared "
                          "model needs a kind such as `adamw`");
    }
    for (size_t i = 0; i < optimizer->n_overrides; i++) {
        if (!optimizer->overrides[i]->group) {
            continue;
        }
        char path[64];
        snprintf(path, sizeof path, "optimizer.overrides[%zu].group", i);
        if (!rumor_sync_is_auto(spec->sync) && !rumor_traits_of(spec->sync->algorithm)->lock_step) {
            return rumor_fail(err, RUMOR_INVALID,
                              "%s: `%s` averages whole models over all replicas; use the algorithm "
                              "`%s`, or sync.group",
                              path, spec->sync->algorithm,
                              rumor_traits_suggest(RUMOR_ABILITY_LOCK_STEP));
        }
        RUMOR_TRY(rumor_spec_check_group(path, optimizer->overrides[i]->group, spec, err));
    }
    return RUMOR_OK;
}

/* Whether the model needs y is for the planner to say. */
static rumor_status check_files(const char *x_path, const char *y_path,
                                const Rumor__V1__DataFiles *files, rumor_error *err)
{
    RUMOR_TRY(rumor_spec_absolute(x_path, files->x, err));
    return *files->y ? rumor_spec_absolute(y_path, files->y, err) : RUMOR_OK;
}

static rumor_status normalize_data(Rumor__V1__DataSpec *data, rumor_error *err)
{
    if (!data->train) {
        return rumor_fail(err, RUMOR_INVALID, "data.train: required, with the files x and y");
    }
    RUMOR_TRY(check_files("data.train.x", "data.train.y", data->train, err));
    RUMOR_TRY(data->test ? check_files("data.test.x", "data.test.y", data->test, err) : RUMOR_OK);
    RUMOR_DEFAULT_FIELD(data, scale, 1);
    RUMOR_DEFAULT_FIELD(data, shuffle, true);
    RUMOR_TRY(rumor_spec_range("data.features", data->features, 0, INT32_MAX, err));
    return rumor_spec_range("data.scale", data->scale, -FLT_MAX, FLT_MAX, err);
}

static rumor_status normalize_train(Rumor__V1__TrainSpec *train, bool declared, rumor_error *err)
{
    RUMOR_DEFAULT_FIELD(train, micro_batches, 1);
    if (declared && (train->steps == 0 || train->batch == 0)) {
        return rumor_fail(err, RUMOR_INVALID, "train.%s: required, and at least 1",
                          train->steps == 0 ? "steps" : "batch");
    }
    RUMOR_TRY(rumor_spec_range("train.steps", train->steps, 0, INT32_MAX, err));
    RUMOR_TRY(rumor_spec_range("train.batch", train->batch, 0, LARGEST_BATCH, err));
    return rumor_spec_range("train.microBatches", train->micro_batches, 1,
                            train->batch ? train->batch : LARGEST_BATCH, err);
}

static rumor_status check_model(const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    if (spec->model->n_ops > RUMOR_MAX_JOB_OPERATORS) {
        return rumor_fail(err, RUMOR_INVALID, "model.ops: %zu operators, and the limit is %d",
                          spec->model->n_ops, RUMOR_MAX_JOB_OPERATORS);
    }
    if (!spec->data) {
        return rumor_fail(err, RUMOR_INVALID, "data: required with `model`, as {train: {x, y}}");
    }
    if (!spec->train) {
        return rumor_fail(err, RUMOR_INVALID, "train: required with `model`, as {steps, batch}");
    }
    return *spec->model->init ? rumor_spec_absolute("model.init", spec->model->init, err)
                              : RUMOR_OK;
}

/* A job without a model may still carry these, for its own loop to read. */
static rumor_status normalize_training(rumor_arena *arena, Rumor__V1__JobSpec *spec,
                                       rumor_error *err)
{
    if (spec->model) {
        RUMOR_TRY(check_model(spec, err));
        RUMOR_TRY(rumor_spec_ensure(arena, (void *)&spec->optimizer,
                                    &rumor__v1__optimizer_spec__descriptor, err));
    }
    RUMOR_TRY(spec->optimizer ? normalize_optimizer(arena, spec, err) : RUMOR_OK);
    RUMOR_TRY(spec->data ? normalize_data(spec->data, err) : RUMOR_OK);
    RUMOR_TRY(spec->train ? normalize_train(spec->train, spec->model, err) : RUMOR_OK);
    RUMOR_DEFAULT_FIELD(spec, lr_scale, 1);
    return rumor_spec_range("lrScale", spec->lr_scale, 0, 1e6, err);
}

static rumor_status normalize(rumor_arena *arena, Rumor__V1__JobSpec *spec, bool topology_must_fit,
                              rumor_error *err)
{
    static const char *const devices[] = {"auto", "cpu", "cuda"};
    RUMOR_TRY(check_name(spec->name, err));
    RUMOR_TRY(normalize_size(arena, spec, err));
    size_t device;
    spec->device = *spec->device ? spec->device : "auto";
    RUMOR_TRY(RUMOR_CHOOSE("device", "device", spec->device, devices, &device, err));
    RUMOR_TRY(rumor_spec_check_launch(spec, err));
    RUMOR_TRY(rumor_spec_normalize_sync(arena, spec, err));
    RUMOR_TRY(normalize_topology(arena, spec, topology_must_fit, err));
    RUMOR_TRY(normalize_timeouts(arena, spec, err));
    RUMOR_TRY(spec->network ? normalize_network(spec->network, err) : RUMOR_OK);
    if (spec->checkpoint && !*spec->output) {
        return rumor_fail(err, RUMOR_INVALID,
                          "checkpoint: needs `output`, the folder that checkpoints go to");
    }
    RUMOR_TRY(*spec->output ? rumor_spec_absolute("output", spec->output, err) : RUMOR_OK);
    return normalize_training(arena, spec, err);
}

rumor_status rumor_spec_normalize(rumor_arena *arena, Rumor__V1__JobSpec *spec, rumor_error *err)
{
    RUMOR_TRY(normalize(arena, spec, true, err));
    /* Only for a new job: one that runs can still be changed, wherever its output is. */
    return rumor_spec_check_output_volume(arena, spec, err);
}

/* Only with `data` first do the ranks that stay keep their places. */
static rumor_status resize(Rumor__V1__JobSpec *spec, uint32_t workers, uint32_t replicas_together,
                           rumor_error *err)
{
    if (strcmp(spec->grid->axes[0], "data") != 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "workers: can change only where `data` is the grid's first axis, and "
                          "here that is `%s`; resume a new job from a checkpoint instead",
                          spec->grid->axes[0]);
    }
    uint32_t shards = rumor_shard_count(spec->grid);
    uint32_t unit = shards * replicas_together;
    RUMOR_TRY(rumor_spec_range("workers", workers, 1, RUMOR_MAX_WORKERS, err));
    if (workers < spec->min_workers) {
        return rumor_fail(err, RUMOR_INVALID, "workers: %u is below the job's minWorkers, %u",
                          workers, spec->min_workers);
    }
    if (workers % unit != 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "workers: must be a multiple of %u, to keep replicas and groups whole",
                          unit);
    }
    spec->workers = workers;
    spec->grid->dims[0] = workers / shards;
    return RUMOR_OK;
}

rumor_status rumor_spec_update(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                               const Rumor__V1__UpdateJobRequest *changes, Rumor__V1__JobSpec **out,
                               rumor_error *err)
{
    Rumor__V1__JobSpec sketch = *spec;
    sketch.topology = changes->topology ? changes->topology : spec->topology;
    sketch.sync = changes->sync ? changes->sync : spec->sync;
    Rumor__V1__JobSpec *copy = rumor_message_copy(arena, &sketch);
    if (!copy) {
        return rumor_fail_memory(err, "the job");
    }
    if (changes->sync) {
        copy->sync->algorithm =
            rumor_spec_is_blank(copy->sync) ? RUMOR_AUTO : copy->sync->algorithm;
    }
    if (changes->has_lr_scale_case) {
        RUMOR_SET_FIELD(copy, lr_scale, changes->lr_scale);
    }
    if (changes->has_workers_case && changes->workers != spec->workers) {
        const Rumor__V1__GroupSpec *group = spec->sync->group;
        RUMOR_TRY(
            resize(copy, changes->workers, changes->sync ? 1 : group->size * group->stride, err));
    }
    RUMOR_TRY(normalize(arena, copy, changes->topology != NULL, err));
    *out = copy;
    return RUMOR_OK;
}
