/* What must hold of the workers' bits in every run of the simulated job. */
#include <math.h>
#include <xxhash.h>

#include "tests/unit/fakes/wraps.h"
#include "tests/unit/sim/sim.h"
#include "worker/exchange/guard.h"
#include "worker/optim/engine.h"

enum { MOST_ROUNDS_APART = 8 };

/* Training keeps every weight near 1. */
static const float LARGEST_SOUND = 50;

sim_model sim_model_of(sim_process *process)
{
    rumor_worker_info info = sim_info(process);
    sim_model model = {.is_taken = true,
                       .is_sound = true,
                       .step = info.step,
                       .round = info.round,
                       .lineage = process->lineage};
    memcpy(model.weights, process->weights, sizeof model.weights);
    memcpy(model.momenta, process->momenta, sizeof model.momenta);
    bool is_finite = true;
    for (int32_t t = 0; t < SIM_TENSORS; t++) {
        fake_require(sim_current()->has_substeps ||
                     rumor_optimizer_read_slot(process->optimizer, t, "momentum_buffer",
                                               model.momenta[t], sizeof model.momenta[t], NULL,
                                               NULL) == RUMOR_OK);
        for (size_t i = 0; i < SIM_WIDTH; i++) {
            is_finite &= isfinite(model.weights[t][i]);
            model.is_sound &= fabsf(model.weights[t][i]) < LARGEST_SOUND;
        }
    }
    const float *anchor = rumor_engine_anchor(process->optimizer);
    size_t count = rumor_engine_describe(process->optimizer)->flat_count;
    model.anchor_hash = anchor ? XXH3_64bits(anchor, count * sizeof *anchor) : 0;

    /* Weights that are not finite never spread. */
    fake_require(is_finite || process->is_spoiled);
    fake_require(model.is_sound || process->is_spoiled || sim_current()->has_run_away);
    process->is_spoiled &= !model.is_sound;
    return model;
}

static bool has_same_bits(const float *first, const float *second)
{
    return memcmp((const void *)first, (const void *)second, SIM_WIDTH * sizeof(float)) == 0;
}

static bool has_same(const sim_model *first, const sim_model *second, sim_tensor tensor)
{
    return has_same_bits(first->weights[tensor], second->weights[tensor]) &&
           has_same_bits(first->momenta[tensor], second->momenta[tensor]);
}

/* What must be identical is. A worker has yet to find out that its own weights have gone bad. */
static void check_bits(const sim *self, const Rumor__V1__Assignment *assignment,
                       const sim_model *models, uint32_t rank, uint32_t other)
{
    const Rumor__V1__GridSpec *grid = assignment->grid;
    const Rumor__V1__SyncSpec *sync = assignment->sync;
    const sim_model *mine = &models[rank];
    const sim_model *theirs = &models[other];
    uint32_t replica = rumor_axis_index(grid, "data", rank);
    uint32_t other_replica = rumor_axis_index(grid, "data", other);
    if (!mine->is_sound || !theirs->is_sound) {
        return;
    }
    if (rumor_axis_move(grid, "model", rank, 0) == rumor_axis_move(grid, "model", other, 0)) {
        fake_require(has_same(mine, theirs, SIM_REPLICATED));
    }
    if (rumor_shard_of(grid, rank) != rumor_shard_of(grid, other)) {
        return;
    }
    if (strcmp(sync->algorithm, "allreduce") == 0 ||
        rumor_group_of(sync->group, replica) == rumor_group_of(sync->group, other_replica)) {
        fake_require(has_same(mine, theirs, SIM_COMMON) && has_same(mine, theirs, SIM_REPLICATED));
        fake_require(self->own_group_size || has_same(mine, theirs, SIM_OWN));
    }
    if (self->own_group_size &&
        replica / self->own_group_size == other_replica / self->own_group_size) {
        fake_require(has_same(mine, theirs, SIM_OWN));
    }
}

static void check_healed_pair(const sim *self, const sim_epoch *epoch, uint32_t rank,
                              uint32_t other)
{
    const Rumor__V1__GridSpec *grid = epoch->assignments[rank]->grid;
    const sim_model *mine = &epoch->healed[rank];
    const sim_model *theirs = &epoch->healed[other];
    /* An epoch that converts makes things identical only after its copies. */
    bool converts = epoch->assignments[rank]->converts;
    /* So does `stream` with a replica's shards. Both are checked before the first step. */
    bool aligns_later = strcmp(epoch->assignments[rank]->sync->algorithm, "stream") == 0 &&
                        rumor_shard_of(grid, rank) != rumor_shard_of(grid, other);
    if (!converts && !aligns_later) {
        check_bits(self, epoch->assignments[rank], epoch->healed, rank, other);
    }
    /* Shards never come from before and after a restore. */
    fake_require(mine->lineage.restore_step == theirs->lineage.restore_step);
    if (rumor_shard_of(grid, rank) == rumor_shard_of(grid, other)) {
        /* A stale model is never mixed. */
        fake_require(mine->lineage.history == theirs->lineage.history);
        fake_require(llabs((int64_t)mine->round - theirs->round) <= 2 * MOST_ROUNDS_APART);
        fake_require(converts || !rumor_sync_shares_anchor(epoch->assignments[rank]->sync) ||
                     mine->anchor_hash == theirs->anchor_hash);
    }
}

static bool trains(const Rumor__V1__Assignment *assignment)
{
    return assignment->mixes && assignment->purpose == SIM_PURPOSE(TRAIN);
}

static void check_copies(void)
{
    sim *self = sim_current();
    sim_process *process = fake_self()->context;
    uint32_t number = sim_info(process).epoch;
    uint32_t rank = process->rank;
    sim_epoch *epoch = self->epochs[number];
    if (epoch->healed[rank].is_taken || !trains(epoch->assignments[rank])) {
        return;
    }
    const sim_model *model = &epoch->healed[rank];
    epoch->healed[rank] = sim_model_of(process);
    sim_trace(process, "has healed in epoch %u: step %u, round %u, history %u, weight %g", number,
              model->step, model->round, model->lineage.history, model->weights[SIM_COMMON][1]);
    for (uint32_t other = 0; other < SIM_RANKS; other++) {
        if (epoch->healed[other].is_taken) {
            check_healed_pair(self, epoch, rank, other);
        }
    }
}

/* It is the first thing that a rank does after an epoch's copies. */
WRAPS(rumor_guard_note_company);

rumor_status __wrap_rumor_guard_note_company(rumor_guard *guard, bool has_peers, void *stream,
                                             rumor_error *err)
{
    check_copies();
    return __real_rumor_guard_note_company(guard, has_peers, stream, err);
}

void sim_check_step(sim *self, sim_process *process)
{
    uint32_t number = sim_info(process).epoch;
    uint32_t rank = process->rank;
    sim_epoch *epoch = self->epochs[number];
    sim_model model = sim_model_of(process);
    sim_trace(process, "step %u, round %u, epoch %u, weight %g", model.step, model.round, number,
              model.weights[SIM_COMMON][1]);
    if (!trains(epoch->assignments[rank])) {
        return;
    }
    epoch->latest[rank] = model;
    for (uint32_t other = 0; other < SIM_RANKS; other++) {
        const sim_model *theirs = &epoch->latest[other];
        if (other != rank && theirs->is_taken && theirs->step == model.step &&
            theirs->round == model.round) {
            check_bits(self, epoch->assignments[rank], epoch->latest, rank, other);
        }
    }
}

/* All who finish hold one mean, and it is the model that was scored. */
void sim_check_final_models(const sim *self)
{
    const Rumor__V1__GridSpec *grid = self->desk.spec->grid;
    for (const sim_process *process = self->processes; process->pid; process++) {
        const float *mean = process->final.weights[SIM_COMMON];
        fake_require(process->final.is_taken == (process->final_mean > 0));
        for (const sim_process *other = self->processes; process->final_mean && other->pid;
             other++) {
            fake_require(!other->final_mean || other->final_mean == process->final_mean);
            if (rumor_shard_of(grid, other->rank) != rumor_shard_of(grid, process->rank)) {
                continue;
            }
            fake_require(!other->final_mean ||
                         has_same_bits(mean, other->final.weights[SIM_COMMON]));
            fake_require(other->scored_mean != process->final_mean ||
                         has_same_bits(mean, other->scored.weights[SIM_COMMON]));
        }
    }
}
