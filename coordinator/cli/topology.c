/* `rumor topology`: a peer schedule, offline. Edges are printed as they are computed, so a million
 * of them need no memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/defaults.h"
#include "common/files.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/plan/peers/peers.h"
#include "proto/json.h"

enum {
    MOST_FILE_BYTES = 64 << 20,
    MOST_EDGES = 1 << 23,
    /* Text is for reading: past this many edges it follows node 0 for a while. */
    MOST_TEXT_EDGES = 400,
    MOST_TEXT_ROUNDS = 40,
    MOST_TEXT_PEERS = 8,
};

struct topology_request {
    const char *graph;
    const char *file;
    uint32_t nodes;
    uint32_t peers;
    bool json;
    bool dot;
};

struct view {
    const rumor_schedule *schedule;
    const Rumor__V1__Topology *summary; /* without its rounds */
    rumor_peer *peers;                  /* room for one node's sends */
};

static rumor_status read_file(rumor_arena *arena, const char *path, Rumor__V1__Topology **out,
                              rumor_error *err)
{
    char *text;
    size_t size;
    if (rumor_file_read(path, MOST_FILE_BYTES, &text, &size, err) != RUMOR_OK) {
        return rumor_fail(err, RUMOR_INVALID, "%s", err->message);
    }
    rumor_status status =
        rumor_json_parse(arena, &rumor__v1__topology__descriptor, text, size, out, err);
    free(text);
    return status == RUMOR_OK ? RUMOR_OK : rumor_fail_within(err, status, "%s", path);
}

static rumor_status create_schedule(rumor_arena *arena, const struct topology_request *request,
                                    rumor_schedule **out, rumor_error *err)
{
    Rumor__V1__TopologySpec spec = RUMOR__V1__TOPOLOGY_SPEC__INIT;
    RUMOR_SET_FIELD(&spec, peers, request->peers);
    spec.graph = (char *)request->graph;
    uint32_t nodes = request->nodes;
    if (request->file) {
        Rumor__V1__Topology *listed;
        RUMOR_TRY(read_file(arena, request->file, &listed, err));
        spec.graph = spec.graph[0] ? spec.graph : "custom";
        spec.n_rounds = listed->n_rounds;
        spec.rounds = listed->rounds;
        nodes = nodes > 0 ? nodes : listed->nodes;
    } else if (strcmp(spec.graph, "custom") == 0) {
        return rumor_fail(err, RUMOR_INVALID, "the graph 'custom' needs --rounds FILE");
    }
    RUMOR_TRY(rumor_topology_normalize(arena, &spec, err));
    if (nodes == 0) {
        return rumor_fail(err, RUMOR_INVALID, "--nodes: give a number from 1 to %d",
                          RUMOR_MAX_NODES);
    }
    RUMOR_TRY(rumor_topology_check(&spec, nodes, err));
    return rumor_schedule_create(arena, &spec, NULL, nodes, out, err);
}

static void print_text_round(const struct view *view, uint32_t round, uint32_t nodes,
                             uint32_t most_peers)
{
    printf("Round %u:", round);
    for (uint32_t node = 0; node < nodes; node++) {
        const uint32_t count = rumor_schedule_sends(view->schedule, round, node, view->peers);
        for (uint32_t i = 0; i < RUMOR_MIN(count, most_peers); i++) {
            printf("  %u->%u (%.3g)", node, view->peers[i].node, view->peers[i].weight);
        }
        if (count > most_peers) {
            printf("  and %u more", count - most_peers);
        }
    }
    putchar('\n');
}

static void print_text(const struct view *view)
{
    const Rumor__V1__Topology *summary = view->summary;
    printf("Graph        %s (%s, %s%s)\n", summary->graph,
           summary->regular ? "regular" : "irregular", summary->dynamic ? "dynamic" : "static",
           summary->bipartite ? ", bipartite: even nodes are passive" : "");
    printf("Nodes        %u\nPeers        %u\nRounds       %u\nEdges        %.0f\n", summary->nodes,
           summary->peers, summary->period, summary->edges);
    printf("Contraction  %.9g%s\n\n", summary->contraction,
           summary->contraction == 0 ? " (one period gives the exact mean)" : " a period");

    const bool whole = summary->edges <= MOST_TEXT_EDGES;
    const uint32_t rounds = whole ? summary->period : RUMOR_MIN(summary->period, MOST_TEXT_ROUNDS);
    puts(whole ? "Each edge, with the share that it hands over:"
               : "The edges out of node 0, with the share that each hands over:");
    for (uint32_t round = 0; round < rounds; round++) {
        print_text_round(view, round, whole ? summary->nodes : 1,
                         whole ? MOST_TEXT_EDGES : MOST_TEXT_PEERS);
    }
    if (rounds < summary->period) {
        printf("and %u more rounds\n", summary->period - rounds);
    }
}

static void print_json_round(const struct view *view, uint32_t round)
{
    const char *separator = "";
    printf("%s\n    {\"edges\": [", round > 0 ? "," : "");
    for (uint32_t node = 0; node < view->summary->nodes; node++) {
        const uint32_t count = rumor_schedule_sends(view->schedule, round, node, view->peers);
        for (uint32_t i = 0; i < count; i++, separator = ",") {
            printf("%s\n      {\"src\": %u, \"dst\": %u, \"weight\": %.17g}", separator, node,
                   view->peers[i].node, view->peers[i].weight);
        }
    }
    printf("\n    ]}");
}

static rumor_status print_json(const struct view *view, rumor_error *err)
{
    json_t *summary = rumor_json_write(view->summary);
    json_object_del(summary, "rounds");
    char *text = summary ? rumor_json_dump(summary, true) : NULL;
    json_decref(summary);
    if (!text) {
        return rumor_fail_memory(err, "the JSON output");
    }
    /* The rounds go in before the line with the closing brace. */
    printf("%.*s,\n  \"rounds\": [", (int)(strrchr(text, '\n') - text), text);
    free(text);
    if (view->summary->edges > MOST_EDGES) {
        fprintf(stderr, "rumor: the rounds are left out: they have %.0f edges, more than %d\n",
                view->summary->edges, MOST_EDGES);
    } else {
        for (uint32_t round = 0; round < view->summary->period; round++) {
            print_json_round(view, round);
        }
    }
    puts("\n  ]\n}");
    return RUMOR_OK;
}

static rumor_status print_dot(const struct view *view, rumor_error *err)
{
    const Rumor__V1__Topology *summary = view->summary;
    if (summary->edges > MOST_EDGES) {
        return rumor_fail(err, RUMOR_INVALID, "--dot draws at most %d edges, and this has %.0f",
                          MOST_EDGES, summary->edges);
    }
    printf("digraph \"%s\" {\n  layout=circo;\n  node [shape=circle];\n"
           "  edge [colorscheme=dark28, fontsize=9];\n",
           summary->graph);
    for (uint32_t node = 0; node < summary->nodes; node++) {
        printf("  %u%s;\n", node, summary->bipartite && node % 2 == 0 ? " [style=dashed]" : "");
    }
    for (uint32_t round = 0; round < summary->period; round++) {
        const uint32_t colour = round % 8 + 1;
        for (uint32_t node = 0; node < summary->nodes; node++) {
            const uint32_t count = rumor_schedule_sends(view->schedule, round, node, view->peers);
            for (uint32_t i = 0; i < count; i++) {
                printf("  %u -> %u [label=\"round %u: %.3g\", color=%u, fontcolor=%u];\n", node,
                       view->peers[i].node, round, view->peers[i].weight, colour, colour);
            }
        }
    }
    puts("}");
    return RUMOR_OK;
}

static rumor_status run(rumor_arena *arena, void *context, rumor_error *err)
{
    const struct topology_request *request = context;
    if (request->json && request->dot) {
        return rumor_fail(err, RUMOR_INVALID, "give either --json or --dot");
    }
    rumor_schedule *schedule;
    Rumor__V1__Topology *summary;
    RUMOR_TRY(create_schedule(arena, request, &schedule, err));
    RUMOR_TRY(rumor_schedule_describe(arena, schedule, 0, &summary, err));
    const struct view view = {schedule, summary,
                              RUMOR_NEW(arena, rumor_peer, rumor_schedule_most_sends(schedule))};
    if (!view.peers) {
        return rumor_fail_memory(err, "a node's edges");
    }
    if (request->json) {
        return print_json(&view, err);
    }
    if (request->dot) {
        return print_dot(&view, err);
    }
    print_text(&view);
    return RUMOR_OK;
}

int rumor_command_topology(int argc, char **argv)
{
    struct topology_request request = {.graph = "", .peers = 1};
    const rumor_flag flags[] = {
        {"graph", "G", "The graph (exponential)", .text = &request.graph},
        {"nodes", "N", "How many nodes it joins", .count = &request.nodes, .letter = 'n'},
        {"peers", "K", "Edges out of a node in each round (1)", .count = &request.peers},
        {"rounds", "FILE", "A custom graph, in the form that --json prints", .text = &request.file},
        {"json", NULL, "Print JSON", .on = &request.json},
        {"dot", NULL, "Print a drawing for Graphviz", .on = &request.dot},
    };
    const rumor_usage usage = {
        .synopsis = "--graph G --nodes N [--peers K] [--json | --dot]",
        .about = "Show who sends to whom in each round, and the contraction: the factor by which\n"
                 "one period of rounds shrinks disagreement at worst.\n\n"
                 "Graphs: exponential, two-way-exponential, bipartite-exponential, linear,\n"
                 "bipartite-linear, ring, exact, complete, custom.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
    };
    return rumor_cli_main(&usage, argc, argv, run, &request);
}
