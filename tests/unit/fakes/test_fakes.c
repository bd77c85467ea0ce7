/* The fakes do what the tests that stand on them assume. */
#include <math.h>

#include "common/clock.h"
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/fakes/network.h"

enum { RANKS = 5 };

typedef struct {
    uint32_t rank;
    rumor_link *link;
    const Rumor__V1__Assignment *assignment;
    float values[RANKS + 2];
    rumor_status status;
} member;

static member members[RANKS];
static rumor_status (*task)(member *self, rumor_ticket *ticket);

static void run_member(void *context)
{
    member *self = context;
    rumor_arena arena = {0};
    rumor_link_options options = {.rank = self->rank, .timeout_ms = 1000};
    rumor_link_create(&options, &self->link, NULL);
    self->assignment = fake_assignment(&arena, 1, RANKS, self->rank);
    fake_require(fake_link_enter(self->link, self->assignment));
    rumor_ticket ticket = 0;
    fake_require(task(self, &ticket) == RUMOR_OK);
    self->status = rumor_link_wait(self->link, ticket, 1000, NULL);
    fake_sleep(1000);
    rumor_link_destroy(self->link);
    rumor_arena_free(&arena);
}

static void start_members(uint64_t seed, rumor_status (*work)(member *, rumor_ticket *))
{
    fake_world_open(seed);
    fake_network = (fake_network_settings){.trouble = 0.5};
    task = work;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        members[rank] = (member){.rank = rank, .status = RUMOR_TIMEOUT};
        for (size_t i = 0; i < RUMOR_COUNT(members[rank].values); i++) {
            members[rank].values[i] = (float)rank;
        }
        fake_spawn(run_member, &members[rank]);
    }
}

static int close_world(void **state)
{
    (void)state;
    fake_world_close();
    return 0;
}

static rumor_status sum(member *self, rumor_ticket *ticket)
{
    rumor_reduce_part part = {RUMOR_SUM_FLOATS, self->values, RUMOR_COUNT(self->values)};
    return rumor_link_allreduce(self->link, 1, self->assignment->replicas, &part, 1, NULL, ticket,
                                NULL);
}

static rumor_status gather(member *self, rumor_ticket *ticket)
{
    return rumor_link_allgather(self->link, 1, self->assignment->replicas, self->values,
                                RUMOR_COUNT(self->values), sizeof(float), NULL, ticket, NULL);
}

static rumor_status pass_on(member *self, rumor_ticket *ticket)
{
    const rumor_transfer transfers[] = {
        {.peer = (self->rank + 1) % RANKS, .is_send = true, .data = self->values, .bytes = 4},
        {.peer = (self->rank + RANKS - 1) % RANKS, .data = self->values + 1, .bytes = 4}};
    return rumor_link_post(self->link, 1, transfers, 2, NULL, ticket, NULL);
}

static void data_arrives_and_nothing_leaks(void **state)
{
    (void)state;
    start_members(1, sum);
    fake_run_to_end(5000);
    assert_true(members[3].status == RUMOR_OK && members[3].values[6] == 10);

    start_members(1, gather);
    fake_run_to_end(5000);
    assert_memory_equal(members[2].values, ((float[]){0, 0, 1, 1, 2, 3, 4}), 7 * sizeof(float));

    start_members(1, pass_on);
    fake_run_to_end(5000);
    assert_true(members[0].values[1] == 4 && members[4].values[1] == 3);
    assert_int_equal(fake_find(1)->leaks, 0);
}

static bool first_is_done(void *unused)
{
    (void)unused;
    return members[0].status == RUMOR_OK;
}

static void a_death_leaves_a_collective_finished_on_only_some(void **state)
{
    (void)state;
    uint32_t interrupted = 0;
    for (uint64_t seed = 0; seed < 20; seed++) {
        start_members(seed, sum);
        assert_true(fake_run_until(first_is_done, NULL, 1000));
        fake_kill(fake_find(1));
        fake_run_to_end(5000);
        for (uint32_t rank = 1; rank < RANKS; rank++) {
            bool is_done = members[rank].status == RUMOR_OK;
            assert_true(is_done ? members[rank].values[0] == 10 : isnan(members[rank].values[0]));
            interrupted += !is_done;
        }
    }
    assert_in_range(interrupted, 1, 20 * (RANKS - 1) - 1);
}

static void wait_an_hour_and_leak(void *context)
{
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t cond;
    rumor_cond_init(&cond);
    pthread_mutex_lock(&mutex);
    fake_require(!rumor_cond_wait_until(&cond, &mutex, rumor_now_ms() + 3600000));
    pthread_mutex_unlock(&mutex);
    *(void **)context = malloc(1);
}

static void time_is_virtual_and_a_frozen_process_is_late(void **state)
{
    (void)state;
    fake_world_open(1);
    void *leaked = NULL;
    fake_process *process = fake_spawn(wait_an_hour_and_leak, &leaked);
    fake_run(3599999);
    assert_null(leaked);
    process->frozen_ms = fake_now_ms() + 500;
    fake_run_to_end(1000);
    assert_int_equal(rumor_now_ms(), process->frozen_ms);
    assert_int_equal(process->leaks, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(data_arrives_and_nothing_leaks, close_world),
        cmocka_unit_test_teardown(a_death_leaves_a_collective_finished_on_only_some, close_world),
        cmocka_unit_test_teardown(time_is_virtual_and_a_frozen_process_is_late, close_world),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
