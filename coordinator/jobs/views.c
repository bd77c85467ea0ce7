/* The job as workers and people are told it. Nothing here changes it. */
#include <math.h>
#include <string.h>

#include "coordinator/jobs/syncing.h"

/* What a present member of a job that goes on is doing; empty while it simply trains. */
static void describe_member(const rumor_cluster *cluster, const struct member *member,
                            char text[REASON_BYTES])
{
    const struct epoch *epoch = &cluster->epoch;
    uint32_t donors[MOST_DONORS];
    const char *words = rumor_wording_obstacle(cluster, member);
    if (!member->record.settled) {
        words = "waiting for the other workers, to be ranked by host";
    } else if (member->is_cut_off) {
        rumor_wording_format(text, "cut off: %s", cluster->cuts.separation);
        return;
    } else if (words) {
        /* The obstacle says it all. */
    } else if (!epoch_is_open(cluster)) {
        words = "waiting for an epoch";
    } else if (!is_seated(cluster, member) && epoch->record->purpose != TRAIN &&
               epoch->record->purpose != BORROW) {
        words = "waiting for the job to end";
    } else if (!is_seated(cluster, member)) {
        words = member->standing.warming_up && member->standing.holding
                    ? "warming up"
                    : "waiting for the rest of its node, or for the next epoch";
    } else if (!epoch->record->assigned && epoch->entered < epoch->record->n_seats) {
        rumor_wording_format(text, "waiting for rank %u to enter epoch %u",
                             epoch->record->seats[epoch->entered]->rank, epoch->record->number);
        return;
    } else if (rumor_feeds_donors(cluster, member, donors) > 0) {
        char progress[REASON_BYTES];
        rumor_feeds_describe(cluster, member, progress);
        rumor_wording_format(text, "healing %s", progress);
        return;
    } else if (!member->standing.holding) {
        words = "healing";
    } else {
        words = member->standing.warming_up ? "warming up" : "";
    }
    rumor_wording_format(text, "%s", words);
}

/* A hash, so that a worker's version is still right after the coordinator has restarted. */
static uint32_t version_of(const Rumor__V1__Directive *directive)
{
    char text[REASON_BYTES];
    rumor_wording_format(text, "%s %u %a %u %d %d %u %u %d %d %u %u %d %u %d", directive->job_state,
                         directive->epoch, directive->lr_scale, directive->mean_epoch,
                         directive->leader, (int)directive->has_save_case, directive->save_step,
                         directive->rest, directive->awaits_choice, directive->stops_training,
                         directive->notes_revision, directive->turn_term, directive->takes_turns,
                         directive->reserved_steps, directive->first);
    return (uint32_t)rumor_table_hash(text) | 1;
}

/* The leader counts before it has reported that it mixes, so that a start passes nothing on. */
static bool may_be_first(const rumor_cluster *cluster, uint32_t rank)
{
    const struct member *member = cluster->members[rank];
    return is_present(member) && !member->record.leaving && member->record.epoch > 0 &&
           (member->standing.mixed_epoch > 0 ||
            (member->record.epoch == cluster->record.epoch && rank == cluster->epoch.leader));
}

uint32_t rumor_views_first(const rumor_cluster *cluster)
{
    for (uint32_t rank = 0; cluster->record.epoch > 0 && rank < cluster->spec->workers; rank++) {
        if (may_be_first(cluster, rank)) {
            return rank;
        }
    }
    return NO_RANK;
}

rumor_status rumor_cluster_directive(const rumor_cluster *cluster, const char *worker_id,
                                     rumor_arena *arena, Rumor__V1__Directive **out,
                                     rumor_error *err)
{
    struct member *member;
    RUMOR_TRY(rumor_roster_get(cluster, worker_id, &member, err));
    char reason[REASON_BYTES];
    if (cluster->reason[0] || rumor_cluster_has_ended(cluster)) {
        memcpy(reason, cluster->reason, sizeof reason);
    } else {
        describe_member(cluster, member, reason);
    }
    Rumor__V1__Directive *directive = *out =
        rumor_message_new(arena, &rumor__v1__directive__descriptor);
    if (!directive) {
        return rumor_fail_memory(err, "a directive");
    }
    directive->job_state = rumor_arena_strdup(arena, rumor_cluster_state(cluster));
    directive->reason = rumor_arena_strdup(arena, reason);
    if (!directive->job_state || !directive->reason) {
        return rumor_fail_memory(err, "a directive");
    }
    uint32_t rank = member->record.rank;
    if (is_seated(cluster, member)) {
        directive->epoch = cluster->record.epoch;
        directive->awaits_choice = awaits_choice(cluster);
        directive->rest = cluster->epoch.rest;
    }
    directive->lr_scale = cluster->spec->has_lr_scale_case ? cluster->spec->lr_scale : 1;
    directive->mean_epoch = cluster->record.mean_epoch;
    directive->leader = member->record.epoch > 0 && member->record.epoch == cluster->record.epoch &&
                        rank == cluster->epoch.leader;
    directive->first = rumor_views_first(cluster) == rank;
    if (member->record.has_save_case) {
        directive->has_save_case = RUMOR__V1__DIRECTIVE__HAS_SAVE_SAVE_STEP;
        directive->save_step = member->record.save_step;
    }
    directive->traffic_pulse = cluster->traffic_pulse;
    if (!rumor_noting_direct(cluster, member, arena, directive) ||
        !rumor_turns_direct(cluster, member, arena, directive)) {
        return rumor_fail_memory(err, "a directive");
    }
    directive->version = version_of(directive);
    return RUMOR_OK;
}

uint32_t rumor_cluster_host_workers(const rumor_cluster *cluster, const char *worker_id)
{
    const struct member *member = rumor_roster_find(cluster, worker_id);
    return member ? rumor_roster_host_workers(cluster, member) : 0;
}

int64_t rumor_cluster_poll_ms(const rumor_cluster *cluster)
{
    return cluster->lease_ms / 3;
}

static bool has_trained(const struct member *member)
{
    return is_present(member) && member->record.epoch > 0 && member->standing.holding &&
           member->standing.mixed_epoch > 0 && member->donor_count == 0;
}

uint32_t rumor_views_step(const rumor_cluster *cluster, uint32_t *live)
{
    uint32_t step = 0;
    uint32_t last_known_step = 0;
    *live = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        last_known_step = RUMOR_MAX(last_known_step, member ? member->progress.step : 0);
        if (member && has_trained(member)) {
            ++*live;
            step = RUMOR_MAX(step, member->progress.step);
        }
    }
    return *live > 0 ? step : last_known_step;
}

static char *scored_on(const rumor_cluster *cluster)
{
    if (!cluster->spec->model || cluster->record.phase != SUCCEEDED) {
        return "";
    }
    const Rumor__V1__DataSpec *data = cluster->spec->data;
    return data->test && strcmp(data->test->x, data->train->x) != 0 ? "test" : "train";
}

rumor_status rumor_cluster_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                    Rumor__V1__Job *job, rumor_error *err)
{
    job->state = rumor_arena_strdup(arena, rumor_cluster_state(cluster));
    job->epoch = cluster->record.epoch;
    char cut_off[REASON_BYTES];
    rumor_wording_cut_off(cluster, cut_off);
    bool has_reason = cluster->reason[0] || rumor_cluster_has_ended(cluster);
    job->reason = rumor_arena_strdup(arena, has_reason ? cluster->reason : cut_off);
    job->backend = rumor_arena_strdup(arena, cluster->backend);
    job->result = rumor_message_copy(arena, &cluster->result);
    job->progress = rumor_message_new(arena, &rumor__v1__job_progress__descriptor);
    if (!job->state || !job->reason || !job->backend || !job->result || !job->progress) {
        return rumor_fail_memory(err, "a job");
    }
    job->progress->step = rumor_views_step(cluster, &job->progress->live);
    job->result->scored_on = scored_on(cluster);
    rumor_tally_describe(cluster, job->result);
    return rumor_syncing_describe(cluster, arena, job, err);
}

static const char *state_of(const rumor_cluster *cluster, const struct member *member,
                            char detail[REASON_BYTES])
{
    bool finished = member->standing.activity == FINISHED;
    if (!is_present(member)) {
        memcpy(detail, member->gone, REASON_BYTES);
        return "lost";
    }
    if (rumor_cluster_has_ended(cluster)) {
        rumor_wording_format(detail, "%s", finished ? "" : "the job ended before it had finished");
        return finished ? "finished" : "lost";
    }
    describe_member(cluster, member, detail);
    if (finished) {
        return "finished";
    }
    return has_trained(member) && !member->benched_ms && !member->is_cut_off ? "active" : "joining";
}

/* False when memory runs out. */
static bool view_heal(const rumor_cluster *cluster, const struct member *member, rumor_arena *arena,
                      Rumor__V1__Worker *worker)
{
    uint32_t donors[MOST_DONORS];
    Rumor__V1__Heal heal = RUMOR__V1__HEAL__INIT;
    heal.donors = donors;
    heal.n_donors = rumor_feeds_donors(cluster, member, donors);
    if (heal.n_donors == 0) {
        return true;
    }
    heal.done_bytes = (double)member->standing.copied_bytes;
    heal.total_bytes = (double)member->standing.copy_bytes;
    heal.seconds_left = rumor_feeds_seconds_left(&member->standing);
    if (heal.seconds_left >= 0) {
        heal.has_seconds_left_case = RUMOR__V1__HEAL__HAS_SECONDS_LEFT_SECONDS_LEFT;
    }
    worker->heal = rumor_message_copy(arena, &heal);
    return worker->heal != NULL;
}

static Rumor__V1__Worker *view_member(const rumor_cluster *cluster, const struct member *member,
                                      rumor_arena *arena)
{
    Rumor__V1__Worker *worker = rumor_message_new(arena, &rumor__v1__worker__descriptor);
    if (!worker) {
        return NULL;
    }
    char detail[REASON_BYTES];
    worker->rank = member->record.rank;
    worker->state = rumor_arena_strdup(arena, state_of(cluster, member, detail));
    worker->detail = rumor_arena_strdup(arena, detail);
    worker->host = rumor_arena_strdup(arena, member->host);
    worker->pid = member->record.pid;
    worker->process_id = member->record.process_id;
    worker->step = member->progress.step;
    worker->own_step_seconds = fmax(fmin(member->figures.step_seconds, 1e9), 0);
    worker->round = member->progress.round;
    worker->epoch = member->standing.up_epoch;
    bool is_whole = worker->state && worker->detail && worker->host &&
                    view_heal(cluster, member, arena, worker);
    return is_whole ? worker : NULL;
}

rumor_status rumor_cluster_workers(const rumor_cluster *cluster, rumor_arena *arena,
                                   Rumor__V1__ListWorkersResponse **out, rumor_error *err)
{
    *out = rumor_message_new(arena, &rumor__v1__list_workers_response__descriptor);
    Rumor__V1__Worker **workers = RUMOR_NEW(arena, Rumor__V1__Worker *, cluster->spec->workers);
    if (!*out || !workers) {
        return rumor_fail_memory(err, "the list of workers");
    }
    size_t count = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        if (!cluster->members[rank]) {
            continue;
        }
        workers[count] = view_member(cluster, cluster->members[rank], arena);
        if (!workers[count++]) {
            return rumor_fail_memory(err, "the list of workers");
        }
    }
    (*out)->workers = workers;
    (*out)->n_workers = count;
    return RUMOR_OK;
}
