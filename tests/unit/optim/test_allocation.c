/* A step allocates nothing. mk/optim.mk links this program with the allocators wrapped. */
#include <stdatomic.h>

#include "tests/unit/optim/rig.h"

static atomic_int allocations;

#define COUNTED(result, name, parameters, arguments)                                               \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters;                                                               \
    result __wrap_##name parameters                                                                \
    {                                                                                              \
        allocations++;                                                                             \
        return __real_##name arguments;                                                            \
    }

COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(void *, realloc, (void *memory, size_t size), (memory, size))
COUNTED(int, posix_memalign, (void **out, size_t alignment, size_t size), (out, alignment, size))

static void the_fullest_step_allocates_nothing(void **state)
{
    (void)state;
    rig r = {.description = "{'kind':'lamb','clipNorm':1,'dynamicLossScale':true}",
             .options = {.tensor_count = 2, .micro_batches = 2, .threads = 2},
             .sizes = {70 * RUMOR_CHUNK, 5},
             .tensors = {{.dtype = RUMOR_FP32}, {.dtype = RUMOR_BF16}}};
    rig_open(&r);
    float *flat = rig_flat(&r, RUMOR_FP32);
    const void *inbox = rig_flat(&r, RUMOR_BF16);
    double present[2];
    rumor_update update = {.lr_scale = 1,
                           .delta_scale = 1,
                           .reduced = flat,
                           .replicas = (const double[]){2},
                           .present = present};
    rumor_mix mix = {.wire = RUMOR_BF16,
                     .outbox = rig_flat(&r, RUMOR_BF16),
                     .mixes = true,
                     .snapshots = true,
                     .keep = 1,
                     .inbox_count = 1,
                     .inboxes = &inbox,
                     .shares = (const float[]){0.5F}};
    int before = allocations;
    assert_true(before > 0);

    ASSERT_OK(rumor_optimizer_tune(r.optimizer, 0, &(rumor_hyperparameter){"lr", 1}, 1, &err));
    ASSERT_OK(rumor_optimizer_accumulate(r.optimizer, NULL, &err));
    ASSERT_OK(rumor_optimizer_bind(r.optimizer, r.weights, (void *[]){r.gradients[0], NULL}, &err));
    ASSERT_OK(rumor_optimizer_accumulate(r.optimizer, NULL, &err));
    ASSERT_OK(rumor_engine_gather(r.optimizer, false, flat, present, NULL, &err));
    rig_update(&r, &update, &mix);
    assert_false(rig_stats(&r).non_finite);

    assert_int_equal(allocations, before);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_fullest_step_allocates_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
