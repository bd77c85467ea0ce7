/* Ten thousand workers: what each request stores, wakes and gets stays small. */
#include <stdio.h>
#include <string.h>

#include "tests/unit/jobs/desk.h"

enum { WORKERS = 10000, LEVELS = 14 };

typedef struct {
    char id[16];
    Rumor__V1__Identity identity;
    Rumor__V1__Standing standing;
} caller;

static void become(caller *self, uint32_t number)
{
    snprintf(self->id, sizeof self->id, "%u", number);
    rumor__v1__identity__init(&self->identity);
    rumor__v1__standing__init(&self->standing);
    self->identity.worker_id = self->id;
    self->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;
}

static void join(desk *office, caller *self, uint32_t number)
{
    char host[16];
    snprintf(host, sizeof host, "host%u", number % (WORKERS / 8));
    char *backends[] = {"cpu"};
    Rumor__V1__JoinRequest request = RUMOR__V1__JOIN_REQUEST__INIT;
    request.identity = &self->identity;
    request.standing = &self->standing;
    request.host = host;
    request.backends = backends;
    request.n_backends = 1;
    Rumor__V1__JoinResponse *response;
    assert_int_equal(rumor_cluster_join(office->cluster, &request, office->now_ms, &office->arena,
                                        &response, NULL),
                     RUMOR_OK);
}

static void declare(desk *office, caller *self, uint32_t number)
{
    (void)number;
    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    Rumor__V1__DeclareRequest request = RUMOR__V1__DECLARE_REQUEST__INIT;
    request.identity = &self->identity;
    request.layout = &layout;
    assert_int_equal(rumor_cluster_declare(office->cluster, &request, office->now_ms, NULL), 0);
}

static void enter(desk *office, caller *self, uint32_t number)
{
    Rumor__V1__EnterEpochRequest request = RUMOR__V1__ENTER_EPOCH_REQUEST__INIT;
    request.identity = &self->identity;
    request.standing = &self->standing;
    request.epoch = self->standing.seen_epoch = 1;
    uint32_t rank;
    assert_int_equal(rumor_cluster_enter(office->cluster, &request, office->now_ms, &rank, NULL),
                     0);
    assert_int_equal(rank / 8, number % (WORKERS / 8));
}

static void fetch_assignment(desk *office, caller *self, uint32_t number)
{
    (void)number;
    rumor_arena arena = {0};
    Rumor__V1__Assignment *assignment;
    assert_int_equal(
        rumor_cluster_assignment(office->cluster, self->id, 1, &arena, &assignment, NULL), 0);
    assert_int_equal(assignment->members, WORKERS);
    assert_in_range(assignment->n_copies, 1, LEVELS);
    assert_in_range(assignment->n_peers, LEVELS, 5 * LEVELS);
    rumor_arena_free(&arena);
}

static void beat(desk *office, caller *self, uint32_t number)
{
    self->standing.seen_epoch = 1;
    assert_int_equal(rumor_cluster_report(office->cluster, &self->identity, &self->standing, NULL,
                                          office->now_ms, &number, NULL),
                     RUMOR_OK);
    rumor_arena arena = {0};
    rumor_cluster_changes changes;
    rumor_cluster_advance(office->cluster, office->now_ms, &arena, &changes, NULL);
    assert_null(arena.newest);
}

static void for_all(desk *office, void (*act)(desk *, caller *, uint32_t))
{
    for (uint32_t number = 0; number < WORKERS; number++) {
        caller self;
        become(&self, number);
        act(office, &self, number);
        desk_commit(office);
    }
    desk_wait(office, 100);
}

static void a_large_job_starts_in_one_epoch_and_heartbeats_change_nothing(void **state)
{
    (void)state;
    desk office;
    desk_open(&office, "'workers': 10000");
    for_all(&office, join);
    for_all(&office, declare);
    for_all(&office, enter);
    desk_restart(&office);
    for_all(&office, fetch_assignment);
    for_all(&office, beat);
    assert_int_equal(desk_job(&office).epoch, 1);
    desk_close(&office);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_large_job_starts_in_one_epoch_and_heartbeats_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
