/* The membership of one job, as a state machine with no I/O and no clock. One thread at a time.
 *
 * The caller's loop: feed it requests, call rumor_cluster_advance, commit the changes, and only
 * then answer those requests and the long polls of the woken ranks. It checks Identity.job and
 * Identity.job_id itself. Messages passed in are borrowed; those passed out live in `arena`.
 * A request that fails may still have changed something. */
#ifndef RUMOR_COORDINATOR_JOBS_CLUSTER_H
#define RUMOR_COORDINATOR_JOBS_CLUSTER_H

#include <rumor/v1/cluster.pb-c.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct rumor_cluster rumor_cluster;

#define RUMOR_NEVER INT64_MAX

/* Each record replaces the stored one with its key. */
typedef struct {
    Rumor__V1__ClusterRecord *cluster; /* one a job; NULL when unchanged */
    Rumor__V1__EpochRecord *epoch; /* by number, and restoring needs only the highest; or NULL */
    Rumor__V1__MemberRecord **members; /* by rank */
    size_t member_count;
    Rumor__V1__LayoutRecord **layouts; /* by shard */
    size_t layout_count;
} rumor_cluster_records;

/* `spec` is normalised, and the caller stores it. `stored` is NULL for a new job; otherwise it is
 * everything that was committed, and every worker gets a full lease. */
rumor_status rumor_cluster_create(const Rumor__V1__JobSpec *spec,
                                  const rumor_cluster_records *stored, int64_t now_ms,
                                  rumor_cluster **out, rumor_error *err);
/* Accepts NULL. */
void rumor_cluster_destroy(rumor_cluster *cluster);

/* What has happened since the previous rumor_cluster_advance. */
typedef struct {
    rumor_cluster_records records;
    Rumor__V1__Event **events; /* numbered; the caller sets `time` */
    size_t event_count;
    /* Ranks whose long polls may now have an answer: ask rumor_cluster_directive and
     * rumor_cluster_assignment again for every worker that waits under that rank. */
    uint32_t *woken;
    size_t woken_count;
    int64_t deadline_ms; /* advance again by then, or RUMOR_NEVER */
} rumor_cluster_changes;

/* Act on the requests so far and on the time. Constant time, and no allocation, when there is
 * nothing to do. After RUMOR_NO_MEMORY, destroy the cluster and create it from the store. */
rumor_status rumor_cluster_advance(rumor_cluster *cluster, int64_t now_ms, rumor_arena *arena,
                                   rumor_cluster_changes *changes, rumor_error *err);

/* Workers' requests. Each renews the lease, and gives RUMOR_PRECONDITION to a dropped worker. */

/* Fills all of the response but `job_id` and `link_secret`. */
rumor_status rumor_cluster_join(rumor_cluster *cluster, const Rumor__V1__JoinRequest *request,
                                int64_t now_ms, rumor_arena *arena, Rumor__V1__JoinResponse **out,
                                rumor_error *err);
rumor_status rumor_cluster_declare(rumor_cluster *cluster, const Rumor__V1__DeclareRequest *request,
                                   int64_t now_ms, rumor_error *err);
/* The answer to a declaration that was accepted. */
bool rumor_cluster_shares_gpu(const rumor_cluster *cluster, const char *worker_id);
/* Heartbeat, Report, and GetTasks with a NULL `standing`. `fatal` may be NULL or empty. */
rumor_status rumor_cluster_report(rumor_cluster *cluster, const Rumor__V1__Identity *identity,
                                  const Rumor__V1__Standing *standing, const char *fatal,
                                  int64_t now_ms, uint32_t *rank, rumor_error *err);
/* The totals of a heartbeat that rumor_cluster_report has accepted. `metrics` may be NULL. */
void rumor_cluster_count(rumor_cluster *cluster, uint32_t rank,
                         const Rumor__V1__WorkerMetrics *metrics);
/* Totals alone are no change. This gives the records of at most `most` members whose totals have
 * risen, for the caller to store when it suits, in order with the changes. */
size_t rumor_cluster_take_counts(rumor_cluster *cluster, rumor_arena *arena,
                                 Rumor__V1__MemberRecord **records, size_t most);
rumor_status rumor_cluster_enter(rumor_cluster *cluster,
                                 const Rumor__V1__EnterEpochRequest *request, int64_t now_ms,
                                 uint32_t *rank, rumor_error *err);
/* It renews no lease, and nothing of it is stored. `fresh_memory` is used by no earlier cluster of
 * the job, and is not 0. */
rumor_status rumor_cluster_meet(rumor_cluster *cluster, const Rumor__V1__MeetRequest *request,
                                uint64_t fresh_memory, int64_t now_ms, uint32_t *rank,
                                rumor_error *err);
/* Succeeds for a worker that is already gone. */
rumor_status rumor_cluster_leave(rumor_cluster *cluster, const Rumor__V1__LeaveRequest *request,
                                 int64_t now_ms, rumor_arena *arena, Rumor__V1__LeaveResponse **out,
                                 rumor_error *err);

/* What is said of a worker's process. Its texts are clean, and its `process_id` is not 0. */

/* False, leaving *rank, unless it is some rank's latest worker. */
bool rumor_cluster_find_process(const rumor_cluster *cluster, uint64_t process_id, uint32_t *rank);
/* An event, and part of the reason if the job cannot go on. */
void rumor_cluster_note_crash(rumor_cluster *cluster, const Rumor__V1__Log *log, int64_t now_ms);
/* It is gone, so its rank need not wait for the lease. */
void rumor_cluster_note_exit(rumor_cluster *cluster, const Rumor__V1__Log *log, int64_t now_ms);

/* The answers to long polls. They change nothing and renew no lease. Ask only when all that
 * rumor_cluster_advance returned is committed, or hold the answer back until it is.
 * A Heartbeat is answered once `version` is not the known one. An EnterEpoch is answered once there
 * is an assignment or the directive's epoch is another. RUMOR_PRECONDITION answers either. */
rumor_status rumor_cluster_directive(const rumor_cluster *cluster, const char *worker_id,
                                     rumor_arena *arena, Rumor__V1__Directive **out,
                                     rumor_error *err);
/* `*out` is NULL unless `epoch` is in force, the worker is a member and all have entered. */
rumor_status rumor_cluster_assignment(const rumor_cluster *cluster, const char *worker_id,
                                      uint32_t epoch, rumor_arena *arena,
                                      Rumor__V1__Assignment **out, rumor_error *err);
/* `*out` is NULL while a request that waits has no outcome, unless it `is_due`. */
rumor_status rumor_cluster_meeting(const rumor_cluster *cluster,
                                   const Rumor__V1__MeetRequest *request, bool is_due,
                                   rumor_arena *arena, Rumor__V1__MeetResponse **out,
                                   rumor_error *err);
/* The workers on that one's host, itself included. */
uint32_t rumor_cluster_host_workers(const rumor_cluster *cluster, const char *worker_id);
/* The longest that a long poll may be held: a third of the lease. */
int64_t rumor_cluster_poll_ms(const rumor_cluster *cluster);

/* People's requests. RUMOR_PRECONDITION once the job has ended (cancelling twice is no error). */

/* `spec` comes from rumor_spec_update; on success commit it with the next changes. A shrink that
 * would discard the last copy of the state is RUMOR_PRECONDITION. */
rumor_status rumor_cluster_update(rumor_cluster *cluster, const Rumor__V1__JobSpec *spec,
                                  int64_t now_ms, rumor_error *err);
rumor_status rumor_cluster_cancel(rumor_cluster *cluster, rumor_error *err);
/* For a failure outside the workers, such as a launch. Does nothing to a job that has ended. */
void rumor_cluster_fail(rumor_cluster *cluster, const char *reason);
/* Add an event of the caller's own, so that all of a job's events are numbered in one place. */
void rumor_cluster_note(rumor_cluster *cluster, const char *kind, const char *message);

/* What outlives a job that is deleted. One that had not ended counts as cancelled. */
typedef struct {
    const char *state; /* static */
    uint32_t mean_epoch;
} rumor_cluster_ending;

rumor_cluster_ending rumor_cluster_ending_of(const rumor_cluster *cluster);
/* Answer a worker that leaves a job which has ended so. */
void rumor_cluster_ending_leave(rumor_cluster_ending ending, const Rumor__V1__LeaveRequest *request,
                                Rumor__V1__LeaveResponse *response);

/* Views. */

bool rumor_cluster_has_had_workers(const rumor_cluster *cluster);
bool rumor_cluster_has_ended(const rumor_cluster *cluster);
/* As in Job.state. */
const char *rumor_cluster_state(const rumor_cluster *cluster);
/* Sets `state`, `epoch`, `reason`, `backend`, `result`, `sync`, `traits`, and `progress` with its
 * `step` and `live`. Linear in the workers. */
rumor_status rumor_cluster_describe(const rumor_cluster *cluster, rumor_arena *arena,
                                    Rumor__V1__Job *job, rumor_error *err);
rumor_status rumor_cluster_workers(const rumor_cluster *cluster, rumor_arena *arena,
                                   Rumor__V1__ListWorkersResponse **out, rumor_error *err);

#endif
