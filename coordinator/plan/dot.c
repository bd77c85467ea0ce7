/* A plan for Graphviz: its operators, its chains and each rank's tasks, as three clusters. Nodes
 * are known by number, and names appear only in escaped labels. */
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/plan.h"

enum { MOST_NAMES = 6 };

static void write_escaped(const char *text, FILE *out)
{
    for (; *text; text++) {
        if (*text == '&') {
            fputs("&amp;", out);
            continue;
        }
        if (*text == '"' || *text == '\\') {
            fputc('\\', out);
        }
        fputc(*text, out);
    }
}

static void write_names(char *const *names, size_t count, FILE *out)
{
    for (size_t i = 0; i < RUMOR_MIN(count, MOST_NAMES); i++) {
        fputs("\\n", out);
        write_escaped(names[i], out);
    }
    if (count > MOST_NAMES) {
        fprintf(out, "\\nand %zu more", count - MOST_NAMES);
    }
}

static void write_operators(const Rumor__V1__Plan *plan, FILE *out)
{
    fputs("  subgraph cluster_operators {\n    label=\"operators\";\n", out);
    for (size_t i = 0; i < plan->n_chains && !strcmp(plan->chains[i]->kind, "source"); i++) {
        const char *name = plan->chains[i]->operators[0];
        fprintf(out, "    %s [shape=ellipse];\n", name);
    }
    for (size_t i = 0; i < plan->n_operators; i++) {
        const Rumor__V1__PlannedOperator *op = plan->operators[i];
        fprintf(out, "    o%zu [label=\"", i);
        write_escaped(op->name, out);
        fprintf(out, "\\n%s %.0u\\nstage %u, %s\"];\n", op->kind, op->features, op->stage,
                op->parallel);
        for (size_t j = 0; j < op->n_inputs; j++) {
            if (op->producers[j] < 0) {
                fprintf(out, "    %s -> o%zu;\n", op->inputs[j], i);
            } else {
                fprintf(out, "    o%d -> o%zu;\n", op->producers[j], i);
            }
        }
    }
    fputs("  }\n", out);
}

static void write_chains(const Rumor__V1__Plan *plan, FILE *out)
{
    fputs("  subgraph cluster_chains {\n    label=\"chains\";\n", out);
    for (size_t i = 0; i < plan->n_chains; i++) {
        const Rumor__V1__Chain *chain = plan->chains[i];
        fprintf(out, "    c%u [label=\"%u: %s\\nstage %u, %s", chain->id, chain->id, chain->kind,
                chain->stage, chain->parallel);
        write_names(chain->operators, chain->n_operators, out);
        fputs("\"];\n", out);
    }
    for (size_t i = 0; i < plan->n_connections; i++) {
        const Rumor__V1__Connection *connection = plan->connections[i];
        fprintf(out, "    c%u -> c%u [label=\"", connection->src, connection->dst);
        if (*connection->combine) {
            fprintf(out, "%s, %s", connection->combine, connection->distribute);
            write_names(connection->tensors, connection->n_tensors, out);
            fputs("\"];\n", out);
        } else {
            fprintf(out, "%s\", style=dashed];\n", connection->kind);
        }
    }
    fputs("  }\n", out);
}

static void write_rank(const Rumor__V1__RankPlan *rank, FILE *out)
{
    fprintf(out, "  subgraph cluster_rank%u {\n    label=\"rank %u: stage %u, model %u\";\n",
            rank->shard, rank->rank, rank->stage, rank->index);
    for (size_t i = 0; i < rank->n_tasks; i++) {
        const Rumor__V1__Task *task = rank->tasks[i];
        fprintf(out, "    t%u_%zu [label=\"%s, chain %u", rank->shard, i, task->kind, task->chain);
        if (task->n_transfers > 0) {
            fprintf(out, "\\n%zu transfers", task->n_transfers);
        }
        fputs("\"];\n", out);
        if (i > 0) {
            fprintf(out, "    t%u_%zu -> t%u_%zu;\n", rank->shard, i - 1, rank->shard, i);
        }
    }
    fputs("  }\n", out);
}

void rumor_plan_write_dot(const Rumor__V1__Plan *plan, FILE *out)
{
    fputs("digraph plan {\n  label=\"", out);
    write_escaped(plan->name, out);
    fputs("\";\n  labelloc=t;\n  node [shape=box];\n  edge [fontsize=9];\n", out);
    write_operators(plan, out);
    write_chains(plan, out);
    for (size_t i = 0; i < plan->n_ranks; i++) {
        write_rank(plan->ranks[i], out);
    }
    fputs("}\n", out);
}
