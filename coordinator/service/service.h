/* The methods of rumor.v1.Coordinator, whatever carries them. One thread, the loop, makes every
 * call here and owns all job state. */
#ifndef RUMOR_COORDINATOR_SERVICE_SERVICE_H
#define RUMOR_COORDINATOR_SERVICE_SERVICE_H

#include <netinet/in.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>
#include <stdio.h>

#include "common/arena.h"
#include "coordinator/service/clerks.h"

typedef struct rumor_service rumor_service;
struct rumor_job;

/* One request and its answer. The caller zeroes it and fills in the first group. */
typedef struct rumor_call {
    rumor_arena arena;
    const ProtobufCMethodDescriptor *method;
    void *request;
    int64_t only_job;              /* from rumor_service_job_of_token; 0 for the admin */
    char caller[INET6_ADDRSTRLEN]; /* its numeric address; may be empty */
    /* Runs once, on the loop, perhaps before rumor_service_call returns. It must not release the
     * call or enter the service. */
    void (*done)(struct rumor_call *call);

    /* From `done` on, `err.code` is RUMOR_OK and any thread may read `response`, or it is not. */
    const void *response;
    rumor_error err;

    /* The rest is the service's own. */
    TAILQ_ENTRY(rumor_call) link;
    struct rumor_loan *loans; /* the blueprints that it points into */
    uint64_t changeset;       /* it is answered when this one is committed */
    struct {
        uint32_t rank;
        int64_t deadline_ms;
        struct rumor_call *same_rank;
        /* Sets `response` or `err` when there is something to say, as there is once `due`. */
        void (*answer)(const struct rumor_job *job, struct rumor_call *call, bool due);
    } poll;
} rumor_call;

/* Opens the database (NULL: in memory) and reloads its jobs. `plan_bytes` bounds the specs and
 * plans of all jobs and calls together. */
rumor_status rumor_service_create(const char *db_path, uint32_t max_jobs, size_t plan_bytes,
                                  rumor_clerks *clerks, rumor_service **out, rumor_error *err);

typedef struct {
    const char *advertise; /* the coordinator's URL, as other machines reach it */
    bool is_guess;         /* these two as in Contact */
    bool plain_http;
    const char *pin;        /* NULL or "": none. It is not copied, and changes only on the loop */
    bool pin_may_change;    /* then pods do not get it, since their template cannot change */
    const char *kubernetes; /* the API server's URL; NULL: it starts no pods */
    const char *account;    /* see rumor_kube_open */
    const char *grants;     /* as in launch/kubernetes_grants.h; NULL: none */
} rumor_launching_options;

/* Before the first call. *pem goes into the database, unless that has one: then *pem becomes it. */
rumor_status rumor_service_keep_certificate(rumor_service *service, rumor_arena *arena,
                                            const char **pem, rumor_error *err);

/* Once, before the first call. */
rumor_status rumor_service_set_up_launching(rumor_service *service,
                                            const rumor_launching_options *options,
                                            rumor_error *err);

/* Only when it is idle. Accepts NULL. */
void rumor_service_destroy(rumor_service *service);

void rumor_service_call(rumor_service *service, rumor_call *call);
/* Free what a call holds, whether or not it was made. */
void rumor_call_release(rumor_call *call);

/* At the end of each turn of the loop: run out leases, answer long polls and start a commit.
 * Returns when it wants its next turn, on the clock of rumor_now_ms. */
int64_t rumor_service_advance(rumor_service *service);

/* Answer the long polls and refuse further calls. Keep turning until it is idle. */
void rumor_service_close(rumor_service *service);
bool rumor_service_idle(const rumor_service *service);

/* Whether a job's token is enough for the method. */
bool rumor_rpc_is_for_workers(const ProtobufCMethodDescriptor *method);
/* The job that has this token, or 0. */
int64_t rumor_service_job_of_token(const rumor_service *service, const char *token);

/* The jobs and the commits in Prometheus's text format. */
void rumor_service_expose(const rumor_service *service, FILE *out);

#endif
