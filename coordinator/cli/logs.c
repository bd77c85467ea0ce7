/* `rumor logs`: what a job's processes printed last, and how they ended. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/files.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/watch.h"
#include "coordinator/plan/lists.h"

#define ANY_RANK UINT32_MAX
/* Processes end a little after their job. */
enum { LAST_LINES_MS = 5000, PAUSE_US = 100000 };

typedef struct {
    uint32_t rank;
    bool follow;
} logs_options;

/* How much of one process's log has been printed. */
typedef struct {
    uint64_t process_id;
    uint64_t lines;
    bool cause;
    bool is_unfinished; /* its launcher has more to send */
} progress;

typedef struct {
    rumor_arena arena;
    progress *processes;
    size_t count;
    uint32_t revision;
    uint64_t titled; /* the process whose title came last */
    bool more_may_come;
} printer;

static rumor_status fetch_after(rumor_remote *remote, uint32_t revision,
                                Rumor__V1__ListLogsResponse *all, rumor_error *err)
{
    const logs_options *options = remote->options;
    Rumor__V1__ListLogsRequest request = RUMOR__V1__LIST_LOGS_REQUEST__INIT;
    request.name = (char *)remote->operand;
    request.after = revision;
    if (options->rank != ANY_RANK) {
        request.has_rank_case = RUMOR__V1__LIST_LOGS_REQUEST__HAS_RANK_RANK;
        request.rank = options->rank;
    }
    do {
        Rumor__V1__ListLogsResponse *page = NULL;
        RUMOR_TRY(rumor_remote_call(remote, "ListLogs", &request, (void *)&page, err));
        for (size_t i = 0; i < page->n_logs; i++) {
            Rumor__V1__Log **added =
                rumor_append(&remote->arena, &all->logs, &all->n_logs, sizeof *added);
            if (!added) {
                return rumor_fail_memory(err, "the list of logs");
            }
            *added = page->logs[i];
        }
        request.page_token = page->next_page_token;
    } while (*request.page_token);
    return RUMOR_OK;
}

static progress *progress_of(printer *out, uint64_t process_id)
{
    for (size_t i = 0; i < out->count; i++) {
        if (out->processes[i].process_id == process_id) {
            return &out->processes[i];
        }
    }
    progress *added = rumor_append(&out->arena, &out->processes, &out->count, sizeof *added);
    if (added) {
        *added = (progress){.process_id = process_id};
    }
    return added;
}

static void print_title(printer *out, const Rumor__V1__Log *log)
{
    if (out->titled == log->process_id) {
        return;
    }
    char who[32] = "a worker";
    if (log->has_rank_case) {
        snprintf(who, sizeof who, "rank %u", log->rank);
    }
    printf("%s==> %s on %s (pid %u) <==\n", out->titled ? "\n" : "", who, log->host, log->pid);
    out->titled = log->process_id;
}

static void print_output(printer *out, const Rumor__V1__Log *log, progress *done)
{
    if (log->earlier_lines > done->lines) {
        print_title(out, log);
        printf("[%" PRIu64 " lines are not kept]\n", log->earlier_lines - done->lines);
        done->lines = log->earlier_lines;
    }
    uint64_t number = log->earlier_lines;
    for (const char *line = log->output; *line; number++) {
        size_t length = strcspn(line, "\n");
        bool is_whole = line[length] || log->exited || !out->more_may_come;
        if (number == done->lines && is_whole) {
            print_title(out, log);
            printf("%.*s\n", (int)length, line);
            done->lines++;
        }
        line += length + (line[length] == '\n');
    }
}

static void print_log(printer *out, const Rumor__V1__Log *log, progress *done)
{
    print_output(out, log, done);
    done->is_unfinished = *log->output && !log->exited;
    if (!*log->cause || done->cause || (done->is_unfinished && out->more_may_come)) {
        return;
    }
    done->cause = true;
    print_title(out, log);
    /* Where a launcher has the output, the traceback is usually in it. */
    if (*log->traceback && !strstr(log->output, log->cause)) {
        printf("%s%s", log->traceback,
               log->traceback[strlen(log->traceback) - 1] == '\n' ? "" : "\n");
    }
    printf("[%s: %s]\n", log->failed ? "crashed" : "ended", log->cause);
}

static rumor_status print_new(rumor_remote *remote, void *context, rumor_error *err)
{
    printer *out = context;
    Rumor__V1__ListLogsResponse news = RUMOR__V1__LIST_LOGS_RESPONSE__INIT;
    RUMOR_TRY(fetch_after(remote, out->revision, &news, err));
    for (size_t i = 0; i < news.n_logs && !ferror(stdout); i++) {
        const Rumor__V1__Log *log = news.logs[i];
        progress *done = progress_of(out, log->process_id);
        if (!done) {
            return rumor_fail_memory(err, "the list of logs");
        }
        print_log(out, log, done);
        out->revision = log->revision;
    }
    return fflush(stdout) == 0 && !ferror(stdout)
               ? RUMOR_OK
               : rumor_file_fail("write to", "standard output", err);
}

static bool any_is_unfinished(const printer *out)
{
    for (size_t i = 0; i < out->count; i++) {
        if (out->processes[i].is_unfinished) {
            return true;
        }
    }
    return false;
}

static rumor_status follow(rumor_remote *remote, printer *out, rumor_error *err)
{
    Rumor__V1__Job *job;
    out->more_may_come = true;
    RUMOR_TRY(rumor_watch(remote, print_new, out, &job, err));
    for (int64_t deadline_ms = rumor_now_ms() + LAST_LINES_MS;
         any_is_unfinished(out) && rumor_now_ms() < deadline_ms;) {
        usleep(PAUSE_US);
        RUMOR_TRY(print_new(remote, out, err));
    }
    /* What was held back. */
    out->more_may_come = false;
    out->revision = 0;
    return print_new(remote, out, err);
}

static rumor_status show(rumor_remote *remote, rumor_error *err)
{
    const logs_options *options = remote->options;
    if (remote->json && options->follow) {
        return rumor_fail(err, RUMOR_INVALID, "give --follow or --json, not both");
    }
    if (remote->json) {
        Rumor__V1__ListLogsResponse all = RUMOR__V1__LIST_LOGS_RESPONSE__INIT;
        RUMOR_TRY(fetch_after(remote, 0, &all, err));
        return rumor_cli_print_json(&all, err);
    }
    printer out = {0};
    rumor_status status =
        options->follow ? follow(remote, &out, err) : print_new(remote, &out, err);
    rumor_arena_free(&out.arena);
    if (status == RUMOR_OK && !out.titled) {
        fputs("rumor: no output is kept; it comes from workers that `rumor join` has started\n",
              stderr);
    }
    return status;
}

int rumor_command_logs(int argc, char **argv)
{
    logs_options options = {.rank = ANY_RANK};
    const rumor_flag flags[] = {
        {"rank", "N", "Only the processes of this rank", .count = &options.rank},
        {"follow", NULL, "Go on until the job ends", .on = &options.follow, .letter = 'f'},
    };
    const rumor_remote_command command = {
        "NAME",
        "Show the last lines of each of a job's processes, and why it ended.",
        show,
        flags,
        RUMOR_COUNT(flags),
        "[--rank N] [--follow]",
        &options};
    return rumor_remote_main(&command, argc, argv);
}
