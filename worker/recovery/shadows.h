/* The program's *shadows*: tensors that it derives from the weights, such as their moving average.
 * Such an average is linear, so the mean of the replicas' is that of their mean model. */
#ifndef RUMOR_WORKER_RECOVERY_SHADOWS_H
#define RUMOR_WORKER_RECOVERY_SHADOWS_H

#include "worker/exchange/kit.h"

/* Make them the same on all replicas, in place. `share` is this replica's part in their mean, and
 * the shares add up to 1. It overwrites the kit's `flat`. A try that is cut short leaves values
 * that are as good for the next. */
rumor_status rumor_shadows_level(const rumor_kit *kit, double share, void *stream,
                                 rumor_error *err);

#endif
