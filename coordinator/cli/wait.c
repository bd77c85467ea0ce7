/* `rumor wait`: block until a job has ended, and exit as it did. */
#include <math.h>

#include "common/clock.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/watch.h"
#include "coordinator/plan/amounts.h"

typedef struct {
    const char *timeout; /* or NULL */
} wait_options;

static rumor_status wait_for_end(rumor_remote *remote, rumor_error *err)
{
    const wait_options *options = remote->options;
    if (options->timeout) {
        double seconds;
        RUMOR_TRY(rumor_read_delay("--timeout", options->timeout, &seconds, err));
        remote->deadline_ms = rumor_now_ms() + (int64_t)(1000 * fmin(seconds, UINT32_MAX));
    }
    Rumor__V1__Job *job = NULL;
    RUMOR_TRY(rumor_watch(remote, NULL, NULL, &job, err));
    if (remote->json) {
        /* This output tends to end up in the logs of pipelines. */
        job->token = "";
        RUMOR_TRY(rumor_cli_print_json(job, err));
    } else {
        rumor_job_print(job);
    }
    if (!rumor_job_has_ended(job)) {
        return rumor_fail(err, RUMOR_TIMEOUT, "job '%s' is still %s after --timeout %s", job->name,
                          job->state, options->timeout);
    }
    return rumor_job_is(job, "succeeded")
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_PRECONDITION, "job '%s' %s", job->name,
                            rumor_job_is(job, "failed") ? "failed" : "was cancelled");
}

int rumor_command_wait(int argc, char **argv)
{
    wait_options options = {0};
    const rumor_flag flags[] = {
        {"timeout", "TIME", "Give up after this long, as in 90 or 30min; the job goes on",
         .text = &options.timeout},
    };
    const rumor_remote_command command = {
        "NAME",
        "Wait for a job to end, and show it. The exit status is 0 only if it has succeeded.",
        wait_for_end,
        flags,
        RUMOR_COUNT(flags),
        "[--timeout TIME]",
        &options};
    return rumor_remote_main(&command, argc, argv);
}
