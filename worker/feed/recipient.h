/* Healing from the feeds of several donors at once. Pieces are written in place as they come. */
#ifndef RUMOR_WORKER_FEED_RECIPIENT_H
#define RUMOR_WORKER_FEED_RECIPIENT_H

#include "worker/feed/change.h"
#include "worker/state/extras.h"

typedef struct rumor_recipient rumor_recipient;

/* NULL when memory runs out. */
rumor_recipient *rumor_recipient_create(const rumor_kit *kit);
/* Accepts NULL. The link must have let go of all memory. */
void rumor_recipient_destroy(rumor_recipient *recipient);

typedef struct {
    uint32_t rank;
    unsigned layers; /* a bit for each */
    bool needs_extras;
} rumor_needs;

/* Take up the feeds that the channel's epoch has for this worker. What has come so far is kept. */
rumor_status rumor_recipient_open(rumor_recipient *recipient, const rumor_state *state,
                                  rumor_needs needs, rumor_error *err);
/* In an epoch with no more feeds for it: forget all, and give back the memory. */
void rumor_recipient_close(rumor_recipient *recipient);
/* What has come is no longer in the tensors. Nothing more is taken before the next epoch. */
void rumor_recipient_forget(rumor_recipient *recipient);

/* Apply what has come, and order more. `awaited` gets a ticket that is worth sleeping on. */
rumor_status rumor_recipient_advance(rumor_recipient *recipient, rumor_ticket *awaited,
                                     void *stream, rumor_error *err);

typedef struct {
    bool is_whole; /* all that it needs has come, and for a remainder, all that was on its way */
    bool has_frames_on_way;
    uint64_t bytes, come_bytes;
    uint64_t frames;    /* ever */
    int32_t awaited;    /* a donor that owes it something, or RUMOR_NO_RANK */
    rumor_offer *offer; /* with `extras`, once they have come; else NULL */
    rumor_spool *extras;
} rumor_delivery;

rumor_delivery rumor_recipient_look(rumor_recipient *recipient);
/* While it is busy its donors wait for nothing, and let its pieces go stale instead. The delivery
 * is whole once they have been told, and afterwards once all has been caught up. */
void rumor_recipient_set_busy(rumor_recipient *recipient, bool is_busy);
/* Once the offer has been accepted. */
void rumor_recipient_drop_extras(rumor_recipient *recipient);

#endif
