/* How a tensor is spread over the ranks of a stage, and what moves when that changes. */
#ifndef RUMOR_COORDINATOR_PLAN_BOXING_H
#define RUMOR_COORDINATOR_PLAN_BOXING_H

#include "coordinator/plan/model.h"

typedef enum { RUMOR_BY_BATCH, RUMOR_BY_FEATURES, RUMOR_WHOLE } rumor_spread;

/* How an operator leaves its output, and how it needs its inputs. */
rumor_spread rumor_output_spread(const rumor_node *node);
rumor_spread rumor_input_spread(const rumor_node *node);

/* Whether two spreads give each rank of a stage the same part. */
bool rumor_spreads_agree(const rumor_model *model, rumor_spread first, rumor_spread second);

/* The words for leaving a spread, such as "concat-batch", and for entering one. Only gradients
 * leave RUMOR_WHOLE, by being added. */
const char *rumor_combine_name(rumor_spread from);
const char *rumor_distribute_name(rumor_spread to);

/* Samples and features of a micro-batch. */
typedef struct {
    uint32_t row, rows;
    uint32_t column, columns;
} rumor_rectangle;

/* What the rank with this `model` index holds. */
rumor_rectangle rumor_rectangle_of(const rumor_model *model, const rumor_node *tensor,
                                   rumor_spread spread, uint32_t index);

/* False when they have nothing in common. */
bool rumor_overlap(rumor_rectangle first, rumor_rectangle second, rumor_rectangle *out);

#endif
