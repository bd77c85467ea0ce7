/* The rings come first in a region, and then their counters; see region.h. */
#include "worker/transport/shm/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    QUEUE_BYTES = 8 << 20, /* for a queue's rings to all peers together */
    COUNTERS_BYTES = RUMOR_QUEUES * sizeof(rumor_duct_counters),
    SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL,
};

static size_t region_bytes(size_t ring_bytes)
{
    return RUMOR_QUEUES * ring_bytes + COUNTERS_BYTES;
}

/* A data loader's forked children must not keep it alive. */
static bool map(rumor_region *region, int fd, size_t ring_bytes, int protection)
{
    void *start = mmap(NULL, region_bytes(ring_bytes), protection, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) {
        return false;
    }
    madvise(start, region_bytes(ring_bytes), MADV_DONTFORK);
    *region = (rumor_region){start, ring_bytes};
    return true;
}

int rumor_region_make(rumor_region *region, size_t peers)
{
    size_t ring_bytes = RUMOR_MOST_RING_BYTES;
    while (ring_bytes > RUMOR_LEAST_RING_BYTES && ring_bytes * peers > QUEUE_BYTES) {
        ring_bytes /= 2;
    }
    /* Writing the counters sets the size, and gives them memory. */
    static const uint8_t zeros[COUNTERS_BYTES];
    off_t counters_at = (off_t)(RUMOR_QUEUES * ring_bytes);
    int fd = memfd_create("rumor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && pwrite(fd, zeros, sizeof zeros, counters_at) == sizeof zeros &&
        fcntl(fd, F_ADD_SEALS, SEALS) == 0 && map(region, fd, ring_bytes, PROT_READ | PROT_WRITE)) {
        return fd;
    }
    if (fd >= 0) {
        close(fd);
    }
    return -1;
}

bool rumor_region_map(rumor_region *region, int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat file;
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(fd, &file) != 0) {
        return false;
    }
    for (size_t bytes = RUMOR_LEAST_RING_BYTES; bytes <= RUMOR_MOST_RING_BYTES; bytes *= 2) {
        if ((size_t)file.st_size == region_bytes(bytes)) {
            return map(region, fd, bytes, PROT_READ);
        }
    }
    return false;
}

void rumor_region_unmap(rumor_region *region)
{
    if (region->start) {
        munmap(region->start, region_bytes(region->ring_bytes));
    }
    *region = (rumor_region){0};
}

rumor_duct_side rumor_region_side(const rumor_region *region, rumor_queue_kind queue)
{
    rumor_duct_counters *counters = (void *)(region->start + RUMOR_QUEUES * region->ring_bytes);
    return (rumor_duct_side){&counters[queue], region->start + queue * region->ring_bytes,
                             region->ring_bytes};
}
