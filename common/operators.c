#include "common/operators.h"

#include "common/suggest.h"

static const rumor_operator_kind kinds[] = {
    {"linear", RUMOR_OP_LINEAR, 1, .has_weights = true},
    {"relu", RUMOR_OP_RELU, 1, .element_wise = true},
    {"tanh", RUMOR_OP_TANH, 1, .element_wise = true},
    {"gelu", RUMOR_OP_GELU, 1, .element_wise = true},
    {"add", RUMOR_OP_ADD, 2, .element_wise = true},
    {"layernorm", RUMOR_OP_LAYERNORM, 1, .has_weights = true, .needs_whole_rows = true},
    {"cross-entropy", RUMOR_OP_CROSS_ENTROPY, 2, .needs_whole_rows = true, .is_loss = true},
    {"mse", RUMOR_OP_MSE, 2, .needs_whole_rows = true, .is_loss = true},
};

rumor_status rumor_operator_kind_find(const char *path, const char *name,
                                      const rumor_operator_kind **out, rumor_error *err)
{
    size_t index;
    RUMOR_TRY(RUMOR_CHOOSE(path, "operator kind", name, kinds, &index, err));
    *out = &kinds[index];
    return RUMOR_OK;
}
