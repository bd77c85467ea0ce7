/* `rumor doctor`: have a worker examine this machine, since only it has the backends. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/cli/worker_path.h"

static rumor_status examine(rumor_arena *arena, void *context, rumor_error *err)
{
    const bool *json = context;
    char *worker = NULL;
    RUMOR_TRY(rumor_worker_path(arena, &worker, err));
    execv(worker, (char *[]){worker, "--doctor", *json ? "--json" : NULL, NULL});
    return rumor_fail(err, RUMOR_IO, "cannot run %s: %s; install Rumor again", worker,
                      strerror(errno));
}

int rumor_command_doctor(int argc, char **argv)
{
    bool json = false;
    const rumor_flag flags[] = {{"json", NULL, "Print JSON", .on = &json}};
    const rumor_usage usage = {
        .synopsis = "[--json]",
        .about =
            "Show which GPUs, driver, CUDA, NCCL and SIMD a worker finds on this machine, and\n"
            "check each GPU's kernels against the CPU's. The exit status is 1 when something\n"
            "is wrong. Having no GPU is not.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
    };
    return rumor_cli_main(&usage, argc, argv, examine, &json);
}
