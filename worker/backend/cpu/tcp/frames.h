/* One direction of a connection: posted transfers as a stream of frames. No I/O.
 *
 * A frame is the transfer's size and its number on the connection, as two little-endian 64-bit
 * words, and then its bytes. They go straight from and into the caller's buffers. The receiver
 * knows which header to expect, so no number from the wire is ever used as a size. */
#ifndef RUMOR_WORKER_BACKEND_CPU_TCP_FRAMES_H
#define RUMOR_WORKER_BACKEND_CPU_TCP_FRAMES_H

#include <sys/uio.h>

#include "worker/link/transport.h"

/* Zero is a new connection's. */
typedef struct {
    rumor_operation *first, *last;
    size_t moved;      /* of the first frame, header included */
    uint64_t finished; /* frames so far */
    uint64_t posted;
} rumor_frames;

void rumor_frames_push(rumor_frames *frames, rumor_operation *operation);

/* Describe where the next bytes come from or go to. Returns the number of vectors. */
size_t rumor_frames_next(const rumor_frames *frames, struct iovec *vectors, size_t capacity,
                         size_t *bytes);

/* So many of those bytes have moved. Marks finished transfers done, and checks received headers. */
rumor_status rumor_frames_advance(rumor_frames *frames, size_t bytes, rumor_error *err);

#endif
