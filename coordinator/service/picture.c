#include "coordinator/service/picture.h"

#include <stdlib.h>

#include "common/macros.h"
#include "common/placement.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/peers/peers.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/traits.h"

static const uint32_t no_node = UINT32_MAX;

struct drawing {
    rumor_picture_input *input;
    rumor_arena *arena;
    Rumor__V1__JobTopology *out;
    const Rumor__V1__SyncSpec *sync;
    uint32_t rank_count;
    uint32_t *node_of_rank; /* among the live nodes, or no_node */
    uint32_t *live;         /* the configured number of each live node */
    rumor_schedule *schedule;
    rumor_peer *peers;
};

static bool *find_mixing_nodes(const struct drawing *drawing, uint32_t configured)
{
    const Rumor__V1__EpochRecord *epoch = drawing->input->epoch;
    bool *mixes = RUMOR_NEW(drawing->arena, bool, configured);
    for (uint32_t node = 0; mixes && !epoch && node < configured; node++) {
        mixes[node] = true;
    }
    for (size_t i = 0; mixes && epoch && i < epoch->n_seats; i++) {
        uint32_t replica = rumor_axis_index(epoch->grid, "data", epoch->seats[i]->rank);
        if (epoch->seats[i]->mixes) {
            mixes[rumor_group_of(drawing->sync->group, replica)] = true;
        }
    }
    return mixes;
}

static bool place_nodes(struct drawing *drawing)
{
    rumor_arena *arena = drawing->arena;
    Rumor__V1__JobTopology *out = drawing->out;
    const Rumor__V1__GroupSpec *group = drawing->sync->group;
    uint32_t configured = rumor_axis_size(out->grid, "data") / group->size;
    uint32_t shards = rumor_shard_count(out->grid);
    uint32_t node_size = shards * group->size;
    drawing->rank_count = configured * node_size;

    const bool *mixes = find_mixing_nodes(drawing, configured);
    Rumor__V1__NodeRanks **nodes =
        rumor_message_array(arena, &rumor__v1__node_ranks__descriptor, configured);
    uint32_t *ranks = RUMOR_NEW(arena, uint32_t, drawing->rank_count);
    drawing->node_of_rank = RUMOR_NEW(arena, uint32_t, drawing->rank_count);
    drawing->live = RUMOR_NEW(arena, uint32_t, configured);
    out->members = RUMOR_NEW(arena, Rumor__V1__NodeRanks *, configured);
    out->absent = RUMOR_NEW(arena, Rumor__V1__NodeRanks *, configured);
    if (!mixes || !nodes || !ranks || !drawing->node_of_rank || !drawing->live || !out->members ||
        !out->absent) {
        return false;
    }
    for (uint32_t number = 0; number < configured; number++) {
        Rumor__V1__NodeRanks *node = nodes[number];
        node->configured = number;
        node->ranks = ranks + (size_t)number * node_size;
        node->n_ranks = node_size;
        for (uint32_t i = 0; i < node_size; i++) {
            uint32_t replica = rumor_group_replica(group, number, i / shards);
            node->ranks[i] = rumor_rank_at(out->grid, replica, i % shards);
            drawing->node_of_rank[node->ranks[i]] =
                mixes[number] ? (uint32_t)out->n_members : no_node;
        }
        if (mixes[number]) {
            drawing->live[out->n_members] = number;
            out->members[out->n_members++] = node;
        } else {
            out->absent[out->n_absent++] = node;
        }
    }
    return true;
}

static void copy_outline(const Rumor__V1__Topology *outline, Rumor__V1__JobTopology *out)
{
    out->graph = outline->graph;
    out->nodes = outline->nodes;
    out->peers = outline->peers;
    out->regular = outline->regular;
    out->bipartite = outline->bipartite;
    out->dynamic = outline->dynamic;
    out->passive = outline->passive;
    out->n_passive = outline->n_passive;
    out->contraction = outline->contraction;
    out->period = outline->period;
    out->edges = outline->edges;
}

static bool add_edges(const struct drawing *drawing, uint32_t number, uint32_t node, bool outgoing,
                      Rumor__V1__Round *round, size_t room)
{
    uint32_t count = (outgoing ? rumor_schedule_sends : rumor_schedule_receives)(
        drawing->schedule, number, node, drawing->peers);
    for (uint32_t i = 0; i < count && round->n_edges < room; i++) {
        Rumor__V1__Edge *edge = rumor_message_new(drawing->arena, &rumor__v1__edge__descriptor);
        if (!edge) {
            return false;
        }
        edge->src = outgoing ? node : drawing->peers[i].node;
        edge->dst = outgoing ? drawing->peers[i].node : node;
        edge->weight = drawing->peers[i].weight;
        round->edges[round->n_edges++] = edge;
    }
    return true;
}

/* It stops counting once the limit is passed. */
static size_t count_edges(const struct drawing *drawing, uint32_t number)
{
    const Rumor__V1__GetTopologyRequest *request = drawing->input->request;
    const rumor_schedule *schedule = drawing->schedule;
    if (request->has_node_case) {
        return (size_t)rumor_schedule_sends(schedule, number, request->node, drawing->peers) +
               rumor_schedule_receives(schedule, number, request->node, drawing->peers);
    }
    size_t count = 0;
    for (uint32_t node = 0; node < drawing->out->nodes && count <= RUMOR_PICTURE_EDGES; node++) {
        count += rumor_schedule_sends(schedule, number, node, drawing->peers);
    }
    return count;
}

static Rumor__V1__Round *draw_round(const struct drawing *drawing, uint32_t number, size_t room)
{
    const Rumor__V1__GetTopologyRequest *request = drawing->input->request;
    Rumor__V1__Round *round = rumor_message_new(drawing->arena, &rumor__v1__round__descriptor);
    Rumor__V1__Edge **edges = RUMOR_NEW(drawing->arena, Rumor__V1__Edge *, room);
    if (!round || !edges) {
        return NULL;
    }
    round->edges = edges;
    if (request->has_node_case) {
        bool added = add_edges(drawing, number, request->node, true, round, room) &&
                     add_edges(drawing, number, request->node, false, round, room);
        return added ? round : NULL;
    }
    for (uint32_t node = 0; node < drawing->out->nodes && round->n_edges < room; node++) {
        if (!add_edges(drawing, number, node, true, round, room)) {
            return NULL;
        }
    }
    return round;
}

/* Whole rounds while they fit, but at least the start of one. */
static bool draw_rounds(struct drawing *drawing)
{
    Rumor__V1__JobTopology *out = drawing->out;
    uint32_t most = RUMOR_MAX(rumor_schedule_most_sends(drawing->schedule),
                              rumor_schedule_most_receives(drawing->schedule));
    drawing->peers = RUMOR_NEW(drawing->arena, rumor_peer, most);
    out->rounds = RUMOR_NEW(drawing->arena, Rumor__V1__Round *, out->period);
    if (!drawing->peers || !out->rounds) {
        return false;
    }
    size_t room = RUMOR_PICTURE_EDGES;
    for (uint32_t number = out->first_round; number < out->period && !out->truncated; number++) {
        size_t count = count_edges(drawing, number);
        out->truncated = count > room;
        if (count <= room || out->n_rounds == 0) {
            count = RUMOR_MIN(count, room);
            room -= count;
            out->rounds[out->n_rounds] = draw_round(drawing, number, count);
            if (!out->rounds[out->n_rounds++]) {
                return false;
            }
        }
    }
    return true;
}

struct load {
    uint64_t pair; /* src, then dst */
    double bytes, wait_seconds;
    rumor_gauge_speed at_src, at_dst; /* as each end has measured it */
};

static int compare_loads(const void *left, const void *right)
{
    uint64_t a = ((const struct load *)left)->pair;
    uint64_t b = ((const struct load *)right)->pair;
    return (a > b) - (a < b);
}

/* A rank's bytes count for its edge to the peer, and its wait for the edge from the peer. */
static size_t collect_loads(const struct drawing *drawing, struct load *loads)
{
    const rumor_picture_input *input = drawing->input;
    size_t count = 0;
    for (size_t i = 0; i < input->load_count; i++) {
        const rumor_link_load *link = &input->loads[i];
        if (link->rank >= drawing->rank_count || link->edge.peer >= drawing->rank_count) {
            continue;
        }
        uint64_t own = drawing->node_of_rank[link->rank];
        uint64_t other = drawing->node_of_rank[link->edge.peer];
        bool wanted = !input->request->has_node_case || input->request->node == own ||
                      input->request->node == other;
        if (!wanted || own == other || own == no_node || other == no_node) {
            continue;
        }
        const rumor_gauge_edge *edge = &link->edge;
        bool is_measured = edge->speed.bytes_per_second > 0 || edge->speed.round_trip_seconds > 0;
        if (edge->sent_bytes > 0 || is_measured) {
            loads[count++] =
                (struct load){own << 32 | other, .bytes = edge->sent_bytes, .at_src = edge->speed};
        }
        if (edge->wait_seconds > 0 || is_measured) {
            loads[count++] = (struct load){other << 32 | own, .wait_seconds = edge->wait_seconds,
                                           .at_dst = edge->speed};
        }
    }
    return count;
}

static void keep_slower(rumor_gauge_speed *slowest, rumor_gauge_speed speed)
{
    if (speed.bytes_per_second > 0 &&
        (slowest->bytes_per_second == 0 || speed.bytes_per_second < slowest->bytes_per_second)) {
        slowest->bytes_per_second = speed.bytes_per_second;
    }
    slowest->round_trip_seconds = RUMOR_MAX(slowest->round_trip_seconds, speed.round_trip_seconds);
    if (speed.route != RUMOR__V1__PEER_ROUTE__PEER_ROUTE_UNKNOWN &&
        (slowest->route == RUMOR__V1__PEER_ROUTE__PEER_ROUTE_UNKNOWN ||
         speed.route < slowest->route)) {
        slowest->route = speed.route;
    }
}

static void add_load(struct load *sum, const struct load *load)
{
    sum->bytes += load->bytes;
    sum->wait_seconds += load->wait_seconds;
    keep_slower(&sum->at_src, load->at_src);
    keep_slower(&sum->at_dst, load->at_dst);
}

static double first_known(double first, double second)
{
    return first > 0 ? first : second;
}

static char *name_route(const struct load *load)
{
    switch (load->at_src.route ? load->at_src.route : load->at_dst.route) {
    case RUMOR__V1__PEER_ROUTE__PEER_ROUTE_TLS:
        return "tls";
    case RUMOR__V1__PEER_ROUTE__PEER_ROUTE_SHM:
        return "shm";
    case RUMOR__V1__PEER_ROUTE__PEER_ROUTE_NCCL:
        return "nccl";
    default:
        return "";
    }
}

static void describe_load(const struct load *load, Rumor__V1__EdgeLoad *edge)
{
    edge->route = name_route(load);
    edge->src = (uint32_t)(load->pair >> 32);
    edge->dst = (uint32_t)load->pair;
    edge->bytes = load->bytes;
    edge->wait_seconds = load->wait_seconds;
    edge->bytes_per_second =
        first_known(load->at_src.bytes_per_second, load->at_dst.bytes_per_second);
    if (edge->bytes_per_second > 0) {
        edge->has_bytes_per_second_case =
            RUMOR__V1__EDGE_LOAD__HAS_BYTES_PER_SECOND_BYTES_PER_SECOND;
    }
    edge->round_trip_seconds =
        first_known(load->at_src.round_trip_seconds, load->at_dst.round_trip_seconds);
    if (edge->round_trip_seconds > 0) {
        edge->has_round_trip_seconds_case =
            RUMOR__V1__EDGE_LOAD__HAS_ROUND_TRIP_SECONDS_ROUND_TRIP_SECONDS;
    }
}

static bool draw_traffic(const struct drawing *drawing)
{
    Rumor__V1__JobTopology *out = drawing->out;
    struct load *loads = RUMOR_NEW(drawing->arena, struct load, 2 * drawing->input->load_count);
    size_t count = loads ? collect_loads(drawing, loads) : 0;
    out->traffic = rumor_message_array(drawing->arena, &rumor__v1__edge_load__descriptor,
                                       RUMOR_MIN(count, (size_t)RUMOR_PICTURE_EDGES));
    if (!loads || !out->traffic) {
        return false;
    }
    qsort(loads, count, sizeof *loads, compare_loads);
    for (size_t i = 0; i < count;) {
        struct load sum = {.pair = loads[i].pair};
        for (; i < count && loads[i].pair == sum.pair; i++) {
            add_load(&sum, &loads[i]);
        }
        /* A route may have been measured in an earlier epoch, and be unused in this one. */
        if (sum.bytes == 0 && sum.wait_seconds == 0) {
            continue;
        }
        if (out->n_traffic == RUMOR_PICTURE_EDGES) {
            out->truncated = true;
            break;
        }
        describe_load(&sum, out->traffic[out->n_traffic++]);
    }
    return true;
}

static rumor_status draw_schedule(struct drawing *drawing, const Rumor__V1__TopologySpec *topology,
                                  rumor_error *err)
{
    rumor_picture_input *input = drawing->input;
    Rumor__V1__JobTopology *out = drawing->out;
    RUMOR_TRY(rumor_schedule_create(drawing->arena, topology, drawing->live,
                                    (uint32_t)out->n_members, &drawing->schedule, err));
    if (!input->outline) {
        RUMOR_TRY(
            rumor_schedule_describe(drawing->arena, drawing->schedule, 0, &input->outline, err));
    }
    copy_outline(input->outline, out);
    out->first_round = input->request->first_round;
    if (out->first_round >= out->period) {
        return rumor_fail(err, RUMOR_INVALID, "firstRound: %u is past the last round, %u",
                          out->first_round, out->period - 1);
    }
    if (input->request->has_node_case && input->request->node >= out->nodes) {
        return rumor_fail(err, RUMOR_INVALID, "node: %u is past the last live node, %u",
                          input->request->node, out->nodes - 1);
    }
    bool drawn = draw_rounds(drawing) && draw_traffic(drawing);
    return drawn ? RUMOR_OK : rumor_fail_memory(err, "a peer graph");
}

rumor_status rumor_picture_draw(rumor_picture_input *input, rumor_arena *arena,
                                Rumor__V1__JobTopology **out, rumor_error *err)
{
    Rumor__V1__JobTopology *picture =
        rumor_message_new(arena, &rumor__v1__job_topology__descriptor);
    if (!picture) {
        return rumor_fail_memory(err, "a peer graph");
    }
    const Rumor__V1__EpochRecord *epoch = input->epoch;
    const Rumor__V1__TopologySpec *topology = epoch ? epoch->topology : input->spec->topology;
    picture->epoch = epoch ? epoch->number : 0;
    picture->grid = epoch ? epoch->grid : input->spec->grid;
    picture->graph = topology->graph;
    const Rumor__V1__SyncSpec *sync = epoch && epoch->sync ? epoch->sync : input->spec->sync;
    const char *algorithm =
        rumor_sync_is_auto(sync) ? rumor_choice_first().traits->name : sync->algorithm;
    picture->traits = rumor_traits_describe(arena, rumor_traits_of(algorithm));
    struct drawing drawing = {.input = input, .arena = arena, .out = picture, .sync = sync};
    if (!picture->traits || !place_nodes(&drawing)) {
        return rumor_fail_memory(err, "a peer graph");
    }
    *out = picture;
    return picture->n_members > 0 ? draw_schedule(&drawing, topology, err) : RUMOR_OK;
}
