/* Ways round the cuts for an epoch's peers, and leaving out those to whom there is none. */
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/cuts.h"
#include "coordinator/jobs/holders.h"
#include "proto/detour.h"

enum { MOST_TRIALS = 32, MOST_EVENTS = 8 };

/* Some ranks, and the map of their workers, which is NULL if nothing is cut. */
struct company {
    uint32_t *ranks;
    uint32_t count;
    rumor_reach_map *map;
};

static struct company company_of_roles(const struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    struct company all = {.ranks =
                              JOBS_NEW(cluster, review->scratch, uint32_t, cluster->spec->workers)};
    for (uint32_t rank = 0; all.ranks && rank < cluster->spec->workers; rank++) {
        if (review->roles[rank] != SITS_OUT) {
            all.ranks[all.count++] = rank;
        }
    }
    all.map = rumor_cuts_map(cluster, review->scratch, all.ranks, all.count);
    return all;
}

static struct company company_of_seats(rumor_cluster *cluster, rumor_arena *arena)
{
    const Rumor__V1__EpochRecord *record = cluster->epoch.record;
    struct company all = {.ranks = JOBS_NEW(cluster, arena, uint32_t, record->n_seats)};
    for (; all.ranks && all.count < record->n_seats; all.count++) {
        all.ranks[all.count] = record->seats[all.count]->rank;
    }
    all.map = rumor_cuts_map(cluster, arena, all.ranks, all.count);
    return all;
}

static bool is_whole(struct company all)
{
    return !all.map || rumor_reach_map_part_count(all.map) <= 1;
}

static bool has_machine(const rumor_cluster *cluster, struct company all, uint64_t machine)
{
    for (uint32_t i = 0; i < all.count; i++) {
        if (cluster->members[all.ranks[i]]->machine == machine) {
            return true;
        }
    }
    return false;
}

void rumor_detours_seat_relays(const struct review *review,
                               bool (*may)(const rumor_cluster *, const struct member *))
{
    const rumor_cluster *cluster = review->cluster;
    struct company all = company_of_roles(review);
    for (uint32_t rank = 0; !is_whole(all) && rank < cluster->spec->workers; rank++) {
        const struct member *member = cluster->members[rank];
        if (!may(cluster, member) || has_machine(cluster, all, member->machine)) {
            continue;
        }
        review->roles[rank] = RELAYS;
        struct company wider = company_of_roles(review);
        if (is_whole(wider) ||
            rumor_reach_map_part_count(wider.map) < rumor_reach_map_part_count(all.map)) {
            all = wider;
        } else {
            review->roles[rank] = SITS_OUT;
        }
    }
}

bool rumor_detours_connect_seats(rumor_cluster *cluster)
{
    rumor_arena scratch = {0};
    bool connects = is_whole(company_of_seats(cluster, &scratch));
    rumor_arena_free(&scratch);
    return connects;
}

/* The first member of the part that has most of the job's state, and then most workers. */
static uint32_t choose_part(const struct review *review, const struct company *all)
{
    rumor_cluster *cluster = review->cluster;
    uint64_t *worth = JOBS_NEW(cluster, review->scratch, uint64_t, all->count);
    struct holding *best = JOBS_NEW(cluster, review->scratch, struct holding, cluster->shard_count);
    if (!worth || !best) {
        return 0;
    }
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        best[shard] = rumor_holding_of(rumor_holders_best(cluster, shard));
    }
    for (uint32_t i = 0; i < all->count; i++) {
        uint32_t rank = all->ranks[i];
        bool is_fit = rumor_holding_is_fit(cluster, rumor_holding_of(cluster->members[rank]),
                                           best[rumor_shard_of(cluster->spec->grid, rank)]);
        worth[rumor_reach_map_part(all->map, i)] += 1 + (is_fit ? (uint64_t)all->count : 0);
    }
    uint32_t chosen = 0;
    for (uint32_t i = 1; i < all->count; i++) {
        if (worth[rumor_reach_map_part(all->map, i)] >
            worth[rumor_reach_map_part(all->map, chosen)]) {
            chosen = i;
        }
    }
    return chosen;
}

static void cut_off(rumor_cluster *cluster, const struct company *all, uint32_t index,
                    uint32_t kept_part)
{
    struct member *member = cluster->members[all->ranks[index]];
    member->is_cut_off = true;
    if (!cluster->record.mean_epoch) {
        member->cut_off_epoch = cluster->record.epoch + 1;
    }
    for (uint32_t i = 0; rumor_reach_map_is_first_on_machine(all->map, index) && i < all->count;
         i++) {
        if (rumor_reach_map_part(all->map, i) == kept_part) {
            rumor_cuts_note_separation(cluster,
                                       rumor_cuts_find(cluster, member->machine,
                                                       cluster->members[all->ranks[i]]->machine));
        }
    }
}

bool rumor_detours_cut_off(struct review *review)
{
    rumor_cluster *cluster = review->cluster;
    struct company all = company_of_roles(review);
    if (is_whole(all)) {
        return false;
    }
    uint32_t kept = choose_part(review, &all);
    uint32_t kept_part = rumor_reach_map_part(all.map, kept);
    uint32_t first = NO_RANK;
    for (uint32_t i = 0; i < all.count; i++) {
        if (rumor_reach_map_part(all.map, i) != kept_part) {
            cut_off(cluster, &all, i, kept_part);
            first = RUMOR_MIN(first, all.ranks[i]);
        }
    }
    const struct cut *cut = rumor_cuts_find(cluster, cluster->members[first]->machine,
                                            cluster->members[all.ranks[kept]]->machine);
    rumor_wording_format(cluster->cuts.separation, "%s, and no worker can relay; " RUMOR_CUT_REMEDY,
                         cut->text);
    review->begins_again = true;
    return true;
}

void rumor_detours_readmit(rumor_cluster *cluster)
{
    rumor_cuts_forget_old(cluster);
    for (uint32_t rank = 0; cluster->cuts.count > 0 && rank < cluster->spec->workers; rank++) {
        if (cluster->members[rank]) {
            cluster->members[rank]->is_cut_off = false;
        }
    }
}

void rumor_detours_announce_cut_off(rumor_cluster *cluster)
{
    struct cuts *cuts = &cluster->cuts;
    char text[REASON_BYTES];
    rumor_wording_cut_off(cluster, text);
    uint64_t hash = text[0] ? rumor_table_hash(text) : 0;
    if (hash && hash != cuts->announced_hash && !rumor_cluster_has_ended(cluster)) {
        rumor_journal_event(cluster, "benched", NO_RANK, NO_RANK, "%s", text);
    }
    cuts->announced_hash = hash;
    cuts->retry_ms = hash ? cuts->retry_ms : rumor_cuts_outage_retry_ms(cluster);
}

struct planner {
    rumor_cluster *cluster;
    struct company all; /* by seat */
    Rumor__V1__Detour **detours;
    size_t count;
    uint32_t events;
};

/* Turns the seats of `way` into ranks. */
static void add(struct planner *planner, uint32_t *way, uint32_t length)
{
    Rumor__V1__Detour detour = RUMOR__V1__DETOUR__INIT;
    detour.number = (uint32_t)planner->count + 1;
    detour.ranks = way;
    for (; detour.n_ranks < length; detour.n_ranks++) {
        way[detour.n_ranks] = planner->all.ranks[way[detour.n_ranks]];
    }
    planner->cluster->out_of_memory |= !rumor_detours_append(
        &planner->cluster->epoch.arena, &detour, &planner->detours, &planner->count);
}

static void announce(struct planner *planner, const uint32_t *ranks, uint32_t length)
{
    rumor_cluster *cluster = planner->cluster;
    const struct member *from = cluster->members[ranks[0]];
    const struct member *relay = cluster->members[ranks[1]];
    const struct member *to = cluster->members[ranks[length - 1]];
    struct cut *cut = rumor_cuts_find(cluster, from->machine, to->machine);
    if (!cut->is_announced && planner->events++ < MOST_EVENTS) {
        rumor_journal_event(cluster, "link", from->record.rank, to->record.rank,
                            "%s, so rank %u on %s relays; for more speed, " RUMOR_CUT_REMEDY,
                            cut->text, relay->record.rank, relay->host);
    }
    cut->is_announced = true;
}

static void add_detours(struct planner *planner, uint32_t seat, uint32_t *way)
{
    rumor_cluster *cluster = planner->cluster;
    rumor_arena scratch = {0};
    Rumor__V1__Assignment *own = NULL;
    cluster->out_of_memory |=
        rumor_assignment_build(cluster, planner->all.ranks[seat], &scratch, &own, NULL) != RUMOR_OK;
    for (size_t i = 0; own && i < own->n_peers; i++) {
        uint32_t other = own->peers[i]->index;
        if (other > seat && rumor_reach_map_is_cut(planner->all.map, seat, other)) {
            uint32_t length = rumor_reach_map_find_way(planner->all.map, seat, other, way);
            add(planner, way, length);
            announce(planner, way, length);
        }
    }
    rumor_arena_free(&scratch);
}

/* A machine with one cut is likely to have more. Finding them now takes one timeout for all, and
 * not one whenever a new graph or a heal needs another pair. */
static void add_trials(struct planner *planner, uint32_t seat)
{
    const struct company *all = &planner->all;
    uint32_t trials = 0;
    for (uint32_t ahead = 1; ahead < all->count && trials < MOST_TRIALS; ahead++) {
        uint32_t other = (seat + ahead) % all->count;
        if (rumor_reach_map_is_first_on_machine(all->map, other) &&
            !rumor_reach_map_is_cut(all->map, seat, other)) {
            add(planner, (uint32_t[]){RUMOR_MIN(seat, other), RUMOR_MAX(seat, other)}, 2);
            trials++;
        }
    }
}

void rumor_detours_plan(rumor_cluster *cluster)
{
    rumor_arena scratch = {0};
    struct planner planner = {.cluster = cluster, .all = company_of_seats(cluster, &scratch)};
    const rumor_reach_map *map = planner.all.map;
    uint32_t *way = JOBS_NEW(cluster, &scratch, uint32_t, planner.all.count);
    for (uint32_t seat = 0; map && seat < planner.all.count && !cluster->out_of_memory; seat++) {
        if (rumor_reach_map_has_cuts(map, seat)) {
            add_detours(&planner, seat, way);
            if (rumor_reach_map_is_first_on_machine(map, seat)) {
                add_trials(&planner, seat);
            }
        }
    }
    for (uint32_t i = 0; !cluster->cuts.announced_hash && i < cluster->cuts.count; i++) {
        cluster->cuts.all[i].separates = false;
    }
    if (!cluster->out_of_memory) {
        cluster->epoch.record->detours = planner.detours;
        cluster->epoch.record->n_detours = planner.count;
    }
    rumor_arena_free(&scratch);
}
