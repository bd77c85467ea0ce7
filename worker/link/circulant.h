/* A collective as hops of sends and receives on the circulant graph of common/team.h.
 *
 * Each part is split into one block a member. A reduce-scatter leaves member i with the sum of
 * block i, and the same hops backwards hand it to everyone. Since one member makes each sum, in a
 * fixed order, all get the same bits. */
#ifndef RUMOR_WORKER_LINK_CIRCULANT_H
#define RUMOR_WORKER_LINK_CIRCULANT_H

#include "common/team.h"
#include "worker/backend/scratch.h"
#include "worker/transport/transport.h"

/* A run of blocks may wrap around, so each part sends up to two extents and receives up to two. */
enum { RUMOR_MAX_HOP_OPERATIONS = 4 * RUMOR_MAX_PARTS };

typedef struct {
    rumor_collective collective;
    uint32_t size, index, levels;
    uint32_t skips[RUMOR_MAX_SKIPS], ahead[RUMOR_MAX_SKIPS], behind[RUMOR_MAX_SKIPS];
    char *landing[RUMOR_MAX_PARTS]; /* where each part's addends arrive */
} rumor_circulant;

/* What one collective at a time works with. */
typedef struct {
    rumor_device device, host;
    void *stream; /* made at first use */
    rumor_scratch on_device, on_host;
} rumor_workspace;

rumor_status rumor_workspace_init(rumor_workspace *workspace, const rumor_device *device,
                                  rumor_error *err);
/* Make its stream, unless it has one. */
rumor_status rumor_workspace_open(rumor_workspace *workspace, rumor_error *err);
void rumor_workspace_free(rumor_workspace *workspace);

rumor_status rumor_circulant_init(rumor_circulant *circulant, const Rumor__V1__Team *team,
                                  const rumor_collective *collective, rumor_error *err);
uint32_t rumor_circulant_hops(const rumor_circulant *circulant);

/* Call once, before the first hop. */
rumor_status rumor_circulant_place(rumor_circulant *circulant, rumor_workspace *workspace,
                                   rumor_error *err);
/* Write a hop's transfers and return how many there are. */
size_t rumor_circulant_transfers(const rumor_circulant *circulant, uint32_t hop,
                                 rumor_operation out[RUMOR_MAX_HOP_OPERATIONS]);
/* Fold in what arrived in a hop. */
rumor_status rumor_circulant_combine(const rumor_circulant *circulant, uint32_t hop,
                                     rumor_workspace *workspace, rumor_error *err);

/* Empty transfers. After all levels, a member has heard that every other began the first. */
size_t rumor_circulant_barrier(const rumor_circulant *circulant, uint32_t level,
                               rumor_operation out[2]);

/* For the books, when a backend runs the collective itself: a send and a receive with the bytes
 * that a ring would move. Returns how many were written. */
size_t rumor_circulant_as_ring(const rumor_circulant *circulant, rumor_operation out[2]);

#endif
