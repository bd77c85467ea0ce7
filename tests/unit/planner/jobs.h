/* Jobs for the planner's tests, written briefly or drawn at random. */
#ifndef RUMOR_TESTS_UNIT_PLANNER_JOBS_H
#define RUMOR_TESTS_UNIT_PLANNER_JOBS_H

#include "common/macros.h"
#include "coordinator/plan/plan.h"
#include "tests/unit/check.h"

enum { X_FEATURES = 5, CLASSES = 4 };

/* Zero takes a default: one replica, stage, model rank and micro-batch, and a batch of 12. */
typedef struct {
    /* "NAME KIND INPUT... [FEATURES] [@STAGE] [/POLICY]", joined by "; ". */
    const char *ops;
    uint32_t replicas, stages, width, batch, micro_batches;
    const char *more; /* other fields of the job, as JSON members */
} test_job;

/* Normalised, with data.features = X_FEATURES. */
Rumor__V1__JobSpec *test_spec(rumor_arena *arena, const test_job *job);
Rumor__V1__Plan *test_plan_spec(rumor_arena *arena, const Rumor__V1__JobSpec *spec);
Rumor__V1__Plan *test_plan(rumor_arena *arena, const test_job *job);

/* A model with branches and one or two losses, on up to `most` stages and model ranks. */
test_job test_random_job(rumor_arena *arena, uint64_t seed, uint32_t most);

/* For cmocka: an arena as the test's state. */
int test_arena_setup(void **state);
int test_arena_teardown(void **state);
#define ARENA_TEST(test)                                                                           \
    cmocka_unit_test_setup_teardown(test, test_arena_setup, test_arena_teardown)

#endif
