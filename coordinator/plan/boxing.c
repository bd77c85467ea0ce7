#include "coordinator/plan/boxing.h"

#include "common/macros.h"
#include "common/split.h"

rumor_spread rumor_output_spread(const rumor_node *node)
{
    return node->split ? RUMOR_BY_FEATURES : RUMOR_BY_BATCH;
}

rumor_spread rumor_input_spread(const rumor_node *node)
{
    return node->split && !node->kind->element_wise ? RUMOR_WHOLE : rumor_output_spread(node);
}

bool rumor_spreads_agree(const rumor_model *model, rumor_spread first, rumor_spread second)
{
    return first == second || model->width == 1;
}

const char *rumor_combine_name(rumor_spread from)
{
    static const char *const names[] = {"concat-batch", "concat-features", "add"};
    return names[from];
}

const char *rumor_distribute_name(rumor_spread to)
{
    static const char *const names[] = {"split-batch", "split-features", "clone"};
    return names[to];
}

rumor_rectangle rumor_rectangle_of(const rumor_model *model, const rumor_node *tensor,
                                   rumor_spread spread, uint32_t index)
{
    rumor_rectangle part = {.rows = model->rows, .columns = tensor->features};
    if (spread == RUMOR_BY_BATCH) {
        part.row = rumor_split_begin(model->rows, model->width, index);
        part.rows = rumor_split_count(model->rows, model->width, index);
    } else if (spread == RUMOR_BY_FEATURES) {
        part.column = rumor_split_begin(tensor->features, model->width, index);
        part.columns = rumor_split_count(tensor->features, model->width, index);
    }
    return part;
}

bool rumor_overlap(rumor_rectangle first, rumor_rectangle second, rumor_rectangle *out)
{
    uint32_t row = RUMOR_MAX(first.row, second.row);
    uint32_t row_end = RUMOR_MIN(first.row + first.rows, second.row + second.rows);
    uint32_t column = RUMOR_MAX(first.column, second.column);
    uint32_t column_end = RUMOR_MIN(first.column + first.columns, second.column + second.columns);
    if (row >= row_end || column >= column_end) {
        return false;
    }
    *out = (rumor_rectangle){row, row_end - row, column, column_end - column};
    return true;
}
