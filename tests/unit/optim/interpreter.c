/* The reference for every fused kernel: a plan's stages, one at a time, in double precision. */
#include "tests/unit/optim/interpreter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

/* One stage at work on one tensor. */
typedef struct {
    const reference_step *step;
    const Rumor__V1__OptimizerStage *stage;
    reference_tensor *t;
    const double *hyper;
} visit;

static bool is(const char *word, const char *other)
{
    return strcmp(word, other) == 0;
}

/* NULL where the lowering left the moment out. */
static double *slot(const visit *v, const char *name)
{
    for (size_t i = 0; i < v->step->plan->n_slots; i++) {
        if (is(v->step->plan->slots[i]->name, name)) {
            return v->t->slots[i];
        }
    }
    return NULL;
}

static double norm_of(const double *values, size_t count)
{
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += values[i] * values[i];
    }
    return sqrt(squares);
}

static void scale(const visit *v, double *values, double factor)
{
    for (size_t i = 0; i < v->t->count; i++) {
        values[i] *= factor;
    }
}

static void add(const visit *v, double *to, const double *from, double factor)
{
    for (size_t i = 0; i < v->t->count; i++) {
        to[i] += factor * from[i];
    }
}

static void accumulate(const visit *v)
{
    bool running = is(v->stage->kind, "running-mean");
    double *sum = v->t->gradient;
    for (uint32_t c = 1; c < v->step->micro_batches; c++) {
        for (size_t i = 0; i < v->t->count; i++) {
            double x = v->t->batches[c] ? v->t->batches[c][i] : 0;
            sum[i] += running ? (x - sum[i]) / (c + 1) : x;
        }
    }
}

static void reduce(const visit *v)
{
    if (v->t->others) {
        add(v, v->t->gradient, v->t->others, 1);
    }
}

static void unscale(const visit *v)
{
    const reference_step *step = v->step;
    double divisor = step->spec->loss_scale;
    divisor *= is(step->spec->reduction, "sum") ? 1 : step->replicas;
    divisor *= is(step->spec->reduction, "mean") ? step->micro_batches : 1;
    scale(v, v->t->gradient, 1 / divisor);
}

static void clip(const visit *v)
{
    double limit = v->hyper[RUMOR_CLIP_NORM];
    scale(v, v->t->gradient, limit > 0 ? limit / fmax(limit, v->step->norm) : 1);
}

static void negate(const visit *v)
{
    scale(v, v->t->gradient, -1);
}

static void decay(const visit *v)
{
    double *target = is(v->stage->kind, "l2-decay") ? v->t->gradient : v->t->direction;
    add(v, target, v->t->weight, v->hyper[RUMOR_WEIGHT_DECAY]);
}

/* new = keep * old + gain * x, with x squared or not; or the larger of the two terms. */
static void moment(const visit *v)
{
    const char *kind = v->stage->kind;
    const char *input = v->stage->input;
    double keep = 1;
    for (rumor_hyper hyper = RUMOR_LR; hyper < RUMOR_HYPER_COUNT; hyper++) {
        keep = is(v->stage->factor, rumor_hyper_name(hyper)) ? v->hyper[hyper] : keep;
    }
    double gain = strstr(kind, "average") ? 1 - keep : 1;
    if (is(kind, "dampened-add") && v->t->step > 0 && keep > 0) {
        gain = 1 - v->hyper[RUMOR_DAMPENING];
    }
    bool squared = strstr(kind, "square");
    bool largest = strstr(kind, "maximum");
    bool magnitude = is(kind, "decay-maximum");
    const double *x = is(input, "direction") ? v->t->direction : slot(v, input);
    if (!x) {
        squared = squared || is(input, "exp_avg_sq");
        x = v->t->gradient;
    }
    double *m = slot(v, v->stage->slot);
    for (size_t i = 0; i < v->t->count; i++) {
        double term = squared ? x[i] * x[i] : magnitude ? fabs(x[i]) + v->hyper[RUMOR_EPS] : x[i];
        m[i] = largest ? fmax(keep * m[i], term) : keep * m[i] + gain * term;
    }
    if (is(kind, "decay-add")) {
        memcpy(v->t->direction, m, v->t->count * sizeof *m);
    }
}

static double or_else(const double *values, size_t i, double fallback)
{
    return values ? values[i] : fallback;
}

static double bias(const visit *v, rumor_hyper beta)
{
    return v->step->spec->bias_correction ? 1 - pow(v->hyper[beta], v->t->step + 1) : 1;
}

static void sgd(const visit *v, const double *g, double *u)
{
    const double *buffer = slot(v, "momentum_buffer");
    for (size_t i = 0; i < v->t->count; i++) {
        double b = or_else(buffer, i, g[i]);
        u[i] = v->step->spec->nesterov ? g[i] + v->hyper[RUMOR_MOMENTUM] * b : b;
    }
}

static void adam(const visit *v, const double *g, double *u)
{
    const double *mean = slot(v, "exp_avg");
    const double *square = slot(v, v->step->spec->amsgrad ? "max_exp_avg_sq" : "exp_avg_sq");
    double first = bias(v, RUMOR_BETA1);
    double second = bias(v, RUMOR_BETA2);
    for (size_t i = 0; i < v->t->count; i++) {
        u[i] = or_else(mean, i, g[i]) / first /
               (sqrt(or_else(square, i, g[i] * g[i]) / second) + v->hyper[RUMOR_EPS]);
    }
}

static void adamax(const visit *v, const double *g, double *u)
{
    const double *mean = slot(v, "exp_avg");
    const double *largest = slot(v, "exp_inf");
    double first = bias(v, RUMOR_BETA1);
    for (size_t i = 0; i < v->t->count; i++) {
        u[i] =
            or_else(mean, i, g[i]) / first / or_else(largest, i, fabs(g[i]) + v->hyper[RUMOR_EPS]);
    }
}

static void adagrad(const visit *v, const double *g, double *u)
{
    const double *sum = slot(v, "sum");
    for (size_t i = 0; i < v->t->count; i++) {
        u[i] = g[i] / (sqrt(sum[i]) + v->hyper[RUMOR_EPS]) /
               (1 + v->t->step * v->hyper[RUMOR_LR_DECAY]);
    }
}

static void rmsprop(const visit *v, const double *g, double *u)
{
    const double *square = slot(v, "square_avg");
    const double *mean = slot(v, "grad_avg");
    for (size_t i = 0; i < v->t->count; i++) {
        double m = or_else(mean, i, 0);
        double variance = fmax(or_else(square, i, g[i] * g[i]) - m * m, 0);
        u[i] = g[i] / (sqrt(variance) + v->hyper[RUMOR_EPS]);
    }
}

static void adadelta(const visit *v, const double *g, double *u)
{
    const double *square = slot(v, "square_avg");
    const double *delta = slot(v, "acc_delta");
    double eps = v->hyper[RUMOR_EPS];
    for (size_t i = 0; i < v->t->count; i++) {
        u[i] = g[i] * sqrt((delta[i] + eps) / (or_else(square, i, g[i] * g[i]) + eps));
    }
}

static void direction(const visit *v)
{
    static const struct {
        const char *kind;
        void (*run)(const visit *v, const double *gradient, double *direction);
    } kinds[] = {{"sgd", sgd},         {"adam", adam},        {"adamw", adam},
                 {"lamb", adam},       {"adamax", adamax},    {"adagrad", adagrad},
                 {"rmsprop", rmsprop}, {"adadelta", adadelta}};
    for (size_t i = 0; i < RUMOR_COUNT(kinds); i++) {
        if (is(kinds[i].kind, v->step->plan->kind)) {
            kinds[i].run(v, v->t->gradient, v->t->direction);
        }
    }
}

static void trust_ratio(const visit *v)
{
    double weight = norm_of(v->t->weight, v->t->count);
    double length = norm_of(v->t->direction, v->t->count);
    if (weight > 0 && length > 0) {
        scale(v, v->t->direction, fmin(weight, v->hyper[RUMOR_NORM_CAP]) / length);
    }
}

static void zero(const visit *v)
{
    memset(v->t->gradient, 0, v->t->count * sizeof(double));
}

static void take_step(const visit *v)
{
    add(v, v->t->weight, v->t->direction, -v->hyper[RUMOR_LR] * v->step->rate_scale);
    v->t->step++;
}

static void mix(const visit *v)
{
    const reference_step *step = v->step;
    for (size_t i = 0; i < v->t->count; i++) {
        double own = v->t->outbox[i];
        double mixed = own + step->keep * (v->t->weight[i] - own);
        for (uint32_t j = 0; j < step->inbox_count; j++) {
            double theirs = v->t->inboxes[j][i];
            mixed += isfinite(theirs) ? step->shares[j] * (theirs - own) : 0;
        }
        v->t->weight[i] = mixed;
    }
}

static void snapshot(const visit *v)
{
    memcpy(v->t->outbox, v->t->weight, v->t->count * sizeof(double));
}

static const struct stage_row {
    const char *kind;
    void (*run)(const visit *v); /* NULL: nothing to do for one tensor in double precision */
    bool needs_gradient;
} stages[] = {
    {"accumulate", accumulate, true},
    {"running-mean", accumulate, true},
    {"reduce", reduce, true},
    {"cast", NULL, true},
    {"unscale", unscale, true},
    {"check", NULL, true},
    {"clip", clip, true},
    {"negate", negate, true},
    {"l2-decay", decay, true},
    {"add-square", moment, true},
    {"dampened-add", moment, true},
    {"decay-add", moment, true},
    {"average", moment, true},
    {"average-square", moment, true},
    {"maximum", moment, true},
    {"decay-maximum", moment, true},
    {"direction", direction, true},
    {"decoupled-decay", decay, true},
    {"trust-ratio", trust_ratio, true},
    {"zero", zero, true},
    {"step", take_step, true},
    {"mix", mix, false},
    {"snapshot", snapshot, false},
};

static const struct stage_row *find_stage(const char *kind)
{
    for (size_t i = 0; i < RUMOR_COUNT(stages); i++) {
        if (is(stages[i].kind, kind)) {
            return &stages[i];
        }
    }
    abort();
}

static bool has_gradient(const reference_step *step, const reference_tensor *tensor)
{
    bool any = tensor->others;
    for (uint32_t c = 0; c < step->micro_batches; c++) {
        any = any || tensor->batches[c];
    }
    return any;
}

static void check(reference_step *step)
{
    step->norm = 0;
    for (size_t i = 0; i < step->tensor_count; i++) {
        step->norm = hypot(step->norm, norm_of(step->tensors[i].gradient, step->tensors[i].count));
    }
    step->skipped = !isfinite(step->norm);
}

void interpret(rumor_arena *arena, reference_step *step)
{
    step->skipped = false;
    for (reference_tensor *t = step->tensors; t < step->tensors + step->tensor_count; t++) {
        t->gradient = RUMOR_NEW(arena, double, t->count);
        t->direction = RUMOR_NEW(arena, double, t->count);
        if (t->batches[0]) {
            memcpy(t->gradient, t->batches[0], t->count * sizeof(double));
        }
    }
    for (size_t i = 0; i < step->plan->n_stages; i++) {
        const struct stage_row *row = find_stage(step->plan->stages[i]->kind);
        if (is(row->kind, "check")) {
            check(step);
        }
        for (reference_tensor *t = step->tensors; t < step->tensors + step->tensor_count; t++) {
            if (row->run && (!row->needs_gradient || (has_gradient(step, t) && !step->skipped))) {
                row->run(&(visit){step, step->plan->stages[i], t, t->hypers.of});
            }
        }
    }
}
