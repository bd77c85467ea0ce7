/* This worker, as checkpoint files know it. */
#ifndef RUMOR_WORKER_RECOVERY_ORIGIN_H
#define RUMOR_WORKER_RECOVERY_ORIGIN_H

#include "worker/recovery/internal.h"

/* With the outer rule of the method that is in force. */
static inline rumor_origin rumor_recovery_origin(const rumor_recovery *self)
{
    const rumor_kit *kit = self->kit;
    rumor_origin origin = *self->origin;
    origin.is_in_lock_step = kit->sync->traits->lock_step;
    origin.listens = rumor_exchange_get_state(self->exchange).listens;
    if (rumor_engine_anchor(kit->optimizer)) {
        const char *shared = kit->sync->outer.nesterov ? "nesterov" : "slowmo";
        origin.outer = kit->sync->shares_anchor ? shared : "local";
    }
    return origin;
}

#endif
