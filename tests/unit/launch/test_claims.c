/* Which ranks a launcher is granted. */
#include "coordinator/launch/claims.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"
#include "tests/unit/check.h"

enum { MOST = 16, LEASE_MS = 10000, MINUTE_MS = 60000 };

static struct {
    rumor_arena arena;
    rumor_claims claims;
    Rumor__V1__JobSpec *spec;
    const char *states[MOST];
    uint64_t started_by[MOST]; /* a launcher's processes all have its number */
    uint64_t process_ids[MOST];
    Rumor__V1__EnlistResponse answer;
    int64_t now_ms;
    Rumor__V1__EnlistRequest launchers[MOST];
    uint32_t ranks[MOST][MOST];
} job;

static int close_job(void **state)
{
    (void)state;
    rumor_claims_free(&job.claims);
    rumor_arena_free(&job.arena);
    memset(&job, 0, sizeof job);
    return 0;
}

static void open_job(const char *fields)
{
    const char *text = rumor_arena_printf(&job.arena, "{\"name\": \"job\", %s}", fields);
    assert_int_equal(rumor_json_parse(&job.arena, &rumor__v1__job_spec__descriptor, text,
                                      strlen(text), (void *)&job.spec, NULL),
                     RUMOR_OK);
    assert_int_equal(rumor_spec_normalize(&job.arena, job.spec, NULL), RUMOR_OK);
    job.spec->timeouts->lease_seconds = LEASE_MS / 1000.0;
}

/* What the launcher holds after asking for `wanted` more, such as "4 5". */
static const char *ask(uint32_t launcher, uint32_t wanted)
{
    Rumor__V1__ListWorkersResponse members = RUMOR__V1__LIST_WORKERS_RESPONSE__INIT;
    members.workers = rumor_message_array(&job.arena, &rumor__v1__worker__descriptor, MOST);
    for (uint32_t rank = 0; rank < job.spec->workers; rank++) {
        if (job.states[rank]) {
            members.workers[members.n_workers]->rank = rank;
            members.workers[members.n_workers]->process_id = job.started_by[rank];
            members.workers[members.n_workers++]->state = (char *)job.states[rank];
        }
    }
    Rumor__V1__EnlistRequest *request = &job.launchers[launcher];
    if (!request->identity) {
        request->identity = rumor_message_new(&job.arena, &rumor__v1__identity__descriptor);
        request->launcher_id = launcher;
        request->master_address = "";
        request->ranks = job.ranks[launcher];
    }
    request->wanted = wanted;
    request->process_ids = job.process_ids;
    for (request->n_process_ids = 0; request->n_process_ids < request->n_ranks;) {
        job.process_ids[request->n_process_ids++] = launcher;
    }
    Rumor__V1__EnlistResponse answer = RUMOR__V1__ENLIST_RESPONSE__INIT;
    assert_int_equal(rumor_claims_renew(&job.claims, job.spec, &members, request, job.now_ms,
                                        &job.arena, &answer, NULL),
                     RUMOR_OK);
    job.answer = answer;
    request->n_ranks = answer.n_kept + answer.n_granted;
    const char *text = "";
    for (size_t i = 0; i < request->n_ranks; i++) {
        request->ranks[i] = i < answer.n_kept ? answer.kept[i] : answer.granted[i - answer.n_kept];
        text = rumor_arena_printf(&job.arena, "%s%s%u", text, i ? " " : "", request->ranks[i]);
    }
    return text;
}

static void machines_split_as_few_nodes_as_they_can(void **state)
{
    (void)state;
    open_job("\"workers\": 12, \"sync\": {\"group\": {\"size\": 4}}");
    assert_string_equal(ask(1, 3), "0 1 2");
    assert_string_equal(ask(2, 4), "4 5 6 7");
    assert_string_equal(ask(3, 1), "3");
    assert_string_equal(ask(4, 8), "8 9 10 11");
    assert_string_equal(ask(5, 1), "");
}

static void a_machine_gets_a_whole_replica_whatever_the_grids_order(void **state)
{
    (void)state;
    open_job("\"workers\": 6, \"grid\": {\"axes\": [\"model\", \"data\"], \"dims\": [2, 3]}");
    assert_string_equal(ask(1, 2), "0 3");
    assert_string_equal(ask(2, 2), "1 4");
}

static void a_replacement_takes_the_gap_of_its_size_once_that_is_silent(void **state)
{
    (void)state;
    open_job("\"workers\": 8");
    job.states[4] = job.states[7] = "active";
    assert_string_equal(ask(1, 4), "0 1 2 3");
    assert_string_equal(ask(2, 2), "5 6");
    job.now_ms += LEASE_MS;
    assert_string_equal(ask(3, 2), "");
    job.now_ms += LEASE_MS;
    assert_string_equal(ask(3, 2), "5 6");
    assert_string_equal(ask(2, 0), "");
    assert_string_equal(ask(1, 0), "0 1 2 3");
}

static void a_restarted_coordinator_listens_before_it_grants(void **state)
{
    (void)state;
    open_job("\"workers\": 2");
    assert_string_equal(ask(1, 1), "0");
    assert_string_equal(ask(2, 0), "");
    rumor_claims_free(&job.claims);
    job.now_ms = MINUTE_MS;
    job.claims = (rumor_claims){.restored_ms = job.now_ms};
    assert_string_equal(ask(3, 1), "");
    assert_string_equal(ask(2, 1), "");
    assert_string_equal(ask(1, 0), "0");
    job.now_ms += LEASE_MS / 2;
    assert_string_equal(ask(2, 1), "1");
}

static void a_spare_takes_the_rank_of_a_worker_that_hangs(void **state)
{
    (void)state;
    open_job("\"workers\": 1, \"timeouts\": {\"stallSeconds\": 60, \"joinSeconds\": 600}");
    assert_string_equal(ask(1, 1), "0");
    job.states[0] = "lost";
    for (; job.now_ms <= (int64_t)11 * MINUTE_MS; job.now_ms += LEASE_MS) {
        assert_string_equal(ask(1, 1), "0");
        assert_string_equal(ask(2, 1), "");
    }
    assert_string_equal(ask(1, 1), "0");
    assert_string_equal(ask(2, 1), "0");
    assert_string_equal(ask(1, 1), "");
}

static void a_worker_counts_as_hung_only_while_another_holds_its_shard(void **state)
{
    (void)state;
    open_job("\"workers\": 4, \"grid\": {\"axes\": [\"data\", \"model\"], \"dims\": [2, 2]}");
    assert_string_equal(ask(1, 1), "0");
    job.started_by[0] = 1;
    job.states[0] = "lost";
    job.states[1] = job.states[2] = job.states[3] = "active";
    for (; job.now_ms <= (int64_t)5 * MINUTE_MS; job.now_ms += LEASE_MS) {
        ask(1, 0);
        assert_int_equal(job.answer.n_hung, 0);
    }
    ask(1, 0);
    assert_int_equal(job.answer.n_hung, 1);
    job.states[2] = "joining";
    ask(1, 0);
    assert_int_equal(job.answer.n_hung, 0);
    /* Nor does a process that has yet to join. */
    job.states[2] = "active";
    job.started_by[0] = 9;
    ask(1, 0);
    assert_int_equal(job.answer.n_hung, 0);
}

static void a_rank_that_was_started_twice_is_the_launchers_whose_worker_got_in(void **state)
{
    (void)state;
    open_job("\"workers\": 1");
    assert_string_equal(ask(1, 1), "0");
    job.now_ms += MINUTE_MS;
    assert_string_equal(ask(2, 1), "0");
    job.states[0] = "finished";
    job.started_by[0] = 1;
    assert_string_equal(ask(1, 0), "0");
    assert_int_equal(job.answer.n_finished, 1);
    assert_string_equal(ask(2, 0), "");
    assert_int_equal(job.answer.n_finished, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(machines_split_as_few_nodes_as_they_can, close_job),
        cmocka_unit_test_teardown(a_machine_gets_a_whole_replica_whatever_the_grids_order,
                                  close_job),
        cmocka_unit_test_teardown(a_replacement_takes_the_gap_of_its_size_once_that_is_silent,
                                  close_job),
        cmocka_unit_test_teardown(a_restarted_coordinator_listens_before_it_grants, close_job),
        cmocka_unit_test_teardown(a_spare_takes_the_rank_of_a_worker_that_hangs, close_job),
        cmocka_unit_test_teardown(a_worker_counts_as_hung_only_while_another_holds_its_shard,
                                  close_job),
        cmocka_unit_test_teardown(
            a_rank_that_was_started_twice_is_the_launchers_whose_worker_got_in, close_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
