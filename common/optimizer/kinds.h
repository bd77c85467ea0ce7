/* The table of optimizer kinds and the table of their hyperparameters. */
#ifndef RUMOR_COMMON_OPTIMIZER_KINDS_H
#define RUMOR_COMMON_OPTIMIZER_KINDS_H

#include <stdint.h>

#include "common/optimizer/indices.h"
#include "common/optimizer/optimizer.h"

/* Options that only some kinds have. */
enum {
    RUMOR_HAS_NESTEROV = 1,
    RUMOR_HAS_CENTERED = 2,
    RUMOR_HAS_AMSGRAD = 4,
    RUMOR_HAS_BIAS_CORRECTION = 8,
    RUMOR_HAS_INITIAL_VALUE = 16,
};

typedef enum { RUMOR_UNLESS_ZERO, RUMOR_ALWAYS, RUMOR_IF_AMSGRAD, RUMOR_IF_CENTERED } rumor_need;

typedef struct {
    const char *name; /* NULL where the kind has no such moment */
    const char *stage;
    const char *input;
    rumor_hyper factor;
    rumor_need need;
} rumor_moment_row;

enum { RUMOR_MAX_DEFAULTS = 8 };

typedef struct {
    const char *name;
    rumor_rule rule;
    uint32_t options;
    bool decoupled;   /* its default way to decay */
    bool trust_ratio; /* LAMB's */
    struct {
        rumor_hyper hyper;
        double value;
    } defaults[RUMOR_MAX_DEFAULTS];
    rumor_moment_row moments[RUMOR_MOMENT_COUNT];
} rumor_kind;

rumor_status rumor_kind_find(const char *name, const rumor_kind **out, rumor_error *err);

/* Whether the kind has the hyperparameter; if so `fallback` (may be NULL) gets its default. */
bool rumor_kind_has(const rumor_kind *kind, rumor_hyper hyper, double *fallback);

/* Such as "beta1", and its place in a description, such as "betas[0]". */
const char *rumor_hyper_name(rumor_hyper hyper);
const char *rumor_hyper_path(rumor_hyper hyper);

/* Errors start with `path`. */
rumor_status rumor_hyper_find(const char *path, const rumor_kind *kind, const char *name,
                              rumor_hyper *out, rumor_error *err);
rumor_status rumor_hyper_check(const char *path, rumor_hyper hyper, double value, rumor_error *err);

/* `message` is an OptimizerSpec or an OptimizerOverride. False when it leaves the value out. */
bool rumor_hyper_read(const ProtobufCMessage *message, rumor_hyper hyper, double *value);
/* Add a value that it leaves out, beta1 before beta2. False when memory runs out. */
bool rumor_hyper_write(rumor_arena *arena, ProtobufCMessage *message, rumor_hyper hyper,
                       double value);

#endif
