/* Headers and vectors; see frames.h. */
#include "worker/transport/tcp/frames.h"

#include <endian.h>
#include <string.h>

#include "common/macros.h"

void rumor_frame_encode(rumor_frame frame, uint8_t header[RUMOR_FRAME_HEADER_BYTES])
{
    const uint64_t words[2] = {
        htole64(frame.epoch | (uint64_t)frame.length << 32 | (uint64_t)frame.kind << 56),
        htole64(frame.number)};
    memcpy(header, words, sizeof words);
}

rumor_frame rumor_frame_decode(const uint8_t header[RUMOR_FRAME_HEADER_BYTES])
{
    uint64_t words[2];
    memcpy(words, header, sizeof words);
    uint64_t first = le64toh(words[0]);
    return (rumor_frame){.epoch = (uint32_t)first,
                         .length = (uint32_t)(first >> 32) & 0xFFFFFF,
                         .kind = (uint32_t)(first >> 56),
                         .number = le64toh(words[1])};
}

void rumor_vectors_begin(rumor_vectors *vectors, size_t skip)
{
    vectors->count = 0;
    vectors->bytes = 0;
    vectors->skip = skip;
}

void rumor_vectors_add(rumor_vectors *vectors, void *base, size_t offset, size_t length)
{
    size_t skipped = RUMOR_MIN(vectors->skip, length);
    vectors->skip -= skipped;
    if (length > skipped) {
        vectors->at[vectors->count++] =
            (struct iovec){(char *)base + offset + skipped, length - skipped};
        vectors->bytes += length - skipped;
    }
}

void rumor_vectors_limit(rumor_vectors *vectors, uint64_t bytes)
{
    while (vectors->bytes > bytes) {
        struct iovec *last = &vectors->at[vectors->count - 1];
        size_t excess = RUMOR_MIN(vectors->bytes - bytes, last->iov_len);
        last->iov_len -= excess;
        vectors->bytes -= excess;
        vectors->count -= last->iov_len == 0;
    }
}
