#include "coordinator/cli/watch.h"

#include <stdio.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"

/* As long as a worker tries to reach its coordinator. */
enum { PATIENCE_MINUTES = 10, PAUSE_US = 250000 };

typedef struct {
    rumor_remote *remote;
    double create_time; /* tells the job from a later one of its name; 0 until it has been seen */
    int64_t heard_ms;
    bool is_away;
} watch;

static rumor_status look(watch *w, Rumor__V1__Job **job, rumor_error *err)
{
    const char *name = w->remote->operand;
    rumor_arena_free(&w->remote->arena);
    RUMOR_TRY(rumor_remote_job(w->remote, "GetJob", name, job, err));
    if (w->create_time != 0 && (*job)->create_time != w->create_time) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "job '%s' was deleted, and another now has its name", name);
    }
    w->create_time = (*job)->create_time;
    return RUMOR_OK;
}

static bool is_past_deadline(const watch *w)
{
    return w->remote->deadline_ms && rumor_now_ms() >= w->remote->deadline_ms;
}

/* RUMOR_OK for a failure that is worth waiting out. One at the first look may be a wrong URL. */
static rumor_status bear(watch *w, rumor_status status, rumor_error *err)
{
    if (w->create_time == 0 || is_past_deadline(w)) {
        return status;
    }
    if (status == RUMOR_NOT_FOUND) {
        return rumor_fail_within(err, status, "the job was deleted, or its coordinator lost it");
    }
    if (status != RUMOR_UNAVAILABLE && status != RUMOR_TIMEOUT) {
        return status;
    }
    if (rumor_now_ms() - w->heard_ms > (int64_t)PATIENCE_MINUTES * 60 * 1000) {
        return rumor_fail_within(err, status, "gave up after %d minutes", PATIENCE_MINUTES);
    }
    if (!w->is_away) {
        rumor_log_scrub(err->message);
        fprintf(stderr, "rumor: %s; trying again for up to %d minutes\n", err->message,
                PATIENCE_MINUTES);
    }
    w->is_away = true;
    return RUMOR_OK;
}

rumor_status rumor_watch(rumor_remote *remote, rumor_watcher *watcher, void *context,
                         Rumor__V1__Job **job, rumor_error *err)
{
    watch w = {remote, .heard_ms = rumor_now_ms()};
    for (;; usleep(PAUSE_US)) {
        rumor_status status = look(&w, job, err);
        if (status == RUMOR_OK && watcher) {
            status = watcher(remote, context, err);
        }
        if (status != RUMOR_OK) {
            RUMOR_TRY(bear(&w, status, err));
            continue;
        }
        fputs(w.is_away ? "rumor: the coordinator answers again\n" : "", stderr);
        w.is_away = false;
        w.heard_ms = rumor_now_ms();
        if (rumor_job_has_ended(*job) || is_past_deadline(&w)) {
            return RUMOR_OK;
        }
    }
}
