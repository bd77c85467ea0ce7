/* Sums of gradients on a wire that rounds. Each member sends every slice of a bucket straight to
 * its owner, who adds them up in fp32, rounds the mean once and sends it to all. So every member
 * ends with the same bytes, and a value is rounded twice however large the team. */
#ifndef RUMOR_WORKER_EXCHANGE_SLICES_H
#define RUMOR_WORKER_EXCHANGE_SLICES_H

#include "worker/exchange/forecast.h"
#include "worker/exchange/kit.h"

typedef struct rumor_slices rumor_slices;

/* The buckets make up the start of the flat space, and outlive it. Destroy *out after a failure
 * too. */
rumor_status rumor_slices_create(const rumor_kit *kit, const rumor_range *buckets, uint32_t count,
                                 rumor_slices **out, rumor_error *err);
/* Accepts NULL. The link must have let go of its memory. */
void rumor_slices_destroy(rumor_slices *slices);

/* Where the value at this flat index, a multiple of RUMOR_FLAT_ALIGNMENT, is on the wire: first
 * this member's, and then the team's mean. */
void *rumor_slices_box(const rumor_slices *slices, size_t index);

/* Round this member's gradients of a bucket into the box. */
rumor_status rumor_slices_gather(rumor_slices *slices, const Rumor__V1__Team *team, uint32_t bucket,
                                 bool is_idle, void *stream, rumor_error *err);
/* Queue both ways, for a team that lists its members. The second ticket is the last to be done. On
 * a GPU the result counts only after a confirmed posting with all members. */
rumor_status rumor_slices_post(rumor_slices *slices, const Rumor__V1__Team *team,
                               rumor_bucket_set buckets, void *stream, rumor_ticket tickets[2],
                               rumor_error *err);
/* Write the team's sums to `flat`. */
rumor_status rumor_slices_unpack(rumor_slices *slices, const Rumor__V1__Team *team, void *stream,
                                 rumor_error *err);

#endif
