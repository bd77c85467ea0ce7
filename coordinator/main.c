/* The `rumor` program: hands its arguments to a subcommand. */
#include <stdio.h>
#include <string.h>

#include "common/macros.h"
#include "common/suggest.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"

static const struct {
    const char *name;
    int (*run)(int argc, char **argv);
    const char *about;
} commands[] = {
    {"run", rumor_command_run, "Train on this machine: a job file, or your own script"},
    {"serve", rumor_command_serve, "Run a coordinator"},
    {"backup", rumor_command_backup, "Copy a coordinator's database"},
    {"submit", rumor_command_submit, "Create a job on a coordinator"},
    {"join", rumor_command_join, "Run this machine's workers for a job"},
    {"invite", rumor_command_invite, "Print the line that joins a machine to a job"},
    {"jobs", rumor_command_jobs, "List a coordinator's jobs"},
    {"status", rumor_command_status, "Show a job and its workers"},
    {"events", rumor_command_events, "Show or follow what happens in a job"},
    {"logs", rumor_command_logs, "Show or follow what a job's workers print"},
    {"metrics", rumor_command_metrics, "Export a job's figures as CSV or to TensorBoard"},
    {"wait", rumor_command_wait, "Wait for a job to end"},
    {"resize", rumor_command_resize, "Change a job's number of workers"},
    {"cancel", rumor_command_cancel, "Stop a job"},
    {"delete", rumor_command_delete, "Remove a job's record"},
    {"export", rumor_command_export, "Turn a checkpoint into one model file, offline"},
    {"manifest", rumor_command_manifest, "Print a job's Kubernetes objects"},
    {"plan", rumor_command_plan, "Check a job and show its plan, offline"},
    {"topology", rumor_command_topology, "Show a peer graph's schedule, offline"},
    {"grid", rumor_command_grid, "Show a process grid, offline"},
    {"doctor", rumor_command_doctor, "Check this machine's GPUs, libraries and kernels"},
};

static void print_help(FILE *stream)
{
    fputs("Usage: rumor COMMAND [FLAGS]\n\n"
          "Rumor trains one model on many workers that average with a few peers at a time.\n\n",
          stream);
    for (size_t i = 0; i < RUMOR_COUNT(commands); i++) {
        fprintf(stream, "  %-10s %s\n", commands[i].name, commands[i].about);
    }
    fputs("\nSee 'rumor COMMAND --help' for its flags, and 'rumor --version'.\n", stream);
}

static int dispatch(int argc, char **argv)
{
    rumor_error err;
    size_t index = 0;
    rumor_status status = RUMOR_CHOOSE("", "command", argv[0], commands, &index, &err);
    return status == RUMOR_OK ? commands[index].run(argc, argv) : rumor_cli_exit(status, &err);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return RUMOR_EXIT_USAGE;
    }
    if (strcmp(argv[1], "--version") == 0) {
        puts("rumor " RUMOR_VERSION);
        return rumor_cli_exit(RUMOR_OK, NULL);
    }
    if (strcmp(argv[1], "help") == 0 && argc > 2) {
        return dispatch(2, (char *[]){argv[2], "--help", NULL});
    }
    if (strcmp(argv[1], "help") == 0 || strcmp(argv[1], "--help") == 0 ||
        strcmp(argv[1], "-h") == 0) {
        print_help(stdout);
        return rumor_cli_exit(RUMOR_OK, NULL);
    }
    return dispatch(argc - 1, argv + 1);
}
