/* An optimizer over a few tensors on $RUMOR_TEST_DEVICE, seen from the host as doubles. */
#include "tests/unit/optim/rig.h"

#include <stdlib.h>
#include <string.h>

#include "common/dtype.h"

enum { MARGIN = 256, MARGIN_BYTE = 0x5A };

static const char *device_name(void)
{
    const char *name = getenv("RUMOR_TEST_DEVICE");
    return name ? name : "cpu";
}

char *rig_json(rumor_arena *arena, const char *quoted)
{
    char *json = rumor_arena_strdup(arena, quoted);
    for (char *quote = json; (quote = strchr(quote, '\''));) {
        *quote = '"';
    }
    return json;
}

static void copy(rig *r, void *to, const void *from, size_t bytes)
{
    ASSERT_OK(rumor_device_copy_now(&r->device, to, from, bytes, NULL, &err));
}

void *rig_array(rig *r, rumor_dtype type, size_t count, size_t misalignment)
{
    assert_true(r->array_count < RIG_ARRAYS);
    size_t begin = MARGIN + misalignment * rumor_dtype_size(type);
    size_t end = begin + count * rumor_dtype_size(type);
    void *block = NULL;
    ASSERT_OK(r->device.ops->allocate(&r->device, end + MARGIN, &block, &err));
    char margin[MARGIN];
    memset(margin, MARGIN_BYTE, sizeof margin);
    copy(r, (char *)block + begin - MARGIN, margin, MARGIN);
    copy(r, (char *)block + end, margin, MARGIN);
    r->arrays[r->array_count].block = block;
    r->arrays[r->array_count].begin = begin;
    r->arrays[r->array_count++].end = end;
    return (char *)block + begin;
}

void *rig_flat(rig *r, rumor_dtype type)
{
    return rig_array(r, type, r->layout->flat_count, 0);
}

void *rig_at(const rig *r, void *flat, rumor_dtype type, size_t tensor)
{
    return (char *)flat + r->layout->tensors[tensor].flat_begin * rumor_dtype_size(type);
}

void rig_open(rig *r)
{
    ASSERT_OK(rumor_device_open(device_name(), &r->device, &err));
    r->options.size = sizeof r->options;
    r->options.device = device_name();
    r->options.description = rig_json(&r->arena, r->description);
    r->options.tensors = r->tensors;
    r->options.tensor_count = RUMOR_MAX(r->options.tensor_count, 1);
    for (size_t i = 0; i < r->options.tensor_count; i++) {
        rumor_tensor *tensor = &r->tensors[i];
        r->weights[i] = rig_array(r, tensor->dtype, r->sizes[i], r->misalignment);
        r->gradients[i] = rig_array(r, tensor->dtype, r->sizes[i], r->misalignment * (i % 3));
        tensor->size = sizeof *tensor;
        tensor->name = rumor_arena_printf(&r->arena, "t%zu", i);
        tensor->data = r->weights[i];
        tensor->shape = &r->sizes[i];
        tensor->dims = 1;
    }
    ASSERT_OK(rumor_optimizer_create(&r->options, &r->optimizer, &err));
    ASSERT_OK(rumor_optimizer_bind(r->optimizer, NULL, r->gradients, &err));
    r->layout = rumor_engine_describe(r->optimizer);
}

void rig_close(rig *r)
{
    rumor_optimizer_destroy(r->optimizer);
    for (size_t i = 0; i < r->array_count; i++) {
        char margins[2 * MARGIN];
        char untouched[2 * MARGIN];
        memset(untouched, MARGIN_BYTE, sizeof untouched);
        copy(r, margins, r->arrays[i].block + r->arrays[i].begin - MARGIN, MARGIN);
        copy(r, margins + MARGIN, r->arrays[i].block + r->arrays[i].end, MARGIN);
        assert_memory_equal(margins, untouched, sizeof margins);
        r->device.ops->release(&r->device, r->arrays[i].block);
    }
    rumor_arena_free(&r->arena);
}

void rig_put(rig *r, void *array, rumor_dtype type, const double *values, size_t count)
{
    void *raw = rumor_arena_alloc(&r->arena, count, rumor_dtype_size(type));
    rumor_dtype_convert(raw, type, values, RUMOR_FP64, count);
    copy(r, array, raw, count * rumor_dtype_size(type));
}

void rig_fill(rig *r, void *array, rumor_dtype type, double value, size_t count)
{
    double *values = RUMOR_NEW(&r->arena, double, count);
    for (size_t i = 0; i < count; i++) {
        values[i] = value;
    }
    rig_put(r, array, type, values, count);
}

double *rig_get(rig *r, const void *array, rumor_dtype type, size_t count)
{
    void *raw = rumor_arena_alloc(&r->arena, count, rumor_dtype_size(type));
    double *values = RUMOR_NEW(&r->arena, double, count);
    copy(r, raw, array, count * rumor_dtype_size(type));
    rumor_dtype_convert(values, RUMOR_FP64, raw, type, count);
    return values;
}

double *rig_weights(rig *r, size_t tensor)
{
    return rig_get(r, r->weights[tensor], r->tensors[tensor].dtype, r->sizes[tensor]);
}

double *rig_slot(rig *r, int32_t tensor, const char *name)
{
    for (size_t i = 0; i < rumor_engine_state_count(r->optimizer); i++) {
        rumor_state_entry entry = rumor_engine_state(r->optimizer, i);
        if (entry.tensor == tensor && strcmp(entry.slot, name) == 0) {
            return rig_get(r, entry.data, entry.dtype, entry.count);
        }
    }
    FAIL("tensor %d has no slot '%s'", tensor, name);
}

void rig_set_weight(rig *r, size_t tensor, double value)
{
    rig_fill(r, r->weights[tensor], r->tensors[tensor].dtype, value, r->sizes[tensor]);
}

void rig_set_gradient(rig *r, size_t tensor, double value)
{
    rig_fill(r, r->gradients[tensor], r->tensors[tensor].dtype, value, r->sizes[tensor]);
}

void rig_step(rig *r)
{
    ASSERT_OK(rumor_optimizer_step(r->optimizer, NULL, &err));
}

void rig_update(rig *r, const rumor_update *update, const rumor_mix *mix)
{
    if (update) {
        ASSERT_OK(rumor_engine_measure(r->optimizer, update, NULL, &err));
    }
    ASSERT_OK(rumor_engine_apply(r->optimizer, update, mix, mix != NULL, NULL, &err));
}

rumor_engine_stats rig_stats(rig *r)
{
    rumor_engine_stats stats;
    ASSERT_OK(rumor_engine_read_stats(r->optimizer, true, NULL, &stats, &err));
    return stats;
}

bool rig_use_kernels(size_t index)
{
    const char *levels[3] = {"portable"};
    size_t count = 1;
#ifdef __x86_64__
    bool on_cpu = strcmp(device_name(), "cpu") == 0;
    if (on_cpu && __builtin_cpu_supports("avx2")) {
        levels[count++] = "avx2";
    }
    if (on_cpu && __builtin_cpu_supports("avx512dq")) {
        levels[count++] = "avx512";
    }
#endif
    setenv("RUMOR_SIMD", index < count ? levels[index] : "", 1);
    return index < count;
}
