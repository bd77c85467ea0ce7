/* The contract of model_kernels.h, on any device, against plain double-precision code. */
#include <math.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/kernels/tensors.h"

/* Of one element's math, and of sums of up to a few thousand terms of about one. */
static const double ELEMENT = 4e-7;
static const double SUM = 1e-4;

struct shape {
    size_t rows, features;
    bool accumulate;
};

/* Sizes on both sides of a vector, a warp and a block, aligned or not. */
static void for_each_shape(void (*check)(struct shape shape))
{
    static const size_t sizes[][2] = {{0, 5},  {1, 1},   {3, 7},    {8, 32},
                                      {9, 33}, {5, 256}, {2, 1031}, {1100, 3}};
    for (size_t i = 0; i < 4 * RUMOR_COUNT(sizes); i++) {
        tensors_shift(i / 2 % 2);
        check((struct shape){sizes[i / 4][0], sizes[i / 4][1], i % 2});
        tensors_release();
    }
}

static rumor_gradient_out into(tensor gradient, struct shape shape)
{
    return (rumor_gradient_out){gradient.data, shape.accumulate};
}

static void check_linear_of(struct shape shape, size_t in, size_t out)
{
    size_t rows = shape.rows;
    tensor x = tensor_random(rows * in, 1);
    tensor weight = tensor_random(out * in, 1);
    tensor bias = tensor_random(out, 1);
    tensor dy = tensor_random(rows * out, 1);
    tensor y = tensor_random(rows * out, NAN);
    tensor dx = tensor_for_gradient(x.count, shape.accumulate);
    tensor dweight = tensor_for_gradient(weight.count, shape.accumulate);
    tensor dbias = tensor_for_gradient(out, shape.accumulate);
    double *want_y = expected_values(y.count);
    double *want_dx = expected_values(x.count);
    double *want_dweight = expected_values(weight.count);
    double *want_dbias = expected_values(out);
    for (size_t r = 0; r < rows; r++) {
        for (size_t o = 0; o < out; o++) {
            double g = dy.host[r * out + o];
            want_y[r * out + o] = bias.host[o];
            want_dbias[o] += g;
            for (size_t i = 0; i < in; i++) {
                want_y[r * out + o] += (double)x.host[r * in + i] * weight.host[o * in + i];
                want_dx[r * in + i] += g * weight.host[o * in + i];
                want_dweight[o * in + i] += g * x.host[r * in + i];
            }
        }
    }
    rumor_linear op = {rows, in, out, x.data, weight.data, bias.data};
    rumor_gradient_out none = {0};
    ASSERT_OK(kernels->ops->linear_forward(kernels, &op, y.data, &err));
    ASSERT_OK(
        kernels->ops->linear_backward(kernels, &op, dy.data, into(dx, shape), none, none, &err));
    ASSERT_OK(kernels->ops->linear_backward(kernels, &op, dy.data, none, into(dweight, shape),
                                            into(dbias, shape), &err));
    tensor_expect("y", y, false, want_y, SUM);
    tensor_expect("dx", dx, shape.accumulate, want_dx, SUM);
    tensor_expect("dweight", dweight, shape.accumulate, want_dweight, SUM);
    tensor_expect("dbias", dbias, shape.accumulate, want_dbias, SUM);
    tensors_release();
}

static void check_linear(struct shape shape)
{
    check_linear_of(shape, shape.features, 11);
    check_linear_of(shape, 6, shape.features);
    check_linear_of(shape, shape.features, 0);
    check_linear_of(shape, 0, shape.features);
}

static void linear_matches(void **state)
{
    (void)state;
    for_each_shape(check_linear);
    /* The CPU cuts such products into slices. */
    check_linear_of((struct shape){.rows = 64}, 960, 32);
    check_linear_of((struct shape){.rows = 3}, 1921, 37);
}

static void plain_activation(rumor_activation kind, double x, double *y, double *slope)
{
    double below = 0.5 * erfc(-x / M_SQRT2);
    double values[] = {
        [RUMOR_RELU] = x < 0 ? 0 : x, [RUMOR_TANH] = tanh(x), [RUMOR_GELU] = x * below};
    double slopes[] = {[RUMOR_RELU] = !(x <= 0),
                       [RUMOR_TANH] = 1 - tanh(x) * tanh(x),
                       [RUMOR_GELU] = below + x * exp(-x * x / 2) / sqrt(2 * M_PI)};
    *y = values[kind];
    *slope = slopes[kind];
}

static void check_activations_at(tensor x, struct shape shape)
{
    static const char *const names[] = {"relu", "tanh", "gelu"};
    tensor dy = tensor_random(x.count, 1);
    double *want_y = expected_values(x.count);
    double *want_dx = expected_values(x.count);
    for (rumor_activation kind = RUMOR_RELU; kind <= RUMOR_GELU; kind++) {
        tensor y = tensor_random(x.count, NAN);
        tensor dx = tensor_for_gradient(x.count, shape.accumulate);
        for (size_t i = 0; i < x.count; i++) {
            plain_activation(kind, x.host[i], &want_y[i], &want_dx[i]);
            want_dx[i] *= dy.host[i];
        }
        ASSERT_OK(kernels->ops->activation_forward(kernels, kind, x.count, x.data, y.data, &err));
        ASSERT_OK(kernels->ops->activation_backward(kernels, kind, x.count, x.data, dy.data,
                                                    into(dx, shape), &err));
        tensor_expect(names[kind], y, false, want_y, ELEMENT);
        tensor_expect(names[kind], dx, shape.accumulate, want_dx, ELEMENT);
    }
}

static void check_activations(struct shape shape)
{
    check_activations_at(tensor_random(shape.rows * shape.features, 6), shape);
}

static void activations_match(void **state)
{
    (void)state;
    for_each_shape(check_activations);
}

static void activations_hold_at_the_extremes(void **state)
{
    (void)state;
    static const float points[] = {0,     -0.0F,  1e-30F, -1e-30F, 0.3499F, 0.35F,  13.1F, -13.1F,
                                   43.4F, -43.6F, 1e4F,   -1e4F,   1e30F,   -1e30F, NAN};
    tensor x = tensor_random(RUMOR_COUNT(points), 0);
    memcpy(x.host, points, sizeof points);
    tensor_store(x);
    check_activations_at(x, (struct shape){0});
    tensors_release();
}

static void tanh_keeps_its_precision_near_zero(void **state)
{
    (void)state;
    tensor x = tensor_random(1000, 1e-3F);
    tensor y = tensor_random(x.count, NAN);
    ASSERT_OK(kernels->ops->activation_forward(kernels, RUMOR_TANH, x.count, x.data, y.data, &err));
    tensor_fetch(y);
    for (size_t i = 0; i < x.count; i++) {
        assert_true(fabs(y.host[i] / tanh((double)x.host[i]) - 1) < ELEMENT);
    }
    tensors_release();
}

static void check_add_in_place(struct shape shape)
{
    tensor a = tensor_random(shape.rows * shape.features, 1);
    tensor b = tensor_random(a.count, 1);
    double *want = expected_values(a.count);
    for (size_t i = 0; i < a.count; i++) {
        want[i] = a.host[i] + b.host[i];
    }
    ASSERT_OK(kernels->ops->add(kernels, a.count, a.data, b.data, a.data, &err));
    tensor_expect("sum", a, false, want, 0);
}

static void add_is_exact(void **state)
{
    (void)state;
    for_each_shape(check_add_in_place);
}

struct layernorm_values {
    double *y, *dx, *dweight, *dbias;
};

/* The input's gradient goes through the whole Jacobian, not the kernels' shortcut. */
static void plain_layernorm_row(size_t n, const float *x, const float *weight, const float *bias,
                                const float *dy, struct layernorm_values want)
{
    double mean = 0;
    double variance = 1e-5;
    for (size_t i = 0; i < n; i++) {
        mean += x[i] / (double)n;
    }
    for (size_t i = 0; i < n; i++) {
        variance += (x[i] - mean) * (x[i] - mean) / (double)n;
    }
    double deviation = sqrt(variance);
    for (size_t i = 0; i < n; i++) {
        double z = (x[i] - mean) / deviation;
        want.y[i] = z * weight[i] + bias[i];
        want.dweight[i] += dy[i] * z;
        want.dbias[i] += dy[i];
        for (size_t j = 0; j < n; j++) {
            double slope = (i == j) - (1 + z * (x[j] - mean) / deviation) / (double)n;
            want.dx[j] += (double)dy[i] * weight[i] * slope / deviation;
        }
    }
}

static void check_layernorm(struct shape shape)
{
    size_t n = shape.features;
    tensor x = tensor_random(shape.rows * n, 1);
    for (size_t i = 0; i < x.count; i++) {
        x.host[i] += (float)(i % n % 3 * 3) + 20; /* a mean that dwarfs the deviation */
    }
    tensor_store(x);
    tensor weight = tensor_random(n, 2);
    tensor bias = tensor_random(n, 1);
    tensor dy = tensor_random(x.count, 1);
    tensor y = tensor_random(x.count, NAN);
    tensor dx = tensor_for_gradient(x.count, shape.accumulate);
    tensor dweight = tensor_for_gradient(n, shape.accumulate);
    tensor dbias = tensor_for_gradient(n, shape.accumulate);
    struct layernorm_values want = {expected_values(x.count), expected_values(x.count),
                                    expected_values(n), expected_values(n)};
    for (size_t at = 0; at < x.count; at += n) {
        struct layernorm_values row = {want.y + at, want.dx + at, want.dweight, want.dbias};
        plain_layernorm_row(n, x.host + at, weight.host, bias.host, dy.host + at, row);
    }
    rumor_layernorm op = {shape.rows,  n,         x.data,
                          weight.data, bias.data, tensor_random(2 * shape.rows, NAN).data};
    rumor_gradient_out none = {0};
    ASSERT_OK(kernels->ops->layernorm_forward(kernels, &op, y.data, &err));
    ASSERT_OK(
        kernels->ops->layernorm_backward(kernels, &op, dy.data, into(dx, shape), none, none, &err));
    ASSERT_OK(kernels->ops->layernorm_backward(kernels, &op, dy.data, none, into(dweight, shape),
                                               into(dbias, shape), &err));
    tensor_expect("y", y, false, want.y, SUM);
    tensor_expect("dx", dx, shape.accumulate, want.dx, SUM);
    tensor_expect("dweight", dweight, shape.accumulate, want.dweight, SUM);
    tensor_expect("dbias", dbias, shape.accumulate, want.dbias, SUM);
}

static void layernorm_matches(void **state)
{
    (void)state;
    for_each_shape(check_layernorm);
}

/* The gradient's scale is 3 in all, with or without the part on the device. */
static void expect_loss(const rumor_loss *op, struct shape shape, const double want_sums[2],
                        const double *want_dx)
{
    tensor sums = tensor_random(2, 1);
    tensor dx = tensor_for_gradient(op->rows * op->features, shape.accumulate);
    tensor factor = tensor_random(1, 0);
    factor.host[0] = 1024;
    tensor_store(factor);
    ASSERT_OK(kernels->ops->loss_forward(kernels, op, (rumor_loss_sums *)sums.data, &err));
    ASSERT_OK(kernels->ops->loss_backward(kernels, op, shape.accumulate ? 3 : 3 / factor.host[0],
                                          shape.accumulate ? NULL : factor.data, into(dx, shape),
                                          &err));
    tensor_expect("sums", sums, true, want_sums, 1e-5);
    tensor_expect("dx", dx, shape.accumulate, want_dx, 1e-5);
}

static void check_cross_entropy(struct shape shape)
{
    size_t n = shape.features;
    tensor x = tensor_random(shape.rows * n, shape.accumulate ? 200 : 3);
    tensor labels = tensor_random(shape.rows, 0);
    double sums[2] = {0};
    double *want_dx = expected_values(x.count);
    for (size_t r = 0; r < shape.rows; r++) {
        const float *scores = x.host + r * n;
        size_t best = 0;
        double total = 0;
        for (size_t i = 0; i < n; i++) {
            best = scores[i] > scores[best] ? i : best;
            total += exp((double)scores[i]);
        }
        size_t label = r % 2 ? best : n - 1 - r % RUMOR_MAX(n, 1);
        labels.host[r] = (float)label;
        sums[0] += log(total) - scores[label];
        sums[1] += label == best;
        for (size_t i = 0; i < n; i++) {
            want_dx[r * n + i] = 3 * (exp((double)scores[i]) / total - (i == label));
        }
    }
    tensor_store(labels);
    rumor_loss op = {RUMOR_CROSS_ENTROPY, shape.rows, n, x.data, labels.data};
    expect_loss(&op, shape, sums, want_dx);
}

static void cross_entropy_matches(void **state)
{
    (void)state;
    for_each_shape(check_cross_entropy);
}

static void cross_entropy_settles_ties_and_bad_labels(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        float scores[3];
        float label;
        double sums[2];
    } cases[] = {
        {"first of a tie", {-INFINITY, 5, 5}, 1, {M_LN2, 1}},
        {"second of a tie", {-INFINITY, 5, 5}, 2, {M_LN2, 0}},
        {"huge scores", {1e30F, 0, -1e30F}, 0, {0, 1}},
        {"label too large", {1, 2, 3}, 3, {NAN, 0}},
        {"negative label", {3, 2, 1}, -1, {NAN, 0}},
        {"NaN label", {3, 2, 1}, NAN, {NAN, 0}},
        {"NaN score", {1, NAN, 3}, 0, {NAN, 0}},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        tensor inputs = tensor_random(4, 0);
        memcpy(inputs.host, cases[i].scores, sizeof cases[i].scores);
        inputs.host[3] = cases[i].label;
        tensor_store(inputs);
        tensor sums = tensor_random(2, 0);
        rumor_loss op = {RUMOR_CROSS_ENTROPY, 1, 3, inputs.data, inputs.data + 3};
        ASSERT_OK(kernels->ops->loss_forward(kernels, &op, (rumor_loss_sums *)sums.data, &err));
        tensor_expect(cases[i].name, sums, false, cases[i].sums, ELEMENT);
        tensors_release();
    }
}

static void check_mse(struct shape shape)
{
    tensor x = tensor_random(shape.rows * shape.features, 3);
    tensor target = tensor_random(x.count, 3);
    double sums[2] = {0};
    double *want_dx = expected_values(x.count);
    for (size_t i = 0; i < x.count; i++) {
        double error = (double)x.host[i] - target.host[i];
        sums[0] += error * error / (double)shape.features;
        want_dx[i] = 3 * 2 * error / (double)shape.features;
    }
    rumor_loss op = {RUMOR_MSE, shape.rows, shape.features, x.data, target.data};
    expect_loss(&op, shape, sums, want_dx);
}

static void mse_matches(void **state)
{
    (void)state;
    for_each_shape(check_mse);
}

static void check_move(struct shape shape)
{
    rumor_block_move block = {.rows = shape.rows, .columns = shape.features};
    block.to_stride = shape.features + 3;
    block.from_stride = shape.features + 1;
    tensor to = tensor_random(shape.rows * block.to_stride, 1);
    tensor from = tensor_random(shape.rows * block.from_stride, 1);
    block.to = to.data + 2;
    block.from = from.data + 1;
    double *want = expected_values(to.count);
    for (size_t i = 0; i < to.count; i++) {
        size_t column = i % block.to_stride;
        want[i] = to.host[i];
        if (column >= 2 && column < 2 + block.columns) {
            float moved = from.host[i / block.to_stride * block.from_stride + column - 1];
            want[i] = shape.accumulate ? to.host[i] + moved : moved;
        }
    }
    ASSERT_OK(kernels->ops->move(kernels, &block, shape.accumulate, &err));
    tensor_expect("block", to, false, want, 0);
}

static void move_touches_only_its_block(void **state)
{
    (void)state;
    for_each_shape(check_move);
}

static void sums_repeat_bit_for_bit(void **state)
{
    (void)state;
    enum { ROWS = 1500, IN = 40, OUT = 70, RESULTS = OUT * IN + OUT + 2 };
    tensor x = tensor_random(ROWS * IN, 1);
    tensor dy = tensor_random(ROWS * OUT, 1);
    rumor_linear linear = {ROWS, IN, OUT, x.data, NULL, NULL};
    rumor_loss loss = {RUMOR_MSE, ROWS, IN, x.data, dy.data};
    tensor runs[] = {tensor_random(RESULTS, 0), tensor_random(RESULTS, 0)};
    for (size_t i = 0; i < RUMOR_COUNT(runs); i++) {
        rumor_gradient_out dweight = {runs[i].data, false};
        rumor_gradient_out dbias = {runs[i].data + OUT * IN, false};
        ASSERT_OK(kernels->ops->linear_backward(kernels, &linear, dy.data, (rumor_gradient_out){0},
                                                dweight, dbias, &err));
        ASSERT_OK(kernels->ops->loss_forward(kernels, &loss, (rumor_loss_sums *)(dbias.data + OUT),
                                             &err));
        tensor_fetch(runs[i]);
    }
    assert_memory_equal(runs[0].host, runs[1].host, RESULTS * sizeof(float));
    tensors_release();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(linear_matches),
        cmocka_unit_test(activations_match),
        cmocka_unit_test(activations_hold_at_the_extremes),
        cmocka_unit_test(tanh_keeps_its_precision_near_zero),
        cmocka_unit_test(add_is_exact),
        cmocka_unit_test(layernorm_matches),
        cmocka_unit_test(cross_entropy_matches),
        cmocka_unit_test(cross_entropy_settles_ties_and_bad_labels),
        cmocka_unit_test(mse_matches),
        cmocka_unit_test(move_touches_only_its_block),
        cmocka_unit_test(sums_repeat_bit_for_bit),
    };
    return cmocka_run_group_tests(tests, tensors_open, tensors_close);
}
