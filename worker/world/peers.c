/* How those who are present at a large meeting reach each other. It may come before any epoch, so
 * they find their cuts themselves, tell them in their notes, and all plan the same detours.
 *
 * A note is a mark, the worker's machine, each machine that it has failed to reach after a comma, a
 * space, and its addresses. Machines are in hexadecimal. */
#include <inttypes.h>
#include <stdlib.h>

#include "common/reach_map.h"
#include "proto/detour.h"
#include "worker/world/internal.h"

static bool has_missed(const rumor_missed *missed, uint64_t machine)
{
    for (size_t i = 0; i < missed->count; i++) {
        if (missed->machines[i] == machine) {
            return true;
        }
    }
    return false;
}

static void add_missed(rumor_missed *missed, uint64_t machine)
{
    if (missed->count < RUMOR_MOST_UNREACHED && !has_missed(missed, machine)) {
        missed->machines[missed->count++] = machine;
    }
}

bool rumor_world_note_unreached(rumor_world *world, const Rumor__V1__Assignment *assignment,
                                const rumor_unreached *unreached)
{
    bool is_far = false;
    for (size_t i = 0; i < assignment->n_peers; i++) {
        const Rumor__V1__Peer *peer = assignment->peers[i];
        for (size_t k = 0; k < unreached->count; k++) {
            if (unreached->ranks[k] == peer->rank && peer->machine != world->contact.machine) {
                add_missed(&world->missed, peer->machine);
                is_far = true;
            }
        }
    }
    return is_far;
}

char *rumor_visit_write_note(rumor_visit *visit, char mark, const char *address)
{
    const rumor_world *world = visit->world;
    char *note = rumor_arena_printf(&visit->arena, "%c%" PRIx64, mark, world->contact.machine);
    for (size_t i = 0; note && i < world->missed.count; i++) {
        note = rumor_arena_printf(&visit->arena, "%s,%" PRIx64, note, world->missed.machines[i]);
    }
    return note ? rumor_arena_printf(&visit->arena, "%s %s", note, address) : NULL;
}

static bool read_note(rumor_arena *arena, const ProtobufCBinaryData *part, Rumor__V1__Peer *peer,
                      rumor_missed *missed)
{
    if (part->len == 0) {
        return true;
    }
    char *text = rumor_arena_printf(arena, "%.*s", (int)part->len - 1, (char *)part->data + 1);
    if (text) {
        peer->machine = strtoull(text, &text, 16);
        while (*text == ',') {
            add_missed(missed, strtoull(text + 1, &text, 16));
        }
        peer->address = text + (*text == ' ');
    }
    return text != NULL;
}

/* As for the coordinator, a cut is believed when both sides tell of it. */
static rumor_reach_map *map_cuts(rumor_arena *arena, Rumor__V1__Peer *const *all,
                                 const rumor_missed *missed, uint32_t count)
{
    uint64_t *machines = RUMOR_NEW(arena, uint64_t, count);
    rumor_cut *cuts = RUMOR_NEW(arena, rumor_cut, (size_t)count * RUMOR_MOST_UNREACHED);
    size_t cut_count = 0;
    for (uint32_t i = 0; machines && cuts && i < count; i++) {
        machines[i] = all[i]->machine;
        rumor_missed mutual = {0};
        for (uint32_t k = 0; missed[i].count > 0 && k < i; k++) {
            if (has_missed(&missed[i], machines[k]) && has_missed(&missed[k], machines[i])) {
                add_missed(&mutual, machines[k]);
            }
        }
        for (size_t k = 0; k < mutual.count; k++) {
            cuts[cut_count++] = (rumor_cut){{machines[i], mutual.machines[k]}};
        }
    }
    return machines && cuts ? rumor_reach_map_create(arena, machines, count, cuts, cut_count)
                            : NULL;
}

/* A pair that has no way round tries its own again. */
static bool plan_detours(rumor_arena *arena, rumor_reach_map *map, Rumor__V1__Peer *const *all,
                         Rumor__V1__Assignment *out)
{
    Rumor__V1__Detour detour = RUMOR__V1__DETOUR__INIT;
    detour.ranks = RUMOR_NEW(arena, uint32_t, out->members);
    for (uint32_t low = 0; detour.ranks && low < out->members; low++) {
        for (uint32_t high = low + 1; rumor_reach_map_has_cuts(map, low) && high < out->members;
             high++) {
            if (!rumor_reach_map_is_cut(map, low, high)) {
                continue;
            }
            detour.number++;
            detour.n_ranks = rumor_reach_map_find_way(map, low, high, detour.ranks);
            for (size_t i = 0; i < detour.n_ranks; i++) {
                detour.ranks[i] = all[detour.ranks[i]]->rank;
            }
            bool is_own = rumor_detour_place(&detour, all[out->index]->rank) < detour.n_ranks;
            if (is_own && !rumor_detours_append(arena, &detour, &out->detours, &out->n_detours)) {
                return false;
            }
        }
    }
    return detour.ranks != NULL;
}

bool rumor_visit_list_peers(rumor_visit *visit, const Rumor__V1__Outcome *outcome,
                            Rumor__V1__Assignment *out)
{
    rumor_arena *arena = &visit->arena;
    out->members = (uint32_t)outcome->n_present;
    out->peers = RUMOR_NEW(arena, Rumor__V1__Peer *, out->members);
    Rumor__V1__Peer **all = rumor_message_array(arena, &rumor__v1__peer__descriptor, out->members);
    rumor_missed *missed = RUMOR_NEW(arena, rumor_missed, out->members);
    if (!out->peers || !all || !missed) {
        return false;
    }
    for (uint32_t i = 0; i < out->members; i++) {
        all[i]->rank = outcome->present[i]->rank;
        all[i]->index = i;
        if (!read_note(arena, &outcome->present[i]->part, all[i], &missed[i])) {
            return false;
        }
        if (all[i]->rank == visit->world->rank) {
            out->index = i;
        } else {
            out->peers[out->n_peers++] = all[i];
        }
    }
    rumor_reach_map *map = map_cuts(arena, all, missed, out->members);
    return map && plan_detours(arena, map, all, out);
}
