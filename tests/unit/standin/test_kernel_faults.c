/* Kernels on the host: right ones give right results, and faulty ones are caught. */
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/standin/child.h"
#include "tests/unit/standin/samples.h"

typedef struct {
    sample_fault fault;
    const char *rule;
} fault_case;

typedef struct {
    cudaError_t (*sample)(float *out, sample_fault fault);
    sample_fault fault;
    bool other_order;
} trial;

static void run_trial(const void *argument)
{
    const trial *run = argument;
    SUCCEEDS(cudaSetDevice(0));
    float *out = new_zeros(2 * SAMPLE_THREADS);
    if (run->other_order) {
        SUCCEEDS(sample_overwrite(out, 1, 1));
    }
    SUCCEEDS(run->sample(out, run->fault));
    float got[2 * SAMPLE_THREADS];
    fetch(got, out, RUMOR_COUNT(got));
    for (int i = 0; run->sample == sample_rotate && i < 2 * SAMPLE_THREADS; i++) {
        CHECK(got[i] == (i + SAMPLE_ROUNDS) % SAMPLE_THREADS);
    }
    for (int i = 0; run->sample == sample_shuffle && i < SAMPLE_THREADS; i++) {
        int sum_of_half = 16 * (i - i % 16) + 120;
        CHECK(got[i] == sum_of_half + (i % 32 == 31 ? i : i + 1));
    }
}

static void try_in_both_orders(cudaError_t (*sample)(float *out, sample_fault fault),
                               const fault_case *cases, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        in_child(run_trial, &(trial){sample, cases[i].fault, false}, cases[i].rule);
        in_child(run_trial, &(trial){sample, cases[i].fault, true}, cases[i].rule);
    }
}

static void misuse_of_shared_memory_and_barriers_is_caught(void **state)
{
    (void)state;
    static const fault_case cases[] = {
        {NO_FAULT, NULL},
        {NO_BARRIER_AFTER_WRITE, "a __syncthreads lies between"},
        {NO_BARRIER_AFTER_READ, "a __syncthreads lies between"},
        {TWO_WRITERS, "writes what another wrote"},
        {SLOT_LEFT_UNWRITTEN, "before it is read"},
        {SLOT_PAST_THE_END, "an index lies within its array"},
        {THREAD_SKIPS_BARRIER, "reaches its __syncthreads: 63 of 64"},
        {TWO_BARRIERS, "meet at the same __syncthreads"},
    };
    try_in_both_orders(sample_rotate, cases, RUMOR_COUNT(cases));
}

static void wrong_shuffles_are_caught(void **state)
{
    (void)state;
    static const fault_case cases[] = {
        {NO_FAULT, NULL},
        {MASK_LACKS_CALLER, "mask names its caller"},
        {MASK_LACKS_SOURCE, "mask names its caller and the lane that it reads"},
        {SOURCE_BEYOND_WARP, "the lane that it reads"},
        {MASKS_DIFFER, "takes part in it, with that mask"},
        {LANE_SKIPS_SHUFFLE, "takes part in it"},
        {LANE_HAS_ENDED, "takes part in it"},
    };
    try_in_both_orders(sample_shuffle, cases, RUMOR_COUNT(cases));
}

typedef struct {
    size_t to, from; /* in an allocation of ten floats */
    enum { DEVICE, FREED, HOST, PINNED } source;
    const char *rule;
    bool by_intrinsic;
} copy_case;

static void run_copy(const void *argument)
{
    const copy_case *copy = argument;
    SUCCEEDS(cudaSetDevice(0));
    void *from = new_zeros(10);
    float *to = new_zeros(10);
    if (copy->source == FREED) {
        SUCCEEDS(cudaFree(from));
    } else if (copy->source == HOST) {
        from = aligned_alloc(16, 48);
    } else if (copy->source == PINNED) {
        SUCCEEDS(cudaMallocHost(&from, 48));
    }
    SUCCEEDS(sample_copy(to + copy->to, (float *)from + copy->from, copy->by_intrinsic, NULL));
    SUCCEEDS(cudaDeviceSynchronize());
}

static void misaligned_and_stray_accesses_are_caught(void **state)
{
    (void)state;
    const char *aligned = "an address is aligned for its type";
    copy_case cases[] = {
        {.to = 4, .from = 4},
        {.source = PINNED},
        {.from = 1, .rule = aligned},
        {.to = 2, .rule = aligned},
        {.from = 8, .rule = "pinned memory: it reads"},
        {.to = 8, .rule = "pinned memory: it writes"},
        {.source = FREED, .rule = "stays within live allocations"},
        {.source = HOST, .rule = "stays within live allocations"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        in_child(run_copy, &cases[i], cases[i].rule);
        cases[i].by_intrinsic = true;
        in_child(run_copy, &cases[i], cases[i].rule);
    }
}

static void overwrite_twice(const void *unused)
{
    (void)unused;
    SUCCEEDS(cudaSetDevice(0));
    float *out = new_zeros(2);
    SUCCEEDS(sample_overwrite(out, 3, 1024));
    SUCCEEDS(sample_overwrite(out + 1, 3, 1024));
    float got[2];
    fetch(got, out, 2);
    CHECK(got[0] == 0 && got[1] == 3 * 1024 - 1);
}

static void a_race_in_device_memory_gives_results_that_differ(void **state)
{
    (void)state;
    in_child(overwrite_twice, NULL, NULL);
}

static void launch_beyond_limits(const void *unused)
{
    (void)unused;
    SUCCEEDS(cudaSetDevice(0));
    RETURNS(sample_overwrite(NULL, 0, 1), cudaErrorInvalidConfiguration);
    RETURNS(sample_overwrite(NULL, 1U << 31, 1), cudaErrorInvalidConfiguration);
    RETURNS(sample_overwrite(NULL, 1, 0), cudaErrorInvalidConfiguration);
    RETURNS(sample_overwrite(NULL, 1, 1025), cudaErrorInvalidConfiguration);
}

static void a_launch_beyond_the_limits_is_refused(void **state)
{
    (void)state;
    in_child(launch_beyond_limits, NULL, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(misuse_of_shared_memory_and_barriers_is_caught),
        cmocka_unit_test(wrong_shuffles_are_caught),
        cmocka_unit_test(misaligned_and_stray_accesses_are_caught),
        cmocka_unit_test(a_race_in_device_memory_gives_results_that_differ),
        cmocka_unit_test(a_launch_beyond_the_limits_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
