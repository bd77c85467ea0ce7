/* One rank of bench_link_use.py: the link alone, moving rounds of one pattern back to back.
 *
 *     bench_link_use PATTERN RANK RANKS BYTES ROUNDS HOST
 *
 * It prints its address and reads all ranks', a line each. In the end it prints the bytes a second
 * that it sent, without and with headers, and for each peer the link's own estimates of the rate
 * and the round trip. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/arena.h"
#include "common/clock.h"
#include "common/macros.h"
#include "common/team.h"
#include "worker/link/link.h"

enum { EPOCH = 1, MOST_RANKS = 64, PATIENCE_MS = 60000, IN_FLIGHT = 3, WARM_ROUNDS = 2 };
/* That of a job with the default lease. It bounds the queues. */
enum { JOBS_TIMEOUT_MS = 7500 };

typedef struct {
    const char *pattern;
    uint32_t rank, size;
    size_t bytes; /* that a rank sends in a round */
    uint32_t rounds;
    rumor_arena arena;
    rumor_link *link;
    Rumor__V1__Team team;
    char *out, *in;
} rank_state;

static rumor_status await_phase(rank_state *self, rumor_link_phase phase, rumor_link_state *state,
                                rumor_error *err)
{
    for (rumor_link_get_state(self->link, state); state->phase != phase;
         rumor_link_get_state(self->link, state)) {
        if (state->phase == RUMOR_LINK_FAILED) {
            return rumor_fail(err, state->failure.code, "%s", state->failure.message);
        }
        usleep(2000);
    }
    return RUMOR_OK;
}

static void make_team(rank_state *self)
{
    static uint32_t ahead[RUMOR_MAX_SKIPS];
    static uint32_t behind[RUMOR_MAX_SKIPS];
    Rumor__V1__Team *team = &self->team;
    rumor__v1__team__init(team);
    team->size = self->size;
    team->index = self->rank;
    team->n_ahead = team->n_behind = rumor_team_skips(self->size, ahead);
    for (size_t i = 0; i < team->n_ahead; i++) {
        behind[i] = (self->rank + self->size - ahead[i]) % self->size;
        ahead[i] = (self->rank + ahead[i]) % self->size;
    }
    team->ahead = ahead;
    team->behind = behind;
}

static rumor_status meet_peers(rank_state *self, const char *host, rumor_error *err)
{
    static const uint8_t secret[32] = {1};
    rumor_link_options options = {.rank = self->rank,
                                  .advertise = host,
                                  .secret = secret,
                                  .secret_size = sizeof secret,
                                  .timeout_ms = JOBS_TIMEOUT_MS};
    RUMOR_TRY(rumor_device_open("cpu", &options.device, err));
    RUMOR_TRY(rumor_link_create(&options, &self->link, err));
    rumor_link_reset(self->link, EPOCH);
    rumor_link_state state;
    RUMOR_TRY(await_phase(self, RUMOR_LINK_READY, &state, err));
    printf("%s\n", state.address);
    fflush(stdout);

    Rumor__V1__Assignment assignment = RUMOR__V1__ASSIGNMENT__INIT;
    assignment.epoch = EPOCH;
    assignment.members = self->size;
    assignment.index = self->rank;
    assignment.peers = rumor_message_array(&self->arena, &rumor__v1__peer__descriptor, self->size);
    for (uint32_t rank = 0; rank < self->size; rank++) {
        char line[RUMOR_ADDRESS_BYTES];
        if (!assignment.peers || !fgets(line, sizeof line, stdin)) {
            return rumor_fail(err, RUMOR_IO, "no address of rank %u", rank);
        }
        line[strcspn(line, "\n")] = '\0';
        if (rank != self->rank) {
            Rumor__V1__Peer *peer = assignment.peers[assignment.n_peers++];
            peer->rank = peer->index = rank;
            peer->address = rumor_arena_strdup(&self->arena, line);
        }
    }
    make_team(self);
    RUMOR_TRY(rumor_link_open(self->link, &assignment, err));
    return await_phase(self, RUMOR_LINK_UP, &state, err);
}

static rumor_status await(const rank_state *self, rumor_ticket ticket, rumor_error *err)
{
    rumor_status status = rumor_link_wait(self->link, ticket, PATIENCE_MS, NULL);
    return status == RUMOR_OK ? status : rumor_fail(err, status, "a round did not end");
}

static rumor_transfer *add_hop(const rank_state *self, rumor_transfer *next, uint32_t hop,
                               size_t offset, size_t bytes)
{
    next[0] = (rumor_transfer){(self->rank + hop) % self->size, true, true, self->out, bytes};
    next[1] = (rumor_transfer){(self->rank + self->size - hop) % self->size, false, true,
                               self->in + offset, bytes};
    return next + 2;
}

static bool is(const rank_state *self, const char *pattern)
{
    return strcmp(self->pattern, pattern) == 0;
}

static rumor_status post_round(const rank_state *self, uint32_t round, rumor_ticket *ticket,
                               rumor_error *err)
{
    if (is(self, "allreduce")) {
        size_t count = self->bytes / sizeof(float) * self->size / (2 * (size_t)(self->size - 1));
        rumor_reduce_part part = {RUMOR_SUM_FLOATS, self->out, count};
        return rumor_link_allreduce(self->link, EPOCH, &self->team, &part, 1, NULL, ticket, err);
    }
    rumor_transfer transfers[2 * MOST_RANKS];
    rumor_transfer *next = transfers;
    if (is(self, "one-way")) {
        *next++ = (rumor_transfer){1 - self->rank, self->rank == 0, true, self->out, self->bytes};
    } else if (is(self, "ring") || is(self, "exponential")) {
        uint32_t hop = is(self, "ring") ? 1 : 1U << round % self->team.n_ahead;
        next = add_hop(self, next, hop, 0, self->bytes);
    } else {
        size_t slice = self->bytes / (self->size - 1);
        for (uint32_t hop = 1; hop < self->size; hop++) {
            next = add_hop(self, next, hop, (hop - 1) * slice, slice);
        }
    }
    size_t count = (size_t)(next - transfers);
    return is(self, "background")
               ? rumor_link_post_background(self->link, EPOCH, transfers, count, ticket, err)
               : rumor_link_post(self->link, EPOCH, transfers, count, NULL, ticket, err);
}

/* It ends when all ranks have all of it. */
static rumor_status move_rounds(const rank_state *self, uint32_t rounds, rumor_error *err)
{
    uint32_t depth = is(self, "background") ? IN_FLIGHT : 1;
    rumor_ticket tickets[IN_FLIGHT] = {0};
    for (uint32_t round = 0; round < rounds + depth; round++) {
        rumor_ticket *ticket = &tickets[round % depth];
        RUMOR_TRY(await(self, *ticket, err));
        RUMOR_TRY(round < rounds ? post_round(self, round, ticket, err) : RUMOR_OK);
    }
    double nothing = 0;
    rumor_reduce_part part = {RUMOR_SUM_HOST_DOUBLES, &nothing, 1};
    RUMOR_TRY(rumor_link_allreduce(self->link, EPOCH, &self->team, &part, 1, NULL, tickets, err));
    return await(self, tickets[0], err);
}

/* What has left on eth0: the ninth of its counters. */
static double wire_bytes(void)
{
    FILE *file = fopen("/proc/self/net/dev", "re");
    char line[512];
    double bytes = 0;
    while (file && fgets(line, sizeof line, file)) {
        char *at = strstr(line, "eth0:");
        at = at ? strchr(at, ':') + 1 : NULL;
        for (int i = 0; at && i < 9; i++) {
            bytes = strtod(at, &at);
        }
    }
    if (file) {
        fclose(file);
    }
    return bytes;
}

static rumor_status measure(rank_state *self, rumor_error *err)
{
    self->out = rumor_arena_alloc(&self->arena, 1, self->bytes);
    self->in = rumor_arena_alloc(&self->arena, 1, self->bytes);
    if (!self->out || !self->in) {
        return rumor_fail_memory(err, "a round");
    }
    /* Untouched pages would all be one, which is always in the cache. */
    memset(self->out, 1, self->bytes);
    RUMOR_TRY(move_rounds(self, WARM_ROUNDS, err));
    uint64_t before = rumor_link_total_sent(self->link);
    double wire_before = wire_bytes();
    double start = rumor_now_seconds();
    RUMOR_TRY(move_rounds(self, self->rounds, err));
    double seconds = rumor_now_seconds() - start;
    printf("%g %g", (double)(rumor_link_total_sent(self->link) - before) / seconds,
           (wire_bytes() - wire_before) / seconds);
    for (uint32_t peer = 0; peer < self->size; peer++) {
        rumor_route_speed speed = rumor_link_speed(self->link, peer);
        printf(" %g %g", speed.bytes_per_second, speed.round_trip_seconds);
    }
    printf("\n");
    fflush(stdout);
    /* Its peers may still need it. */
    (void)getchar();
    return RUMOR_OK;
}

int main(int argc, char **argv)
{
    if (argc != 7) {
        fprintf(stderr, "usage: bench_link_use PATTERN RANK RANKS BYTES ROUNDS HOST\n");
        return 2;
    }
    rank_state self = {.pattern = argv[1],
                       .rank = (uint32_t)strtoul(argv[2], NULL, 10),
                       .size = (uint32_t)RUMOR_MIN(strtoul(argv[3], NULL, 10), MOST_RANKS),
                       .bytes = strtoul(argv[4], NULL, 10),
                       .rounds = (uint32_t)strtoul(argv[5], NULL, 10)};
    rumor_error err;
    rumor_status status = meet_peers(&self, argv[6], &err);
    status = status == RUMOR_OK ? measure(&self, &err) : status;
    if (status != RUMOR_OK) {
        fprintf(stderr, "bench_link_use: rank %u: %s\n", self.rank, err.message);
    }
    rumor_link_destroy(self.link);
    rumor_arena_free(&self.arena);
    return status != RUMOR_OK;
}
