/* Running one pass on the backend, and the passes that stand alone. */
#include "worker/optim/internal.h"

rumor_status rumor_kernel_check(const rumor_optimizer *optimizer, const char *failure,
                                rumor_error *err)
{
    return failure ? rumor_fail(err, RUMOR_DEVICE, "cannot run the optimizer on %s: %s",
                                optimizer->layout.device.name, failure)
                   : RUMOR_OK;
}

rumor_pass rumor_pass_new(const rumor_optimizer *optimizer, rumor_pass_kind kind)
{
    return (rumor_pass){
        .tables = optimizer->tables,
        .range = {.count = optimizer->layout.flat_count,
                  .chunk_count = optimizer->tables.chunk_count},
        .kind = kind,
        .follows_edits = !optimizer->layout.weights_untouched,
        .scale = 1,
    };
}

rumor_pass rumor_pass_over(const rumor_optimizer *optimizer, const rumor_range *range,
                           rumor_pass_kind kind)
{
    rumor_pass pass = rumor_pass_new(optimizer, kind);
    pass.range = range ? *range : pass.range;
    return pass;
}

void rumor_pass_use_blocks(rumor_pass *pass, rumor_block_work work, const rumor_wire *wire)
{
    pass->blocks = (rumor_block_pass){.work = work,
                                      .format = {wire->dtype, wire->code_bits},
                                      .sends = rumor_is_worth_sending(pass->range.count)};
}

static rumor_status upload_if(rumor_optimizer *optimizer, bool *changed, void *to, const void *from,
                              size_t bytes, void *stream, rumor_error *err)
{
    if (*changed) {
        const char *failure =
            optimizer->kernels->upload(optimizer->context.state, to, from, bytes, stream);
        RUMOR_TRY(rumor_kernel_check(optimizer, failure, err));
        *changed = false;
    }
    return RUMOR_OK;
}

static rumor_status sweep(rumor_optimizer *optimizer, const rumor_pass *pass, void *stream,
                          rumor_error *err)
{
    return rumor_kernel_check(
        optimizer, optimizer->kernels->sweep(optimizer->context.state, pass, stream), err);
}

rumor_status rumor_pass_ready(rumor_optimizer *optimizer, void *stream, rumor_error *err)
{
    const rumor_tables *tables = &optimizer->tables;
    RUMOR_TRY(upload_if(optimizer, &optimizer->bindings_changed, tables->bindings,
                        optimizer->bindings, tables->part_count * sizeof(rumor_binding), stream,
                        err));
    RUMOR_TRY(upload_if(optimizer, &optimizer->hypers_changed, tables->hypers, optimizer->hypers,
                        optimizer->hyper_count * sizeof(rumor_hypers), stream, err));
    if (optimizer->masters_unsettled && optimizer->master_count > 0) {
        rumor_pass pass = rumor_pass_new(optimizer, RUMOR_PASS_MASTERS);
        pass.follows_edits = true;
        RUMOR_TRY(sweep(optimizer, &pass, stream, err));
    }
    optimizer->masters_unsettled = false;
    return RUMOR_OK;
}

rumor_status rumor_pass_run(rumor_optimizer *optimizer, const rumor_pass *pass, void *stream,
                            rumor_error *err)
{
    RUMOR_TRY(rumor_pass_ready(optimizer, stream, err));
    return sweep(optimizer, pass, stream, err);
}

rumor_status rumor_engine_export(rumor_optimizer *optimizer, const rumor_range *range, float *flat,
                                 double scale, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_EXPORT);
    pass.to = flat;
    pass.scale = (float)scale;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_import(rumor_optimizer *optimizer, const rumor_range *range,
                                 const float *flat, double scale, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_IMPORT);
    pass.from = flat;
    pass.scale = (float)scale;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_export_range(rumor_optimizer *optimizer, const rumor_range *range,
                                       float *to, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_EXPORT);
    pass.to = to;
    pass.to_begin = pass.range.begin;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_import_range(rumor_optimizer *optimizer, const rumor_range *range,
                                       const float *from, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_IMPORT);
    pass.from = from;
    pass.from_begin = pass.range.begin;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_average(rumor_optimizer *optimizer, const rumor_range *range,
                                  const float *flat, uint32_t ranks, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_AVERAGE);
    pass.from = flat;
    pass.scale = (float)ranks;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_copy_gradients(rumor_optimizer *optimizer, const rumor_range *range,
                                         float *to, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_GATHER);
    pass.gradients = optimizer->accumulators;
    pass.to = to;
    pass.to_begin = pass.range.begin;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

void *rumor_engine_factors(rumor_optimizer *optimizer, const rumor_range *range, size_t *bytes)
{
    uint32_t chunk = range ? range->first_chunk : 0;
    uint32_t chunks = range ? range->chunk_count : optimizer->tables.chunk_count;
    uint32_t first = rumor_layout_part_of(optimizer, chunk);
    uint32_t end = chunks > 0 ? rumor_layout_part_of(optimizer, chunk + chunks - 1) + 1 : first;
    *bytes = (end - first) * sizeof(rumor_factors);
    return optimizer->tables.factors + first;
}

rumor_status rumor_engine_replay(rumor_optimizer *optimizer, const rumor_range *range,
                                 const float *gradients, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_WRITE);
    pass.updates = true;
    pass.gradients = gradients;
    pass.from_begin = pass.range.begin;
    return rumor_pass_run(optimizer, &pass, stream, err);
}
