/* Making an optimizer, and what its caller may change between steps. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/sized.h"
#include "proto/json.h"
#include "worker/backend/cpu/optim.h"
#include "worker/backend/cuda/optim.h"
#include "worker/optim/internal.h"

static rumor_status read_description(rumor_optimizer *optimizer, const char *text, rumor_error *err)
{
    if (!text) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the optimizer needs a description, such as {\"kind\": \"adamw\"}");
    }
    rumor_status status =
        rumor_json_parse(&optimizer->arena, &rumor__v1__optimizer_spec__descriptor, text,
                         strlen(text), &optimizer->spec, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "optimizer");
    }
    RUMOR_TRY(rumor_optimizer_normalize(&optimizer->arena, optimizer->spec, err));
    RUMOR_TRY(rumor_program_compile(optimizer->spec, &optimizer->program, err));

    const Rumor__V1__OptimizerSpec *spec = optimizer->spec;
    const rumor_kind *kind = optimizer->program.kind;
    optimizer->layout.kind = kind->name;
    optimizer->tables = (rumor_tables){
        .rule = kind->rule,
        .keep = {kind->moments[RUMOR_FIRST].factor, kind->moments[RUMOR_SECOND].factor},
        .growth_interval = spec->dynamic_loss_scale ? spec->growth_interval : 0,
        .nesterov = spec->nesterov,
        .maximize = spec->maximize,
        .decoupled = optimizer->program.decoupled,
        .bias_correction = spec->has_bias_correction_case && spec->bias_correction,
        .trust_ratio = kind->trust_ratio,
    };
    return RUMOR_OK;
}

static rumor_status read_options(rumor_optimizer *optimizer, const rumor_optimizer_options *options,
                                 rumor_error *err)
{
    if (options->reserved != 0) {
        return rumor_fail(err, RUMOR_INVALID, "rumor_optimizer_options.reserved must be 0");
    }
    RUMOR_TRY(read_description(optimizer, options->description, err));
    optimizer->total_steps = options->total_steps;
    optimizer->micro_batches = RUMOR_MAX(options->micro_batches, 1);
    optimizer->split_tensors = options->split_tensors;
    optimizer->layout.weights_untouched = options->weights_untouched != 0;
    const char *schedule = optimizer->spec->schedule->kind;
    if (options->total_steps == 0 && strcmp(schedule, "constant") != 0) {
        return rumor_fail(err, RUMOR_INVALID, "optimizer.schedule: %s needs total_steps", schedule);
    }
    if (optimizer->micro_batches > 1 && !rumor_optimizer_updates(optimizer)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the kind none has no accumulators: sum the gradients yourself, and "
                          "leave micro_batches at 1");
    }
    return rumor_device_open(options->device ? options->device : "cpu", &optimizer->layout.device,
                             err);
}

static rumor_status open_kernels(rumor_optimizer *optimizer, uint32_t threads, rumor_error *err)
{
    const rumor_device *device = &optimizer->layout.device;
    optimizer->kernels =
        device->is_host ? &rumor_cpu_optim_kernels : rumor_cuda_table(RUMOR_CUDA_OPTIM_SYMBOL);
    if (!optimizer->kernels) {
        return rumor_kernel_check(optimizer, "librumor-cuda.so has no optimizer", err);
    }
    const char *failure =
        optimizer->kernels->open(device->ordinal, threads > 0 ? threads : rumor_thread_share(1),
                                 optimizer->tables.chunk_count, &optimizer->context);
    optimizer->tables.report = optimizer->context.report;
    optimizer->layout.kernels = optimizer->context.name;
    return rumor_kernel_check(optimizer, failure, err);
}

static rumor_status build(rumor_optimizer *optimizer, const rumor_optimizer_options *options,
                          rumor_error *err)
{
    RUMOR_TRY(read_options(optimizer, options, err));
    RUMOR_TRY(rumor_tensors_adopt(optimizer, options, err));
    RUMOR_TRY(rumor_layout_build(optimizer, err));
    RUMOR_TRY(open_kernels(optimizer, options->threads, err));
    RUMOR_TRY(rumor_memory_create(optimizer, err));
    return rumor_slots_list(optimizer, err);
}

rumor_status rumor_optimizer_create(const rumor_optimizer_options *options, rumor_optimizer **out,
                                    rumor_error *err)
{
    *out = NULL;
    rumor_optimizer_options known;
    RUMOR_TRY(rumor_sized_read(&known, sizeof known, options, "rumor_optimizer_options", err));
    rumor_optimizer *optimizer = calloc(1, sizeof *optimizer);
    if (!optimizer) {
        return rumor_fail_memory(err, "an optimizer");
    }
    rumor_status status = build(optimizer, &known, err);
    if (status != RUMOR_OK) {
        rumor_optimizer_destroy(optimizer);
        return status;
    }
    *out = optimizer;
    return RUMOR_OK;
}

void rumor_optimizer_destroy(rumor_optimizer *optimizer)
{
    if (!optimizer) {
        return;
    }
    rumor_device *device = &optimizer->layout.device;
    for (size_t i = 0; i < optimizer->block_count; i++) {
        device->ops->release(device, optimizer->blocks[i]);
    }
    if (optimizer->kernels) {
        optimizer->kernels->close(&optimizer->context);
    }
    rumor_arena_free(&optimizer->arena);
    free(optimizer);
}

const rumor_engine_layout *rumor_engine_describe(const rumor_optimizer *optimizer)
{
    return &optimizer->layout;
}

static rumor_status check_addresses(const rumor_optimizer *optimizer, void *const *weights,
                                    void *const *gradients, rumor_error *err)
{
    for (size_t i = 0; i < optimizer->layout.tensor_count; i++) {
        const rumor_engine_tensor *tensor = &optimizer->tensors[i];
        if (weights && weights[i] != tensor->tensor.data) {
            RUMOR_TRY(rumor_tensor_check_address(tensor, "data", weights[i], err));
        }
        if (gradients && gradients[i] && tensor->tensor.role == RUMOR_TRAINABLE) {
            RUMOR_TRY(rumor_tensor_check_address(tensor, "gradient", gradients[i], err));
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_optimizer_bind(rumor_optimizer *optimizer, void *const *weights,
                                  void *const *gradients, rumor_error *err)
{
    RUMOR_TRY(check_addresses(optimizer, weights, gradients, err));
    for (size_t i = 0; weights && i < optimizer->layout.tensor_count; i++) {
        optimizer->tensors[i].tensor.data = weights[i];
    }
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        rumor_binding *binding = &optimizer->bindings[i];
        uint32_t tensor = optimizer->part_tensors[i];
        if (weights && binding->weight != weights[tensor]) {
            binding->weight = weights[tensor];
            optimizer->bindings_changed = true;
            optimizer->masters_unsettled = true;
        }
        if (gradients && !optimizer->parts[i].external && binding->gradient != gradients[tensor]) {
            binding->gradient = gradients[tensor];
            optimizer->bindings_changed = true;
        }
    }
    return RUMOR_OK;
}

static rumor_status check_change(const rumor_optimizer *optimizer,
                                 const rumor_hyperparameter *change, rumor_hyper *hyper,
                                 rumor_error *err)
{
    RUMOR_TRY(rumor_hyper_find("optimizer", optimizer->program.kind,
                               change->name ? change->name : "", hyper, err));
    RUMOR_TRY(rumor_hyper_check(change->name, *hyper, change->value, err));
    if (optimizer->program.folded[*hyper] && change->value != 0) {
        return rumor_fail(
            err, RUMOR_PRECONDITION,
            "%s was 0 when the optimizer was made, so its stage was left out; list it "
            "under the description's `variable`",
            change->name);
    }
    return RUMOR_OK;
}

rumor_status rumor_optimizer_tune(rumor_optimizer *optimizer, uint32_t group,
                                  const rumor_hyperparameter *values, size_t count,
                                  rumor_error *err)
{
    const double *wanted[RUMOR_HYPER_COUNT] = {0};
    for (size_t i = 0; i < count; i++) {
        rumor_hyper hyper = RUMOR_NO_HYPER;
        RUMOR_TRY(check_change(optimizer, &values[i], &hyper, err));
        wanted[hyper] = &values[i].value;
    }
    for (uint32_t set = 0; set < optimizer->hyper_count; set++) {
        if (optimizer->hyper_groups[set] != group) {
            continue;
        }
        double *current = optimizer->hypers[set].of;
        for (size_t hyper = 0; hyper < RUMOR_HYPER_COUNT; hyper++) {
            if (wanted[hyper] && *wanted[hyper] != current[hyper]) {
                current[hyper] = *wanted[hyper];
                optimizer->hypers_changed = true;
            }
        }
    }
    return RUMOR_OK;
}

void rumor_optimizer_seek(rumor_optimizer *optimizer, uint32_t step)
{
    optimizer->next_step = step;
}

void rumor_optimizer_set_scaler(rumor_optimizer *optimizer, const float *grad_scale,
                                const float *found_inf)
{
    optimizer->grad_scale = grad_scale;
    optimizer->found_inf = found_inf;
}

const float *rumor_optimizer_loss_scale(const rumor_optimizer *optimizer)
{
    return &optimizer->tables.scalars->loss_scale;
}

const float *rumor_optimizer_gradient_norm(const rumor_optimizer *optimizer)
{
    return &optimizer->tables.scalars->gradient_norm;
}
