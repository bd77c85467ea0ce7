/* What the runtime of a declared model needs from a worker beyond rumor.h. */
#ifndef RUMOR_WORKER_SESSION_DECLARED_H
#define RUMOR_WORKER_SESSION_DECLARED_H

#include <rumor.h>
#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"
#include "worker/link/link.h"

/* The normalised job as it was at the join, without `model.ops`. */
const Rumor__V1__JobSpec *rumor_worker_spec(const rumor_worker *worker);

rumor_status rumor_worker_fetch_plan(rumor_worker *worker, uint32_t features, rumor_arena *arena,
                                     Rumor__V1__RankPlan **plan, rumor_error *err);

/* Transfers with ranks of the same replica, between rumor_worker_next and rumor_worker_step or in
 * the `evaluate` hook; see rumor_link_post. After RUMOR_INTERRUPTED no buffer is in use any more:
 * discard the step and call rumor_worker_next. */
rumor_status rumor_worker_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                               void *stream, rumor_ticket *ticket, rumor_error *err);
rumor_status rumor_worker_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err);
/* All ranks of the replica call it before they rely on what they have received, which on a GPU may
 * be wrong if one of them has aborted; see rumor_link_post_confirmed. */
rumor_status rumor_worker_confirm(rumor_worker *worker, void *stream, rumor_error *err);
/* All ranks of the replica call it in the same steps. If the coordinator has refused any of them,
 * they all save before the next step, so that their files make one checkpoint. */
rumor_status rumor_worker_pool_alarms(rumor_worker *worker, void *stream, rumor_error *err);

#endif
