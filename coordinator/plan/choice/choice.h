/* What `sync.algorithm: auto` does: from a job's figures to the way to average that gives the
 * soonest good model. Pure functions. */
#ifndef RUMOR_COORDINATOR_PLAN_CHOICE_CHOICE_H
#define RUMOR_COORDINATOR_PLAN_CHOICE_CHOICE_H

#include <rumor/v1/job.pb-c.h>

#include "common/arena.h"
#include "common/methods.h"
#include "common/wires.h"

enum { RUMOR_CHOICE_TEXT_BYTES = 768 };

#define RUMOR_OWN_GROUPS_NEED "some tensors have a replica group of their own"

/* A job's figures. A rank's *rate* is what it can send to other hosts while all of them send. */
typedef struct {
    double parameters; /* that one rank holds */
    uint32_t replicas;
    bool on_gpu;
    bool has_tls_routes; /* so NCCL does not join all of them */
    bool is_sharded;
    bool hides_nothing;          /* gradients cannot travel during the backward pass */
    const char *needs_lock_step; /* why, or NULL */

    /* So many replicas have fast links among themselves, and may form a group. Each is at least 1.
     */
    uint32_t island_size;
    uint32_t island_stride;

    /* A step without any wait for peers: the median over the replicas, the longest, and what gives
     * their mean speed. All 0 before the first steps. */
    double step_seconds;
    double slowest_step_seconds;
    double mean_step_seconds;
    bool is_first_timing; /* so the setting in force is only a guess */

    double slowest_bytes_per_second;
    double mean_bytes_per_second;
    double round_trip_seconds;
    const char *slow_host; /* whose link is far slower than most, or NULL */

    double losses_a_second; /* of workers, while those keep coming; else 0 */
    double steps_left;      /* 0 when unknown */
} rumor_conditions;

/* As much of a concrete `sync` as its cost depends on. */
typedef struct {
    const rumor_traits *traits;
    const rumor_wire *wire;
    uint32_t every;
    uint32_t fragments;
    uint32_t staleness;
    uint32_t group_size;
    uint32_t peers; /* on a graph */
} rumor_setting;

/* `sync` is normalised and not `auto`. */
rumor_setting rumor_setting_of(const Rumor__V1__SyncSpec *sync, uint32_t peers);
bool rumor_setting_is_same(const rumor_setting *first, const rumor_setting *second);

/* forecast.c */

typedef struct {
    double step_seconds;
    /* How many steps reach the loss that DDP has after one. */
    double steps_needed;
} rumor_forecast;

rumor_forecast rumor_forecast_of(const rumor_conditions *conditions, const rumor_setting *setting);
/* An all-reduce of the model in fp32, with nothing to hide behind. */
double rumor_forecast_exact_seconds(const rumor_conditions *conditions);

/* choice.c */

/* What a job does until it has figures: an exact all-reduce. */
rumor_setting rumor_choice_first(void);
/* The best setting of one method. False if the job cannot use that method. */
bool rumor_choice_within(const rumor_conditions *conditions, const rumor_traits *traits,
                         rumor_setting *out);
/* The best of all. `current` may be NULL, and is kept while it is nearly as good, or while the
 * change would cost more than it gains. */
rumor_setting rumor_choice_make(const rumor_conditions *conditions, const rumor_setting *current);
/* Whether the job can go on with that setting at all. */
bool rumor_choice_is_possible(const rumor_conditions *conditions, const rumor_setting *setting);
/* As a normalised `sync`; `conditions` are needed only for a group. NULL when memory runs out. */
Rumor__V1__SyncSpec *rumor_choice_spell_out(rumor_arena *arena, const rumor_conditions *conditions,
                                            const rumor_setting *setting);

/* reason.c */

/* "{algorithm: stream, every: 4, ...}", which a job can take as its `sync`. */
void rumor_sync_in_words(const Rumor__V1__SyncSpec *sync, char text[RUMOR_CHOICE_TEXT_BYTES]);
/* Why that setting suits those figures. */
void rumor_choice_explain(const rumor_conditions *conditions, const rumor_setting *setting,
                          char text[RUMOR_CHOICE_TEXT_BYTES]);

/* shares.c */

/* The part of each fragment that each of at most RUMOR_MOST_MESHED nodes should own, so that all
 * are done soonest. False if equal parts do about as well. */
bool rumor_choice_share_out(const double *bytes_per_second, uint32_t count, double *shares);

#endif
