/* One rank's view of the backward pass: when a bucket's gradients seem final, and whether they then
 * stayed so.
 *
 * A gradient seems final once it has been announced as often as in the last steps, which covers
 * accumulation and weights that get none. That is only a guess, so the bytes that a gather would
 * read are fingerprinted then, and again at the step. No version counter sees every edit. */
#ifndef RUMOR_WORKER_EXCHANGE_WATCH_H
#define RUMOR_WORKER_EXCHANGE_WATCH_H

#include "worker/exchange/forecast.h"
#include "worker/exchange/kit.h"

typedef struct rumor_watch rumor_watch;

/* The buckets outlive it. Destroy *out after a failure too. */
rumor_status rumor_watch_create(const rumor_kit *kit, const rumor_range *buckets, uint32_t count,
                                rumor_watch **out, rumor_error *err);
/* Accepts NULL. */
void rumor_watch_destroy(rumor_watch *watch);

/* For the next step. It learns from the last one if that `was_whole`. */
void rumor_watch_restart(rumor_watch *watch, bool was_whole);

void rumor_watch_announce(rumor_watch *watch, uint32_t tensor, void *gradient);
/* The caller makes a collective of its own. Returns how many it has made before in this step. */
uint32_t rumor_watch_count_collective(rumor_watch *watch);
/* The buckets that seem final and are not marked. None before so many `collectives`. */
rumor_bucket_set rumor_watch_due(const rumor_watch *watch, uint32_t collectives);

/* Bind the announced gradients and no others, and then those that were bound before again. */
rumor_status rumor_watch_bind(rumor_watch *watch, rumor_error *err);
rumor_status rumor_watch_unbind(rumor_watch *watch, rumor_error *err);

/* Note what these buckets hold as announced, unless they are marked already. */
rumor_status rumor_watch_mark(rumor_watch *watch, rumor_bucket_set buckets, void *stream,
                              rumor_error *err);
/* At the step: compare the marked ones with what is bound. It waits for the stream if there are
 * any. */
rumor_status rumor_watch_report(rumor_watch *watch, bool is_idle, void *stream, rumor_findings *out,
                                rumor_error *err);

#endif
