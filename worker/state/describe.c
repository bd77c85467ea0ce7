/* The layout that a worker declares, in words that a refusal can quote. */
#include "common/dtype.h"
#include "worker/state/state.h"

char *rumor_shape_text(rumor_arena *arena, const uint64_t *shape, uint32_t dims)
{
    const char *text = "";
    for (uint32_t dim = 0; text && dim < dims; dim++) {
        text = rumor_arena_printf(arena, "%s%s%llu", text, dim ? ", " : "",
                                  (unsigned long long)shape[dim]);
    }
    return text ? rumor_arena_printf(arena, "[%s]", text) : NULL;
}

static char *describe_tensor(const rumor_engine_tensor *entry, rumor_arena *arena)
{
    static const char *const roles[] = {
        [RUMOR_TRAINABLE] = "trainable", [RUMOR_BUFFER] = "buffer", [RUMOR_FROZEN] = "frozen"};
    const rumor_tensor *tensor = &entry->tensor;
    const char *shape = rumor_shape_text(arena, tensor->shape, tensor->dims);
    char *form = shape ? rumor_arena_printf(arena, "%s %s %s", rumor_dtype_name(tensor->dtype),
                                            shape, roles[tensor->role])
                       : NULL;
    if (form && tensor->strides) {
        const char *strides = rumor_shape_text(arena, tensor->strides, tensor->dims);
        form = strides ? rumor_arena_printf(arena, "%s with strides %s", form, strides) : NULL;
    }
    if (form && entry->own_group != RUMOR_COMMON_GROUP) {
        form = rumor_arena_printf(arena, "%s in replica group %d", form, entry->own_group);
    }
    return form;
}

Rumor__V1__Layout *rumor_state_describe(const rumor_engine_layout *engine, rumor_arena *arena)
{
    Rumor__V1__Layout *layout = rumor_message_new(arena, &rumor__v1__layout__descriptor);
    Rumor__V1__TensorLayout **tensors =
        rumor_message_array(arena, &rumor__v1__tensor_layout__descriptor, engine->tensor_count);
    if (!layout || !tensors) {
        return NULL;
    }
    for (size_t i = 0; i < engine->tensor_count; i++) {
        tensors[i]->name = (char *)engine->tensors[i].tensor.name;
        tensors[i]->form = describe_tensor(&engine->tensors[i], arena);
        if (!tensors[i]->form) {
            return NULL;
        }
    }
    layout->optimizer = (char *)engine->kind;
    layout->tensors = tensors;
    layout->n_tensors = engine->tensor_count;
    layout->own_groups = engine->own_groups;
    layout->n_own_groups = engine->own_group_count;
    return layout;
}
