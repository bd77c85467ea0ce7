/* A declared model that has been checked, ordered, given shapes and placed. */
#ifndef RUMOR_COORDINATOR_PLAN_MODEL_H
#define RUMOR_COORDINATOR_PLAN_MODEL_H

#include <rumor/v1/job.pb-c.h>
#include <rumor/v1/plan.pb-c.h>

#include "common/operators.h"
#include "coordinator/plan/graph.h"

enum {
    RUMOR_MAX_OPERATOR_NAME = 128,
    RUMOR_MAX_REPLICA_RANKS = 1024,
};

/* An operator or a data input, and with it the tensor that it makes. */
typedef struct {
    const char *name;
    const rumor_operator_kind *kind; /* NULL for x and y */
    uint32_t inputs[RUMOR_MAX_INPUTS];
    uint32_t input_count;
    uint32_t features; /* 0 for a loss, or while x's width is unknown */
    uint32_t stage;
    bool split;  /* parallel: model */
    bool trains; /* it has weights or follows an operator that has, so it needs a gradient */
    uint32_t chain;
} rumor_node;

typedef struct {
    const Rumor__V1__JobSpec *spec;
    uint32_t stages;
    uint32_t width; /* ranks in a stage */
    uint32_t rows;  /* of the longest micro-batch */
    /* The operators as declared, then x and y. */
    rumor_node *nodes;
    uint32_t x;
    uint32_t y;
    /* The nodes in use, each after its inputs. */
    uint32_t *order;
    uint32_t count;
    uint32_t classes; /* when y holds labels, the fewest scores that a loss has for them */
    uint32_t scorer;  /* the loss whose accuracy is the job's, or RUMOR_NONE */
} rumor_model;

/* Resolve the names and order the operators. Warnings go to `plan`, in `arena`; the model lives in
 * `scratch`. */
rumor_status rumor_model_read(rumor_arena *arena, rumor_arena *scratch,
                              const Rumor__V1__JobSpec *spec, Rumor__V1__Plan *plan,
                              rumor_model *out, rumor_error *err);

/* Then fill in each node's features, and its stage and policy. */
rumor_status rumor_model_infer_shapes(rumor_model *model, rumor_error *err);
rumor_status rumor_model_place(rumor_model *model, rumor_error *err);

/* Fail with "model.ops[N].FIELD: operator 'NAME' " and the rest. */
#define rumor_refuse_operator(model, op, field, err, format, ...)                                  \
    rumor_fail(err, RUMOR_INVALID, "model.ops[%u]" field ": operator '%s' " format, op,            \
               (model)->nodes[op].name, __VA_ARGS__)

static inline const char *rumor_policy_name(bool split)
{
    return split ? "model" : "data";
}

/* The rank of the first replica that has these `pipe` and `model` indices. */
uint32_t rumor_model_rank(const rumor_model *model, uint32_t stage, uint32_t index);

#endif
