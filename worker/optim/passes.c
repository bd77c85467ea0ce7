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

static rumor_pass pass_over(const rumor_optimizer *optimizer, const rumor_range *range,
                            rumor_pass_kind kind)
{
    rumor_pass pass = rumor_pass_new(optimizer, kind);
    pass.range = range ? *range : pass.range;
    return pass;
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
    rumor_pass pass = pass_over(optimizer, range, RUMOR_PASS_EXPORT);
    pass.to = flat;
    pass.scale = (float)scale;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_import(rumor_optimizer *optimizer, const rumor_range *range,
                                 const float *flat, double scale, void *stream, rumor_error *err)
{
    rumor_pass pass = pass_over(optimizer, range, RUMOR_PASS_IMPORT);
    pass.from = flat;
    pass.scale = (float)scale;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_average(rumor_optimizer *optimizer, const rumor_range *range,
                                  const float *flat, uint32_t ranks, void *stream, rumor_error *err)
{
    rumor_pass pass = pass_over(optimizer, range, RUMOR_PASS_AVERAGE);
    pass.from = flat;
    pass.scale = (float)ranks;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

/* Both outer rules, in the one form that the pass knows. */
static rumor_outer_step outer_factors(const rumor_outer *outer)
{
    if (outer->nesterov) {
        return (rumor_outer_step){.keep = (float)outer->momentum,
                                  .gain = 1,
                                  .by_gap = (float)outer->lr,
                                  .by_momentum = (float)(outer->lr * outer->momentum)};
    }
    if (outer->inner_lr == 0) {
        return (rumor_outer_step){.keep = 1, .by_gap = 1};
    }
    return (rumor_outer_step){.keep = (float)outer->momentum,
                              .gain = (float)(1 / outer->inner_lr),
                              .by_momentum = (float)(outer->lr * outer->inner_lr)};
}

rumor_status rumor_engine_outer(rumor_optimizer *optimizer, const rumor_range *range,
                                const rumor_outer *outer, const float *flat, double scale,
                                void *stream, rumor_error *err)
{
    if (!optimizer->anchor) {
        return rumor_fail(err, RUMOR_INTERNAL, "an outer step came before its state was added");
    }
    rumor_pass pass = pass_over(optimizer, range, RUMOR_PASS_OUTER);
    pass.from = flat;
    pass.scale = (float)scale;
    pass.outer = outer_factors(outer);
    pass.outer.anchor = optimizer->anchor;
    pass.outer.momentum = optimizer->outer_momentum;
    return rumor_pass_run(optimizer, &pass, stream, err);
}
