/* Patterns and transfers for tests; see traffic.h. */
#include "tests/unit/link/traffic.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/random.h"

void *device_allocate(member *self, size_t bytes)
{
    void *memory = NULL;
    MUST(self->device.ops->allocate(&self->device, bytes, &memory, &self->err));
    return memory;
}

void device_release(member *self, void *memory)
{
    self->device.ops->release(&self->device, memory);
}

void device_copy(member *self, void *to, const void *from, size_t bytes)
{
    MUST(rumor_device_copy_now(&self->device, to, from, bytes, NULL, &self->err));
}

static void *make_pattern(size_t bytes, uint64_t seed)
{
    size_t count = bytes / sizeof(uint64_t) + 1;
    uint64_t *words = calloc(count, sizeof *words);
    assert_non_null(words);
    for (size_t i = 0; i < count; i++) {
        words[i] = rumor_random_next(&seed);
    }
    return words;
}

void pattern_write(member *self, void *memory, size_t bytes, uint64_t seed)
{
    void *pattern = make_pattern(bytes, seed);
    device_copy(self, memory, pattern, bytes);
    free(pattern);
}

void pattern_check(member *self, const void *memory, size_t bytes, uint64_t seed)
{
    void *pattern = make_pattern(bytes, seed);
    void *found = calloc(bytes + 1, 1);
    assert_non_null(found);
    device_copy(self, found, memory, bytes);
    bool equal = memcmp(found, pattern, bytes) == 0;
    free(pattern);
    free(found);
    if (!equal) {
        FAIL("rank %u: %zu bytes are not pattern %u", self->rank, bytes, (unsigned)seed);
    }
}

rumor_transfer send_to(uint32_t peer, void *data, size_t bytes)
{
    return (rumor_transfer){.peer = peer, .is_send = true, .data = data, .bytes = bytes};
}

rumor_transfer receive_from(uint32_t peer, void *data, size_t bytes)
{
    return (rumor_transfer){.peer = peer, .data = data, .bytes = bytes};
}

rumor_ticket post(member *self, const rumor_transfer *transfers, size_t count)
{
    rumor_ticket ticket = 0;
    MUST(rumor_link_post(self->link, self->epoch, transfers, count, NULL, &ticket, &self->err));
    return ticket;
}

rumor_ticket post_one(member *self, rumor_transfer transfer)
{
    return post(self, &transfer, 1);
}

rumor_ticket post_background(member *self, rumor_transfer transfer)
{
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_background(self->link, self->epoch, &transfer, 1, &ticket, &self->err));
    return ticket;
}

void await_moved(member *self, rumor_ticket ticket, uint64_t bytes)
{
    while (rumor_link_moved_bytes(self->link, ticket) < bytes) {
        assert_int_equal(rumor_link_wait(self->link, ticket, 1, NULL), RUMOR_TIMEOUT);
    }
}

void await_ticket(member *self, rumor_ticket ticket, rumor_status expected)
{
    rumor_status status = rumor_link_wait(self->link, ticket, PATIENCE_MS, NULL);
    if (status != expected) {
        rumor_link_state state;
        rumor_link_get_state(self->link, &state);
        FAIL("rank %u: a wait gave %s, not %s: %s", self->rank, rumor_status_name(status),
             rumor_status_name(expected), state.failure.message);
    }
}

void pass_around(member *self, unsigned ranks, size_t bytes)
{
    team_storage storage;
    const Rumor__V1__Team *team = cluster_team(self, ranks, &storage);
    uint32_t next = team->ahead[team->n_ahead - 1];
    uint32_t before = team->behind[team->n_behind - 1];
    void *out = device_allocate(self, bytes);
    void *in = device_allocate(self, bytes);
    pattern_write(self, out, bytes, self->epoch * MAX_RANKS + self->rank);
    const rumor_transfer both[] = {send_to(next, out, bytes), receive_from(before, in, bytes)};
    await_ticket(self, post(self, both, RUMOR_COUNT(both)), RUMOR_OK);
    pattern_check(self, in, bytes, self->epoch * MAX_RANKS + before);
    device_release(self, out);
    device_release(self, in);
}
