/* A plan as JSON. A very large one would be too much for a browser, and is abridged:
 * first the ranks' instructions and buffers go, then the tasks and chains. */
#include "proto/json.h"

#include <string.h>

#include "coordinator/plan/plan.h"

enum { MOST_MESSAGES = 150000 };

static size_t count_outline(const Rumor__V1__Plan *plan)
{
    size_t count = plan->n_chains + plan->n_connections;
    for (size_t i = 0; i < plan->n_ranks; i++) {
        count += plan->ranks[i]->n_tasks;
    }
    return count;
}

static size_t count_details(const Rumor__V1__RankPlan *rank)
{
    size_t count = rank->n_weights + rank->n_buffers + rank->n_schedule;
    for (size_t i = 0; i < rank->n_tasks; i++) {
        count += rank->tasks[i]->n_instructions + rank->tasks[i]->n_transfers;
    }
    for (size_t i = 0; i < rank->n_routes; i++) {
        count += rank->routes[i]->n_transfers;
    }
    for (size_t i = 0; i < rank->n_schedule; i++) {
        count += rank->schedule[i]->n_handovers;
    }
    return count;
}

static bool abridge_rank(rumor_arena *arena, const Rumor__V1__RankPlan *whole, bool keeps_tasks,
                         Rumor__V1__RankPlan *rank)
{
    *rank = *whole;
    rank->n_weights = rank->n_buffers = rank->n_routes = 0;
    rank->n_schedule = rank->n_evaluation = rank->n_record = 0;
    rank->n_tasks = keeps_tasks ? whole->n_tasks : 0;
    rank->tasks = rumor_message_array(arena, &rumor__v1__task__descriptor, rank->n_tasks);
    for (size_t i = 0; rank->tasks && i < rank->n_tasks; i++) {
        *rank->tasks[i] = *whole->tasks[i];
        rank->tasks[i]->n_instructions = rank->tasks[i]->n_transfers = 0;
    }
    return rank->tasks != NULL;
}

/* `plan` starts as a copy of the whole one, and keeps sharing what is not cut. */
static bool abridge(rumor_arena *arena, Rumor__V1__Plan *plan)
{
    bool keeps_tasks = count_outline(plan) <= MOST_MESSAGES;
    Rumor__V1__RankPlan **ranks =
        rumor_message_array(arena, &rumor__v1__rank_plan__descriptor, plan->n_ranks);
    char **warnings = RUMOR_NEW(arena, char *, plan->n_warnings + 1);
    if (!ranks || !warnings) {
        return false;
    }
    for (size_t i = 0; i < plan->n_ranks; i++) {
        if (!abridge_rank(arena, plan->ranks[i], keeps_tasks, ranks[i])) {
            return false;
        }
    }
    plan->ranks = ranks;
    if (!keeps_tasks) {
        plan->n_chains = plan->n_connections = 0;
    }
    if (plan->n_warnings > 0) {
        memcpy(warnings, plan->warnings, plan->n_warnings * sizeof *warnings);
    }
    plan->warnings = warnings;
    warnings[plan->n_warnings++] =
        keeps_tasks ? "this plan is too large to show in full: the ranks' weights, buffers, "
                      "instructions, transfers and schedules are left out"
                    : "this plan is too large to show in full: it has only the operators and each "
                      "rank's memory and traffic";
    return true;
}

bool rumor_plan_write_json(const Rumor__V1__Plan *plan, bool indented, FILE *out)
{
    size_t count = count_outline(plan);
    for (size_t i = 0; i < plan->n_ranks; i++) {
        count += count_details(plan->ranks[i]);
    }
    rumor_arena arena = {0};
    Rumor__V1__Plan shown = *plan;
    bool is_ready = count <= MOST_MESSAGES || abridge(&arena, &shown);
    bool done = is_ready && rumor_json_stream(&shown, indented, out);
    rumor_arena_free(&arena);
    return done;
}
