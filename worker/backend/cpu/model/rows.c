#include "worker/backend/cpu/model/rows.h"

#include "common/simd.h"
#include "worker/backend/model_math.h"

/* A loop for each case: with the choice inside, the compiler would not vectorise it. */
#define STORE_EACH(to, accumulate, count, value)                                                   \
    do {                                                                                           \
        if (accumulate) {                                                                          \
            _Pragma("omp simd") for (size_t i = 0; i < (count); i++)                               \
            {                                                                                      \
                (to)[i] += (value);                                                                \
            }                                                                                      \
        } else {                                                                                   \
            _Pragma("omp simd") for (size_t i = 0; i < (count); i++)                               \
            {                                                                                      \
                (to)[i] = (value);                                                                 \
            }                                                                                      \
        }                                                                                          \
    } while (0)

RUMOR_SIMD_CLONES void rumor_row_add(size_t count, const float *a, const float *b, float *sum)
{
    STORE_EACH(sum, false, count, a[i] + b[i]);
}

RUMOR_SIMD_CLONES void rumor_row_activate(rumor_activation kind, size_t count, const float *x,
                                          float *y)
{
    switch (kind) {
    case RUMOR_RELU:
        STORE_EACH(y, false, count, rumor_activate(RUMOR_RELU, x[i]));
        break;
    case RUMOR_TANH:
        STORE_EACH(y, false, count, rumor_activate(RUMOR_TANH, x[i]));
        break;
    case RUMOR_GELU:
        STORE_EACH(y, false, count, rumor_activate(RUMOR_GELU, x[i]));
        break;
    }
}

RUMOR_SIMD_CLONES void rumor_row_activation_gradient(rumor_activation kind, size_t count,
                                                     const float *x, const float *dy,
                                                     rumor_gradient_out dx)
{
    float *to = dx.data;
    switch (kind) {
    case RUMOR_RELU:
        STORE_EACH(to, dx.accumulate, count, rumor_activation_gradient(RUMOR_RELU, x[i], dy[i]));
        break;
    case RUMOR_TANH:
        STORE_EACH(to, dx.accumulate, count, rumor_activation_gradient(RUMOR_TANH, x[i], dy[i]));
        break;
    case RUMOR_GELU:
        STORE_EACH(to, dx.accumulate, count, rumor_activation_gradient(RUMOR_GELU, x[i], dy[i]));
        break;
    }
}

RUMOR_SIMD_CLONES void rumor_row_layernorm(const rumor_layernorm *op, size_t row, float *y)
{
    size_t count = op->features;
    const float *x = op->x + row * count;
    const float *weight = op->weight;
    const float *bias = op->bias;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++) {
        sum += x[i];
    }
    float mean = (float)(sum / (double)count);
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < count; i++) {
        squares += (x[i] - mean) * (x[i] - mean);
    }
    float inverse = rumor_inverse_deviation((float)(squares / (double)count));
    op->moments[2 * row] = mean;
    op->moments[2 * row + 1] = inverse;
    STORE_EACH(y + row * count, false, count,
               rumor_standardize(x[i], mean, inverse) * weight[i] + bias[i]);
}

RUMOR_SIMD_CLONES void rumor_row_layernorm_gradient(const rumor_layernorm *op, size_t row,
                                                    const float *dy, rumor_gradient_out dx)
{
    size_t count = op->features;
    const float *x = op->x + row * count;
    const float *weight = op->weight;
    float mean = op->moments[2 * row];
    float inverse = op->moments[2 * row + 1];
    float *to = dx.data + row * count;
    dy += row * count;
    double sum_g = 0;
    double sum_gz = 0;
#pragma omp simd reduction(+ : sum_g, sum_gz)
    for (size_t i = 0; i < count; i++) {
        sum_g += dy[i] * weight[i];
        sum_gz += dy[i] * weight[i] * rumor_standardize(x[i], mean, inverse);
    }
    float mean_g = (float)(sum_g / (double)count);
    float mean_gz = (float)(sum_gz / (double)count);
    STORE_EACH(to, dx.accumulate, count,
               rumor_layernorm_gradient(dy[i] * weight[i], rumor_standardize(x[i], mean, inverse),
                                        mean_g, mean_gz, inverse));
}

RUMOR_SIMD_CLONES void rumor_row_layernorm_weight_gradient(const rumor_layernorm *op, size_t row,
                                                           const float *dy, float *dweight)
{
    size_t count = op->features;
    const float *x = op->x + row * count;
    float mean = op->moments[2 * row];
    float inverse = op->moments[2 * row + 1];
    dy += row * count;
    STORE_EACH(dweight, true, count, dy[i] * rumor_standardize(x[i], mean, inverse));
}

RUMOR_ELEMENT rumor_softmax measure_softmax(const float *scores, size_t count)
{
    float largest = -INFINITY;
#pragma omp simd reduction(max : largest)
    for (size_t i = 0; i < count; i++) {
        largest = scores[i] > largest ? scores[i] : largest;
    }
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (size_t i = 0; i < count; i++) {
        total += rumor_exp_negative(scores[i] - largest);
    }
    return (rumor_softmax){largest, (float)total};
}

static bool is_first_largest(const float *scores, int32_t label, float largest)
{
    for (int32_t i = 0; i <= label; i++) {
        if (scores[i] == largest) {
            return i == label;
        }
    }
    return false;
}

RUMOR_SIMD_CLONES rumor_loss_sums rumor_row_loss(const rumor_loss *op, size_t row)
{
    size_t count = op->features;
    const float *x = op->x + row * count;
    if (op->kind == RUMOR_CROSS_ENTROPY) {
        int32_t label = rumor_class_of(op->target[row], count);
        rumor_softmax softmax = measure_softmax(x, count);
        return (rumor_loss_sums){rumor_cross_entropy(x, label, softmax),
                                 is_first_largest(x, label, softmax.largest)};
    }
    const float *target = op->target + row * count;
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < count; i++) {
        squares += (x[i] - target[i]) * (x[i] - target[i]);
    }
    return (rumor_loss_sums){(float)(squares / (double)count), 0};
}

RUMOR_SIMD_CLONES void rumor_row_loss_gradient(const rumor_loss *op, size_t row, float scale,
                                               rumor_gradient_out dx)
{
    size_t count = op->features;
    const float *x = op->x + row * count;
    float *to = dx.data + row * count;
    if (op->kind == RUMOR_CROSS_ENTROPY) {
        int32_t label = rumor_class_of(op->target[row], count);
        rumor_softmax softmax = measure_softmax(x, count);
        STORE_EACH(to, dx.accumulate, count,
                   scale * rumor_cross_entropy_gradient(x[i], (int32_t)i == label, softmax));
    } else {
        const float *target = op->target + row * count;
        float features = (float)count;
        STORE_EACH(to, dx.accumulate, count, scale * rumor_mse_gradient(x[i], target[i], features));
    }
}
