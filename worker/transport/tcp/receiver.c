/* The frames that a connection receives; see receiver.h. */
#include "worker/transport/tcp/receiver.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

enum { HEADER_BYTES = RUMOR_FRAME_HEADER_BYTES };

struct rumor_receiver {
    uint8_t headers[RUMOR_FRAMES_A_CALL]
                   [HEADER_BYTES]; /* the current frame's, and the next ones' */
    size_t got_bytes;              /* of the current frame, header included */
    rumor_frame notices[RUMOR_FRAME_KINDS];

    struct receives {
        uint32_t epoch;
        bool foresees;
        bool has_begun; /* the first burst's header has come, so nothing older is left */
        rumor_operation *first, *last;
        size_t offset; /* of the current burst in the first */
        uint64_t posted, finished;
    } in;
};

rumor_receiver *rumor_receiver_create(void)
{
    return calloc(1, sizeof(rumor_receiver));
}

void rumor_receiver_reset(rumor_receiver *receiver, uint32_t epoch, bool foresees)
{
    receiver->in = (struct receives){.epoch = epoch, .foresees = foresees};
}

void rumor_receiver_push(rumor_receiver *receiver, rumor_operation *operation)
{
    struct receives *in = &receiver->in;
    operation->next = NULL;
    *(in->first ? &in->last->next : &in->first) = operation;
    in->last = operation;
    in->posted += rumor_frame_cost(operation->transfer.bytes);
}

static bool is_current(const struct receives *in, rumor_frame frame)
{
    return frame.kind == RUMOR_FRAME_BURST && frame.epoch == in->epoch && in->epoch != 0;
}

static bool is_foreseeing(const struct receives *in)
{
    return in->foresees && in->has_begun;
}

static rumor_status check(const struct receives *in, rumor_frame frame, rumor_error *err)
{
    bool is_sound = frame.kind < RUMOR_FRAME_KINDS &&
                    frame.length <= (frame.kind == RUMOR_FRAME_BURST ? RUMOR_BURST_BYTES : 0) &&
                    (is_current(in, frame) || !is_foreseeing(in));
    if (is_sound && is_current(in, frame) && in->first) {
        size_t bytes = in->first->transfer.bytes;
        if (frame.number != bytes) {
            return rumor_fail(err, RUMOR_IO, "it sent %" PRIu64 " bytes where %zu were expected",
                              frame.number, bytes);
        }
        size_t most = RUMOR_MIN(bytes - in->offset, RUMOR_BURST_BYTES);
        is_sound =
            frame.length == most || (!in->foresees && frame.length > 0 && frame.length < most);
    }
    return is_sound ? RUMOR_OK : rumor_fail(err, RUMOR_IO, "it sent a damaged frame");
}

bool rumor_receiver_has_room(const rumor_receiver *receiver)
{
    const struct receives *in = &receiver->in;
    if (in->first || is_foreseeing(in)) {
        return in->first != NULL;
    }
    return receiver->got_bytes < HEADER_BYTES ||
           !is_current(in, rumor_frame_decode(receiver->headers[0]));
}

static void foresee(rumor_receiver *receiver, rumor_vectors *vectors)
{
    const rumor_operation *operation = receiver->in.first;
    size_t offset = receiver->in.offset;
    for (size_t i = 0; operation && i < RUMOR_FRAMES_A_CALL; i++) {
        size_t length = RUMOR_MIN(operation->transfer.bytes - offset, RUMOR_BURST_BYTES);
        rumor_vectors_add(vectors, receiver->headers[i], 0, HEADER_BYTES);
        rumor_vectors_add(vectors, operation->transfer.data, offset, length);
        offset += length;
        if (offset == operation->transfer.bytes) {
            operation = operation->next;
            offset = 0;
        }
    }
}

void rumor_receiver_next(rumor_receiver *receiver, struct iovec bin, rumor_vectors *vectors)
{
    const struct receives *in = &receiver->in;
    rumor_vectors_begin(vectors, receiver->got_bytes);
    rumor_frame frame = rumor_frame_decode(receiver->headers[0]);
    bool has_header = receiver->got_bytes >= HEADER_BYTES;
    if (has_header && is_current(in, frame) &&
        (!in->first || frame.length == 0 || check(in, frame, NULL) != RUMOR_OK)) {
        return;
    }
    if (is_foreseeing(in)) {
        foresee(receiver, vectors);
        return;
    }
    rumor_vectors_add(vectors, receiver->headers[0], 0, HEADER_BYTES);
    if (!has_header) {
        return;
    }
    size_t left = frame.length - vectors->skip;
    if (is_current(in, frame)) {
        rumor_vectors_add(vectors, in->first->transfer.data, in->offset, frame.length);
    } else {
        vectors->skip = 0;
        rumor_vectors_add(vectors, bin.iov_base, 0, RUMOR_MIN(left, bin.iov_len));
    }
    if (vectors->bytes == left) {
        rumor_vectors_add(vectors, receiver->headers[1], 0, HEADER_BYTES);
    }
}

static void land(struct receives *in, size_t got_bytes, size_t length)
{
    rumor_operation *operation = in->first;
    operation->moved_bytes = in->offset + got_bytes;
    in->offset += got_bytes == length ? length : 0;
    if (in->offset == operation->transfer.bytes) {
        in->finished += rumor_frame_cost(in->offset);
        in->first = operation->next;
        in->offset = 0;
        operation->done = true;
    }
}

rumor_status rumor_receiver_advance(rumor_receiver *receiver, size_t bytes, rumor_error *err)
{
    struct receives *in = &receiver->in;
    receiver->got_bytes += bytes;
    size_t at = 0;
    while (receiver->got_bytes >= HEADER_BYTES) {
        rumor_frame frame = rumor_frame_decode(receiver->headers[at]);
        rumor_status status = check(in, frame, err);
        if (status != RUMOR_OK) {
            receiver->got_bytes = 0;
            rumor_receiver_reset(receiver, 0, false);
            return status;
        }
        size_t got_bytes = RUMOR_MIN(receiver->got_bytes - HEADER_BYTES, frame.length);
        if (is_current(in, frame)) {
            in->has_begun = true;
            if (!in->first) {
                break;
            }
            land(in, got_bytes, frame.length);
        } else if (frame.kind != RUMOR_FRAME_BURST) {
            receiver->notices[frame.kind] = frame;
        }
        if (got_bytes < frame.length) {
            break;
        }
        receiver->got_bytes -= HEADER_BYTES + got_bytes;
        at++;
    }
    if (at > 0 && receiver->got_bytes > 0) {
        memcpy(receiver->headers[0], receiver->headers[at], HEADER_BYTES);
    }
    return RUMOR_OK;
}

rumor_frame rumor_receiver_notice(const rumor_receiver *receiver, rumor_frame_kind kind)
{
    return receiver->notices[kind];
}

uint64_t rumor_receiver_posted(const rumor_receiver *receiver)
{
    return receiver->in.posted;
}

uint64_t rumor_receiver_arrived(const rumor_receiver *receiver)
{
    const struct receives *in = &receiver->in;
    return in->finished + (in->first ? in->first->moved_bytes : 0);
}

bool rumor_receiver_is_midway(const rumor_receiver *receiver)
{
    return receiver->in.first && receiver->in.first->moved_bytes > 0;
}
