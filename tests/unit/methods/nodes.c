#include "tests/unit/methods/nodes.h"

#include <string.h>

#include "common/macros.h"
#include "proto/json.h"

static node all[NODES];
static const scenario *current;
bool nodes_have_buffers;

float node_first_weight(uint32_t rank, size_t index)
{
    return (float)((index * 7 + (size_t)rank * rank * 13) % 32) / 16;
}

static Rumor__V1__OwnEdge **edge_to(rumor_arena *arena, uint32_t peer, double weight)
{
    Rumor__V1__OwnEdge **edges = rumor_message_array(arena, &rumor__v1__own_edge__descriptor, 1);
    edges[0]->peer = peer;
    edges[0]->weight = weight;
    return edges;
}

static void add_rounds(node *self, Rumor__V1__Assignment *assignment)
{
    bool is_lopsided = current->graph == LOPSIDED;
    assignment->n_rounds = is_lopsided ? 1 : 2;
    assignment->rounds =
        rumor_message_array(&self->arena, &rumor__v1__own_round__descriptor, assignment->n_rounds);
    for (uint32_t i = 0; i < assignment->n_rounds; i++) {
        Rumor__V1__OwnRound *round = assignment->rounds[i];
        uint32_t source = (self->rank + NODES - (1U << i)) % NODES;
        round->n_sends = round->n_receives = 1;
        round->sends = edge_to(&self->arena, (self->rank + (1U << i)) % NODES,
                               is_lopsided ? 0.4 + 0.05 * self->rank : 0.5);
        round->receives = edge_to(&self->arena, source, is_lopsided ? 0.4 + 0.05 * source : 0.5);
    }
}

static bool nodes_are_pairs(void)
{
    return current->graph == TWO_GROUPS || current->graph == TWO_SHARDED;
}

static void pair_up(node *self, Rumor__V1__Assignment *assignment)
{
    uint32_t rank = self->rank;
    const uint32_t own[] = {rank & 2, rank | 1};
    const uint32_t across[] = {rank & 1, rank | 2};
    assignment->nodes = fake_team(&self->arena, across, 2, rank / 2);
    if (current->graph == TWO_GROUPS) {
        assignment->group = fake_team(&self->arena, own, 2, rank % 2);
    } else {
        assignment->replica = fake_team(&self->arena, own, 2, rank % 2);
        assignment->replicas = assignment->nodes;
    }
    assignment->n_rounds = 1;
    assignment->rounds = rumor_message_array(&self->arena, &rumor__v1__own_round__descriptor, 1);
    Rumor__V1__OwnRound *round = assignment->rounds[0];
    round->n_sends = round->n_receives = 1;
    round->sends = round->receives = edge_to(&self->arena, rank ^ 2, 0.5);
}

void node_end_epoch(node *self)
{
    self->control.epoch = 0;
    rumor_link_reset(self->control.seat.link, 0);
}

void node_enter(node *self, uint32_t epoch)
{
    Rumor__V1__Assignment *assignment = fake_assignment(&self->arena, epoch, NODES, self->rank);
    if (nodes_are_pairs()) {
        pair_up(self, assignment);
    } else if (self->sync.traits->uses_graph) {
        add_rounds(self, assignment);
    }
    fake_require(fake_link_enter(self->control.seat.link, assignment));
    self->control.epoch = epoch;
    self->control.assignment = assignment;
    NODE_OK(rumor_channel_enter(self->kit.channel, epoch, &err));
    NODE_OK(rumor_stepper_enter(self->stepper, NULL, &err));
    NODE_OK(rumor_channel_open(self->kit.channel, NULL, &err));
    NODE_OK(rumor_stepper_begin(self->stepper, NULL, &err));
}

rumor_status node_step(node *self)
{
    rumor_step_report report;
    rumor_status status = rumor_stepper_step(self->stepper, NULL, &report, NULL);
    fake_require(status == RUMOR_OK || !report.is_taken);
    return status;
}

static void read_job(node *self)
{
    const char *text =
        rumor_arena_printf(&self->arena,
                           "{\"grid\": {\"axes\": [\"data\"], \"dims\": [%d]}, \"sync\": "
                           "{\"group\": {\"size\": 1}, %s}, "
                           "\"timeouts\": {\"leaseSeconds\": 5, \"stallSeconds\": 20}}",
                           NODES, current->sync);
    char *json = rumor_arena_strdup(&self->arena, text);
    for (char *quote = strchr(json, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    Rumor__V1__JobSpec *spec = NULL;
    NODE_OK(rumor_json_parse(&self->arena, &rumor__v1__job_spec__descriptor, json, strlen(json),
                             &spec, &err));
    spec->sync->every = RUMOR_MAX(spec->sync->every, 1);
    spec->sync->staleness = spec->sync->has_staleness_case ? spec->sync->staleness : 1;
    spec->sync->wire = *spec->sync->wire ? spec->sync->wire : "fp32";
    spec->sync->group->size = current->graph == TWO_GROUPS ? 2 : 1;
    if (strcmp(spec->sync->algorithm, "stream") == 0 && !spec->sync->outer) {
        spec->sync->outer = rumor_message_new(&self->arena, &rumor__v1__outer_spec__descriptor);
        spec->sync->outer->kind = "nesterov";
        spec->sync->outer->every = 1;
        spec->sync->outer->lr = 1;
    }
    self->control.seat.spec = spec;
    NODE_OK(rumor_sync_read(spec, self->rank, &self->sync, &err));
    self->sync.is_sharded = current->graph == TWO_SHARDED;
    self->sync.needs_peers |= self->sync.is_sharded;
}

static void make_optimizer(node *self)
{
    static const uint64_t shapes[] = {FIRST_TENSOR, WEIGHTS - FIRST_TENSOR, 1};
    self->buffer = (float)self->rank;
    for (size_t i = 0; i < WEIGHTS; i++) {
        self->weights[i] = node_first_weight(nodes_are_pairs() ? self->rank & 2 : self->rank, i);
        self->gradients[i] = (float)self->rank + 1;
    }
    rumor_tensor tensors[] = {{.size = sizeof(rumor_tensor),
                               .name = "a",
                               .data = self->weights,
                               .shape = &shapes[0],
                               .dims = 1},
                              {.size = sizeof(rumor_tensor),
                               .name = "b",
                               .data = self->weights + FIRST_TENSOR,
                               .shape = &shapes[1],
                               .dims = 1},
                              {.size = sizeof(rumor_tensor),
                               .name = "c",
                               .role = RUMOR_BUFFER,
                               .data = &self->buffer,
                               .shape = &shapes[2],
                               .dims = 1}};
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensors = tensors,
                                       .tensor_count = RUMOR_COUNT(tensors) - !nodes_have_buffers,
                                       .threads = 1,
                                       .description = "{\"kind\": \"sgd\", \"lr\": 0.25}"};
    NODE_OK(rumor_optimizer_create(&options, &self->kit.optimizer, &err));
    void *gradients[] = {self->gradients, self->gradients + FIRST_TENSOR, NULL};
    NODE_OK(rumor_optimizer_bind(self->kit.optimizer, NULL, gradients, &err));
}

static void run_node(void *context)
{
    node *self = context;
    rumor_seat *seat = &self->control.seat;
    seat->rank = self->rank;
    read_job(self);
    NODE_OK(rumor_device_open("cpu", &seat->device, &err));
    NODE_OK(rumor_link_create(&(rumor_link_options){.rank = self->rank, .timeout_ms = 5000},
                              &seat->link, &err));
    rumor_kit *kit = &self->kit;
    *kit = (rumor_kit){.sync = &self->sync,
                       .hooks = &self->hooks,
                       .channel = rumor_channel_create(&self->control),
                       .device = &seat->device};
    make_optimizer(self);
    kit->layout = rumor_engine_describe(kit->optimizer);
    kit->guard = rumor_guard_create(&self->arena, kit->channel, kit->optimizer);
    NODE_OK(kit->device->ops->allocate(kit->device, kit->layout->flat_count * sizeof(float),
                                       (void **)&kit->flat, &err));
    rumor_buffers *buffers = NULL;
    NODE_OK(rumor_buffers_create(kit, &buffers, &err));
    NODE_OK(rumor_stepper_create(kit, buffers, NULL, &self->stepper, &err));
    node_enter(self, 1);

    self->push_sum_weight = 0;
    current->work(self);
    if (self->push_sum_weight == 0) {
        self->push_sum_weight =
            rumor_exchange_get_state(rumor_stepper_exchange(self->stepper)).weight;
    }
    self->progress = rumor_channel_progress(kit->channel);
    self->listens = rumor_exchange_get_state(rumor_stepper_exchange(self->stepper)).listens;

    /* Peers may still be at their last transfer. */
    fake_sleep(1000);
    rumor_stepper_stop(self->stepper);
    rumor_link_destroy(seat->link);
    rumor_stepper_destroy(self->stepper);
    rumor_buffers_destroy(buffers);
    kit->device->ops->release(kit->device, kit->flat);
    rumor_optimizer_destroy(kit->optimizer);
    rumor_channel_destroy(kit->channel);
    rumor_arena_free(&self->arena);
}

const node *nodes_run(const scenario *plan, uint64_t seed)
{
    fake_world_open(seed);
    fake_network = (fake_network_settings){.trouble = 0.3};
    current = plan;
    for (uint32_t rank = 0; rank < NODES; rank++) {
        all[rank] = (node){.rank = rank};
        fake_spawn(run_node, &all[rank]);
    }
    fake_run_to_end(60000);
    for (uint32_t rank = 0; rank < NODES; rank++) {
        fake_require(fake_find(rank + 1)->leaks == 0);
    }
    return all;
}

int nodes_teardown(void **state)
{
    (void)state;
    nodes_have_buffers = false;
    fake_world_close();
    return 0;
}

double nodes_first_mean(size_t index)
{
    double sum = 0;
    for (uint32_t rank = 0; rank < NODES; rank++) {
        sum += node_first_weight(rank, index);
    }
    return sum / NODES;
}

double nodes_mean(const node *nodes, size_t index)
{
    double sum = 0;
    for (uint32_t rank = 0; rank < NODES; rank++) {
        sum += nodes[rank].push_sum_weight * nodes[rank].weights[index];
    }
    return sum / NODES;
}

bool nodes_are_identical(const node *nodes)
{
    bool are_identical = true;
    for (size_t i = 0; i < (size_t)NODES * WEIGHTS; i++) {
        are_identical &= nodes[i / WEIGHTS].weights[i % WEIGHTS] == nodes[0].weights[i % WEIGHTS];
    }
    return are_identical;
}
