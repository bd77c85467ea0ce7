/* `rumor export`: have a worker make one model file of a checkpoint, since only it reads those. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/cli/worker_path.h"

enum { MOST_WORDS = 9 };

struct request {
    const char *checkpoint;
    const char *file;
    const char *ties;
    bool force;
    bool partial;
};

static rumor_status export_model(rumor_arena *arena, void *context, rumor_error *err)
{
    const struct request *request = context;
    char *worker = NULL;
    RUMOR_TRY(rumor_worker_path(arena, &worker, err));
    const char *words[MOST_WORDS] = {worker, "--export", request->checkpoint, request->file};
    size_t count = 4;
    if (request->force) {
        words[count++] = "--force";
    }
    if (request->partial) {
        words[count++] = "--partial";
    }
    if (request->ties) {
        words[count++] = "--tie";
        words[count] = request->ties;
    }
    execv(worker, (char *const *)words);
    return rumor_fail(err, RUMOR_IO, "cannot run %s: %s; install Rumor again", worker,
                      strerror(errno));
}

int rumor_command_export(int argc, char **argv)
{
    struct request request = {0};
    const rumor_flag flags[] = {
        {"output", "FILE", "The safetensors file to write", .text = &request.file, .letter = 'o',
         .required = true},
        {"force", NULL, "Replace that file if it exists", .on = &request.force},
        {"partial", NULL, "Do without replicas whose files are missing or damaged",
         .on = &request.partial},
        {"tie", "NAME=OTHER,...", "Also store the tensor OTHER as NAME", .text = &request.ties},
    };
    const rumor_usage usage = {
        .synopsis = "CHECKPOINT -o FILE [FLAGS]",
        .about =
            "Write the mean of a checkpoint's replicas as one plain model file. CHECKPOINT is\n"
            "a job's output, whose newest complete checkpoint is taken, or one step's folder.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "CHECKPOINT",
        .operand = &request.checkpoint,
    };
    return rumor_cli_main(&usage, argc, argv, export_model, &request);
}
