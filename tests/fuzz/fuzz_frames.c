/* Whatever a stream delivers, in portions of any size, to posted receives. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/transport/tcp/receiver.h"
#include "worker/transport/tcp/sender.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input starts with the size of a read, the read after which epoch 1 ends (0: none), and each
 * receive's size. */
enum { RECEIVES = 4, PREFIX_BYTES = 2 + RECEIVES, BIN_BYTES = 7 };

static void require(bool condition)
{
    if (!condition) {
        abort();
    }
}

static void post(rumor_receiver *receiver, rumor_operation operations[RECEIVES],
                 const uint8_t *sizes)
{
    for (size_t i = 0; i < RECEIVES; i++) {
        void *buffer = sizes[i] ? malloc(sizes[i]) : NULL;
        operations[i] = (rumor_operation){.transfer = {.data = buffer, .bytes = sizes[i]}};
        rumor_receiver_push(receiver, &operations[i]);
    }
}

/* Whole frames that were accepted must be on the wire, byte for byte, as a sender of their contents
 * sends them. The buffers are freed, so that any later use shows. */
static void end_epoch(rumor_operation operations[RECEIVES], uint32_t epoch, bool foresees,
                      const uint8_t *wire, size_t size)
{
    rumor_sender *sender = rumor_sender_create();
    require(sender != NULL);
    for (size_t i = 0; i < RECEIVES; i++) {
        require(i == 0 || operations[i - 1].done || !operations[i].done);
        if (operations[i].done && foresees) {
            rumor_sender_push(sender, &operations[i]);
        }
    }
    rumor_vectors vectors;
    uint8_t sent[RECEIVES * (RUMOR_FRAME_HEADER_BYTES + UINT8_MAX)];
    size_t length = 0;
    rumor_sender_cut(sender, epoch, UINT64_MAX);
    rumor_sender_next(sender, &vectors);
    for (size_t i = 0; i < vectors.count; length += vectors.at[i++].iov_len) {
        memcpy(sent + length, vectors.at[i].iov_base, vectors.at[i].iov_len);
    }
    require(memmem(wire, size, sent, length) != NULL);
    rumor_sender_destroy(sender);
    for (size_t i = 0; i < RECEIVES; i++) {
        free(operations[i].transfer.data);
    }
}

/* What it has noted of each kind was on the wire, byte for byte. */
static void check_notices(const rumor_receiver *receiver, const uint8_t *wire, size_t size)
{
    for (rumor_frame_kind kind = 0; kind < RUMOR_FRAME_KINDS; kind++) {
        rumor_frame notice = rumor_receiver_notice(receiver, kind);
        uint8_t header[RUMOR_FRAME_HEADER_BYTES];
        rumor_frame_encode(notice, header);
        require(notice.epoch == 0 || (notice.kind == kind && notice.length == 0 &&
                                      memmem(wire, size, header, sizeof header) != NULL));
    }
}

/* As readv would. */
static size_t fill(const rumor_vectors *vectors, const uint8_t *from, size_t limit)
{
    size_t moved = 0;
    for (size_t i = 0; i < vectors->count; i++) {
        size_t length = RUMOR_MIN(vectors->at[i].iov_len, limit - moved);
        memcpy(vectors->at[i].iov_base, from + moved, length);
        moved += length;
    }
    require(moved == RUMOR_MIN(vectors->bytes, limit));
    return moved;
}

static void feed_frames(const uint8_t *prefix, const uint8_t *wire, size_t size, bool foresees)
{
    rumor_operation operations[RECEIVES];
    rumor_receiver *receiver = rumor_receiver_create();
    require(receiver != NULL);
    uint32_t epoch = 1;
    rumor_receiver_reset(receiver, epoch, foresees);
    post(receiver, operations, prefix + 2);
    rumor_status status = RUMOR_OK;
    for (size_t at = 0, reads = 1; status == RUMOR_OK && at < size; reads++) {
        char bin[BIN_BYTES];
        rumor_vectors vectors;
        if (!rumor_receiver_has_room(receiver)) {
            break;
        }
        rumor_receiver_next(receiver, (struct iovec){bin, sizeof bin}, &vectors);
        size_t moved = fill(&vectors, wire + at, RUMOR_MIN((size_t)prefix[0] + 1, size - at));
        at += moved;
        status = rumor_receiver_advance(receiver, moved, NULL);
        require(rumor_receiver_arrived(receiver) <= rumor_receiver_posted(receiver));
        if (reads == prefix[1]) {
            end_epoch(operations, epoch, foresees, wire, size);
            rumor_receiver_reset(receiver, ++epoch, foresees);
            post(receiver, operations, prefix + 2);
        }
    }
    end_epoch(operations, epoch, foresees, wire, size);
    check_notices(receiver, wire, size);
    free(receiver);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size >= PREFIX_BYTES) {
        const uint8_t *wire = data + PREFIX_BYTES;
        feed_frames(data, wire, size - PREFIX_BYTES, true);
        feed_frames(data, wire, size - PREFIX_BYTES, false);
    }
    return 0;
}
