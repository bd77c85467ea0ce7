/* Checking the caller's tensors, and keeping a copy of their descriptions. */
#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"
#include "common/sized.h"
#include "worker/optim/internal.h"

enum { MAX_DIMS = 64, MAX_TENSORS = 1 << 20 };
/* Far beyond any memory, and low enough for chunks to be counted in 32 bits. */
static const uint64_t MAX_ELEMENTS = (uint64_t)1 << 40;
static const uint32_t KNOWN_FLAGS =
    RUMOR_TENSOR_REPLICATED | RUMOR_TENSOR_EXTERNAL | RUMOR_TENSOR_TRANSIENT;

rumor_status rumor_tensor_check_address(const rumor_engine_tensor *tensor, const char *what,
                                        const void *address, rumor_error *err)
{
    size_t size = rumor_dtype_size(tensor->tensor.dtype);
    if (tensor->count > 0 && (!address || (uintptr_t)address % size != 0)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "tensor '%s': its %s is at NULL, or not aligned to %zu bytes",
                          tensor->tensor.name, what, size);
    }
    return RUMOR_OK;
}

static bool count_elements(const rumor_tensor *tensor, size_t *count)
{
    uint64_t product = 1;
    for (uint32_t i = 0; i < tensor->dims; i++) {
        if (__builtin_mul_overflow(product, tensor->shape[i], &product)) {
            return false;
        }
    }
    *count = product;
    return product <= MAX_ELEMENTS;
}

/* Whether some order of the dimensions makes the strides row-major. */
static bool is_dense(const rumor_tensor *tensor, size_t count)
{
    uint64_t covered = 1;
    while (covered < count) {
        uint32_t next = 0;
        while (next < tensor->dims &&
               (tensor->shape[next] == 1 || tensor->strides[next] != covered)) {
            next++;
        }
        if (next == tensor->dims) {
            return false;
        }
        covered *= tensor->shape[next];
    }
    return true;
}

static const char *find_fault(const rumor_tensor *tensor, uint32_t split_tensors, size_t *count)
{
    if ((unsigned)tensor->dtype > RUMOR_BOOL || (unsigned)tensor->role > RUMOR_FROZEN ||
        tensor->flags & ~KNOWN_FLAGS || tensor->reserved != 0) {
        return "its dtype, role or flags are unknown to this version of Rumor";
    }
    if ((tensor->flags & RUMOR_TENSOR_REPLICATED) && (tensor->flags & RUMOR_TENSOR_EXTERNAL)) {
        return "the gradients of a replicated tensor are summed, so it cannot be external";
    }
    if (tensor->dims > MAX_DIMS || (tensor->dims > 0 && !tensor->shape)) {
        return "it needs a shape of at most 64 dimensions";
    }
    if (!count_elements(tensor, count)) {
        return "it has more than 2^40 elements";
    }
    if (tensor->strides && !is_dense(tensor, *count)) {
        return "its strides leave gaps or overlap; make it contiguous";
    }
    if (tensor->split_id > split_tensors) {
        return "its split_id is above the options' split_tensors";
    }
    if (tensor->split_id > 0 && (tensor->dims == 0 || tensor->first_row > tensor->total_rows ||
                                 tensor->shape[0] > tensor->total_rows - tensor->first_row)) {
        return "its rows do not lie within total_rows";
    }
    return NULL;
}

static bool copy_numbers(rumor_arena *arena, const uint64_t **numbers, uint32_t count)
{
    if (!*numbers) {
        return true;
    }
    uint64_t *copy = RUMOR_NEW(arena, uint64_t, count);
    *numbers = copy ? memcpy(copy, *numbers, count * sizeof *copy) : NULL;
    return copy;
}

static rumor_status adopt(rumor_optimizer *optimizer, const rumor_tensor *given, size_t index,
                          rumor_error *err)
{
    rumor_engine_tensor *own = &optimizer->tensors[index];
    if (!given->name || !*given->name) {
        return rumor_fail(err, RUMOR_INVALID, "tensors[%zu] needs a name", index);
    }
    const char *fault = find_fault(given, optimizer->split_tensors, &own->count);
    if (fault) {
        return rumor_fail(err, RUMOR_INVALID, "tensor '%s': %s", given->name, fault);
    }
    if (given->role == RUMOR_TRAINABLE && given->dtype > RUMOR_FP16) {
        return rumor_fail(err, RUMOR_INVALID,
                          "tensor '%s': cannot train %s; use fp32, bf16 or fp16", given->name,
                          rumor_dtype_name(given->dtype));
    }
    own->tensor = *given;
    own->tensor.size = sizeof *given;
    own->own_group = RUMOR_COMMON_GROUP;
    own->tensor.name = rumor_arena_strdup(&optimizer->arena, given->name);
    if (!own->tensor.name || !copy_numbers(&optimizer->arena, &own->tensor.shape, given->dims) ||
        !copy_numbers(&optimizer->arena, &own->tensor.strides, given->dims)) {
        return rumor_fail_memory(err, "a tensor's description");
    }
    return rumor_tensor_check_address(own, "data", given->data, err);
}

static int by_name(const void *left, const void *right)
{
    return strcmp(((const rumor_engine_tensor *)left)->tensor.name,
                  ((const rumor_engine_tensor *)right)->tensor.name);
}

static uintptr_t address_of(const rumor_engine_tensor *tensor)
{
    return (uintptr_t)tensor->tensor.data;
}

static int by_address(const void *left, const void *right)
{
    return (address_of(left) > address_of(right)) - (address_of(left) < address_of(right));
}

/* Reorders `sorted`. Weights that overlap would be stepped twice, in a race. */
static rumor_status refuse_repeats(rumor_engine_tensor *sorted, size_t count, rumor_error *err)
{
    qsort(sorted, count, sizeof *sorted, by_name);
    for (size_t i = 1; i < count; i++) {
        if (by_name(&sorted[i - 1], &sorted[i]) == 0) {
            return rumor_fail(err, RUMOR_INVALID, "two tensors are named '%s'",
                              sorted[i].tensor.name);
        }
    }
    qsort(sorted, count, sizeof *sorted, by_address);
    const rumor_engine_tensor *last = NULL;
    for (size_t i = 0; i < count; i++) {
        if (sorted[i].tensor.role != RUMOR_TRAINABLE || sorted[i].count == 0) {
            continue;
        }
        if (last && address_of(&sorted[i]) - address_of(last) <
                        last->count * rumor_dtype_size(last->tensor.dtype)) {
            return rumor_fail(err, RUMOR_INVALID,
                              "tensors '%s' and '%s' share memory; register a tied weight once",
                              last->tensor.name, sorted[i].tensor.name);
        }
        last = &sorted[i];
    }
    return RUMOR_OK;
}

rumor_status rumor_tensors_adopt(rumor_optimizer *optimizer, const rumor_optimizer_options *options,
                                 rumor_error *err)
{
    size_t count = options->tensor_count;
    if (count > MAX_TENSORS || options->split_tensors > MAX_TENSORS) {
        return rumor_fail(err, RUMOR_INVALID, "an optimizer takes at most %d tensors", MAX_TENSORS);
    }
    if (count > 0 && !options->tensors) {
        return rumor_fail(err, RUMOR_INVALID, "tensor_count is %zu, but tensors is NULL", count);
    }
    optimizer->tensors = RUMOR_NEW(&optimizer->arena, rumor_engine_tensor, count);
    if (!optimizer->tensors) {
        return rumor_fail_memory(err, "the list of tensors");
    }
    uint64_t elements = 0;
    for (size_t i = 0; i < count; i++) {
        rumor_tensor known;
        const char *given = (const char *)options->tensors + i * options->tensors[0].size;
        RUMOR_TRY(rumor_sized_read(&known, sizeof known, given, "rumor_tensor", err));
        RUMOR_TRY(adopt(optimizer, &known, i, err));
        elements += optimizer->tensors[i].count;
    }
    if (elements > MAX_ELEMENTS) {
        return rumor_fail(err, RUMOR_INVALID, "the tensors have more than 2^40 elements in all");
    }
    optimizer->layout.tensors = optimizer->tensors;
    optimizer->layout.tensor_count = count;

    rumor_engine_tensor *sorted = calloc(count + 1, sizeof *sorted);
    if (!sorted) {
        return rumor_fail_memory(err, "the list of tensors");
    }
    memcpy(sorted, optimizer->tensors, count * sizeof *sorted);
    rumor_status status = refuse_repeats(sorted, count, err);
    free(sorted);
    return status;
}
