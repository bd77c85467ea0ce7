/* When `auto` probes and changes the sync, with workers that only say what they have measured. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/jobs/desk.h"

#define AUTO "'sync': {'algorithm': 'auto'}"

enum { MOST = 8, TICK_MS = 100, LEASE_MS = 5000 };
static const double PARAMETERS = 2e6, STEP = 0.1, FAST = 1e10, SLOW = 1e6;

static desk office;
static struct actor {
    char id[16];
    char host[16];
    bool is_there;
    double near, far;      /* what a probe finds */
    double seen;           /* what its traffic to the next rank shows, or 0 */
    double seen_to_others; /* and to the one before */
    double step_seconds;   /* once it has taken steps */
    uint32_t probes;
    Rumor__V1__Standing standing;
    Rumor__V1__Figures figures;
    Rumor__V1__Assignment *assignment;
} actors[MOST];

static int close_office(void **state)
{
    (void)state;
    desk_close(&office);
    return 0;
}

static void arrive(uint32_t rank, uint32_t host, double rate)
{
    static uint32_t ids;
    struct actor *self = &actors[rank];
    *self = (struct actor){.is_there = true,
                           .near = rate,
                           .far = rate,
                           .standing = RUMOR__V1__STANDING__INIT,
                           .figures = RUMOR__V1__FIGURES__INIT};
    snprintf(self->id, sizeof self->id, "id%u", ids++);
    snprintf(self->host, sizeof self->host, "host%u", host);
    self->figures.parameters = PARAMETERS;
    self->standing.figures = &self->figures;
    self->standing.activity = RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING;

    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = self->id;
    Rumor__V1__JoinRequest join = RUMOR__V1__JOIN_REQUEST__INIT;
    join.identity = &identity;
    join.has_rank_case = RUMOR__V1__JOIN_REQUEST__HAS_RANK_RANK;
    join.rank = rank;
    join.host = self->host;
    join.backends = (char *[]){"cpu"};
    join.n_backends = 1;
    Rumor__V1__JoinResponse *joined;
    assert_int_equal(
        rumor_cluster_join(office.cluster, &join, office.now_ms, &office.arena, &joined, NULL),
        RUMOR_OK);
    assert_string_not_equal(joined->spec->sync->algorithm, "auto");
    Rumor__V1__Layout layout = RUMOR__V1__LAYOUT__INIT;
    Rumor__V1__DeclareRequest declaration = RUMOR__V1__DECLARE_REQUEST__INIT;
    declaration.identity = &identity;
    declaration.layout = &layout;
    assert_int_equal(rumor_cluster_declare(office.cluster, &declaration, office.now_ms, NULL),
                     RUMOR_OK);
}

static void take_up(struct actor *self, Rumor__V1__Assignment *assignment)
{
    self->assignment = assignment;
    self->standing.up_epoch = assignment->epoch;
    if (!assignment->mixes) {
        return;
    }
    self->standing.holding = true;
    self->standing.done_epoch = self->standing.mixed_epoch = assignment->epoch;
    if (assignment->probes) {
        self->probes++;
        self->figures.probed_epoch = assignment->epoch;
        self->figures.near_bytes_per_second = self->near;
        self->figures.far_bytes_per_second = self->far;
    }
}

static void beat(struct actor *self, uint32_t rank)
{
    Rumor__V1__EdgeTraffic edge = RUMOR__V1__EDGE_TRAFFIC__INIT;
    edge.peer = (rank + 1) % office.spec->workers;
    edge.sent_bytes = 1;
    edge.bytes_per_second = self->seen;
    Rumor__V1__WorkerMetrics metrics = RUMOR__V1__WORKER_METRICS__INIT;
    metrics.epoch = self->standing.up_epoch;
    Rumor__V1__EdgeTraffic other = edge;
    other.peer = (rank + office.spec->workers - 1) % office.spec->workers;
    other.bytes_per_second = self->seen_to_others;
    metrics.edges = (Rumor__V1__EdgeTraffic *[]){&edge, &other};
    metrics.n_edges = self->seen_to_others > 0 ? 2 : 1;
    rumor_cluster_count(office.cluster, rank, &metrics);
}

static void act(struct actor *self)
{
    Rumor__V1__Directive *directive;
    assert_int_equal(
        rumor_cluster_directive(office.cluster, self->id, &office.arena, &directive, NULL),
        RUMOR_OK);
    Rumor__V1__Assignment *assignment;
    rumor_cluster_assignment(office.cluster, self->id, directive->epoch, &office.arena, &assignment,
                             NULL);
    if (assignment && assignment->epoch != self->standing.up_epoch) {
        take_up(self, assignment);
    } else if (assignment && !directive->awaits_choice) {
        self->figures.step_seconds = self->step_seconds;
        self->figures.step_is_steady = self->step_seconds > 0;
    }
    self->standing.seen_epoch = RUMOR_MAX(self->standing.seen_epoch, directive->epoch);
    char address[32];
    snprintf(address, sizeof address, "%s:1", self->host);
    Rumor__V1__Identity identity = RUMOR__V1__IDENTITY__INIT;
    identity.worker_id = self->id;
    Rumor__V1__EnterEpochRequest entry = RUMOR__V1__ENTER_EPOCH_REQUEST__INIT;
    entry.identity = &identity;
    entry.standing = &self->standing;
    entry.epoch = directive->epoch;
    entry.address = address;
    uint32_t rank;
    assert_int_equal(rumor_cluster_enter(office.cluster, &entry, office.now_ms, &rank, NULL),
                     RUMOR_OK);
    beat(self, rank);
}

static void run(int64_t span_ms)
{
    for (; span_ms > 0; span_ms -= TICK_MS) {
        for (struct actor *self = actors; self < actors + MOST; self++) {
            if (self->is_there) {
                act(self);
                desk_commit(&office);
            }
        }
        desk_wait(&office, TICK_MS);
    }
}

static void open_job(const char *fields, uint32_t host_workers, double rate)
{
    memset(actors, 0, sizeof actors);
    desk_open(&office, fields);
    for (uint32_t rank = 0; rank < office.spec->workers; rank++) {
        arrive(rank, rank / host_workers, rate);
    }
}

static void train(int64_t span_ms)
{
    for (size_t i = 0; i < MOST; i++) {
        actors[i].step_seconds = actors[i].step_seconds > 0 ? actors[i].step_seconds : STEP;
    }
    run(span_ms);
}

static void set_links(double rate, double seen)
{
    for (size_t i = 0; i < MOST; i++) {
        actors[i].near = actors[i].far = rate;
        actors[i].seen = seen;
    }
}

static const Rumor__V1__SyncSpec *in_force(void)
{
    return desk_job(&office).sync->in_force;
}

static bool is_exact(void)
{
    return strcmp(in_force()->algorithm, "allreduce") == 0 && strcmp(in_force()->wire, "fp32") == 0;
}

static void fast_links_cost_one_probe_and_no_epoch(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    train(200000);
    assert_true(is_exact());
    assert_int_equal(desk_job(&office).epoch, 1);
    assert_int_equal(desk_count(&office, "sync", "gradients are shared at every step, exactly"), 1);
    assert_int_equal(desk_job(&office).sync->n_links, 4);
}

static void slow_links_are_left_before_any_step_and_then_tuned(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, SLOW);
    run(1000);
    assert_string_equal(actors[0].assignment->sync->algorithm, "stream");
    assert_true(actors[0].assignment->converts);
    uint32_t guess = in_force()->every;
    train(1000);
    assert_true(in_force()->every > guess);
    assert_false(actors[0].assignment->converts);
    assert_int_equal(actors[0].assignment->sync_before->every, guess);
    assert_int_equal(actors[0].probes, 1);

    uint32_t epoch = desk_job(&office).epoch;
    desk_restart(&office);
    train(6 * LEASE_MS);
    assert_int_equal(desk_job(&office).epoch, epoch);
    assert_contains(desk_job(&office).sync->reason, "a step computes for 100 ms");
}

static void one_slow_link_is_named_and_owns_nothing(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    actors[2].near = actors[2].far = actors[0].far = actors[1].near = actors[3].near = SLOW;
    train(2000);
    const Rumor__V1__SyncStatus *status = desk_job(&office).sync;
    assert_contains(status->reason, "(the link of host2)");
    assert_string_equal(status->links[0]->host, "host2");
    assert_true(status->links[0]->slow && !status->links[1]->slow);
    const Rumor__V1__Team *nodes = actors[0].assignment->nodes;
    assert_int_equal(nodes->n_link_shares, 4);
    assert_true(nodes->link_shares[2] == 0 && nodes->link_shares[0] > 0.33);
}

static void traffic_that_shows_another_rate_brings_a_probe(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    train(3 * LEASE_MS);
    set_links(SLOW, SLOW);
    train(LEASE_MS);
    assert_string_equal(in_force()->algorithm, "stream");
    set_links(FAST, FAST);
    train(4 * LEASE_MS);
    assert_true(is_exact());
    assert_true(actors[0].assignment->converts);
    assert_int_equal(actors[0].probes, 3);
}

static void misleading_traffic_changes_nothing_and_is_heeded_ever_less(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    set_links(FAST, SLOW);
    train(40 * LEASE_MS);
    assert_int_equal(desk_count(&office, "sync", "To pin"), 1);
    assert_in_range(actors[0].probes, 2, 5);
}

static void a_link_that_got_faster_unseen_is_found(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, SLOW);
    train(LEASE_MS);
    set_links(FAST, 0);
    train(25 * LEASE_MS);
    assert_true(is_exact());
}

static void lose(uint32_t rank)
{
    actors[rank].is_there = false;
    train(LEASE_MS + 1000);
}

static void a_newcomer_costs_no_probe_unless_its_traffic_is_slow(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    train(1000);
    lose(3);
    arrive(3, 7, SLOW);
    train(3 * LEASE_MS);
    assert_int_equal(actors[0].assignment->live, 4);
    assert_int_equal(actors[0].probes, 1);
    actors[3].seen = SLOW;
    train(LEASE_MS);
    assert_contains(desk_job(&office).sync->reason, "(the link of host7)");
    assert_false(is_exact());
}

static void a_slow_link_is_chosen_for_while_its_worker_heals(void **state)
{
    (void)state;
    for (int is_slow = 0; is_slow < 2; is_slow++) {
        open_job("'workers': 4, " AUTO, 1, FAST);
        train(1000);
        lose(3);
        arrive(3, 7, SLOW);
        actors[3].standing.has_large_state = true;
        /* A donor's busy link makes all of its routes slow. */
        actors[2].seen = SLOW;
        actors[2].seen_to_others = is_slow ? FAST : SLOW;
        train(LEASE_MS);
        assert_false(actors[3].assignment->mixes);
        assert_int_equal(actors[0].probes, 1);
        assert_string_equal(in_force()->algorithm, is_slow ? "stream" : "allreduce");
        assert_true(desk_job(&office).sync->links[0]->slow == is_slow);
        if (!is_slow) {
            desk_close(&office);
        }
    }
}

static void a_heal_that_leaves_its_link_idle_does_not_rate_it(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    train(1000);
    lose(3);
    arrive(3, 7, FAST);
    actors[3].standing.has_large_state = actors[3].standing.link_is_idle = true;
    actors[2].seen = SLOW;
    actors[2].seen_to_others = FAST;
    train(LEASE_MS);
    assert_false(actors[3].assignment->mixes);
    assert_string_equal(in_force()->algorithm, "allreduce");
    assert_false(desk_job(&office).sync->links[0]->slow);
}

static void losses_that_keep_coming_end_a_lock_step_that_was_a_close_call(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, SLOW);
    for (size_t i = 0; i < MOST; i++) {
        actors[i].step_seconds = 4;
    }
    train(1000);
    for (int i = 0; i < 2; i++) {
        assert_true(desk_job(&office).traits->lock_step);
        lose(3);
        arrive(3, 3, SLOW);
        actors[3].step_seconds = 4;
        train(2 * LEASE_MS);
    }
    assert_false(desk_job(&office).traits->lock_step);
    assert_contains(desk_job(&office).sync->reason, "a worker is lost every");
}

static void nothing_changes_for_a_small_gain_while_a_worker_heals(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, SLOW);
    train(1000);
    size_t changes = desk_count(&office, "sync", "");
    lose(3);
    arrive(3, 3, SLOW);
    actors[3].standing.has_large_state = true;
    set_links(SLOW, SLOW / 20);
    for (size_t i = 0; i < MOST; i++) {
        actors[i].step_seconds = 2 * STEP;
    }
    train(30 * LEASE_MS);
    assert_int_equal(desk_count(&office, "sync", ""), changes);
    assert_int_equal(actors[0].probes, 1);
}

static void a_straggler_is_followed_but_not_at_every_turn(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, FAST);
    train(3 * LEASE_MS);
    actors[1].step_seconds = 4 * STEP;
    train(LEASE_MS / 2);
    assert_true(in_force()->staleness > 1);
    actors[1].step_seconds = STEP;
    train(LEASE_MS);
    assert_true(in_force()->staleness > 1);
    train(2 * LEASE_MS);
    assert_true(is_exact());
}

static void a_need_for_lock_step_is_met_at_once_and_bars_a_patch(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, SLOW);
    train(1000);
    actors[1].standing.needs_lock_step = "the optimizer keeps its own weights";
    train(500);
    assert_string_equal(in_force()->algorithm, "allreduce");
    assert_string_equal(in_force()->wire, "int4");
    assert_contains(desk_job(&office).sync->reason,
                    "on rank 1 the optimizer keeps its own weights");
    assert_int_equal(desk_update(&office, "'sync': {'algorithm': 'gossip'}"), RUMOR_PRECONDITION);
    assert_contains(office.err.message, "sync: on rank 1 the optimizer keeps");
}

static void own_groups_stay_in_lock_step(void **state)
{
    (void)state;
    open_job(
        "'workers': 4, 'optimizer': {'overrides': [{'match': 'a', 'group': {'size': 2}}]}, " AUTO,
        1, SLOW);
    train(1000);
    assert_string_equal(in_force()->algorithm, "allreduce");
    assert_string_equal(in_force()->wire, "int4");
}

static void the_workers_of_a_host_form_a_group_while_that_pauses_nobody(void **state)
{
    (void)state;
    open_job("'workers': 8, " AUTO, 4, SLOW / 4);
    train(1000);
    assert_int_equal(in_force()->group->size, 4);
    assert_int_equal(desk_job(&office).sync->n_links, 2);
    assert_true(desk_job(&office).sync->links[0]->bytes_per_second == SLOW);
    actors[0].is_there = actors[7].is_there = false;
    train(2 * LEASE_MS);
    assert_int_equal(in_force()->group->size, 1);
    assert_int_equal(actors[1].assignment->live, 6);
    assert_int_equal(desk_count(&office, "paused", ""), 0);
}

static void fast_islands_of_hosts_form_groups_that_a_resize_can_undo(void **state)
{
    (void)state;
    open_job("'workers': 8, " AUTO, 1, SLOW / 4);
    actors[1].near = actors[2].near = actors[5].near = actors[6].near = FAST;
    train(1000);
    assert_int_equal(in_force()->group->size, 4);
    actors[7].is_there = false;
    assert_int_equal(desk_update(&office, "'workers': 7"), RUMOR_OK);
    train(1000);
    assert_int_equal(in_force()->group->size, 1);
    assert_int_equal(actors[0].assignment->live, 7);
}

static void a_patch_outlasts_a_restart_and_can_hand_the_choice_back(void **state)
{
    (void)state;
    open_job("'workers': 4", 1, SLOW);
    train(1000);
    assert_int_equal(actors[0].probes, 0);
    assert_int_equal(desk_update(&office, "'sync': {'algorithm': 'allreduce'}"), RUMOR_OK);
    desk_restart(&office);
    train(1000);
    assert_true(is_exact() && actors[0].assignment->converts);
    assert_int_equal(desk_count(&office, "sync", "sync is now {algorithm: allreduce, wire: fp32}"),
                     1);
    assert_int_equal(desk_update(&office, "'sync': {}"), RUMOR_OK);
    train(1000);
    assert_true(desk_job(&office).sync->automatic);
    assert_string_equal(in_force()->algorithm, "stream");
}

static void a_feed_that_has_ended_says_nothing_of_its_link(void **state)
{
    (void)state;
    open_job("'workers': 4", 1, FAST);
    train(1000);
    lose(3);
    arrive(3, 7, FAST);
    actors[3].standing.has_large_state = actors[3].standing.warming_up = true;
    actors[2].seen = actors[2].seen_to_others = SLOW;
    train(1000);
    Rumor__V1__Progress progress = RUMOR__V1__PROGRESS__INIT;
    actors[3].standing.progress = &progress;
    actors[3].standing.holding = true;
    actors[3].standing.done_epoch = progress.blurred_epoch = actors[3].assignment->epoch;
    train(1000);
    const Rumor__V1__SyncStatus *status = desk_job(&office).sync;
    assert_true(status->n_links > 0);
    for (size_t i = 0; i < status->n_links; i++) {
        assert_true(status->links[i]->bytes_per_second == SLOW);
    }
}

static void newcomers_without_a_timed_step_leave_the_choice_alone(void **state)
{
    (void)state;
    open_job("'workers': 3, " AUTO, 1, 10 * SLOW);
    train(3 * LEASE_MS);
    assert_false(desk_job(&office).traits->lock_step);
    size_t changes = desk_count(&office, "sync", "");
    assert_int_equal(desk_update(&office, "'workers': 8"), RUMOR_OK);
    for (uint32_t rank = 3; rank < MOST; rank++) {
        arrive(rank, rank, 10 * SLOW);
    }
    run(LEASE_MS);
    assert_int_equal(actors[0].assignment->live, MOST);
    assert_int_equal(desk_count(&office, "sync", ""), changes);
}

static void a_figure_that_is_no_number_counts_as_none(void **state)
{
    (void)state;
    static const double figures[] = {NAN, -1, 0, -INFINITY};
    for (size_t i = 0; i < RUMOR_COUNT(figures); i++) {
        open_job("'workers': 4, " AUTO, 1, FAST);
        actors[1].figures.parameters = actors[1].figures.round_trip_seconds = figures[i];
        actors[1].near = actors[1].far = figures[i];
        train(3 * LEASE_MS);
        assert_true(is_exact());
        assert_true(desk_job(&office).sync->expected_step_seconds < 2 * STEP);
        if (i + 1 < RUMOR_COUNT(figures)) {
            desk_close(&office);
        }
    }
}

static void absurd_figures_give_a_finite_forecast(void **state)
{
    (void)state;
    open_job("'workers': 4, " AUTO, 1, 1e-305);
    actors[1].figures.parameters = actors[1].figures.round_trip_seconds = INFINITY;
    actors[2].step_seconds = INFINITY;
    train(LEASE_MS);
    assert_true(isfinite(desk_job(&office).sync->expected_step_seconds));
    assert_null(strstr(desk_job(&office).sync->reason, "inf"));
}

static void auto_does_not_keep_the_stride_of_an_earlier_sync(void **state)
{
    (void)state;
    open_job("'workers': 8, 'sync': {'algorithm': 'stream', 'group': {'size': 2, 'stride': 4}}", 2,
             SLOW);
    train(1000);
    actors[6].is_there = actors[7].is_there = false;
    assert_int_equal(desk_update(&office, "'workers': 6, 'sync': {}"), RUMOR_OK);
    assert_int_equal(in_force()->group->stride, 1);
    train(1000);
    assert_int_equal(actors[0].assignment->live, 6);
}

static void groups_outlast_ranks_whose_hosts_are_unknown(void **state)
{
    (void)state;
    open_job("'workers': 6, " AUTO, 2, SLOW / 2);
    train(1000);
    assert_int_equal(in_force()->group->size, 2);
    assert_int_equal(desk_update(&office, "'workers': 8"), RUMOR_OK);
    train(3 * LEASE_MS);
    assert_int_equal(in_force()->group->size, 2);
    arrive(6, 3, SLOW / 2);
    arrive(7, 3, SLOW / 2);
    train(LEASE_MS);
    lose(3);
    desk_restart(&office);
    train(3 * LEASE_MS);
    assert_int_equal(in_force()->group->size, 2);

    /* Once all are known, they count. */
    arrive(3, 7, SLOW / 2);
    train(3 * LEASE_MS);
    assert_int_equal(in_force()->group->size, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
#define TEST(name) cmocka_unit_test_teardown(name, close_office)
        TEST(fast_links_cost_one_probe_and_no_epoch),
        TEST(slow_links_are_left_before_any_step_and_then_tuned),
        TEST(one_slow_link_is_named_and_owns_nothing),
        TEST(traffic_that_shows_another_rate_brings_a_probe),
        TEST(misleading_traffic_changes_nothing_and_is_heeded_ever_less),
        TEST(a_link_that_got_faster_unseen_is_found),
        TEST(a_newcomer_costs_no_probe_unless_its_traffic_is_slow),
        TEST(a_slow_link_is_chosen_for_while_its_worker_heals),
        TEST(a_heal_that_leaves_its_link_idle_does_not_rate_it),
        TEST(losses_that_keep_coming_end_a_lock_step_that_was_a_close_call),
        TEST(nothing_changes_for_a_small_gain_while_a_worker_heals),
        TEST(a_straggler_is_followed_but_not_at_every_turn),
        TEST(a_need_for_lock_step_is_met_at_once_and_bars_a_patch),
        TEST(own_groups_stay_in_lock_step),
        TEST(the_workers_of_a_host_form_a_group_while_that_pauses_nobody),
        TEST(fast_islands_of_hosts_form_groups_that_a_resize_can_undo),
        TEST(a_patch_outlasts_a_restart_and_can_hand_the_choice_back),
        TEST(a_feed_that_has_ended_says_nothing_of_its_link),
        TEST(newcomers_without_a_timed_step_leave_the_choice_alone),
        TEST(a_figure_that_is_no_number_counts_as_none),
        TEST(absurd_figures_give_a_finite_forecast),
        TEST(groups_outlast_ranks_whose_hosts_are_unknown),
        TEST(auto_does_not_keep_the_stride_of_an_earlier_sync),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
