/* The handshake, between two ends in memory. */
#include <string.h>

#include "tests/unit/check.h"
#include "worker/transport/tcp/handshake.h"

enum { EPOCH = 9, NO_BYTE = -1 };
static const uint8_t SECRET[] = "one job";
static const rumor_transport_options CALLER = {.rank = 2, .secret = SECRET, .secret_size = 7};
static const rumor_transport_options CALLEE = {.rank = 5, .secret = SECRET, .secret_size = 7};

static void begin(rumor_handshake ends[2], uint32_t epoch, int32_t callee)
{
    assert_int_equal(
        rumor_handshake_begin(&ends[0], &CALLER, epoch, callee, RUMOR_BACKGROUND_QUEUE, NULL),
        RUMOR_OK);
    assert_int_equal(
        rumor_handshake_begin(&ends[1], &CALLEE, EPOCH, RUMOR_NO_RANK, RUMOR_STEP_QUEUE, NULL),
        RUMOR_OK);
}

/* Carry the bytes over one at a time, changing the one at `damaged`. */
static rumor_status converse(rumor_handshake ends[2], int damaged)
{
    for (int i = 0;; i++) {
        bool sends[2];
        struct iovec next[2] = {rumor_handshake_next(&ends[0], &sends[0]),
                                rumor_handshake_next(&ends[1], &sends[1])};
        assert_int_equal(next[0].iov_len, next[1].iov_len);
        assert_int_not_equal(sends[0], sends[1]);
        if (next[0].iov_len == 0) {
            return RUMOR_OK;
        }
        *(uint8_t *)next[sends[0]].iov_base = *(uint8_t *)next[sends[1]].iov_base ^ (i == damaged);
        RUMOR_TRY(rumor_handshake_advance(&ends[0], 1, NULL));
        RUMOR_TRY(rumor_handshake_advance(&ends[1], 1, NULL));
    }
}

static void workers_of_one_job_and_epoch_agree(void **state)
{
    (void)state;
    rumor_handshake ends[2];
    begin(ends, EPOCH, 5);
    assert_int_equal(converse(ends, NO_BYTE), RUMOR_OK);
    assert_int_equal(rumor_handshake_caller(&ends[1]), 2);
    assert_int_equal(rumor_handshake_queue(&ends[1]), RUMOR_BACKGROUND_QUEUE);
}

static void a_call_for_another_epoch_or_rank_is_refused(void **state)
{
    (void)state;
    rumor_handshake ends[2];
    begin(ends, EPOCH - 1, 5);
    assert_int_equal(converse(ends, NO_BYTE), RUMOR_UNAUTHENTICATED);
    begin(ends, EPOCH, 4);
    assert_int_equal(converse(ends, NO_BYTE), RUMOR_UNAUTHENTICATED);
}

static void every_byte_counts(void **state)
{
    (void)state;
    for (int damaged = 0; damaged < (int)sizeof(rumor_transcript); damaged++) {
        rumor_handshake ends[2];
        begin(ends, EPOCH, 5);
        assert_int_equal(converse(ends, damaged), RUMOR_UNAUTHENTICATED);
    }
}

/* Give a callee what the caller of `recorded` sent, or else its own proof back. */
static rumor_status play_back(const rumor_transcript *recorded, bool reflects)
{
    rumor_handshake ends[2];
    begin(ends, EPOCH, 5);
    rumor_handshake *callee = &ends[1];
    for (;;) {
        bool is_send = false;
        struct iovec next = rumor_handshake_next(callee, &is_send);
        if (next.iov_len == 0) {
            return RUMOR_OK;
        }
        const uint8_t *bytes = (const uint8_t *)recorded + callee->moved;
        if (!is_send) {
            bool is_proof = rumor_handshake_greeted(callee);
            memcpy(next.iov_base, reflects && is_proof ? callee->transcript.callee_proof : bytes,
                   next.iov_len);
        }
        RUMOR_TRY(rumor_handshake_advance(callee, next.iov_len, NULL));
    }
}

static void a_proof_serves_once_and_for_one_side(void **state)
{
    (void)state;
    rumor_handshake ends[2];
    begin(ends, EPOCH, 5);
    assert_int_equal(converse(ends, NO_BYTE), RUMOR_OK);
    assert_int_equal(play_back(&ends[0].transcript, false), RUMOR_UNAUTHENTICATED);
    assert_int_equal(play_back(&ends[0].transcript, true), RUMOR_UNAUTHENTICATED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(workers_of_one_job_and_epoch_agree),
        cmocka_unit_test(a_call_for_another_epoch_or_rank_is_refused),
        cmocka_unit_test(every_byte_counts),
        cmocka_unit_test(a_proof_serves_once_and_for_one_side),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
