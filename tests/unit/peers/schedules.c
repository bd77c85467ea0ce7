#include "tests/unit/peers/schedules.h"

#include <string.h>

#include "common/random.h"
#include "proto/json.h"

Rumor__V1__TopologySpec *topology_from(rumor_arena *arena, const char *json)
{
    Rumor__V1__TopologySpec *spec = NULL;
    rumor_error err;
    if (rumor_json_parse(arena, &rumor__v1__topology_spec__descriptor, json, strlen(json), &spec,
                         &err) != RUMOR_OK) {
        fail_msg("%s: %s", json, err.message);
    }
    return spec;
}

Rumor__V1__TopologySpec *topology_named(rumor_arena *arena, const char *graph, uint32_t peers)
{
    Rumor__V1__TopologySpec *spec = topology_from(
        arena, rumor_arena_printf(arena, "{\"graph\": \"%s\", \"peers\": %u}", graph, peers));
    assert_int_equal(rumor_topology_normalize(arena, spec, NULL), RUMOR_OK);
    return spec;
}

Rumor__V1__TopologySpec *topology_at_random(rumor_arena *arena, uint32_t nodes, uint32_t peers,
                                            uint64_t seed)
{
    enum { ROUNDS = 3 };
    Rumor__V1__TopologySpec *spec = topology_from(arena, "{}");
    spec->n_rounds = ROUNDS;
    spec->rounds = rumor_message_array(arena, &rumor__v1__round__descriptor, ROUNDS);
    for (uint32_t number = 0; number < ROUNDS && nodes > 1; number++) {
        Rumor__V1__Round *round = spec->rounds[number];
        round->edges = rumor_message_array(arena, &rumor__v1__edge__descriptor, nodes * peers);
        for (uint32_t slot = 0; slot < nodes * peers; slot++) {
            /* A ring, spread over the rounds, keeps it connected. */
            const bool on_ring = slot < nodes && slot % ROUNDS == number;
            if (on_ring || rumor_random_below(&seed, 2) == 0) {
                Rumor__V1__Edge *edge = round->edges[round->n_edges++];
                uint32_t hop = on_ring ? 1 : 1 + rumor_random_below(&seed, nodes - 1);
                edge->src = slot % nodes;
                edge->dst = (edge->src + hop) % nodes;
                edge->weight = (0.2 + 0.6 * rumor_random_unit(&seed)) / peers;
            }
        }
    }
    assert_int_equal(rumor_topology_normalize(arena, spec, NULL), RUMOR_OK);
    assert_int_equal(rumor_topology_check(spec, nodes, NULL), RUMOR_OK);
    return spec;
}

rumor_schedule *schedule_of(rumor_arena *arena, const Rumor__V1__TopologySpec *spec,
                            const uint32_t *live, uint32_t nodes)
{
    rumor_schedule *schedule = NULL;
    assert_int_equal(rumor_schedule_create(arena, spec, live, nodes, &schedule, NULL), RUMOR_OK);
    return schedule;
}

Rumor__V1__Topology *description_of(rumor_arena *arena, const rumor_schedule *schedule)
{
    Rumor__V1__Topology *topology = NULL;
    assert_int_equal(rumor_schedule_describe(arena, schedule, 1 << 16, &topology, NULL), RUMOR_OK);
    return topology;
}

double *period_matrix(rumor_arena *arena, const Rumor__V1__Topology *topology)
{
    const size_t n = topology->nodes;
    double *matrix = RUMOR_NEW(arena, double, n *n);
    double *before = RUMOR_NEW(arena, double, n *n);
    for (size_t i = 0; i < n; i++) {
        matrix[i * n + i] = 1;
    }
    for (size_t round = 0; round < topology->n_rounds; round++) {
        memcpy(before, matrix, n * n * sizeof *matrix);
        for (size_t i = 0; i < topology->rounds[round]->n_edges; i++) {
            const Rumor__V1__Edge *edge = topology->rounds[round]->edges[i];
            for (size_t column = 0; column < n; column++) {
                const double share = edge->weight * before[edge->src * n + column];
                matrix[edge->src * n + column] -= share;
                matrix[edge->dst * n + column] += share;
            }
        }
    }
    return matrix;
}
