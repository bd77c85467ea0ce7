#include "worker/exchange/gradients.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/exchange/buckets.h"
#include "worker/exchange/drift.h"
#include "worker/exchange/tally.h"
#include "worker/optim/sources.h"

/* A loss in the last hop leaves some members a step ahead, and the others must then copy their
 * state. After this many bytes that is likely enough to pay for a confirmation. */
enum { MOST_UNCONFIRMED_BYTES = 1 << 20 };

/* What a team finds the highest of. */
typedef struct {
    rumor_guard_bid bid;
    rumor_drift_bid drift;
    /* A new rate reaches each rank at a moment of its own, but all must take it in one step. */
    double lr_scale;
    rumor_accord accord;
    double goes_on; /* 1 unless this is known to be its last step */
    /* Its number, and that negated; those who would end the step bid the lowest. */
    double substep, negated_substep;
    double is_unsent;        /* 1 unless its gradients are means already */
    rumor_findings findings; /* travels only where buckets overlap */
} step_figures;

struct rumor_gradients {
    const rumor_kit *kit;
    rumor_buffers *buffers;
    bool are_shared;
    rumor_arena arena;
    /* The section of the common group's plain tensors, if it has any. Only that is cut into
     * buckets and rounded: the ranks that replicate a tensor must get the same sums, in different
     * teams. */
    const rumor_section *plain;
    rumor_buckets *buckets;
    rumor_drift *drift;
    /* A vote for each tensor that has a gradient, and then one for a replica that trains. */
    double *own_votes;
    double *votes;
    uint8_t *notes;
    double *present;       /* for each tensor */
    double *replicas;      /* for each section */
    uint32_t ending_epoch; /* in which all said that the last step was their last; or 0 */
    uint32_t aligned_epoch;
    uint32_t aligned_step;
};

/* One attempt at a step's sums. */
typedef struct {
    rumor_gradients *gradients;
    const rumor_kit *kit;
    bool is_idle;
    void *stream;
    step_figures figures;
    rumor_tally tally;
    bool has_sums; /* in `flat` */
} attempt;

static bool has_replicators(const rumor_kit *kit)
{
    bool replicates = false;
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        replicates |= kit->layout->sections[i].replicated;
    }
    return replicates && kit->sync->model_axis >= 0;
}

bool rumor_gradients_are_shared(const rumor_kit *kit)
{
    return kit->sync->shares_gradients || has_replicators(kit);
}

const Rumor__V1__Team *rumor_gradients_replicators(const rumor_kit *kit)
{
    return has_replicators(kit)
               ? rumor_channel_assignment(kit->channel)->axes[kit->sync->model_axis]
               : NULL;
}

static rumor_tally describe_tally(const rumor_gradients *self, step_figures *figures)
{
    bool overlaps = rumor_buckets_overlap(self->buckets);
    return (rumor_tally){
        .votes = self->votes,
        .vote_count = self->kit->layout->tensor_count + 1,
        .figures = figures,
        .figure_bytes = sizeof *figures - (overlaps ? 0 : sizeof figures->findings),
    };
}

rumor_status rumor_gradients_create(const rumor_kit *kit, rumor_buffers *buffers,
                                    rumor_gradients **out, rumor_error *err)
{
    rumor_gradients *self = *out = malloc(sizeof *self);
    if (!self) {
        return rumor_fail_memory(err, "what a step needs");
    }
    *self = (rumor_gradients){
        .kit = kit, .buffers = buffers, .are_shared = rumor_gradients_are_shared(kit)};
    const rumor_engine_layout *layout = kit->layout;
    const rumor_section *first = layout->section_count > 0 ? layout->sections : NULL;
    if (first && first->own_group == RUMOR_COMMON_GROUP && !first->replicated && !first->external) {
        self->plain = first;
    }
    const rumor_range range = self->plain ? self->plain->range : (rumor_range){0};
    RUMOR_TRY(rumor_buckets_create(kit, &range, &self->buckets, err));
    RUMOR_TRY(rumor_drift_create(kit, &range, &self->drift, err));
    self->own_votes = RUMOR_NEW(&self->arena, double, layout->tensor_count + 1);
    self->votes = RUMOR_NEW(&self->arena, double, layout->tensor_count + 1);
    self->present = RUMOR_NEW(&self->arena, double, layout->tensor_count + 1);
    self->replicas = RUMOR_NEW(&self->arena, double, layout->section_count);
    rumor_tally tally = describe_tally(self, &(step_figures){0});
    self->notes = RUMOR_NEW(&self->arena, uint8_t, rumor_tally_note_room(&tally));
    return self->own_votes && self->votes && self->present && self->replicas && self->notes
               ? RUMOR_OK
               : rumor_fail_memory(err, "what a step needs");
}

void rumor_gradients_destroy(rumor_gradients *gradients)
{
    if (gradients) {
        rumor_buckets_destroy(gradients->buckets);
        rumor_drift_destroy(gradients->drift);
        rumor_arena_free(&gradients->arena);
    }
    free(gradients);
}

static const Rumor__V1__Team *sharers_of(const rumor_kit *kit)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    return kit->sync->traits->lock_step ? assignment->replicas : assignment->group;
}

static rumor_status average_weights(const rumor_kit *kit, const rumor_range *range, void *stream,
                                    rumor_error *err)
{
    const Rumor__V1__Team *sharers = sharers_of(kit);
    RUMOR_TRY(rumor_guard_measure(kit->guard, stream, err));
    RUMOR_TRY(rumor_engine_export(kit->optimizer, range, kit->flat, 1, stream, err));
    rumor_magnitude magnitude = rumor_guard_magnitude(kit->guard);
    rumor_guard_bid bid;
    rumor_reduce_part parts[] = {rumor_guard_place_bid(magnitude, &bid),
                                 rumor_kit_flat_part(kit, range)};
    RUMOR_TRY(rumor_channel_reduce(kit->channel, sharers, parts, RUMOR_COUNT(parts), stream, err));
    RUMOR_TRY(rumor_guard_judge(kit->guard, magnitude, &bid, err));
    return rumor_engine_average(kit->optimizer, range, kit->flat, sharers->size, stream, err);
}

/* Weights travel in fp32, so on a narrower wire less often: they cost at most what gradients do. */
static bool undoes_drift(const rumor_gradients *self, uint32_t step)
{
    const rumor_wire *wire = rumor_buckets_wire(self->buckets, sharers_of(self->kit));
    uint32_t steps_apart = (uint32_t)ceil(sizeof(float) / rumor_wire_value_bytes(wire));
    return rumor_drift_was_found(self->drift) && step % steps_apart == 0;
}

/* It needs no commit: whoever misses it does it again with the others in the next epoch. */
rumor_status rumor_gradients_align(rumor_gradients *gradients, void *stream, rumor_error *err)
{
    const rumor_kit *kit = gradients->kit;
    uint32_t epoch = rumor_channel_epoch(kit->channel);
    uint32_t step = rumor_channel_progress(kit->channel).step;
    bool is_done = gradients->aligned_epoch == epoch && gradients->aligned_step == step;
    if (!kit->sync->shares_gradients || is_done || sharers_of(kit)->size < 2) {
        return RUMOR_OK;
    }
    /* First, or the mean would hide that they go on drifting. */
    RUMOR_TRY(rumor_drift_measure(gradients->drift, stream, err));
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_section *section = &kit->layout->sections[i];
        if (section->external || (section == gradients->plain && undoes_drift(gradients, step))) {
            RUMOR_TRY(average_weights(kit, &section->range, stream, err));
        }
    }
    RUMOR_TRY(rumor_buffers_agree(gradients->buffers, sharers_of(kit), step, stream, err));
    gradients->aligned_epoch = epoch;
    gradients->aligned_step = step;
    return RUMOR_OK;
}

bool rumor_gradients_overlap(const rumor_gradients *gradients)
{
    return rumor_buckets_overlap(gradients->buckets) &&
           !rumor_engine_accumulates(gradients->kit->optimizer);
}

static bool may_have_ended(const rumor_gradients *self)
{
    return self->ending_epoch != 0 && self->ending_epoch == rumor_channel_epoch(self->kit->channel);
}

static bool follows_substep(const rumor_kit *kit)
{
    return rumor_channel_progress(kit->channel).substeps > 0;
}

/* A step that may not be needed begins with that question, so nothing goes before it. */
static bool overlap_now(const rumor_gradients *self)
{
    return rumor_buckets_overlap(self->buckets) && rumor_channel_is_open(self->kit->channel) &&
           !follows_substep(self->kit) && !may_have_ended(self) && sharers_of(self->kit) &&
           sharers_of(self->kit)->size > 1;
}

bool rumor_gradients_announce(rumor_gradients *gradients, uint32_t tensor, void *gradient)
{
    return rumor_gradients_overlap(gradients) && overlap_now(gradients) &&
           rumor_buckets_announce(gradients->buckets, tensor, gradient);
}

rumor_status rumor_gradients_advance(rumor_gradients *gradients, void *stream, rumor_error *err)
{
    return rumor_buckets_advance(gradients->buckets, sharers_of(gradients->kit), stream, err);
}

rumor_status rumor_gradients_make_way(rumor_gradients *gradients, void *stream, rumor_error *err)
{
    return overlap_now(gradients)
               ? rumor_buckets_make_way(gradients->buckets, sharers_of(gradients->kit), stream, err)
               : RUMOR_OK;
}

static rumor_status gather(const attempt *self, const rumor_section *section, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    return rumor_engine_gather_box(kit->optimizer, &section->range, self->is_idle, rumor_wires,
                                   (rumor_rounding){0}, kit->flat + section->range.begin,
                                   self->stream, err);
}

/* Gradients of weights that have gone bad are bad too. */
static rumor_status measure_weights(const attempt *self, rumor_error *err)
{
    return sharers_of(self->kit)->size > 1
               ? rumor_guard_measure(self->kit->guard, self->stream, err)
               : RUMOR_OK;
}

static rumor_status post_tally(attempt *self, const Rumor__V1__Team *team,
                               const rumor_section *rider, rumor_ticket *ticket, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    memcpy(self->tally.votes, self->gradients->own_votes, self->tally.vote_count * sizeof(double));
    rumor_guard_place_bid(rumor_guard_magnitude(kit->guard), &self->figures.bid);
    rumor_reduce_part part =
        rider ? rumor_kit_flat_part(kit, &rider->range) : (rumor_reduce_part){0};
    return rumor_tally_post(&self->tally, kit->channel, team, rider ? &part : NULL, self->stream,
                            ticket, err);
}

static rumor_status count_tally(attempt *self, const Rumor__V1__Team *team, int32_t own_group,
                                rumor_ticket ticket, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const rumor_engine_layout *layout = kit->layout;
    RUMOR_TRY(rumor_channel_wait(kit->channel, ticket, err));
    rumor_tally_count(&self->tally, team);
    for (size_t i = 0; i < layout->tensor_count; i++) {
        if (layout->tensors[i].own_group == own_group) {
            self->gradients->present[i] = self->tally.votes[i];
        }
    }
    for (size_t i = 0; i < layout->section_count; i++) {
        if (layout->sections[i].own_group == own_group && !layout->sections[i].external) {
            self->gradients->replicas[i] = RUMOR_MAX(self->tally.votes[layout->tensor_count], 1);
        }
    }
    return rumor_guard_judge(kit->guard, rumor_guard_magnitude(kit->guard), &self->figures.bid,
                             err);
}

static rumor_status sum_replicated(attempt *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    const Rumor__V1__Team *team = rumor_gradients_replicators(kit);
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_section *section = &kit->layout->sections[i];
        rumor_reduce_part parts[] = {rumor_kit_flat_part(kit, &section->range),
                                     {RUMOR_MAX_HOST_DOUBLES, &self->figures.lr_scale, 1}};
        RUMOR_TRY(section->replicated ? gather(self, section, err) : RUMOR_OK);
        if (section->replicated && team) {
            RUMOR_TRY(rumor_channel_reduce(kit->channel, team, parts, RUMOR_COUNT(parts),
                                           self->stream, err));
        }
    }
    return RUMOR_OK;
}

/* A group's replicated section, summed over its team, and the plain one that is left; or NULL. */
static rumor_status sum_all_but_plain(attempt *self, const Rumor__V1__Team *team, int32_t own_group,
                                      const rumor_section **plain, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    *plain = NULL;
    for (size_t i = 0; i < kit->layout->section_count; i++) {
        const rumor_section *section = &kit->layout->sections[i];
        rumor_reduce_part part = rumor_kit_flat_part(kit, &section->range);
        if (section->own_group == own_group && section->replicated) {
            RUMOR_TRY(rumor_channel_reduce(kit->channel, team, &part, 1, self->stream, err));
        } else if (section->own_group == own_group && !section->external) {
            *plain = section;
        }
    }
    return RUMOR_OK;
}

/* One collective, of the tally and a section that may be NULL. */
static rumor_status sum_with_tally(attempt *self, const Rumor__V1__Team *team, int32_t own_group,
                                   const rumor_section *section, rumor_error *err)
{
    rumor_ticket ticket = 0;
    RUMOR_TRY(section ? gather(self, section, err) : RUMOR_OK);
    RUMOR_TRY(post_tally(self, team, section, &ticket, err));
    return count_tally(self, team, own_group, ticket, err);
}

static bool wants_confirmation(const rumor_gradients *self, const Rumor__V1__Team *team)
{
    const rumor_kit *kit = self->kit;
    double value_bytes = rumor_wire_value_bytes(rumor_buckets_wire(self->buckets, team));
    /* On a GPU, the link ends every collective with one. */
    return kit->device->is_host && self->plain &&
           (double)self->plain->range.count * value_bytes > MOST_UNCONFIRMED_BYTES;
}

/* The tally follows the buckets, at once or as their confirmation. */
static rumor_status close_buckets(attempt *self, const Rumor__V1__Team *team, rumor_error *err)
{
    rumor_buckets *buckets = self->gradients->buckets;
    rumor_ticket ticket = 0;
    RUMOR_TRY(wants_confirmation(self->gradients, team) ? rumor_buckets_wait(buckets, err)
                                                        : RUMOR_OK);
    RUMOR_TRY(post_tally(self, team, NULL, &ticket, err));
    rumor_status status = rumor_buckets_wait(buckets, err);
    /* Whatever happened, the link must be done with the tally. */
    rumor_status counted =
        count_tally(self, team, RUMOR_COMMON_GROUP, ticket, status == RUMOR_OK ? err : NULL);
    return status == RUMOR_OK ? counted : status;
}

/* The weights are measured while the buckets travel: nothing is applied without the tally. */
static rumor_status sum_in_buckets(attempt *self, const Rumor__V1__Team *team, bool is_measured,
                                   rumor_error *err)
{
    rumor_buckets *buckets = self->gradients->buckets;
    rumor_findings *findings = &self->figures.findings;
    self->tally.notes =
        rumor_buckets_wire(buckets, team) != rumor_wires ? self->gradients->notes : NULL;
    RUMOR_TRY(rumor_buckets_send_rest(buckets, team, self->is_idle, self->stream, findings, err));
    RUMOR_TRY(is_measured ? RUMOR_OK : measure_weights(self, err));
    RUMOR_TRY(close_buckets(self, team, err));
    bool was_mended = false;
    RUMOR_TRY(
        rumor_buckets_mend(buckets, team, findings, self->is_idle, self->stream, &was_mended, err));
    RUMOR_TRY(was_mended ? close_buckets(self, team, err) : RUMOR_OK);
    return rumor_buckets_conclude(buckets, team, findings, self->stream, err);
}

static rumor_status sum_all(attempt *self, rumor_error *err)
{
    const rumor_gradients *gradients = self->gradients;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->kit->channel);
    const Rumor__V1__Team *sharers = sharers_of(self->kit);
    bool is_in_buckets =
        sharers->size > 1 &&
        (rumor_buckets_count(gradients->buckets) > 1 || wants_confirmation(gradients, sharers) ||
         rumor_buckets_wire(gradients->buckets, sharers) != rumor_wires);
    bool measures_first = !is_in_buckets || assignment->n_own_groups > 0;
    RUMOR_TRY(measures_first ? measure_weights(self, err) : RUMOR_OK);
    RUMOR_TRY(sum_replicated(self, err));
    const rumor_section *plain = NULL;
    for (size_t i = 0; i < assignment->n_own_groups; i++) {
        RUMOR_TRY(sum_all_but_plain(self, assignment->own_groups[i], (int32_t)i, &plain, err));
        RUMOR_TRY(sum_with_tally(self, assignment->own_groups[i], (int32_t)i, plain, err));
    }
    RUMOR_TRY(sum_all_but_plain(self, sharers, RUMOR_COMMON_GROUP, &plain, err));
    return is_in_buckets ? sum_in_buckets(self, sharers, measures_first, err)
                         : sum_with_tally(self, sharers, RUMOR_COMMON_GROUP, plain, err);
}

/* After a substep the tally goes first, since few gradients need to follow, and often none. */
static rumor_status sum_more(attempt *self, rumor_error *err)
{
    rumor_gradients *gradients = self->gradients;
    rumor_buckets *buckets = gradients->buckets;
    const Rumor__V1__Team *team = sharers_of(self->kit);
    self->tally.notes = rumor_buckets_wire(buckets, team) != rumor_wires ? gradients->notes : NULL;
    RUMOR_TRY(sum_with_tally(self, team, RUMOR_COMMON_GROUP, NULL, err));
    bool any = false;
    for (size_t i = 0; i < self->kit->layout->tensor_count; i++) {
        any |= gradients->present[i] > 0;
    }
    self->has_sums = any && self->figures.is_unsent != 0;
    if (!self->has_sums) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_buckets_send_present(buckets, team, gradients->present, self->is_idle,
                                         self->stream, err));
    RUMOR_TRY(close_buckets(self, team, err));
    return rumor_buckets_unpack(buckets, team, self->stream, err);
}

/* With a step's first sums, the weights that it began with are judged too. */
static rumor_status sum_first(attempt *self, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    self->figures.drift = rumor_drift_place_bid(self->gradients->drift);
    RUMOR_TRY(sum_all(self, err));
    self->has_sums = true;
    rumor_drift_judge(self->gradients->drift, &self->figures.drift);
    /* A node's members go bad together, so where there are other nodes those must judge. */
    const Rumor__V1__Team *sharers = sharers_of(kit);
    if (sharers->size > 1 &&
        sharers->size == rumor_channel_assignment(kit->channel)->replicas->size) {
        rumor_guard_settle(kit->guard, rumor_guard_magnitude(kit->guard).now, NULL);
    }
    return RUMOR_OK;
}

static void bid_for_substep(step_figures *figures, rumor_substep substep)
{
    figures->substep = substep.number;
    figures->negated_substep = substep.number > 0 ? -figures->substep : -INFINITY;
    figures->is_unsent = !substep.are_means;
}

static rumor_status agree_on_substep(const step_figures *highest, rumor_substep *substep,
                                     rumor_error *err)
{
    substep->number = (uint32_t)highest->substep;
    if (substep->number > 0 && highest->substep != -highest->negated_substep) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "one replica steps optimizer %u while another steps optimizer %u; those "
                          "that share gradients must step their optimizers in the same order",
                          (uint32_t)-highest->negated_substep, substep->number);
    }
    return RUMOR_OK;
}

/* The caller's own optimizer needs somewhere to find a gradient that only its peers had. */
static rumor_status ask_for_gradients(const rumor_gradients *self, rumor_error *err)
{
    const rumor_hooks *hooks = self->kit->hooks;
    for (uint32_t i = 0; hooks->add_gradient && i < self->kit->layout->tensor_count; i++) {
        if (self->present[i] > 0 && self->own_votes[i] == 0) {
            RUMOR_TRY(hooks->add_gradient(hooks->context, i, err));
        }
    }
    return RUMOR_OK;
}

static bool goes_on(const rumor_kit *kit, bool has_finished)
{
    uint32_t next = rumor_channel_progress(kit->channel).step + 1;
    /* Replicators are in other teams, which could decide otherwise. */
    return has_replicators(kit) ||
           (!has_finished && next != rumor_channel_expected_steps(kit->channel));
}

/* It spares those who have all finished a whole model of zeros. */
static rumor_status ask_who_trains(const rumor_kit *kit, void *stream, uint32_t *training,
                                   rumor_error *err)
{
    double count = *training;
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &count, 1};
    RUMOR_TRY(rumor_channel_reduce(kit->channel, sharers_of(kit), &part, 1, stream, err));
    *training = (uint32_t)count;
    return RUMOR_OK;
}

rumor_status rumor_gradients_reduce(rumor_gradients *gradients, bool has_finished, void *stream,
                                    rumor_update *update, uint32_t *training, rumor_accord *accord,
                                    rumor_error *err)
{
    const rumor_kit *kit = gradients->kit;
    *training = !has_finished;
    if (!gradients->are_shared) {
        return RUMOR_OK;
    }
    if (may_have_ended(gradients)) {
        RUMOR_TRY(ask_who_trains(kit, stream, training, err));
        if (*training == 0) {
            return RUMOR_OK;
        }
    }
    size_t last = kit->layout->tensor_count;
    rumor_engine_list_present(kit->optimizer, has_finished, gradients->own_votes);
    gradients->own_votes[last] = !has_finished;
    attempt step = {.gradients = gradients, .kit = kit, .is_idle = has_finished, .stream = stream};
    step.figures.lr_scale = update->lr_scale;
    step.tally = describe_tally(gradients, &step.figures);
    step.figures.goes_on = goes_on(kit, has_finished);
    step.figures.accord = *accord;
    bid_for_substep(&step.figures, update->substep);
    RUMOR_TRY(follows_substep(kit) ? sum_more(&step, err) : sum_first(&step, err));
    RUMOR_TRY(agree_on_substep(&step.figures, &update->substep, err));
    *accord = step.figures.accord;
    bool ends = step.figures.goes_on == 0 || (accord->stops_training != 0 && !has_replicators(kit));
    gradients->ending_epoch =
        ends && update->substep.number == 0 ? rumor_channel_epoch(kit->channel) : 0;
    *training = (uint32_t)gradients->votes[last];
    update->lr_scale = step.figures.lr_scale;
    if (!step.has_sums) {
        return RUMOR_OK;
    }
    update->reduced = kit->flat;
    update->replicas = gradients->replicas;
    update->present = gradients->present;
    /* One replica's NaN must not reach the others' models. */
    update->force_check = sharers_of(kit)->size > 1;
    return ask_for_gradients(gradients, err);
}

rumor_reduced rumor_gradients_reduced(const rumor_gradients *gradients, const rumor_range *range)
{
    const Rumor__V1__Team *sharers = sharers_of(gradients->kit);
    const rumor_wire *wire = rumor_buckets_wire(gradients->buckets, sharers);
    if (wire == rumor_wires || range->begin >= gradients->plain->range.count) {
        return (rumor_reduced){rumor_wires, gradients->kit->flat + range->begin, 1};
    }
    return (rumor_reduced){wire, rumor_buckets_box(gradients->buckets, range->begin),
                           (float)sharers->size};
}
