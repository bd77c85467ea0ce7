/* When the links are probed, and when the sync changes.
 *
 * Choices rest on probes, and on the heal of a worker with a slow link. What other traffic shows of
 * a link depends on the method, so it only raises the doubt that calls for another probe. */
#include <math.h>
#include <string.h>

#include "common/team.h"
#include "coordinator/jobs/syncing.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"

/* In leases. Each probe that changes nothing doubles the waits for the next. */
enum { DWELL = 2, DOUBT_WAIT = 2, ROUTINE_WAIT = 24, REPLACEMENT_WAIT = 12, MOST_DOUBLINGS = 4 };
/* Traffic that is off by less says nothing; links may have got this much faster unseen. */
static const double DOUBTFUL = 1.5, FAR_FASTER = 16;
/* Where a model passes the slowest link sooner, it does not matter who owns what. */
static const double NOTICEABLE_SECONDS = 0.05;

static bool all_have_probed(const rumor_cluster *cluster)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (size_t i = 0; i < record->n_seats; i++) {
        const Rumor__V1__Seat *seat = record->seats[i];
        if (seat->mixes && cluster->members[seat->rank]->figures.probed_epoch != record->number) {
            return false;
        }
    }
    return true;
}

/* By node of the epoch. False for equal shares. */
static bool share_out(const rumor_cluster *cluster, double shares[RUMOR_MOST_MESHED])
{
    const struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__SyncSpec *sync = cluster->spec->sync;
    /* Below that staleness runs repeat bit for bit, whatever the links do. */
    if (!rumor_syncing_streams(sync) || sync->staleness <= 1 ||
        epoch->node_count > RUMOR_MOST_MESHED) {
        return false;
    }
    double rates[RUMOR_MOST_MESHED];
    double longest_seconds = 0;
    for (uint32_t i = 0; i < epoch->node_count; i++) {
        uint32_t replica = rumor_group_replica(sync->group, epoch->nodes[i], 0);
        rates[i] = rumor_links_rate(cluster, replica, sync->group->size > 1);
        double bytes = member_at(cluster, replica, 0)->figures.parameters * sizeof(float);
        longest_seconds = fmax(longest_seconds, bytes / rates[i]);
    }
    return longest_seconds > NOTICEABLE_SECONDS &&
           rumor_choice_share_out(rates, epoch->node_count, shares);
}

void rumor_steering_plan(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__SyncSpec *sync = cluster->spec->sync;
    bool needs_rates =
        rumor_sync_is_auto(cluster->asked)
            ? epoch->replica_count > 1
            : rumor_syncing_streams(sync) && sync->staleness > 1 && epoch->node_count > 2;
    epoch->record->probes =
        needs_rates && (cluster->steering.wants_probe || !rumor_links_are_known(cluster));
    double shares[RUMOR_MOST_MESHED];
    if (!share_out(cluster, shares)) {
        return;
    }
    epoch->record->link_shares = JOBS_NEW(cluster, &epoch->arena, double, epoch->node_count);
    if (epoch->record->link_shares) {
        epoch->record->n_link_shares = epoch->node_count;
        memcpy(epoch->record->link_shares, shares, epoch->node_count * sizeof *shares);
    }
}

static void ask_for_epoch(rumor_cluster *cluster, const char *cause)
{
    cluster->record.spec_changed = true;
    rumor_wording_format(cluster->cause, "%s", cause);
}

static void take_probe(rumor_cluster *cluster)
{
    struct steering *steering = &cluster->steering;
    steering->fruitless_probes += steering->wants_probe;
    steering->wants_probe = false;
    steering->probed_ms = cluster->now_ms;
    steering->knowledge = UNPROBED;
    double shares[RUMOR_MOST_MESHED];
    if (share_out(cluster, shares) || cluster->epoch.record->n_link_shares > 0) {
        ask_for_epoch(cluster, "the links were measured");
    }
    cluster->epoch.has_choice = true;
    rumor_journal_wake_all(cluster);
}

static bool would_change(rumor_conditions conditions, const rumor_setting *current, double factor)
{
    conditions.slowest_bytes_per_second *= factor;
    conditions.mean_bytes_per_second *= factor;
    rumor_setting other = rumor_choice_make(&conditions, current);
    return !rumor_setting_is_same(&other, current);
}

static void consider_probe(rumor_cluster *cluster, const rumor_conditions *conditions,
                           const rumor_setting *current)
{
    struct steering *steering = &cluster->steering;
    int64_t leases = (cluster->now_ms - steering->probed_ms) / cluster->lease_ms >>
                     RUMOR_MIN(steering->fruitless_probes, MOST_DOUBLINGS);
    double probed = conditions->slowest_bytes_per_second;
    double factor = rumor_links_slowest_seen(cluster, probed) / probed;
    bool is_in_doubt = leases >= DOUBT_WAIT && (factor > DOUBTFUL || factor < 1 / DOUBTFUL) &&
                       would_change(*conditions, current, factor);
    if (is_in_doubt || (leases >= ROUTINE_WAIT && would_change(*conditions, current, FAR_FASTER))) {
        steering->wants_probe = true;
        ask_for_epoch(cluster, "the links are to be measured again");
    }
}

/* The nearest that the job can bear, when there are no figures to choose by. */
static rumor_setting make_do(rumor_conditions conditions, rumor_setting setting)
{
    if (!rumor_choice_is_possible(&conditions, &setting)) {
        setting.group_size = conditions.island_size;
    }
    return rumor_choice_is_possible(&conditions, &setting) ? setting : rumor_choice_first();
}

static void explain(rumor_cluster *cluster, const rumor_survey *survey,
                    const rumor_setting *setting)
{
    char reason[RUMOR_CHOICE_TEXT_BYTES] =
        "the job has changed, and its links are yet to be probed";
    cluster->record.expected_step_seconds = 0;
    if (survey->knowledge != UNPROBED || cluster->replica_count < 2) {
        rumor_choice_explain(&survey->conditions, setting, reason);
    }
    if (survey->knowledge > UNTIMED) {
        cluster->record.expected_step_seconds =
            rumor_forecast_of(&survey->conditions, setting).step_seconds;
    }
    rumor_wording_format(cluster->sync_reason, "%s", reason);
}

static bool is_training(const rumor_cluster *cluster)
{
    const struct member *member;
    TAILQ_FOREACH(member, &cluster->leases, by_lease)
    {
        if (member->standing.activity == FINISHED) {
            return false;
        }
    }
    return epoch_is_open(cluster) && cluster->epoch.record->purpose == TRAIN;
}

static bool all_mix(const rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    return epoch->record->n_seats == (size_t)epoch->replica_count * cluster->shard_count;
}

/* Workers heal, or those just lost may soon. Their traffic misleads, and a change can make them
 * begin again. */
static bool is_mending(const rumor_cluster *cluster)
{
    /* With every rank filled, it takes two losses to expect a third. */
    bool is_full = cluster->epoch.replica_count == cluster->replica_count;
    int64_t lost_ms = cluster->steering.losses_ms[is_full];
    return !all_mix(cluster) ||
           (lost_ms != 0 && cluster->now_ms - lost_ms < REPLACEMENT_WAIT * cluster->lease_ms);
}

/* The only changes worth that are those without which a worker could not keep up as it heals: out
 * of lock step, or to a far longer interval. */
static rumor_setting choose_while_mending(const rumor_conditions *conditions,
                                          const rumor_setting *current)
{
    rumor_setting chosen = rumor_choice_make(conditions, current);
    rumor_setting streamed;
    const rumor_traits *stream = rumor_traits_of(rumor_traits_suggest(RUMOR_ABILITY_STREAM));
    bool can_stream = rumor_choice_within(conditions, stream, &streamed);
    if (current->traits->lock_step) {
        return chosen.traits->lock_step ? *current : can_stream ? streamed : chosen;
    }
    return current->traits == stream && can_stream && streamed.every >= 3 * current->every
               ? streamed
               : *current;
}

static bool put_in_force(rumor_cluster *cluster, const rumor_survey *survey,
                         const rumor_setting *setting, bool is_urgent)
{
    if (!is_urgent && !rumor_rest_is_taken(cluster)) {
        return false;
    }
    rumor_arena scratch = {0};
    const Rumor__V1__SyncSpec *sync =
        rumor_jobs_checked(cluster, rumor_choice_spell_out(&scratch, &survey->conditions, setting));
    explain(cluster, survey, setting);
    if (sync) {
        rumor_syncing_change(cluster, sync, cluster->sync_reason);
    }
    rumor_arena_free(&scratch);
    cluster->steering.changed_ms = cluster->now_ms;
    cluster->steering.knowledge = survey->knowledge;
    cluster->steering.fruitless_probes = 0;
    return true;
}

static void stay(rumor_cluster *cluster, const rumor_survey *survey, const rumor_setting *current)
{
    bool is_news = cluster->record.expected_step_seconds == 0;
    explain(cluster, survey, current);
    cluster->steering.knowledge = survey->knowledge;
    if (is_news && cluster->record.expected_step_seconds > 0) {
        char words[RUMOR_CHOICE_TEXT_BYTES];
        rumor_sync_in_words(cluster->spec->sync, words);
        rumor_journal_event(cluster, "sync", NO_RANK, NO_RANK, "%s. To pin this, set sync: %s",
                            cluster->sync_reason, words);
    }
}

/* `are_waiting`: the members have just probed, and take no step until they hear. */
static bool choose(rumor_cluster *cluster, bool are_waiting)
{
    rumor_survey survey;
    rumor_conditions_survey(cluster, &survey);
    const rumor_conditions *conditions = &survey.conditions;
    rumor_setting current = rumor_setting_of(cluster->spec->sync, cluster->spec->topology->peers);
    if (current.group_size > 1 && cluster->spec->sync->group->stride != conditions->island_stride) {
        /* Those groups are of a sync that the job once asked for, and may no longer fit. */
        rumor_setting setting = make_do(*conditions, current);
        return put_in_force(cluster, &survey, &setting, true);
    }
    bool is_possible = rumor_choice_is_possible(conditions, &current);
    if (survey.knowledge == UNPROBED) {
        rumor_setting setting = make_do(*conditions, current);
        if (is_possible && cluster->replica_count < 2) {
            explain(cluster, &survey, &current);
        }
        return is_possible || put_in_force(cluster, &survey, &setting, true);
    }
    const struct steering *steering = &cluster->steering;
    bool is_better_known = survey.knowledge > steering->knowledge;
    bool has_dwelt = cluster->now_ms - steering->changed_ms >= DWELL * cluster->lease_ms;
    /* Many newcomers leave the job untimed for a few steps, and a guess is worse than what it has.
     */
    bool has_lost_timing = survey.knowledge == UNTIMED && cluster->record.expected_step_seconds > 0;
    if (is_possible &&
        (has_lost_timing || !(is_training(cluster) && (is_better_known || has_dwelt)))) {
        return true;
    }
    survey.conditions.is_first_timing = cluster->record.expected_step_seconds == 0;
    bool holds_still = is_possible && !survey.conditions.is_first_timing && is_mending(cluster);
    rumor_setting chosen = holds_still ? choose_while_mending(conditions, &current)
                                       : rumor_choice_make(conditions, &current);
    if (!rumor_setting_is_same(&chosen, &current)) {
        return put_in_force(cluster, &survey, &chosen, are_waiting || !is_possible);
    }
    stay(cluster, &survey, &current);
    if (survey.knowledge > UNTIMED && cluster->epoch.replica_count > 1 && !is_mending(cluster) &&
        cluster->now_ms - cluster->epoch.opened_ms >= cluster->lease_ms) {
        consider_probe(cluster, conditions, &current);
    }
    return true;
}

static bool follow_request(rumor_cluster *cluster)
{
    const Rumor__V1__GroupSpec *group = cluster->spec->sync->group;
    if (rumor_sync_is_same(cluster->asked, cluster->spec->sync)) {
        return true;
    }
    bool fits = cluster->replica_count % (group->size * group->stride) == 0;
    if (fits && !rumor_rest_is_taken(cluster)) {
        return false;
    }
    cluster->sync_reason[0] = '\0';
    cluster->record.expected_step_seconds = 0;
    rumor_syncing_change(cluster, cluster->asked, NULL);
    return true;
}

bool rumor_steering_review(rumor_cluster *cluster)
{
    const struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__GroupSpec *group = cluster->spec->sync->group;
    if (cluster->record.mean_epoch && cluster->replica_count % (group->size * group->stride) == 0) {
        return true;
    }
    rumor_links_refresh(cluster);
    bool has_probed = awaits_choice(cluster) && all_have_probed(cluster);
    if (has_probed) {
        take_probe(cluster);
    }
    if (!rumor_sync_is_auto(cluster->asked)) {
        return follow_request(cluster);
    }
    if (is_training(cluster) && epoch->record->assigned && epoch->replica_count > 1 &&
        !epoch->record->probes && !rumor_links_are_known(cluster)) {
        ask_for_epoch(cluster, "the links are to be measured");
    }
    return choose(cluster, has_probed);
}

void rumor_steering_absorb(rumor_cluster *cluster, struct member *member,
                           const Rumor__V1__Figures *before)
{
    struct epoch *epoch = &cluster->epoch;
    const Rumor__V1__Figures *now = &member->figures;
    bool has_probed = now->probed_epoch != before->probed_epoch;
    bool is_better_timed = (now->step_seconds > 0) != (before->step_seconds > 0) ||
                           now->step_is_steady != before->step_is_steady;
    if (has_probed && awaits_choice(cluster) && now->probed_epoch == cluster->record.epoch &&
        ++epoch->probed == epoch->replica_count * cluster->shard_count) {
        rumor_deadlines_review_by(cluster->deadlines, cluster->now_ms);
    } else if (has_probed || (is_better_timed && rumor_sync_is_auto(cluster->asked))) {
        rumor_review_soon(cluster, "%s", "");
    }
    if (has_probed) {
        rumor_journal_save(cluster, member);
    }
}

void rumor_steering_tick(rumor_cluster *cluster)
{
    if (rumor_sync_is_auto(cluster->asked) &&
        cluster->now_ms - cluster->steering.looked_ms >= rumor_cluster_poll_ms(cluster)) {
        cluster->steering.looked_ms = cluster->now_ms;
        rumor_review_soon(cluster, "%s", "");
    }
}
