/* Ranks in a chain, where each connects only to its neighbours and all else takes a detour. */
#include <stdlib.h>

#include "common/arena.h"
#include "common/macros.h"
#include "tests/unit/link/traffic.h"

enum { LARGE_BYTES = 24 << 20 };

static void enter_chain(member *self, uint32_t epoch)
{
    static uint32_t ranks[MAX_RANKS] = {0, 1, 2, 3, 4, 5, 6, 7};
    cluster_prepare(self, epoch, EVERYONE);
    rumor_arena arena = {0};
    Rumor__V1__Assignment own = RUMOR__V1__ASSIGNMENT__INIT;
    own.epoch = epoch;
    own.members = self->size;
    own.index = self->rank;
    own.peers = rumor_message_array(&arena, &rumor__v1__peer__descriptor, self->size);
    own.detours =
        rumor_message_array(&arena, &rumor__v1__detour__descriptor, MAX_RANKS * MAX_RANKS);
    for (uint32_t low = 0; low < self->size; low++) {
        if (low != self->rank) {
            Rumor__V1__Peer *peer = own.peers[own.n_peers++];
            peer->rank = peer->index = low;
            bool is_neighbour = abs((int)low - (int)self->rank) == 1;
            peer->address = is_neighbour ? cluster_address(self, low) : "";
        }
        for (uint32_t high = RUMOR_MAX(low + 2, self->rank); low <= self->rank && high < self->size;
             high++) {
            Rumor__V1__Detour *detour = own.detours[own.n_detours++];
            detour->number = low * MAX_RANKS + high;
            detour->ranks = &ranks[low];
            detour->n_ranks = high - low + 1;
        }
    }
    MUST(rumor_link_open(self->link, &own, &self->err));
    rumor_arena_free(&arena);
    cluster_await(self, RUMOR_LINK_UP);
}

static void exchange_with_all(member *self, size_t bytes, bool in_background)
{
    char *memory = malloc((self->size + 1) * bytes + 1);
    char *own = memory + self->size * bytes;
    pattern_write(self, own, bytes, self->rank + self->epoch);
    rumor_ticket tickets[2 * MAX_RANKS];
    rumor_transfer transfers[2 * MAX_RANKS];
    size_t count = 0;
    for (uint32_t peer = 0; peer < self->size; peer++) {
        if (peer != self->rank) {
            transfers[count++] = send_to(peer, own, bytes);
            transfers[count++] = receive_from(peer, memory + peer * bytes, bytes);
        }
    }
    for (size_t i = 0; i < count; i++) {
        tickets[i] = in_background ? post_background(self, transfers[i])
                     : i == 0      ? post(self, transfers, count)
                                   : tickets[0];
    }
    for (size_t i = 0; i < count; i++) {
        await_ticket(self, tickets[i], RUMOR_OK);
    }
    for (uint32_t peer = 0; peer < self->size; peer++) {
        if (peer != self->rank) {
            pattern_check(self, memory + peer * bytes, bytes, peer + self->epoch);
        }
    }
    free(memory);
}

static void both_queues_pass_through_several_relays(member *self)
{
    static const size_t sizes[] = {1, 131064, 1000003};
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        enter_chain(self, epoch);
        for (size_t i = 0; i < 2 * RUMOR_COUNT(sizes); i++) {
            exchange_with_all(self, sizes[i / 2], i % 2);
        }
        cluster_meet(self);
    }
}

/* Rank 0 sends to rank 2, which does not ask for it, so that the relay is left with a full leg. */
static rumor_ticket fill_the_way(member *self, char *memory)
{
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        pattern_write(self, memory, LARGE_BYTES, 7);
        ticket = post_one(self, send_to(2, memory, LARGE_BYTES));
        await_moved(self, ticket, 1);
    }
    cluster_meet(self);
    return ticket;
}

static void a_late_reader_holds_up_nobody_else(member *self)
{
    enter_chain(self, 1);
    char *memory = malloc(LARGE_BYTES);
    rumor_ticket ticket = fill_the_way(self, memory);
    exchange_with_all(self, 1 << 20, true);
    if (self->rank == 2) {
        await_ticket(self, post_one(self, receive_from(0, memory, LARGE_BYTES)), RUMOR_OK);
        pattern_check(self, memory, LARGE_BYTES, 7);
    } else if (self->rank == 0) {
        await_ticket(self, ticket, RUMOR_OK);
    }
    cluster_meet(self);
    free(memory);
}

static void nothing_of_an_old_epoch_comes_through(member *self)
{
    enter_chain(self, 1);
    char *memory = malloc(LARGE_BYTES);
    fill_the_way(self, memory);
    enter_chain(self, 2);
    exchange_with_all(self, 300000, false);
    cluster_meet(self);
    free(memory);
}

static void the_relay_names_an_end_that_dies(member *self)
{
    enter_chain(self, 1);
    cluster_meet(self);
    if (self->rank == 2) {
        cluster_die(self);
    } else if (self->rank == 1) {
        cluster_await_loss(self, 2, "closed");
    }
    cluster_meet(self);
    rumor_link_state state;
    rumor_link_get_state(self->link, &state);
    assert_true(self->rank == 1 || state.phase == RUMOR_LINK_UP);
    cluster_meet(self);
}

static void both_ends_name_a_relay_that_dies(member *self)
{
    enter_chain(self, 1);
    cluster_meet(self);
    if (self->rank == 1) {
        cluster_die(self);
    }
    cluster_await_loss(self, 1, "closed");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(both_queues_pass_through_several_relays, 4),
        ON_RANKS(a_late_reader_holds_up_nobody_else, 3),
        ON_RANKS(nothing_of_an_old_epoch_comes_through, 3),
        ON_RANKS(the_relay_names_an_end_that_dies, 3),
        ON_RANKS(both_ends_name_a_relay_that_dies, 3),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
