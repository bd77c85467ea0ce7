/* A plan for people to read. Long lists are cut short. */
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/amounts.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/plan.h"

enum { MOST_ROWS = 200, MOST_NAMES = 8, MOST_DETAILED_RANKS = 16, MOST_TURNS = 24 };

static void write_omitted(size_t count, size_t limit, const char *before, const char *after,
                          FILE *out)
{
    if (count > limit) {
        fprintf(out, "%sand %zu more%s", before, count - limit, after);
    }
}

static void write_names(char *const *names, size_t count, FILE *out)
{
    for (size_t i = 0; i < RUMOR_MIN(count, MOST_NAMES); i++) {
        fprintf(out, "%s%s", i ? ", " : "", names[i]);
    }
    write_omitted(count, MOST_NAMES, " ", "", out);
    fputc('\n', out);
}

static void write_sync(const Rumor__V1__Plan *plan, FILE *out)
{
    const Rumor__V1__SyncTraffic *each = plan->bytes_per_parameter;
    char words[RUMOR_CHOICE_TEXT_BYTES];
    rumor_sync_in_words(plan->sync, words);
    fprintf(out, "\nBytes sent a step%s%s\n", plan->automatic ? " under " : "",
            plan->automatic ? words : "");
    fprintf(out, "  by a node to other nodes         %5.3g a parameter", each->between_nodes);
    if (plan->n_ranks > 0) {
        fprintf(out, ", %s", rumor_in_bytes(plan->node_bytes).text);
    }
    if (each->within_group > 0) {
        fprintf(out, "\n  by a replica within its group    %5.3g a parameter", each->within_group);
    }
    fprintf(out, "\n  by a replica under all-reduce    %5.3g a parameter", each->allreduce);
    if (plan->n_ranks > 0) {
        fprintf(out, ", %s", rumor_in_bytes(plan->allreduce_bytes).text);
    }
    fputc('\n', out);
}

static void write_rival(const Rumor__V1__SyncForecast *rival, const char *note, FILE *out)
{
    char words[RUMOR_CHOICE_TEXT_BYTES];
    rumor_sync_in_words(rival->sync, words);
    fprintf(out, "  %8s  %12.2f  %7.3g  %6.3g  %s%s\n", rumor_in_seconds(rival->step_seconds).text,
            rival->steps_needed, rival->sent_bytes, rival->memory_bytes, note, words);
}

static void write_forecast(const Rumor__V1__Forecast *forecast, FILE *out)
{
    char words[RUMOR_CHOICE_TEXT_BYTES];
    rumor_sync_in_words(forecast->choice->sync, words);
    fprintf(out, "\n`auto` would choose %s\n  Expected time a step: %s\n  Why: %s\n", words,
            rumor_in_seconds(forecast->choice->step_seconds).text, forecast->reason);
    fputs("\nEach method at its best, with bytes sent a step and bytes of memory for a parameter\n"
          "    a step  steps needed     sent  memory  sync\n",
          out);
    for (size_t i = 0; i < forecast->n_rivals; i++) {
        write_rival(forecast->rivals[i], "", out);
    }
    if (forecast->own) {
        write_rival(forecast->own, "the job's own: ", out);
    }
}

static void write_optimizer(const Rumor__V1__OptimizerPlan *optimizer, FILE *out)
{
    fprintf(out, "\nOptimizer %s, with %u bytes of state a parameter\n  stages:", optimizer->kind,
            optimizer->state_bytes);
    for (size_t i = 0; i < optimizer->n_stages; i++) {
        const Rumor__V1__OptimizerStage *stage = optimizer->stages[i];
        fprintf(out, "%s %s", i ? "," : "", stage->kind);
        if (*stage->slot) {
            fprintf(out, " (%s)", stage->slot);
        }
    }
    fputc('\n', out);
    for (size_t i = 0; i < optimizer->n_passes; i++) {
        const Rumor__V1__OptimizerPass *pass = optimizer->passes[i];
        fprintf(out, "  pass %s, %u a step, moves %u bytes a parameter:", pass->name, pass->runs,
                pass->bytes);
        for (size_t j = 0; j < pass->n_stages; j++) {
            fprintf(out, "%s %s", j ? "," : "", pass->stages[j]);
        }
        fputc('\n', out);
    }
}

static void write_operators(const Rumor__V1__Plan *plan, FILE *out)
{
    size_t shown = RUMOR_MIN(plan->n_operators, MOST_ROWS);
    int width = (int)strlen("name");
    for (size_t i = 0; i < shown; i++) {
        width = RUMOR_MAX(width, (int)strlen(plan->operators[i]->name));
    }
    fprintf(out,
            "\nOperators\n  %-*s  kind           features  parameters  stage  parallel  inputs\n",
            width, "name");
    for (size_t i = 0; i < shown; i++) {
        const Rumor__V1__PlannedOperator *op = plan->operators[i];
        fprintf(out, "  %-*s  %-13s  %8.0u  %10.0f  %5u  %-8s  ", width, op->name, op->kind,
                op->features, op->parameters, op->stage, op->parallel);
        write_names(op->inputs, op->n_inputs, out);
    }
    write_omitted(plan->n_operators, MOST_ROWS, "  ", "\n", out);
}

static void write_chains(const Rumor__V1__Plan *plan, FILE *out)
{
    fputs("\nChains\n    id  kind                 stage  parallel  operators\n", out);
    for (size_t i = 0; i < RUMOR_MIN(plan->n_chains, MOST_ROWS); i++) {
        const Rumor__V1__Chain *chain = plan->chains[i];
        fprintf(out, "  %4u  %-19s  %5u  %-8s  ", chain->id, chain->kind, chain->stage,
                chain->parallel);
        write_names(chain->operators, chain->n_operators, out);
    }
    write_omitted(plan->n_chains, MOST_ROWS, "  ", "\n", out);

    fputs("\nBoxing\n  from    to  combine          hand out        tensors\n", out);
    size_t count = 0;
    for (size_t i = 0; i < plan->n_connections; i++) {
        const Rumor__V1__Connection *connection = plan->connections[i];
        if (*connection->combine && ++count <= MOST_ROWS) {
            bool backward = strcmp(connection->kind, "backward-boxing") == 0;
            fprintf(out, "  %4u  %4u  %-15s  %-14s  %s", connection->src, connection->dst,
                    connection->combine, connection->distribute, backward ? "gradient of " : "");
            write_names(connection->tensors, connection->n_tensors, out);
        }
    }
    write_omitted(count, MOST_ROWS, "  ", "\n", out);
}

static void write_costs(const Rumor__V1__Plan *plan, FILE *out)
{
    size_t shown = RUMOR_MIN(plan->n_ranks, MOST_ROWS);
    fputs("\nMemory of each rank of the first replica\n"
          "  rank  stage  model    weights  gradients  optimizer  activations       sync      "
          "total\n",
          out);
    for (size_t i = 0; i < shown; i++) {
        const Rumor__V1__RankPlan *rank = plan->ranks[i];
        const Rumor__V1__RankMemory *memory = rank->memory;
        fprintf(out, "  %4u  %5u  %5u  %9s  %9s  %9s  %11s  %9s  %9s\n", rank->rank, rank->stage,
                rank->index, rumor_in_bytes(memory->weights).text,
                rumor_in_bytes(memory->gradients).text, rumor_in_bytes(memory->optimizer).text,
                rumor_in_bytes(memory->activations).text, rumor_in_bytes(memory->sync).text,
                rumor_in_bytes(memory->total).text);
    }
    write_omitted(plan->n_ranks, MOST_ROWS, "  ", "\n", out);
    fputs("\nTraffic that each sends a step\n  rank     boxing  replicated       sync      total\n",
          out);
    for (size_t i = 0; i < shown; i++) {
        const Rumor__V1__RankTraffic *traffic = plan->ranks[i]->traffic;
        fprintf(out, "  %4u  %9s  %10s  %9s  %9s\n", plan->ranks[i]->rank,
                rumor_in_bytes(traffic->boxing).text, rumor_in_bytes(traffic->replicated).text,
                rumor_in_bytes(traffic->sync).text, rumor_in_bytes(traffic->total).text);
    }
    write_omitted(plan->n_ranks, MOST_ROWS, "  ", "\n", out);
}

static void write_transfers(const Rumor__V1__Plan *plan, Rumor__V1__Transfer *const *transfers,
                            size_t count, FILE *out)
{
    for (size_t i = 0; i < RUMOR_MIN(count, MOST_NAMES); i++) {
        fprintf(out, " %s %u;", transfers[i]->send ? "send to" : "receive from",
                plan->ranks[transfers[i]->shard]->rank);
    }
    write_omitted(count, MOST_NAMES, " ", "", out);
    fputc('\n', out);
}

static void write_task(const Rumor__V1__Plan *plan, const Rumor__V1__Task *task, FILE *out)
{
    fprintf(out, "  %-8s  %s, chain %u", task->pass, task->kind, task->chain);
    fputs(task->n_instructions + task->n_transfers > 0 ? ":" : "", out);
    for (size_t i = 0; i < RUMOR_MIN(task->n_instructions, MOST_NAMES); i++) {
        const Rumor__V1__Instruction *instruction = task->instructions[i];
        fprintf(out, " %s %s%s;", instruction->kind, instruction->name,
                instruction->backward ? "'" : "");
    }
    write_omitted(task->n_instructions, MOST_NAMES, " ", ";", out);
    write_transfers(plan, task->transfers, task->n_transfers, out);
}

static void write_rank(const Rumor__V1__Plan *plan, const Rumor__V1__RankPlan *rank, FILE *out)
{
    fprintf(out, "\nTasks of rank %u (stage %u, model %u), where ' marks a gradient\n", rank->rank,
            rank->stage, rank->index);
    for (size_t i = 0; i < RUMOR_MIN(rank->n_tasks, MOST_ROWS); i++) {
        write_task(plan, rank->tasks[i], out);
    }
    write_omitted(rank->n_tasks, MOST_ROWS, "  ", "\n", out);
    for (size_t i = 0; i < rank->n_routes; i++) {
        const Rumor__V1__Route *route = rank->routes[i];
        fprintf(out,
                "  handover  %s, with stage %u:", route->backward ? "gradients" : "activations",
                route->stage);
        write_transfers(plan, route->transfers, route->n_transfers, out);
    }
    fputs("  schedule ", out);
    size_t count = 0;
    for (size_t i = 0; i < rank->n_schedule; i++) {
        const Rumor__V1__Turn *turn = rank->schedule[i];
        if (turn->n_handovers == 0 && ++count <= MOST_TURNS) {
            fprintf(out, " %c%u", strcmp(turn->pass, "forward") ? 'B' : 'F', turn->micro_batch);
        }
    }
    write_omitted(count, MOST_TURNS, " ", "", out);
    fprintf(out, ", holding %u at a time\n", rank->slots);
}

void rumor_plan_write_text(const Rumor__V1__Plan *plan, FILE *out)
{
    if (plan->n_ranks == 0) {
        fprintf(out, "Job %s declares no model, and expects your own loop\n", plan->name);
    } else {
        fprintf(out, "Job %s: %zu operators, %.0f parameters, %zu rank%s a replica\n", plan->name,
                plan->n_operators, plan->parameters, plan->n_ranks, plan->n_ranks > 1 ? "s" : "");
        write_operators(plan, out);
        write_chains(plan, out);
        for (size_t i = 0; i < RUMOR_MIN(plan->n_ranks, MOST_DETAILED_RANKS); i++) {
            write_rank(plan, plan->ranks[i], out);
        }
        write_omitted(plan->n_ranks, MOST_DETAILED_RANKS, "\n", " ranks\n", out);
        write_costs(plan, out);
    }
    if (plan->optimizer) {
        write_optimizer(plan->optimizer, out);
    }
    write_sync(plan, out);
    if (plan->forecast) {
        write_forecast(plan->forecast, out);
    } else if (plan->automatic) {
        fputs("\nThat is how `auto` starts. For what it would choose, add --bandwidth and "
              "--step-time\n",
              out);
    }
    for (size_t i = 0; i < plan->n_warnings; i++) {
        fprintf(out, "%sWarning: %s\n", i ? "" : "\n", plan->warnings[i]);
    }
}
