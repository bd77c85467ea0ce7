/* Framing; see frames.h. */
#include "worker/backend/cpu/tcp/frames.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

#include "common/macros.h"

enum {
    HEADER_BYTES = RUMOR_OPERATION_HEADER_BYTES,
    /* Linux cuts a call short near 2 GiB, which would pass for a socket with no more to give. */
    MOST_BYTES = 1 << 30,
};

void rumor_frames_push(rumor_frames *frames, rumor_operation *operation)
{
    if (operation->transfer.is_send) {
        const uint64_t words[2] = {htole64(operation->transfer.bytes), htole64(frames->posted)};
        memcpy(operation->header, words, HEADER_BYTES);
    }
    frames->posted++;
    operation->next = NULL;
    *(frames->first ? &frames->last->next : &frames->first) = operation;
    frames->last = operation;
}

size_t rumor_frames_next(const rumor_frames *frames, struct iovec *vectors, size_t capacity,
                         size_t *bytes)
{
    size_t count = 0;
    size_t skip = frames->moved;
    *bytes = 0;
    for (rumor_operation *at = frames->first; at && count + 2 <= capacity; at = at->next) {
        const struct iovec parts[2] = {{at->header, HEADER_BYTES},
                                       {at->transfer.data, at->transfer.bytes}};
        for (size_t i = 0; i < 2; i++) {
            size_t skipped = RUMOR_MIN(skip, parts[i].iov_len);
            size_t left = RUMOR_MIN(parts[i].iov_len - skipped, MOST_BYTES - *bytes);
            skip -= skipped;
            if (left > 0) {
                vectors[count++] = (struct iovec){(char *)parts[i].iov_base + skipped, left};
                *bytes += left;
            }
        }
    }
    return count;
}

static rumor_status check_header(const rumor_frames *frames, rumor_error *err)
{
    const rumor_operation *operation = frames->first;
    uint64_t words[2];
    memcpy(words, operation->header, HEADER_BYTES);
    if (le64toh(words[1]) != frames->finished) {
        return rumor_fail(err, RUMOR_IO, "frame %" PRIu64 " is damaged", frames->finished);
    }
    if (le64toh(words[0]) != operation->transfer.bytes) {
        return rumor_fail(err, RUMOR_IO, "it sent %" PRIu64 " bytes where %zu were expected",
                          le64toh(words[0]), operation->transfer.bytes);
    }
    return RUMOR_OK;
}

rumor_status rumor_frames_advance(rumor_frames *frames, size_t bytes, rumor_error *err)
{
    frames->moved += bytes;
    while (frames->first && frames->moved >= HEADER_BYTES) {
        rumor_operation *operation = frames->first;
        if (!operation->transfer.is_send) {
            RUMOR_TRY(check_header(frames, err));
        }
        if (frames->moved - HEADER_BYTES < operation->transfer.bytes) {
            break;
        }
        frames->moved -= HEADER_BYTES + operation->transfer.bytes;
        frames->first = operation->next;
        frames->finished++;
        operation->done = true;
    }
    return RUMOR_OK;
}
