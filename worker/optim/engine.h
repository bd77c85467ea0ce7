/* The optimizer's step in pieces, so that a job can put its exchanges between them.
 *
 * Trainable tensors are laid end to end in one *flat* index space, possibly with padding that
 * stays zero. Every `flat` buffer below is device memory for all of that space, and a box for one
 * range of it, aligned to 16 bytes, or to 2 on a coded wire. The engine does not read their
 * padding, and leaves it alone or writes zeros to it. A NULL range is the whole space. "The
 * weights" are the fp32 masters where there are any; writing them also writes the caller's. */
#ifndef RUMOR_WORKER_OPTIM_ENGINE_H
#define RUMOR_WORKER_OPTIM_ENGINE_H

#include <rumor/optimizer.h>
#include <rumor/v1/topology.pb-c.h>

#include "common/wires.h"
#include "worker/backend/device.h"
#include "worker/kernels/pass.h"

enum { RUMOR_COMMON_GROUP = -1 };

/* A run of tensors that are shared alike. */
typedef struct {
    rumor_range range;
    int32_t own_group; /* an index into own_groups, or RUMOR_COMMON_GROUP */
    bool replicated;
    bool external;
} rumor_section;

typedef struct {
    rumor_tensor tensor; /* as registered, with its current address */
    size_t count;
    size_t flat_begin; /* trainable only */
    int32_t own_group;
} rumor_engine_tensor;

typedef struct {
    rumor_device device;
    const char *kind;
    const char *kernels; /* "avx512", "avx2", "portable" or "cuda" */
    size_t flat_count;
    const rumor_engine_tensor *tensors;
    size_t tensor_count;
    const rumor_section *sections;
    size_t section_count;
    /* The distinct groups among the description's overrides, in order, whether or not this rank
     * has a tensor in them. */
    Rumor__V1__GroupSpec **own_groups;
    size_t own_group_count;
    bool weights_untouched;
} rumor_engine_layout;

/* Owned by the optimizer, and kept up to date by it. */
const rumor_engine_layout *rumor_engine_describe(const rumor_optimizer *optimizer);

/* One of so many `ranges` of about equal size that make up the flat space. It may be empty. */
rumor_range rumor_engine_cut(const rumor_optimizer *optimizer, uint32_t index, uint32_t ranges);

/* A tensor is cut into chunks of RUMOR_CHUNK elements, of which the last may be shorter. */
typedef struct {
    uint32_t tensor;
    size_t first; /* within the tensor */
    size_t count; /* without the padding */
    size_t flat_begin;
} rumor_chunk;

uint32_t rumor_engine_chunk_count(const rumor_optimizer *optimizer);
rumor_chunk rumor_engine_chunk(const rumor_optimizer *optimizer, uint32_t chunk);
rumor_range rumor_engine_chunks(const rumor_optimizer *optimizer, uint32_t first, uint32_t count);

/* The description with what has been tuned since, as a JSON object that the caller releases. NULL
 * when memory runs out. */
struct json_t *rumor_engine_settings(const rumor_optimizer *optimizer);

/* Write this step's gradients, accumulated and still scaled, to `flat` as fp32: zeros where there
 * is none, or everywhere if `idle`. present[i] becomes 1 if tensor i has one, else 0. It consumes
 * nothing, so it can be repeated. The caller's own scaler is applied here, since replicas' may
 * differ: it divides by grad_scale, and writes NaN after found_inf. */
rumor_status rumor_engine_gather(rumor_optimizer *optimizer, bool idle, float *flat,
                                 double *present, void *stream, rumor_error *err);

/* The two halves of rumor_engine_gather, for one range and any wire. The box is written whole,
 * padding included. On the first wire it holds plain floats, and may be a part of a flat buffer. */
void rumor_engine_list_present(const rumor_optimizer *optimizer, bool idle, double *present);
rumor_status rumor_engine_gather_box(rumor_optimizer *optimizer, const rumor_range *range,
                                     bool idle, const rumor_wire *wire, rumor_rounding rounding,
                                     void *box, void *stream, rumor_error *err);

/* See rumor_worker_substep. The number 0 stands for the step itself. */
typedef struct {
    uint32_t number;
    bool are_means;
} rumor_substep;

typedef struct {
    uint32_t step;      /* the position in the schedule */
    double lr_scale;    /* multiplies the rate */
    double delta_scale; /* multiplies the whole update: 1 / max(w, 1/2) */
    /* Sums of gathered gradients to use instead of the bound ones, with how many replicas each
     * section sums and which tensors have any (present[i] > 0); or all NULL. */
    const float *reduced;
    const double *replicas;
    const double *present;
    bool force_check; /* skip the step on a non-finite gradient, whatever the description says */
    bool probes;      /* the writing pass also leaves the magnitude, as rumor_engine_probe does */
    /* For a model that spans ranks: sum `count` floats on the device over the replica, and return
     * when that is done. Every rank makes the same calls, whatever tensors it has. Else NULL. */
    rumor_status (*agree)(void *context, float *values, size_t count, void *stream,
                          rumor_error *err);
    void *context;
    bool counts_replicated; /* this is the one rank of its stage that counts them in norms */
    rumor_substep substep;
} rumor_update;

/* The read-only passes (check, clip, LAMB's norms), if the step has any. A failure changes nothing.
 * Under the kind "none" it writes the mean of `reduced` to the bound gradients instead. */
rumor_status rumor_engine_measure(rumor_optimizer *optimizer, const rumor_update *update,
                                  void *stream, rumor_error *err);

typedef struct {
    bool nesterov; /* else SlowMo */
    double momentum;
    double lr;
    double inner_lr; /* SlowMo's gamma; may be 0 */
} rumor_outer;

/* With z the updated weight, s this node's last snapshot and s_j an inbox:
 *     z <- z + (keep - 1) * (z - s) + sum_j shares[j] * (s_j - s)
 * A non-finite s_j counts as s, on a coded wire with all of its block. Snapshots saturate finite
 * values; others stay non-finite. */
typedef struct {
    const rumor_range *range;
    rumor_dtype wire;
    int code_bits;           /* as in rumor_wire */
    rumor_rounding rounding; /* of the snapshot, on a coded wire */
    void *outbox;
    bool mixes;     /* apply the rule above */
    bool snapshots; /* then write the outbox */
    /* The weights have not changed since the outbox was written, so s is the rounded weight. */
    bool snapshot_is_current;
    float keep;
    uint32_t inbox_count;
    const void *const *inboxes;
    const float *shares;
    bool moves_anchor; /* add to the outer anchor what the mix adds to the weights */
    /* Or NULL. After the mix and before the snapshot, an outer step whose mean is the weights. */
    const rumor_outer *outer;
} rumor_mix;

/* The one writing pass: update (after rumor_engine_measure with the same argument), and in each
 * mix's range mix and snapshot. `update` may be NULL. The ranges rise and do not overlap. Mixing
 * goes ahead when the update is skipped. */
rumor_status rumor_engine_apply(rumor_optimizer *optimizer, const rumor_update *update,
                                const rumor_mix *mixes, size_t mix_count, void *stream,
                                rumor_error *err);

/* Repeating a step elsewhere. Before rumor_engine_apply, copy the gradients that it will read,
 * with no scaler applied, to floats that start with the range. After it, copy the factors (on the
 * device) of the tensors that the range touches into the same place of another optimizer. There
 * rumor_engine_replay gives the range's weights, masters and moments the same bits, with no
 * gradient bound. It leaves the scalars alone, step counts included. */
rumor_status rumor_engine_copy_gradients(rumor_optimizer *optimizer, const rumor_range *range,
                                         float *to, void *stream, rumor_error *err);
void *rumor_engine_factors(rumor_optimizer *optimizer, const rumor_range *range, size_t *bytes);
rumor_status rumor_engine_replay(rumor_optimizer *optimizer, const rumor_range *range,
                                 const float *gradients, void *stream, rumor_error *err);

/* Forget the micro-batches accumulated so far. */
void rumor_engine_discard(rumor_optimizer *optimizer);

/* The largest rate that a step at this position uses. */
double rumor_engine_rate(const rumor_optimizer *optimizer, uint32_t step, double lr_scale);

/* flat <- scale * weights, weights <- scale * flat, and weights <- flat / ranks. */
rumor_status rumor_engine_export(rumor_optimizer *optimizer, const rumor_range *range, float *flat,
                                 double scale, void *stream, rumor_error *err);
rumor_status rumor_engine_import(rumor_optimizer *optimizer, const rumor_range *range,
                                 const float *flat, double scale, void *stream, rumor_error *err);
rumor_status rumor_engine_average(rumor_optimizer *optimizer, const rumor_range *range,
                                  const float *flat, uint32_t ranks, void *stream,
                                  rumor_error *err);

/* The first two at a scale of 1, with floats that start with the range. */
rumor_status rumor_engine_export_range(rumor_optimizer *optimizer, const rumor_range *range,
                                       float *to, void *stream, rumor_error *err);
rumor_status rumor_engine_import_range(rumor_optimizer *optimizer, const rumor_range *range,
                                       const float *from, void *stream, rumor_error *err);

/* Add an outer anchor and momentum to the state. They start at zero. */
rumor_status rumor_engine_add_outer(rumor_optimizer *optimizer, rumor_error *err);
/* Free them, if there are any. No queued work may use them. */
void rumor_engine_remove_outer(rumor_optimizer *optimizer);
/* The anchor, as a flat buffer. */
float *rumor_engine_anchor(rumor_optimizer *optimizer);

/* One pass: with the mean scale * flat, update momentum and anchor, and set the weights to it. */
rumor_status rumor_engine_outer(rumor_optimizer *optimizer, const rumor_range *range,
                                const rumor_outer *outer, const float *flat, double scale,
                                void *stream, rumor_error *err);

/* The same, from floats that start with the range. */
rumor_status rumor_engine_outer_range(rumor_optimizer *optimizer, const rumor_range *range,
                                      const rumor_outer *outer, const float *from, double scale,
                                      bool leaves_weights, void *stream, rumor_error *err);

/* box <- weights - anchor, rounded. */
rumor_status rumor_engine_encode_change(rumor_optimizer *optimizer, const rumor_range *range,
                                        const rumor_wire *wire, rumor_rounding rounding, void *box,
                                        void *stream, rumor_error *err);

typedef struct {
    const rumor_wire *wire;
    const void *mean; /* a box of the nodes' mean change */
    const void *own;  /* the box that this node encoded, or NULL if its change is still to share */
    rumor_outer outer;
    bool leaves_weights;
} rumor_mean_change;

/* An outer step towards anchor + mean. Then weights <- weights + (the anchor's move) - own. So the
 * weights keep what they have learned since, and what rounding left out of `own`, which the next
 * change therefore carries: error feedback with no memory of its own. With a
 * momentum of 0 it leaves the outer momentum alone. */
rumor_status rumor_engine_apply_change(rumor_optimizer *optimizer, const rumor_range *range,
                                       const rumor_mean_change *change, void *stream,
                                       rumor_error *err);

/* By-products of the writing pass. */
typedef struct {
    bool non_finite;     /* it wrote such a weight; stays set until rumor_engine_restored */
    double disagreement; /* of the last mix: the RMS over inboxes of |s_j - s| / |s| */
    uint32_t skipped_steps;
} rumor_engine_stats;

/* The newest that have reached the host; with `wait`, those of all queued work. */
rumor_status rumor_engine_read_stats(rumor_optimizer *optimizer, bool wait, void *stream,
                                     rumor_engine_stats *stats, rumor_error *err);

/* A pass that only reads the weights, for `non_finite` and the magnitude. */
rumor_status rumor_engine_probe(rumor_optimizer *optimizer, void *stream, rumor_error *err);
/* Queue a copy of the weights' magnitude as of the last pass that took a snapshot or probed.
 * It is their 4-norm, which unlike the 2-norm shows one large weight among billions, and infinite
 * if that overflows or a weight is not finite. */
rumor_status rumor_engine_read_magnitude(rumor_optimizer *optimizer, float *to, void *stream,
                                         rumor_error *err);

typedef enum {
    RUMOR_STATE_TENSOR, /* the caller's own memory, of any role */
    RUMOR_STATE_MASTER,
    RUMOR_STATE_MOMENT,
    RUMOR_STATE_OUTER,
    RUMOR_STATE_SCALAR, /* one element: a tensor's step count, or the loss scale's state */
} rumor_state_kind;

/* One piece of what a copy or a checkpoint carries. Except for scalars it has its tensor's shape
 * and order. */
typedef struct {
    rumor_state_kind kind;
    int32_t tensor;   /* or RUMOR_NO_TENSOR */
    const char *slot; /* "" for the tensor itself, else "master", "exp_avg", "step" and so on */
    rumor_dtype dtype;
    void *data; /* on the device */
    size_t count;
} rumor_state_entry;

size_t rumor_engine_state_count(const rumor_optimizer *optimizer);
rumor_state_entry rumor_engine_state(const rumor_optimizer *optimizer, size_t index);

/* Call after writing entries. With `masters_from_weights`, masters are taken from the caller's
 * tensors; otherwise only where they do not round to them. It also discards accumulated
 * micro-batches, and waits for the stream. */
rumor_status rumor_engine_restored(rumor_optimizer *optimizer, bool masters_from_weights,
                                   void *stream, rumor_error *err);

#endif
