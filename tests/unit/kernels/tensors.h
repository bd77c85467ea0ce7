/* Test tensors on the device of $RUMOR_TEST_DEVICE, each with a copy on the host. */
#ifndef RUMOR_TESTS_UNIT_KERNELS_TENSORS_H
#define RUMOR_TESTS_UNIT_KERNELS_TENSORS_H

#include "worker/backend/model_kernels.h"

typedef struct {
    size_t count;
    float *host; /* what it was filled with, until tensor_fetch */
    float *data;
} tensor;

extern rumor_model_kernels *kernels;

/* A cmocka group's set-up and tear-down. */
int tensors_open(void **state);
int tensors_close(void **state);

/* Uniform in [-range, range], with guards on both sides. NaN as the range fills it with NaN. */
tensor tensor_random(size_t count, float range);
/* Tensors made from now on start this many floats after an aligned address. */
void tensors_shift(size_t floats);
/* Check every guard, and release every tensor. */
void tensors_release(void);

void tensor_store(tensor values);
void tensor_fetch(tensor values);

/* A gradient to write to: random when it accumulates, and otherwise NaN, which must not be read. */
tensor tensor_for_gradient(size_t count, bool accumulate);
/* Zeroed, and released with the tensors. */
double *expected_values(size_t count);
/* Each value is `want`, plus its start if it accumulates, within tolerance * (1 + |that|). */
void tensor_expect(const char *what, tensor values, bool accumulate, const double *want,
                   double tolerance);

#endif
