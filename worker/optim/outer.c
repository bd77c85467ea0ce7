/* The passes that use the outer anchor and momentum. */
#include "worker/optim/internal.h"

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

rumor_status rumor_pass_use_outer(const rumor_optimizer *optimizer, const rumor_outer *outer,
                                  rumor_pass *pass, rumor_error *err)
{
    if (!optimizer->anchor) {
        return rumor_fail(err, RUMOR_INTERNAL, "an outer step came before its state was added");
    }
    pass->outer = outer ? outer_factors(outer) : (rumor_outer_step){0};
    pass->outer.anchor = optimizer->anchor;
    pass->outer.momentum = optimizer->outer_momentum;
    return RUMOR_OK;
}

rumor_status rumor_engine_outer_range(rumor_optimizer *optimizer, const rumor_range *range,
                                      const rumor_outer *outer, const float *from, double scale,
                                      bool leaves_weights, void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_OUTER);
    RUMOR_TRY(rumor_pass_use_outer(optimizer, outer, &pass, err));
    pass.from = from;
    pass.from_begin = pass.range.begin;
    pass.scale = (float)scale;
    pass.leaves_weights = leaves_weights;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_outer(rumor_optimizer *optimizer, const rumor_range *range,
                                const rumor_outer *outer, const float *flat, double scale,
                                void *stream, rumor_error *err)
{
    const float *from = range ? flat + range->begin : flat;
    return rumor_engine_outer_range(optimizer, range, outer, from, scale, false, stream, err);
}

rumor_status rumor_engine_encode_change(rumor_optimizer *optimizer, const rumor_range *range,
                                        const rumor_wire *wire, rumor_rounding rounding, void *box,
                                        void *stream, rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_OUTER);
    RUMOR_TRY(rumor_pass_use_outer(optimizer, NULL, &pass, err));
    rumor_pass_use_blocks(&pass, RUMOR_BLOCKS_ENCODE_CHANGE, wire);
    pass.blocks.rounding = rounding;
    pass.outbox = box;
    return rumor_pass_run(optimizer, &pass, stream, err);
}

rumor_status rumor_engine_apply_change(rumor_optimizer *optimizer, const rumor_range *range,
                                       const rumor_mean_change *change, void *stream,
                                       rumor_error *err)
{
    rumor_pass pass = rumor_pass_over(optimizer, range, RUMOR_PASS_OUTER);
    RUMOR_TRY(rumor_pass_use_outer(optimizer, &change->outer, &pass, err));
    rumor_pass_use_blocks(&pass, RUMOR_BLOCKS_APPLY_CHANGE, change->wire);
    pass.leaves_weights = change->leaves_weights;
    pass.inboxes[0] = change->mean;
    pass.inboxes[1] = change->own;
    pass.inbox_count = change->own ? 2 : 1;
    return rumor_pass_run(optimizer, &pass, stream, err);
}
