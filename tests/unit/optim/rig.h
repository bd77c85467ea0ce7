/* An optimizer over a few tensors on $RUMOR_TEST_DEVICE, seen from the host as doubles. */
#ifndef RUMOR_TESTS_UNIT_OPTIM_RIG_H
#define RUMOR_TESTS_UNIT_OPTIM_RIG_H

#include <math.h>

#include "common/arena.h"
#include "common/macros.h"
#include "tests/unit/check.h"
#include "worker/optim/engine.h"

enum { RIG_TENSORS = 6, RIG_ARRAYS = 64 };

/* Fill in the first part; rig_open fills in the rest. Tensor i is named "t<i>". */
typedef struct {
    const char *description; /* JSON with ' for " */
    rumor_optimizer_options options;
    uint64_t sizes[RIG_TENSORS];
    rumor_tensor tensors[RIG_TENSORS];
    size_t misalignment; /* of the weights and gradients, in elements */

    rumor_arena arena;
    rumor_device device;
    rumor_optimizer *optimizer;
    const rumor_engine_layout *layout;
    void *weights[RIG_TENSORS];
    void *gradients[RIG_TENSORS];
    struct {
        char *block;
        size_t begin;
        size_t end;
    } arrays[RIG_ARRAYS];
    size_t array_count;
} rig;

char *rig_json(rumor_arena *arena, const char *quoted);

/* One tensor unless options.tensor_count says otherwise. Weights and gradients start at 0. */
void rig_open(rig *r);
/* Also checks that nothing wrote just outside an array. */
void rig_close(rig *r);

/* Zeroed device memory. */
void *rig_array(rig *r, rumor_dtype type, size_t count, size_t misalignment);
void *rig_flat(rig *r, rumor_dtype type);
void *rig_at(const rig *r, void *flat, rumor_dtype type, size_t tensor);

void rig_put(rig *r, void *array, rumor_dtype type, const double *values, size_t count);
void rig_fill(rig *r, void *array, rumor_dtype type, double value, size_t count);
/* The rig owns the result. */
double *rig_get(rig *r, const void *array, rumor_dtype type, size_t count);
double *rig_weights(rig *r, size_t tensor);
double *rig_slot(rig *r, int32_t tensor, const char *name);

/* Give every element of a tensor one value. */
void rig_set_weight(rig *r, size_t tensor, double value);
void rig_set_gradient(rig *r, size_t tensor, double value);

void rig_step(rig *r);
/* rumor_engine_measure, then rumor_engine_apply. */
void rig_update(rig *r, const rumor_update *update, const rumor_mix *mix);
rumor_engine_stats rig_stats(rig *r);

/* Choose the `index`-th set of kernels that this device has. False after the last, which also
 * restores the default. */
bool rig_use_kernels(size_t index);

#define assert_near(got, want)                                                                     \
    do {                                                                                           \
        double got_value = (got);                                                                  \
        if (!(fabs(got_value - (want)) <= 2e-6 * fabs((double)(want)))) {                          \
            fail_msg("%s is %.9g, not %.9g", #got, got_value, (double)(want));                     \
        }                                                                                          \
    } while (0)

#endif
