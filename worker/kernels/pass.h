/* What the engine asks of a backend, and the tables that its kernels read. CUDA compiles it too. */
#ifndef RUMOR_WORKER_KERNELS_PASS_H
#define RUMOR_WORKER_KERNELS_PASS_H

#include <rumor/dtype.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/optimizer/indices.h"

enum {
    RUMOR_MAX_INBOXES = 128,
    /* Elements in a unit of work. Each has sums of its own, so no result depends on who did it. */
    RUMOR_CHUNK = 4096,
    /* A tensor starts at a multiple of this in the flat space: a cache line of the smallest type.
     */
    RUMOR_FLAT_ALIGNMENT = 32,
    /* Values that share a scale on a coded wire. No block holds values of two tensors. */
    RUMOR_BLOCK = RUMOR_FLAT_ALIGNMENT,
};

/* A run of whole chunks, and its place in the flat space. */
typedef struct {
    size_t begin;
    size_t count; /* with the padding */
    uint32_t first_chunk;
    uint32_t chunk_count;
} rumor_range;

/* To nearest, or up or down at random so that the mean is the value. The random bits depend on
 * the key and on a value's flat index alone. */
typedef struct {
    bool random;
    uint64_t key;
} rumor_rounding;

/* A wire, as in rumor_wire. */
typedef struct {
    rumor_dtype dtype;
    int code_bits;
} rumor_format;

/* What never changes about a trainable tensor. Parts are in flat order. */
typedef struct {
    size_t count;
    size_t flat_begin;
    float *master; /* or NULL */
    rumor_dtype dtype;
    uint32_t first_chunk;
    uint32_t hypers;  /* an index into `hypers` */
    uint32_t sharing; /* an index into `totals`: 0, or 1 + its own replica group */
    uint32_t norms;   /* an index into `totals`, for the trust ratio */
    bool replicated;
    bool external;
} rumor_part;

/* What the caller may change between steps. */
typedef struct {
    void *weight;
    void *gradient;
    double share; /* 1 over the terms in its gradient; 0 when it has none this step */
} rumor_binding;

/* A part's numbers for one step. They are worked out on the device, which alone knows whether
 * earlier steps were skipped. */
typedef struct {
    float gradient_scale;
    float l2;
    float decay;
    float rate;
    float eps;
    /* For the first and the second moment. */
    float keep[2];
    float gain[2];
    float correction[2];
    bool updates;
} rumor_factors;

enum {
    RUMOR_SUM_SQUARES, /* of gradients, directions, or differences from inboxes */
    RUMOR_SUM_WEIGHTS, /* of their squares */
    RUMOR_SUM_PROBE,   /* of their fourth powers, or NaN once a weight is not finite */
    RUMOR_SUM_COUNT,
};

typedef struct {
    float of[RUMOR_SUM_COUNT];
} rumor_sums;

/* A run of chunks whose sums go to one of the totals. */
typedef struct {
    uint32_t first_chunk;
    uint32_t chunk_count;
    uint32_t total;
} rumor_segment;

typedef struct {
    float loss_scale;
    float gradient_norm;
    uint32_t quiet_steps;
    uint32_t skipped_steps;
    float magnitude; /* see rumor_engine_read_magnitude */
} rumor_scalars;

/* The host may read a report while a kernel writes it. CUDA code relies on `volatile`. */
#ifdef __cplusplus
#define RUMOR_REPORTED
#else
#define RUMOR_REPORTED _Atomic
#endif

/* Host memory that the device writes, a word at a time. */
typedef struct {
    RUMOR_REPORTED uint32_t non_finite;
    RUMOR_REPORTED uint32_t skipped_steps;
    RUMOR_REPORTED float disagreement;
} rumor_report;

/* The part of a pass that is fixed when the optimizer is made. Pointers are to device memory. */
typedef struct {
    const rumor_part *parts;
    const uint32_t *chunk_parts;
    const rumor_segment *segments;
    rumor_binding *bindings;
    rumor_hypers *hypers;
    rumor_factors *factors;
    int64_t *steps;
    rumor_sums *partials; /* one for each chunk */
    /* One for each sharing, one for the writing pass, then those of the parts' norms. */
    rumor_sums *totals;
    rumor_scalars *scalars;
    volatile rumor_report *report;
    void *moments[RUMOR_MOMENT_COUNT]; /* flat, or NULL */
    rumor_dtype moment_types[RUMOR_MOMENT_COUNT];
    rumor_hyper keep[2]; /* by which the first and the second moment are kept */
    rumor_rule rule;
    uint32_t part_count;
    uint32_t chunk_count;
    uint32_t sharing_count;
    uint32_t growth_interval; /* 0: the loss scale is fixed */
    bool nesterov;
    bool maximize;
    bool decoupled;
    bool bias_correction;
    bool trust_ratio;
} rumor_tables;

typedef enum {
    RUMOR_PASS_WRITE,      /* update, mix and snapshot */
    RUMOR_PASS_NORM,       /* sum the squares of the unscaled gradients */
    RUMOR_PASS_TRUST,      /* sum the squares of directions and of weights */
    RUMOR_PASS_ACCUMULATE, /* to <- keep * to + scale * gradient */
    RUMOR_PASS_GATHER,     /* to <- gradient */
    RUMOR_PASS_SCATTER,    /* bound gradient <- mean of `gradients` */
    RUMOR_PASS_EXPORT,     /* to <- scale * weights */
    RUMOR_PASS_IMPORT,     /* weights <- scale * from */
    RUMOR_PASS_AVERAGE,    /* weights <- from / scale */
    RUMOR_PASS_OUTER,
    RUMOR_PASS_MASTERS, /* masters <- the caller's weights: all, or with `follows_edits` the edited
                         */
    RUMOR_PASS_FILL,    /* second moment <- scale */
} rumor_pass_kind;

/* With D = anchor - mean: momentum <- keep * momentum + gain * D, then
 * anchor <- anchor - by_gap * D - by_momentum * momentum. */
typedef struct {
    float *anchor;
    float *momentum;
    float keep;
    float gain;
    float by_gap;
    float by_momentum;
} rumor_outer_step;

/* A wire's values are encoded a block at a time. The pass's kind then only opens the chunks. */
typedef enum {
    RUMOR_BLOCKS_NONE,
    /* After a chunk's update, while it is in the cache: mix, outer step and snapshot. */
    RUMOR_BLOCKS_MIX,
    RUMOR_BLOCKS_ENCODE_GRADIENTS, /* outbox <- gradient */
    RUMOR_BLOCKS_ENCODE_CHANGE,    /* outbox <- weights - anchor */
    RUMOR_BLOCKS_APPLY_CHANGE,     /* see rumor_engine_apply_change */
} rumor_block_work;

typedef struct {
    rumor_block_work work;
    rumor_format format;
    rumor_rounding rounding;
    bool sends; /* the outbox is written past the cache */
    bool mixes;
    bool moves_anchor;
    bool steps_outer;
    bool snapshots;
} rumor_block_pass;

/* One sweep over a range. It is a kernel's argument, so it stays below 4 KB. */
typedef struct {
    rumor_tables tables;
    rumor_range range;
    rumor_pass_kind kind;
    bool follows_edits; /* a master counts only where it rounds to its weight */
    bool updates;
    bool checks;
    bool counts_replicated;
    bool mixes;
    bool snapshots;
    bool snapshot_is_current;
    bool probes; /* visit every weight, even with nothing to write, for their magnitude */
    bool leaves_weights;
    double rate_scale;
    const float *gradients; /* flat, in place of the bound ones; or NULL */
    const float *grad_scale;
    const float *found_inf;
    const float *from;
    float *to;
    size_t from_begin; /* the flat index at which `gradients` and `from` start */
    size_t to_begin;
    float scale;
    float keep;
    rumor_outer_step outer;
    rumor_block_pass blocks;
    rumor_dtype wire;
    void *outbox; /* it and the inboxes start with the range */
    uint32_t inbox_count;
    float shares[RUMOR_MAX_INBOXES];
    const void *inboxes[RUMOR_MAX_INBOXES];
} rumor_pass;

/* What a recoding's work branches on. A backend makes it constant for the commonest cases. */
typedef struct {
    rumor_format format;
    rumor_rounding rounding;
    uint32_t box_count;
    bool has_start;
    bool has_residual;
    bool encodes; /* else `to` holds floats */
    bool sends;   /* `to` is written past the cache */
} rumor_recoding_form;

/* to <- start + sum_i weights[i] * boxes[i] + residual, over `count` values from the flat index
 * `begin`. It needs no optimizer. */
typedef struct {
    rumor_recoding_form form;
    size_t begin;
    size_t count;
    const float *start;
    float *residual;
    void *to;
    float weights[RUMOR_MAX_INBOXES];
    const void *boxes[RUMOR_MAX_INBOXES];
} rumor_recoding;

/* An output this large would be out of the cache by the time that it is read. */
static inline bool rumor_is_worth_sending(size_t count)
{
    return count >= (size_t)1 << 20;
}

typedef struct {
    void *state;
    rumor_report *report; /* zeroed */
    const char *name;     /* "avx2", "cuda" and so on */
} rumor_kernel_context;

/* Each returns NULL, or a constant text that says what failed. All but `open` and `close` queue
 * their work on `stream`, and neither allocate nor wait for a device. */
typedef struct {
    /* Call `close` after a failure too. */
    const char *(*open)(int ordinal, uint32_t threads, uint32_t chunk_count,
                        rumor_kernel_context *context);
    void (*close)(rumor_kernel_context *context);
    /* Whole 8-byte words. The host's copy may change as soon as it returns. */
    const char *(*upload)(void *state, void *to, const void *from, size_t bytes, void *stream);
    /* rumor_prepare_part for every part. */
    const char *(*prepare)(void *state, const rumor_pass *pass, void *stream);
    /* rumor_visit for every element of the range, leaving each chunk's sums in `partials`. */
    const char *(*sweep)(void *state, const rumor_pass *pass, void *stream);
    /* Add up the partials of `count` segments, in an order that is always the same. */
    const char *(*sum)(void *state, const rumor_tables *tables, uint32_t first, uint32_t count,
                       void *stream);
    /* rumor_finish_pass. */
    const char *(*finish)(void *state, const rumor_pass *pass, void *stream);
    /* rumor_visit_recoding for every block. Any thread may call it. */
    const char *(*recode)(int ordinal, const rumor_recoding *recoding, void *stream);
} rumor_optim_kernels;

#endif
