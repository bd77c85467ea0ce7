/* Entering the job with a model: putting a worker's parts together, and taking them apart again. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "common/sized.h"
#include "worker/feed/donor.h"
#include "worker/session/internal.h"
#include "worker/state/model_file.h"

static rumor_status check_optimizer(const rumor_worker *worker, rumor_error *err)
{
    const rumor_engine_layout *layout = worker->kit.layout;
    if (strcmp(layout->device.name, worker->device.name) != 0) {
        return rumor_fail(err, RUMOR_INVALID, "the tensors are on %s, but this worker runs on %s",
                          layout->device.name, worker->device.name);
    }
    for (size_t i = 0; i < layout->own_group_count; i++) {
        const Rumor__V1__GroupSpec *group = layout->own_groups[i];
        if (!worker->sync.traits->lock_step ||
            worker->origin.replicas % ((uint64_t)group->size * group->stride) != 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "an override's group needs sync.algorithm 'allreduce', and its size "
                              "times its stride must divide the %u replicas",
                              worker->origin.replicas);
        }
    }
    return RUMOR_OK;
}

static bool is_the_outputs_model(const rumor_worker *worker, const char *path)
{
    const char *output = worker->seat->spec->output;
    char model[PATH_MAX];
    struct stat given;
    struct stat ours;
    return *output && rumor_path_print(model, NULL, "%s/" RUMOR_MODEL_FILE, output) == RUMOR_OK &&
           stat(path, &given) == 0 && stat(model, &ours) == 0 && given.st_dev == ours.st_dev &&
           given.st_ino == ours.st_ino;
}

static rumor_status load_model_file(rumor_worker *worker, const char *path, void *stream,
                                    rumor_error *err)
{
    rumor_safetensors file = {0};
    RUMOR_TRY(rumor_safetensors_open(path, &file, err));
    const rumor_safetensors *image = &file;
    rumor_state state = {.optimizer = worker->kit.optimizer,
                         .layout = worker->kit.layout,
                         .device = &worker->device,
                         .replica = worker->origin.replica};
    rumor_status status =
        rumor_state_load(&state, (rumor_scope){.kind = RUMOR_SCOPE_MODEL}, &image, 1, stream, err);
    char hash[40];
    (void)snprintf(hash, sizeof hash, "the file of hash %016" PRIx64,
                   XXH3_64bits(file.bytes, file.size));
    rumor_safetensors_free(&file);
    /* The job itself replaces that one, and may then be run again. */
    const char *value = is_the_outputs_model(worker, path) ? "the output's model" : hash;
    return status == RUMOR_OK
               ? rumor_facts_add(worker, (rumor_fact){.name = "model.init", .value = value}, err)
               : rumor_fail_within(err, status, "%s", path);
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
    rumor_status status = load_model_file(worker, model->init, stream, err);
    if (status != RUMOR_OK) {
        rumor_error_prefix(err, "model.init");
        rumor_control_fail_job(worker->control, err->message);
    }
    return status;
}

static rumor_status assemble(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_kit *kit = &worker->kit;
    kit->guard = rumor_guard_create(&worker->arena, kit->channel, kit->optimizer);
    kit->donor = rumor_donor_create(kit);
    if (!kit->guard || !kit->donor) {
        return rumor_fail_memory(err, "a worker");
    }
    rumor_status status = kit->device->ops->allocate(
        kit->device, kit->layout->flat_count * sizeof(float), (void **)&kit->flat, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status,
                                 "averaging needs an fp32 copy of the trainable weights");
    }
    RUMOR_TRY(rumor_session_make_stepper(worker, stream, err));
    rumor_control_set_parameters(worker->control, kit->layout->flat_count);
    rumor_recovery_options recovery = {.kit = kit,
                                       .control = worker->control,
                                       .exchange = rumor_stepper_exchange(worker->stepper),
                                       .buffers = worker->buffers,
                                       .origin = &worker->origin,
                                       .facts = worker->facts,
                                       .fact_count = worker->fact_count};
    return rumor_recovery_create(&recovery, &worker->recovery, err);
}

void rumor_session_dismantle(rumor_worker *worker)
{
    rumor_recovery_close_files(worker->recovery);
    rumor_stepper_stop(worker->stepper);
    /* Before the memory, which the link may still be using. */
    rumor_control_close(worker->control);
    rumor_recovery_destroy(worker->recovery);
    rumor_donor_destroy(worker->kit.donor);
    rumor_lender_close(&worker->lender);
    rumor_borrower_close(&worker->borrower);
    if (worker->averaging.room) {
        worker->device.ops->release(&worker->device, worker->averaging.room);
    }
    rumor_session_free_stepper(worker);
    rumor_arena_free(&worker->sync_arena);
    rumor_arena_free(&worker->notes_arena);
    if (worker->kit.flat) {
        worker->device.ops->release(&worker->device, worker->kit.flat);
    }
}

static rumor_status take_hooks(rumor_worker *worker, const rumor_hooks *hooks, rumor_error *err)
{
    if (hooks) {
        RUMOR_TRY(rumor_sized_read_grown(&worker->hooks, sizeof *hooks,
                                         offsetof(rumor_hooks, save_own), hooks, "rumor_hooks",
                                         err));
    }
    if (strcmp(worker->kit.layout->kind, "none") != 0) {
        worker->hooks.update = NULL;
        worker->hooks.add_gradient = NULL;
        worker->hooks.measure = NULL;
        worker->hooks.place_slot = NULL;
    }
    return RUMOR_OK;
}

static rumor_status declare(rumor_worker *worker, rumor_error *err)
{
    bool warms_up = worker->hooks.slow_first_step && !worker->sync.is_sharded;
    rumor_arena arena = {0};
    const Rumor__V1__Layout *layout = rumor_facts_describe(worker, &arena);
    rumor_status status = layout ? rumor_control_declare(worker->control, layout, warms_up, err)
                                 : rumor_fail_memory(err, "the model's layout");
    rumor_arena_free(&arena);
    return status;
}

static rumor_status join(rumor_worker *worker, rumor_optimizer *optimizer, const rumor_hooks *hooks,
                         void *stream, rumor_error *err)
{
    if (!optimizer) {
        return rumor_fail(err, RUMOR_INVALID, "joining needs an optimizer");
    }
    worker->kit = (rumor_kit){.sync = &worker->sync,
                              .hooks = &worker->hooks,
                              .channel = worker->channel,
                              .optimizer = optimizer,
                              .layout = rumor_engine_describe(optimizer),
                              .device = &worker->device};
    RUMOR_TRY(take_hooks(worker, hooks, err));
    RUMOR_TRY(check_optimizer(worker, err));
    RUMOR_TRY(load_first_model(worker, stream, err));
    RUMOR_TRY(assemble(worker, stream, err));
    RUMOR_TRY(declare(worker, err));
    rumor_session_move(worker, RUMOR_CATCHING_UP);
    RUMOR_TRY(rumor_session_follow(worker, stream, err));
    rumor_session_move(worker, RUMOR_READY);
    return RUMOR_OK;
}

rumor_status rumor_worker_join(rumor_worker *worker, rumor_optimizer *optimizer,
                               const rumor_hooks *hooks, void *stream, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin_on(worker, RUMOR_BEFORE_JOINING, stream, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, join(worker, optimizer, hooks, stream, &problem), &problem, err);
}
