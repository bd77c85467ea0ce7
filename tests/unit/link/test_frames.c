/* A sender and a receiver in memory, with an epoch that ends at awkward places. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "worker/transport/tcp/receiver.h"
#include "worker/transport/tcp/sender.h"

enum {
    FRAME_BYTES = RUMOR_FRAME_HEADER_BYTES + RUMOR_BURST_BYTES,
    LONG_BYTES = 2 * RUMOR_BURST_BYTES + 5,
    WIRE_BYTES = 8 * FRAME_BYTES,
};

typedef struct {
    rumor_sender *sender;
    rumor_receiver *receiver;
    uint8_t bytes[WIRE_BYTES];
    size_t written, read;
} wire;

/* As writev or readv would. */
static size_t copy(const rumor_vectors *vectors, uint8_t *flat, size_t limit, bool is_send)
{
    size_t moved = 0;
    for (size_t i = 0; i < vectors->count; i++) {
        void *base = vectors->at[i].iov_base;
        size_t length = RUMOR_MIN(vectors->at[i].iov_len, limit - moved);
        memcpy(is_send ? flat + moved : base, is_send ? base : flat + moved, length);
        moved += length;
    }
    return moved;
}

static void write_up_to(wire *line, uint32_t epoch, size_t end)
{
    rumor_vectors vectors;
    rumor_sender_cut(line->sender, epoch, UINT64_MAX);
    rumor_sender_next(line->sender, &vectors);
    size_t moved = copy(&vectors, line->bytes + line->written, end - line->written, true);
    rumor_sender_advance(line->sender, moved);
    line->written += moved;
}

static void read_up_to(wire *line, size_t end)
{
    char bin[50000];
    rumor_vectors vectors;
    size_t moved = 0;
    do {
        rumor_receiver_next(line->receiver, (struct iovec){bin, sizeof bin}, &vectors);
        moved = copy(&vectors, line->bytes + line->read, end - line->read, false);
        line->read += moved;
        assert_int_equal(rumor_receiver_advance(line->receiver, moved, NULL), RUMOR_OK);
    } while (rumor_receiver_has_room(line->receiver) && (moved > 0 || vectors.count == 0));
}

static void post_pair(wire *line, rumor_operation pair[2], int filling)
{
    for (size_t is_send = 0; is_send < 2; is_send++) {
        void *data = malloc(LONG_BYTES);
        assert_non_null(data);
        memset(data, is_send ? filling : 0, LONG_BYTES);
        pair[is_send] = (rumor_operation){.transfer = {0, is_send, true, data, LONG_BYTES}};
    }
    rumor_receiver_push(line->receiver, &pair[false]);
    rumor_sender_push(line->sender, &pair[true]);
}

static void assert_filled(const rumor_operation *operation, int filling)
{
    const uint8_t *data = operation->transfer.data;
    assert_true(data[0] == filling && memcmp(data, data + 1, LONG_BYTES - 1) == 0);
}

/* The sender leaves when `sent` bytes are out, and the receiver when it has `received` of them. */
static void leave_at(size_t sent, size_t received, bool foresees)
{
    wire *line = calloc(1, sizeof *line);
    assert_non_null(line);
    line->sender = rumor_sender_create();
    line->receiver = rumor_receiver_create();
    rumor_operation old[2];
    rumor_operation next[2];
    rumor_receiver_reset(line->receiver, 1, foresees);
    post_pair(line, old, 1);
    write_up_to(line, 1, sent);
    assert_true(rumor_sender_abandon(line->sender));
    memset(old[true].transfer.data, 9, LONG_BYTES);
    write_up_to(line, 1, WIRE_BYTES);
    assert_in_range(line->written, sent, sent + FRAME_BYTES - 1);

    read_up_to(line, RUMOR_MIN(received, line->written));
    if (old[false].done) {
        assert_filled(&old[false], 1);
    }
    rumor_receiver_reset(line->receiver, 2, foresees);
    memset(old[false].transfer.data, 9, LONG_BYTES);
    rumor_sender_notify(line->sender, (rumor_frame){2, 0, RUMOR_FRAME_ASK, 77});
    post_pair(line, next, 2);
    write_up_to(line, 2, WIRE_BYTES);
    read_up_to(line, line->written);

    assert_true(next[false].done && next[true].done && line->read == line->written);
    assert_filled(&next[false], 2);
    assert_filled(&old[false], 9);
    assert_int_equal(rumor_receiver_notice(line->receiver, RUMOR_FRAME_ASK).number, 77);
    for (size_t i = 0; i < 2; i++) {
        free(old[i].transfer.data);
        free(next[i].transfer.data);
    }
    rumor_sender_destroy(line->sender);
    free(line->receiver);
    free(line);
}

static void an_epoch_may_end_anywhere(void **state)
{
    (void)state;
    static const size_t places[] = {0,
                                    1,
                                    16,
                                    17,
                                    FRAME_BYTES - 1,
                                    FRAME_BYTES,
                                    FRAME_BYTES + 9,
                                    2 * (size_t)FRAME_BYTES + 17,
                                    2 * (size_t)FRAME_BYTES + 21};
    for (size_t i = 0; i < RUMOR_COUNT(places); i++) {
        for (size_t k = 0; k < RUMOR_COUNT(places); k++) {
            leave_at(places[i], places[k], true);
            leave_at(places[i], places[k], false);
        }
    }
}

static void a_damaged_header_is_refused(void **state)
{
    (void)state;
    static const rumor_frame damaged[] = {
        {1, 0, RUMOR_FRAME_KINDS, 0},
        {1, 1, RUMOR_FRAME_GRANT, 0},
        {9, RUMOR_BURST_BYTES + 1, RUMOR_FRAME_BURST, 0},
        {1, 5, RUMOR_FRAME_BURST, 4},
        {1, 0, RUMOR_FRAME_BURST, 4},
        {1, 4, RUMOR_FRAME_BURST, 5},
    };
    for (size_t i = 0; i < RUMOR_COUNT(damaged); i++) {
        char data[4];
        rumor_operation operation = {.transfer = {.data = data, .bytes = sizeof data}};
        rumor_receiver *receiver = rumor_receiver_create();
        rumor_receiver_reset(receiver, 1, false);
        rumor_receiver_push(receiver, &operation);
        rumor_vectors vectors;
        rumor_receiver_next(receiver, (struct iovec){0}, &vectors);
        rumor_frame_encode(damaged[i], vectors.at[0].iov_base);
        assert_int_equal(rumor_receiver_advance(receiver, vectors.bytes, NULL), RUMOR_IO);
        assert_false(operation.done);
        free(receiver);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_epoch_may_end_anywhere),
        cmocka_unit_test(a_damaged_header_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
