/* Whatever a socket delivers, in pieces of any size, to a handshake and to posted receives. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/backend/cpu/tcp/frames.h"
#include "worker/backend/cpu/tcp/handshake.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input starts with the size of a piece, the number of vectors, and each receive's size. */
enum { RECEIVES = 4, PREFIX_BYTES = 2 + RECEIVES, MAX_VECTORS = 9 };

static void require(bool condition)
{
    if (!condition) {
        abort();
    }
}

/* Nobody without the secret gets through, as caller or as callee. */
static void feed_handshake(const uint8_t *wire, size_t size, size_t piece, int32_t callee)
{
    static const uint8_t secret[] = "a secret that no input knows";
    const rumor_link_options options = {.secret = secret, .secret_size = sizeof secret};
    rumor_handshake handshake;
    require(rumor_handshake_begin(&handshake, &options, 0, callee, NULL) == RUMOR_OK);
    for (rumor_status status = RUMOR_OK; status == RUMOR_OK && size > 0;) {
        bool is_send = false;
        struct iovec next = rumor_handshake_next(&handshake, &is_send);
        require(next.iov_len > 0);
        size_t length = RUMOR_MIN(RUMOR_MIN(next.iov_len, piece), size);
        if (!is_send) {
            memcpy(next.iov_base, wire, length);
            wire += length;
            size -= length;
        }
        status = rumor_handshake_advance(&handshake, length, NULL);
    }
}

/* As readv or writev would: move up to `limit` bytes between the vectors and `flat`. */
static size_t move(rumor_frames *frames, size_t capacity, uint8_t *flat, size_t limit)
{
    struct iovec vectors[MAX_VECTORS];
    size_t wanted = 0;
    size_t moved = 0;
    size_t count = rumor_frames_next(frames, vectors, capacity, &wanted);
    require(count > 0 && count <= capacity);
    for (size_t i = 0; i < count; i++) {
        size_t length = RUMOR_MIN(vectors[i].iov_len, limit - moved);
        if (frames->first->transfer.is_send) {
            memcpy(flat + moved, vectors[i].iov_base, length);
        } else {
            memcpy(vectors[i].iov_base, flat + moved, length);
        }
        moved += length;
    }
    require(moved == RUMOR_MIN(wanted, limit));
    return moved;
}

static size_t stream(rumor_frames *frames, size_t capacity, uint8_t *flat, size_t size,
                     size_t piece)
{
    size_t total = 0;
    for (rumor_status status = RUMOR_OK; status == RUMOR_OK && frames->first && total < size;) {
        size_t moved = move(frames, capacity, flat + total, RUMOR_MIN(piece, size - total));
        total += moved;
        status = rumor_frames_advance(frames, moved, NULL);
    }
    return total;
}

/* The frames that are accepted must be, byte for byte, what a sender of their contents sends. */
static void feed_frames(const uint8_t *sizes, const uint8_t *wire, size_t size, size_t piece,
                        size_t capacity)
{
    rumor_operation operations[RECEIVES];
    rumor_frames receives = {0};
    rumor_frames sends = {0};
    uint8_t *flat = malloc(size + 1);
    require(flat != NULL);
    for (size_t i = 0; i < RECEIVES; i++) {
        void *buffer = sizes[i] ? malloc(sizes[i]) : NULL;
        operations[i] = (rumor_operation){.transfer = {.data = buffer, .bytes = sizes[i]}};
        rumor_frames_push(&receives, &operations[i]);
    }
    stream(&receives, capacity, memcpy(flat, wire, size), size, piece);

    for (size_t i = 0; i < RECEIVES; i++) {
        require(operations[i].done == (i < receives.finished));
        if (operations[i].done) {
            operations[i].transfer.is_send = true;
            rumor_frames_push(&sends, &operations[i]);
        }
    }
    size_t sent = stream(&sends, capacity, memset(flat, 0xA5, size), size, piece);
    require(!sends.first && memcmp(flat, wire, sent) == 0);
    for (size_t i = 0; i < RECEIVES; i++) {
        free(operations[i].transfer.data);
    }
    free(flat);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size >= PREFIX_BYTES) {
        size_t piece = (size_t)data[0] + 1;
        size_t capacity = 2 + data[1] % (MAX_VECTORS - 1);
        feed_handshake(data + PREFIX_BYTES, size - PREFIX_BYTES, piece, RUMOR_NO_RANK);
        feed_handshake(data + PREFIX_BYTES, size - PREFIX_BYTES, piece, 1);
        feed_frames(data + 2, data + PREFIX_BYTES, size - PREFIX_BYTES, piece, capacity);
    }
    return 0;
}
