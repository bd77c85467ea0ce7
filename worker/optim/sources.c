#include "worker/optim/sources.h"

#include "worker/optim/internal.h"

bool rumor_engine_accumulates(const rumor_optimizer *optimizer)
{
    return optimizer->accumulators != NULL;
}

void rumor_engine_list_gradients(const rumor_optimizer *optimizer, void **gradients)
{
    for (size_t i = 0; i < optimizer->layout.tensor_count; i++) {
        gradients[i] = NULL;
    }
    for (uint32_t i = 0; i < optimizer->tables.part_count; i++) {
        gradients[optimizer->part_tensors[i]] = optimizer->bindings[i].gradient;
    }
}

rumor_scaler rumor_engine_scaler(const rumor_optimizer *optimizer)
{
    return (rumor_scaler){optimizer->grad_scale, optimizer->found_inf};
}

rumor_status rumor_engine_check_gradient(const rumor_optimizer *optimizer, uint32_t tensor,
                                         const void *gradient, rumor_error *err)
{
    if (tensor >= optimizer->layout.tensor_count) {
        return rumor_fail(err, RUMOR_INVALID, "there is no tensor %u: the optimizer has %zu",
                          tensor, optimizer->layout.tensor_count);
    }
    return rumor_tensor_check_address(&optimizer->tensors[tensor], "gradient", gradient, err);
}
