/* The leader's replica scores the final model, and the leader writes it. */
#include "common/placement.h"
#include "worker/sync/worker.h"

/* images[0] is the leader's own. */
static rumor_status write_model(rumor_worker *worker, rumor_safetensors *images, rumor_arena *arena,
                                rumor_error *err)
{
    const char *output = worker->seat->spec->output;
    for (uint32_t shard = 1; shard < worker->origin.shards; shard++) {
        uint32_t peer =
            rumor_rank_at(worker->epoch.assignment->grid, worker->origin.replica, shard);
        RUMOR_TRY(rumor_image_receive(worker, peer, &images[shard], err));
    }
    const char *path = rumor_arena_printf(arena, "%s/model.safetensors", output);
    if (!path) {
        return rumor_fail_memory(err, "the model's path");
    }
    RUMOR_TRY(rumor_model_file_write(path, images, worker->origin.shards, err));
    rumor_error problem;
    if (rumor_checkpoint_remove_parting(output, &problem) != RUMOR_OK) {
        rumor_control_warn(worker->control, problem.message);
    }
    return RUMOR_OK;
}

static rumor_status save_model(rumor_worker *worker, rumor_arena *arena, void *stream,
                               rumor_error *err)
{
    rumor_safetensors *images = RUMOR_NEW(arena, rumor_safetensors, worker->origin.shards);
    if (!images) {
        return rumor_fail_memory(err, "the model's pieces");
    }
    rumor_capture model = {.scope = {.kind = RUMOR_SCOPE_MODEL}, .grouped = worker->finish.grouped};
    RUMOR_TRY(rumor_state_capture(&worker->state, &model, stream, &images[0], err));
    rumor_status status =
        worker->is_leader
            ? write_model(worker, images, arena, err)
            : rumor_image_send(worker, worker->epoch.assignment->leader, &images[0], err);
    for (uint32_t shard = 0; shard < worker->origin.shards; shard++) {
        rumor_safetensors_free(&images[shard]);
    }
    return status;
}

rumor_status rumor_publish(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                           rumor_error *err)
{
    const rumor_hooks *hooks = &worker->state.hooks;
    if (hooks->evaluate) {
        rumor_evaluation evaluation = {0};
        RUMOR_TRY(hooks->evaluate(hooks->context, &evaluation, err));
        result->loss = evaluation.loss;
        result->accuracy = evaluation.accuracy;
    }
    if (!*worker->seat->spec->output) {
        return RUMOR_OK;
    }
    rumor_arena arena = {0};
    rumor_status status = save_model(worker, &arena, stream, err);
    rumor_arena_free(&arena);
    return status;
}
