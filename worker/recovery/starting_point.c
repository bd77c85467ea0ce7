/* Where the members of an epoch go on from. */
#include <math.h>

#include "worker/recovery/internal.h"

/* Above any number of replicas. */
static const double REPLICAS_RADIX = 1 << 20;

/* What members compare as they enter. Of each, the highest counts. */
typedef struct {
    double step;
    double round;
    double round_pending;
    double planned_step;
    double planned_round;
    double fell_back; /* to an older checkpoint than the one that the coordinator planned with */
    double resizes_and_replicas;
    double stretch_step;
    double stretch_batches;
    double negated_magnitude;
    rumor_accord accord;
} starting_point;

/* No survivor's model has anything of a step from this one on, so the new size starts here. */
static rumor_stretch stretch_from(const starting_point *start, uint32_t replicas)
{
    rumor_stretch latest = {.resizes = (uint32_t)(start->resizes_and_replicas / REPLICAS_RADIX),
                            .replicas = (uint32_t)fmod(start->resizes_and_replicas, REPLICAS_RADIX),
                            .first_step = (uint32_t)start->stretch_step,
                            .batches = (uint64_t)start->stretch_batches};
    if (latest.replicas == replicas) {
        return latest;
    }
    uint32_t step = (uint32_t)start->step;
    return (rumor_stretch){latest.resizes + 1, replicas, step,
                           rumor_stretch_batches(&latest, step)};
}

/* Steps taken alone and checkpoints are unknown to the coordinator. Going on from the highest step
 * keeps everyone on one schedule, with rounds and checkpoints at the same steps. */
rumor_status rumor_starting_point_agree(rumor_recovery *self, bool fell_back, void *stream,
                                        rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    const rumor_state *state = rumor_holding_state(self);
    const Rumor__V1__Progress *start = assignment->start;
    const rumor_stretch *stretch = &state->stretch;
    /* A new process may have loaded weights that had just run away, so it asks what is usual. */
    bool is_new = rumor_guard_magnitude(self->kit->guard).usual == 0;
    if (is_new) {
        RUMOR_TRY(rumor_guard_measure(self->kit->guard, stream, err));
    }
    rumor_magnitude magnitude = rumor_guard_magnitude(self->kit->guard);
    starting_point highest = {
        .step = state->progress.step,
        .round = state->progress.round,
        .round_pending = state->round_pending,
        .planned_step = start ? start->step : 0,
        .planned_round = start ? start->round : 0,
        .fell_back = fell_back,
        .resizes_and_replicas = stretch->resizes * REPLICAS_RADIX + stretch->replicas,
        .stretch_step = stretch->first_step,
        .stretch_batches = (double)stretch->batches,
        .negated_magnitude = is_new ? -magnitude.now : -magnitude.usual,
        .accord = rumor_channel_heard(self->channel),
    };
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, &highest, sizeof highest / sizeof(double)};
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replicas, &part, 1, stream, err));
    if (is_new) {
        rumor_guard_begin(self->kit->guard, (float)-highest.negated_magnitude);
    }
    RUMOR_TRY(rumor_channel_reduce(self->channel, assignment->replica, &part, 1, stream, err));
    if (highest.fell_back == 0) {
        highest.step = fmax(highest.step, highest.planned_step);
        highest.round = fmax(highest.round, highest.planned_round);
    }
    rumor_progress progress = {.outer_steps = state->progress.outer_steps,
                               .step = (uint32_t)highest.step,
                               .round = (uint32_t)highest.round};
    if (self->kit->sync->staleness > 1 && !self->kit->sync->needs_peers &&
        state->progress.step < progress.step) {
        progress.step = rumor_channel_jump_target(self->channel, progress.step);
    }
    RUMOR_TRY(rumor_channel_commit(self->channel, progress, err));
    rumor_channel_agree(self->channel, highest.accord);
    rumor_exchange_set_state(self->exchange,
                             (rumor_exchange_state){.weight = state->weight,
                                                    .round_pending = highest.round_pending != 0});
    rumor_holding_set_stretch(self, stretch_from(&highest, self->origin->replicas));
    return RUMOR_OK;
}
