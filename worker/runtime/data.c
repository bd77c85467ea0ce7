#include "worker/runtime/data.h"

#include <inttypes.h>
#include <math.h>

#include "common/dtype.h"
#include "common/macros.h"
#include "common/simd.h"

/* Labels travel as floats, which count exactly up to here. */
enum { MAX_CLASSES = 1 << 24 };

static const void *element_at(const rumor_array *array, size_t position)
{
    return (const char *)array->data + position * rumor_dtype_size(array->dtype);
}

RUMOR_SIMD_CLONES static void scale_bytes(float *to, const uint8_t *from, size_t count, float scale)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        to[i] = (float)from[i] * scale;
    }
}

static void read_values(const rumor_array *array, size_t first, size_t count, float scale,
                        float *values)
{
    if (array->dtype == RUMOR_UINT8) {
        scale_bytes(values, element_at(array, first), count, scale);
        return;
    }
    rumor_dtype_convert(values, RUMOR_FP32, element_at(array, first), array->dtype, count);
#pragma omp simd
    for (size_t i = 0; i < count; i++) {
        values[i] *= scale;
    }
}

static rumor_status check_finite(const char *path, const rumor_array *array, float scale,
                                 rumor_error *err)
{
    if (!rumor_dtype_is_float(array->dtype) && isfinite(scale * 0x1p63F)) {
        return RUMOR_OK;
    }
    float values[1024];
    size_t total = array->samples * array->features;
    for (size_t first = 0; first < total; first += RUMOR_COUNT(values)) {
        size_t count = RUMOR_MIN(total - first, RUMOR_COUNT(values));
        read_values(array, first, count, scale, values);
        for (size_t i = 0; i < count; i++) {
            if (!isfinite(values[i])) {
                return rumor_fail(err, RUMOR_INVALID, "%s: value %zu of sample %zu is %s", path,
                                  (first + i) % array->features, (first + i) / array->features,
                                  isnan(values[i]) ? "NaN" : "infinite as fp32");
            }
        }
    }
    return RUMOR_OK;
}

static rumor_status check_labels(const char *path, const rumor_array *labels, uint32_t classes,
                                 rumor_error *err)
{
    if (labels->features != 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s has %" PRIu32 " values a sample, but cross-entropy takes one class "
                          "number; turn one-hot rows into numbers with argmax",
                          path, labels->features);
    }
    if (classes > MAX_CLASSES) {
        return rumor_fail(err, RUMOR_INVALID, "%s: %" PRIu32 " classes are above the limit of %d",
                          path, classes, MAX_CLASSES);
    }
    for (size_t i = 0; i < labels->samples; i++) {
        double label;
        rumor_dtype_convert(&label, RUMOR_FP64, element_at(labels, i), labels->dtype, 1);
        if (!(label >= 0 && label < classes && label == floor(label))) {
            return rumor_fail(err, RUMOR_INVALID,
                              "%s: sample %zu has the label %.10g, but the model's classes are "
                              "the whole numbers from 0 to %" PRIu32,
                              path, i, label, classes - 1);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_values(const char *path, const rumor_array *array, uint32_t features,
                                 float scale, rumor_error *err)
{
    if (features != 0 && array->features != features) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s has %" PRIu32 " values a sample, but the model takes %" PRIu32, path,
                          array->features, features);
    }
    return check_finite(path, array, scale, err);
}

static rumor_status load_files(const rumor_dataset_options *options, rumor_dataset *data,
                               rumor_error *err)
{
    RUMOR_TRY(rumor_array_read(options->x_path, &data->x, err));
    if (data->x.samples == 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s holds no samples", options->x_path);
    }
    RUMOR_TRY(check_values(options->x_path, &data->x, options->features, (float)data->scale, err));
    if (!options->y_path || !*options->y_path) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_array_read(options->y_path, &data->y, err));
    if (data->y.samples != data->x.samples) {
        return rumor_fail(err, RUMOR_INVALID, "%s has %" PRIu64 " samples, but %s has %" PRIu64,
                          options->x_path, data->x.samples, options->y_path, data->y.samples);
    }
    if (options->classes > 0) {
        return check_labels(options->y_path, &data->y, options->classes, err);
    }
    return check_values(options->y_path, &data->y, options->y_features, 1, err);
}

rumor_status rumor_dataset_load(const rumor_dataset_options *options, rumor_dataset *out,
                                rumor_error *err)
{
    *out = (rumor_dataset){.scale = options->scale};
    rumor_status status = load_files(options, out, err);
    if (status != RUMOR_OK) {
        rumor_dataset_free(out);
    }
    return status;
}

void rumor_dataset_free(rumor_dataset *data)
{
    rumor_array_free(&data->x);
    rumor_array_free(&data->y);
    data->scale = 0;
}

static void gather(const rumor_array *array, float scale, const uint64_t *indices, size_t count,
                   float *rows)
{
    size_t features = array->features;
    for (size_t i = 0; i < count; i++) {
        read_values(array, indices[i] * features, features, scale, rows + i * features);
    }
}

void rumor_dataset_gather_x(const rumor_dataset *data, const uint64_t *indices, size_t count,
                            float *rows)
{
    gather(&data->x, (float)data->scale, indices, count, rows);
}

void rumor_dataset_gather_y(const rumor_dataset *data, const uint64_t *indices, size_t count,
                            float *rows)
{
    gather(&data->y, 1, indices, count, rows);
}
