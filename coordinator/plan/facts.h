/* A declared model in words that checkpoints record and refusals quote. */
#ifndef RUMOR_COORDINATOR_PLAN_FACTS_H
#define RUMOR_COORDINATOR_PLAN_FACTS_H

#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct {
    Rumor__V1__Fact **facts;
    size_t count;
} rumor_graph_facts;

/* They depend neither on the grid nor on the order in which the operators were declared. Stored
 * checkpoints are compared with them, so their wording must not change. */
rumor_status rumor_plan_facts(rumor_arena *arena, const Rumor__V1__Plan *plan,
                              rumor_graph_facts *out, rumor_error *err);

#endif
