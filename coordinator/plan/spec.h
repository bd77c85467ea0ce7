/* Turning a job as written into one that the rest of the program can trust. */
#ifndef RUMOR_COORDINATOR_PLAN_SPEC_H
#define RUMOR_COORDINATOR_PLAN_SPEC_H

#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

enum {
    RUMOR_MAX_WORKERS = 1 << 16,
    RUMOR_MAX_NAME_LENGTH = 63,
    RUMOR_MAX_JOB_OPERATORS = 100000,
    RUMOR_MAX_IN_EDGES = 128, /* of one node in one round */
    RUMOR_MOST_FRAGMENTS = 1024,
};

/* The default of launch.kubernetes.stopSeconds. A large model takes minutes to save. */
enum { RUMOR_POD_STOP_SECONDS = 600 };
/* The home of the user that a restricted pod is given. */
#define RUMOR_POD_HOME "/run/rumor/home"

/* The `sync.algorithm` that is no method, but chooses one. Its normalised sync has only a group. */
#define RUMOR_AUTO "auto"
bool rumor_sync_is_auto(const Rumor__V1__SyncSpec *sync);

/* How many replicas each machine of so many ranks holds, if all hold the same number; else 1. */
uint32_t rumor_spec_replicas_together(const Rumor__V1__JobSpec *spec, uint32_t ranks);

/* How often the job sets a variable by name, in `env` and from `secrets`. */
size_t rumor_spec_count_variable(const Rumor__V1__KubernetesSpec *pod, const char *name);

/* Fill in every default, in place, and refuse what cannot work: RUMOR_INVALID starts with the
 * field's path. Idempotent. It leaves the operator graph to rumor_plan_create. */
rumor_status rumor_spec_normalize(rumor_arena *arena, Rumor__V1__JobSpec *spec, rumor_error *err);

/* A normalised copy of a normalised job with the changes applied. A job that only changes size
 * keeps its topology even if that no longer fits, so do not normalise the result again. */
rumor_status rumor_spec_update(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                               const Rumor__V1__UpdateJobRequest *changes, Rumor__V1__JobSpec **out,
                               rumor_error *err);

#endif
