/* Chains: runs of operators that a rank computes without an exchange, and their connections. */
#ifndef RUMOR_COORDINATOR_PLAN_CHAINS_H
#define RUMOR_COORDINATOR_PLAN_CHAINS_H

#include "coordinator/plan/model.h"

/* The source, forward and loss chains, numbered so that each comes after those that it reads. */
typedef struct {
    uint32_t count;
    rumor_lists nodes; /* in the model's order */
    /* Of each one, its backward chain among the plan's chains, or RUMOR_NONE. */
    uint32_t *backward;
} rumor_chains;

/* Set each node's `chain`, and all of `out` but `backward`. */
rumor_status rumor_chains_merge(rumor_arena *scratch, rumor_model *model, rumor_chains *out,
                                rumor_error *err);

/* Put those chains into the plan, then the ones that training adds, and connect them all. */
rumor_status rumor_chains_describe(rumor_arena *arena, rumor_arena *scratch,
                                   const rumor_model *model, rumor_chains *chains,
                                   Rumor__V1__Plan *plan, rumor_error *err);

#endif
