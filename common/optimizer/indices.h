/* The numbers by which a lowered optimizer and the kernels refer to things. CUDA compiles it too.
 */
#ifndef RUMOR_COMMON_OPTIMIZER_INDICES_H
#define RUMOR_COMMON_OPTIMIZER_INDICES_H

/* A piece of per-element math in worker/kernels/rules.h. */
typedef enum {
    RUMOR_RULE_NONE,
    RUMOR_RULE_SGD,
    RUMOR_RULE_ADAM,
    RUMOR_RULE_ADAMAX,
    RUMOR_RULE_ADAGRAD,
    RUMOR_RULE_RMSPROP,
    RUMOR_RULE_ADADELTA,
} rumor_rule;

typedef enum {
    RUMOR_NO_HYPER, /* its value is always 0 */
    RUMOR_LR,
    RUMOR_BETA1,
    RUMOR_BETA2,
    RUMOR_EPS,
    RUMOR_WEIGHT_DECAY,
    RUMOR_MOMENTUM,
    RUMOR_DAMPENING,
    RUMOR_ALPHA,
    RUMOR_RHO,
    RUMOR_LR_DECAY,
    RUMOR_NORM_CAP,
    RUMOR_CLIP_NORM,
    RUMOR_HYPER_COUNT,
} rumor_hyper;

typedef struct {
    double of[RUMOR_HYPER_COUNT];
} rumor_hypers;

/* A rule's moments: one of the gradient or the direction, one of its square, and an optional one.
 */
enum { RUMOR_FIRST, RUMOR_SECOND, RUMOR_EXTRA, RUMOR_MOMENT_COUNT };

#define RUMOR_MIN_LOSS_SCALE 0x1p-32F
#define RUMOR_MAX_LOSS_SCALE 0x1p64F

#endif
