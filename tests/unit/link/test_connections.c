/* TCP connections from one epoch to the next. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/unit/link/traffic.h"

enum { LARGE_BYTES = 64 << 20, SOCKETS_A_PEER = 2 };

typedef struct {
    ino_t inodes[MAX_SOCKETS];
    size_t count;
} census;

static census take_census(void)
{
    int fds[MAX_SOCKETS];
    census all = {0};
    for (size_t i = cluster_sockets(fds); i-- > 0;) {
        struct stat facts;
        char path[32]; /* since the link's thread may be closing the descriptor */
        snprintf(path, sizeof path, "/proc/self/fd/%d", fds[i]);
        if (stat(path, &facts) == 0) {
            all.inodes[all.count++] = facts.st_ino;
        }
    }
    return all;
}

/* Beside the listener, there are the sockets of so many peers, and so many of those are the old. */
static void assert_sockets(const census *before, size_t peers, size_t kept_sockets)
{
    census now = take_census();
    size_t kept = 0;
    for (size_t i = 0; i < now.count; i++) {
        for (size_t k = 0; k < before->count; k++) {
            kept += now.inodes[i] == before->inodes[k];
        }
    }
    assert_int_equal(now.count, 1 + SOCKETS_A_PEER * peers);
    assert_int_equal(kept, 1 + kept_sockets);
}

static void assert_peers(const census *before, size_t peers, size_t kept_peers)
{
    assert_sockets(before, peers, SOCKETS_A_PEER * kept_peers);
}

static void both_queues_work(member *self, uint32_t peer)
{
    uint32_t own = self->epoch * MAX_RANKS + self->rank;
    uint32_t got[2] = {0};
    const rumor_ticket tickets[] = {
        post_one(self, (rumor_transfer){peer, false, true, &got[0], sizeof own}),
        post_background(self, receive_from(peer, &got[1], sizeof own)),
        post_background(self, send_to(peer, &own, sizeof own)),
        post_one(self, (rumor_transfer){peer, true, true, &own, sizeof own}),
    };
    for (size_t i = 0; i < 4; i++) {
        await_ticket(self, tickets[i], RUMOR_OK);
    }
    assert_true(got[0] == self->epoch * MAX_RANKS + peer && got[1] == got[0]);
    cluster_meet(self);
}

static void a_pair_keeps_its_sockets(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    for (uint32_t epoch = 2; epoch <= 5; epoch++) {
        cluster_meet(self);
        cluster_enter(self, epoch, EVERYONE);
        pass_around(self, EVERYONE, 300000);
        assert_peers(&first, self->size - 1, self->size - 1);
    }
}

/* The buffers are freed at once, so a sanitizer sees any later use. Rank 1 has read none of the
 * step's transfer in the first epoch, and a part of both in the second. */
static void unfinished_transfers_leave_no_trace(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    cluster_pace(LARGE_BYTES / 16);
    cluster_keep_little_unsent();
    for (uint32_t epoch = 1; epoch <= 2; epoch++) {
        char *memory = calloc(2, LARGE_BYTES);
        assert_non_null(memory);
        rumor_transfer transfer = {1 - self->rank, self->rank == 0, true, memory, LARGE_BYTES};
        rumor_ticket step = self->rank < epoch ? post_one(self, transfer) : 0;
        transfer.data = memory + LARGE_BYTES;
        rumor_ticket background = post_background(self, transfer);
        await_moved(self, step, step ? 1 : 0);
        await_moved(self, background, 1);
        cluster_meet(self);
        rumor_link_reset(self->link, 0);
        await_ticket(self, step, step ? RUMOR_INTERRUPTED : RUMOR_OK);
        await_ticket(self, background, RUMOR_INTERRUPTED);
        free(memory);
        cluster_enter(self, epoch + 1, EVERYONE);
        both_queues_work(self, 1 - self->rank);
    }
    assert_peers(&first, 1, 1);
}

/* Rank 1 asks for nothing, so rank 0's sockets could not take what it has posted. */
static void a_peer_that_leaves_is_noticed_behind_unread_bytes(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    cluster_keep_little_unsent();
    char *memory = calloc(1, LARGE_BYTES);
    cluster_meet(self);
    if (self->rank == 0) {
        post_background(self, send_to(1, memory, LARGE_BYTES));
        rumor_ticket ticket = post_one(self, send_to(1, memory, LARGE_BYTES));
        await_moved(self, ticket, 1);
        assert_int_equal(rumor_link_wait(self->link, ticket, 50, NULL), RUMOR_TIMEOUT);
        rumor_link_reset(self->link, 0);
    } else {
        cluster_await_loss(self, 0, "has left the epoch");
    }
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    free(memory);
    both_queues_work(self, 1 - self->rank);
    assert_peers(&first, 1, 1);
}

/* At this pace, a backlog takes `senders` far longer to send than the test lasts. */
static void leave_a_backlog_at(member *self, unsigned senders)
{
    enum { PACE = 4 << 10, BACKLOG_BYTES = 256 << 10 };
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    uint32_t peer = 1 - self->rank;
    char *memory = calloc(1, LARGE_BYTES);
    assert_non_null(memory);
    cluster_meet(self);
    if (senders >> self->rank & 1) {
        cluster_pace(PACE);
        rumor_ticket ticket = post_one(self, send_to(peer, memory, LARGE_BYTES));
        while (cluster_backlog() < BACKLOG_BYTES) {
            assert_int_equal(rumor_link_wait(self->link, ticket, 1, NULL), RUMOR_TIMEOUT);
        }
    }
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    free(memory);
    cluster_pace(UINT_MAX);
    pass_around(self, EVERYONE, 3 << 20);
    both_queues_work(self, peer);
    assert_sockets(&first, 1, 1);
    cluster_meet(self);
}

static void a_connection_that_is_clogged_at_the_caller_is_dialled_again(member *self)
{
    leave_a_backlog_at(self, 0x1);
}

static void so_is_one_that_is_clogged_at_the_callee(member *self)
{
    leave_a_backlog_at(self, 0x2);
}

static void so_is_one_that_is_clogged_at_both_ends(member *self)
{
    leave_a_backlog_at(self, 0x3);
}

static void a_rank_that_is_no_peer_any_more_is_hung_up_on(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    cluster_meet(self);
    if (self->rank == 2) {
        rumor_link_reset(self->link, 0);
        while (take_census().count > 1) {
            usleep(1000);
        }
    } else {
        cluster_enter(self, 2, 0x3);
        assert_peers(&first, 1, 1);
    }
}

/* Rank 1 calls rank 2 and is called by rank 0. */
static void a_replaced_peer_is_called_anew(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    cluster_meet(self);
    if (self->rank == 1) {
        const char *port = strrchr(cluster_address(self, 1), ':') + 1;
        setenv("RUMOR_PORTS", port, 1);
        rumor_link_destroy(self->link);
        self->link = NULL;
    }
    cluster_enter(self, 2, EVERYONE);
    pass_around(self, EVERYONE, 1000);
    if (self->rank != 1) {
        assert_peers(&first, 2, 1);
    }
}

/* Only one end's old sockets go deaf, and nothing tells either end. */
static void lose_packets_at(member *self, uint32_t deaf_rank)
{
    self->options.timeout_ms = 8000;
    cluster_enter(self, 1, EVERYONE);
    census first = take_census();
    cluster_meet(self);
    if (self->rank == deaf_rank) {
        int fds[MAX_SOCKETS];
        cluster_pull_cable();
        for (size_t i = cluster_sockets(fds); i-- > 0;) {
            int listens = 0;
            getsockopt(fds[i], SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
            if (listens) {
                setsockopt(fds[i], SOL_SOCKET, SO_DETACH_FILTER, &listens, sizeof listens);
            }
        }
    }
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    both_queues_work(self, 1 - self->rank);
    assert_peers(&first, 1, 0);
}

static void a_connection_that_is_cut_at_the_caller_is_dialled_again(member *self)
{
    lose_packets_at(self, 0);
}

static void so_is_one_that_is_cut_at_the_callee(member *self)
{
    lose_packets_at(self, 1);
}

static void an_epoch_with_an_earlier_number_keeps_nothing(member *self)
{
    cluster_enter(self, 5, EVERYONE);
    census first = take_census();
    cluster_meet(self);
    cluster_enter(self, 4, EVERYONE);
    both_queues_work(self, 1 - self->rank);
    assert_peers(&first, 1, 0);
}

int main(void)
{
    const struct CMUnitTest on_cpu[] = {
        ON_RANKS(a_pair_keeps_its_sockets, 3),
        ON_RANKS(unfinished_transfers_leave_no_trace, 2),
        ON_RANKS(a_peer_that_leaves_is_noticed_behind_unread_bytes, 2),
        ON_RANKS(a_connection_that_is_clogged_at_the_caller_is_dialled_again, 2),
        ON_RANKS(so_is_one_that_is_clogged_at_the_callee, 2),
        ON_RANKS(so_is_one_that_is_clogged_at_both_ends, 2),
        ON_RANKS(a_rank_that_is_no_peer_any_more_is_hung_up_on, 3),
        ON_RANKS(a_replaced_peer_is_called_anew, 3),
        ON_RANKS(a_connection_that_is_cut_at_the_caller_is_dialled_again, 2),
        ON_RANKS(so_is_one_that_is_cut_at_the_callee, 2),
        ON_RANKS(an_epoch_with_an_earlier_number_keeps_nothing, 2),
    };
    const struct CMUnitTest beside_nccl[] = {ON_RANKS(a_pair_keeps_its_sockets, 3)};
    int failures = cmocka_run_group_tests(on_cpu, NULL, NULL);
    cluster_use("standin");
    return failures + cmocka_run_group_tests(beside_nccl, NULL, NULL);
}
