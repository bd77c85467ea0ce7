/* TLS between two ends in one thread, over a wire that the test watches and spoils. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/macros.h"
#include "tests/unit/link/cluster.h"
#include "worker/transport/tcp/socket.h"
#include "worker/transport/tcp/tls.h"

enum { CALLER, CALLEE, ENDS };
enum { EPOCH = 9, CALLER_RANK = 2, CALLEE_RANK = 5, TURNS = 20, WIRE_BYTES = 1 << 20 };
enum { RECORD_BYTES = 16 << 10, MESSAGE_BYTES = 3 * RECORD_BYTES };
static const uint8_t SECRET[] = "the secret of one job";
static const char WORD[] = "weights ";
static const rumor_greeting CALL = {EPOCH, CALLEE_RANK, RUMOR_BACKGROUND_QUEUE, 3, 77};

typedef struct {
    rumor_transport_options options;
    rumor_tls *tls;
    int tap; /* the wire's side of its socket */
    bool is_proven;
    rumor_status status;
    rumor_error err;
    uint8_t sent[WIRE_BYTES];
    size_t sent_bytes;
    size_t spoiled, cut; /* the byte of those that the wire changes, and the first that it loses */
} end;

static rumor_poller *poller;
static end ends[ENDS];
static char message[MESSAGE_BYTES], got[MESSAGE_BYTES];

static void release(void)
{
    for (size_t i = 0; i < ENDS && ends[i].options.poller; i++) {
        rumor_tls_destroy(ends[i].tls);
        close(ends[i].tap);
    }
}

static void begin(rumor_greeting call)
{
    release();
    for (size_t i = 0; i < ENDS; i++) {
        end *self = &ends[i];
        int pair[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
        self->options = (rumor_transport_options){.rank = i == CALLER ? CALLER_RANK : CALLEE_RANK,
                                                  .secret = SECRET,
                                                  .secret_size = sizeof SECRET,
                                                  .poller = poller};
        self->tap = pair[0];
        self->is_proven = false;
        self->status = RUMOR_OK;
        self->sent_bytes = 0;
        self->spoiled = self->cut = SIZE_MAX;
        /* Only a socket of its own making is closed with the session. */
        int fd = rumor_socket_open(AF_UNIX);
        assert_int_equal(dup2(pair[1], fd), fd);
        close(pair[1]);
        rumor_greeting answer = {.epoch = EPOCH, .callee = RUMOR_NO_RANK};
        assert_int_equal(
            rumor_tls_create(fd, &self->options, i == CALLER ? call : answer, &self->tls, NULL),
            RUMOR_OK);
    }
}

static void carry(void)
{
    for (size_t i = 0; i < ENDS; i++) {
        end *from = &ends[i];
        size_t start = from->sent_bytes;
        ssize_t bytes = read(from->tap, from->sent + start, WIRE_BYTES - start);
        from->sent_bytes += bytes > 0 ? (size_t)bytes : 0;
        if (from->spoiled >= start && from->spoiled < from->sent_bytes) {
            from->sent[from->spoiled] ^= 1U;
        }
        size_t stop = RUMOR_MIN(from->sent_bytes, from->cut);
        if (stop > start) {
            assert_int_equal(write(ends[1 - i].tap, from->sent + start, stop - start),
                             stop - start);
        }
    }
    rumor_poller_sleep(poller, 0);
}

/* Whether both ends are proven to each other. */
static bool greet(void)
{
    for (int turn = 0; turn < TURNS; turn++) {
        end *self = &ends[turn % ENDS];
        if (self->status == RUMOR_OK) {
            self->status = rumor_tls_greet(self->tls, &self->is_proven, &self->err);
        }
        carry();
    }
    return ends[CALLER].is_proven && ends[CALLEE].is_proven;
}

static void assert_refused(const char *why)
{
    assert_false(greet());
    for (size_t i = 0; i < ENDS; i++) {
        assert_false(ends[i].is_proven);
        assert_int_equal(ends[i].status, RUMOR_UNAUTHENTICATED);
    }
    assert_mentions(ends[CALLER].err.message, why);
}

/* Returns how much of it the other end gets, which must be right. */
static size_t pass_message(size_t from)
{
    const struct iovec parts[] = {{message, 7}, {message + 7, MESSAGE_BYTES - 7}};
    assert_int_equal(rumor_tls_send(ends[from].tls, parts, 2, NULL), RUMOR_OK);
    carry();
    memset(got, 0, sizeof got);
    size_t moved = rumor_tls_receive(ends[1 - from].tls, got, sizeof got);
    assert_memory_equal(got, message, moved);
    assert_true(moved == sizeof got || got[moved] == 0);
    return moved;
}

static void workers_of_one_job_and_epoch_agree_on_the_greeting(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    const rumor_handshake *heard = rumor_tls_handshake(ends[CALLEE].tls);
    assert_int_equal(rumor_handshake_caller(heard), CALLER_RANK);
    assert_int_equal(rumor_handshake_queue(heard), CALL.queue);
    assert_true(heard->greeting.detour == CALL.detour && heard->greeting.widens == CALL.widens);
    assert_int_equal(rumor_handshake_id(heard),
                     rumor_handshake_id(rumor_tls_handshake(ends[CALLER].tls)));
    assert_int_equal(gnutls_protocol_get_version(heard->session), GNUTLS_TLS1_3);
    assert_int_equal(gnutls_cipher_get(heard->session), GNUTLS_CIPHER_AES_128_GCM);
}

static void another_secret_is_refused(void **state)
{
    (void)state;
    begin(CALL);
    ends[CALLEE].options.secret_size /= 2;
    assert_refused("does not know this job's secret");
}

static void a_call_for_another_epoch_or_worker_is_refused(void **state)
{
    (void)state;
    begin((rumor_greeting){.epoch = EPOCH - 1, .callee = CALLEE_RANK});
    assert_refused("another epoch");
    begin((rumor_greeting){.epoch = EPOCH, .callee = CALLEE_RANK + 1});
    assert_refused("another worker");
    /* The caller's own listener has the peer's address. */
    begin(CALL);
    ends[CALLEE].options.rank = CALLER_RANK;
    assert_refused("another worker");
}

static void another_release_is_named(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    const uint8_t *name = memmem(ends[CALLER].sent, ends[CALLER].sent_bytes, "RUMOR/", 6);
    assert_non_null(name);
    begin(CALL);
    ends[CALLER].spoiled = (size_t)(name + 6 - ends[CALLER].sent);
    assert_refused("another release");
}

static void a_recorded_call_does_not_serve_again(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    size_t bytes = ends[CALLER].sent_bytes;
    begin(CALL);
    assert_int_equal(write(ends[CALLEE].tap, ends[CALLER].sent, bytes), bytes);
    bool is_proven = true;
    assert_int_equal(rumor_tls_greet(ends[CALLEE].tls, &is_proven, NULL), RUMOR_UNAUTHENTICATED);
    assert_false(is_proven);
}

static void the_wire_shows_neither_the_bytes_nor_the_secret(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    for (size_t i = 0; i < ENDS; i++) {
        assert_int_equal(pass_message(i), MESSAGE_BYTES);
        assert_in_range(ends[i].sent_bytes, MESSAGE_BYTES, MESSAGE_BYTES + 1000);
        assert_null(memmem(ends[i].sent, ends[i].sent_bytes, WORD, strlen(WORD)));
        assert_null(memmem(ends[i].sent, ends[i].sent_bytes, SECRET, 8));
    }
}

static void nothing_from_a_changed_record_on_is_delivered(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    ends[CALLER].spoiled = ends[CALLER].sent_bytes + RECORD_BYTES + 100;
    assert_int_equal(pass_message(CALLER), RECORD_BYTES);
    assert_int_equal(pass_message(CALLER), 0);
    assert_false(rumor_tls_may_receive(ends[CALLEE].tls));
    assert_int_equal(rumor_tls_check(ends[CALLEE].tls, &ends[CALLEE].err), RUMOR_UNAVAILABLE);
    assert_mentions(ends[CALLEE].err.message, "changed on the way");
}

/* SIGPIPE would end this program. */
static void a_peer_that_dies_within_a_record_has_delivered_those_before(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    end *left = &ends[CALLEE];
    ends[CALLER].cut = ends[CALLER].sent_bytes + RECORD_BYTES + 100;
    assert_int_equal(pass_message(CALLER), RECORD_BYTES);
    assert_int_equal(rumor_tls_check(left->tls, NULL), RUMOR_OK);
    shutdown(left->tap, SHUT_RDWR);
    assert_int_equal(rumor_tls_send(left->tls, &(struct iovec){message, 1}, 1, NULL),
                     RUMOR_UNAVAILABLE);
    rumor_poller_sleep(poller, 0);
    assert_int_equal(rumor_tls_receive(left->tls, got, 1), 0);
    assert_int_equal(rumor_tls_check(left->tls, &left->err), RUMOR_UNAVAILABLE);
    assert_mentions(left->err.message, "closed the connection");
}

static void bytes_that_have_left_the_socket_are_not_forgotten(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    assert_int_equal(rumor_tls_send(ends[CALLER].tls, &(struct iovec){message, 2}, 1, NULL),
                     RUMOR_OK);
    carry();
    for (int i = 0; i < 3; i++) {
        assert_true(rumor_tls_may_receive(ends[CALLEE].tls));
        assert_int_equal(rumor_tls_receive(ends[CALLEE].tls, got, 1), i < 2);
    }
    assert_false(rumor_tls_may_receive(ends[CALLEE].tls));
}

/* AES-GCM is safe for 2^24 records under one key, which are at most 256 GiB. */
static void keys_change_before_they_wear_out(void **state)
{
    (void)state;
    begin(CALL);
    assert_true(greet());
    gnutls_session_t sender = rumor_tls_handshake(ends[CALLER].tls)->session;
    gnutls_session_t receiver = rumor_tls_handshake(ends[CALLEE].tls)->session;
    for (uint8_t left = 4; left < 7; left++) {
        uint8_t number[8] = {[5] = 0xFF, 0xFF, (uint8_t)-left};
        assert_int_equal(gnutls_record_set_state(sender, false, number), 0);
        assert_int_equal(gnutls_record_set_state(receiver, true, number), 0);
        for (int i = 0; i < 2; i++) {
            assert_int_equal(pass_message(CALLER), MESSAGE_BYTES);
            assert_int_equal(pass_message(CALLEE), MESSAGE_BYTES);
        }
        assert_int_equal(gnutls_record_get_state(sender, false, NULL, NULL, NULL, number), 0);
        assert_int_equal(number[4] | number[5] | number[6], 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_of_one_job_and_epoch_agree_on_the_greeting),
        cmocka_unit_test(another_secret_is_refused),
        cmocka_unit_test(a_call_for_another_epoch_or_worker_is_refused),
        cmocka_unit_test(another_release_is_named),
        cmocka_unit_test(a_recorded_call_does_not_serve_again),
        cmocka_unit_test(the_wire_shows_neither_the_bytes_nor_the_secret),
        cmocka_unit_test(nothing_from_a_changed_record_on_is_delivered),
        cmocka_unit_test(a_peer_that_dies_within_a_record_has_delivered_those_before),
        cmocka_unit_test(bytes_that_have_left_the_socket_are_not_forgotten),
        cmocka_unit_test(keys_change_before_they_wear_out),
    };
    for (size_t i = 0; i < sizeof message; i++) {
        message[i] = WORD[i % strlen(WORD)];
    }
    if (rumor_poller_create(&poller, NULL) != RUMOR_OK) {
        return 1;
    }
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    release();
    rumor_poller_destroy(poller);
    return failures;
}
