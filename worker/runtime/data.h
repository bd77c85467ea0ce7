/* A declared model's samples. They stay in their stored type until a batch is asked for. */
#ifndef RUMOR_WORKER_RUNTIME_DATA_H
#define RUMOR_WORKER_RUNTIME_DATA_H

#include <stdint.h>

#include "common/formats/array.h"

typedef struct {
    const char *x_path;
    const char *y_path; /* NULL or "": the model reads no `y` */
    double scale;       /* multiplies x */
    uint32_t features;  /* that a sample of x must have; 0: any */
    /* For cross-entropy, the number of scores: y must hold one whole number below it a sample. */
    uint32_t classes;
    uint32_t y_features; /* otherwise, that a sample of y must have; 0: any */
} rumor_dataset_options;

/* Zero is an empty one. Once loaded, any thread may read it. */
typedef struct {
    rumor_array x; /* x.samples is at least 1, and x.features is the width of a sample */
    rumor_array y;
    double scale;
} rumor_dataset;

/* Read and check both files: their counts and widths, the labels' range, and that every value is
 * finite as fp32. Errors name the file and the sample. A failure leaves *out empty. */
rumor_status rumor_dataset_load(const rumor_dataset_options *options, rumor_dataset *out,
                                rumor_error *err);
void rumor_dataset_free(rumor_dataset *data);

/* Fill `count` rows of host memory with the samples at `indices` (see rumor_sample_indices).
 * Labels become floats too. */
void rumor_dataset_gather_x(const rumor_dataset *data, const uint64_t *indices, size_t count,
                            float *rows);
void rumor_dataset_gather_y(const rumor_dataset *data, const uint64_t *indices, size_t count,
                            float *rows);

#endif
