/* What the files of this folder share. Everyone else uses cluster.h.
 *
 * Requests only update members and close the epoch that they break. Whether a new epoch opens, and
 * with whom, is decided afresh from the members' standings by a review (review.c). */
#ifndef RUMOR_COORDINATOR_JOBS_STATE_H
#define RUMOR_COORDINATOR_JOBS_STATE_H

#include <stdarg.h>
#include <sys/queue.h>

#include "common/macros.h"
#include "common/methods.h"
#include "common/notes.h"
#include "common/placement.h"
#include "coordinator/jobs/cluster.h"
#include "coordinator/jobs/deadlines.h"
#include "coordinator/jobs/table.h"
#include "coordinator/plan/choice/choice.h"
#include "coordinator/plan/peers/peers.h"

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))
#define NO_RANK UINT32_MAX
#define ANY_TIME INT64_MIN

#define PENDING RUMOR__V1__JOB_PHASE__JOB_PHASE_PENDING
#define RUNNING RUMOR__V1__JOB_PHASE__JOB_PHASE_RUNNING
#define PAUSED RUMOR__V1__JOB_PHASE__JOB_PHASE_PAUSED
#define SUCCEEDED RUMOR__V1__JOB_PHASE__JOB_PHASE_SUCCEEDED
#define FAILED RUMOR__V1__JOB_PHASE__JOB_PHASE_FAILED
#define CANCELLED RUMOR__V1__JOB_PHASE__JOB_PHASE_CANCELLED
#define LOADING RUMOR__V1__ACTIVITY__ACTIVITY_LOADING
#define TRAINING RUMOR__V1__ACTIVITY__ACTIVITY_TRAINING
#define AWAY RUMOR__V1__ACTIVITY__ACTIVITY_AWAY
#define FINISHED RUMOR__V1__ACTIVITY__ACTIVITY_FINISHED
#define TRAIN RUMOR__V1__PURPOSE__PURPOSE_TRAIN
#define MEAN RUMOR__V1__PURPOSE__PURPOSE_MEAN
#define PUBLISH RUMOR__V1__PURPOSE__PURPOSE_PUBLISH
#define BORROW RUMOR__V1__PURPOSE__PURPOSE_BORROW
#define SCOPE(name) RUMOR__V1__SCOPE__SCOPE_##name
#define FEED(name) RUMOR__V1__FEED__FEED_##name

enum { MOST_DONORS = 8 };
enum { ID_BYTES = 129, HOST_BYTES = 256, NEED_BYTES = 160, REASON_BYTES = 512, CLAIM_SLOTS = 64 };

/* Faults of one worker that follow each other closely. */
struct strikes {
    uint32_t count;
    uint32_t benchings;
    uint32_t partner; /* the other end of the link that failed last */
    bool many_partners;
    int64_t forgotten_ms;
};

/* The latest worker of a rank. `record` points into the rest, so a member never moves. */
struct member {
    Rumor__V1__MemberRecord record;
    Rumor__V1__Standing standing;
    Rumor__V1__Progress progress;
    Rumor__V1__Result result;
    Rumor__V1__Figures figures;
    char needs_lock_step[NEED_BYTES];
    char id[ID_BYTES];
    char host[HOST_BYTES];
    char gone[REASON_BYTES];

    TAILQ_ENTRY(member) by_lease;
    int64_t heard_ms;
    int64_t roll_call_ms; /* by when it must answer; 0 when it is not called */
    int64_t benched_ms;   /* until when it is kept out of epochs; 0 when it is not */
    uint32_t failure_epoch;
    uint64_t machine;       /* as in Peer; 0 until it has entered an epoch */
    bool is_cut_off;        /* the last review found no way between it and those who go on */
    uint32_t cut_off_epoch; /* the last one that it was left out of for that */
    bool is_no_loss;        /* a shrink removed it, or it goes on under a new id */
    bool has_unsaved_work;  /* its counts have risen since its record was last handed out */
    struct strikes strikes;
    uint32_t donors[MOST_DONORS]; /* of its feeds, in the last epoch that had them */
    uint32_t donor_count;
};

/* What a member has done in the epoch, beside its Seat. */
struct attendance {
    bool entered;
    bool done;
    uint32_t copy_count;
    uint32_t *copies; /* indices into the record's */
    uint32_t unreached_count;
    uint32_t *unreached; /* ranks on other machines to which it says that it could not connect */
};

struct epoch {
    rumor_arena arena;
    Rumor__V1__EpochRecord *record; /* NULL before the first */
    size_t copy_capacity;
    uint32_t rank_count;
    uint32_t *seat_of; /* by rank; NO_RANK without one */
    struct attendance *attendance;
    uint32_t entered; /* every seat before this one has entered */
    uint32_t done;
    uint32_t leader;
    /* The replicas and the nodes that mix, ascending. */
    uint32_t *replicas;
    uint32_t replica_count;
    uint32_t *nodes;
    uint32_t node_count;
    rumor_schedule *schedule; /* NULL unless the method uses the graph */
    int64_t opened_ms;
    uint32_t rest; /* see Directive */
    int64_t rest_until_ms;
    int64_t linger_until_ms;  /* 0 while nobody waits for a member that lingers */
    uint32_t probed;          /* members */
    bool has_choice;          /* their figures have been acted on */
    int64_t hearing_until_ms; /* not 0 while it is kept open, to hear who could not reach whom */
};

struct rank_set {
    uint32_t *ranks;
    bool *has;
    size_t count;
};

/* What the next rumor_cluster_advance hands out. */
struct journal {
    bool cluster;
    bool epoch;
    struct rank_set members;
    struct rank_set shards;
    struct rank_set woken;
    rumor_arena arena;
    Rumor__V1__Event **events;
    size_t event_count;
    size_t event_capacity;
};

/* A link failure counts against its ends only once both have entered the epoch after it. */
struct failed_link {
    uint32_t epoch;
    uint32_t reporter;
    uint32_t peer;
    bool is_cut; /* a new cut was found in that epoch, so nobody is at fault */
    char message[REASON_BYTES];
};

/* See cuts.h. */
struct cuts {
    struct cut *all;
    uint32_t count;
    rumor_table by_pair;
    char separation[REASON_BYTES]; /* why workers were last cut off, and the remedy */
    uint64_t announced_hash;       /* of the event that tells who is cut off; 0 while nobody is */
    int64_t retry_ms;              /* when they, and those in an outage, may try again; or 0 */
    uint32_t retried_epoch;        /* it goes round an outage, and ends for that try */
    uint32_t inherited_epoch;      /* it goes round cuts that were found before a restart */
};

/* How much is known of a job's links and steps. */
enum knowledge { UNPROBED, UNTIMED, FIRST_STEPS, STEADY };

enum { KEPT_LOSSES = 4 };

struct steering {
    enum knowledge knowledge; /* on which the last choice rested */
    int64_t changed_ms;
    int64_t probed_ms;
    int64_t looked_ms;
    bool wants_probe;
    uint32_t fruitless_probes;
    int64_t losses_ms[KEPT_LOSSES]; /* the newest first; 0 for none */
};

struct rumor_cluster {
    rumor_arena spec_arena;
    Rumor__V1__JobSpec *spec;         /* without model.ops, and with the sync in force */
    const Rumor__V1__SyncSpec *asked; /* the job's own, which may be `auto` */
    rumor_arena sync_arena;
    char sync_reason[REASON_BYTES];
    struct steering steering;
    struct link *links; /* by rank */
    bool has_several_sites;
    uint32_t shard_count;
    uint32_t replica_count;
    bool lock_step; /* all replicas hold the same bits */
    int64_t lease_ms;
    int64_t join_ms;
    int64_t stall_ms;

    Rumor__V1__ClusterRecord record;
    Rumor__V1__Result result; /* its texts are in `arena` */
    Rumor__V1__TallyRecord tally;
    rumor_notes notes;
    rumor_notes turns;
    uint32_t next_unsaved; /* where the search for unsaved work goes on */
    char reason[REASON_BYTES];
    char crash[REASON_BYTES];
    char backend[8];

    struct member **members; /* by rank; NULL where there has been none */
    uint32_t capacity;
    uint32_t present;
    uint32_t lowest_free;        /* no rank below it is free */
    TAILQ_HEAD(, member) leases; /* present members, the longest silent first */
    rumor_table ranks_by_id;     /* of every id so far, so that none is used twice */
    rumor_table hosts_by_name;
    rumor_table gpu_users; /* how many members have each GPU */
    struct host *hosts;
    uint32_t host_count;
    struct {
        uint64_t id_hash;
        int64_t since_ms;
    } claims[CLAIM_SLOTS];
    uint32_t next_claim;

    rumor_arena arena;                 /* for what lasts as long as the cluster */
    Rumor__V1__LayoutRecord **layouts; /* by shard */
    rumor_arena *layout_arenas;        /* by shard, since a layout can be replaced */

    struct meetings *meetings; /* NULL until a worker opens its world */

    struct epoch epoch;
    char cause[REASON_BYTES]; /* the first change since the last epoch opened */
    struct failed_link failed_link;
    struct cuts cuts;
    uint32_t relapses; /* non-finite restarts from the newest checkpoint */
    bool went_non_finite;
    uint32_t traffic_pulse; /* see Directive */
    uint32_t first;         /* as rumor_views_first, when workers were last woken for it */

    int64_t now_ms;
    rumor_deadlines *deadlines;
    bool overdue; /* a pending job has stopped waiting for more workers */

    struct journal journal;
    bool out_of_memory;
};

static inline bool is_present(const struct member *member)
{
    return member && member->gone[0] == '\0';
}

static inline bool epoch_is_open(const rumor_cluster *cluster)
{
    return cluster->epoch.record && !cluster->epoch.record->closed;
}

static inline bool awaits_choice(const rumor_cluster *cluster)
{
    return epoch_is_open(cluster) && cluster->epoch.record->probes && !cluster->epoch.has_choice;
}

static inline bool is_seated(const rumor_cluster *cluster, const struct member *member)
{
    return epoch_is_open(cluster) && member->record.epoch == cluster->epoch.record->number;
}

static inline bool is_stalled(const rumor_cluster *cluster, const struct member *member)
{
    return member->standing.activity == TRAINING &&
           member->standing.stalled_seconds * 1000 >= (double)cluster->stall_ms;
}

/* It could be in an epoch. */
static inline bool is_available(const rumor_cluster *cluster, const struct member *member)
{
    return is_present(member) && member->record.declared && !member->record.leaving &&
           (member->standing.activity == TRAINING || member->standing.activity == FINISHED) &&
           !member->benched_ms && !member->is_cut_off && !is_stalled(cluster, member);
}

/* NULL unless it is seated. */
static inline const Rumor__V1__Seat *seat_of(const rumor_cluster *cluster,
                                             const struct member *member)
{
    const struct epoch *epoch = &cluster->epoch;
    return is_seated(cluster, member) ? epoch->record->seats[epoch->seat_of[member->record.rank]]
                                      : NULL;
}

static inline struct member *member_at(const rumor_cluster *cluster, uint32_t replica,
                                       uint32_t shard)
{
    return cluster->members[rumor_rank_at(cluster->spec->grid, replica, shard)];
}

static inline uint32_t node_of_rank(const rumor_cluster *cluster, uint32_t rank)
{
    return rumor_group_of(cluster->spec->sync->group,
                          rumor_axis_index(cluster->spec->grid, "data", rank));
}

/* journal.c. Failures to allocate, here and below, set `out_of_memory`. */

void *rumor_jobs_checked(rumor_cluster *cluster, void *memory);
#define JOBS_NEW(cluster, arena, type, count)                                                      \
    ((type *)rumor_jobs_checked((cluster), RUMOR_NEW((arena), type, (count))))
/* Make room for this many ranks. */
bool rumor_journal_reserve(rumor_cluster *cluster, uint32_t ranks);
void rumor_journal_free(struct journal *journal);
void rumor_rank_set_add(struct rank_set *set, uint32_t rank);
void rumor_journal_save(rumor_cluster *cluster, const struct member *member);
void rumor_journal_wake_all(rumor_cluster *cluster);
/* `rank` and `other` may be NO_RANK. */
void rumor_journal_event(rumor_cluster *cluster, const char *kind, uint32_t rank, uint32_t other,
                         const char *format, ...) PRINTF_LIKE(5);
void rumor_journal_take(rumor_cluster *cluster, rumor_arena *arena, rumor_cluster_changes *changes);

/* wording.c */

/* As snprintf, but they never cut a UTF-8 character in two. */
void rumor_wording_vformat(char *text, size_t size, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));
void rumor_wording_format(char text[REASON_BYTES], const char *format, ...) PRINTF_LIKE(2);
/* Inside a variadic function whose last named argument is `format`. */
#define FORMAT_ARGUMENTS(text)                                                                     \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        rumor_wording_vformat((text), REASON_BYTES, format, arguments);                            \
        va_end(arguments);                                                                         \
    } while (0)
/* Why a member (which may be NULL) cannot be in an epoch, such as "loading"; or NULL. */
const char *rumor_wording_obstacle(const rumor_cluster *cluster, const struct member *member);
/* The ranks that have an obstacle, such as "ranks 0-2, 5 missing; rank 3 loading". */
void rumor_wording_absentees(const rumor_cluster *cluster, char text[REASON_BYTES]);
/* Who is cut off and why, or who has not mixed since they were; or nothing. */
void rumor_wording_cut_off(const rumor_cluster *cluster, char text[REASON_BYTES]);
void rumor_wording_left_out(const rumor_cluster *cluster, char text[REASON_BYTES]);

/* roster.c */

/* A member from its record, in place of the rank's last one. */
struct member *rumor_roster_add(rumor_cluster *cluster, const Rumor__V1__MemberRecord *record);
void rumor_roster_set_standing(struct member *member, const Rumor__V1__Standing *standing);
/* NULL unless it is present. */
struct member *rumor_roster_find(const rumor_cluster *cluster, const char *id);
rumor_status rumor_roster_get(const rumor_cluster *cluster, const char *id, struct member **out,
                              rumor_error *err);
/* Move the clock, end the leases that have run out, and renew this worker's. */
rumor_status rumor_roster_hear(rumor_cluster *cluster, const char *id, int64_t now_ms,
                               struct member **out, rumor_error *err);
void rumor_roster_expire(rumor_cluster *cluster, int64_t now_ms);
/* Take its rank away. Only a worker that is "lost" is expected back. */
void rumor_roster_drop(rumor_cluster *cluster, struct member *member, const char *kind,
                       const char *format, ...) PRINTF_LIKE(4);
/* Take an unsettled member out of its rank, and put it into a free one. */
void rumor_roster_lift(rumor_cluster *cluster, struct member *member);
void rumor_roster_place(rumor_cluster *cluster, struct member *member, uint32_t rank);
/* Free a member that is gone and out of its rank. Accepts NULL. */
void rumor_roster_forget(rumor_cluster *cluster, struct member *member);
void rumor_roster_settle(rumor_cluster *cluster, struct member *member);
uint32_t rumor_roster_host_workers(const rumor_cluster *cluster, const struct member *member);
void rumor_roster_free(rumor_cluster *cluster);

/* views.c */

/* The step of the most advanced worker that trains, or else the last one known. */
uint32_t rumor_views_step(const rumor_cluster *cluster, uint32_t *live);
/* The rank of Directive.first, or NO_RANK. */
uint32_t rumor_views_first(const rumor_cluster *cluster);

/* join.c */

/* Give the workers without a hint their final ranks. False when there were none. */
bool rumor_join_settle_all(rumor_cluster *cluster);

/* meetings.c */

void rumor_meetings_free(rumor_cluster *cluster);

/* layouts.c */

rumor_status rumor_layouts_check_replicas(const rumor_cluster *cluster, uint32_t replicas,
                                          rumor_error *err);
size_t rumor_layouts_own_groups(const rumor_cluster *cluster, uint32_t shard);

/* gpus.c */

/* The first declaration counts. `uuid` may be empty. */
void rumor_gpus_declare(rumor_cluster *cluster, struct member *member, const char *uuid);
/* Count a member whose record names its GPU, and stop counting one. */
void rumor_gpus_take(rumor_cluster *cluster, const struct member *member);
void rumor_gpus_release(rumor_cluster *cluster, struct member *member);

/* batches.c */

/* Fails the job, and gives false, when its replicas all train on the same data. */
bool rumor_batches_differ(rumor_cluster *cluster);

/* tally.c */

/* Before a member is freed. */
void rumor_tally_retire(rumor_cluster *cluster, const struct member *member);
/* When an epoch has been given a checkpoint to start from. */
void rumor_tally_restore(rumor_cluster *cluster, uint32_t step);
/* Before the job changes its size. */
void rumor_tally_resize(rumor_cluster *cluster);
/* Add the counts to a copy of the job's result. */
void rumor_tally_describe(const rumor_cluster *cluster, Rumor__V1__Result *result);

/* notes.c and turns.c. Those that fill in a directive return false when memory runs out. */

void rumor_noting_restore(rumor_cluster *cluster, const Rumor__V1__ClusterRecord *stored);
void rumor_noting_absorb(rumor_cluster *cluster, const struct member *member,
                         const Rumor__V1__Standing *standing);
bool rumor_noting_direct(const rumor_cluster *cluster, const struct member *member,
                         rumor_arena *arena, Rumor__V1__Directive *directive);
void rumor_turns_restore(rumor_cluster *cluster, const Rumor__V1__ClusterRecord *stored);
/* Recall the taker, or appoint the next. */
void rumor_turns_review(rumor_cluster *cluster);
void rumor_turns_absorb(rumor_cluster *cluster, const struct member *member,
                        const Rumor__V1__Standing *before, const Rumor__V1__Standing *standing);
bool rumor_turns_direct(const rumor_cluster *cluster, const struct member *member,
                        rumor_arena *arena, Rumor__V1__Directive *directive);

/* standing.c */

void rumor_standing_absorb(rumor_cluster *cluster, struct member *member,
                           const Rumor__V1__Standing *standing);

/* faults.c */

void rumor_faults_call_roll(rumor_cluster *cluster);
void rumor_faults_answer_roll(rumor_cluster *cluster, struct member *member);
void rumor_faults_link_failed(rumor_cluster *cluster, struct member *reporter,
                              const Rumor__V1__LinkFailure *failure);
/* End an epoch that was kept open to hear of cuts, if that is done. */
void rumor_faults_end_hearing(rumor_cluster *cluster);
/* With all members entered: was the last failure a link's own? It may close the epoch. */
void rumor_faults_judge_link(rumor_cluster *cluster);
void rumor_faults_non_finite(rumor_cluster *cluster, struct member *member);
void rumor_faults_run_timers(rumor_cluster *cluster);

/* review.c */

/* Ask for a review once changes that come together have been gathered. */
void rumor_review_soon(rumor_cluster *cluster, const char *format, ...) PRINTF_LIKE(2);
void rumor_review(rumor_cluster *cluster);

/* admission.c */

/* Whether a member that has entered to mix would keep the others waiting for a large copy. */
bool rumor_admission_was_hasty(rumor_cluster *cluster);

/* rest.c */

/* Before an epoch that still works is replaced: whether its members are between steps. If not, they
 * are asked to stop there, and another review follows. */
bool rumor_rest_is_taken(rumor_cluster *cluster);
void rumor_rest_call_off(rumor_cluster *cluster);

/* lingering.c */

/* Whether a member that is away still has its seat. */
bool rumor_lingering_is_allowed(const rumor_cluster *cluster, const struct member *member);
/* Whether the epoch is kept as it is, for members that linger. It ends one that has waited enough.
 */
bool rumor_lingering_review(rumor_cluster *cluster);

/* loans.c */

/* Accepts NULL. */
bool rumor_loans_are_wanted(const struct member *member);
/* Whether it has got what it was seated for in this epoch. */
bool rumor_loans_are_settled(const rumor_cluster *cluster, const struct member *member);
/* Whether it is seated as a borrower, and may stay. Others may still be taking its last pieces. */
bool rumor_loans_keep_seat(const rumor_cluster *cluster, const struct member *member);
/* For an epoch that all have entered. */
void rumor_loans_plan(rumor_cluster *cluster);

/* crashes.c */

/* The crash that the job has not got over, or "". */
const char *rumor_crashes_explain(const rumor_cluster *cluster);

/* phase.c */

/* Setting the same phase and reason again changes nothing. */
void rumor_phase_set(rumor_cluster *cluster, Rumor__V1__JobPhase phase, const char *format, ...)
    PRINTF_LIKE(3);

/* epoch.c */

/* One that is seated only because it RELAYS gets the seat of one that VISITS. */
enum role { SITS_OUT, VISITS, RELAYS, GETS_PIECES, GETS_CHANGES, BORROWS, MIXES };

/* The role for which a rank has been given this seat. */
enum role rumor_role_of(const Rumor__V1__Seat *seat);
/* `roles` is by rank. */
void rumor_epoch_open(rumor_cluster *cluster, Rumor__V1__Purpose purpose, const enum role *roles,
                      bool from_checkpoint);
void rumor_epoch_restore(rumor_cluster *cluster, const Rumor__V1__EpochRecord *stored);
/* End the epoch in force, if any, and have the next one decided at once. */
void rumor_epoch_close(rumor_cluster *cluster, const char *format, ...) PRINTF_LIKE(2);
/* `model` is the file that the member wrote in it, or empty. */
void rumor_epoch_mark_done(rumor_cluster *cluster, struct member *member, const char *model);
/* Assign the epoch once all have entered. */
void rumor_epoch_advance(rumor_cluster *cluster);
int64_t rumor_epoch_deadline(const rumor_cluster *cluster);

/* assignment.c */

/* For a seated rank, as far as the epoch is planned. */
rumor_status rumor_assignment_build(const rumor_cluster *cluster, uint32_t rank, rumor_arena *arena,
                                    Rumor__V1__Assignment **out, rumor_error *err);

/* copies.c */

/* Fill in the copies and the starting point of a TRAIN epoch that all have entered. */
void rumor_copies_plan(rumor_cluster *cluster);
/* Append one to the epoch's list. NULL when memory runs out. */
Rumor__V1__Copy *rumor_copies_add(rumor_cluster *cluster, uint32_t source, uint32_t target,
                                  Rumor__V1__Scope scope);

/* feeds.c */

/* Before the copies are planned: give each seat that is fed its donors. */
void rumor_feeds_plan(rumor_cluster *cluster);
/* Remember the donors of an epoch that has been read from the store. */
void rumor_feeds_restore(rumor_cluster *cluster);
/* Whether a rank may be fed by a replica, as far as replica groups of their own go. */
bool rumor_feeds_may_pair(const rumor_cluster *cluster, uint32_t rank, uint32_t replica);
/* With a member's new standing. */
void rumor_feeds_absorb(rumor_cluster *cluster, struct member *member,
                        const Rumor__V1__Standing *before, uint32_t blurred_epoch_before);
/* The ranks that it gets state from now, into room for MOST_DONORS; 0 if it does not heal. */
uint32_t rumor_feeds_donors(const rumor_cluster *cluster, const struct member *member,
                            uint32_t *donors);
/* Negative while that is not known. */
double rumor_feeds_seconds_left(const Rumor__V1__Standing *standing);
/* Such as "from ranks 0, 2: 10.0 of 80.0 MB, 7 s left". */
void rumor_feeds_describe(const rumor_cluster *cluster, const struct member *member,
                          char text[REASON_BYTES]);

#endif
