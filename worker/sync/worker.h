/* A worker as its training thread sees it, and the parts of that thread's work.
 *
 * Inside, RUMOR_INTERRUPTED means that the epoch is over for this worker. Whatever was committed
 * before has been applied and nothing else has, so the state is always one that the coordinator
 * knows of. */
#ifndef RUMOR_WORKER_SYNC_WORKER_H
#define RUMOR_WORKER_SYNC_WORKER_H

#include <sys/types.h>

#include "worker/control/meter.h"
#include "worker/state/checkpoint.h"
#include "worker/sync/buffers.h"
#include "worker/sync/guard.h"
#include "worker/sync/saving.h"

typedef enum { RUMOR_GOSSIP, RUMOR_AVERAGE, RUMOR_ALLREDUCE } rumor_algorithm;

/* The job's `sync`, ready for use. */
typedef struct {
    rumor_algorithm algorithm;
    uint32_t every;
    uint32_t staleness;
    rumor_dtype wire;
    uint32_t outer_every; /* 0: no outer steps */
    rumor_outer outer;
    bool shares_gradients;  /* with other replicas, at every step */
    bool is_sharded;        /* a replica has several ranks */
    bool needs_peers;       /* for either reason, no step can be taken alone */
    bool counts_replicated; /* this rank counts its stage's replicated tensors in norms */
} rumor_method;

/* The last epoch that the training thread entered. */
typedef struct {
    uint32_t number;
    bool is_ready; /* entered in full, and not known to be over */
    rumor_arena arena;
    const Rumor__V1__Assignment *assignment;
    uint32_t next_round_step;
    int64_t aligned_step; /* see rumor_gradients_align; -1 for none */
    bool node_is_idle;    /* every rank of this node has finished */
    bool job_is_idle;     /* and so has everyone else */
} rumor_epoch;

/* Goes with every snapshot. */
typedef struct {
    double weight;
    uint32_t step;
    uint32_t idle_rounds; /* since anything from a training node reached the sender */
    rumor_magnitude magnitude;
} rumor_round_header;

typedef struct {
    void *outbox;
    void *inboxes[RUMOR_MAX_INBOXES];
    /* The inboxes that are fit to mix. */
    double left_out[RUMOR_MAX_INBOXES]; /* 1 or 0 for each inbox */
    const void *sound[RUMOR_MAX_INBOXES];
    float shares[RUMOR_MAX_INBOXES];
    rumor_round_header *sent; /* pinned, since the device fills in the magnitude */
    rumor_round_header received[RUMOR_MAX_INBOXES];
    rumor_transfer *transfers; /* in the epoch's arena */
    bool in_flight;
    rumor_ticket ticket;
    uint32_t steps_in_flight;
    uint32_t idle_rounds;
} rumor_gossip;

/* What reducing gradients needs. A tally counts each tensor's gradients, and then the replicas that
 * train. */
typedef struct {
    double *present; /* for each tensor */
    double *own_tally;
    double *team_tally;
    double *replicas; /* for each range */
} rumor_tallies;

typedef struct {
    bool has_finished; /* the caller has */
    uint32_t step;     /* at which */
    bool is_reported;
    bool has_idled;              /* it followed others' steps, and perhaps not at their rate */
    float *model;                /* weight * the finishing model */
    double weight;               /* 0 without one */
    rumor_magnitude magnitude;   /* of that model */
    void *reserve;               /* given up for the link's sake when the mean is taken */
    float *host;                 /* room for two chunks */
    uint32_t mean_epoch;         /* whose mean is in `flat`, and not yet adopted */
    rumor_group_values *grouped; /* for each tensor, if any has a replica group of its own */
    uint32_t adopted_epoch;
} rumor_finish;

typedef struct rumor_grid_version {
    rumor_grid *grid;
    struct rumor_grid_version *older;
} rumor_grid_version;

struct rumor_worker {
    rumor_worker_options options;
    pid_t pid;
    uint32_t call_depth;
    rumor_error end; /* once set, every call returns it */
    bool has_left;
    void *stream; /* the caller's, as of its last call */

    rumor_control *control;
    const rumor_seat *seat;
    rumor_meter *meter;
    rumor_device device;
    rumor_arena arena;
    char *job_json;
    rumor_grid_version *grids;
    rumor_origin origin;
    rumor_method method;
    double lr_scale;

    rumor_state state;
    rumor_magnitude magnitude;
    bool holding;
    bool has_held;
    bool has_mixed;
    bool warming_up;
    bool is_away;
    bool is_leader;
    bool in_step;
    bool calls_collectives; /* the caller does, so its steps cannot be taken alone */
    bool pools_alarms;      /* see rumor_worker_pool_alarms */
    bool is_alarmed;
    uint32_t heeded_refusals;
    uint32_t unsaved_step; /* a precaution at it failed, and is not tried again */
    uint32_t solo_steps_left;
    uint32_t heals;
    uint32_t resumes;
    uint32_t last_lost_step;
    uint32_t losses_in_a_row;

    rumor_epoch epoch;
    rumor_gossip gossip;
    rumor_tallies tallies;
    rumor_buffers *buffers;
    /* Gradients or a mean, whichever is being reduced. Where only the final mean is, gossip keeps
     * its first boxes here until then. */
    float *flat;
    rumor_finish finish;

    rumor_saving saving;
};

/* waiting.c: transfers in the current epoch. */

/* Note that the epoch is over, and return RUMOR_INTERRUPTED. */
rumor_status rumor_sync_interrupt(rumor_worker *worker, rumor_error *err);
/* Pass on the status of a link call, noting the same. */
rumor_status rumor_sync_checked(rumor_worker *worker, rumor_status status, rumor_error *err);
/* See rumor_link_post_confirmed. */
rumor_status rumor_sync_post(rumor_worker *worker, const rumor_transfer *transfers, size_t count,
                             void *stream, rumor_ticket *ticket, rumor_error *err);
rumor_status rumor_sync_wait(rumor_worker *worker, rumor_ticket ticket, rumor_error *err);
/* An all-reduce, waited for. */
rumor_status rumor_sync_reduce(rumor_worker *worker, const Rumor__V1__Team *team,
                               const rumor_reduce_part *parts, size_t count, void *stream,
                               rumor_error *err);
/* An all-gather of a flat buffer over this worker's group. */
rumor_status rumor_sync_gather(rumor_worker *worker, void *flat, size_t element_bytes, void *stream,
                               rumor_ticket *ticket, rumor_error *err);
/* Commit progress and make it the state's. */
rumor_status rumor_sync_commit(rumor_worker *worker, rumor_progress progress, rumor_error *err);

/* epoch.c */

/* Follow the coordinator until this worker has a step to take or, once finished, peers to serve. */
rumor_status rumor_epoch_await(rumor_worker *worker, void *stream, rumor_error *err);
/* A visitor has healed, and takes one step that only warms it up before it mixes. */
bool rumor_epoch_is_visiting(const rumor_worker *worker);
/* The next round is due at the first multiple of `every` after the current step. */
void rumor_epoch_plan_round(rumor_worker *worker);
rumor_status rumor_epoch_adopt_grid(rumor_worker *worker, const Rumor__V1__GridSpec *spec,
                                    rumor_error *err);

/* heal.c */

/* The restore and the copies of the current assignment. */
rumor_status rumor_heal(rumor_worker *worker, void *stream, rumor_error *err);
/* Before loading a whole state, which this worker then holds. */
rumor_status rumor_heal_commit_state(rumor_worker *worker, rumor_progress progress,
                                     rumor_error *err);
/* Give up a state that has gone bad. `fault` follows "the weights". */
rumor_status rumor_heal_discard(rumor_worker *worker, const char *fault, rumor_error *err);
rumor_status rumor_image_send(rumor_worker *worker, uint32_t peer, const rumor_safetensors *image,
                              rumor_error *err);
rumor_status rumor_image_receive(rumor_worker *worker, uint32_t peer, rumor_safetensors *image,
                                 rumor_error *err);

/* leaving.c */

/* The one way out, for a worker that has ended or is closed: leave the job, after saving the state
 * if this may be its last copy. The end's message then says where it is. */
void rumor_leaving_depart(rumor_worker *worker);
/* Save once after each refusal by the coordinator, which may never take this worker back. */
void rumor_leaving_heed_refusal(rumor_worker *worker, void *stream);
/* Save and go on. A failure is only a warning, since ending would lose the state for certain. */
void rumor_leaving_take_precaution(rumor_worker *worker, uint32_t step, void *stream);

/* facts.c */

rumor_status rumor_facts_add(rumor_worker *worker, rumor_fact fact, rumor_error *err);
/* What the ranks of a shard must agree on. NULL when memory runs out. */
Rumor__V1__Layout *rumor_facts_describe(const rumor_worker *worker, rumor_arena *arena);

/* gradients.c */

const Rumor__V1__Team *rumor_gradients_replicators(const rumor_worker *worker);
rumor_status rumor_gradients_prepare(rumor_worker *worker, rumor_error *err);
/* Once before each step: make equal, among those who share gradients, what no gradient does. */
rumor_status rumor_gradients_align(rumor_worker *worker, void *stream, rumor_error *err);
/* Sum the gradients over whoever shares them, and point `update` at the result. `training` gets how
 * many of those replicas have not finished. */
rumor_status rumor_gradients_reduce(rumor_worker *worker, void *stream, rumor_update *update,
                                    uint32_t *training, rumor_error *err);

/* gossip.c */

rumor_status rumor_gossip_begin_epoch(rumor_worker *worker, rumor_error *err);
void rumor_gossip_free(rumor_worker *worker);
/* A pass that neither mixes nor snapshots, and the ways to make it do each. */
rumor_mix rumor_gossip_pass(rumor_worker *worker);
void rumor_gossip_add_snapshot(const rumor_worker *worker, rumor_mix *pass);
/* Wait for the round in flight. It may show that this worker's weights have run away. */
rumor_status rumor_gossip_collect(rumor_worker *worker, rumor_error *err);
/* For the round that has arrived, once it is committed. */
rumor_status rumor_gossip_add_mix(rumor_worker *worker, rumor_mix *pass, void *stream,
                                  rumor_error *err);
/* The highest step among the headers that have arrived. */
uint32_t rumor_gossip_heard_step(const rumor_worker *worker);
/* Send the outbox. */
rumor_status rumor_gossip_post(rumor_worker *worker, void *stream, rumor_error *err);
/* Wait for the round in flight, and mix it in a pass of its own. */
rumor_status rumor_gossip_complete(rumor_worker *worker, bool snapshot_is_current, void *stream,
                                   rumor_error *err);

/* mean.c */

/* Whether the next round is an exact mean. */
bool rumor_mean_is_next(const rumor_worker *worker);
rumor_status rumor_mean_round(rumor_worker *worker, void *stream, rumor_error *err);

/* step.c */

/* One attempt. A finished worker uses it to keep up with those that share its gradients. */
rumor_status rumor_step_try(rumor_worker *worker, void *stream, rumor_error *err);
/* Start the next round outside a step. */
rumor_status rumor_step_start_round(rumor_worker *worker, void *stream, rumor_error *err);
rumor_status rumor_step_begin(rumor_worker *worker, void *stream, rumor_error *err);
rumor_status rumor_step_take(rumor_worker *worker, void *stream, rumor_error *err);
void rumor_step_end_warm_up(rumor_worker *worker);

/* finish.c and final_mean.c */

rumor_status rumor_finish_serve(rumor_worker *worker, void *stream, rumor_error *err);
rumor_status rumor_finish_keep_model(rumor_worker *worker, void *stream, rumor_error *err);
/* Set its memory aside, so that a job that lacks it fails at its start and not at its end. */
rumor_status rumor_final_mean_reserve(rumor_worker *worker, rumor_error *err);
rumor_status rumor_final_mean_take(rumor_worker *worker, void *stream, Rumor__V1__Result *result,
                                   rumor_error *err);
rumor_status rumor_final_mean_adopt(rumor_worker *worker, void *stream, rumor_error *err);

#endif
