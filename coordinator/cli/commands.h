/* The subcommands. Each gets its own name as argv[0] and returns the exit status. */
#ifndef RUMOR_COORDINATOR_CLI_COMMANDS_H
#define RUMOR_COORDINATOR_CLI_COMMANDS_H

enum { RUMOR_EXIT_OK = 0, RUMOR_EXIT_FAILED = 1, RUMOR_EXIT_USAGE = 2 };

int rumor_command_run(int argc, char **argv);
int rumor_command_serve(int argc, char **argv);
int rumor_command_backup(int argc, char **argv);
int rumor_command_submit(int argc, char **argv);
int rumor_command_invite(int argc, char **argv);
int rumor_command_join(int argc, char **argv);
int rumor_command_jobs(int argc, char **argv);
int rumor_command_status(int argc, char **argv);
int rumor_command_events(int argc, char **argv);
int rumor_command_logs(int argc, char **argv);
int rumor_command_metrics(int argc, char **argv);
int rumor_command_wait(int argc, char **argv);
int rumor_command_resize(int argc, char **argv);
int rumor_command_cancel(int argc, char **argv);
int rumor_command_delete(int argc, char **argv);
int rumor_command_manifest(int argc, char **argv);
int rumor_command_topology(int argc, char **argv);
int rumor_command_grid(int argc, char **argv);
int rumor_command_plan(int argc, char **argv);
int rumor_command_export(int argc, char **argv);
int rumor_command_doctor(int argc, char **argv);

#endif
