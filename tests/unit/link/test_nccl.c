/* What is particular to the NCCL transport, on the stand-in. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "tests/standin/include/cuda_runtime_api.h"
#include "tests/unit/link/traffic.h"

static void an_old_nccl_is_refused(member *self)
{
    standin()->version = 22599;
    assert_int_equal(rumor_link_create(&self->options, &self->link, &self->err),
                     RUMOR_PRECONDITION);
    assert_mentions(self->err.message, "NCCL 2.25");
    standin()->version = 22600;
    MUST(rumor_link_create(&self->options, &self->link, &self->err));
}

static void a_fixed_communicator_id_is_refused(member *self)
{
    setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
    assert_int_equal(rumor_link_create(&self->options, &self->link, &self->err),
                     RUMOR_PRECONDITION);
    assert_mentions(self->err.message, "NCCL_COMM_ID");
    assert_null(self->link);
}

static void only_the_later_worker_on_a_gpu_poses_as_a_host(member *self)
{
    setenv("NCCL_HOSTID", "this machine", 1);
    unsetenv("NCCL_SOCKET_IFNAME");
    cluster_enter(self, 1, EVERYONE);
    pass_around(self, EVERYONE, 64);
    const char *host = getenv("NCCL_HOSTID");
    assert_int_equal(host && strcmp(host, "this machine") == 0, self->rank == 0);
    assert_null(getenv("NCCL_SOCKET_IFNAME"));

    rumor_link_share_gpu(self->link);
    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    pass_around(self, EVERYONE, 64);
}

/* On one machine, where there is nothing to fall back to. */
static rumor_link_state fail_to_start(member *self, uint32_t epoch)
{
    self->options.machine = 1;
    cluster_prepare(self, epoch, EVERYONE);
    cluster_open(self, EVERYONE);
    rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
    assert_int_equal(state.failed_peer, RUMOR_NO_RANK);
    cluster_meet(self);
    return state;
}

static void a_refusal_to_join_is_hopeless_at_once(member *self)
{
    unsetenv("NCCL_HOSTID");
    self->shares_gpu = false;
    rumor_link_state state = fail_to_start(self, 1);
    assert_true(state.is_hopeless);
    assert_mentions(state.failure.message, "invalid usage: two ranks on one GPU");
    assert_mentions(state.failure.message, "before it uses NCCL for anything else");
}

static void another_failure_to_start_is_hopeless_the_third_time(member *self)
{
    setenv("RUMOR_STANDIN_NCCL_FAULT", "no room in shared memory", 1);
    for (uint32_t epoch = 1; epoch <= 3; epoch++) {
        rumor_link_state state = fail_to_start(self, epoch);
        assert_mentions(state.failure.message, "no room in shared memory");
        assert_int_equal(state.is_hopeless, epoch == 3);
    }
}

static void a_refusal_is_the_fault_of_the_rank_that_never_worked(member *self)
{
    self->options.machine = 1;
    if (self->rank == 2) {
        standin()->version = 22700;
    } else {
        cluster_enter(self, 1, 0x3);
    }
    cluster_meet(self);
    assert_int_equal(fail_to_start(self, 2).is_hopeless, self->rank == 2);
}

static void nccls_start_has_a_time_limit_of_its_own(member *self)
{
    self->options.timeout_ms = self->rank == 0 ? 4000 : PATIENCE_MS;
    self->options.nccl_timeout_ms = 4500;
    standin()->machine = (int)self->rank;
    standin()->network = STANDIN_NETWORK_DROPS;
    cluster_prepare(self, 1, EVERYONE);
    cluster_open(self, EVERYONE);
    if (self->rank == 0) {
        rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
        assert_mentions(state.failure.message, "did not connect the epoch's 2 members in 4.5 s");
    }
}

static void a_death_is_noticed_while_idle_and_named(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    if (self->rank == 2) {
        cluster_die(self);
    }
    cluster_await_loss(self, 2, "closed the connection");
}

/* The test's own time limit is far below NCCL's. Only rank 0 has a transfer in flight. */
static void a_cut_is_noticed_within_the_links_timeout(member *self)
{
    self->options.timeout_ms = 4000;
    self->options.nccl_timeout_ms = 100 * (int64_t)PATIENCE_MS;
    cluster_enter(self, 1, EVERYONE);
    void *memory = device_allocate(self, 64);
    rumor_ticket ticket = self->rank == 0 ? post_one(self, receive_from(1, memory, 64)) : 0;
    cluster_meet(self);
    cluster_pull_cable();
    cluster_await_loss(self, 1 - (int32_t)self->rank, "has stopped answering");
    await_ticket(self, ticket, ticket ? RUMOR_INTERRUPTED : RUMOR_OK);
    device_release(self, memory);
}

#define CUDA_CALL(name, ...)                                                                       \
    assert_int_equal(((__typeof__(name) *)rumor_cuda_table(#name))(__VA_ARGS__), cudaSuccess)

/* The stream is busy at first, so that all of the link's CUDA calls come later. */
static void a_graph_is_captured_during_a_round(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    rumor_device *device = &self->device;
    void *memory = device_allocate(self, 64);
    void *stream = NULL;
    void *captured = NULL;
    MUST(device->ops->create_stream(device, &stream, &self->err));
    MUST(device->ops->create_stream(device, &captured, &self->err));
    standin()->held_stream = stream;
    MUST(device->ops->zero(device, memory, 64, stream, &self->err));
    double header = self->rank + 1;
    const rumor_transfer round[] = {{1 - self->rank, self->rank == 1, true, &header, sizeof header},
                                    {1 - self->rank, self->rank == 1, false, memory, 64}};
    rumor_ticket ticket = 0;
    MUST(rumor_link_post_confirmed(self->link, 1, round, 2, stream, &ticket, &self->err));

    cudaGraph_t graph = NULL;
    CUDA_CALL(cudaStreamBeginCapture, captured, cudaStreamCaptureModeGlobal);
    standin()->held_stream = NULL;
    await_ticket(self, ticket, RUMOR_OK);
    CUDA_CALL(cudaStreamEndCapture, captured, &graph);
    CUDA_CALL(cudaGraphDestroy, graph);
    assert_true(header == 2);
    device_release(self, memory);
}

static void only_the_wait_for_its_own_stream_is_the_callers(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    rumor_device *device = &self->device;
    char *memory = device_allocate(self, 128);
    void *stream = NULL;
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        MUST(device->ops->create_stream(device, &stream, &self->err));
        standin()->held_stream = stream;
        MUST(device->ops->zero(device, memory, 64, stream, &self->err));
        rumor_transfer transfer = receive_from(1, memory, 64);
        MUST(rumor_link_post(self->link, 1, &transfer, 1, stream, &ticket, &self->err));
        assert_false(rumor_link_await_stream(self->link, ticket, 20));
        standin()->held_stream = NULL;
        assert_true(rumor_link_await_stream(self->link, ticket, PATIENCE_MS));

        standin()->held_stream = stream;
        MUST(device->ops->zero(device, memory + 64, 64, stream, &self->err));
        MUST(rumor_link_mark_stream(self->link, stream, &self->err));
        assert_false(rumor_link_await_stream(self->link, ticket, 20));
        assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_TIMEOUT);
    }
    cluster_meet(self);
    if (self->rank == 1) {
        ticket = post_one(self, send_to(0, memory, 64));
    }
    assert_true(rumor_link_await_stream(self->link, ticket, PATIENCE_MS));
    await_ticket(self, ticket, RUMOR_OK);
    standin()->held_stream = NULL;
    device_release(self, memory);
}

static void every_peer_is_connected_before_the_link_is_up(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    assert_int_equal(standin()->connections, 2 * (self->size - 1));
}

static void only_the_whole_epoch_uses_nccls_collectives(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    const unsigned teams[] = {EVERYONE, self->rank < 2 ? 0x3U : 0xCU};
    float *memory = device_allocate(self, 8 * sizeof *memory);
    for (size_t i = 0; i < RUMOR_COUNT(teams); i++) {
        team_storage storage;
        const Rumor__V1__Team *team = cluster_team(self, teams[i], &storage);
        rumor_ticket ticket = 0;
        MUST(rumor_link_allreduce(self->link, 1, team,
                                  &(rumor_reduce_part){RUMOR_SUM_FLOATS, memory, 7}, 1, NULL,
                                  &ticket, &self->err));
        MUST(rumor_link_allgather(self->link, 1, team, memory, 8, 4, NULL, &ticket, &self->err));
        await_ticket(self, ticket, RUMOR_OK);
        assert_int_equal(standin()->collectives, 2);
    }
    device_release(self, memory);
}

static void await_abort(void)
{
    while (standin()->aborts_begun == 0) {
        usleep(500);
    }
}

static void a_slow_abort_holds_up_only_the_buffers(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    void *memory = device_allocate(self, 64);
    rumor_ticket ticket = post_one(self, receive_from(1 - self->rank, memory, 64));
    standin()->holds_abort = true;
    cluster_meet(self);
    rumor_link_reset(self->link, 2);
    await_abort();

    rumor_link_reset(self->link, 3);
    rumor_link_state state;
    rumor_link_get_state(self->link, &state);
    assert_true(state.epoch == 3 && state.phase == RUMOR_LINK_RESETTING);
    assert_int_equal(rumor_link_wait(self->link, ticket, 10, NULL), RUMOR_TIMEOUT);

    standin()->holds_abort = false;
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    device_release(self, memory);
    cluster_enter(self, 4, EVERYONE);
    pass_around(self, EVERYONE, 64);
}

/* Rank 0 has a transfer in flight and rank 1 is idle. */
static void an_error_is_told_before_the_abort_ends(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    void *memory = device_allocate(self, 64);
    rumor_ticket ticket = self->rank == 0 ? post_one(self, receive_from(1, memory, 64)) : 0;
    standin()->holds_abort = true;
    standin()->reports_error = true;
    rumor_link_state state = cluster_await(self, RUMOR_LINK_FAILED);
    assert_int_equal(state.failed_peer, 1 - self->rank);
    assert_mentions(state.failure.message, "remote process exited");
    await_abort();
    assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL),
                     ticket ? RUMOR_TIMEOUT : RUMOR_OK);

    cluster_meet(self);
    standin()->reports_error = false;
    standin()->holds_abort = false;
    await_ticket(self, ticket, ticket ? RUMOR_INTERRUPTED : RUMOR_OK);
    device_release(self, memory);
    cluster_enter(self, 2, EVERYONE);
    pass_around(self, EVERYONE, 64);
}

static void a_busy_stream_of_the_callers_does_not_hold_up_an_abort(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    rumor_device *device = &self->device;
    void *memory = device_allocate(self, 64);
    void *stream = NULL;
    MUST(device->ops->create_stream(device, &stream, &self->err));
    standin()->held_stream = stream;
    MUST(device->ops->zero(device, memory, 64, stream, &self->err));
    rumor_transfer transfer = {1 - self->rank, self->rank == 0, false, memory, 64};
    rumor_ticket ticket = 0;
    MUST(rumor_link_post(self->link, 1, &transfer, 1, stream, &ticket, &self->err));
    assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);

    cluster_meet(self);
    cluster_enter(self, 2, EVERYONE);
    assert_int_equal(rumor_link_wait(self->link, ticket, 0, NULL), RUMOR_INTERRUPTED);
    standin()->held_stream = NULL;
    device_release(self, memory);
}

static void *reset_link(void *link)
{
    usleep(20000); /* Either order is right; this makes the interesting one likely. */
    rumor_link_reset(link, 0);
    return NULL;
}

static void an_abort_frees_a_caller_who_waits_for_the_whole_device(member *self)
{
    cluster_enter(self, 1, EVERYONE);
    cluster_meet(self);
    if (self->rank == 1) {
        cluster_freeze(self);
    }
    void *memory = device_allocate(self, 64);
    void *other = device_allocate(self, 64);
    rumor_ticket ticket = post_one(self, receive_from(1, memory, 64));
    assert_int_equal(rumor_link_wait(self->link, ticket, 20, NULL), RUMOR_TIMEOUT);
    pthread_t control;
    assert_int_equal(pthread_create(&control, NULL, reset_link, self->link), 0);
    device_release(self, other);
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    pthread_join(control, NULL);
    device_release(self, memory);
}

static rumor_ticket start_exchange(member *self, bool is_collective, float *memory)
{
    rumor_ticket ticket = 0;
    team_storage storage;
    rumor_reduce_part part = {RUMOR_SUM_FLOATS, memory, 16};
    rumor_transfer transfer = {1 - self->rank, self->rank == 0, false, memory, 64};
    MUST(is_collective
             ? rumor_link_allreduce(self->link, 1, cluster_team(self, EVERYONE, &storage), &part, 1,
                                    NULL, &ticket, &self->err)
             : rumor_link_post_confirmed(self->link, 1, &transfer, 1, NULL, &ticket, &self->err));
    return ticket;
}

/* Rank 0 aborts for an error of its own, and so stays connected. Its kernel runs on meanwhile, as
 * NCCL's does, and lets rank 1's end. */
static void meet_an_aborting_peer(member *self, bool is_collective)
{
    cluster_enter(self, 1, EVERYONE);
    float *memory = device_allocate(self, 64);
    rumor_ticket ticket = 0;
    if (self->rank == 0) {
        int launches = standin()->launches;
        ticket = start_exchange(self, is_collective, memory);
        while (standin()->launches == launches) {
            usleep(500);
        }
        standin()->holds_abort = true;
        standin()->reports_error = true;
        await_abort();
    }
    cluster_meet(self);
    if (self->rank == 1) {
        ticket = start_exchange(self, is_collective, memory);
        for (uint64_t sent = 0, received = 0; received == 0;) {
            assert_int_equal(rumor_link_wait(self->link, ticket, 1, NULL), RUMOR_TIMEOUT);
            rumor_link_traffic(self->link, 0, &sent, &received);
        }
        assert_int_equal(rumor_link_wait(self->link, ticket, 50, NULL), RUMOR_TIMEOUT);
        rumor_link_reset(self->link, 0);
    }
    cluster_meet(self);
    standin()->holds_abort = false;
    await_ticket(self, ticket, RUMOR_INTERRUPTED);
    device_release(self, memory);
}

static void what_an_aborting_peer_sent_does_not_count(member *self)
{
    meet_an_aborting_peer(self, false);
}

static void a_sum_with_an_aborting_peer_does_not_count(member *self)
{
    meet_an_aborting_peer(self, true);
}

static void a_pinned_upload_does_not_wait_for_its_stream(member *self)
{
    rumor_device *device = &self->device;
    char *memory = device_allocate(self, 1);
    void *pinned = NULL;
    void *stream = NULL;
    MUST(device->ops->allocate_pinned(device, 1, &pinned, &self->err));
    MUST(device->ops->create_stream(device, &stream, &self->err));
    *(char *)pinned = 7;
    standin()->held_stream = stream;
    MUST(device->ops->copy(device, memory, pinned, 1, stream, &self->err));
    standin()->held_stream = NULL;
    device->ops->release_pinned(device, pinned);
    char found = 0;
    device_copy(self, &found, memory, 1);
    assert_int_equal(found, 7);
    device_release(self, memory);
}

static void the_maker_of_the_id_dies_before_the_others_join(member *self)
{
    cluster_prepare(self, 1, EVERYONE);
    cluster_meet(self);
    if (self->rank == 0) {
        cluster_die(self);
    }
    cluster_meet(self);
    cluster_open(self, EVERYONE);
    cluster_enter(self, 2, 0x6);
    pass_around(self, 0x6, 64);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(an_old_nccl_is_refused, 1),
        ON_RANKS(a_fixed_communicator_id_is_refused, 1),
        ON_RANKS(only_the_later_worker_on_a_gpu_poses_as_a_host, 3),
        ON_RANKS(a_refusal_to_join_is_hopeless_at_once, 2),
        ON_RANKS(another_failure_to_start_is_hopeless_the_third_time, 2),
        ON_RANKS(a_refusal_is_the_fault_of_the_rank_that_never_worked, 3),
        ON_RANKS(nccls_start_has_a_time_limit_of_its_own, 2),
        ON_RANKS(a_death_is_noticed_while_idle_and_named, 3),
        ON_RANKS(a_cut_is_noticed_within_the_links_timeout, 2),
        ON_RANKS(a_graph_is_captured_during_a_round, 2),
        ON_RANKS(only_the_wait_for_its_own_stream_is_the_callers, 2),
        ON_RANKS(every_peer_is_connected_before_the_link_is_up, 4),
        ON_RANKS(only_the_whole_epoch_uses_nccls_collectives, 4),
        ON_RANKS(a_slow_abort_holds_up_only_the_buffers, 2),
        ON_RANKS(an_error_is_told_before_the_abort_ends, 2),
        ON_RANKS(a_busy_stream_of_the_callers_does_not_hold_up_an_abort, 2),
        ON_RANKS(an_abort_frees_a_caller_who_waits_for_the_whole_device, 2),
        ON_RANKS(what_an_aborting_peer_sent_does_not_count, 2),
        ON_RANKS(a_sum_with_an_aborting_peer_does_not_count, 2),
        ON_RANKS(a_pinned_upload_does_not_wait_for_its_stream, 1),
        ON_RANKS(the_maker_of_the_id_dies_before_the_others_join, 3),
    };
    cluster_use("standin");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
