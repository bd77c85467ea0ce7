#include "tests/unit/kernels/tensors.h"

#include <math.h>
#include <stdlib.h>

#include "common/arena.h"
#include "common/random.h"
#include "tests/unit/check.h"

enum { GUARD = 64, MAX_TENSORS = 16, BLAS_THREADS = 1 };
static const float GUARD_VALUE = -777;

rumor_model_kernels *kernels;

static rumor_device device;
static void *stream;
static rumor_arena arena;
static uint64_t seed = 1;
static size_t shift;
static tensor guarded[MAX_TENSORS];
static size_t guarded_count;

int tensors_open(void **state)
{
    (void)state;
    const char *name = getenv("RUMOR_TEST_DEVICE");
    ASSERT_OK(rumor_device_open(name ? name : "cpu", &device, &err));
    ASSERT_OK(device.ops->create_stream(&device, &stream, &err));
    ASSERT_OK(rumor_model_kernels_open(&device, BLAS_THREADS, stream, &kernels, &err));
    return 0;
}

int tensors_close(void **state)
{
    (void)state;
    if (kernels) {
        rumor_model_kernels_close(kernels);
        device.ops->destroy_stream(&device, stream);
    }
    return 0;
}

static void copy(float *to, const float *from, size_t count)
{
    ASSERT_OK(rumor_device_copy_now(&device, to, from, count * sizeof *to, stream, &err));
}

void tensor_store(tensor values)
{
    copy(values.data, values.host, values.count);
}

void tensor_fetch(tensor values)
{
    copy(values.host, values.data, values.count);
}

tensor tensor_random(size_t count, float range)
{
    size_t start = GUARD + shift;
    tensor whole = {.count = start + count + GUARD};
    whole.host = RUMOR_NEW(&arena, float, whole.count);
    void *memory;
    ASSERT_OK(device.ops->allocate(&device, whole.count * sizeof(float), &memory, &err));
    whole.data = memory;
    for (size_t i = 0; i < whole.count; i++) {
        bool inside = i >= start && i < start + count;
        whole.host[i] = inside ? range * (float)(2 * rumor_random_unit(&seed) - 1) : GUARD_VALUE;
    }
    tensor_store(whole);
    assert_true(guarded_count < MAX_TENSORS);
    guarded[guarded_count++] = whole;
    return (tensor){count, whole.host + start, whole.data + start};
}

void tensors_shift(size_t floats)
{
    shift = floats;
}

void tensors_release(void)
{
    while (guarded_count > 0) {
        tensor whole = guarded[--guarded_count];
        tensor_fetch(whole);
        device.ops->release(&device, whole.data);
        for (size_t i = 0; i < GUARD; i++) {
            assert_true(whole.host[shift + i] == GUARD_VALUE);
            assert_true(whole.host[whole.count - 1 - i] == GUARD_VALUE);
        }
    }
    rumor_arena_free(&arena);
}

tensor tensor_for_gradient(size_t count, bool accumulate)
{
    return tensor_random(count, accumulate ? 1 : NAN);
}

double *expected_values(size_t count)
{
    return RUMOR_NEW(&arena, double, count);
}

void tensor_expect(const char *what, tensor values, bool accumulate, const double *want,
                   double tolerance)
{
    float *got = RUMOR_NEW(&arena, float, values.count);
    copy(got, values.data, values.count);
    for (size_t i = 0; i < values.count; i++) {
        double total = want[i] + (accumulate ? values.host[i] : 0);
        bool close = fabs(got[i] - total) <= tolerance * (1 + fabs(total));
        if (isnan(total) ? !isnan(got[i]) : !close) {
            fail_msg("%s: element %zu of %zu is %.9g, not %.9g (accumulate %d, shift %zu)", what, i,
                     values.count, got[i], total, accumulate, shift);
        }
    }
}
