/* Feeding the state to workers that heal, between this worker's own steps. */
#ifndef RUMOR_WORKER_FEED_DONOR_H
#define RUMOR_WORKER_FEED_DONOR_H

#include "worker/feed/change.h"

typedef struct rumor_donor rumor_donor;

/* NULL when memory runs out. */
rumor_donor *rumor_donor_create(const rumor_kit *kit);
/* Accepts NULL. The link must have let go of all memory. */
void rumor_donor_destroy(rumor_donor *donor);

/* As an epoch is entered, before its copies: send the rest of the feeds whose recipients now mix,
 * and forget those and all that the epoch does not have. */
rumor_status rumor_donor_settle(rumor_donor *donor, uint32_t rank, void *stream, rumor_error *err);
/* The state has been replaced, so no change describes how it came about. */
void rumor_donor_note_gap(rumor_donor *donor);
/* After the copies: begin the epoch's feeds or go on with them. All together take at most
 * `window_bytes`. */
rumor_status rumor_donor_open(rumor_donor *donor, const rumor_state *state, uint32_t rank,
                              size_t window_bytes, void *stream, rumor_error *err);

/* Between steps: take the orders that have come. `has_work` says whether any is unanswered. */
rumor_status rumor_donor_listen(rumor_donor *donor, bool *has_work, rumor_error *err);
/* Then send as much as there is room for. */
rumor_status rumor_donor_feed(rumor_donor *donor, const rumor_state *state, void *stream,
                              rumor_error *err);

/* Whether a recipient has applied all that was sent to it and wants more, so that its link idles.
 */
bool rumor_donor_is_outrun(const rumor_donor *donor);
/* Sleep until an order comes, or for a moment. False, at once, if no frame is on its way. */
bool rumor_donor_await_order(rumor_donor *donor);

/* Whether any feed needs the changes. Accepts NULL. */
bool rumor_donor_is_followed(const rumor_donor *donor);
/* Pass on a change, or a part of it, after it has been committed and queued. The box is free again
 * on return. It waits for a recipient that has fallen a whole window behind, and
 * takes no notice of an epoch's end. Accepts NULL. */
rumor_status rumor_donor_forward(rumor_donor *donor, const rumor_change *change, bool is_last,
                                 void *stream, rumor_error *err);

#endif
