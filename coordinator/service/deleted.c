#include "coordinator/service/deleted.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/polls.h"

enum { MOST_REMEMBERED = 1024 };

struct rumor_deleted_job {
    int64_t key;
    char id[sizeof((rumor_job *)0)->id];
    char token[sizeof((rumor_job *)0)->token];
    rumor_cluster_ending ending;
};

static size_t count_remembered(const rumor_service *service)
{
    return RUMOR_MIN(service->deletions, (size_t)MOST_REMEMBERED);
}

static void tell(const struct rumor_deleted_job *job, rumor_call *call)
{
    const ProtobufCMessageDescriptor *type = call->method->output;
    void *response = rumor_call_new_response(call);
    Rumor__V1__Directive *directive =
        rumor_message_new(&call->arena, &rumor__v1__directive__descriptor);
    Rumor__V1__Job *view = rumor_message_new(&call->arena, &rumor__v1__job__descriptor);
    if (!response || !directive || !view) {
        (void)rumor_fail_memory(&call->err, "an answer");
        return;
    }
    directive->job_state = (char *)job->ending.state;
    directive->reason = "it has been deleted";
    directive->mean_epoch = job->ending.mean_epoch;
    directive->lr_scale = 1;
    call->response = response;
    if (type == &rumor__v1__directive_response__descriptor) {
        ((Rumor__V1__DirectiveResponse *)response)->directive = directive;
    } else if (type == &rumor__v1__enter_epoch_response__descriptor) {
        ((Rumor__V1__EnterEpochResponse *)response)->directive = directive;
    } else if (type == &rumor__v1__join_response__descriptor) {
        Rumor__V1__JoinResponse *joined = response;
        joined->ended = directive->job_state;
        joined->reason = directive->reason;
        joined->mean_epoch = directive->mean_epoch;
    } else if (type == &rumor__v1__enlist_response__descriptor) {
        view->state = directive->job_state;
        view->reason = directive->reason;
        ((Rumor__V1__EnlistResponse *)response)->job = view;
    } else if (type == &rumor__v1__leave_response__descriptor) {
        rumor_cluster_ending_leave(job->ending, call->request, response);
    } else {
        rumor_error_set(&call->err, RUMOR_CANCELLED, "this worker's job has been deleted");
    }
}

void rumor_deleted_add(rumor_job *job)
{
    rumor_service *service = job->service;
    if (!service->deleted) {
        service->deleted = calloc(MOST_REMEMBERED, sizeof *service->deleted);
    }
    /* A job that no worker or launcher has come to has nobody to tell. */
    if (!service->deleted || !job->cluster ||
        (!rumor_cluster_has_had_workers(job->cluster) && job->claims.capacity == 0)) {
        return;
    }
    struct rumor_deleted_job *deleted = &service->deleted[service->deletions++ % MOST_REMEMBERED];
    deleted->key = job->key;
    deleted->ending = rumor_cluster_ending_of(job->cluster);
    memcpy(deleted->id, job->id, sizeof job->id);
    memcpy(deleted->token, job->token, sizeof job->token);
    for (rumor_call *call; (call = rumor_polls_pop(job));) {
        rumor_service_defer(service, call);
    }
}

void rumor_deleted_free(rumor_service *service)
{
    free(service->deleted);
}

bool rumor_deleted_answer(const rumor_service *service, const Rumor__V1__Identity *identity,
                          rumor_call *call)
{
    for (size_t i = 0; i < count_remembered(service); i++) {
        const struct rumor_deleted_job *job = &service->deleted[i];
        if (strcmp(job->id, identity->job_id) == 0 &&
            (!call->only_job || call->only_job == job->key)) {
            tell(job, call);
        } else if (call->only_job == job->key) {
            rumor_error_set(&call->err, RUMOR_UNAUTHENTICATED, "the token's job has been deleted");
        } else {
            continue;
        }
        call->done(call);
        return true;
    }
    return false;
}

int64_t rumor_deleted_job_of_token(const rumor_service *service, const char *token)
{
    for (size_t i = 0; i < count_remembered(service); i++) {
        if (rumor_secret_matches(service->deleted[i].token, token)) {
            return service->deleted[i].key;
        }
    }
    return 0;
}
