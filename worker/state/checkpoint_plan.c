/* What goes into a checkpoint file, and the two ways to write it. Its frozen tensors go first, so
 * that they are there when it is. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/dtype.h"
#include "common/macros.h"
#include "worker/state/checkpoint.h"
#include "worker/state/seal.h"

static bool is_stored_once(const rumor_state *state, const json_t *numbers, const char *name)
{
    const json_t *number = json_object_get(numbers, name);
    if (!number) {
        return false;
    }
    const rumor_engine_tensor *owner = &state->layout->tensors[json_integer_value(number)];
    return owner->tensor.role == RUMOR_FROZEN &&
           owner->count * rumor_dtype_size(owner->tensor.dtype) >= RUMOR_FROZEN_LEAST_BYTES;
}

static rumor_status set_frozen_apart(const rumor_state *state, rumor_checkpoint_plan *plan,
                                     rumor_error *err)
{
    rumor_outline *outline = &plan->outline;
    json_auto_t *numbers = rumor_state_numbers(state);
    plan->frozen = RUMOR_NEW(&plan->arena, rumor_frozen_tensor, state->layout->tensor_count);
    if (!numbers || !plan->frozen) {
        return rumor_fail_memory(err, "a list of the state");
    }
    size_t kept = 0;
    for (size_t i = 0; i < outline->count; i++) {
        if (is_stored_once(state, numbers, outline->tensors[i].name)) {
            rumor_frozen_tensor *tensor = &plan->frozen[plan->frozen_count++];
            *tensor = (rumor_frozen_tensor){.stored = outline->tensors[i],
                                            .source = outline->sources[i],
                                            .device = state->device,
                                            .stream = plan->stream};
            RUMOR_TRY(rumor_frozen_tensor_hash(tensor, err));
        } else {
            outline->tensors[kept] = outline->tensors[i];
            outline->sources[kept++] = outline->sources[i];
        }
    }
    outline->count = kept;
    rumor_metadata *last = &outline->metadata[outline->metadata_count - 1];
    last->value = rumor_frozen_describe(plan->frozen, plan->frozen_count, &plan->arena);
    return last->value ? RUMOR_OK : rumor_fail_memory(err, "a list of the state");
}

rumor_status rumor_checkpoint_plan_draw(const rumor_state *state, const rumor_origin *origin,
                                        const rumor_provenance *provenance, uint32_t step,
                                        void *stream, rumor_checkpoint_plan *plan, rumor_error *err)
{
    *plan = (rumor_checkpoint_plan){.stream = stream};
    (void)snprintf(plan->name, sizeof plan->name, "checkpoints/step-%u/rank-%u.safetensors", step,
                   origin->rank);
    rumor_arena *arena = &plan->arena;
    /* A state is worth saving even if no model can be exported from it. */
    if (rumor_model_list_draw(state, stream, &plan->model, NULL) != RUMOR_OK) {
        rumor_model_list_free(&plan->model);
    }
    const rumor_metadata own[] = {
        {"rumor_checkpoint", rumor_arena_printf(arena, "%d", RUMOR_CHECKPOINT_FORMAT)},
        {"job_id", provenance->job_id},
        {"facts_hash", provenance->facts_hash},
        {"replica", rumor_arena_printf(arena, "%u", origin->replica)},
        {"replicas", rumor_arena_printf(arena, "%u", origin->replicas)},
        {"shard", rumor_arena_printf(arena, "%u", origin->shard)},
        {"shards", rumor_arena_printf(arena, "%u", origin->shards)},
        {"sharding", origin->sharding},
        {"live", rumor_arena_printf(arena, "%u", origin->live)},
        {"parting", origin->parting ? "1" : "0"},
        {"saved_ms", rumor_arena_printf(arena, "%.0f", rumor_unix_seconds() * 1000)},
        {"outer", origin->outer ? origin->outer : ""},
        {"listens", origin->listens ? "1" : "0"},
        {"lock_step", origin->is_in_lock_step ? "1" : "0"},
    };
    size_t count = RUMOR_COUNT(own);
    rumor_metadata *metadata = RUMOR_NEW(arena, rumor_metadata, count + plan->model.row_count + 2);
    if (!metadata) {
        return rumor_fail_memory(err, "a list of the state");
    }
    memcpy(metadata, own, sizeof own);
    for (size_t i = 0; i < plan->model.row_count; i++) {
        metadata[count++] = plan->model.rows[i];
    }
    if (plan->model.text) {
        metadata[count++] = (rumor_metadata){RUMOR_MODEL_KEY, plan->model.text};
    }
    /* The last, and filled in once they are hashed. */
    metadata[count++] = (rumor_metadata){RUMOR_FROZEN_KEY, ""};
    static const rumor_seal blank;
    const rumor_blob blobs[] = {{RUMOR_FACTS_TENSOR, provenance->facts, strlen(provenance->facts)},
                                {RUMOR_SEAL_TENSOR, &blank, sizeof blank}};
    rumor_capture all = {.metadata = metadata,
                         .metadata_count = count,
                         .tensors = plan->model.tensors,
                         .tensor_count = plan->model.count,
                         .blobs = blobs,
                         .blob_count = RUMOR_COUNT(blobs)};
    RUMOR_TRY(rumor_outline_draw(state, &all, &plan->outline, err));
    RUMOR_TRY(set_frozen_apart(state, plan, err));
    plan->first_frozen = plan->frozen_count * origin->replica / origin->replicas;
    return rumor_outline_header(&plan->outline, &plan->header, err);
}

/* Replicas start at different tensors, so that they share the writing. */
static const rumor_frozen_tensor *frozen_in_turn(const rumor_checkpoint_plan *plan, size_t turn)
{
    return &plan->frozen[(plan->first_frozen + turn) % plan->frozen_count];
}

static rumor_status read_planned(void *context, size_t tensor, size_t offset, size_t bytes,
                                 void *to, rumor_error *err)
{
    rumor_checkpoint_plan *plan = context;
    return rumor_outline_read(&plan->outline, tensor, offset, bytes, to, plan->stream, err);
}

rumor_status rumor_checkpoint_plan_write(rumor_checkpoint_plan *plan,
                                         rumor_destination *destination, rumor_error *err)
{
    RUMOR_TRY(rumor_frozen_renew(destination, plan->frozen, plan->frozen_count, err));
    for (size_t i = 0; i < plan->frozen_count; i++) {
        RUMOR_TRY(rumor_frozen_store(destination, frozen_in_turn(plan, i), err));
    }
    rumor_contents contents = {
        .header = &plan->header, .is_sealed = true, .read = read_planned, .context = plan};
    return rumor_destination_write(destination, plan->name, &contents, err);
}

void rumor_checkpoint_plan_free(rumor_checkpoint_plan *plan)
{
    for (size_t i = 0; i < plan->frozen_count; i++) {
        rumor_frozen_tensor_free(&plan->frozen[i]);
    }
    rumor_outline_free(&plan->outline);
    rumor_model_list_free(&plan->model);
    rumor_safetensors_free(&plan->header);
    rumor_arena_free(&plan->arena);
}

static rumor_status copy_frozen(const rumor_frozen_tensor *from, rumor_checkpoint_copy *copy,
                                rumor_error *err)
{
    rumor_frozen_tensor *to = &copy->frozen[copy->frozen_count++];
    const rumor_stored_tensor *nameless = &from->header.tensors[0];
    *to = (rumor_frozen_tensor){.hash = from->hash};
    RUMOR_TRY(rumor_safetensors_create(nameless, 1, NULL, 0, &to->header, err));
    return rumor_frozen_tensor_read(from, 0, nameless->size, to->header.tensors[0].data, err);
}

rumor_status rumor_checkpoint_copy_take(rumor_checkpoint_plan *plan, rumor_destination *destination,
                                        uint64_t most_bytes, rumor_checkpoint_copy *copy,
                                        rumor_error *err)
{
    *copy = (rumor_checkpoint_copy){0};
    RUMOR_TRY(rumor_frozen_renew(destination, plan->frozen, plan->frozen_count, err));
    memcpy(copy->name, plan->name, sizeof copy->name);
    copy->frozen = RUMOR_NEW(&copy->arena, rumor_frozen_tensor, plan->frozen_count);
    bool *is_there = RUMOR_NEW(&copy->arena, bool, plan->frozen_count);
    uint64_t bytes = plan->header.size;
    for (size_t i = 0; is_there && i < plan->frozen_count; i++) {
        const rumor_frozen_tensor *tensor = frozen_in_turn(plan, i);
        RUMOR_TRY(rumor_frozen_recall(destination, &tensor->hash, &is_there[i], err));
        bytes += is_there[i] ? 0 : tensor->header.size;
    }
    if (!copy->frozen || !is_there || bytes > most_bytes) {
        return rumor_fail_memory(err, "a copy of the state");
    }
    for (size_t i = 0; i < plan->frozen_count; i++) {
        RUMOR_TRY(is_there[i] ? RUMOR_OK : copy_frozen(frozen_in_turn(plan, i), copy, err));
    }
    return rumor_outline_copy(&plan->outline, plan->stream, &copy->image, err);
}

rumor_status rumor_checkpoint_copy_write(rumor_checkpoint_copy *copy,
                                         rumor_destination *destination, rumor_error *err)
{
    for (size_t i = 0; i < copy->frozen_count; i++) {
        RUMOR_TRY(rumor_frozen_store(destination, &copy->frozen[i], err));
    }
    rumor_seal_image(&copy->image);
    RUMOR_TRY(rumor_destination_draft(destination, copy->name, copy->image.size, err));
    RUMOR_TRY(rumor_draft_write(&destination->draft, copy->image.bytes, copy->image.size, err));
    return rumor_draft_commit(&destination->draft, err);
}

void rumor_checkpoint_copy_free(rumor_checkpoint_copy *copy)
{
    for (size_t i = 0; i < copy->frozen_count; i++) {
        rumor_frozen_tensor_free(&copy->frozen[i]);
    }
    rumor_safetensors_free(&copy->image);
    rumor_arena_free(&copy->arena);
    *copy = (rumor_checkpoint_copy){0};
}
