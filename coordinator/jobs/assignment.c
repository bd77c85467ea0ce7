/* One member's part in an epoch, built from its own edges and teams alone. */
#include <stdlib.h>
#include <string.h>

#include "common/team.h"
#include "common/wires.h"
#include "coordinator/jobs/state.h"
#include "proto/detour.h"

struct builder {
    const rumor_cluster *cluster;
    const struct epoch *epoch;
    const Rumor__V1__GridSpec *grid;
    const Rumor__V1__GroupSpec *group;
    rumor_arena *arena;
    uint32_t rank;
    uint32_t replica;
    uint32_t shard;
    uint32_t *peers; /* with repeats */
    size_t peer_count;
    size_t peer_capacity;
    bool failed;
};

/* A team as ascending keys, and the way from a key to a rank. */
struct lineup {
    const uint32_t *keys; /* NULL for 0 to size - 1 */
    uint32_t size;
    uint32_t own_key;
    enum { BY_REPLICA, BY_NODE, BY_SHARD, BY_AXIS } kind;
    const char *axis;
};

static void *checked(struct builder *builder, void *memory)
{
    builder->failed |= memory == NULL;
    return memory;
}

static uint32_t add_peer(struct builder *builder, uint32_t rank)
{
    if (builder->peer_count == builder->peer_capacity) {
        size_t capacity = 2 * builder->peer_capacity + 64;
        uint32_t *peers = checked(builder, reallocarray(builder->peers, capacity, sizeof *peers));
        if (!peers) {
            return rank;
        }
        builder->peers = peers;
        builder->peer_capacity = capacity;
    }
    if (rank != builder->rank) {
        builder->peers[builder->peer_count++] = rank;
    }
    return rank;
}

static int ascending(const void *left, const void *right)
{
    uint32_t first = *(const uint32_t *)left;
    uint32_t second = *(const uint32_t *)right;
    return (first > second) - (first < second);
}

static uint32_t own_index(const struct lineup *lineup)
{
    if (!lineup->keys) {
        return lineup->own_key;
    }
    const uint32_t *found =
        bsearch(&lineup->own_key, lineup->keys, lineup->size, sizeof *found, ascending);
    return (uint32_t)(found - lineup->keys);
}

static uint32_t rank_at(const struct builder *builder, const struct lineup *lineup, uint32_t index)
{
    uint32_t key = lineup->keys ? lineup->keys[index] : index;
    switch (lineup->kind) {
    case BY_REPLICA:
        return rumor_rank_at(builder->grid, key, builder->shard);
    case BY_NODE:
        key = rumor_group_replica(builder->group, key,
                                  rumor_group_place(builder->group, builder->replica));
        return rumor_rank_at(builder->grid, key, builder->shard);
    case BY_SHARD:
        return rumor_rank_at(builder->grid, builder->replica, key);
    default:
        return rumor_axis_move(builder->grid, lineup->axis, builder->rank, key);
    }
}

/* For an index below twice the size. */
static uint32_t wrap(uint32_t index, uint32_t size)
{
    return index < size ? index : index - size;
}

static Rumor__V1__Team *make_team(struct builder *builder, struct lineup lineup)
{
    uint32_t skips[RUMOR_MAX_SKIPS];
    uint32_t count = rumor_team_skips(lineup.size, skips);
    Rumor__V1__Team *team =
        checked(builder, rumor_message_new(builder->arena, &rumor__v1__team__descriptor));
    uint32_t *ranks = checked(builder, RUMOR_NEW(builder->arena, uint32_t, 2 * (size_t)count));
    if (!team || !ranks || builder->failed) {
        return NULL;
    }
    team->size = lineup.size;
    team->index = own_index(&lineup);
    team->n_ahead = team->n_behind = count;
    team->ahead = ranks;
    team->behind = ranks + count;
    for (uint32_t k = 0; k < count; k++) {
        uint32_t ahead = wrap(team->index + skips[k], team->size);
        uint32_t behind = wrap(team->index + team->size - skips[k], team->size);
        team->ahead[k] = add_peer(builder, rank_at(builder, &lineup, ahead));
        team->behind[k] = add_peer(builder, rank_at(builder, &lineup, behind));
    }
    return team;
}

static struct lineup mixing_replicas(const struct builder *builder)
{
    return (struct lineup){builder->epoch->replicas, builder->epoch->replica_count,
                           builder->replica, BY_REPLICA, NULL};
}

static struct lineup mixing_nodes(const struct builder *builder)
{
    return (struct lineup){builder->epoch->nodes, builder->epoch->node_count,
                           rumor_group_of(builder->group, builder->replica), BY_NODE, NULL};
}

static Rumor__V1__Team *make_group_team(struct builder *builder, const Rumor__V1__GroupSpec *spec)
{
    uint32_t *replicas = checked(builder, calloc(spec->size, sizeof *replicas));
    uint32_t group = rumor_group_of(spec, builder->replica);
    uint32_t count = 0;
    for (uint32_t place = 0; replicas && place < spec->size; place++) {
        uint32_t replica = rumor_group_replica(spec, group, place);
        uint32_t seat =
            builder->epoch->seat_of[rumor_rank_at(builder->grid, replica, builder->shard)];
        if (seat != NO_RANK && builder->epoch->record->seats[seat]->mixes) {
            replicas[count++] = replica;
        }
    }
    Rumor__V1__Team *team =
        make_team(builder, (struct lineup){replicas, count, builder->replica, BY_REPLICA, NULL});
    free(replicas);
    return team;
}

static void list_members(struct builder *builder, struct lineup lineup, Rumor__V1__Team *team)
{
    if (!team || lineup.size > RUMOR_MOST_MESHED) {
        return;
    }
    team->members = checked(builder, RUMOR_NEW(builder->arena, uint32_t, lineup.size));
    for (uint32_t i = 0; team->members && i < lineup.size; i++) {
        team->members[team->n_members++] = add_peer(builder, rank_at(builder, &lineup, i));
    }
}

static void add_link_shares(struct builder *builder, Rumor__V1__Team *team)
{
    const Rumor__V1__EpochRecord *record = builder->epoch->record;
    double *shares = checked(builder, RUMOR_NEW(builder->arena, double, record->n_link_shares));
    if (team && shares && record->n_link_shares > 0) {
        team->link_shares =
            memcpy(shares, record->link_shares, record->n_link_shares * sizeof *shares);
        team->n_link_shares = record->n_link_shares;
    }
}

/* A sum that is rounded, or that leaves the late out, is taken by the owner of each slice. */
static void add_mesh(struct builder *builder, Rumor__V1__Assignment *out)
{
    const Rumor__V1__SyncSpec *sync = builder->cluster->spec->sync;
    const rumor_traits *traits = rumor_traits_of(sync->algorithm);
    if (traits->lock_step && strcmp(sync->wire, rumor_wires->name) != 0) {
        list_members(builder, mixing_replicas(builder), out->replicas);
    } else if (!traits->lock_step && !traits->uses_graph && traits->overlaps) {
        list_members(builder, mixing_nodes(builder), out->nodes);
        add_link_shares(builder, out->nodes);
    }
}

static void add_teams(struct builder *builder, Rumor__V1__Assignment *out)
{
    const rumor_cluster *cluster = builder->cluster;
    out->replicas = make_team(builder, mixing_replicas(builder));
    /* Publishing needs no whole nodes, and nothing is averaged across them. */
    struct lineup alone = {&builder->replica, 1, builder->replica, BY_REPLICA, NULL};
    out->nodes = make_team(builder, out->purpose == PUBLISH ? alone : mixing_nodes(builder));
    out->group = make_group_team(builder, builder->group);
    out->replica = make_team(
        builder, (struct lineup){NULL, cluster->shard_count, builder->shard, BY_SHARD, NULL});
    for (uint32_t shard = 0; shard < cluster->shard_count; shard++) {
        add_peer(builder, rumor_rank_at(builder->grid, builder->replica, shard));
    }

    out->n_axes = builder->grid->n_axes;
    out->axes = checked(builder, RUMOR_NEW(builder->arena, Rumor__V1__Team *, out->n_axes));
    for (size_t i = 0; out->axes && i < out->n_axes; i++) {
        const char *axis = builder->grid->axes[i];
        struct lineup along = {NULL, builder->grid->dims[i],
                               rumor_axis_index(builder->grid, axis, builder->rank), BY_AXIS, axis};
        out->axes[i] = strcmp(axis, "data") == 0 ? out->replicas : make_team(builder, along);
    }

    out->n_own_groups = rumor_layouts_own_groups(cluster, builder->shard);
    out->own_groups =
        checked(builder, RUMOR_NEW(builder->arena, Rumor__V1__Team *, out->n_own_groups));
    for (size_t i = 0; out->own_groups && i < out->n_own_groups; i++) {
        out->own_groups[i] =
            make_group_team(builder, cluster->layouts[builder->shard]->layout->own_groups[i]);
    }
}

static Rumor__V1__OwnEdge **make_edges(struct builder *builder, const rumor_peer *ends,
                                       size_t count)
{
    struct lineup nodes = mixing_nodes(builder);
    Rumor__V1__OwnEdge **edges = checked(
        builder, rumor_message_array(builder->arena, &rumor__v1__own_edge__descriptor, count));
    for (size_t i = 0; edges && i < count; i++) {
        edges[i]->peer = add_peer(builder, rank_at(builder, &nodes, ends[i].node));
        edges[i]->weight = ends[i].weight;
    }
    return edges;
}

static void add_rounds(struct builder *builder, Rumor__V1__Assignment *out)
{
    const rumor_schedule *schedule = builder->epoch->schedule;
    struct lineup nodes = mixing_nodes(builder);
    uint32_t node = own_index(&nodes);
    uint32_t most =
        RUMOR_MAX(rumor_schedule_most_sends(schedule), rumor_schedule_most_receives(schedule));
    rumor_peer *ends = checked(builder, RUMOR_NEW(builder->arena, rumor_peer, most));
    out->n_rounds = rumor_schedule_period(schedule);
    out->rounds =
        checked(builder, rumor_message_array(builder->arena, &rumor__v1__own_round__descriptor,
                                             out->n_rounds));
    for (uint32_t t = 0; ends && out->rounds && t < out->n_rounds; t++) {
        Rumor__V1__OwnRound *round = out->rounds[t];
        round->n_sends = rumor_schedule_sends(schedule, t, node, ends);
        round->sends = make_edges(builder, ends, round->n_sends);
        round->n_receives = rumor_schedule_receives(schedule, t, node, ends);
        round->receives = make_edges(builder, ends, round->n_receives);
    }
}

static void add_copies(struct builder *builder, Rumor__V1__Assignment *out)
{
    const struct attendance *attendance = &builder->epoch->attendance[out->index];
    out->n_copies = attendance->copy_count;
    out->copies = checked(
        builder, rumor_message_array(builder->arena, &rumor__v1__copy__descriptor, out->n_copies));
    for (size_t i = 0; out->copies && i < out->n_copies; i++) {
        *out->copies[i] = *builder->epoch->record->copies[attendance->copies[i]];
        add_peer(builder, out->copies[i]->source);
        add_peer(builder, out->copies[i]->target);
    }
}

static void add_loans(struct builder *builder, Rumor__V1__Assignment *out)
{
    const Rumor__V1__EpochRecord *record = builder->epoch->record;
    out->borrowing = record->seats[out->index]->borrowing;
    out->loans = checked(builder, RUMOR_NEW(builder->arena, Rumor__V1__Loan *, record->n_loans));
    for (size_t i = 0; out->loans && i < record->n_loans; i++) {
        const Rumor__V1__Loan *loan = record->loans[i];
        if (loan->lender == builder->rank || loan->borrower == builder->rank) {
            out->loans[out->n_loans++] = checked(builder, rumor_message_copy(builder->arena, loan));
            add_peer(builder, loan->lender);
            add_peer(builder, loan->borrower);
        }
    }
}

static void add_detours(struct builder *builder, Rumor__V1__Assignment *out)
{
    const Rumor__V1__EpochRecord *record = builder->epoch->record;
    out->detours =
        checked(builder, RUMOR_NEW(builder->arena, Rumor__V1__Detour *, record->n_detours));
    for (size_t i = 0; out->detours && i < record->n_detours; i++) {
        const Rumor__V1__Detour *detour = record->detours[i];
        size_t place = rumor_detour_place(detour, builder->rank);
        if (place == detour->n_ranks) {
            continue;
        }
        add_peer(builder, detour->ranks[place > 0 ? place - 1 : place]);
        add_peer(builder, detour->ranks[place + 1 < detour->n_ranks ? place + 1 : place]);
        if (detour->n_ranks > 2) {
            out->detours[out->n_detours++] =
                checked(builder, rumor_message_copy(builder->arena, detour));
        }
    }
}

static void list_peers(struct builder *builder, Rumor__V1__Assignment *out)
{
    if (builder->peer_count == 0) {
        return;
    }
    qsort(builder->peers, builder->peer_count, sizeof *builder->peers, ascending);
    for (size_t i = 0; i < builder->peer_count; i++) {
        if (i == 0 || builder->peers[i] != builder->peers[out->n_peers - 1]) {
            builder->peers[out->n_peers++] = builder->peers[i];
        }
    }
    out->peers = checked(
        builder, rumor_message_array(builder->arena, &rumor__v1__peer__descriptor, out->n_peers));
    for (size_t i = 0; out->peers && i < out->n_peers; i++) {
        Rumor__V1__Peer *peer = out->peers[i];
        peer->rank = builder->peers[i];
        peer->index = builder->epoch->seat_of[peer->rank];
        peer->machine = builder->epoch->record->seats[peer->index]->machine;
        peer->address = checked(
            builder, rumor_arena_strdup(builder->arena,
                                        builder->epoch->record->seats[peer->index]->address));
    }
}

static void add_facts(struct builder *builder, Rumor__V1__Assignment *out)
{
    const struct epoch *epoch = builder->epoch;
    const Rumor__V1__EpochRecord *record = epoch->record;
    out->epoch = record->number;
    out->purpose = record->purpose;
    out->members = (uint32_t)record->n_seats;
    out->index = epoch->seat_of[builder->rank];
    out->live = epoch->replica_count * builder->cluster->shard_count;
    out->leader = epoch->leader;
    out->finishing_models = record->finishing_models;
    out->sync = checked(builder, rumor_message_copy(builder->arena, builder->cluster->spec->sync));
    if (record->sync_before) {
        out->sync_before =
            checked(builder, rumor_message_copy(builder->arena, record->sync_before));
    }
    /* A checkpoint of another method may have no anchor, or one for each node. */
    out->converts = record->converts || (record->from_checkpoint &&
                                         rumor_sync_shares_anchor(builder->cluster->spec->sync));
    out->sync_is_automatic = record->sync_is_automatic;
    out->probes = record->probes;
    const Rumor__V1__NetworkSpec *network = builder->cluster->spec->network;
    out->forces_tls = network && strcmp(network->routes, "tls") == 0;
    out->is_private = network && strcmp(network->routes, "private") == 0;
    out->grid = checked(builder, rumor_message_copy(builder->arena, record->grid));

    const Rumor__V1__Seat *seat = record->seats[out->index];
    out->mixes = seat->mixes;
    if (seat->restores) {
        out->has_restore_case = RUMOR__V1__ASSIGNMENT__HAS_RESTORE_RESTORE_STEP;
        out->restore_step = record->start->step;
    }
    Rumor__V1__Progress start = *record->start;
    start.step = seat->start_step;
    out->start = checked(builder, rumor_message_copy(builder->arena, &start));
}

rumor_status rumor_assignment_build(const rumor_cluster *cluster, uint32_t rank, rumor_arena *arena,
                                    Rumor__V1__Assignment **out, rumor_error *err)
{
    const Rumor__V1__GridSpec *grid = cluster->epoch.record->grid;
    struct builder builder = {.cluster = cluster,
                              .epoch = &cluster->epoch,
                              .grid = grid,
                              .group = cluster->spec->sync->group,
                              .arena = arena,
                              .rank = rank,
                              .replica = rumor_axis_index(grid, "data", rank),
                              .shard = rumor_shard_of(grid, rank)};
    Rumor__V1__Assignment *assignment =
        rumor_message_new(arena, &rumor__v1__assignment__descriptor);
    if (!assignment) {
        return rumor_fail_memory(err, "an assignment");
    }
    add_facts(&builder, assignment);
    add_copies(&builder, assignment);
    add_loans(&builder, assignment);
    if (assignment->mixes) {
        add_teams(&builder, assignment);
    }
    if (assignment->mixes && assignment->purpose == TRAIN) {
        add_mesh(&builder, assignment);
    }
    if (assignment->mixes && cluster->epoch.schedule) {
        add_rounds(&builder, assignment);
    }
    add_detours(&builder, assignment);
    list_peers(&builder, assignment);
    free(builder.peers);
    if (builder.failed) {
        return rumor_fail_memory(err, "an assignment");
    }
    rumor_detours_mark_peers(assignment, rank);
    *out = assignment;
    return RUMOR_OK;
}

rumor_status rumor_cluster_assignment(const rumor_cluster *cluster, const char *worker_id,
                                      uint32_t epoch, rumor_arena *arena,
                                      Rumor__V1__Assignment **out, rumor_error *err)
{
    *out = NULL;
    struct member *member;
    RUMOR_TRY(rumor_roster_get(cluster, worker_id, &member, err));
    if (!is_seated(cluster, member) || epoch != cluster->record.epoch ||
        !cluster->epoch.record->assigned) {
        return RUMOR_OK;
    }
    return rumor_assignment_build(cluster, member->record.rank, arena, out, err);
}
