/* What tells one declared model's training from another's, apart from its graph. */
#ifndef RUMOR_WORKER_RUNTIME_IDENTITY_H
#define RUMOR_WORKER_RUNTIME_IDENTITY_H

#include "worker/runtime/data.h"
#include "worker/session/declared.h"

/* The seed, and whatever this rank has loaded of the training data: its values, not its path. */
rumor_status rumor_identity_declare(rumor_worker *worker, const Rumor__V1__JobSpec *spec,
                                    const rumor_dataset *train, rumor_error *err);

#endif
