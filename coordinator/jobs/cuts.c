/* Learning which machines cannot connect, and forgetting it; see cuts.h.
 *
 * A cut is believed when two workers each say that they did not reach the other. One that is dead
 * or frozen says nothing. */
#include "coordinator/jobs/cuts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"

enum {
    /* All began to connect at one moment, so they give up at nearly one. */
    HEARING_MS = 2000,
    MOST_UNREACHED = 64,
    /* Trying again holds the job up for a link's timeout. Each finding doubles these. */
    URGENT_LEASES = 6,
    RELAYED_LEASES = 360,
    MOST_DOUBLINGS = 10,
    SHOWN_HOST_BYTES = 40,
    SHOWN_ADDRESS_BYTES = 72,
};

static void name_pair(uint64_t machine, uint64_t other, char name[REASON_BYTES])
{
    rumor_wording_format(name, "%" PRIx64 " %" PRIx64, RUMOR_MIN(machine, other),
                         RUMOR_MAX(machine, other));
}

struct cut *rumor_cuts_find(const rumor_cluster *cluster, uint64_t machine, uint64_t other)
{
    char name[REASON_BYTES];
    name_pair(machine, other, name);
    uint32_t index;
    const struct cuts *cuts = &cluster->cuts;
    return rumor_table_get(&cuts->by_pair, name, &index) && !cuts->all[index].is_forgotten
               ? &cuts->all[index]
               : NULL;
}

static struct cut *find_or_add(struct cuts *cuts, uint64_t machine, uint64_t other)
{
    char name[REASON_BYTES];
    name_pair(machine, other, name);
    uint32_t index;
    if (rumor_table_get(&cuts->by_pair, name, &index)) {
        return &cuts->all[index];
    }
    struct cut *all = reallocarray(cuts->all, cuts->count + 1, sizeof *all);
    cuts->all = all ? all : cuts->all;
    if (!all || !rumor_table_set(&cuts->by_pair, name, cuts->count)) {
        return NULL;
    }
    all[cuts->count] = (struct cut){.ends = {{machine, other}}};
    return &all[cuts->count++];
}

static int shown_bytes(const char *text, size_t most)
{
    return (int)(strlen(text) <= most ? strlen(text) : rumor_utf8_character_start(text, most));
}

/* Short, so that the remedy always fits behind two of them. */
static void describe_end(const rumor_cluster *cluster, const struct member *member,
                         char text[REASON_BYTES])
{
    const char *address = seat_of(cluster, member)->address;
    int length = shown_bytes(address, SHOWN_ADDRESS_BYTES);
    const char *space = address[length] ? memrchr(address, ' ', (size_t)length + 1) : NULL;
    rumor_wording_format(text, "rank %u on %.*s (%.*s%s)", member->record.rank,
                         shown_bytes(member->host, SHOWN_HOST_BYTES), member->host,
                         space ? (int)(space - address) : length, address,
                         address[length] ? " ..." : "");
}

static void learn(rumor_cluster *cluster, const struct member *one, const struct member *other)
{
    struct cut *cut =
        rumor_jobs_checked(cluster, find_or_add(&cluster->cuts, one->machine, other->machine));
    if (!cut) {
        return;
    }
    bool is_new_outage = RUMOR_MIN(one->standing.mixed_epoch, other->standing.mixed_epoch) >
                         RUMOR_MAX(cut->forgotten_epoch, cluster->cuts.inherited_epoch);
    *cut = (struct cut){.ends = cut->ends,
                        .found_ms = cluster->now_ms,
                        .findings = is_new_outage ? 1 : cut->findings + 1,
                        .is_outage = is_new_outage || cut->is_outage};
    bool is_lower = one->record.rank < other->record.rank;
    char low[REASON_BYTES];
    char high[REASON_BYTES];
    describe_end(cluster, is_lower ? one : other, low);
    describe_end(cluster, is_lower ? other : one, high);
    char text[REASON_BYTES];
    rumor_wording_format(text, "%s and %s cannot connect", low, high);
    memcpy(cut->text, text, sizeof cut->text - 1);
    cluster->failed_link.is_cut = true;
}

static bool has_missed(const struct attendance *attendance, uint32_t rank)
{
    for (size_t i = 0; i < attendance->unreached_count; i++) {
        if (attendance->unreached[i] == rank) {
            return true;
        }
    }
    return false;
}

/* The seat of a rank that may turn out to be cut from the reporter, or NO_RANK. */
static uint32_t doubtful_seat(const rumor_cluster *cluster, const struct member *reporter,
                              uint32_t rank)
{
    const struct epoch *epoch = &cluster->epoch;
    const struct member *peer =
        rank < RUMOR_MIN(epoch->rank_count, cluster->spec->workers) ? cluster->members[rank] : NULL;
    bool is_doubtful = peer && is_seated(cluster, peer) && peer->machine && reporter->machine &&
                       peer->machine != reporter->machine &&
                       !rumor_cuts_find(cluster, peer->machine, reporter->machine);
    return is_doubtful ? epoch->seat_of[rank] : NO_RANK;
}

bool rumor_cuts_hear(rumor_cluster *cluster, const struct member *reporter,
                     const Rumor__V1__LinkFailure *failure)
{
    struct epoch *epoch = &cluster->epoch;
    struct attendance *own = &epoch->attendance[epoch->seat_of[reporter->record.rank]];
    size_t count = epoch->record->assigned ? RUMOR_MIN(failure->n_unreached, MOST_UNREACHED) : 0;
    own->unreached = JOBS_NEW(cluster, &epoch->arena, uint32_t, count);
    for (size_t i = 0; own->unreached && i < count; i++) {
        uint32_t rank = failure->unreached[i];
        uint32_t seat = doubtful_seat(cluster, reporter, rank);
        if (seat == NO_RANK) {
            continue;
        }
        own->unreached[own->unreached_count++] = rank;
        if (has_missed(&epoch->attendance[seat], reporter->record.rank)) {
            learn(cluster, reporter, cluster->members[rank]);
        }
    }
    if (own->unreached_count > 0 && !epoch->hearing_until_ms) {
        epoch->hearing_until_ms = cluster->now_ms + RUMOR_MIN(HEARING_MS, cluster->lease_ms);
    }
    return epoch->hearing_until_ms != 0;
}

int64_t rumor_cuts_hearing_deadline(const rumor_cluster *cluster)
{
    return epoch_is_open(cluster) && cluster->epoch.hearing_until_ms
               ? cluster->epoch.hearing_until_ms
               : RUMOR_NEVER;
}

bool rumor_cuts_are_heard(rumor_cluster *cluster)
{
    int64_t deadline_ms = rumor_cuts_hearing_deadline(cluster);
    if (deadline_ms == RUMOR_NEVER) {
        return false;
    }
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    for (size_t i = 0; cluster->now_ms < deadline_ms && i < record->n_seats; i++) {
        const struct member *member = cluster->members[record->seats[i]->rank];
        if (member->failure_epoch != record->number &&
            member->standing.up_epoch != record->number) {
            return false;
        }
    }
    cluster->epoch.hearing_until_ms = 0;
    return true;
}

static void forget(const rumor_cluster *cluster, struct cut *cut)
{
    if (!cut->is_forgotten) {
        cut->is_forgotten = true;
        cut->forgotten_epoch = cluster->record.epoch;
    }
}

/* A worker that was started anew may have been given a port. */
void rumor_cuts_note_machine(rumor_cluster *cluster, struct member *member, uint64_t machine)
{
    for (uint32_t i = 0; member->machine != machine && i < cluster->cuts.count; i++) {
        struct cut *cut = &cluster->cuts.all[i];
        if (cut->separates &&
            (cut->ends.machines[0] == machine || cut->ends.machines[1] == machine)) {
            forget(cluster, cut);
        }
    }
    member->machine = machine;
}

static int64_t lifetime_ms(const rumor_cluster *cluster, const struct cut *cut, int64_t leases)
{
    return (leases << RUMOR_MIN(cut->findings - 1, (uint32_t)MOST_DOUBLINGS)) *
           RUMOR_MIN(cluster->lease_ms, (int64_t)INT32_MAX);
}

static int64_t sooner(int64_t retry_ms, int64_t other_ms)
{
    return retry_ms ? RUMOR_MIN(retry_ms, other_ms) : other_ms;
}

void rumor_cuts_note_separation(rumor_cluster *cluster, struct cut *cut)
{
    struct cuts *cuts = &cluster->cuts;
    cut->separates = true;
    cuts->retry_ms =
        sooner(cuts->retry_ms, cluster->now_ms + lifetime_ms(cluster, cut, URGENT_LEASES));
}

int64_t rumor_cuts_outage_retry_ms(const rumor_cluster *cluster)
{
    int64_t retry_ms = 0;
    for (uint32_t i = 0; i < cluster->cuts.count; i++) {
        const struct cut *cut = &cluster->cuts.all[i];
        if (cut->is_outage && !cut->is_forgotten) {
            int64_t due_ms = cut->found_ms + lifetime_ms(cluster, cut, URGENT_LEASES);
            retry_ms = sooner(retry_ms, RUMOR_MAX(due_ms, cluster->now_ms + 1));
        }
    }
    return retry_ms;
}

void rumor_cuts_forget_old(rumor_cluster *cluster)
{
    struct cuts *cuts = &cluster->cuts;
    bool retries = cuts->retry_ms && cluster->now_ms >= cuts->retry_ms;
    bool has_detours = cluster->epoch.record && cluster->epoch.record->n_detours > 0;
    if (has_detours && cuts->count == 0) {
        cuts->inherited_epoch = cluster->record.epoch;
    }
    for (uint32_t i = 0; i < cuts->count; i++) {
        struct cut *cut = &cuts->all[i];
        if (retries && cut->is_outage && !cut->is_forgotten && has_detours) {
            cuts->retried_epoch = cluster->record.epoch;
            rumor_review_soon(cluster, "workers that lost their connection try it again");
        }
        if ((retries && (cut->separates || cut->is_outage)) ||
            cluster->now_ms >= cut->found_ms + lifetime_ms(cluster, cut, RELAYED_LEASES)) {
            forget(cluster, cut);
        }
    }
    cuts->retry_ms = retries ? 0 : cuts->retry_ms;
}

rumor_reach_map *rumor_cuts_map(rumor_cluster *cluster, rumor_arena *arena, const uint32_t *ranks,
                                uint32_t count)
{
    if (cluster->cuts.count == 0) {
        return NULL;
    }
    uint64_t *machines = JOBS_NEW(cluster, arena, uint64_t, count);
    rumor_cut *known = JOBS_NEW(cluster, arena, rumor_cut, cluster->cuts.count);
    if (!machines || !known) {
        return NULL;
    }
    for (uint32_t i = 0; i < count; i++) {
        machines[i] = cluster->members[ranks[i]]->machine;
    }
    size_t known_count = 0;
    for (uint32_t i = 0; i < cluster->cuts.count; i++) {
        if (!cluster->cuts.all[i].is_forgotten) {
            known[known_count++] = cluster->cuts.all[i].ends;
        }
    }
    return rumor_jobs_checked(cluster,
                              rumor_reach_map_create(arena, machines, count, known, known_count));
}

void rumor_cuts_free(rumor_cluster *cluster)
{
    free(cluster->cuts.all);
    rumor_table_free(&cluster->cuts.by_pair);
}
