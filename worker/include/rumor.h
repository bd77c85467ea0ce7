/* librumor: decentralized training from your own loop.
 *
 *     open -> create an optimizer over your tensors -> join -> { next, gradients, step } -> finish
 *
 * Calls return errors and never exit or print. One thread, the training thread, makes all calls on
 * a worker unless a comment says otherwise. `stream` is the caller's cudaStream_t, or NULL on the
 * CPU. Every wait is bounded by the job's timeouts. */
#ifndef RUMOR_H
#define RUMOR_H

#include <rumor/dtype.h>
#include <rumor/grid.h>
#include <rumor/optimizer.h>
#include <rumor/status.h>
#include <rumor/world.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rumor_worker rumor_worker;

typedef struct {
    uint32_t size; /* sizeof(rumor_worker_options) */
    /* -1: $RUMOR_RANK, $RANK, $SLURM_PROCID, $JOB_COMPLETION_INDEX with $LOCAL_RANK, or else the
     * coordinator's choice. */
    int32_t rank;
    const char *coordinator; /* NULL: $RUMOR_COORDINATOR */
    const char *job;         /* NULL: $RUMOR_JOB */
    const char *token;       /* NULL: $RUMOR_TOKEN */
    /* Where peers reach this worker. NULL: $RUMOR_ADVERTISE, or else all of this machine's
     * addresses. */
    const char *advertise;
    /* "cpu", "cuda" or "cuda:N". NULL: what the job says, on this worker's share of the GPUs. */
    const char *device;
    /* Asked on the training thread several times a second while a call waits. Nonzero has the
     * effect of rumor_worker_request_stop. May be NULL. */
    int (*should_stop)(void *context);
    /* Told about epochs, heals and retries, from any thread. May be NULL. */
    void (*log)(void *context, const char *message);
    void *context;
    uint32_t connect_seconds; /* how long to try for a coordinator and a rank; 600 */
    uint32_t reserved;
} rumor_worker_options;

RUMOR_API void rumor_worker_options_init(rumor_worker_options *options);

/* Get a rank, and keep it alive in the background while the caller loads its data. */
RUMOR_API rumor_status rumor_worker_open(const rumor_worker_options *options, rumor_worker **out,
                                         rumor_error *err);
/* Leave the job if it still runs, saving the state first if this is among its last holders: the
 * tensors, the stream and the hooks must still be usable. Accepts NULL; does nothing in a forked
 * child. */
RUMOR_API void rumor_worker_close(rumor_worker *worker);

/* "cpu" or "cuda:N": where this worker's tensors belong. */
RUMOR_API const char *rumor_worker_device(const rumor_worker *worker);
/* The job as JSON, without its operators. The worker owns the text. */
RUMOR_API const char *rumor_worker_job(const rumor_worker *worker);
/* The job's grid. It stays valid until the worker is closed; after a resize, ask again. */
RUMOR_API const rumor_grid *rumor_worker_grid(const rumor_worker *worker);

/* Before joining: state something that defines the training, such as "the seed". A worker that says
 * otherwise is refused, and so is a checkpoint. Both texts are UTF-8 of at most 255 bytes. */
RUMOR_API rumor_status rumor_worker_declare(rumor_worker *worker, const char *name,
                                            const char *value, rumor_error *err);

typedef struct {
    double loss;
    double accuracy;
} rumor_evaluation;

/* What the library asks of the caller, on the training thread. Each may be NULL. */
typedef struct {
    uint32_t size; /* sizeof(rumor_hooks) */
    /* Nonzero when the first step may take minutes, as under a compiler: a newcomer then mixes only
     * after that step, so that nobody waits for it. */
    uint32_t slow_first_step;
    void *context;
    /* Extra state that travels with heals and checkpoints. The bytes stay valid until the next
     * call of a hook. */
    rumor_status (*save)(void *context, const void **bytes, size_t *size, rumor_error *err);
    rumor_status (*restore)(void *context, const void *bytes, size_t size, rumor_error *err);
    /* Under the optimizer kind "none": update the weights from the bound gradients, which by now
     * are averaged where the algorithm asks for that. */
    rumor_status (*update)(void *context, rumor_error *err);
    /* Before that: peers have a gradient for this tensor and this worker gave none. Bind room for
     * one, or the tensor misses their mean. */
    rumor_status (*add_gradient)(void *context, uint32_t tensor, rumor_error *err);
    /* Score the final model, on every rank of the leader's replica; the leader's figures count.
     * Return RUMOR_INTERRUPTED as it comes, and the call is repeated. */
    rumor_status (*evaluate)(void *context, rumor_evaluation *out, rumor_error *err);
    /* State that differs between workers, such as random generators, as `save` and `restore`.
     * `is_own` is 0 when the bytes are another rank's, as in a heal or a resume with more workers:
     * derive a state from them, so that no two workers go on alike. */
    rumor_status (*save_own)(void *context, const void **bytes, size_t *size, rumor_error *err);
    rumor_status (*restore_own)(void *context, const void *bytes, size_t size, uint32_t is_own,
                                rumor_error *err);
    /* What model.safetensors holds, in place of the optimizer's tensors. They may share memory or
     * be on the host, and stay valid until the next call of a hook. One with a split_id gives its
     * own rows; any other has those of the optimizer's tensor of its name and shape. Each
     * checkpoint asks too. */
    rumor_status (*list_model)(void *context, const rumor_tensor **tensors, uint32_t *count,
                               rumor_error *err);
    /* In place of `restore`, for a checkpoint whose replicas were split in another way: what `save`
     * gave on each of its `count` shards, in order. Without it, `restore` gets the first one's. */
    rumor_status (*restore_shards)(void *context, const void *const *bytes, const size_t *sizes,
                                   uint32_t count, rumor_error *err);
    /* Before `update`, when nothing is committed yet: the sum of the squares of the gradients that
     * it will use. Their norm over the replica's ranks is then the info's `gradient_norm`. */
    rumor_status (*measure)(void *context, double *squares, rumor_error *err);
    /* Dense tensors of the program's own that follow the weights, such as their moving average, on
     * the device or the host. With the final mean, the trainable ones become the replicas' mean and
     * the others the first replica's. An idle one counts only where all are idle, and then the
     * first's stays. All replicas list the same, and `save` should hold them. */
    rumor_status (*list_shadows)(void *context, const rumor_tensor **tensors, uint32_t *count,
                                 rumor_error *err);
    /* Under the kind "none", before `restore`: the checkpoint is of another kind, and has this slot
     * of a tensor. To have it loaded, give room on the device, with the tensor's strides. You may
     * change the slot's type from one float to another. */
    rumor_status (*place_slot)(void *context, uint32_t tensor, rumor_slot *slot, void **data,
                               rumor_error *err);
} rumor_hooks;

/* Enter the job with the optimizer's tensors, and wait until they hold the job's state: the first
 * worker's model, a peer's state or a checkpoint. `hooks` may be NULL. */
RUMOR_API rumor_status rumor_worker_join(rumor_worker *worker, rumor_optimizer *optimizer,
                                         const rumor_hooks *hooks, void *stream, rumor_error *err);

/* Above any step, so that it ends a loop. See rumor_worker_stop_training. */
#define RUMOR_NO_MORE_STEPS UINT32_MAX

/* Start a step and get its number, which can jump or repeat after a fault. Heals and checkpoints
 * happen here. RUMOR_CANCELLED and RUMOR_ENDED mean that this worker's part is over. */
RUMOR_API rumor_status rumor_worker_next(rumor_worker *worker, void *stream, uint32_t *step,
                                         rumor_error *err);

/* Optional, during the backward pass: the work now on `stream` leaves a gradient for the tensor of
 * this index at `gradient`. Where info.overlaps_backward is set, gradients then travel while the
 * pass goes on. It never waits, and any thread may call it while the training thread makes no call.
 *
 * It changes no result. The step uses what is bound then, and sends again whatever is not as it was
 * announced. Workers may announce in any order, a tensor several times in a step, or nothing.
 * Outside a step that rumor_worker_next has started it does nothing. `gradient`, and the memory of
 * rumor_optimizer_set_scaler, must stay readable until the step is taken. */
RUMOR_API rumor_status rumor_worker_announce(rumor_worker *worker, uint32_t tensor, void *gradient,
                                             void *stream, rumor_error *err);

/* Update from the bound gradients, and exchange with peers as the job says. It calls
 * rumor_worker_next itself if the caller has not since the last step. A step that a fault cuts
 * short is not taken, and rumor_worker_get_info then shows the same step as before. */
RUMOR_API rumor_status rumor_worker_step(rumor_worker *worker, void *stream, rumor_error *err);

/* For a step of several updates, under the optimizer kind "none" and after rumor_worker_next:
 * average the bound gradients in place where they are shared, and call the `update` hook with
 * `number`, from 1, as the info's `substep`. rumor_worker_step then ends the step, with a `substep`
 * of 0. `are_means` promises that an earlier substep has averaged all that is bound, and saves
 * sending it again. Gradients travel during the backward pass only for a step's first substep.
 *
 * Replicas that share gradients give the same numbers in the same order. One that ends its step
 * sooner gets the hooks of the others' substeps, and should unbind the gradients in `update`.
 * After a fault the hook is not called, and the step repeats with the updates that it has made. */
RUMOR_API rumor_status rumor_worker_substep(rumor_worker *worker, uint32_t number,
                                            uint32_t are_means, void *stream, rumor_error *err);

/* Serve peers until all have finished. On return the tensors hold the exact mean, and the job has
 * succeeded. */
RUMOR_API rumor_status rumor_worker_finish(rumor_worker *worker, void *stream, rumor_error *err);

/* Step out for something long, so that nobody waits, and back in. */
RUMOR_API rumor_status rumor_worker_away(rumor_worker *worker, rumor_error *err);
RUMOR_API rumor_status rumor_worker_back(rumor_worker *worker, void *stream, rumor_error *err);

/* Nonzero if the epoch that this worker last entered is over. An `evaluate` hook that waits for
 * other ranks by its own means should then return RUMOR_INTERRUPTED, since they may never come. */
RUMOR_API int rumor_worker_is_interrupted(const rumor_worker *worker);

/* Put the mean of the replicas' trainable weights in the tensors, for an evaluation or a save, and
 * this worker's own back, bit for bit. No other worker need call them, and none is kept waiting for
 * more than a moment: docs/reference/algorithms.md says which mean it is. The ranks of one replica
 * call them at the same step.
 *
 * They may come between steps or within one. Between the two a worker cannot step or finish, and
 * should not count on its peers for an all-reduce. Closing it puts its weights back first. In a
 * hook they do nothing, and so does the second without the first. */
RUMOR_API rumor_status rumor_worker_begin_averaged(rumor_worker *worker, void *stream,
                                                   rumor_error *err);
RUMOR_API rumor_status rumor_worker_end_averaged(rumor_worker *worker, void *stream,
                                                 rumor_error *err);

/* From any thread or a signal handler: leave at the end of this step, saving a checkpoint first if
 * this is among the last holders of the state. Calls then return RUMOR_CANCELLED. */
RUMOR_API void rumor_worker_request_stop(rumor_worker *worker);

/* End the training for all workers, as early stopping does: rumor_worker_next then gives
 * RUMOR_NO_MORE_STEPS, and each should finish. Ranks that share gradients or a replica get that at
 * one step, so this one may be given another step first. It returns once the coordinator has
 * stored the stop, or within a lease if that is away, and is then told later. */
RUMOR_API rumor_status rumor_worker_stop_training(rumor_worker *worker, rumor_error *err);

/* Whether this worker is the one to do what `name` stands for, which fell due at this step or an
 * earlier one. Each higher `due_step` is taken once in the job. It never waits. All workers ask at
 * every step: a turn that nobody could take, or whose worker was lost before its next
 * rumor_worker_next or rumor_worker_finish, is taken later. Names are UTF-8 of 1 to 255 bytes. */
RUMOR_API rumor_status rumor_worker_take_turn(rumor_worker *worker, const char *name,
                                              uint32_t due_step, uint32_t *is_taken,
                                              rumor_error *err);

typedef struct {
    const char *name;
    uint64_t number;
    const void *bytes;
    uint32_t size;
    uint32_t revision; /* rises with each note of the job; 0 until the coordinator has stored it */
} rumor_note;

/* Give all workers a note, in place of one with that name and a lower number. It waits as
 * rumor_worker_stop_training does. A note has at most 64 KiB, and a job 4,096 and 1 MiB. The
 * coordinator keeps them, and checkpoints do not. */
RUMOR_API rumor_status rumor_worker_keep(rumor_worker *worker, const char *name, uint64_t number,
                                         const void *bytes, size_t size, rumor_error *err);
/* The notes that have reached this worker. It owns them, until this is called again. */
RUMOR_API rumor_status rumor_worker_read_notes(rumor_worker *worker, const rumor_note **notes,
                                               uint32_t *count, rumor_error *err);

/* Fail the whole job, for a fault that a replacement would meet too. */
RUMOR_API void rumor_worker_fail(rumor_worker *worker, const char *reason);
/* Say why this process is about to end, in one line and at length (or NULL), for the job's events
 * and `rumor logs`. The job goes on. It waits at most 3 s. With a NULL worker, before opening one
 * or after closing it, the environment names the job. */
RUMOR_API void rumor_worker_report_crash(rumor_worker *worker, const char *cause,
                                         const char *traceback);

typedef struct {
    uint32_t size; /* sizeof(rumor_worker_info), set by the caller */
    uint32_t rank;
    uint32_t workers;  /* configured */
    uint32_t live;     /* mixing in this epoch */
    uint32_t replica;  /* this rank's `data` index */
    uint32_t replicas; /* configured */
    uint32_t epoch;
    uint32_t step;
    uint32_t round;
    uint32_t is_leader;
    uint32_t heals;        /* rises whenever the tensors were replaced by someone else's */
    uint32_t host_workers; /* workers of this job on the machine; all of them once joined */
    double lr_scale;       /* by which the caller's own optimizers multiply their rates */
    /* How many batches the replicas have drawn before this step, through every resize. */
    uint64_t batches;
    uint32_t resumes;    /* rises before a state comes from a checkpoint */
    uint32_t host_index; /* this worker's place among `host_workers` */
    /* What the sync that is in force does. It can change between steps. */
    uint32_t lock_step;         /* all replicas share their gradients, and no round moves a model */
    uint32_t uses_graph;        /* a round mixes with peers, and is no exact mean */
    uint32_t shares_gradients;  /* with other replicas: all of them, or those of its group */
    uint32_t runs_ahead;        /* of its rounds, so replicas' steps and weights drift apart */
    uint32_t overlaps_backward; /* rumor_worker_announce is worth calling */
    /* The lowest rank that has trained and is alive. Unlike the leader, it stays so while away. */
    uint32_t is_first;
    uint32_t has_stopped; /* see rumor_worker_stop_training */
    /* Up to which the notes have reached this worker; and all that share its gradients or its
     * replica, who see the same figure in a step. */
    uint32_t notes_revision;
    uint32_t agreed_revision;
    /* For the hooks `measure` and `update`. */
    uint32_t substep;
    double gradient_norm;
} rumor_worker_info;

RUMOR_API void rumor_worker_get_info(const rumor_worker *worker, rumor_worker_info *info);

/* The program can only train while all replicas share their gradients, so `auto` must choose that.
 * `reason` follows "on rank 3" in events. At any time, and best before joining.
 * An all-reduce over `data` does the same by itself. */
RUMOR_API void rumor_worker_keep_lock_step(rumor_worker *worker, const char *reason);

/* For the progress bar and the dashboard: the last step's number and samples in each step. */
RUMOR_API void rumor_worker_expect(rumor_worker *worker, uint32_t total_steps, uint32_t batch);
/* Record a figure such as "loss". At most 64 names of at most 63 bytes. */
RUMOR_API rumor_status rumor_worker_log(rumor_worker *worker, const char *name, double value,
                                        rumor_error *err);

/* For a loop that picks its own samples: hashes of the batches and of the gradients of its first
 * steps, or 0 for none. The job fails if all replicas give the same one. */
RUMOR_API void rumor_worker_compare_start(rumor_worker *worker, uint64_t batches_hash,
                                          uint64_t gradients_hash);

/* Sum fp32 values in place, on this worker's device, over the live ranks along an axis, which all
 * call it at the same point of a step. `ranks` (may be NULL) gets how many took part. On
 * RUMOR_INTERRUPTED the values are undefined. With a NULL `axis` they are summed over the replicas
 * that share this step's gradients, which may be this one alone, and `auto` stays free to choose.
 */
RUMOR_API rumor_status rumor_worker_allreduce(rumor_worker *worker, const char *axis, float *values,
                                              size_t count, void *stream, uint32_t *ranks,
                                              rumor_error *err);

typedef struct {
    uint64_t samples; /* in the data set */
    uint64_t seed;
    uint32_t batch;
    uint32_t replica;
    uint32_t replicas;
    uint32_t shuffle;
} rumor_sampling;

/* The `batch` samples of a replica at a step: positions (step * replicas + replica) * batch onward
 * of the data set repeated for ever, each pass in an order of its own when shuffled. Thread-safe.
 */
RUMOR_API void rumor_sample_indices(const rumor_sampling *sampling, uint32_t step,
                                    uint64_t *indices);
/* The same from any position, whatever `replica` and `replicas` are. With the position
 * (info.batches + info.replica) * batch, a resize repeats no sample within a pass. */
RUMOR_API void rumor_sample_indices_from(const rumor_sampling *sampling, uint64_t position,
                                         uint64_t *indices);

#ifdef __cplusplus
}
#endif

#endif
