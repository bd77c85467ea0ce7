/* A job's normalised spec with its plan. It never changes once made, so clerks and answers share it
 * instead of copying what may be megabytes. Only the loop counts the references. */
#ifndef RUMOR_COORDINATOR_SERVICE_BLUEPRINT_H
#define RUMOR_COORDINATOR_SERVICE_BLUEPRINT_H

#include "coordinator/plan/facts.h"
#include "coordinator/service/service.h"

typedef struct {
    size_t references;
    rumor_arena arena;
    rumor_arena plan_arena; /* for `plan` and `graph` */
    Rumor__V1__JobSpec *spec;
    size_t spec_bytes;
    Rumor__V1__Plan *plan;   /* may be NULL in a job that was reloaded or has ended */
    rumor_graph_facts graph; /* with the plan of a declared model */
} rumor_blueprint;

/* What to make a blueprint of. */
typedef struct {
    const Rumor__V1__JobSpec *spec;
    bool is_new; /* the spec is as someone wrote it, and not yet normalised */
    const Rumor__V1__UpdateJobRequest *changes; /* or NULL */
    uint32_t features;                          /* replaces data.features unless 0 */
} rumor_proposal;

/* These give the caller one reference, and any thread may call them. One that does not fit in the
 * budget is RUMOR_EXHAUSTED. */
rumor_status rumor_blueprint_plan(const rumor_proposal *proposal, rumor_budget *budget,
                                  rumor_blueprint **out, rumor_error *err);
/* Unplanned, from a stored spec. It counts against the budget, but always fits. */
rumor_status rumor_blueprint_restore(const Rumor__V1__JobSpec *spec, rumor_budget *budget,
                                     rumor_blueprint **out, rumor_error *err);

/* Free the plan, unless someone besides the caller has a reference. */
void rumor_blueprint_drop_plan(rumor_blueprint *blueprint);

rumor_blueprint *rumor_blueprint_share(rumor_blueprint *blueprint);
/* Accepts NULL. */
void rumor_blueprint_release(rumor_blueprint *blueprint);
/* Keep it until the call is released. */
rumor_status rumor_blueprint_lend(rumor_blueprint *blueprint, rumor_call *call);

#endif
