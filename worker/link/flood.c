/* In each round a member tells its neighbours all that it has heard; see flood.h.
 *
 * After k rounds it knows the members within k edges, so a round that brings no new one shows that
 * it knows them all. An edge goes out of use when both its ends have said so. */
#include "worker/link/flood.h"

#include <string.h>

typedef struct {
    uint8_t knows_all;
    rumor_flood_value value;
    uint8_t members[]; /* a bit for each of the epoch's */
} message;

void rumor_swap_add(rumor_swap *swap, size_t slot, void *out, void *in, size_t bytes)
{
    uint32_t peer = swap->assignment->peers[slot]->rank;
    rumor_operation *pair = &swap->operations[swap->count];
    pair[0] = (rumor_operation){.transfer = {peer, false, true, in, bytes}, .slot = slot};
    pair[1] = (rumor_operation){.transfer = {peer, true, true, out, bytes}, .slot = slot};
    swap->count += 2;
    swap->signal(swap->context, pair, 2);
}

bool rumor_swap_is_done(rumor_swap *swap)
{
    while (swap->count > 0 && swap->operations[swap->count - 1].done) {
        swap->count--;
    }
    return swap->count == 0;
}

bool rumor_flood_init(rumor_flood *flood, rumor_arena *arena,
                      const Rumor__V1__Assignment *assignment, rumor_signal *signal, void *context)
{
    size_t peers = assignment->n_peers;
    size_t bytes = sizeof(message) + assignment->members / 8 + 1;
    *flood = (rumor_flood){
        .swap = {assignment, signal, context, RUMOR_NEW(arena, rumor_operation, 2 * peers), 0},
        .edges = RUMOR_NEW(arena, bool, peers),
        .bytes = bytes,
        .own = RUMOR_NEW(arena, uint8_t, bytes),
        .heard = RUMOR_NEW(arena, uint8_t, bytes * peers),
    };
    return flood->swap.operations && flood->edges && flood->own && flood->heard;
}

void rumor_flood_begin(rumor_flood *flood, const bool *edges, const rumor_flood_value *value)
{
    const Rumor__V1__Assignment *assignment = flood->swap.assignment;
    message *own = memset(flood->own, 0, flood->bytes);
    own->value = *value;
    own->members[assignment->index / 8] = (uint8_t)(1U << assignment->index % 8);
    memcpy(flood->edges, edges, assignment->n_peers * sizeof *edges);
    flood->has_begun = false;
}

static void take_in_round(rumor_flood *flood)
{
    message *own = (message *)flood->own;
    bool has_grown = false;
    for (size_t slot = 0; slot < flood->swap.assignment->n_peers; slot++) {
        const uint8_t *heard = flood->heard + slot * flood->bytes;
        for (size_t i = offsetof(message, value); flood->edges[slot] && i < flood->bytes; i++) {
            has_grown |= (heard[i] & ~flood->own[i]) != 0;
            flood->own[i] |= heard[i];
        }
        flood->edges[slot] &= !(own->knows_all && ((const message *)heard)->knows_all);
    }
    own->knows_all = !has_grown;
}

bool rumor_flood_advance(rumor_flood *flood)
{
    if (!rumor_swap_is_done(&flood->swap)) {
        return false;
    }
    if (flood->has_begun) {
        take_in_round(flood);
    }
    flood->has_begun = true;
    for (size_t slot = 0; slot < flood->swap.assignment->n_peers; slot++) {
        if (flood->edges[slot]) {
            rumor_swap_add(&flood->swap, slot, flood->own, flood->heard + slot * flood->bytes,
                           flood->bytes);
        }
    }
    return flood->swap.count == 0;
}

const rumor_flood_value *rumor_flood_result(const rumor_flood *flood)
{
    return &((const message *)flood->own)->value;
}

bool rumor_flood_has_found(const rumor_flood *flood, uint32_t index)
{
    const uint8_t *members = ((const message *)flood->own)->members;
    return index < flood->swap.assignment->members && (members[index / 8] >> index % 8 & 1U);
}

uint32_t rumor_flood_count_before(const rumor_flood *flood, uint32_t index)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < index && i < flood->swap.assignment->members; i++) {
        count += rumor_flood_has_found(flood, i);
    }
    return count;
}
