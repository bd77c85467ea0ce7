/* The frames that a connection sends next; see sender.h. */
#include "worker/transport/tcp/sender.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

typedef struct {
    uint8_t header[RUMOR_FRAME_HEADER_BYTES];
    void *base;
    size_t offset, length;
    rumor_operation *operation; /* NULL in a notice and in an abandoned burst */
} outgoing;

struct rumor_sender {
    rumor_operation *first, *last; /* not wholly cut */
    size_t cut_bytes;              /* of the first */
    uint64_t moved_bytes;
    rumor_frame notices[RUMOR_FRAME_KINDS];
    unsigned due_kinds; /* a bit for each */

    outgoing frames[RUMOR_FRAMES_A_CALL];
    size_t count;
    size_t sent_bytes; /* of the first frame, header included */
    void *copy;        /* the first frame's burst, if it was abandoned */
};

rumor_sender *rumor_sender_create(void)
{
    return calloc(1, sizeof(rumor_sender));
}

void rumor_sender_destroy(rumor_sender *sender)
{
    if (sender) {
        free(sender->copy);
    }
    free(sender);
}

void rumor_sender_push(rumor_sender *sender, rumor_operation *operation)
{
    operation->next = NULL;
    *(sender->first ? &sender->last->next : &sender->first) = operation;
    sender->last = operation;
}

void rumor_sender_notify(rumor_sender *sender, rumor_frame notice)
{
    sender->notices[notice.kind] = notice;
    sender->due_kinds |= 1U << notice.kind;
}

bool rumor_sender_abandon(rumor_sender *sender)
{
    sender->first = NULL;
    sender->cut_bytes = 0;
    sender->moved_bytes = 0;
    size_t kept = 0;
    for (size_t i = 0; i < sender->count; i++) {
        if (!sender->frames[i].operation || (i == 0 && sender->sent_bytes > 0)) {
            sender->frames[kept++] = sender->frames[i];
        }
    }
    sender->count = kept;
    outgoing *begun = &sender->frames[0];
    if (kept == 0 || !begun->operation) {
        return true;
    }
    /* Padding in its place could complete a receive that has not been abandoned yet. */
    begun->operation = NULL;
    if (begun->length > 0) {
        sender->copy = malloc(begun->length);
        if (!sender->copy) {
            return false;
        }
        begun->base = memcpy(sender->copy, (char *)begun->base + begun->offset, begun->length);
        begun->offset = 0;
    }
    return true;
}

static outgoing *append(rumor_sender *sender, rumor_frame frame)
{
    outgoing *added = &sender->frames[sender->count++];
    *added = (outgoing){.length = frame.length};
    rumor_frame_encode(frame, added->header);
    return added;
}

static void append_notices(rumor_sender *sender)
{
    for (unsigned kind = 0; sender->due_kinds && sender->count < RUMOR_FRAMES_A_CALL; kind++) {
        if (sender->due_kinds >> kind & 1U) {
            sender->due_kinds &= ~(1U << kind);
            append(sender, sender->notices[kind]);
        }
    }
}

bool rumor_sender_has_uncut(const rumor_sender *sender)
{
    return sender->first != NULL;
}

uint64_t rumor_sender_cut(rumor_sender *sender, uint32_t epoch, uint64_t credit)
{
    append_notices(sender);
    uint64_t cost = 0;
    while (sender->first && sender->count < RUMOR_FRAMES_A_CALL && cost < credit) {
        rumor_operation *operation = sender->first;
        size_t bytes = operation->transfer.bytes;
        uint64_t most = RUMOR_MIN(credit - cost, RUMOR_BURST_BYTES);
        uint32_t length = (uint32_t)RUMOR_MIN(bytes - sender->cut_bytes, most);
        outgoing *burst = append(sender, (rumor_frame){epoch, length, RUMOR_FRAME_BURST, bytes});
        burst->base = operation->transfer.data;
        burst->offset = sender->cut_bytes;
        burst->operation = operation;
        cost += rumor_frame_cost(length);
        sender->cut_bytes += length;
        if (sender->cut_bytes == bytes) {
            sender->first = operation->next;
            sender->cut_bytes = 0;
        }
    }
    return cost;
}

bool rumor_sender_has_frames(const rumor_sender *sender)
{
    return sender->count > 0 || sender->due_kinds != 0;
}

void rumor_sender_next(rumor_sender *sender, rumor_vectors *vectors)
{
    append_notices(sender);
    rumor_vectors_begin(vectors, sender->sent_bytes);
    for (size_t i = 0; i < sender->count; i++) {
        outgoing *frame = &sender->frames[i];
        rumor_vectors_add(vectors, frame->header, 0, sizeof frame->header);
        rumor_vectors_add(vectors, frame->base, frame->offset, frame->length);
    }
}

void rumor_sender_advance(rumor_sender *sender, size_t bytes)
{
    sender->sent_bytes += bytes;
    size_t finished = 0;
    while (finished < sender->count && sender->sent_bytes >= RUMOR_FRAME_HEADER_BYTES) {
        const outgoing *frame = &sender->frames[finished];
        size_t gone = RUMOR_MIN(sender->sent_bytes - RUMOR_FRAME_HEADER_BYTES, frame->length);
        if (frame->operation) {
            sender->moved_bytes += frame->offset + gone - frame->operation->moved_bytes;
            frame->operation->moved_bytes = frame->offset + gone;
            frame->operation->done = frame->offset + gone == frame->operation->transfer.bytes;
        }
        if (gone < frame->length) {
            break;
        }
        sender->sent_bytes -= RUMOR_FRAME_HEADER_BYTES + gone;
        finished++;
    }
    if (finished > 0) {
        free(sender->copy);
        sender->copy = NULL;
        sender->count -= finished;
        memmove(sender->frames, sender->frames + finished, sender->count * sizeof(outgoing));
    }
}

uint64_t rumor_sender_moved(const rumor_sender *sender)
{
    return sender->moved_bytes;
}
