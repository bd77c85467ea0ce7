/* How much of the planned training was done, and by how many. */
#include <math.h>

#include "common/defaults.h"
#include "coordinator/jobs/syncing.h"

/* Doubles count exactly up to here. */
static const double largest_count = 0x1p53;

static bool went_early(const struct member *member)
{
    return !is_present(member) && member->standing.activity != FINISHED;
}

static bool was_lost(const struct member *member)
{
    return went_early(member) && !member->is_no_loss &&
           (member->record.epoch > 0 || member->standing.mixed_epoch > 0);
}

void rumor_tally_retire(rumor_cluster *cluster, const struct member *member)
{
    cluster->tally.steps += member->record.steps;
    cluster->tally.samples += member->record.samples;
    cluster->tally.workers_lost += was_lost(member);
    cluster->journal.cluster = true;
}

/* Its totals run from the start of its process, and will be counted as its own from now on. */
static void take_back(rumor_cluster *cluster, struct member *member)
{
    Rumor__V1__TallyRecord *tally = &cluster->tally;
    tally->steps = fmax(tally->steps - member->record.steps, 0);
    tally->samples = fmax(tally->samples - member->record.samples, 0);
    tally->workers_lost -= tally->workers_lost > 0 && member->standing.mixed_epoch > 0;
    member->record.tallied_before = false;
    cluster->journal.cluster = true;
    rumor_journal_save(cluster, member);
}

void rumor_cluster_count(rumor_cluster *cluster, uint32_t rank,
                         const Rumor__V1__WorkerMetrics *metrics)
{
    struct member *member = cluster->members[rank];
    if (!metrics || rumor_cluster_has_ended(cluster)) {
        return;
    }
    rumor_links_watch(cluster, rank, metrics);
    rumor_steering_tick(cluster);
    if (metrics->total_steps > cluster->tally.total_steps) {
        cluster->tally.total_steps = metrics->total_steps;
        cluster->journal.cluster = true;
    }
    /* A replica counts once. */
    if (rumor_shard_of(cluster->spec->grid, rank) == 0 && metrics->steps > member->record.steps) {
        member->record.steps = metrics->steps;
        member->record.samples = fmin(fmax(metrics->samples, 0), largest_count);
        member->has_unsaved_work = true;
    }
    if (member->record.tallied_before) {
        take_back(cluster, member);
    }
}

size_t rumor_cluster_take_counts(rumor_cluster *cluster, rumor_arena *arena,
                                 Rumor__V1__MemberRecord **records, size_t most)
{
    /* A record that has changed in other ways must be stored along with those changes. */
    if (cluster->journal.members.count > 0) {
        return 0;
    }
    size_t count = 0;
    for (uint32_t seen = 0; seen < cluster->spec->workers && count < most; seen++) {
        cluster->next_unsaved = (cluster->next_unsaved + 1) % cluster->spec->workers;
        struct member *member = cluster->members[cluster->next_unsaved];
        if (member && member->has_unsaved_work) {
            records[count] = rumor_message_copy(arena, &member->record);
            member->has_unsaved_work = records[count] == NULL;
            count += !member->has_unsaved_work;
        }
    }
    return count;
}

void rumor_tally_restore(rumor_cluster *cluster, uint32_t step)
{
    uint32_t live;
    /* The first restore is done again if its epoch is cut short. */
    bool has_gone_on = cluster->record.trained &&
                       (!cluster->result.has_resumed_step_case || cluster->tally.steps > 0 ||
                        rumor_views_step(cluster, &live) > cluster->result.resumed_step);
    if (has_gone_on) {
        cluster->result.rewinds++;
    } else {
        RUMOR_SET_FIELD(&cluster->result, resumed_step, step);
        cluster->tally.planned_until = step;
    }
}

static double planned_until(const rumor_cluster *cluster, uint32_t step)
{
    double steps = fmax((double)step - cluster->tally.planned_until, 0);
    return cluster->tally.planned_steps + steps * cluster->replica_count;
}

void rumor_tally_resize(rumor_cluster *cluster)
{
    uint32_t live;
    uint32_t step = rumor_views_step(cluster, &live);
    cluster->tally.planned_steps = planned_until(cluster, step);
    cluster->tally.planned_until = RUMOR_MAX(cluster->tally.planned_until, step);
}

static void describe_work(const rumor_cluster *cluster, double steps, double samples,
                          Rumor__V1__Result *result)
{
    const Rumor__V1__JobSpec *spec = cluster->spec;
    uint32_t last_step = spec->model ? spec->train->steps : cluster->tally.total_steps;
    bool ended_early = cluster->record.stops_training && result->steps > 0;
    last_step = ended_early ? result->steps : RUMOR_MAX(last_step, result->steps);
    double batch = spec->model ? spec->train->batch : steps > 0 ? samples / steps : 0;
    RUMOR_SET_FIELD(result, replica_steps, steps);
    if (last_step > 0) {
        RUMOR_SET_FIELD(result, planned_replica_steps, planned_until(cluster, last_step));
    }
    if (batch > 0) {
        RUMOR_SET_FIELD(result, samples, samples);
    }
    if (batch > 0 && last_step > 0) {
        RUMOR_SET_FIELD(result, planned_samples, round(result->planned_replica_steps * batch));
    }
}

void rumor_tally_describe(const rumor_cluster *cluster, Rumor__V1__Result *result)
{
    double steps = cluster->tally.steps;
    double samples = cluster->tally.samples;
    uint32_t lost = cluster->tally.workers_lost;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        if (!member) {
            result->ranks_never_joined++;
            continue;
        }
        steps += member->record.steps;
        samples += member->record.samples;
        lost += was_lost(member);
        result->ranks_not_replaced += went_early(member);
    }
    if (cluster->record.tally) {
        RUMOR_SET_FIELD(result, workers_lost, lost);
        describe_work(cluster, steps, samples, result);
    }
}
