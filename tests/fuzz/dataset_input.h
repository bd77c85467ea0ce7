/* Loads a fuzzer's input as a data file, and reads a batch from it. */
#ifndef RUMOR_TESTS_FUZZ_DATASET_INPUT_H
#define RUMOR_TESTS_FUZZ_DATASET_INPUT_H

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "worker/runtime/data.h"

static inline void read_last_sample(const rumor_dataset *data)
{
    float *row = calloc(data->x.features, sizeof *row);
    rumor_dataset_gather_x(data, &(uint64_t){data->x.samples - 1}, 1, row);
    assert(isfinite(row[data->x.features - 1]));
    free(row);
}

/* -1 keeps an input of another format out of the corpus. */
static inline int load_as_dataset(const uint8_t *bytes, size_t size, uint8_t first_byte)
{
    if (size == 0 || bytes[0] != first_byte) {
        return -1;
    }
    int file = memfd_create("input", 0);
    if (write(file, bytes, size) != (ssize_t)size) {
        abort();
    }
    char path[32];
    snprintf(path, sizeof path, "/dev/fd/%d", file);
    for (uint32_t classes = 0; classes <= 10; classes += 10) {
        rumor_dataset_options options = {path, path, .scale = 1, .classes = classes};
        rumor_dataset data;
        rumor_error err;
        if (rumor_dataset_load(&options, &data, &err) != RUMOR_OK) {
            assert(strstr(err.message, path));
            break;
        }
        read_last_sample(&data);
        rumor_dataset_free(&data);
    }
    close(file);
    return 0;
}

#endif
