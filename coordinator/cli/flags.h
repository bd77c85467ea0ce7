/* What every subcommand shares: reading its flags, printing its result and choosing its exit. */
#ifndef RUMOR_COORDINATOR_CLI_FLAGS_H
#define RUMOR_COORDINATOR_CLI_FLAGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

/* Exactly one of `on`, `text` and `count` is set. A flag that is not given leaves it alone. */
typedef struct {
    const char *name;  /* without the dashes */
    const char *value; /* how --help shows the value, such as "FILE"; NULL with `on` */
    const char *help;
    bool *on;
    const char **text;
    uint32_t *count;
    char letter; /* an optional short form */
    bool required;
} rumor_flag;

typedef struct {
    const char *synopsis; /* what follows "rumor NAME" */
    const char *about;
    const rumor_flag *flags;
    size_t flag_count;
    /* The one word that is no flag, such as "JOB", and where it goes. NULL: there is none. */
    const char *operand_name;
    const char **operand;
    bool operand_is_optional;
    /* When set, it gets the words after "--", ending in NULL, and the operand is optional. */
    char ***command;
} rumor_usage;

/* False when the subcommand should return *exit_status at once: after --help, or a mistake that
 * has been reported. */
bool rumor_flags_parse(const rumor_usage *usage, int argc, char **argv, int *exit_status);

/* All of a subcommand: read the flags, which fill `request`, then do its work with an arena that
 * lasts as long. Returns the exit status. */
typedef rumor_status rumor_cli_work(rumor_arena *arena, void *request, rumor_error *err);
int rumor_cli_main(const rumor_usage *usage, int argc, char **argv, rumor_cli_work *work,
                   void *request);

/* A whole number from 0 to 2^32 - 1, in decimal. `what` starts the error, as in "--dims". */
rumor_status rumor_flags_count(const char *what, const char *text, uint32_t *out, rumor_error *err);

/* The exit status for `status`, after printing `err` if it failed. RUMOR_INVALID and RUMOR_EXISTS
 * are refusals, status 2. Success becomes failure if standard output could not be written. */
int rumor_cli_exit(rumor_status status, const rumor_error *err);

/* A message as one JSON document on standard output. A very large plan is abridged. */
rumor_status rumor_cli_print_json(const void *message, rumor_error *err);

#endif
