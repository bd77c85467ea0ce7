/* Spelling a program out as stages, fused into the fewest passes that their order allows. */
#include <string.h>

#include "common/dtype.h"
#include "common/optimizer/program.h"

enum { MAX_STAGES = 24, MAX_PASSES = 5, FLOAT_BYTES = sizeof(float) };

typedef struct {
    const Rumor__V1__OptimizerSpec *spec;
    const rumor_optimizer_setting *setting;
    rumor_program program;
    Rumor__V1__OptimizerPlan *plan;
    char **kinds; /* of the stages, so that a pass can list a run of them */
    uint32_t weight_bytes;
    uint32_t gradient_bytes; /* where the latest pass left them */
    uint32_t moment_bytes;
    bool accumulates;
    bool has_master;
} lowering;

static void add_stage(lowering *lower, bool needed, const char *kind)
{
    if (needed) {
        lower->kinds[lower->plan->n_stages] = (char *)kind;
        lower->plan->stages[lower->plan->n_stages++]->kind = (char *)kind;
    }
}

/* A pass of the stages from `first` up to the latest. */
static Rumor__V1__OptimizerPass *add_pass(lowering *lower, const char *name, size_t first,
                                          uint32_t bytes)
{
    Rumor__V1__OptimizerPass *pass = lower->plan->passes[lower->plan->n_passes++];
    pass->name = (char *)name;
    pass->stages = lower->kinds + first;
    pass->n_stages = lower->plan->n_stages - first;
    pass->bytes = bytes;
    pass->runs = 1;
    return pass;
}

static void add_moments(lowering *lower, bool of_direction)
{
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        const rumor_moment_row *row = &lower->program.kind->moments[i];
        if (lower->program.has_moment[i] &&
            (strcmp(row->input, "direction") == 0) == of_direction) {
            Rumor__V1__OptimizerStage *stage = lower->plan->stages[lower->plan->n_stages];
            stage->slot = (char *)row->name;
            stage->input = (char *)row->input;
            stage->factor = (char *)rumor_hyper_name(row->factor);
            add_stage(lower, true, row->stage);
        }
    }
}

static void add_slot(lowering *lower, const char *name, rumor_dtype type)
{
    Rumor__V1__OptimizerSlot *slot = lower->plan->slots[lower->plan->n_slots++];
    slot->name = (char *)name;
    slot->type = (char *)rumor_dtype_name(type);
    lower->plan->state_bytes += (uint32_t)rumor_dtype_size(type);
}

static void add_state(lowering *lower)
{
    for (size_t i = 0; i < RUMOR_MOMENT_COUNT; i++) {
        if (lower->program.has_moment[i]) {
            add_slot(lower, lower->program.kind->moments[i].name, lower->program.moment_types[i]);
        }
    }
    lower->moment_bytes = lower->plan->state_bytes;
    if (lower->has_master) {
        add_slot(lower, "master", RUMOR_FP32);
    }
    lower->plan->state_bytes += lower->accumulates ? FLOAT_BYTES : 0;
}

static void add_collection(lowering *lower)
{
    if (lower->accumulates) {
        bool running = lower->program.reduction == RUMOR_REDUCE_RUNNING_MEAN;
        add_stage(lower, true, running ? "running-mean" : "accumulate");
        add_pass(lower, "accumulate", 0, lower->gradient_bytes + 2 * FLOAT_BYTES)->runs =
            lower->setting->micro_batches;
        lower->gradient_bytes = FLOAT_BYTES;
    }
    if (lower->setting->reduces) {
        add_stage(lower, true, "reduce");
        add_pass(lower, "reduce", lower->plan->n_stages - 1, lower->gradient_bytes + FLOAT_BYTES);
        lower->gradient_bytes = FLOAT_BYTES;
    }
}

static bool unscales(const lowering *lower)
{
    rumor_reduction reduction = lower->program.reduction;
    return lower->spec->loss_scale != 1 || lower->spec->dynamic_loss_scale ||
           (reduction == RUMOR_REDUCE_MEAN && lower->accumulates) ||
           (reduction != RUMOR_REDUCE_SUM && lower->setting->reduces);
}

/* A master is compared with its weight unless the caller promises not to edit that. */
static uint32_t weight_read_bytes(const lowering *lower)
{
    if (!lower->has_master) {
        return lower->weight_bytes;
    }
    return FLOAT_BYTES + (lower->setting->weights_untouched ? 0 : lower->weight_bytes);
}

/* A read-only pass stores nothing but norms, so the next pass repeats its stages. */
static void add_update_stages(lowering *lower, size_t first)
{
    const rumor_program *program = &lower->program;
    bool decays = !program->folded[RUMOR_WEIGHT_DECAY];
    add_stage(lower, lower->gradient_bytes != FLOAT_BYTES, "cast");
    add_stage(lower, unscales(lower), "unscale");
    if (program->checks) {
        add_stage(lower, true, "check");
        add_pass(lower, "measure", first, lower->gradient_bytes);
    }
    add_stage(lower, !program->folded[RUMOR_CLIP_NORM], "clip");
    add_stage(lower, lower->spec->maximize, "negate");
    add_stage(lower, decays && !program->decoupled, "l2-decay");
    add_moments(lower, false);
    add_stage(lower, true, "direction");
    add_moments(lower, true);
    add_stage(lower, decays && program->decoupled, "decoupled-decay");
    if (program->kind->trust_ratio) {
        add_stage(lower, true, "trust-ratio");
        add_pass(lower, "trust", first,
                 lower->gradient_bytes + weight_read_bytes(lower) + lower->moment_bytes);
    }
    add_stage(lower, lower->accumulates, "zero");
    add_stage(lower, true, "step");
}

static void add_writing_pass(lowering *lower, bool updates)
{
    const rumor_optimizer_setting *setting = lower->setting;
    size_t first = lower->plan->n_stages;
    uint32_t bytes =
        weight_read_bytes(lower) + lower->weight_bytes + (lower->has_master ? FLOAT_BYTES : 0);
    if (updates) {
        add_update_stages(lower, first);
        bytes += lower->gradient_bytes + 2 * lower->moment_bytes;
    }
    if (setting->inboxes > 0) {
        add_stage(lower, true, "mix");
        add_stage(lower, true, "snapshot");
        uint32_t boxes = setting->inboxes + (setting->weights_untouched ? 1 : 2);
        bytes += boxes * (uint32_t)rumor_dtype_size(setting->wire);
    }
    if (lower->plan->n_stages > first) {
        add_pass(lower, "update", first, bytes);
    }
}

rumor_status rumor_optimizer_lower(rumor_arena *arena, const Rumor__V1__OptimizerSpec *spec,
                                   const rumor_optimizer_setting *setting,
                                   Rumor__V1__OptimizerPlan **out, rumor_error *err)
{
    lowering lower = {.spec = spec, .setting = setting};
    RUMOR_TRY(rumor_program_compile(spec, &lower.program, err));
    bool updates = lower.program.kind->rule != RUMOR_RULE_NONE;
    lower.weight_bytes = (uint32_t)rumor_dtype_size(setting->weights);
    lower.gradient_bytes = lower.weight_bytes;
    lower.accumulates = updates && setting->micro_batches > 1;
    lower.has_master = updates && setting->weights != RUMOR_FP32;

    Rumor__V1__OptimizerPlan *plan =
        rumor_message_new(arena, &rumor__v1__optimizer_plan__descriptor);
    lower.kinds = RUMOR_NEW(arena, char *, MAX_STAGES);
    if (!plan || !lower.kinds) {
        return rumor_fail_memory(err, "an optimizer's plan");
    }
    plan->kind = (char *)lower.program.kind->name;
    plan->stages = rumor_message_array(arena, &rumor__v1__optimizer_stage__descriptor, MAX_STAGES);
    plan->passes = rumor_message_array(arena, &rumor__v1__optimizer_pass__descriptor, MAX_PASSES);
    plan->slots =
        rumor_message_array(arena, &rumor__v1__optimizer_slot__descriptor, RUMOR_MOMENT_COUNT + 1);
    if (!plan->stages || !plan->passes || !plan->slots) {
        return rumor_fail_memory(err, "an optimizer's plan");
    }
    lower.plan = plan;
    add_state(&lower);
    add_collection(&lower);
    add_writing_pass(&lower, updates);
    *out = plan;
    return RUMOR_OK;
}
