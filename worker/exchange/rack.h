/* The boxes of one fragment that is under way, and their journey along a round's edges.
 *
 * Fragments take turns in an exchange's racks, of which there are only enough for those under
 * way. Each member of a group moves its own slice, so that an edge carries one copy. */
#ifndef RUMOR_WORKER_EXCHANGE_RACK_H
#define RUMOR_WORKER_EXCHANGE_RACK_H

#include "worker/codec/codec.h"
#include "worker/exchange/buffers.h"

/* Goes with every snapshot. */
typedef struct {
    double weight;
    uint32_t step;
    uint32_t idle_rounds; /* since anything from a training node reached the sender */
    rumor_magnitude magnitude;
    uint32_t listens;
} rumor_snapshot_header;

typedef struct {
    void *data;   /* on the device */
    bool is_lent; /* by `flat` */
    void *staged; /* pinned: a GPU's own slice, for the background queue */
} rumor_box;

typedef struct {
    const rumor_kit *kit;
    uint32_t index;
    uint32_t siblings; /* how many racks there are */
    size_t box_bytes;
    rumor_box boxes[1 + RUMOR_MAX_INBOXES]; /* the outbox first */
    rumor_snapshot_header *sent;            /* pinned, since the device fills in the magnitude */
    rumor_snapshot_header received[RUMOR_MAX_INBOXES];
    rumor_transfer *transfers;
    rumor_ticket ticket;
    rumor_decoding decoding;
} rumor_rack;

/* What travels in a rack. */
typedef struct {
    const rumor_range *range;
    const Rumor__V1__OwnRound *edges;
    rumor_buffers *buffers; /* whose window goes along, or NULL */
} rumor_load;

/* `rack` is zeroed. Close it after a failure too, and only when the link has let go of it. */
rumor_status rumor_rack_open(rumor_rack *rack, const rumor_kit *kit, uint32_t index,
                             uint32_t siblings, size_t box_bytes, rumor_error *err);
void rumor_rack_close(rumor_rack *rack);
/* Make room for rounds of at most so many edges, of which so many come in. */
rumor_status rumor_rack_fit(rumor_rack *rack, size_t edges, size_t inboxes, rumor_error *err);

/* Send the outbox and `sent`, as the work now on `stream` leaves them, and receive the peers'. */
rumor_status rumor_rack_post(rumor_rack *rack, const rumor_load *load, void *stream,
                             rumor_error *err);
/* Whether this rank's own transfers have yet to end. */
bool rumor_rack_is_pending(const rumor_rack *rack);
/* Wait until the inboxes are whole. A group's members call it together. */
rumor_status rumor_rack_collect(rumor_rack *rack, const rumor_load *load, void *stream,
                                rumor_error *err);

#endif
