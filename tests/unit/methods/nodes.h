/* Workers with a real channel, optimizer, exchange and stepper, on fibres and with no coordinator.
 * Node r starts from weights that depend on r, and its gradient is r + 1 everywhere. */
#ifndef RUMOR_TESTS_UNIT_METHODS_NODES_H
#define RUMOR_TESTS_UNIT_METHODS_NODES_H

#include "tests/unit/fakes/network.h"
#include "worker/method/stepper.h"

/* Not a multiple of anything, and more than three chunks. */
enum { NODES = 4, WEIGHTS = 13001, FIRST_TENSOR = 4999 };
#define RATE 0.25

typedef enum {
    EXPONENTIAL, /* two rounds give the exact mean */
    LOPSIDED,    /* a ring on which each node hands over another share */
    TWO_GROUPS,  /* ranks 0 and 1 share their gradients, and so do 2 and 3 */
    TWO_SHARDED, /* the same pairs are replicas */
} graph_kind;

struct rumor_control {
    rumor_seat seat;
    uint32_t epoch;
    Rumor__V1__Assignment *assignment;
};

typedef struct {
    uint32_t rank;
    rumor_arena arena;
    rumor_control control;
    rumor_sync sync;
    rumor_hooks hooks;
    rumor_kit kit;
    rumor_stepper *stepper;
    float weights[WEIGHTS];
    float gradients[WEIGHTS];
    float buffer; /* its rank at first; see nodes_have_buffers */
    /* Left for the test. */
    double push_sum_weight;
    rumor_progress progress;
    uint32_t jumps;
    bool listens;
} node;

typedef struct {
    const char *sync; /* a job's, as JSON */
    graph_kind graph;
    void (*work)(node *self);
} scenario;

/* Whether the model includes `buffer`, until the test ends. */
extern bool nodes_have_buffers;

/* Each has entered epoch 1 when its work starts. They stay readable until the next run. */
const node *nodes_run(const scenario *plan, uint64_t seed);
int nodes_teardown(void **state);

float node_first_weight(uint32_t rank, size_t index);
/* As the control thread does when the coordinator has opened another. */
void node_end_epoch(node *self);
void node_enter(node *self, uint32_t epoch);
rumor_status node_step(node *self);

/* The mean of w * z over the nodes, at the start and now. */
double nodes_first_mean(size_t index);
double nodes_mean(const node *nodes, size_t index);
bool nodes_are_identical(const node *nodes);

/* For fibres. */
#define NODE_OK(call)                                                                              \
    do {                                                                                           \
        rumor_error err = {0};                                                                     \
        if ((call) != RUMOR_OK) {                                                                  \
            fake_fail("%s: %s", #call, err.message);                                               \
        }                                                                                          \
    } while (0)

#endif
