/* What the service holds in memory. Private to coordinator/service/. */
#ifndef RUMOR_COORDINATOR_SERVICE_STATE_H
#define RUMOR_COORDINATOR_SERVICE_STATE_H

#include "coordinator/launch/claims.h"
#include "coordinator/launch/kubernetes.h"
#include "coordinator/service/blueprint.h"
#include "coordinator/service/gauges.h"
#include "coordinator/service/secret.h"
#include "db/store.h"

enum { RUMOR_NAME_SIZE = 64, RUMOR_RECENT_POINTS = 32 };

TAILQ_HEAD(rumor_calls, rumor_call);

typedef struct {
    Rumor__V1__MetricPoint point;
    rumor_arena arena; /* holds its values */
} rumor_recent_point;

/* What workers have reported under one name since the last point. */
typedef struct {
    char name[RUMOR_GAUGE_NAME_SIZE];
    double sum;
    uint32_t count;
} rumor_logged_sum;

/* The newest points of a job's metrics. They go to the store several at a time. */
typedef struct {
    rumor_recent_point *points; /* room for RUMOR_RECENT_POINTS, from the first report on */
    size_t count;
    rumor_logged_sum *logged; /* room for RUMOR_GAUGE_VALUES, from the first value on */
    size_t logged_count;
    size_t unsaved;     /* the last so many */
    bool has_news;      /* a worker has reported since the last point */
    int64_t first_ms;   /* the first report */
    int64_t started_ms; /* the span of the next point */
    int64_t saved_ms;
} rumor_series;

typedef enum {
    RUMOR_JOB_READY,
    RUMOR_JOB_REMOVING,  /* its deletion is on the way to the store */
    RUMOR_JOB_RELOADING, /* memory was ahead of the store, and is being made from it again */
    RUMOR_JOB_BROKEN,    /* that failed, and will be tried again */
} rumor_job_condition;

typedef struct rumor_job {
    rumor_service *service;
    int64_t key;
    char name[RUMOR_NAME_SIZE];
    char id[RUMOR_SECRET_LENGTH + 1];
    char token[RUMOR_NAME_SIZE + RUMOR_SECRET_LENGTH + 1]; /* "NAME.SECRET" */
    char link_secret[RUMOR_SECRET_LENGTH + 1];
    double create_time;
    uint32_t shrunk_to; /* as in rumor_launch */
    char *holdup;       /* the same; owned */

    rumor_job_condition condition;
    rumor_blueprint *blueprint;
    bool told_of_release; /* an event says that its workers are of another one */
    bool planning;        /* its next blueprint is being made */
    rumor_cluster *cluster;
    uint64_t changeset; /* the one with its latest change */

    /* Workers' calls that the cluster has seen, and that are answered once it has advanced. */
    struct rumor_calls fed;
    bool touched;
    TAILQ_ENTRY(rumor_job) touched_link;
    int64_t due_ms;
    struct rumor_calls parked; /* long polls, by deadline */

    uint32_t ranks; /* room in the next two; it never shrinks */
    rumor_call **parked_by_rank;
    rumor_gauge *gauges;
    rumor_series series;
    rumor_claims claims;
    uint64_t *failed_processes; /* a ring of those that an event has told of; or NULL */
    size_t failure_count;

    /* The last schedule described, without its rounds, since its contraction is slow to find. */
    rumor_arena outline_arena;
    Rumor__V1__Topology *outline;
    uint32_t outline_epoch;
} rumor_job;

typedef struct {
    uint64_t number;
    struct rumor_change *first;
    struct rumor_change *last;
} rumor_changeset;

/* Changes gather in the open changeset while the one before it is written. */
typedef struct {
    rumor_changeset open;
    rumor_changeset writing; /* empty when the store is not at work */
    int64_t writing_since_ms;
    uint64_t settled; /* changesets up to this one are committed or given up */
    rumor_task task;
    rumor_error outcome;
    double outcome_seconds;
    struct rumor_calls held;
    int64_t not_before_ms;
    rumor_error failure; /* RUMOR_OK while the last commit succeeded */
    uint64_t commits;
    uint64_t failures;
    double seconds;
} rumor_commits;

typedef struct {
    rumor_arena arena;
    const char *id;
    Rumor__V1__Contact contact;
    const char *pods_pin;
    rumor_launcher launcher; /* its `api` is NULL while launching is off */
    bool is_working;         /* a pass is with the clerk */
    int64_t due_ms;
} rumor_launching;

struct rumor_service {
    rumor_clerks *clerks;
    rumor_store *store; /* once serving, only the store's clerk touches it */
    rumor_commits commits;
    rumor_launching launching;

    rumor_job **jobs; /* by name */
    size_t job_count;
    uint32_t max_jobs;
    rumor_budget plan_budget; /* for every blueprint, made or in the making */
    int64_t last_key;
    struct rumor_deleted_job *deleted; /* a ring */
    size_t deletions;
    TAILQ_HEAD(, rumor_job) touched;
    int64_t due_ms; /* no job's is earlier */

    struct rumor_calls deferred; /* to be made again when a job's condition or planning changes */
    bool closing;
    int64_t now_ms; /* rumor_now_ms, as of the last rumor_service_tick */
    /* The clusters' clock. It stands still while the loop or the disk does, so that workers are
     * never blamed for the time in which they could not be answered. */
    int64_t lease_ms;
};

/* Bring both clocks up to date. */
void rumor_service_tick(rumor_service *service);

/* NULL when there is none left. */
rumor_call *rumor_calls_pop(struct rumor_calls *calls);
void rumor_service_defer(rumor_service *service, rumor_call *call);
void rumor_service_resume_deferred(rumor_service *service);

#endif
