/* A simulated worker's transport and training thread. Each member finishes a collective at a tick
 * of its own, so an abort leaves it finished on only some. */
#include "tests/unit/jobs/sim.h"

enum { OUTER_EVERY = 3 };

static uint64_t stir(uint64_t value, uint64_t first, uint64_t second)
{
    uint64_t state = value ^ (first << 32) ^ second;
    return rumor_random_next(&state);
}

void sim_training_offer_checkpoint(const sim *self, sim_process *process)
{
    if (self->checkpoint_step > 0) {
        process->standing.has_checkpoint_case = RUMOR__V1__STANDING__HAS_CHECKPOINT_CHECKPOINT_STEP;
        process->standing.checkpoint_step = self->checkpoint_step;
        process->standing.checkpoint_round = self->checkpoint_step;
    }
}

void sim_training_save(sim *self, sim_process *process, uint32_t step)
{
    const Rumor__V1__GridSpec *grid = self->desk.spec->grid;
    self->parting_steps[rumor_shard_of(grid, process->rank)] = step;
    bool complete = true;
    for (uint32_t shard = 0; shard < rumor_shard_count(grid); shard++) {
        complete &= self->parting_steps[shard] == step;
    }
    if (complete) {
        self->checkpoint_step = RUMOR_MAX(self->checkpoint_step, step);
    }
    sim_training_offer_checkpoint(self, process);
}

static void update_activity(const sim *self, sim_process *process)
{
    int64_t now_ms = self->desk.now_ms;
    Rumor__V1__Standing *standing = &process->standing;
    Rumor__V1__Activity activity = SIM_ACTIVITY(TRAINING);
    if (now_ms < process->loading_ms || (process->stage != SIM_MEMBER && !standing->activity)) {
        activity = SIM_ACTIVITY(LOADING);
    } else if (standing->activity == SIM_ACTIVITY(FINISHED)) {
        activity = SIM_ACTIVITY(FINISHED);
    } else if (now_ms < process->away_ms) {
        activity = SIM_ACTIVITY(AWAY);
    } else if (standing->holding && process->progress.step >= self->total_steps) {
        activity = SIM_ACTIVITY(FINISHED);
        standing->finish_round = process->progress.round;
    }
    bool warming_up = process->warming_ms && (now_ms < process->warming_ms || !process->has_held);
    process->has_news |= activity != standing->activity || warming_up != standing->warming_up;
    standing->activity = activity;
    standing->warming_up = warming_up;
    standing->stalled_seconds =
        now_ms < process->stuck_ms ? standing->stalled_seconds + SIM_TICK_MS / 1000.0 : 0;
}

static bool is_blocked(const sim *self, uint32_t rank, uint32_t other)
{
    return rank == self->unreachable || other == self->unreachable ||
           (RUMOR_MIN(rank, other) == self->blocked[0] &&
            RUMOR_MAX(rank, other) == self->blocked[1]);
}

static void break_link(sim *self, sim_process *process, uint32_t peer)
{
    process->link_broken = true;
    process->failure.epoch = process->epoch;
    process->failure.has_peer_case = self->silent_transport
                                         ? RUMOR__V1__LINK_FAILURE__HAS_PEER__NOT_SET
                                         : RUMOR__V1__LINK_FAILURE__HAS_PEER_PEER;
    process->failure.peer = peer;
    process->failure.message = "connection reset";
    process->standing.failure = &process->failure;
    process->has_news = true;
}

static bool link_is_up(sim *self, sim_process *process)
{
    bool connected = true;
    for (size_t i = 0; !process->link_broken && i < process->assignment->n_peers; i++) {
        uint32_t rank = process->assignment->peers[i]->rank;
        const sim_process *peer = self->epochs[process->epoch]->members[rank];
        bool hung_up = peer->epoch != process->epoch && self->desk.now_ms >= peer->frozen_ms;
        if ((hung_up && !self->silent_transport) || is_blocked(self, process->rank, rank)) {
            break_link(self, process, rank);
        }
        connected &= peer->epoch == process->epoch && peer->assignment;
    }
    if (connected && !process->link_broken && process->standing.up_epoch != process->epoch) {
        process->standing.up_epoch = process->epoch;
        process->has_news = true;
    }
    return !process->link_broken && process->standing.up_epoch == process->epoch;
}

static void take_state(sim_process *process)
{
    process->standing.holding = process->has_held = process->has_news = true;
}

static void restore(const sim *self, sim_process *process)
{
    uint32_t step = process->assignment->restore_step;
    uint32_t replica = rumor_axis_index(process->assignment->grid, "data", process->rank);
    process->model =
        (sim_model){.common = step,
                    .own = stir(step, 0, self->own_group_size ? replica / self->own_group_size : 0),
                    .anchor = step,
                    .replicated = step,
                    .history = process->epoch,
                    .restore_step = step};
    process->progress.outer_steps = step / OUTER_EVERY;
    process->progress.step = process->progress.round = step;
    take_state(process);
}

static void apply_copy(const Rumor__V1__Copy *copy, const sim_process *source, sim_process *target)
{
    const Rumor__V1__GridSpec *grid = target->assignment->grid;
    uint64_t own = target->model.own;
    switch (copy->scope) {
    case RUMOR__V1__SCOPE__SCOPE_OWN_GROUP:
        target->model.own = source->model.own;
        break;
    case RUMOR__V1__SCOPE__SCOPE_OUTER:
        target->model.anchor = source->model.anchor;
        target->progress.outer_steps = source->progress.outer_steps;
        break;
    case RUMOR__V1__SCOPE__SCOPE_REPLICATED:
        if (rumor_axis_move(grid, "model", source->rank, 0) ==
            rumor_axis_move(grid, "model", target->rank, 0)) {
            target->model.replicated = source->model.replicated;
        }
        break;
    default:
        target->model = source->model;
        target->model.own = copy->scope == RUMOR__V1__SCOPE__SCOPE_ALL ? source->model.own : own;
        target->progress = source->progress;
        take_state(target);
    }
}

static bool can_work(const sim *self, const sim_process *process)
{
    return self->desk.now_ms >= RUMOR_MAX(process->frozen_ms, process->stuck_ms) &&
           process->standing.activity != SIM_ACTIVITY(AWAY);
}

static const Rumor__V1__Copy *next_copy(const sim *self, const sim_process *process, uint32_t epoch)
{
    bool ready = process->epoch == epoch && process->assignment && process->restored &&
                 !process->link_broken && can_work(self, process);
    return ready && process->copies_done < process->assignment->n_copies
               ? process->assignment->copies[process->copies_done]
               : NULL;
}

/* A copy blocks both ends, as on a real link, so a bad order would hang the job. */
static void receive_copy(sim *self, sim_process *target, const Rumor__V1__Copy *copy)
{
    sim_process *source = self->epochs[target->epoch]->members[copy->source];
    const Rumor__V1__Copy *offered = next_copy(self, source, target->epoch);
    if (!offered || offered->target != target->rank ||
        (source->has_held && !source->standing.holding)) {
        return;
    }
    sim_require(self, offered->scope == copy->scope && offered->source == copy->source);
    target->copying_ms += SIM_TICK_MS;
    if (target->copying_ms >= self->copy_ms) {
        apply_copy(copy, source, target);
        target->copying_ms = 0;
        target->copies_done++;
        source->copies_done++;
    }
}

static bool heal(sim *self, sim_process *process)
{
    if (!process->restored && process->assignment->has_restore_case) {
        restore(self, process);
    } else if (!process->restored && !process->has_held) {
        process->model.history = process->epoch;
    }
    process->restored = true;
    const Rumor__V1__Copy *copy = next_copy(self, process, process->epoch);
    if (copy && copy->target == process->rank) {
        receive_copy(self, process, copy);
    }
    return process->copies_done == process->assignment->n_copies &&
           (process->standing.holding || !process->has_held);
}

static bool all_have_posted(const sim_epoch *epoch, uint32_t count)
{
    for (uint32_t rank = 0; rank < SIM_RANKS; rank++) {
        if (epoch->members[rank] && epoch->assignments[rank]->mixes &&
            epoch->posted[rank] < count) {
            return false;
        }
    }
    return true;
}

/* The mixing ranks go on from their highest step and round. */
static bool agree(sim *self, sim_process *process)
{
    sim_epoch *epoch = self->epochs[process->epoch];
    const Rumor__V1__Progress *start = process->assignment->start;
    if (epoch->posted[process->rank] == 0) {
        epoch->posted[process->rank] = 1;
        epoch->models[process->rank] = process->model;
        epoch->progress[process->rank] = process->progress;
        epoch->step = RUMOR_MAX(epoch->step, RUMOR_MAX(start->step, process->progress.step));
        epoch->round = RUMOR_MAX(epoch->round, RUMOR_MAX(start->round, process->progress.round));
    }
    if (!epoch->agreed && all_have_posted(epoch, 1)) {
        epoch->agreed = true;
        sim_check_models(self, epoch, process->assignment);
    }
    if (epoch->agreed) {
        process->progress.step = epoch->step;
        process->progress.round = epoch->round;
    }
    return epoch->agreed;
}

static void begin_epoch(sim *self, sim_process *process)
{
    const Rumor__V1__Assignment *assignment = process->assignment;
    if (!heal(self, process) || (assignment->mixes && !agree(self, process))) {
        return;
    }
    if (assignment->purpose == SIM_PURPOSE(MEAN)) {
        process->mean_epoch = process->epoch;
        process->result.disagreement = 0.01 * process->rank;
    } else if (assignment->purpose == SIM_PURPOSE(PUBLISH)) {
        sim_require(self, process->mean_epoch == process->directive.mean_epoch);
        process->result.accuracy = 0.75;
    }
    process->result.steps = process->progress.step;
    process->standing.done_epoch = process->epoch;
    if (assignment->mixes) {
        process->standing.mixed_epoch = process->epoch;
        self->last_mixed_epoch = RUMOR_MAX(self->last_mixed_epoch, process->epoch);
    }
    take_state(process);
}

static void train(sim *self, sim_process *process)
{
    sim_epoch *epoch = self->epochs[process->epoch];
    uint32_t posted = epoch->posted[process->rank] = process->progress.round - epoch->round + 2;
    if (!all_have_posted(epoch, posted)) {
        return;
    }
    const Rumor__V1__SyncSpec *sync = self->desk.spec->sync;
    uint32_t replica = rumor_axis_index(process->assignment->grid, "data", process->rank);
    uint32_t node = strcmp(sync->algorithm, "allreduce") ? rumor_group_of(sync->group, replica) : 0;
    sim_model *model = &process->model;
    model->common = stir(model->common, process->epoch, node);
    model->replicated = stir(model->replicated, process->epoch, node);
    model->own = stir(model->own, process->epoch, 0);
    if (++process->progress.round % OUTER_EVERY == 0 && sync->outer) {
        model->anchor = stir(model->anchor, process->epoch, 0);
        process->progress.outer_steps++;
    }
    process->progress.step += process->standing.activity == SIM_ACTIVITY(TRAINING);
    if (self->checkpoint_every && process->progress.step % self->checkpoint_every == 0) {
        sim_training_save(self, process, process->progress.step);
    }
}

void sim_training_tick(sim *self, sim_process *process)
{
    update_activity(self, process);
    if (!process->epoch || !process->assignment || !link_is_up(self, process) ||
        !can_work(self, process)) {
        return;
    }
    if (process->standing.done_epoch != process->epoch) {
        begin_epoch(self, process);
    } else if (process->assignment->mixes && process->assignment->purpose == SIM_PURPOSE(TRAIN) &&
               process->standing.holding) {
        train(self, process);
    }
}
