#include "coordinator/service/clerks.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/thread.h"

STAILQ_HEAD(task_queue, rumor_task);

struct clerk {
    rumor_clerks *clerks;
    pthread_t thread;
    pthread_cond_t has_work;
    struct task_queue queued;
    bool started;
};

struct rumor_clerks {
    pthread_mutex_t mutex; /* guards the queues and `stopping` */
    struct clerk each[RUMOR_CLERK_COUNT];
    struct task_queue finished;
    bool stopping;
    int event_fd;
    size_t pending;
};

static void *run_clerk(void *argument)
{
    struct clerk *clerk = argument;
    rumor_clerks *clerks = clerk->clerks;
    pthread_mutex_lock(&clerks->mutex);
    while (!clerks->stopping) {
        rumor_task *task = STAILQ_FIRST(&clerk->queued);
        if (!task) {
            pthread_cond_wait(&clerk->has_work, &clerks->mutex);
            continue;
        }
        STAILQ_REMOVE_HEAD(&clerk->queued, link);
        pthread_mutex_unlock(&clerks->mutex);
        task->work(task->context);
        pthread_mutex_lock(&clerks->mutex);
        STAILQ_INSERT_TAIL(&clerks->finished, task, link);
        rumor_clerks_wake(clerks);
    }
    pthread_mutex_unlock(&clerks->mutex);
    return NULL;
}

rumor_status rumor_clerks_create(rumor_clerks **out, rumor_error *err)
{
    static const char *const names[RUMOR_CLERK_COUNT] = {
        [RUMOR_CLERK_STORE] = "rumor-store",   [RUMOR_CLERK_PLAN] = "rumor-plan",
        [RUMOR_CLERK_REPLAN] = "rumor-replan", [RUMOR_CLERK_GRAPH] = "rumor-graph",
        [RUMOR_CLERK_BODIES] = "rumor-bodies", [RUMOR_CLERK_LAUNCH] = "rumor-launch",
    };
    *out = NULL;
    rumor_clerks *clerks = calloc(1, sizeof *clerks);
    if (!clerks) {
        return rumor_fail_memory(err, "the coordinator's threads");
    }
    pthread_mutex_init(&clerks->mutex, NULL);
    STAILQ_INIT(&clerks->finished);
    rumor_status status = RUMOR_OK;
    clerks->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (clerks->event_fd < 0) {
        status = rumor_fail(err, RUMOR_IO, "cannot create an eventfd: %s", strerror(errno));
    }
    for (size_t i = 0; i < RUMOR_CLERK_COUNT; i++) {
        struct clerk *clerk = &clerks->each[i];
        clerk->clerks = clerks;
        STAILQ_INIT(&clerk->queued);
        pthread_cond_init(&clerk->has_work, NULL);
        if (status == RUMOR_OK) {
            status = rumor_thread_start(&clerk->thread, names[i], run_clerk, clerk, err);
            clerk->started = status == RUMOR_OK;
        }
    }
    if (status != RUMOR_OK) {
        rumor_clerks_destroy(clerks);
        return status;
    }
    *out = clerks;
    return RUMOR_OK;
}

void rumor_clerks_destroy(rumor_clerks *clerks)
{
    if (!clerks) {
        return;
    }
    pthread_mutex_lock(&clerks->mutex);
    clerks->stopping = true;
    pthread_mutex_unlock(&clerks->mutex);
    for (size_t i = 0; i < RUMOR_CLERK_COUNT; i++) {
        struct clerk *clerk = &clerks->each[i];
        pthread_cond_signal(&clerk->has_work);
        if (clerk->started) {
            pthread_join(clerk->thread, NULL);
        }
        pthread_cond_destroy(&clerk->has_work);
    }
    if (clerks->event_fd >= 0) {
        close(clerks->event_fd);
    }
    pthread_mutex_destroy(&clerks->mutex);
    free(clerks);
}

int rumor_clerks_fd(const rumor_clerks *clerks)
{
    return clerks->event_fd;
}

void rumor_clerks_wake(rumor_clerks *clerks)
{
    eventfd_write(clerks->event_fd, 1);
}

void rumor_clerks_submit(rumor_clerks *clerks, rumor_clerk clerk, rumor_task *task)
{
    clerks->pending++;
    pthread_mutex_lock(&clerks->mutex);
    STAILQ_INSERT_TAIL(&clerks->each[clerk].queued, task, link);
    pthread_mutex_unlock(&clerks->mutex);
    pthread_cond_signal(&clerks->each[clerk].has_work);
}

void rumor_clerks_collect(rumor_clerks *clerks)
{
    eventfd_t wakes;
    eventfd_read(clerks->event_fd, &wakes);
    struct task_queue finished = STAILQ_HEAD_INITIALIZER(finished);
    pthread_mutex_lock(&clerks->mutex);
    STAILQ_CONCAT(&finished, &clerks->finished);
    pthread_mutex_unlock(&clerks->mutex);
    while (!STAILQ_EMPTY(&finished)) {
        rumor_task *task = STAILQ_FIRST(&finished);
        STAILQ_REMOVE_HEAD(&finished, link);
        clerks->pending--;
        task->done(task->context);
    }
}

size_t rumor_clerks_pending(const rumor_clerks *clerks)
{
    return clerks->pending;
}
