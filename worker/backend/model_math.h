/* The per-element math of a model's operators, for the C and the CUDA compiler alike. It has no
 * branches and calls no library, so that loops over it vectorise. NaN goes through. */
#ifndef RUMOR_WORKER_BACKEND_MODEL_MATH_H
#define RUMOR_WORKER_BACKEND_MODEL_MATH_H

#include <math.h>

#include "common/half.h"
#include "worker/backend/model_kernels.h"

/* e^x for x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. */
RUMOR_ELEMENT float rumor_exp_negative(float x)
{
    const float least = -87.0F;    /* below it, the result would be subnormal */
    const float shift = 0x1.8p23F; /* adding it leaves a whole number in the low bits */
    float shifted = x * 1.44269504F + shift;
    float n = shifted - shift;
    float r = x - n * 0.693359375F + n * 2.12194440e-4F; /* ln(2) in two parts */
    float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    float series = 1 + r * (1 + r * (1.0F / 2 + r * (1.0F / 6 + r * tail)));
    float power = rumor_bits_float((rumor_float_bits(shifted) + 127U) << 23);
    return x < least ? 0 : series * power;
}

RUMOR_ELEMENT float rumor_tanh(float x)
{
    float decay = rumor_exp_negative(-2 * fabsf(x));
    float far = copysignf((1 - decay) / (1 + decay), x);
    /* Near zero that difference cancels, and the Taylor series takes over. */
    float s = x * x;
    float tail = -17.0F / 315 + s * (62.0F / 2835 + s * (-1382.0F / 155925));
    float near = x + x * s * (-1.0F / 3 + s * (2.0F / 15 + s * tail));
    return fabsf(x) < 0.35F ? near : far;
}

RUMOR_ELEMENT float rumor_normal_density(float x)
{
    return 0.398942280F * rumor_exp_negative(-0.5F * x * x);
}

/* (1 + erf(x / sqrt(2))) / 2, by formula 26.2.17 of the Handbook of Mathematical Functions, whose
 * error of 7.5e-8 is about that of fp32. */
RUMOR_ELEMENT float rumor_normal_below(float x)
{
    float t = 1 / (1 + 0.2316419F * fabsf(x));
    float inner = 1.781477937F + t * (-1.821255978F + t * 1.330274429F);
    float tail = rumor_normal_density(x) * t * (0.319381530F + t * (-0.356563782F + t * inner));
    return x < 0 ? tail : 1 - tail;
}

RUMOR_ELEMENT float rumor_activate(rumor_activation kind, float x)
{
    if (kind == RUMOR_RELU) {
        return x < 0 ? 0 : x;
    }
    return kind == RUMOR_TANH ? rumor_tanh(x) : x * rumor_normal_below(x);
}

RUMOR_ELEMENT float rumor_activation_gradient(rumor_activation kind, float x, float dy)
{
    if (kind == RUMOR_RELU) {
        return x <= 0 ? 0 : dy;
    }
    if (kind == RUMOR_TANH) {
        float y = rumor_tanh(x);
        return dy * (1 - y * y);
    }
    return dy * (rumor_normal_below(x) + x * rumor_normal_density(x));
}

/* A row's moments are its mean and this. */
RUMOR_ELEMENT float rumor_inverse_deviation(float variance)
{
    return 1 / sqrtf(variance + 1e-5F);
}

RUMOR_ELEMENT float rumor_standardize(float x, float mean, float inverse_deviation)
{
    return (x - mean) * inverse_deviation;
}

/* With g = dy * weight and z the standardised input; the means are over the row. */
RUMOR_ELEMENT float rumor_layernorm_gradient(float g, float z, float mean_g, float mean_gz,
                                             float inverse_deviation)
{
    return (g - mean_g - z * mean_gz) * inverse_deviation;
}

/* -1 when the label is no class. */
RUMOR_ELEMENT int32_t rumor_class_of(float label, size_t classes)
{
    return label >= 0 && label < (float)classes ? (int32_t)label : -1;
}

typedef struct {
    float largest; /* of a row's scores */
    float total;   /* of e^(score - largest) */
} rumor_softmax;

RUMOR_ELEMENT float rumor_cross_entropy(const float *scores, int32_t label, rumor_softmax softmax)
{
    return label < 0 ? NAN : logf(softmax.total) + (softmax.largest - scores[label]);
}

RUMOR_ELEMENT float rumor_cross_entropy_gradient(float score, bool is_label, rumor_softmax softmax)
{
    return rumor_exp_negative(score - softmax.largest) / softmax.total - (is_label ? 1.0F : 0.0F);
}

RUMOR_ELEMENT float rumor_mse_gradient(float x, float target, float features)
{
    return 2 * (x - target) / features;
}

RUMOR_ELEMENT void rumor_gradient_store(float *to, bool accumulate, float value)
{
    *to = accumulate ? *to + value : value;
}

#endif
