/* Taking in what a launcher, or a worker itself, says of a worker's process. */
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/job.h"
#include "coordinator/service/transcript.h"
#include "proto/tail.h"

enum {
    HOST_BYTES = 255,
    CAUSE_BYTES = 300,
    /* Tails then reach the disk at no more than about 1 MB a second, whatever the job's size. */
    AGAIN_MS = 1000,
    AGAIN_MS_A_WORKER = 20,
    REMEMBERED_FAILURES = 1024,
};

void rumor_job_hide_secrets(const rumor_job *job, char *text)
{
    rumor_transcript_hide(text, job->token + strlen(job->name) + 1);
    rumor_transcript_hide(text, job->link_secret);
}

static char *clean(const rumor_job *job, rumor_arena *arena, const void *bytes, size_t size)
{
    char *text = rumor_transcript_clean(arena, bytes, size);
    if (text) {
        rumor_job_hide_secrets(job, text);
    }
    return text;
}

static void cut_to_line(char *text, size_t most)
{
    if (strlen(text) > most) {
        memcpy(text + rumor_utf8_character_start(text, most - 3), "...", 4);
    }
    for (char *gap = text; (gap = strpbrk(gap, "\n\t"));) {
        *gap = ' ';
    }
}

static char *describe_ending(rumor_arena *arena, const Rumor__V1__SendLogRequest *request,
                             const char *output)
{
    if (request->out_of_memory) {
        return rumor_arena_strdup(arena, "it was killed, most likely for lack of memory");
    }
    if (request->ending_case == RUMOR__V1__SEND_LOG_REQUEST__ENDING_SIGNAL_NUMBER) {
        return rumor_arena_printf(arena, "it was ended by signal %u (%s)", request->signal_number,
                                  strsignal((int)request->signal_number));
    }
    rumor_excerpt line = {"", 0};
    if (request->exit_status != 0) {
        line = rumor_transcript_exception(output);
        if (line.length > 0) {
            return rumor_arena_printf(arena, "%.*s", line.length, line.start);
        }
        line = rumor_transcript_last_line(output);
    }
    return rumor_arena_printf(arena, "it exited with status %u%s%.*s", request->exit_status,
                              line.length > 0 ? " after printing: " : "", line.length, line.start);
}

static rumor_status check_sizes(const Rumor__V1__SendLogRequest *request, rumor_error *err)
{
    if (request->process_id == 0) {
        return rumor_fail(err, RUMOR_INVALID, "processId: missing");
    }
    if (RUMOR_MAX(request->tail.len, RUMOR_MAX(request->traceback.len, request->cause.len)) >
        RUMOR_TAIL_BYTES) {
        return rumor_fail(err, RUMOR_INVALID,
                          "tail, cause and traceback: must have at most %d bytes each",
                          RUMOR_TAIL_BYTES);
    }
    return RUMOR_OK;
}

/* NULL when memory runs out. */
static Rumor__V1__Log *transcribe(const rumor_job *job, const Rumor__V1__SendLogRequest *request,
                                  rumor_arena *arena)
{
    Rumor__V1__Log *log = rumor_message_new(arena, &rumor__v1__log__descriptor);
    if (!log) {
        return NULL;
    }
    log->process_id = request->process_id;
    log->pid = request->pid;
    log->time = rumor_unix_seconds();
    log->exited = request->ending_case != 0;
    log->host = clean(job, arena, request->host, strnlen(request->host, HOST_BYTES));
    log->output = clean(job, arena, request->tail.data, request->tail.len);
    log->traceback = clean(job, arena, request->traceback.data, request->traceback.len);
    log->cause = log->output && log->exited
                     ? describe_ending(arena, request, log->output)
                     : clean(job, arena, request->cause.data, request->cause.len);
    if (!log->host || !log->output || !log->traceback || !log->cause) {
        return NULL;
    }
    cut_to_line(log->host, HOST_BYTES);
    cut_to_line(log->cause, CAUSE_BYTES);
    log->earlier_lines = request->newlines;
    for (const char *next = log->output; *next && log->earlier_lines > 0; next++) {
        log->earlier_lines -= *next == '\n';
    }
    /* An exit status shares its place with a signal's number. */
    log->failed =
        log->exited ? request->exit_status != 0 && !request->was_stopped : *log->cause != '\0';
    log->rank = request->rank;
    if (rumor_cluster_find_process(job->cluster, log->process_id, &log->rank) ||
        request->has_rank_case) {
        log->has_rank_case = RUMOR__V1__LOG__HAS_RANK_RANK;
    }
    return log;
}

/* A worker tells of its own failure, and then its launcher does. */
static bool is_new_failure(rumor_job *job, uint64_t process_id)
{
    if (!job->failed_processes) {
        job->failed_processes = calloc(REMEMBERED_FAILURES, sizeof *job->failed_processes);
    }
    if (!job->failed_processes) {
        return true;
    }
    for (size_t i = 0; i < REMEMBERED_FAILURES; i++) {
        if (job->failed_processes[i] == process_id) {
            return false;
        }
    }
    job->failed_processes[job->failure_count++ % REMEMBERED_FAILURES] = process_id;
    return true;
}

rumor_status rumor_handle_send_log(rumor_service *service, rumor_job *job, rumor_call *call)
{
    RUMOR_TRY(check_sizes(call->request, &call->err));
    rumor_arena arena = {0};
    Rumor__V1__Log *log = transcribe(job, call->request, &arena);
    Rumor__V1__SendLogResponse *response = rumor_call_new_response(call);
    char *cause = log && response ? rumor_arena_strdup(&call->arena, log->cause) : NULL;
    rumor_change *change = cause ? rumor_commit_add(job, &arena, false) : NULL;
    if (!change) {
        rumor_arena_free(&arena);
        return rumor_fail_memory(&call->err, "a log");
    }
    change->stored.log = log;
    /* Workers end in errors because their job has failed or was cancelled. */
    log->failed &= !rumor_cluster_has_ended(job->cluster) ||
                   strcmp(rumor_cluster_state(job->cluster), "succeeded") == 0;
    if (log->failed && is_new_failure(job, log->process_id)) {
        rumor_cluster_note_crash(job->cluster, log, service->lease_ms);
    }
    if (log->exited) {
        rumor_cluster_note_exit(job->cluster, log, service->lease_ms);
    }
    rumor_job_advance(job);
    response->cause = cause;
    response->again_ms = RUMOR_MAX(AGAIN_MS, AGAIN_MS_A_WORKER * job->ranks);
    call->response = response;
    rumor_commit_answer(service, call, service->commits.open.number);
    return RUMOR_OK;
}
