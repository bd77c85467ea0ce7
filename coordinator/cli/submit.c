/* `rumor submit`: create a job on a coordinator. */
#include <stdio.h>
#include <string.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/invitation.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

typedef struct {
    const char *name; /* or NULL */
    bool reuses;
} submit_options;

/* PATCH changes these, or what their defaults follow from. */
static bool may_have_changed(const char *field)
{
    static const char *const fields[] = {"workers", "minWorkers", "grid",
                                         "sync",    "topology",   "lrScale"};
    for (size_t i = 0; i < RUMOR_COUNT(fields); i++) {
        if (strcmp(field, fields[i]) == 0) {
            return true;
        }
    }
    return false;
}

static rumor_status compare(rumor_arena *arena, Rumor__V1__JobSpec *spec, const Rumor__V1__Job *job,
                            rumor_error *err)
{
    RUMOR_TRY(rumor_spec_normalize(arena, spec, err));
    json_auto_t *filed = rumor_json_write(spec);
    json_auto_t *kept = rumor_json_write(job->spec);
    if (!filed || !kept) {
        return rumor_fail_memory(err, "the job");
    }
    json_auto_t *either = json_copy(filed);
    json_object_update_missing(either, kept);
    for (void *next = json_object_iter(either); next; next = json_object_iter_next(either, next)) {
        const char *field = json_object_iter_key(next);
        if (json_equal(json_object_get(filed, field), json_object_get(kept, field))) {
            continue;
        }
        if (!may_have_changed(field)) {
            return rumor_fail(err, RUMOR_EXISTS,
                              "there is already a job '%s', whose `%s` is not the file's; delete "
                              "it or choose another name",
                              job->name, field);
        }
        fprintf(stderr, "Warning: the job keeps its own `%s`, which is not the file's\n", field);
    }
    return RUMOR_OK;
}

/* They say where state was saved outside `output`. */
static rumor_status print_warnings(rumor_remote *remote, char *name, rumor_error *err)
{
    Rumor__V1__ListEventsRequest request = RUMOR__V1__LIST_EVENTS_REQUEST__INIT;
    request.name = name;
    do {
        Rumor__V1__ListEventsResponse *page = NULL;
        RUMOR_TRY(rumor_remote_call(remote, "ListEvents", &request, (void *)&page, err));
        for (size_t i = 0; i < page->n_events; i++) {
            if (strcmp(page->events[i]->kind, "warning") == 0) {
                rumor_log_scrub(page->events[i]->message);
                fprintf(stderr, "  %s\n", page->events[i]->message);
            }
        }
        request.page_token = page->next_page_token;
    } while (*request.page_token);
    return RUMOR_OK;
}

/* A job fails when it has been without workers for long, as while Slurm requeues it. The one that
 * replaces it resumes from the checkpoint in `output`. */
static rumor_status reuse(rumor_remote *remote, Rumor__V1__JobSpec *spec, Rumor__V1__Job **job,
                          const char **verb, rumor_error *err)
{
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", spec->name, job, err));
    if (!rumor_job_is(*job, "failed")) {
        *verb = "Kept";
        return compare(&remote->arena, spec, *job, err);
    }
    if ((*job)->epoch > 0 && !*spec->output) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "job '%s' has failed, and without an `output` a new one would start "
                          "afresh; `rumor events %s` says where its state was saved",
                          spec->name, spec->name);
    }
    rumor_log_scrub((*job)->reason);
    fprintf(stderr, "Replacing the job %s, which had failed: %s\n", spec->name, (*job)->reason);
    RUMOR_TRY(print_warnings(remote, spec->name, err));
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Empty *answer = NULL;
    request.name = spec->name;
    RUMOR_TRY(rumor_remote_call(remote, "DeleteJob", &request, (void *)&answer, err));
    return rumor_remote_call(remote, "CreateJob", spec, (void *)job, err);
}

static rumor_status submit(rumor_remote *remote, rumor_error *err)
{
    const submit_options *options = remote->options;
    Rumor__V1__JobSpec *spec = NULL;
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_job_file_load(&remote->arena, remote->operand, &spec, err));
    spec->name = options->name ? (char *)options->name : spec->name;
    if (spec->launch && remote->command) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "the job has a `launch`, so its command goes in launch.kubernetes.command");
    }
    const char *verb = "Created";
    rumor_status status = rumor_remote_call(remote, "CreateJob", spec, (void *)&job, err);
    RUMOR_TRY(status == RUMOR_EXISTS && options->reuses ? reuse(remote, spec, &job, &verb, err)
                                                        : status);
    rumor_remote_warn(remote, job->name);
    if (remote->json) {
        return rumor_cli_print_json(job, err);
    }
    printf("%s the job %s.\n", verb, job->name);
    if (job->spec->launch) {
        rumor_job_print(job);
        return RUMOR_OK;
    }
    const char *line = NULL;
    RUMOR_TRY(rumor_invitation_make(remote, job, remote->command, &line, err));
    printf("To start its %u worker%s, run this on each machine:\n  %s\n", job->spec->workers,
           job->spec->workers == 1 ? "" : "s", line);
    return RUMOR_OK;
}

int rumor_command_submit(int argc, char **argv)
{
    submit_options options = {0};
    const rumor_flag flags[] = {
        {"name", "NAME", "In place of the file's", .text = &options.name},
        {"reuse", NULL, "If this job exists, keep it, or replace it if it has failed",
         .on = &options.reuses},
    };
    const rumor_remote_command command = {
        "JOB",
        "Create a job on a coordinator from a JSON or YAML file; - is standard input. Print the\n"
        "line that joins a machine to it, with COMMAND in it.",
        submit,
        flags,
        RUMOR_COUNT(flags),
        "[--name NAME] [--reuse]",
        &options};
    return rumor_remote_main_with_command(&command, argc, argv);
}
