#include "coordinator/service/blueprint.h"

#include <stdlib.h>

#include "coordinator/plan/plan.h"
#include "coordinator/plan/spec.h"

struct rumor_loan {
    rumor_blueprint *blueprint;
    struct rumor_loan *next;
};

static rumor_status fill(rumor_blueprint *blueprint, const rumor_proposal *proposal,
                         rumor_error *err)
{
    rumor_arena *arena = &blueprint->arena;
    if (proposal->changes) {
        RUMOR_TRY(
            rumor_spec_update(arena, proposal->spec, proposal->changes, &blueprint->spec, err));
    } else {
        blueprint->spec = rumor_message_copy(arena, proposal->spec);
        if (!blueprint->spec) {
            return rumor_fail_memory(err, "a job");
        }
        if (proposal->features) {
            blueprint->spec->data->features = proposal->features;
        }
    }
    if (proposal->is_new) {
        RUMOR_TRY(rumor_spec_normalize(arena, blueprint->spec, err));
    }
    blueprint->spec_bytes = rumor__v1__job_spec__get_packed_size(blueprint->spec);
    return RUMOR_OK;
}

static rumor_status make(const rumor_proposal *proposal, bool planned, rumor_budget *budget,
                         rumor_blueprint **out, rumor_error *err)
{
    *out = NULL;
    rumor_blueprint *blueprint = calloc(1, sizeof *blueprint);
    if (!blueprint) {
        return rumor_fail_memory(err, "a job");
    }
    blueprint->references = 1;
    blueprint->arena = blueprint->plan_arena =
        (rumor_arena){.budget = budget, .overdraws = !planned};
    rumor_status status = fill(blueprint, proposal, err);
    if (status == RUMOR_OK && planned) {
        status = rumor_plan_create(&blueprint->plan_arena, blueprint->spec, &blueprint->plan, err);
    }
    if (status == RUMOR_OK && planned && blueprint->spec->model) {
        status = rumor_plan_facts(&blueprint->plan_arena, blueprint->plan, &blueprint->graph, err);
    }
    if (blueprint->arena.refusal || blueprint->plan_arena.refusal) {
        status = rumor_fail(err, RUMOR_EXHAUSTED,
                            "the plan does not fit in the %zu MiB that the coordinator has for all "
                            "jobs and plans; try again, delete a large job, or raise --plan-mib",
                            budget->limit_bytes >> 20);
    }
    if (status != RUMOR_OK) {
        rumor_blueprint_release(blueprint);
        return status;
    }
    *out = blueprint;
    return RUMOR_OK;
}

rumor_status rumor_blueprint_plan(const rumor_proposal *proposal, rumor_budget *budget,
                                  rumor_blueprint **out, rumor_error *err)
{
    return make(proposal, true, budget, out, err);
}

rumor_status rumor_blueprint_restore(const Rumor__V1__JobSpec *spec, rumor_budget *budget,
                                     rumor_blueprint **out, rumor_error *err)
{
    return make(&(rumor_proposal){.spec = spec}, false, budget, out, err);
}

void rumor_blueprint_drop_plan(rumor_blueprint *blueprint)
{
    if (blueprint->references == 1) {
        rumor_arena_free(&blueprint->plan_arena);
        blueprint->plan = NULL;
        blueprint->graph = (rumor_graph_facts){0};
    }
}

rumor_blueprint *rumor_blueprint_share(rumor_blueprint *blueprint)
{
    blueprint->references++;
    return blueprint;
}

void rumor_blueprint_release(rumor_blueprint *blueprint)
{
    if (blueprint && --blueprint->references == 0) {
        rumor_arena_free(&blueprint->plan_arena);
        rumor_arena_free(&blueprint->arena);
        free(blueprint);
    }
}

rumor_status rumor_blueprint_lend(rumor_blueprint *blueprint, rumor_call *call)
{
    struct rumor_loan *loan = RUMOR_NEW(&call->arena, struct rumor_loan, 1);
    if (!loan) {
        return rumor_fail_memory(&call->err, "an answer");
    }
    *loan = (struct rumor_loan){rumor_blueprint_share(blueprint), call->loans};
    call->loans = loan;
    return RUMOR_OK;
}

void rumor_call_release(rumor_call *call)
{
    for (; call->loans; call->loans = call->loans->next) {
        rumor_blueprint_release(call->loans->blueprint);
    }
    rumor_arena_free(&call->arena);
}
