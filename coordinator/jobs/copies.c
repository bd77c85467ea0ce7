/* Planning how state moves at the start of a TRAIN epoch.
 *
 * A *unit* is the replicas that must be identical: a node, or all of them under allreduce. In an
 * epoch that converts (see syncing.c) it is one replica. Units
 * that keep their model are made consistent first, and the others are then copied from those. All
 * members follow the one list in order, so no two can wait for each other. */
#include <string.h>

#include "coordinator/jobs/holders.h"

/* What a rank will hold once the copies so far are done. */
struct content {
    struct holding holding;
    uint32_t origin; /* the rank that it came from */
    uint32_t start_step;
};

enum need { NOTHING, DONATES, TOP_UP, WHOLE };

struct plan {
    rumor_cluster *cluster;
    struct epoch *epoch;
    const Rumor__V1__GridSpec *grid;
    uint32_t shard_count;
    bool lock_step;
    const Rumor__V1__GroupSpec *group;
    const uint32_t *nodes;
    uint32_t unit_count;
    uint32_t unit_size;
    struct content *contents; /* by rank */
    struct holding *entered;  /* by rank, before any copy */
    uint32_t *best;           /* by shard: a rank */
    uint32_t *chosen;         /* by shard: the source of a unit, or of the outer state */
    bool *keeps;              /* by unit */
    enum need *needs;         /* by unit */
    /* The ranks of the next spread. */
    uint32_t *sources;
    uint32_t source_count;
    uint32_t *targets;
    uint32_t target_count;
};

static uint32_t rank_in(const struct plan *plan, uint32_t unit, uint32_t place, uint32_t shard)
{
    uint32_t replica = plan->lock_step ? plan->epoch->replicas[place]
                                       : rumor_group_replica(plan->group, plan->nodes[unit], place);
    return rumor_rank_at(plan->grid, replica, shard);
}

static uint32_t node_at(const struct plan *plan, uint32_t rank)
{
    return rumor_group_of(plan->group, rumor_axis_index(plan->grid, "data", rank));
}

static bool is_ahead(const struct plan *plan, uint32_t rank, uint32_t other)
{
    return other == NO_RANK ||
           rumor_holding_is_ahead(plan->contents[rank].holding, plan->contents[other].holding);
}

/* Equal progress proves equal bits only for state that comes from one unit. */
static bool is_same(const struct plan *plan, uint32_t rank, uint32_t other)
{
    const struct content *mine = &plan->contents[rank];
    const struct content *theirs = &plan->contents[other];
    bool one_unit = plan->lock_step || node_at(plan, mine->origin) == node_at(plan, theirs->origin);
    return mine->origin == theirs->origin ||
           (one_unit && rumor_holding_is_same(plan->cluster, mine->holding, theirs->holding));
}

Rumor__V1__Copy *rumor_copies_add(rumor_cluster *cluster, uint32_t source, uint32_t target,
                                  Rumor__V1__Scope scope)
{
    struct epoch *epoch = &cluster->epoch;
    Rumor__V1__EpochRecord *record = epoch->record;
    if (record->n_copies == epoch->copy_capacity) {
        size_t capacity = 2 * epoch->copy_capacity + 16;
        Rumor__V1__Copy **copies = JOBS_NEW(cluster, &epoch->arena, Rumor__V1__Copy *, capacity);
        if (!copies) {
            return NULL;
        }
        if (record->n_copies > 0) {
            memcpy(copies, record->copies, record->n_copies * sizeof(void *));
        }
        record->copies = copies;
        epoch->copy_capacity = capacity;
    }
    Rumor__V1__Copy *copy =
        rumor_jobs_checked(cluster, rumor_message_new(&epoch->arena, &rumor__v1__copy__descriptor));
    if (copy) {
        copy->source = source;
        copy->target = target;
        copy->scope = scope;
        record->copies[record->n_copies++] = copy;
    }
    return copy;
}

static bool is_fed(const struct plan *plan, uint32_t rank)
{
    return rumor_holding_is_fed(plan->cluster, plan->entered[rank]);
}

static void add_copy(struct plan *plan, uint32_t source, uint32_t target, Rumor__V1__Scope scope,
                     uint32_t own_group)
{
    if (scope == SCOPE(ALL) || scope == SCOPE(COMMON) || scope == SCOPE(TOP_UP)) {
        plan->contents[target] = plan->contents[source];
    }
    if (scope == SCOPE(TOP_UP)) {
        plan->contents[target].origin = target;
    }
    /* Its feeds have compared the frozen tensors already. */
    scope = scope == SCOPE(ALL) && is_fed(plan, target) ? SCOPE(UNFROZEN) : scope;
    Rumor__V1__Copy *copy = rumor_copies_add(plan->cluster, source, target, scope);
    if (copy) {
        copy->own_group = own_group;
    }
}

static void enlist(struct plan *plan, uint32_t rank, bool is_source)
{
    if (is_source) {
        plan->sources[plan->source_count++] = rank;
    } else {
        plan->targets[plan->target_count++] = rank;
    }
}

/* In each wave every source serves one target, which is a source in the next. Donors take turns
 * from epoch to epoch. */
static void spread(struct plan *plan, Rumor__V1__Scope scope, uint32_t own_group)
{
    for (uint32_t next = 0; plan->source_count > 0 && next < plan->target_count;) {
        uint32_t wave = plan->source_count;
        for (uint32_t i = 0; i < wave && next < plan->target_count; i++, next++) {
            uint32_t source = plan->sources[(i + plan->epoch->record->number) % wave];
            add_copy(plan, source, plan->targets[next], scope, own_group);
            enlist(plan, plan->targets[next], true);
        }
    }
    plan->source_count = 0;
    plan->target_count = 0;
}

static Rumor__V1__Scope whole_scope(const struct plan *plan, uint32_t shard)
{
    return rumor_layouts_own_groups(plan->cluster, shard) > 0 ? SCOPE(COMMON) : SCOPE(ALL);
}

/* NULL also for one that is fed, which takes no part in copies. */
static Rumor__V1__Seat *seat_at(const struct plan *plan, uint32_t replica, uint32_t shard)
{
    uint32_t seat = plan->epoch->seat_of[rumor_rank_at(plan->grid, replica, shard)];
    Rumor__V1__Seat *found = seat == NO_RANK ? NULL : plan->epoch->record->seats[seat];
    return found && found->feed == FEED(NONE) ? found : NULL;
}

static bool can_read_checkpoint(const rumor_cluster *cluster, uint32_t rank)
{
    const Rumor__V1__Standing *standing = &cluster->members[rank]->standing;
    return standing->has_checkpoint_case &&
           standing->checkpoint_step == cluster->record.checkpoint_step;
}

/* Those who have seen the checkpoint load it. If none has, it is newer than their last look. */
static void choose_restorers(struct plan *plan, uint32_t shard)
{
    const rumor_cluster *cluster = plan->cluster;
    bool any_can = false;
    for (uint32_t i = 0; i < plan->epoch->replica_count; i++) {
        any_can |=
            can_read_checkpoint(cluster, seat_at(plan, plan->epoch->replicas[i], shard)->rank);
    }
    bool all_must = !any_can || rumor_layouts_own_groups(cluster, shard) > 0;
    for (uint32_t i = 0; i < plan->epoch->replica_count; i++) {
        Rumor__V1__Seat *seat = seat_at(plan, plan->epoch->replicas[i], shard);
        seat->restores = all_must || can_read_checkpoint(cluster, seat->rank);
        plan->entered[seat->rank] = (struct holding){0};
        if (seat->restores) {
            plan->entered[seat->rank] = (struct holding){.exists = true,
                                                         .epoch = cluster->record.epoch,
                                                         .mixed = true,
                                                         .step = cluster->record.checkpoint_step,
                                                         .round = cluster->record.checkpoint_round};
        }
    }
}

/* Stale is judged against the whole job, whose best holder may be sitting out. */
static uint32_t best_seated(const struct plan *plan, uint32_t shard)
{
    struct holding overall = rumor_holding_of(rumor_holders_best(plan->cluster, shard));
    uint32_t best = NO_RANK;
    for (uint32_t replica = 0; replica < plan->epoch->rank_count / plan->shard_count; replica++) {
        const Rumor__V1__Seat *seat = seat_at(plan, replica, shard);
        if (!seat) {
            continue;
        }
        bool counts = plan->epoch->record->from_checkpoint
                          ? seat->restores
                          : rumor_holding_is_fit(plan->cluster, plan->entered[seat->rank], overall);
        best = counts && is_ahead(plan, seat->rank, best) ? seat->rank : best;
    }
    return best;
}

static void take_stock(struct plan *plan)
{
    rumor_cluster *cluster = plan->cluster;
    const Rumor__V1__EpochRecord *record = plan->epoch->record;
    for (size_t i = 0; i < record->n_seats; i++) {
        uint32_t rank = record->seats[i]->rank;
        plan->entered[rank] = rumor_holding_of(cluster->members[rank]);
    }
    if (record->from_checkpoint) {
        cluster->record.origin_epoch = record->number;
        for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
            choose_restorers(plan, shard);
        }
    }
    for (size_t i = 0; i < record->n_seats; i++) {
        uint32_t rank = record->seats[i]->rank;
        plan->contents[rank] = (struct content){.holding = plan->entered[rank], .origin = rank};
    }
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        plan->best[shard] = best_seated(plan, shard);
        if (plan->best[shard] == NO_RANK) {
            plan->best[shard] = rank_in(plan, 0, 0, shard);
            cluster->record.origin_epoch = record->number;
        }
    }
}

static bool choose_own_sources(struct plan *plan, uint32_t unit)
{
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        uint32_t *chosen = &plan->chosen[shard];
        *chosen = NO_RANK;
        for (uint32_t place = 0; place < plan->unit_size; place++) {
            uint32_t rank = rank_in(plan, unit, place, shard);
            if (!rumor_holding_is_fit(plan->cluster, plan->entered[rank],
                                      plan->entered[plan->best[shard]])) {
                return false;
            }
            *chosen = is_ahead(plan, rank, *chosen) ? rank : *chosen;
        }
    }
    return true;
}

/* The most advanced `model` rank of the stage that has `first` as its first. */
static uint32_t best_in_stage(const struct plan *plan, uint32_t first, uint32_t top)
{
    if (rumor_axis_move(plan->grid, "model", top, 0) == first) {
        return top;
    }
    uint32_t best = NO_RANK;
    for (uint32_t i = 0; i < rumor_axis_size(plan->grid, "model"); i++) {
        uint32_t rank = rumor_axis_move(plan->grid, "model", first, i);
        best = is_ahead(plan, rank, best) ? rank : best;
    }
    return best;
}

/* Within one replica: the loss scale goes to each stage, and then its whole tensors to all. */
static void align_shards(struct plan *plan, uint32_t unit, uint32_t place)
{
    uint32_t top = NO_RANK;
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        uint32_t rank = rank_in(plan, unit, place, shard);
        top = is_ahead(plan, rank, top) ? rank : top;
    }
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        uint32_t first = rank_in(plan, unit, place, shard);
        if (rumor_axis_index(plan->grid, "model", first) != 0) {
            continue;
        }
        uint32_t source = best_in_stage(plan, first, top);
        if (!is_same(plan, source, top)) {
            add_copy(plan, top, source, SCOPE(REPLICATED), 0);
        }
        for (uint32_t i = 0; i < rumor_axis_size(plan->grid, "model"); i++) {
            uint32_t rank = rumor_axis_move(plan->grid, "model", first, i);
            enlist(plan, rank, rank == source || is_same(plan, rank, top));
        }
        spread(plan, SCOPE(REPLICATED), 0);
    }
}

/* Make the unit's replicas equal to `chosen`, and give all of its ranks one step. */
static void unify(struct plan *plan, uint32_t unit)
{
    uint32_t step = 0;
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        uint32_t source = plan->chosen[shard];
        struct holding own = plan->entered[source];
        struct holding best = plan->entered[plan->best[shard]];
        /* One that was gone does not make up the steps that it missed. */
        step = RUMOR_MAX(
            step, own.mixed && own.epoch == best.epoch ? own.step : RUMOR_MAX(own.step, best.step));
        enlist(plan, source, true);
        for (uint32_t place = 0; place < plan->unit_size; place++) {
            uint32_t rank = rank_in(plan, unit, place, shard);
            if (rank != source) {
                enlist(plan, rank, is_same(plan, rank, source));
            }
        }
        spread(plan, whole_scope(plan, shard), 0);
    }
    for (uint32_t place = 0; place < plan->unit_size; place++) {
        align_shards(plan, unit, place);
        for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
            plan->contents[rank_in(plan, unit, place, shard)].start_step = step;
        }
    }
    plan->keeps[unit] = true;
}

static void unify_keepers(struct plan *plan)
{
    bool any = false;
    for (uint32_t unit = 0; !plan->lock_step && unit < plan->unit_count; unit++) {
        if (choose_own_sources(plan, unit)) {
            unify(plan, unit);
            any = true;
        }
    }
    if (any) {
        return;
    }
    /* No node is whole, so one is put together from each shard's best. */
    uint32_t seed = 0;
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        if (plan->nodes[unit] == node_at(plan, plan->best[0])) {
            seed = unit;
        }
    }
    memcpy(plan->chosen, plan->best, plan->shard_count * sizeof *plan->chosen);
    unify(plan, seed);
}

static bool has_same_anchor(const struct plan *plan, uint32_t rank, uint32_t other)
{
    struct holding mine = plan->contents[rank].holding;
    struct holding theirs = plan->contents[other].holding;
    /* Only outer steps move it. */
    mine.step = theirs.step;
    mine.round = theirs.round;
    return is_same(plan, rank, other) || rumor_holding_is_same(plan->cluster, mine, theirs);
}

/* Returns the rank whose outer state the shard takes. */
static uint32_t align_outer_state(struct plan *plan, uint32_t shard)
{
    uint32_t best = NO_RANK;
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        uint32_t rank = rank_in(plan, unit, 0, shard);
        best = plan->keeps[unit] && is_ahead(plan, rank, best) ? rank : best;
    }
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        for (uint32_t place = 0; plan->keeps[unit] && place < plan->unit_size; place++) {
            uint32_t rank = rank_in(plan, unit, place, shard);
            enlist(plan, rank, has_same_anchor(plan, rank, best));
        }
    }
    spread(plan, SCOPE(OUTER), 0);
    return best;
}

/* Each shard has its own outer state, so one may have taken an outer step that another missed. The
 * tensors that both hold whole, and their anchor, then come from the first in every replica. */
static void align_anchors(struct plan *plan)
{
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        plan->chosen[shard] = align_outer_state(plan, shard);
    }
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        uint32_t top = NO_RANK;
        for (uint32_t i = 0; i < rumor_axis_size(plan->grid, "model"); i++) {
            uint32_t mate = rumor_axis_move(plan->grid, "model", plan->chosen[shard], i);
            uint32_t best = plan->chosen[rumor_shard_of(plan->grid, mate)];
            top = is_ahead(plan, best, top) ? best : top;
        }
        if (has_same_anchor(plan, plan->chosen[shard], top)) {
            continue;
        }
        for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
            for (uint32_t place = 0; plan->keeps[unit] && place < plan->unit_size; place++) {
                add_copy(plan, rank_in(plan, unit, place, rumor_shard_of(plan->grid, top)),
                         rank_in(plan, unit, place, shard), SCOPE(REPLICATED), 0);
            }
        }
    }
}

static bool unit_is_fed(const struct plan *plan, uint32_t unit)
{
    bool fed = !plan->keeps[unit];
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        for (uint32_t place = 0; fed && place < plan->unit_size; place++) {
            fed = is_fed(plan, rank_in(plan, unit, place, shard));
        }
    }
    return fed;
}

static uint32_t epoch_of(const struct plan *plan, uint32_t unit)
{
    return plan->contents[rank_in(plan, unit, 0, 0)].holding.epoch;
}

static void sort_units(struct plan *plan)
{
    uint32_t newest = 0;
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        newest = plan->keeps[unit] ? RUMOR_MAX(newest, epoch_of(plan, unit)) : newest;
    }
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        if (plan->keeps[unit]) {
            plan->needs[unit] = epoch_of(plan, unit) == newest ? DONATES : NOTHING;
        } else {
            plan->needs[unit] = unit_is_fed(plan, unit) ? TOP_UP : WHOLE;
        }
    }
}

/* Every rank of a unit is spread alike, so that a node heals whole from one node. */
static void heal_units(struct plan *plan, uint32_t place, uint32_t shard)
{
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        if (plan->needs[unit] == DONATES || plan->needs[unit] == WHOLE) {
            enlist(plan, rank_in(plan, unit, place, shard), plan->needs[unit] == DONATES);
        }
    }
    spread(plan, SCOPE(ALL), 0);
}

/* The rank that was fed last has the least to get from afar, and passes it on to its group. */
static void top_up(struct plan *plan, uint32_t unit, uint32_t donor, uint32_t shard)
{
    struct member *const *members = plan->cluster->members;
    uint32_t head = rank_in(plan, unit, 0, shard);
    for (uint32_t place = 1; place < plan->unit_size; place++) {
        uint32_t rank = rank_in(plan, unit, place, shard);
        head = members[rank]->standing.current_epoch > members[head]->standing.current_epoch ? rank
                                                                                             : head;
    }
    add_copy(plan, rank_in(plan, donor, 0, shard), head, SCOPE(TOP_UP), 0);
    for (uint32_t place = 0; place < plan->unit_size; place++) {
        uint32_t rank = rank_in(plan, unit, place, shard);
        enlist(plan, rank, rank == head);
    }
    spread(plan, SCOPE(ALL), 0);
}

static void top_up_units(struct plan *plan, uint32_t shard)
{
    uint32_t donor = 0;
    for (uint32_t unit = 0; unit < plan->unit_count; unit++) {
        if (plan->needs[unit] != TOP_UP) {
            continue;
        }
        do {
            donor = (donor + 1) % plan->unit_count;
        } while (plan->needs[donor] != DONATES);
        top_up(plan, unit, donor, shard);
    }
}

static bool visits(const Rumor__V1__Seat *seat)
{
    return seat && rumor_role_of(seat) == VISITS;
}

/* A visitor that has been fed heals the others of its node. */
static void heal_within_node(struct plan *plan, uint32_t node, uint32_t shard)
{
    const Rumor__V1__GroupSpec *group = plan->cluster->spec->sync->group;
    for (uint32_t place = 0; place < group->size; place++) {
        const Rumor__V1__Seat *seat = seat_at(plan, rumor_group_replica(group, node, place), shard);
        if (visits(seat)) {
            enlist(plan, seat->rank, is_fed(plan, seat->rank));
        }
    }
    spread(plan, whole_scope(plan, shard), 0);
}

static void heal_visitors(struct plan *plan, uint32_t shard)
{
    uint32_t replicas = plan->epoch->rank_count / plan->shard_count;
    uint32_t nodes = replicas / plan->cluster->spec->sync->group->size;
    for (uint32_t node = 0; plan->epoch->record->allows_feeds && node < nodes; node++) {
        heal_within_node(plan, node, shard);
    }
    for (uint32_t replica = 0; replica < replicas; replica++) {
        const Rumor__V1__Seat *seat = seat_at(plan, replica, shard);
        if (seat && (seat->mixes || (visits(seat) && !plan->contents[seat->rank].holding.exists))) {
            enlist(plan, seat->rank, seat->mixes);
        }
    }
    spread(plan, whole_scope(plan, shard), 0);
}

/* Who gives an own group its tensors: its best holder, or its lowest rank at the job's start. */
static uint32_t own_source(const struct plan *plan, uint32_t shard,
                           const Rumor__V1__GroupSpec *spec, uint32_t group)
{
    uint32_t source = NO_RANK;
    for (uint32_t place = 0; place < spec->size; place++) {
        const Rumor__V1__Seat *seat = seat_at(plan, rumor_group_replica(spec, group, place), shard);
        if (seat && (source == NO_RANK ||
                     rumor_holding_is_ahead(plan->entered[seat->rank], plan->entered[source]))) {
            source = seat->rank;
        }
    }
    if (source == NO_RANK || plan->entered[source].exists || !plan->cluster->record.trained) {
        return source;
    }
    rumor_journal_event(plan->cluster, "warning", source, NO_RANK,
                        "nobody in rank %u's own group holds that group's tensors, so it starts "
                        "from those of rank %u",
                        source, plan->best[shard]);
    return plan->best[shard];
}

static void align_own_groups(struct plan *plan, uint32_t shard, uint32_t index)
{
    const Rumor__V1__GroupSpec *spec = plan->cluster->layouts[shard]->layout->own_groups[index];
    uint32_t groups = plan->epoch->rank_count / plan->shard_count / spec->size;
    for (uint32_t group = 0; group < groups; group++) {
        uint32_t source = own_source(plan, shard, spec, group);
        if (source == NO_RANK) {
            continue;
        }
        enlist(plan, source, true);
        for (uint32_t place = 0; place < spec->size; place++) {
            const Rumor__V1__Seat *seat =
                seat_at(plan, rumor_group_replica(spec, group, place), shard);
            if (seat && seat->rank != source) {
                enlist(plan, seat->rank,
                       rumor_holding_is_same(plan->cluster, plan->entered[seat->rank],
                                             plan->entered[source]));
            }
        }
        spread(plan, SCOPE(OWN_GROUP), index);
    }
}

static void set_start(const struct plan *plan)
{
    const Rumor__V1__EpochRecord *record = plan->epoch->record;
    Rumor__V1__Progress *start = record->start;
    for (size_t i = 0; i < record->n_seats; i++) {
        Rumor__V1__Seat *seat = record->seats[i];
        const struct content *content = &plan->contents[seat->rank];
        seat->start_step = seat->mixes ? content->start_step : content->holding.step;
        if (seat->mixes) {
            start->outer_steps = RUMOR_MAX(start->outer_steps, content->holding.outer_steps);
            start->step = RUMOR_MAX(start->step, seat->start_step);
            start->round = RUMOR_MAX(start->round, content->holding.round);
        }
    }
}

static void tell_of_heals(const struct plan *plan)
{
    rumor_cluster *cluster = plan->cluster;
    const Rumor__V1__EpochRecord *record = plan->epoch->record;
    if (record->from_checkpoint) {
        rumor_journal_event(cluster, "restore", NO_RANK, NO_RANK,
                            "the job goes on from the checkpoint of step %u", record->start->step);
    }
    for (size_t i = 0; cluster->record.origin_epoch != record->number && i < record->n_copies;
         i++) {
        const Rumor__V1__Copy *copy = record->copies[i];
        uint32_t best = plan->best[rumor_shard_of(plan->grid, copy->target)];
        struct holding had = plan->entered[copy->target];
        if ((copy->scope == SCOPE(ALL) || copy->scope == SCOPE(COMMON)) &&
            copy->feed == FEED(NONE) && !is_fed(plan, copy->target) &&
            !rumor_holding_is_fit(cluster, had, plan->entered[best])) {
            rumor_journal_event(cluster, "heal", copy->target, copy->source,
                                "rank %u heals from rank %u%s", copy->target, copy->source,
                                had.exists ? ", as its own state is stale" : "");
        }
    }
}

static void make_plan(struct plan *plan)
{
    take_stock(plan);
    unify_keepers(plan);
    if (rumor_sync_shares_anchor(plan->cluster->spec->sync) && !plan->epoch->record->converts) {
        align_anchors(plan);
    }
    sort_units(plan);
    for (uint32_t shard = 0; shard < plan->shard_count; shard++) {
        for (uint32_t place = 0; place < plan->unit_size; place++) {
            heal_units(plan, place, shard);
        }
        top_up_units(plan, shard);
        heal_visitors(plan, shard);
        for (uint32_t i = 0; i < rumor_layouts_own_groups(plan->cluster, shard); i++) {
            align_own_groups(plan, shard, i);
        }
    }
    set_start(plan);
    tell_of_heals(plan);
}

void rumor_copies_plan(rumor_cluster *cluster)
{
    struct epoch *epoch = &cluster->epoch;
    struct plan plan = {
        .cluster = cluster,
        .epoch = epoch,
        .grid = epoch->record->grid,
        .shard_count = cluster->shard_count,
        .lock_step = cluster->lock_step,
        .group = cluster->spec->sync->group,
        .nodes = epoch->nodes,
        .unit_count = cluster->lock_step ? 1 : epoch->node_count,
        .unit_size = cluster->lock_step ? epoch->replica_count : cluster->spec->sync->group->size,
    };
    static const Rumor__V1__GroupSpec single = {.size = 1, .stride = 1};
    if (epoch->record->converts) {
        plan.lock_step = false;
        plan.group = &single;
        plan.nodes = epoch->replicas;
        plan.unit_count = epoch->replica_count;
        plan.unit_size = 1;
    }
    rumor_arena scratch = {0};
    plan.contents = JOBS_NEW(cluster, &scratch, struct content, epoch->rank_count);
    plan.entered = JOBS_NEW(cluster, &scratch, struct holding, epoch->rank_count);
    plan.best = JOBS_NEW(cluster, &scratch, uint32_t, plan.shard_count);
    plan.chosen = JOBS_NEW(cluster, &scratch, uint32_t, plan.shard_count);
    plan.keeps = JOBS_NEW(cluster, &scratch, bool, plan.unit_count);
    plan.needs = JOBS_NEW(cluster, &scratch, enum need, plan.unit_count);
    plan.sources = JOBS_NEW(cluster, &scratch, uint32_t, epoch->rank_count);
    plan.targets = JOBS_NEW(cluster, &scratch, uint32_t, epoch->rank_count);
    if (!cluster->out_of_memory) {
        make_plan(&plan);
    }
    rumor_arena_free(&scratch);
}
