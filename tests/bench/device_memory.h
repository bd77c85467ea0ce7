/* What the benchmarks of kernels share: random floats on a device, and giving up. */
#ifndef RUMOR_TESTS_BENCH_DEVICE_MEMORY_H
#define RUMOR_TESTS_BENCH_DEVICE_MEMORY_H

#include <stdio.h>
#include <stdlib.h>

#include "common/macros.h"
#include "common/random.h"
#include "worker/backend/device.h"

enum { PATTERN = 1 << 20, NO_DEVICE = 3 };

static rumor_error error;

static inline void must(rumor_status status)
{
    if (status != RUMOR_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static inline float *random_floats(rumor_device *device, size_t count)
{
    static float pattern[PATTERN];
    static uint64_t seed;
    if (seed == 0) {
        for (size_t i = 0; i < PATTERN; i++) {
            pattern[i] = (float)(rumor_random_unit(&seed) - 0.5);
        }
    }
    void *memory = NULL;
    must(device->ops->allocate(device, count * sizeof(float), &memory, &error));
    for (size_t done = 0; done < count; done += PATTERN) {
        must(device->ops->copy(device, (float *)memory + done, pattern,
                               RUMOR_MIN(count - done, PATTERN) * sizeof(float), NULL, &error));
    }
    return memory;
}

#endif
