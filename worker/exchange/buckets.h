/* The gradients that all sharers have in common, reduced a *bucket* at a time.
 *
 * Buckets are fixed ranges of the flat space, so the sums have the same bits whenever they are
 * sent. Every member posts the early ones one by one in the forecast's order, each when it can, and
 * at the step all others together. Nothing else may be posted between them, so the caller's own
 * collectives come before the first or after the last. */
#ifndef RUMOR_WORKER_EXCHANGE_BUCKETS_H
#define RUMOR_WORKER_EXCHANGE_BUCKETS_H

#include "worker/exchange/forecast.h"
#include "worker/exchange/kit.h"

typedef struct rumor_buckets rumor_buckets;

/* `range` starts the flat space, and may be empty. Destroy *out after a failure too. */
rumor_status rumor_buckets_create(const rumor_kit *kit, const rumor_range *range,
                                  rumor_buckets **out, rumor_error *err);
/* Accepts NULL. The link must have let go of its memory. */
void rumor_buckets_destroy(rumor_buckets *buckets);

uint32_t rumor_buckets_count(const rumor_buckets *buckets);
/* Whether any can go early. It is the same for all members. */
bool rumor_buckets_overlap(const rumor_buckets *buckets);
/* The wire that this team uses: the job's, unless the team is too large to list its members. */
const rumor_wire *rumor_buckets_wire(const rumor_buckets *buckets, const Rumor__V1__Team *team);
/* On a wire that rounds; see rumor_slices_box. */
const void *rumor_buckets_box(const rumor_buckets *buckets, size_t index);

/* Before the step, where they overlap. The first says whether the second has anything to do. */
bool rumor_buckets_announce(rumor_buckets *buckets, uint32_t tensor, void *gradient);
rumor_status rumor_buckets_advance(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                   void *stream, rumor_error *err);
rumor_status rumor_buckets_make_way(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                    void *stream, rumor_error *err);

/* At the step, in this order. Send what has not gone, and say what became of the rest. */
rumor_status rumor_buckets_send_rest(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                     bool is_idle, void *stream, rumor_findings *own,
                                     rumor_error *err);
/* For all that was sent. */
rumor_status rumor_buckets_wait(rumor_buckets *buckets, rumor_error *err);
/* Send again what changed on any member, if it `had_to`, and then wait again. */
rumor_status rumor_buckets_mend(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                const rumor_findings *agreed, bool is_idle, void *stream,
                                bool *had_to, rumor_error *err);
/* Leave the sums in `flat`, and get ready for the next step. */
rumor_status rumor_buckets_conclude(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                    const rumor_findings *agreed, void *stream, rumor_error *err);

/* After a step's first sums, for more: send the buckets of the tensors with present[i] > 0, wait as
 * above, and leave the sums in `flat`. */
rumor_status rumor_buckets_send_present(rumor_buckets *buckets, const Rumor__V1__Team *team,
                                        const double *present, bool is_idle, void *stream,
                                        rumor_error *err);
rumor_status rumor_buckets_unpack(rumor_buckets *buckets, const Rumor__V1__Team *team, void *stream,
                                  rumor_error *err);

#endif
