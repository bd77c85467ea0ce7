/* The members' figures, summed up for `auto` to choose by. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/links.h"

static const double GLARING_SECONDS = 0.05;
/* The rest of a healing worker's link is for its copy. */
static const double WHILE_HEALING = 0.6;
enum { ONE_LOSS_MS = 1000, FORGOTTEN_LOSS_MS = 300000 };

/* One that is only away keeps its place. */
static bool is_on_hand(const rumor_cluster *cluster, const struct member *member)
{
    return is_available(cluster, member) ||
           (is_present(member) && member->standing.activity == AWAY && !member->record.leaving);
}

bool rumor_conditions_need_lock_step(const rumor_cluster *cluster, char text[REASON_BYTES])
{
    const Rumor__V1__OptimizerSpec *optimizer = cluster->spec->optimizer;
    bool has_own_groups = false;
    for (size_t i = 0; optimizer && i < optimizer->n_overrides; i++) {
        has_own_groups |= optimizer->overrides[i]->group != NULL;
    }
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        has_own_groups |= rumor_layouts_own_groups(cluster, shard) > 0;
    }
    if (has_own_groups) {
        rumor_wording_format(text, RUMOR_OWN_GROUPS_NEED);
        return true;
    }
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        if (is_present(member) && member->needs_lock_step[0]) {
            rumor_wording_format(text, "on rank %u %s", rank, member->needs_lock_step);
            return true;
        }
    }
    return false;
}

/* Groups that `auto` has made must not pause a job that could train without them. */
static bool enough_are_whole(const rumor_cluster *cluster, uint32_t size)
{
    uint32_t ranks = 0;
    for (uint32_t first = 0; first < cluster->replica_count; first += size) {
        bool is_whole = true;
        for (uint32_t i = 0; is_whole && i < size * cluster->shard_count; i++) {
            is_whole = is_on_hand(cluster, member_at(cluster, first + i % size, i / size));
        }
        ranks += is_whole ? size * cluster->shard_count : 0;
    }
    return ranks > 0 && ranks >= cluster->spec->min_workers;
}

/* Where a rank is stays unknown until it enters an epoch, after a resize or a restart too. That is
 * no reason to break up the groups of the others. */
static uint32_t likely_island_size(const rumor_cluster *cluster)
{
    const Rumor__V1__GroupSpec *group = cluster->spec->sync->group;
    bool could_stay =
        group->size > 1 && group->stride == 1 && cluster->replica_count % group->size == 0;
    for (uint32_t rank = 0; could_stay && rank < cluster->spec->workers; rank++) {
        if (!cluster->links[rank].site) {
            return group->size;
        }
    }
    return rumor_links_island_size(cluster);
}

static void find_islands(const rumor_cluster *cluster, rumor_conditions *conditions)
{
    const Rumor__V1__GroupSpec *asked = cluster->asked->group;
    uint32_t size = asked->size > 1 ? asked->size : likely_island_size(cluster);
    conditions->island_size = asked->size > 1 || enough_are_whole(cluster, size) ? size : 1;
    conditions->island_stride = asked->size > 1 ? asked->stride : 1;
}

static int ascending(const void *left, const void *right)
{
    double first = *(const double *)left;
    double second = *(const double *)right;
    return (first > second) - (first < second);
}

static bool takes_part(const rumor_cluster *cluster, uint32_t replica)
{
    const struct member *member = member_at(cluster, replica, 0);
    return is_on_hand(cluster, member) && member->standing.mixed_epoch > 0;
}

/* `values` has room for each replica. */
static bool survey_links(const rumor_cluster *cluster, double *values, rumor_survey *out)
{
    rumor_conditions *conditions = &out->conditions;
    uint32_t count = 0;
    uint32_t slowest = 0;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        double rate = rumor_links_rate(cluster, replica, conditions->island_size > 1);
        bool heals_slowly = rumor_links_heals_slowly(cluster, replica);
        if (!(heals_slowly || takes_part(cluster, replica)) || rate == 0) {
            continue;
        }
        rate *= heals_slowly ? WHILE_HEALING : 1;
        if (count == 0 || rate < conditions->slowest_bytes_per_second) {
            conditions->slowest_bytes_per_second = rate;
            slowest = replica;
        }
        values[count++] = rate;
    }
    if (count == 0) {
        return false;
    }
    qsort(values, count, sizeof *values, ascending);
    for (uint32_t i = 0; i < count; i++) {
        conditions->mean_bytes_per_second += values[i] / count;
    }
    if (2 * values[0] < values[count / 2]) {
        rumor_links_name(cluster, member_at(cluster, slowest, 0)->record.rank, out->slow_host);
        conditions->slow_host = out->slow_host;
    }
    return true;
}

/* A replica is as slow as its slowest rank. 0 while one of them has no figure. */
static double time_replica(const rumor_cluster *cluster, uint32_t replica, bool *is_steady)
{
    double seconds = 0;
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        const struct member *member = member_at(cluster, replica, shard);
        if (!member || !(member->figures.step_seconds > 0)) {
            *is_steady = false;
            return 0;
        }
        seconds = fmax(seconds, fmin(tame(member->figures.step_seconds), 1e9));
        *is_steady &= member->figures.step_is_steady;
    }
    return seconds;
}

static enum knowledge survey_steps(const rumor_cluster *cluster, double *values,
                                   rumor_conditions *conditions)
{
    uint32_t replicas = 0;
    uint32_t count = 0;
    bool all_are_steady = true;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        bool is_steady = true;
        if (takes_part(cluster, replica)) {
            replicas++;
            values[count] = time_replica(cluster, replica, &is_steady);
            count += values[count] > 0;
        }
        all_are_steady &= is_steady;
    }
    if (count == 0 || 2 * count < replicas) {
        return UNTIMED;
    }
    qsort(values, count, sizeof *values, ascending);
    double usual = conditions->slowest_step_seconds = values[(count - 1) / 2];
    double speed = 0;
    for (uint32_t replica = 0; replica < cluster->replica_count; replica++) {
        /* A straggler must stay slow, or be far slower than noise could make it. */
        bool is_steady = takes_part(cluster, replica);
        double seconds = is_steady ? time_replica(cluster, replica, &is_steady) : 0;
        bool is_glaring = seconds > 2 * usual + GLARING_SECONDS;
        seconds = is_steady || is_glaring ? fmax(seconds, usual) : usual;
        conditions->slowest_step_seconds = fmax(conditions->slowest_step_seconds, seconds);
        speed += takes_part(cluster, replica) ? 1 / seconds : 0;
    }
    conditions->step_seconds = usual;
    conditions->mean_step_seconds = replicas / speed;
    return all_are_steady ? STEADY : FIRST_STEPS;
}

static void survey_members(const rumor_cluster *cluster, double *values,
                           rumor_conditions *conditions)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        if (is_present(member)) {
            conditions->parameters = fmax(conditions->parameters, tame(member->figures.parameters));
            conditions->hides_nothing |= member->figures.hides_nothing;
            conditions->has_tls_routes |= cluster->links[rank].has_tls_route;
            values[count] = fmin(tame(member->figures.round_trip_seconds), 1e3);
            count += values[count] > 0;
        }
    }
    qsort(values, count, sizeof *values, ascending);
    conditions->round_trip_seconds = count > 0 ? values[count / 2] : 0;
    uint32_t live;
    conditions->steps_left =
        fmax((double)cluster->tally.total_steps - rumor_views_step(cluster, &live), 0);
}

void rumor_conditions_note_loss(rumor_cluster *cluster)
{
    int64_t *losses_ms = cluster->steering.losses_ms;
    if (losses_ms[0] == 0 || cluster->now_ms - losses_ms[0] > ONE_LOSS_MS) {
        memmove(losses_ms + 1, losses_ms, (KEPT_LOSSES - 1) * sizeof *losses_ms);
        losses_ms[0] = cluster->now_ms;
    }
}

/* One loss is no rate. */
static double losses_a_second(const rumor_cluster *cluster)
{
    const int64_t *losses_ms = cluster->steering.losses_ms;
    for (int i = KEPT_LOSSES - 1; i > 0; i--) {
        int64_t age_ms = cluster->now_ms - losses_ms[i];
        if (losses_ms[i] != 0 && age_ms < FORGOTTEN_LOSS_MS) {
            return 1000.0 * i / (double)RUMOR_MAX(age_ms, (i + 1) * cluster->lease_ms);
        }
    }
    return 0;
}

void rumor_conditions_survey(rumor_cluster *cluster, rumor_survey *out)
{
    rumor_conditions *conditions = &out->conditions;
    *out = (rumor_survey){.conditions = {.replicas = cluster->replica_count,
                                         .on_gpu = strcmp(cluster->backend, "cuda") == 0,
                                         .is_sharded = cluster->shard_count > 1}};
    if (rumor_conditions_need_lock_step(cluster, out->needs_lock_step)) {
        conditions->needs_lock_step = out->needs_lock_step;
    }
    conditions->losses_a_second = losses_a_second(cluster);
    find_islands(cluster, conditions);
    double *values = rumor_jobs_checked(cluster, calloc(cluster->spec->workers, sizeof *values));
    if (values && survey_links(cluster, values, out)) {
        survey_members(cluster, values, conditions);
        out->knowledge = survey_steps(cluster, values, conditions);
    }
    free(values);
}
