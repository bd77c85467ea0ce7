/* `rumor backup`: copy a coordinator's database. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/draft.h"
#include "common/files.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "db/backup.h"

typedef struct {
    const char *database;
    const char *target;
} backup_request;

static rumor_status print_file(const char *path, rumor_error *err)
{
    FILE *file = fopen(path, "rbe");
    /* Now, since a reader that goes away ends this process. */
    unlink(path);
    if (!file) {
        return rumor_file_fail("read", path, err);
    }
    /* A failure to write is told at the exit. */
    char block[1 << 16];
    while (!feof(file) && !ferror(file) && !ferror(stdout)) {
        fwrite(block, 1, fread(block, 1, sizeof block, file), stdout);
    }
    rumor_status status = ferror(file) ? rumor_file_fail("read", path, err) : RUMOR_OK;
    fclose(file);
    return status;
}

static rumor_status name_draft(const char *target, char draft[PATH_MAX], rumor_error *err)
{
    if (strcmp(target, "-") != 0) {
        struct stat about;
        return lstat(target, &about) == 0
                   ? rumor_fail(err, RUMOR_EXISTS, "%s is there already; name a new file", target)
                   : rumor_path_print(draft, err, "%s.partial-XXXXXX", target);
    }
    if (isatty(STDOUT_FILENO)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a database is not for a terminal; redirect the output, and give "
                          "`kubectl exec` no -t");
    }
    const char *folder = getenv("TMPDIR");
    return rumor_path_print(draft, err, "%s/rumor-backup-XXXXXX",
                            folder && *folder ? folder : "/tmp");
}

static rumor_status back_up(rumor_arena *arena, void *context, rumor_error *err)
{
    (void)arena;
    const backup_request *request = context;
    /* The copy holds the jobs' tokens. */
    umask(S_IRWXG | S_IRWXO);
    char draft[PATH_MAX];
    RUMOR_TRY(name_draft(request->target, draft, err));
    int file = mkstemp(draft);
    if (file < 0) {
        return rumor_file_fail("create", draft, err);
    }
    close(file);
    rumor_status status = rumor_backup_write(request->database, draft, err);
    if (status == RUMOR_OK) {
        status = strcmp(request->target, "-") == 0
                     ? print_file(draft, err)
                     : rumor_draft_move(&(rumor_draft){0}, draft, request->target, err);
    }
    if (status != RUMOR_OK) {
        unlink(draft);
    }
    return status;
}

int rumor_command_backup(int argc, char **argv)
{
    backup_request request = {.database = "rumor.db"};
    const rumor_flag flags[] = {
        {"db", "FILE", "The database, as `rumor serve` has it (rumor.db)",
         .text = &request.database},
    };
    const rumor_usage usage = {
        .synopsis = "COPY [--db FILE]",
        .about = "Copy a coordinator's database to a new file, also while it runs; - is standard\n"
                 "output. The copy holds the jobs' tokens.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "COPY",
        .operand = &request.target,
    };
    return rumor_cli_main(&usage, argc, argv, back_up, &request);
}
