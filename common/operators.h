/* The kinds of operator in a declared model, for the planner and the runtime.
 *
 * An operator's instructions in a plan use these buffers:
 *
 *                reads                                 writes
 *     forward    its inputs                            its output; none for a loss
 *     backward   its input and its output's gradient   its input's gradient, if that is needed
 *     a loss's   the input in question, then the       that input's gradient
 *     backward   other one
 *
 * A layernorm also writes its rows' moments going forward, and reads them last going backward. An
 * `add` has no backward instruction: its gradient is copied. */
#ifndef RUMOR_COMMON_OPERATORS_H
#define RUMOR_COMMON_OPERATORS_H

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

typedef enum {
    RUMOR_OP_LINEAR,
    RUMOR_OP_RELU,
    RUMOR_OP_TANH,
    RUMOR_OP_GELU,
    RUMOR_OP_ADD,
    RUMOR_OP_LAYERNORM,
    RUMOR_OP_CROSS_ENTROPY,
    RUMOR_OP_MSE,
} rumor_operator_id;

enum { RUMOR_MAX_INPUTS = 2 };

typedef struct {
    const char *name;
    rumor_operator_id id;
    uint32_t inputs;
    bool has_weights; /* a `weight` and a `bias` */
    bool element_wise;
    bool needs_whole_rows; /* so its features cannot be split */
    bool is_loss;
} rumor_operator_kind;

/* An unknown name gives an error that starts with `path`. */
rumor_status rumor_operator_kind_find(const char *path, const char *name,
                                      const rumor_operator_kind **out, rumor_error *err);

#endif
