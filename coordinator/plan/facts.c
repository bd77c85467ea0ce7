#include "coordinator/plan/facts.h"

#include <stdlib.h>
#include <string.h>

static char *describe(rumor_arena *arena, const Rumor__V1__PlannedOperator *op)
{
    /* An operator has one input or two. */
    const char *comma = op->n_inputs > 1 ? ", " : "";
    const char *second = op->n_inputs > 1 ? op->inputs[1] : "";
    return op->features
               ? rumor_arena_printf(arena, "%s(%s%s%s) with %u features", op->kind, op->inputs[0],
                                    comma, second, op->features)
               : rumor_arena_printf(arena, "%s(%s%s%s)", op->kind, op->inputs[0], comma, second);
}

static int by_name(const void *left, const void *right)
{
    return strcmp((*(Rumor__V1__Fact *const *)left)->name,
                  (*(Rumor__V1__Fact *const *)right)->name);
}

rumor_status rumor_plan_facts(rumor_arena *arena, const Rumor__V1__Plan *plan,
                              rumor_graph_facts *out, rumor_error *err)
{
    size_t count = 1 + plan->n_operators;
    Rumor__V1__Fact **facts = rumor_message_array(arena, &rumor__v1__fact__descriptor, count);
    for (size_t i = 0; facts && i < count; i++) {
        const Rumor__V1__PlannedOperator *op = i > 0 ? plan->operators[i - 1] : NULL;
        facts[i]->name =
            op ? rumor_arena_printf(arena, "operator '%s'", op->name) : "the number of operators";
        facts[i]->value =
            op ? describe(arena, op) : rumor_arena_printf(arena, "%zu", plan->n_operators);
        if (!facts[i]->name || !facts[i]->value) {
            facts = NULL;
        }
    }
    if (!facts) {
        return rumor_fail_memory(err, "the model's description");
    }
    qsort((void *)(facts + 1), count - 1, sizeof(void *), by_name);
    *out = (rumor_graph_facts){facts, count};
    return RUMOR_OK;
}
