#include "coordinator/cli/remote.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/ip.h"
#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/display.h"
#include "coordinator/cli/summary.h"

enum { TIMEOUT_MS = 60000, SHORTEST_TIMEOUT_MS = 1000, MOST_FLAGS = 12 };

static int run_main(const rumor_remote_command *command, bool takes_command, int argc, char **argv)
{
    const char *inherited = getenv("RUMOR_COORDINATOR");
    rumor_remote remote = {.url = inherited && *inherited ? inherited : "http://127.0.0.1:7460"};
    remote.options = command->options;
    rumor_flag flags[MOST_FLAGS];
    size_t flag_count = 0;
    assert(command->flag_count + 3 <= MOST_FLAGS);
    for (; flag_count < command->flag_count; flag_count++) {
        flags[flag_count] = command->flags[flag_count];
    }
    flags[flag_count++] =
        (rumor_flag){"coordinator", "URL", "Default: $RUMOR_COORDINATOR, or http://127.0.0.1:7460",
                     .text = &remote.url};
    const char *pin = NULL;
    flags[flag_count++] = (rumor_flag){
        "pin", "PIN", "Trust the coordinator by its key. Default: $RUMOR_PIN", .text = &pin};
    flags[flag_count++] = (rumor_flag){"json", NULL, "Print one JSON document", .on = &remote.json};
    char synopsis[128];
    char about[512];
    snprintf(synopsis, sizeof synopsis, "%s%s%s%s[--coordinator URL] [--json]%s",
             command->operand_name ? command->operand_name : "", command->operand_name ? " " : "",
             command->synopsis ? command->synopsis : "", command->synopsis ? " " : "",
             takes_command ? " [-- COMMAND...]" : "");
    snprintf(about, sizeof about,
             "%s\nThe token comes from $RUMOR_TOKEN, and a certificate to trust from "
             "$RUMOR_CA_FILE.",
             command->about);
    const rumor_usage usage = {
        .synopsis = synopsis,
        .about = about,
        .flags = flags,
        .flag_count = flag_count,
        .operand_name = command->operand_name,
        .operand = command->operand_name ? &remote.operand : NULL,
        .command = takes_command ? &remote.command : NULL,
    };
    int exit_status;
    if (!rumor_flags_parse(&usage, argc, argv, &exit_status)) {
        return exit_status;
    }
    if (takes_command && !remote.operand) {
        remote.operand = remote.command ? *remote.command++ : NULL;
        remote.command = remote.command && *remote.command ? remote.command : NULL;
    }
    if (takes_command && !remote.operand) {
        fprintf(stderr, "rumor: %s is missing\nSee 'rumor %s --help'.\n", command->operand_name,
                argv[0]);
        return RUMOR_EXIT_USAGE;
    }
    if (pin) {
        setenv("RUMOR_PIN", pin, 1);
    }
    rumor_error err;
    rumor_status status =
        rumor_client_create(remote.url, getenv("RUMOR_TOKEN"), &remote.client, &err);
    if (status == RUMOR_OK) {
        rumor_client_let_root_call_anyone(remote.client);
        status = command->run(&remote, &err);
    }
    rumor_client_destroy(remote.client);
    rumor_arena_free(&remote.arena);
    return rumor_cli_exit(status, &err);
}

int rumor_remote_main(const rumor_remote_command *command, int argc, char **argv)
{
    return run_main(command, false, argc, argv);
}

int rumor_remote_main_with_command(const rumor_remote_command *command, int argc, char **argv)
{
    return run_main(command, true, argc, argv);
}

static rumor_status complete_job(rumor_arena *arena, Rumor__V1__Job *job, rumor_error *err)
{
    if (!job->spec || (job->spec->model && !job->spec->train)) {
        return rumor_fail(err, RUMOR_INTERNAL, "the coordinator sent a job without its spec");
    }
    if (!job->progress) {
        job->progress = rumor_message_new(arena, &rumor__v1__job_progress__descriptor);
    }
    return job->progress ? RUMOR_OK : rumor_fail_memory(err, "a job");
}

rumor_status rumor_remote_call(rumor_remote *remote, const char *method, const void *request,
                               void *response, rumor_error *err)
{
    int64_t timeout_ms = TIMEOUT_MS;
    if (remote->deadline_ms) {
        int64_t left_ms = RUMOR_MAX(remote->deadline_ms - rumor_now_ms(), SHORTEST_TIMEOUT_MS);
        timeout_ms = RUMOR_MIN(timeout_ms, left_ms);
    }
    RUMOR_TRY(rumor_client_call(remote->client, method, request, timeout_ms, &remote->arena,
                                response, err));
    void *answer = *(void **)response;
    const ProtobufCMessageDescriptor *type = ((ProtobufCMessage *)answer)->descriptor;
    if (type == &rumor__v1__list_jobs_response__descriptor) {
        const Rumor__V1__ListJobsResponse *page = answer;
        for (size_t i = 0; i < page->n_jobs; i++) {
            RUMOR_TRY(complete_job(&remote->arena, page->jobs[i], err));
        }
    }
    return type == &rumor__v1__job__descriptor ? complete_job(&remote->arena, answer, err)
                                               : RUMOR_OK;
}

rumor_status rumor_remote_job(rumor_remote *remote, const char *method, const char *name,
                              Rumor__V1__Job **job, rumor_error *err)
{
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    request.name = (char *)name;
    return rumor_remote_call(remote, method, &request, (void *)job, err);
}

rumor_status rumor_remote_workers(rumor_remote *remote, const char *name,
                                  Rumor__V1__ListWorkersResponse **workers, rumor_error *err)
{
    Rumor__V1__ListWorkersRequest request = RUMOR__V1__LIST_WORKERS_REQUEST__INIT;
    request.name = (char *)name;
    return rumor_remote_call(remote, "ListWorkers", &request, (void *)workers, err);
}

rumor_status rumor_remote_contact(rumor_remote *remote, Rumor__V1__Contact **contact,
                                  rumor_error *err)
{
    Rumor__V1__Empty request = RUMOR__V1__EMPTY__INIT;
    RUMOR_TRY(rumor_remote_call(remote, "GetContact", &request, (void *)contact, err));
    Rumor__V1__Contact *told = *contact;
    const char *typed = rumor_client_url(remote->client);
    bool is_plain = strncasecmp(typed, "http:", strlen("http:")) == 0;
    /* A machine's own name may be loopback there, and plain HTTP work nowhere else. */
    rumor_ip near;
    bool works_here_only =
        rumor_client_is_local(remote->client) ||
        (is_plain && rumor_ip_parse(rumor_client_local_address(remote->client), &near) &&
         rumor_ip_is_loopback(&near));
    if (told->is_guess && !works_here_only) {
        told->url = (char *)typed;
        /* A certificate that the system trusts may be a proxy's, and needs no pin. */
        const char *pin = rumor_client_pin(remote->client);
        const char *ca_file = getenv("RUMOR_CA_FILE");
        told->pin = !*pin && ca_file && *ca_file ? told->pin : (char *)pin;
        told->plain_http = is_plain;
        told->is_guess = false;
    }
    rumor_log_scrub(told->url);
    rumor_log_scrub(told->pin);
    return RUMOR_OK;
}

void rumor_remote_warn(rumor_remote *remote, const char *name)
{
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Plan *plan = NULL;
    request.name = (char *)name;
    if (rumor_remote_call(remote, "GetPlan", &request, (void *)&plan, NULL) != RUMOR_OK) {
        return;
    }
    for (size_t i = 0; i < plan->n_warnings; i++) {
        rumor_log_scrub(plan->warnings[i]);
        fprintf(stderr, "Warning: %s\n", plan->warnings[i]);
    }
}

bool rumor_job_is(const Rumor__V1__Job *job, const char *state)
{
    return strcmp(job->state, state) == 0;
}

bool rumor_job_has_ended(const Rumor__V1__Job *job)
{
    return rumor_job_is(job, "succeeded") || rumor_job_is(job, "failed") ||
           rumor_job_is(job, "cancelled");
}

void rumor_job_print(const Rumor__V1__Job *job)
{
    rumor_log_scrub(job->reason);
    printf("%s: %s%s%s%s%s\n", job->name, job->state, *job->backend ? " on " : "", job->backend,
           *job->reason ? ": " : "", job->reason);
    if (rumor_job_is(job, "succeeded") && job->result) {
        rumor_summary_print_scores(job->spec, job->result);
    } else if (job->epoch > 0) {
        char text[160];
        rumor_display_format(job, text, sizeof text);
        printf("  epoch %u  %s\n", job->epoch, text);
    }
    if (job->epoch > 0 && job->result) {
        rumor_summary_print_counts(job->spec, job->result);
    }
    if (rumor_job_is(job, "succeeded") && job->result) {
        rumor_summary_print_model(job->spec, job->result);
    }
}
