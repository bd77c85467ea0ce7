/* Which launcher has which of a job's ranks. Nothing of it is stored, since launchers repeat what
 * they hold. No I/O and no clock. */
#ifndef RUMOR_COORDINATOR_LAUNCH_CLAIMS_H
#define RUMOR_COORDINATOR_LAUNCH_CLAIMS_H

#include <rumor/v1/coordinator.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

enum { RUMOR_MASTER_ADDRESS_SIZE = 64 };

/* All zeros at first. */
typedef struct {
    struct rumor_claim *by_rank;
    uint32_t capacity;
    /* When the job was loaded, or 0. Launchers have then yet to say what they hold. */
    int64_t restored_ms;
    char master_address[RUMOR_MASTER_ADDRESS_SIZE];
    uint32_t master_port;
} rumor_claims;

void rumor_claims_free(rumor_claims *claims);

/* Fills all of the response but `job` and `job_id`. `members` is as ListWorkers gives it. */
rumor_status rumor_claims_renew(rumor_claims *claims, const Rumor__V1__JobSpec *spec,
                                const Rumor__V1__ListWorkersResponse *members,
                                const Rumor__V1__EnlistRequest *request, int64_t now_ms,
                                rumor_arena *arena, Rumor__V1__EnlistResponse *response,
                                rumor_error *err);

#endif
