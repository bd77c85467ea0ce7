/* A scout's steps in finding the site; see site.h. Each begins when the one before it is done. */
#include "worker/link/site.h"

#include <string.h>

#include "common/macros.h"
#include "worker/link/flood.h"
#include "worker/link/private_network.h"

/* Any farther, and it is a tunnel between two networks, which NCCL may not find or fill. */
static const double LONGEST_ROUND_TRIP_SECONDS = 0.01;

typedef struct {
    rumor_sight sight;
    uint8_t is_willing;
} greeting;

struct rumor_scout {
    rumor_scout_parts parts;
    const Rumor__V1__Assignment *assignment;
    size_t steps; /* begun */
    rumor_flood flood;
    greeting *said, *heard; /* by slot */
    bool *in_group;         /* by slot: a neighbour in it */
    uint32_t *indices;
    bool *may_be_near; /* by slot: on another machine, and not ruled out */
    bool is_ruled_out; /* a far peer has been found in its site */
    rumor_site site;
};

static bool shares_machine(const rumor_scout *self, size_t slot)
{
    return rumor_shares_machine(self->parts.options, self->assignment->peers[slot]);
}

static void flood_flag(rumor_scout *self, const bool *edges, bool flag)
{
    rumor_flood_begin(&self->flood, edges, &(rumor_flood_value){.flag = flag});
}

static bool any_flag(const rumor_scout *self)
{
    return rumor_flood_result(&self->flood)->flag != 0;
}

/* A worker that NCCL must not take off its machine would be drawn out by its neighbours. */
static rumor_status ask_machine(rumor_scout *self, rumor_error *err)
{
    (void)err;
    for (size_t slot = 0; slot < self->assignment->n_peers; slot++) {
        self->site.is_near[slot] = shares_machine(self, slot);
    }
    flood_flag(self, self->site.is_near,
               self->parts.stays_on_machine || self->is_ruled_out ||
                   !(self->assignment->is_private || rumor_nccl_stays_private()));
    return RUMOR_OK;
}

static rumor_status greet_other_machines(rumor_scout *self, rumor_error *err)
{
    (void)err;
    const rumor_scout_parts *parts = &self->parts;
    for (size_t slot = 0; slot < self->assignment->n_peers; slot++) {
        if (!self->may_be_near[slot]) {
            continue;
        }
        greeting *said = &self->said[slot];
        said->is_willing = !any_flag(self);
        if (!self->assignment->is_private) {
            rumor_connection_ends ends = parts->base->ends(parts->base_state, slot);
            said->sight = rumor_sight_of(&ends);
            said->is_willing &= parts->base->speed(parts->base_state, slot).round_trip_seconds <=
                                LONGEST_ROUND_TRIP_SECONDS;
        }
        rumor_swap_add(&self->flood.swap, slot, said, &self->heard[slot], sizeof *said);
    }
    return RUMOR_OK;
}

static rumor_status find_members(rumor_scout *self, rumor_error *err)
{
    (void)err;
    bool leaves_machine = false;
    for (size_t slot = 0; slot < self->assignment->n_peers; slot++) {
        const greeting *said = &self->said[slot];
        const greeting *heard = &self->heard[slot];
        self->may_be_near[slot] &=
            said->is_willing && heard->is_willing &&
            (self->assignment->is_private || rumor_sights_are_private(&said->sight, &heard->sight));
        if (self->may_be_near[slot]) {
            self->site.is_near[slot] = leaves_machine = true;
        }
    }
    flood_flag(self, self->site.is_near, leaves_machine);
    return RUMOR_OK;
}

/* Two machines that are not near may both be near a third, and NCCL would connect all three. */
static rumor_status look_for_far_pairs(rumor_scout *self, rumor_error *err)
{
    (void)err;
    const Rumor__V1__Assignment *assignment = self->assignment;
    self->site.spans_machines = any_flag(self);
    bool has_found = false;
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        uint32_t index = assignment->peers[slot]->index;
        has_found |= !self->site.is_near[slot] && index < assignment->index &&
                     rumor_flood_has_found(&self->flood, index);
    }
    self->is_ruled_out |= has_found;
    flood_flag(self, self->site.is_near, has_found);
    return RUMOR_OK;
}

/* The site's members begin again, and the higher of each such pair now stays on its machine. */
static rumor_status split_at_far_pairs(rumor_scout *self, rumor_error *err)
{
    (void)err;
    self->steps = any_flag(self) ? 0 : self->steps;
    return RUMOR_OK;
}

/* The crew's first member makes it, and the others add zeros to it. */
static rumor_status flood_bootstrap(rumor_scout *self, const bool *edges, const rumor_crew *crew,
                                    rumor_error *err)
{
    rumor_flood_value value = {0};
    if (crew->size > 1 && crew->index == 0) {
        RUMOR_TRY(self->parts.make_bootstrap(value.bootstrap, err));
    }
    rumor_flood_begin(&self->flood, edges, &value);
    return RUMOR_OK;
}

static void keep_bootstrap(const rumor_scout *self, rumor_crew *crew)
{
    memcpy(crew->bootstrap, rumor_flood_result(&self->flood)->bootstrap, sizeof crew->bootstrap);
}

static rumor_status share_bootstrap(rumor_scout *self, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = self->assignment;
    rumor_site *site = &self->site;
    site->members = (rumor_crew){.size = rumor_flood_count_before(&self->flood, UINT32_MAX),
                                 .index = rumor_flood_count_before(&self->flood, assignment->index),
                                 .indices = self->indices};
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        self->indices[slot] =
            rumor_flood_count_before(&self->flood, assignment->peers[slot]->index);
    }
    return flood_bootstrap(self, site->is_near, &site->members, err);
}

static rumor_status ask_group(rumor_scout *self, rumor_error *err)
{
    (void)err;
    rumor_site *site = &self->site;
    keep_bootstrap(self, &site->members);
    site->is_whole_epoch = site->members.size == self->assignment->members;
    bool has_far_neighbour = false;
    for (size_t slot = 0; slot < self->assignment->n_peers; slot++) {
        self->in_group[slot] =
            rumor_peers_is_group_neighbour(self->parts.peers, self->assignment->peers[slot]->rank);
        has_far_neighbour |= self->in_group[slot] && !site->is_near[slot];
    }
    flood_flag(self, self->in_group, has_far_neighbour);
    return RUMOR_OK;
}

static rumor_status share_group_bootstrap(rumor_scout *self, rumor_error *err)
{
    const Rumor__V1__Team *group = self->parts.peers->group;
    if (!group || any_flag(self)) {
        return RUMOR_OK;
    }
    self->site.group = (rumor_crew){.size = group->size, .index = group->index};
    return flood_bootstrap(self, self->in_group, &self->site.group, err);
}

static rumor_status (*const STEPS[])(rumor_scout *self, rumor_error *err) = {
    ask_machine,        greet_other_machines, find_members, look_for_far_pairs,
    split_at_far_pairs, share_bootstrap,      ask_group,    share_group_bootstrap,
};

rumor_status rumor_scout_begin(const rumor_scout_parts *parts, rumor_arena *arena,
                               rumor_scout **out, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = parts->peers->assignment;
    if (assignment->index > 0 && assignment->index >= assignment->members) {
        return rumor_fail(err, RUMOR_INVALID, "epoch %u has no member %u", assignment->epoch,
                          assignment->index);
    }
    size_t count = assignment->n_peers;
    rumor_scout *self = *out = RUMOR_NEW(arena, rumor_scout, 1);
    if (!self) {
        return rumor_fail_memory(err, "the routes");
    }
    *self = (rumor_scout){.parts = *parts,
                          .assignment = assignment,
                          .steps = assignment->forces_tls ? RUMOR_COUNT(STEPS) : 0,
                          .said = RUMOR_NEW(arena, greeting, count),
                          .heard = RUMOR_NEW(arena, greeting, count),
                          .in_group = RUMOR_NEW(arena, bool, count),
                          .may_be_near = RUMOR_NEW(arena, bool, count),
                          .indices = RUMOR_NEW(arena, uint32_t, count),
                          .site.is_near = RUMOR_NEW(arena, bool, count)};
    if (!self->said || !self->heard || !self->in_group || !self->indices || !self->may_be_near ||
        !self->site.is_near ||
        !rumor_flood_init(&self->flood, arena, assignment, parts->signal, parts->context)) {
        return rumor_fail_memory(err, "the routes");
    }
    for (size_t slot = 0; slot < count; slot++) {
        self->may_be_near[slot] =
            !shares_machine(self, slot) && !assignment->peers[slot]->is_relayed;
    }
    return RUMOR_OK;
}

/* A flood that is done stays so, and waits only for what else is in its swap. */
rumor_status rumor_scout_advance(rumor_scout *scout, const rumor_site **site, rumor_error *err)
{
    while (rumor_flood_advance(&scout->flood)) {
        if (scout->steps == RUMOR_COUNT(STEPS)) {
            keep_bootstrap(scout, &scout->site.group);
            *site = &scout->site;
            break;
        }
        RUMOR_TRY(STEPS[scout->steps++](scout, err));
    }
    return RUMOR_OK;
}
