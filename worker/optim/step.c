/* A step: collecting gradients, the read-only passes, and the one pass that writes. */
#include <assert.h>
#include <math.h>
#include <string.h>

#include "common/macros.h"
#include "worker/optim/internal.h"

rumor_status rumor_optimizer_accumulate(rumor_optimizer *optimizer, void *stream, rumor_error *err)
{
    if (!optimizer->accumulators) {
        return RUMOR_OK;
    }
    uint32_t done = optimizer->micro_batches_done;
    if (done == optimizer->micro_batches) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "all %u micro-batches of this step are accumulated; take the step first",
                          done);
    }
    rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_ACCUMULATE);
    pass.to = optimizer->accumulators;
    pass.keep = done > 0 ? 1 : 0;
    if (optimizer->program.reduction == RUMOR_REDUCE_RUNNING_MEAN) {
        pass.keep = (float)(done / (done + 1.0));
        pass.scale = (float)(1 / (done + 1.0));
    }
    RUMOR_TRY(rumor_pass_run(optimizer, &pass, stream, err));
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        optimizer->accumulated[i] |= optimizer->bindings[i].gradient != NULL;
    }
    optimizer->micro_batches_done++;
    return RUMOR_OK;
}

void rumor_engine_discard(rumor_optimizer *optimizer)
{
    optimizer->micro_batches_done = 0;
    memset(optimizer->accumulated, 0, optimizer->tables.part_count * sizeof(bool));
}

static bool has_gradient(const rumor_optimizer *optimizer, uint32_t part)
{
    return optimizer->accumulators ? optimizer->accumulated[part]
                                   : optimizer->bindings[part].gradient != NULL;
}

void rumor_engine_list_present(const rumor_optimizer *optimizer, bool idle, double *present)
{
    for (size_t i = 0; i < optimizer->layout.tensor_count; i++) {
        present[i] = 0;
    }
    for (uint32_t i = 0; !idle && i < optimizer->tables.part_count; i++) {
        present[optimizer->part_tensors[i]] = has_gradient(optimizer, i);
    }
}

rumor_status rumor_engine_gather_box(rumor_optimizer *optimizer, const rumor_range *range,
                                     bool idle, const rumor_wire *wire, rumor_rounding rounding,
                                     void *box, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_GATHER);
    bool any = false;
    for (uint32_t i = 0; !idle && !any && i < optimizer->tables.part_count; i++) {
        any = has_gradient(optimizer, i);
    }
    if (!any) {
        rumor_device *device = &optimizer->layout.device;
        size_t bytes = pass.range.count / wire->block_values * wire->block_bytes;
        return device->ops->zero(device, box, bytes, stream, err);
    }
    rumor_pass_use_blocks(&pass, RUMOR_BLOCKS_ENCODE_GRADIENTS, wire);
    pass.blocks.rounding = rounding;
    pass.gradients = optimizer->accumulators;
    pass.grad_scale = optimizer->grad_scale;
    pass.found_inf = optimizer->found_inf;
    pass.outbox = box;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_gather(rumor_optimizer *optimizer, bool idle, float *flat,
                                 double *present, void *stream, rumor_error *err)
{
    rumor_engine_list_present(optimizer, idle, present);
    return rumor_engine_gather_box(optimizer, NULL, idle, rumor_wires, (rumor_rounding){0}, flat,
                                   stream, err);
}

static double gradient_share(const rumor_optimizer *optimizer, const rumor_update *update,
                             uint32_t part)
{
    double replicas = 1;
    bool present = has_gradient(optimizer, part);
    if (update->reduced) {
        replicas = update->replicas[optimizer->part_sections[part]];
        present = update->present[optimizer->part_tensors[part]] > 0 && replicas > 0;
    }
    const double terms[] = {
        [RUMOR_REDUCE_MEAN] = replicas * optimizer->micro_batches,
        [RUMOR_REDUCE_SUM] = 1,
        [RUMOR_REDUCE_RUNNING_MEAN] = replicas,
    };
    return present ? 1 / terms[optimizer->program.reduction] : 0;
}

static void set_shares(rumor_optimizer *optimizer, const rumor_update *update)
{
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        double share = gradient_share(optimizer, update, i);
        optimizer->bindings_changed |= optimizer->bindings[i].share != share;
        optimizer->bindings[i].share = share;
    }
}

static double rate_scale(const rumor_optimizer *optimizer, uint32_t step, double lr_scale)
{
    return lr_scale * rumor_rate_factor(optimizer->spec->schedule, step, optimizer->total_steps);
}

double rumor_engine_rate(const rumor_optimizer *optimizer, uint32_t step, double lr_scale)
{
    double largest = optimizer->hyper_count > 0 ? 0 : optimizer->spec->lr;
    for (uint32_t i = 0; i < optimizer->hyper_count; i++) {
        largest = fmax(largest, optimizer->hypers[i].of[RUMOR_LR]);
    }
    return largest * rate_scale(optimizer, step, lr_scale);
}

/* Other ranks learn of an overflow that the caller found only through the check. */
static bool checks(const rumor_optimizer *optimizer, const rumor_update *update)
{
    return optimizer->program.checks || update->force_check ||
           (optimizer->found_inf && (update->reduced || update->agree));
}

static void describe_update(const rumor_optimizer *optimizer, const rumor_update *update,
                            rumor_pass *pass)
{
    pass->updates = true;
    pass->checks = checks(optimizer, update);
    pass->counts_replicated = update->counts_replicated || !update->agree;
    pass->rate_scale = rate_scale(optimizer, update->step, update->lr_scale) * update->delta_scale;
    pass->gradients = update->reduced ? update->reduced : optimizer->accumulators;
    if (!update->reduced) {
        pass->grad_scale = optimizer->grad_scale;
        pass->found_inf = optimizer->found_inf;
    }
}

static rumor_status prepare(rumor_optimizer *optimizer, const rumor_pass *pass, void *stream,
                            rumor_error *err)
{
    RUMOR_TRY(rumor_pass_ready(optimizer, stream, err));
    return rumor_kernel_check(
        optimizer, optimizer->kernels->prepare(optimizer->context.state, pass, stream), err);
}

static rumor_status sum(rumor_optimizer *optimizer, uint32_t first_segment, uint32_t segments,
                        void *stream, rumor_error *err)
{
    const char *failure = optimizer->kernels->sum(optimizer->context.state, &optimizer->tables,
                                                  first_segment, segments, stream);
    return rumor_kernel_check(optimizer, failure, err);
}

static rumor_status agree(const rumor_update *update, rumor_sums *totals, size_t count,
                          void *stream, rumor_error *err)
{
    if (!update->agree || count == 0) {
        return RUMOR_OK;
    }
    return update->agree(update->context, (float *)totals, count * RUMOR_SUM_COUNT, stream, err);
}

static rumor_status measure_trust(rumor_optimizer *optimizer, const rumor_update *update,
                                  const rumor_pass *pass, void *stream, rumor_error *err)
{
    rumor_device *device = &optimizer->layout.device;
    uint32_t first = rumor_whole_segment(optimizer) + 1;
    rumor_sums *split = optimizer->tables.totals + first;
    /* This rank adds nothing for the split tensors of other stages. */
    RUMOR_TRY(
        device->ops->zero(device, split, optimizer->split_tensors * sizeof *split, stream, err));
    RUMOR_TRY(prepare(optimizer, pass, stream, err));
    RUMOR_TRY(rumor_pass_run(optimizer, pass, stream, err));
    RUMOR_TRY(sum(optimizer, first, optimizer->tables.part_count, stream, err));
    return agree(update, split, optimizer->split_tensors, stream, err);
}

rumor_status rumor_engine_measure(rumor_optimizer *optimizer, const rumor_update *update,
                                  void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_NORM);
    describe_update(optimizer, update, &pass);
    set_shares(optimizer, update);
    if (!rumor_optimizer_updates(optimizer)) {
        pass.kind = RUMOR_PASS_SCATTER;
        pass.grad_scale = optimizer->grad_scale;
        return update->reduced ? rumor_pass_run(optimizer, &pass, stream, err) : RUMOR_OK;
    }
    if (pass.checks) {
        uint32_t sharings = optimizer->tables.sharing_count;
        RUMOR_TRY(rumor_pass_run(optimizer, &pass, stream, err));
        RUMOR_TRY(sum(optimizer, 0, sharings, stream, err));
        RUMOR_TRY(agree(update, optimizer->tables.totals, sharings, stream, err));
    }
    pass.kind = RUMOR_PASS_TRUST;
    return pass.tables.trust_ratio ? measure_trust(optimizer, update, &pass, stream, err)
                                   : RUMOR_OK;
}

static rumor_status describe_mix(const rumor_optimizer *optimizer, const rumor_mix *mix,
                                 rumor_pass *pass, rumor_error *err)
{
    pass->range = mix->range ? *mix->range : pass->range;
    pass->outbox = mix->outbox;
    pass->keep = mix->keep;
    pass->inbox_count = mix->mixes ? mix->inbox_count : 0;
    for (uint32_t i = 0; i < pass->inbox_count; i++) {
        pass->inboxes[i] = mix->inboxes[i];
        pass->shares[i] = mix->shares[i];
    }
    bool uses_outer = mix->outer || (mix->mixes && mix->moves_anchor);
    if (!uses_outer && (mix->code_bits == 0 || (!mix->mixes && !mix->snapshots))) {
        pass->wire = mix->wire;
        pass->mixes = mix->mixes;
        pass->snapshots = mix->snapshots;
        pass->snapshot_is_current = mix->snapshot_is_current;
        return RUMOR_OK;
    }
    pass->blocks = (rumor_block_pass){
        .work = RUMOR_BLOCKS_MIX,
        .format = {mix->wire, mix->code_bits},
        .rounding = {mix->rounding.random && mix->code_bits > 0, mix->rounding.key},
        .mixes = mix->mixes,
        .moves_anchor = mix->moves_anchor,
        .steps_outer = mix->outer != NULL,
        .snapshots = mix->snapshots,
    };
    return uses_outer ? rumor_pass_use_outer(optimizer, mix->outer, pass, err) : RUMOR_OK;
}

/* `plain` over the chunks from `first` up to `end`, which no mix covers. */
static rumor_status sweep_gap(rumor_optimizer *optimizer, rumor_pass *plain, uint32_t first,
                              uint32_t end, void *stream, rumor_error *err)
{
    plain->range = (rumor_range){.first_chunk = first, .chunk_count = end - first};
    return end > first ? rumor_pass_run(optimizer, plain, stream, err) : RUMOR_OK;
}

/* Every chunk is swept once, so that the sums are of the whole model. */
static rumor_status run_writing_pass(rumor_optimizer *optimizer, rumor_pass *plain,
                                     const rumor_mix *mixes, size_t mix_count, void *stream,
                                     rumor_error *err)
{
    rumor_range whole = plain->range;
    uint32_t swept = 0;
    uint32_t most_inboxes = 0;
    for (size_t i = 0; i < mix_count; i++) {
        rumor_pass pass = *plain;
        pass.range = whole;
        RUMOR_TRY(describe_mix(optimizer, &mixes[i], &pass, err));
        assert(pass.range.first_chunk >= swept);
        RUMOR_TRY(sweep_gap(optimizer, plain, swept, pass.range.first_chunk, stream, err));
        RUMOR_TRY(rumor_pass_run(optimizer, &pass, stream, err));
        swept = pass.range.first_chunk + pass.range.chunk_count;
        most_inboxes = RUMOR_MAX(most_inboxes, pass.inbox_count);
    }
    RUMOR_TRY(sweep_gap(optimizer, plain, swept, whole.chunk_count, stream, err));
    RUMOR_TRY(sum(optimizer, rumor_whole_segment(optimizer), 1, stream, err));
    plain->inbox_count = most_inboxes;
    return rumor_kernel_check(
        optimizer, optimizer->kernels->finish(optimizer->context.state, plain, stream), err);
}

rumor_status rumor_engine_apply(rumor_optimizer *optimizer, const rumor_update *update,
                                const rumor_mix *mixes, size_t mix_count, void *stream,
                                rumor_error *err)
{
    rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_WRITE);
    bool any_mixes = false;
    for (size_t i = 0; i < mix_count; i++) {
        if (mixes[i].mixes && mixes[i].inbox_count > RUMOR_MAX_INBOXES) {
            return rumor_fail(err, RUMOR_INVALID, "a round mixes at most %d peers, not %u",
                              RUMOR_MAX_INBOXES, mixes[i].inbox_count);
        }
        any_mixes |= mixes[i].mixes || mixes[i].outer;
        pass.probes |= mixes[i].snapshots;
    }
    if (update && rumor_optimizer_updates(optimizer)) {
        describe_update(optimizer, update, &pass);
        set_shares(optimizer, update);
        RUMOR_TRY(prepare(optimizer, &pass, stream, err));
    }
    if (update) {
        pass.probes |= update->probes;
        optimizer->next_step = update->step + 1;
        rumor_engine_discard(optimizer);
    }
    return pass.updates || pass.probes || any_mixes
               ? run_writing_pass(optimizer, &pass, mixes, mix_count, stream, err)
               : RUMOR_OK;
}

rumor_status rumor_engine_probe(rumor_optimizer *optimizer, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_WRITE);
    pass.probes = true;
    return run_writing_pass(optimizer, &pass, NULL, 0, stream, err);
}

rumor_status rumor_engine_read_magnitude(rumor_optimizer *optimizer, float *to, void *stream,
                                         rumor_error *err)
{
    rumor_device *device = &optimizer->layout.device;
    return device->ops->copy(device, to, &optimizer->tables.scalars->magnitude, sizeof *to, stream,
                             err);
}

rumor_status rumor_optimizer_step(rumor_optimizer *optimizer, void *stream, rumor_error *err)
{
    if (optimizer->accumulators && optimizer->micro_batches_done == 0) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "micro_batches is %u: call rumor_optimizer_accumulate after each of them",
                          optimizer->micro_batches);
    }
    rumor_update update = {.step = optimizer->next_step, .lr_scale = 1, .delta_scale = 1};
    RUMOR_TRY(rumor_engine_measure(optimizer, &update, stream, err));
    return rumor_engine_apply(optimizer, &update, NULL, 0, stream, err);
}

rumor_status rumor_engine_read_stats(rumor_optimizer *optimizer, bool wait, void *stream,
                                     rumor_engine_stats *stats, rumor_error *err)
{
    rumor_device *device = &optimizer->layout.device;
    if (wait) {
        RUMOR_TRY(device->ops->synchronize(device, stream, err));
    }
    const volatile rumor_report *report = optimizer->tables.report;
    stats->non_finite = report->non_finite != 0;
    stats->disagreement = report->disagreement;
    stats->skipped_steps = report->skipped_steps;
    return RUMOR_OK;
}
