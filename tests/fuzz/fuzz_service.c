/* Any conversation with the service. Each line is a method's name, a space and its request in JSON.
 * A worker's identity is pointed at the job `a`, whose id no fuzzer could guess. Every call must be
 * answered, never as an internal error, and every answer must print. */
#include <assert.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "coordinator/http/routes.h"
#include "coordinator/service/job.h"
#include "proto/fields.h"
#include "proto/json.h"

enum { MAX_CALLS = 64, MAX_JOBS = 4, MAX_WORKERS = 64, PLAN_BYTES = 1 << 20 };

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static size_t unanswered;
static uint64_t memory; /* of meetings, as last answered */

static void check_answer(rumor_call *call)
{
    unanswered--;
    assert(call->err.code != RUMOR_INTERNAL && call->err.code != RUMOR_IO);
    assert(call->err.code != RUMOR_UNAVAILABLE || !strstr(call->err.message, "cannot record"));
    if (call->err.code == RUMOR_OK) {
        char *text = rumor_json_print(call->response, false);
        assert(text);
        free(text);
    }
    if (call->err.code == RUMOR_OK && strcmp(call->method->name, "Meet") == 0) {
        memory = ((const Rumor__V1__MeetResponse *)call->response)->memory;
    }
}

static void settle(rumor_service *service, rumor_clerks *clerks)
{
    for (rumor_service_advance(service); !rumor_service_idle(service);
         rumor_service_advance(service)) {
        poll(&(struct pollfd){.fd = rumor_clerks_fd(clerks), .events = POLLIN}, 1, 100);
        rumor_clerks_collect(clerks);
    }
}

/* Large jobs are only slower. */
static bool is_large(const rumor_call *call)
{
    const ProtobufCFieldDescriptor *field = rumor_field_find(call->method->input, "workers");
    return field && rumor_field_count(call->request, field) > 0 &&
           *(const uint32_t *)rumor_field_value(call->request, field, 0) > MAX_WORKERS;
}

static bool read_call(const rumor_service *service, char *line, rumor_call *call)
{
    call->method = rumor_rpc_named(strsep(&line, " "));
    if (!call->method || !line ||
        rumor_json_parse(&call->arena, call->method->input, line, strlen(line),
                         (void *)&call->request, NULL) != RUMOR_OK) {
        return false;
    }
    const rumor_job *job = rumor_job_find(service, "a");
    const ProtobufCFieldDescriptor *field = rumor_field_find(call->method->input, "identity");
    if (job && field && rumor_field_count(call->request, field) > 0) {
        Rumor__V1__Identity *identity =
            *(Rumor__V1__Identity *const *)rumor_field_value(call->request, field, 0);
        identity->job = "a";
        identity->release = *identity->release ? identity->release : RUMOR_VERSION;
        identity->job_id = rumor_arena_strdup(&call->arena, job->id);
    }
    if (strcmp(call->method->name, "Meet") == 0) {
        ((Rumor__V1__MeetRequest *)call->request)->memory = memory;
    }
    call->done = check_answer;
    return !is_large(call);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static rumor_clerks *clerks;
    rumor_service *service;
    rumor_log_set_level(RUMOR_LOG_ERROR);
    if ((!clerks && rumor_clerks_create(&clerks, NULL) != RUMOR_OK) ||
        rumor_service_create(NULL, MAX_JOBS, PLAN_BYTES, clerks, &service, NULL) != RUMOR_OK ||
        rumor_service_set_up_launching(
            service, &(rumor_launching_options){.advertise = "http://rumor"}, NULL) != RUMOR_OK) {
        abort();
    }
    rumor_call *calls = calloc(MAX_CALLS, sizeof *calls);
    char *text = strndup((const char *)bytes, size);
    assert(calls && text);
    size_t count = 0;
    /* Calls overlap until an empty line lets the loop catch up. */
    for (char *rest = text; rest && count < MAX_CALLS;) {
        char *line = strsep(&rest, "\n");
        if (!line[0]) {
            settle(service, clerks);
        } else if (read_call(service, line, &calls[count++])) {
            unanswered++;
            rumor_service_call(service, &calls[count - 1]);
        }
    }
    rumor_service_close(service);
    settle(service, clerks);
    assert(unanswered == 0);
    while (count > 0) {
        rumor_call_release(&calls[--count]);
    }
    rumor_service_destroy(service);
    free(calls);
    free(text);
    return 0;
}
