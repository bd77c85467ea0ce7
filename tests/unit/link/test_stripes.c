/* A stream over several stripes, between two ends in one thread, and how many a route gets. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "tests/unit/link/cluster.h"
#include "worker/transport/tcp/connection.h"
#include "worker/transport/tcp/stripes.h"
#include "worker/transport/tcp/width.h"

enum { CALLER, CALLEE, ENDS };
enum { EPOCH = 4, STREAM_BYTES = 6 << 20 };
static const uint8_t SECRET[] = "the secret of one job";

static rumor_transport_options options[ENDS];
static rumor_stripes *ends[ENDS];
static int listener;
static int64_t deadline_ms;
static uint8_t stream[STREAM_BYTES], got[STREAM_BYTES];

static void take_turn(void)
{
    assert_true(rumor_now_ms() < deadline_ms);
    rumor_poller_sleep(options[CALLER].poller, 0);
}

static bool greet(rumor_stripes *end)
{
    bool is_done = false;
    assert_int_equal(rumor_tls_greet(rumor_stripes_first(end), &is_done, NULL), RUMOR_OK);
    return is_done;
}

static int accept_call(void)
{
    int fd;
    while ((fd = rumor_socket_accept(listener)) < 0) {
        take_turn();
    }
    return fd;
}

/* The next call that `caller` has begun, proven. */
static rumor_stripes *answer(rumor_stripes *caller, uint32_t epoch)
{
    rumor_stripes *answered = NULL;
    rumor_greeting greeting = {.epoch = epoch, .callee = RUMOR_NO_RANK};
    assert_int_equal(
        rumor_stripes_create(accept_call(), &options[CALLEE], greeting, &answered, NULL), RUMOR_OK);
    while (!greet(answered)) {
        greet(caller);
        rumor_stripes_dial(caller, epoch);
        take_turn();
    }
    return answered;
}

static int call(void)
{
    struct sockaddr_in address = {0};
    assert_int_equal(
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    int fd = rumor_socket_open(AF_INET);
    (void)connect(fd, (struct sockaddr *)&address, sizeof address);
    return fd;
}

static void connect_ends(rumor_stripes *pair[ENDS])
{
    rumor_greeting greeting = {.epoch = EPOCH, .callee = CALLEE};
    assert_int_equal(rumor_stripes_create(call(), &options[CALLER], greeting, &pair[CALLER], NULL),
                     RUMOR_OK);
    pair[CALLEE] = answer(pair[CALLER], EPOCH);
}

static int set_up(void **state)
{
    (void)state;
    deadline_ms = rumor_now_ms() + PATIENCE_MS;
    rumor_poller *poller = NULL;
    assert_int_equal(rumor_poller_create(&poller, NULL), RUMOR_OK);
    for (uint32_t i = 0; i < ENDS; i++) {
        options[i] = (rumor_transport_options){.rank = i,
                                               .secret = SECRET,
                                               .secret_size = sizeof SECRET,
                                               .timeout_ms = PATIENCE_MS,
                                               .poller = poller};
    }
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    listener = rumor_socket_open(AF_INET);
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(listener, SOMAXCONN), 0);
    connect_ends(ends);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    rumor_stripes_destroy(ends[CALLER]);
    rumor_stripes_destroy(ends[CALLEE]);
    rumor_socket_close(listener);
    rumor_poller_destroy(options[CALLER].poller);
    return 0;
}

/* The caller must want them already. */
static void grow_to(size_t count, uint32_t epoch)
{
    rumor_stripes_dial(ends[CALLER], epoch);
    while (rumor_stripes_count(ends[CALLEE]) < count) {
        rumor_stripes *answered = answer(ends[CALLER], epoch);
        rumor_stripes_adopt(ends[CALLEE], answered);
        rumor_stripes_destroy(answered);
    }
    while (rumor_stripes_count(ends[CALLER]) < count) {
        rumor_stripes_dial(ends[CALLER], epoch);
        take_turn();
    }
}

/* Two vectors of any length, from `at` on. */
static rumor_vectors some_of(uint8_t *memory, size_t at, size_t end)
{
    rumor_vectors vectors;
    rumor_vectors_begin(&vectors, 0);
    size_t first = 1 + (size_t)random() % 40;
    rumor_vectors_add(&vectors, memory, at, first);
    rumor_vectors_add(&vectors, memory, at + first, (size_t)random() % (4U << random() % 18));
    rumor_vectors_limit(&vectors, end - at);
    return vectors;
}

/* The reader starts only when the sockets are full, or have it all. */
static void pass_stream(size_t from, size_t bytes)
{
    memset(got, 0, bytes);
    for (size_t sent = 0, received = 0, moved = 0; received < bytes; take_turn()) {
        assert_int_equal(rumor_stripes_flush(ends[from], NULL), RUMOR_OK);
        if (sent < bytes && rumor_stripes_can_send(ends[from])) {
            rumor_vectors vectors = some_of(stream, sent, bytes);
            assert_int_equal(rumor_stripes_send(ends[from], &vectors, &moved, NULL), RUMOR_OK);
            sent += moved;
        } else if (rumor_stripes_may_receive(ends[1 - from])) {
            rumor_vectors vectors = some_of(got, received, bytes);
            assert_int_equal(rumor_stripes_receive(ends[1 - from], &vectors, &moved, NULL),
                             RUMOR_OK);
            received += moved;
        }
    }
    assert_true(memcmp(got, stream, bytes) == 0);
}

/* One stripe takes far less than the others, so portions are not dealt in turn. */
static void bytes_keep_their_order_while_the_stream_widens(void **state)
{
    (void)state;
    int fd = rumor_tls_socket(rumor_stripes_first(ends[CALLER]));
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){64 << 10}, sizeof(int)), 0);
    for (size_t count = 1; count <= RUMOR_MOST_STRIPES; count *= 4) {
        rumor_stripes_widen(ends[CALLER], count);
        grow_to(count, EPOCH);
        pass_stream(CALLER, STREAM_BYTES);
        pass_stream(CALLEE, STREAM_BYTES);
    }
    /* The other stripes have carried most of it, and count for the rate. */
    uint64_t all = rumor_stripes_inspect(ends[CALLER]).totals.acknowledged_bytes;
    assert_true(all > 2 * rumor_socket_inspect(fd).totals.acknowledged_bytes);
    assert_true(all < 4 * (uint64_t)STREAM_BYTES);
}

static void the_caller_dials_for_a_callee_that_wants_more(void **state)
{
    (void)state;
    rumor_stripes_widen(ends[CALLEE], 3);
    rumor_stripes_dial(ends[CALLEE], EPOCH);
    pass_stream(CALLEE, 100);
    grow_to(3, EPOCH);
    pass_stream(CALLEE, STREAM_BYTES);
    assert_int_equal(rumor_socket_accept(listener), -1);
}

static void a_stripe_that_is_not_taken_loses_nothing_and_waits_for_the_next_epoch(void **state)
{
    (void)state;
    rumor_stripes *others[ENDS];
    connect_ends(others);
    rumor_stripes_widen(ends[CALLER], 2);
    rumor_stripes_dial(ends[CALLER], EPOCH);
    rumor_stripes *answered = answer(ends[CALLER], EPOCH);
    pass_stream(CALLER, STREAM_BYTES);
    rumor_stripes_adopt(others[CALLEE], answered);
    assert_int_equal(rumor_stripes_count(others[CALLEE]), 1);
    rumor_stripes_destroy(answered);
    for (int i = 0; i < 3; i++) {
        pass_stream(CALLER, 1000);
        rumor_stripes_dial(ends[CALLER], EPOCH);
    }
    assert_int_equal(rumor_socket_accept(listener), -1);
    grow_to(2, EPOCH + 1);
    pass_stream(CALLER, STREAM_BYTES);
    rumor_stripes_destroy(others[CALLER]);
    rumor_stripes_destroy(others[CALLEE]);
}

static void losing_one_stripe_fails_the_stream(void **state)
{
    (void)state;
    rumor_stripes_widen(ends[CALLER], 2);
    rumor_stripes_dial(ends[CALLER], EPOCH);
    rumor_stripes *answered = answer(ends[CALLER], EPOCH);
    int second = rumor_tls_socket(rumor_stripes_first(answered));
    rumor_stripes_adopt(ends[CALLEE], answered);
    rumor_stripes_destroy(answered);
    grow_to(2, EPOCH);
    shutdown(second, SHUT_RDWR);
    rumor_error err;
    while (rumor_stripes_check(ends[CALLER], &err) == RUMOR_OK) {
        take_turn();
    }
    assert_mentions(err.message, "closed the connection");
}

static rumor_connection *answer_as_connection(void)
{
    rumor_connection *callee = NULL;
    rumor_greeting greeting = {.epoch = EPOCH, .callee = RUMOR_NO_RANK};
    assert_int_equal(
        rumor_connection_create(accept_call(), &options[CALLEE], greeting, &callee, NULL),
        RUMOR_OK);
    return callee;
}

static void a_silent_caller_is_given_up(void **state)
{
    (void)state;
    options[CALLEE].timeout_ms = 20;
    int fd = call();
    rumor_connection *callee = answer_as_connection();
    while (rumor_connection_pump(callee, NULL) == RUMOR_OK) {
        take_turn();
    }
    rumor_connection_drop(&callee);
    rumor_socket_close(fd);
}

/* Else the background would take a slow wire from the step between any two records. */
static void the_step_uses_the_wire_before_a_record_is_whole(void **state)
{
    (void)state;
    rumor_stripes *caller = NULL;
    rumor_greeting greeting = {.epoch = EPOCH, .callee = CALLEE};
    int fd = call();
    assert_int_equal(rumor_stripes_create(fd, &options[CALLER], greeting, &caller, NULL), RUMOR_OK);
    rumor_connection *callee = answer_as_connection();
    while (rumor_connection_get_phase(callee) == RUMOR_CONNECTION_GREETING) {
        greet(caller);
        take_turn();
        assert_int_equal(rumor_connection_pump(callee, NULL), RUMOR_OK);
    }
    rumor_operation receive = {.transfer = {.data = got, .bytes = sizeof got}};
    rumor_connection_start(callee, &receive);
    int64_t start_ms = rumor_now_ms();
    assert_false(rumor_connection_uses_wire(callee, false, start_ms));
    static const uint8_t record_begun[100] = {23, 3, 3, 0x40, 0};
    assert_int_equal(send(fd, record_begun, sizeof record_begun, 0), sizeof record_begun);
    while (!rumor_connection_uses_wire(callee, false, start_ms)) {
        take_turn();
        assert_int_equal(rumor_connection_pump(callee, NULL), RUMOR_OK);
    }
    assert_int_equal(receive.moved_bytes, 0);
    rumor_connection_drop(&callee);
    rumor_stripes_destroy(caller);
}

/* After a second at that rate, in which the peer had room for `share` of the time. */
static size_t needed(size_t count, double buffer_bytes, double megabits, double round_trip_seconds,
                     double share)
{
    const rumor_socket_facts facts = {.round_trip_seconds = round_trip_seconds,
                                      .totals = {(uint64_t)(megabits * 1e6 / 8), 0, share, 1}};
    return rumor_width_needed(count, (uint64_t)buffer_bytes, &(rumor_socket_totals){0}, &facts);
}

static void only_full_buffers_widen_a_route(void **state)
{
    (void)state;
    assert_int_equal(needed(1, 4e6, 230, 0.1, 1), 4);
    assert_int_equal(needed(4, 4e6, 900, 0.1, 1), 8);
    assert_int_equal(needed(16, 4e6, 4000, 0.1, 1), 16);
    assert_int_equal(needed(1, 4e6, 230, 0.4, 1), 4);
    /* The peer's buffer is the small one. */
    assert_int_equal(needed(1, 64e6, 230, 0.1, 0.1), 4);
    /* A slow wire, a full one, a short one, large buffers, and a late reader. */
    assert_int_equal(needed(1, 4e6, 100, 0.1, 1), 1);
    assert_int_equal(needed(8, 4e6, 1000, 0.1, 1), 8);
    assert_int_equal(needed(1, 4e6, 25000, 0.0002, 0.1), 1);
    assert_int_equal(needed(1, 64e6, 1000, 0.1, 1), 1);
    assert_int_equal(needed(1, 4e6, 10, 0.1, 0.1), 1);
}

#define ON_ENDS(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ENDS(bytes_keep_their_order_while_the_stream_widens),
        ON_ENDS(the_caller_dials_for_a_callee_that_wants_more),
        ON_ENDS(a_stripe_that_is_not_taken_loses_nothing_and_waits_for_the_next_epoch),
        ON_ENDS(losing_one_stripe_fails_the_stream),
        ON_ENDS(a_silent_caller_is_given_up),
        ON_ENDS(the_step_uses_the_wire_before_a_record_is_whole),
        cmocka_unit_test(only_full_buffers_widen_a_route),
    };
    srandom(1);
    for (size_t i = 0; i < sizeof stream; i++) {
        stream[i] = (uint8_t)(i * 2654435761U >> 17);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
