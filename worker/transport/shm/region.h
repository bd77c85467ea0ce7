/* The memory that one worker writes and one peer reads: a duct's side for each queue. It is a
 * memfd, so it needs no /dev/shm and leaves no file. */
#ifndef RUMOR_WORKER_TRANSPORT_SHM_REGION_H
#define RUMOR_WORKER_TRANSPORT_SHM_REGION_H

#include "worker/transport/shm/duct.h"

enum { RUMOR_MOST_RING_BYTES = 1 << 20 };

/* Zero is none. */
typedef struct {
    uint8_t *start;
    size_t ring_bytes;
} rumor_region;

/* For a worker with so many peers on its machine. Returns the file for the peer to map, which the
 * caller closes, or -1. */
int rumor_region_make(rumor_region *region, size_t peers);
/* For reading. It refuses a file that could shrink under the reader, or has an odd size. */
bool rumor_region_map(rumor_region *region, int fd);
void rumor_region_unmap(rumor_region *region);

rumor_duct_side rumor_region_side(const rumor_region *region, rumor_queue_kind queue);

#endif
