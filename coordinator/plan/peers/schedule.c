/* Questions about a schedule, whatever its family. */
#include "coordinator/plan/peers/family.h"

const char *rumor_schedule_adaptation(const rumor_schedule *schedule)
{
    return schedule->adaptation;
}

uint32_t rumor_schedule_period(const rumor_schedule *schedule)
{
    return schedule->period;
}

uint32_t rumor_schedule_most_receives(const rumor_schedule *schedule)
{
    return schedule->most[RUMOR_RECEIVES];
}

uint32_t rumor_schedule_most_sends(const rumor_schedule *schedule)
{
    return schedule->most[RUMOR_SENDS];
}

double rumor_schedule_mean_sends(const rumor_schedule *schedule)
{
    return (double)schedule->edges / schedule->nodes / schedule->period;
}

static uint32_t own_edges(const rumor_schedule *schedule, enum rumor_edge_direction direction,
                          uint32_t round, uint32_t node, rumor_peer *peers)
{
    if (schedule->edges == 0) {
        return 0;
    }
    return schedule->edges_of(schedule, direction, round % schedule->period, node, peers);
}

uint32_t rumor_schedule_sends(const rumor_schedule *schedule, uint32_t round, uint32_t node,
                              rumor_peer *peers)
{
    return own_edges(schedule, RUMOR_SENDS, round, node, peers);
}

uint32_t rumor_schedule_receives(const rumor_schedule *schedule, uint32_t round, uint32_t node,
                                 rumor_peer *peers)
{
    return own_edges(schedule, RUMOR_RECEIVES, round, node, peers);
}

rumor_status rumor_schedule_contraction(const rumor_schedule *schedule, double *contraction,
                                        rumor_error *err)
{
    *contraction = 0;
    if (schedule->contraction) {
        RUMOR_TRY(schedule->contraction(schedule, contraction, err));
    }
    if (*contraction < RUMOR_NEGLIGIBLE) {
        *contraction = 0;
    }
    return RUMOR_OK;
}

/* `next` walks over one array that holds the edges of all rounds. */
static void list_round(const rumor_schedule *schedule, uint32_t round, rumor_peer *peers,
                       Rumor__V1__Edge ***next, Rumor__V1__Round *out)
{
    out->edges = *next;
    for (uint32_t node = 0; node < schedule->nodes; node++) {
        uint32_t count = rumor_schedule_sends(schedule, round, node, peers);
        for (uint32_t i = 0; i < count; i++) {
            Rumor__V1__Edge *edge = out->edges[out->n_edges++];
            edge->src = node;
            edge->dst = peers[i].node;
            edge->weight = peers[i].weight;
        }
    }
    *next += out->n_edges;
}

static rumor_status list_rounds(rumor_arena *arena, const rumor_schedule *schedule,
                                Rumor__V1__Topology *topology, rumor_error *err)
{
    rumor_peer *peers = RUMOR_NEW(arena, rumor_peer, schedule->most[RUMOR_SENDS]);
    Rumor__V1__Edge **edges =
        rumor_message_array(arena, &rumor__v1__edge__descriptor, schedule->edges);
    topology->rounds = rumor_message_array(arena, &rumor__v1__round__descriptor, schedule->period);
    if (!peers || !edges || !topology->rounds) {
        return rumor_fail_memory(err, "the edges of a schedule");
    }
    topology->n_rounds = schedule->period;
    for (uint32_t round = 0; round < schedule->period; round++) {
        list_round(schedule, round, peers, &edges, topology->rounds[round]);
    }
    return RUMOR_OK;
}

rumor_status rumor_schedule_describe(rumor_arena *arena, const rumor_schedule *schedule,
                                     uint64_t edge_limit, Rumor__V1__Topology **out,
                                     rumor_error *err)
{
    Rumor__V1__Topology *topology = *out =
        rumor_message_new(arena, &rumor__v1__topology__descriptor);
    if (!topology) {
        return rumor_fail_memory(err, "a topology");
    }
    topology->graph = rumor_arena_strdup(arena, schedule->graph);
    topology->n_passive = schedule->bipartite ? (schedule->nodes + 1) / 2 : 0;
    topology->passive = RUMOR_NEW(arena, uint32_t, topology->n_passive);
    if (!topology->graph || !topology->passive) {
        return rumor_fail_memory(err, "a topology");
    }
    for (uint32_t i = 0; i < topology->n_passive; i++) {
        topology->passive[i] = 2 * i;
    }
    topology->nodes = schedule->nodes;
    topology->peers = schedule->peers;
    topology->regular = schedule->regular;
    topology->bipartite = schedule->bipartite;
    topology->dynamic = schedule->dynamic;
    topology->period = schedule->period;
    topology->edges = (double)schedule->edges;
    RUMOR_TRY(rumor_schedule_contraction(schedule, &topology->contraction, err));
    return schedule->edges <= edge_limit ? list_rounds(arena, schedule, topology, err) : RUMOR_OK;
}
