/* Who holds each rank: members, their leases, and their places on their hosts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/syncing.h"

/* Workers pick a GPU by their index on the host, so a replacement gets the index that was freed. */
struct host {
    unsigned char *taken;
    uint32_t capacity;
    uint32_t workers;
};

static struct host *find_host(const rumor_cluster *cluster, const char *name)
{
    uint32_t index;
    return rumor_table_get(&cluster->hosts_by_name, name, &index) ? &cluster->hosts[index] : NULL;
}

static struct host *find_or_add_host(rumor_cluster *cluster, const char *name)
{
    struct host *host = find_host(cluster, name);
    if (host) {
        return host;
    }
    struct host *hosts = reallocarray(cluster->hosts, cluster->host_count + 1, sizeof *hosts);
    if (!hosts) {
        return NULL;
    }
    cluster->hosts = hosts;
    if (!rumor_table_set(&cluster->hosts_by_name, name, cluster->host_count)) {
        return NULL;
    }
    hosts[cluster->host_count] = (struct host){0};
    return &hosts[cluster->host_count++];
}

static bool take_host_index(rumor_cluster *cluster, const struct member *member)
{
    struct host *host = find_or_add_host(cluster, member->host);
    if (!host) {
        return false;
    }
    uint32_t index = member->record.host_index;
    if (!host->taken || index >= host->capacity) {
        uint32_t capacity = 2 * index + 8;
        unsigned char *taken = realloc(host->taken, capacity);
        if (!taken) {
            return false;
        }
        memset(taken + host->capacity, 0, capacity - host->capacity);
        host->taken = taken;
        host->capacity = capacity;
    }
    host->taken[index] = 1;
    host->workers++;
    return true;
}

void rumor_roster_settle(rumor_cluster *cluster, struct member *member)
{
    const struct host *host = find_host(cluster, member->host);
    if (host && host->taken) {
        const unsigned char *vacant = memchr(host->taken, 0, host->capacity);
        member->record.host_index = vacant ? (uint32_t)(vacant - host->taken) : host->capacity;
    }
    member->record.settled = take_host_index(cluster, member);
    cluster->out_of_memory |= !member->record.settled;
    rumor_journal_save(cluster, member);
    rumor_journal_event(cluster, "joined", member->record.rank, NO_RANK,
                        "rank %u %s from %s (pid %u)", member->record.rank,
                        member->standing.holding ? "came back with its state" : "joined",
                        member->host, member->record.pid);
}

uint32_t rumor_roster_host_workers(const rumor_cluster *cluster, const struct member *member)
{
    const struct host *host = find_host(cluster, member->host);
    return host ? host->workers : 0;
}

void rumor_roster_set_standing(struct member *member, const Rumor__V1__Standing *standing)
{
    static const Rumor__V1__Standing blank = RUMOR__V1__STANDING__INIT;
    static const Rumor__V1__Progress no_progress = RUMOR__V1__PROGRESS__INIT;
    static const Rumor__V1__Result no_result = RUMOR__V1__RESULT__INIT;
    static const Rumor__V1__Figures no_figures = RUMOR__V1__FIGURES__INIT;
    standing = standing ? standing : &blank;
    member->progress = standing->progress ? *standing->progress : no_progress;
    member->result = standing->result ? *standing->result : no_result;
    member->figures = standing->figures ? *standing->figures : no_figures;
    bool is_quotable = strlen(standing->needs_lock_step) < NEED_BYTES;
    snprintf(member->needs_lock_step, NEED_BYTES, "%s",
             is_quotable ? standing->needs_lock_step : "the program needs shared gradients");
    member->standing = *standing;
    /* Nothing may point into the request, and a header points at its unknown fields. */
    member->progress.base = no_progress.base;
    member->result.base = no_result.base;
    member->standing.base = blank.base;
    member->standing.progress = &member->progress;
    member->standing.result = &member->result;
    member->figures.base = no_figures.base;
    member->standing.figures = &member->figures;
    member->standing.needs_lock_step = member->needs_lock_step;
    member->standing.failure = NULL;
    member->standing.n_notes = member->standing.n_turns = 0;
    member->standing.notes = member->standing.turns = NULL;
    member->standing.warning = blank.warning;
    member->result.model = no_result.model;
    member->result.model_host = no_result.model_host;
    member->result.scored_on = no_result.scored_on;
}

void rumor_roster_lift(rumor_cluster *cluster, struct member *member)
{
    cluster->members[member->record.rank] = NULL;
    cluster->lowest_free = RUMOR_MIN(cluster->lowest_free, member->record.rank);
    rumor_journal_save(cluster, member);
}

void rumor_roster_forget(rumor_cluster *cluster, struct member *member)
{
    if (member) {
        rumor_tally_retire(cluster, member);
        rumor_gpus_release(cluster, member);
        free(member);
    }
}

void rumor_roster_place(rumor_cluster *cluster, struct member *member, uint32_t rank)
{
    rumor_roster_forget(cluster, cluster->members[rank]);
    cluster->members[rank] = member;
    member->record.rank = rank;
    cluster->out_of_memory |= !rumor_table_set(&cluster->ranks_by_id, member->id, rank);
}

struct member *rumor_roster_add(rumor_cluster *cluster, const Rumor__V1__MemberRecord *record)
{
    static const Rumor__V1__MemberRecord blank = RUMOR__V1__MEMBER_RECORD__INIT;
    struct member *member = rumor_jobs_checked(cluster, calloc(1, sizeof *member));
    if (!member) {
        return NULL;
    }
    snprintf(member->id, sizeof member->id, "%s", record->worker_id);
    snprintf(member->host, sizeof member->host, "%s", record->host);
    rumor_wording_format(member->gone, "%s", record->gone);
    rumor_roster_set_standing(member, record->standing);
    member->record = *record;
    member->record.base = blank.base;
    member->record.worker_id = member->id;
    member->record.host = member->host;
    member->record.gone = member->gone;
    member->record.standing = &member->standing;
    member->heard_ms = cluster->now_ms;

    rumor_roster_place(cluster, member, record->rank);
    rumor_gpus_take(cluster, member);
    if (is_present(member)) {
        cluster->present++;
        TAILQ_INSERT_TAIL(&cluster->leases, member, by_lease);
        cluster->out_of_memory |= record->settled && !take_host_index(cluster, member);
    }
    return member;
}

static struct member *find_latest(const rumor_cluster *cluster, const char *id)
{
    uint32_t rank;
    if (!rumor_table_get(&cluster->ranks_by_id, id, &rank)) {
        return NULL;
    }
    struct member *member = cluster->members[rank];
    return member && strcmp(member->id, id) == 0 ? member : NULL;
}

struct member *rumor_roster_find(const rumor_cluster *cluster, const char *id)
{
    struct member *member = find_latest(cluster, id);
    return is_present(member) ? member : NULL;
}

rumor_status rumor_roster_get(const rumor_cluster *cluster, const char *id, struct member **out,
                              rumor_error *err)
{
    *out = find_latest(cluster, id);
    if (is_present(*out)) {
        return RUMOR_OK;
    }
    return rumor_fail(err, RUMOR_PRECONDITION, "this worker is no longer in job %s: %s",
                      cluster->spec->name, *out ? (*out)->gone : "it was dropped or never joined");
}

void rumor_roster_expire(rumor_cluster *cluster, int64_t now_ms)
{
    cluster->now_ms = RUMOR_MAX(cluster->now_ms, now_ms);
    while (!rumor_cluster_has_ended(cluster)) {
        struct member *silent = TAILQ_FIRST(&cluster->leases);
        if (!silent || cluster->now_ms < silent->heard_ms + cluster->lease_ms) {
            return;
        }
        rumor_roster_drop(cluster, silent, "lost", "its lease of %g s ran out",
                          cluster->spec->timeouts->lease_seconds);
    }
}

rumor_status rumor_roster_hear(rumor_cluster *cluster, const char *id, int64_t now_ms,
                               struct member **out, rumor_error *err)
{
    rumor_roster_expire(cluster, now_ms);
    RUMOR_TRY(rumor_roster_get(cluster, id, out, err));
    struct member *member = *out;
    member->heard_ms = cluster->now_ms;
    TAILQ_REMOVE(&cluster->leases, member, by_lease);
    TAILQ_INSERT_TAIL(&cluster->leases, member, by_lease);
    return RUMOR_OK;
}

void rumor_roster_drop(rumor_cluster *cluster, struct member *member, const char *kind,
                       const char *format, ...)
{
    uint32_t rank = member->record.rank;
    bool lost = strcmp(kind, "lost") == 0;
    const char *verb = strcmp(kind, "left") == 0 ? "" : "was ";
    FORMAT_ARGUMENTS(member->gone);
    TAILQ_REMOVE(&cluster->leases, member, by_lease);
    cluster->present--;
    cluster->lowest_free = RUMOR_MIN(cluster->lowest_free, rank);
    cluster->record.holder_lost |= lost && member->standing.holding;
    if (member->standing.mixed_epoch > 0 && !member->is_no_loss) {
        rumor_conditions_note_loss(cluster);
    }
    /* These two may be alive, and come back to their GPU. */
    if (!lost && strcmp(kind, "evicted") != 0) {
        rumor_gpus_release(cluster, member);
    }
    struct host *host = find_host(cluster, member->host);
    if (host && member->record.settled) {
        host->taken[member->record.host_index] = 0;
        host->workers--;
    }

    rumor_journal_save(cluster, member);
    rumor_rank_set_add(&cluster->journal.woken, rank);
    rumor_journal_event(cluster, kind, rank, NO_RANK, "rank %u on %s (pid %u) %s%s: %s", rank,
                        member->host, member->record.pid, verb, kind, member->gone);
    /* Its save keeps others from saving until another epoch is planned. */
    if (is_seated(cluster, member) || (member->record.has_save_case && epoch_is_open(cluster))) {
        rumor_epoch_close(cluster, "rank %u %s%s", rank, verb, kind);
    } else {
        rumor_review_soon(cluster, "rank %u %s%s", rank, verb, kind);
    }
}

void rumor_roster_free(rumor_cluster *cluster)
{
    for (uint32_t rank = 0; rank < cluster->capacity; rank++) {
        free(cluster->members[rank]);
    }
    for (uint32_t i = 0; i < cluster->host_count; i++) {
        free(cluster->hosts[i].taken);
    }
    free(cluster->members);
    free(cluster->hosts);
    rumor_table_free(&cluster->ranks_by_id);
    rumor_table_free(&cluster->hosts_by_name);
    rumor_table_free(&cluster->gpu_users);
}
