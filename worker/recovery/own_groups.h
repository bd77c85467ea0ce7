/* The end of what rumor_own_groups_gather has gathered. */
#ifndef RUMOR_WORKER_RECOVERY_OWN_GROUPS_H
#define RUMOR_WORKER_RECOVERY_OWN_GROUPS_H

#include "worker/recovery/recovery.h"

void rumor_own_groups_release(rumor_recovery *self);

#endif
