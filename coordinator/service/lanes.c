#include "coordinator/service/lanes.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/thread.h"

STAILQ_HEAD(task_queue, rumor_task);

struct lane {
    rumor_lanes *lanes;
    pthread_t thread;
    pthread_cond_t has_work;
    struct task_queue queued;
    bool started;
};

struct rumor_lanes {
    pthread_mutex_t mutex; /* guards the queues and `stopping` */
    struct lane each[RUMOR_LANE_COUNT];
    struct task_queue finished;
    bool stopping;
    int event_fd;
    size_t pending;
};

static void *run_lane(void *argument)
{
    struct lane *lane = argument;
    rumor_lanes *lanes = lane->lanes;
    pthread_mutex_lock(&lanes->mutex);
    while (!lanes->stopping) {
        rumor_task *task = STAILQ_FIRST(&lane->queued);
        if (!task) {
            pthread_cond_wait(&lane->has_work, &lanes->mutex);
            continue;
        }
        STAILQ_REMOVE_HEAD(&lane->queued, link);
        pthread_mutex_unlock(&lanes->mutex);
        task->work(task->context);
        pthread_mutex_lock(&lanes->mutex);
        STAILQ_INSERT_TAIL(&lanes->finished, task, link);
        rumor_lanes_wake(lanes);
    }
    pthread_mutex_unlock(&lanes->mutex);
    return NULL;
}

rumor_status rumor_lanes_create(rumor_lanes **out, rumor_error *err)
{
    static const char *const names[RUMOR_LANE_COUNT] = {
        [RUMOR_LANE_STORE] = "rumor-store",   [RUMOR_LANE_PLAN] = "rumor-plan",
        [RUMOR_LANE_REPLAN] = "rumor-replan", [RUMOR_LANE_GRAPH] = "rumor-graph",
        [RUMOR_LANE_CODEC] = "rumor-codec",   [RUMOR_LANE_LAUNCH] = "rumor-launch",
    };
    *out = NULL;
    rumor_lanes *lanes = calloc(1, sizeof *lanes);
    if (!lanes) {
        return rumor_fail_memory(err, "the coordinator's threads");
    }
    pthread_mutex_init(&lanes->mutex, NULL);
    STAILQ_INIT(&lanes->finished);
    rumor_status status = RUMOR_OK;
    lanes->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (lanes->event_fd < 0) {
        status = rumor_fail(err, RUMOR_IO, "cannot create an eventfd: %s", strerror(errno));
    }
    for (size_t i = 0; i < RUMOR_LANE_COUNT; i++) {
        struct lane *lane = &lanes->each[i];
        lane->lanes = lanes;
        STAILQ_INIT(&lane->queued);
        pthread_cond_init(&lane->has_work, NULL);
        if (status == RUMOR_OK) {
            status = rumor_thread_start(&lane->thread, names[i], run_lane, lane, err);
            lane->started = status == RUMOR_OK;
        }
    }
    if (status != RUMOR_OK) {
        rumor_lanes_destroy(lanes);
        return status;
    }
    *out = lanes;
    return RUMOR_OK;
}

void rumor_lanes_destroy(rumor_lanes *lanes)
{
    if (!lanes) {
        return;
    }
    pthread_mutex_lock(&lanes->mutex);
    lanes->stopping = true;
    pthread_mutex_unlock(&lanes->mutex);
    for (size_t i = 0; i < RUMOR_LANE_COUNT; i++) {
        struct lane *lane = &lanes->each[i];
        pthread_cond_signal(&lane->has_work);
        if (lane->started) {
            pthread_join(lane->thread, NULL);
        }
        pthread_cond_destroy(&lane->has_work);
    }
    if (lanes->event_fd >= 0) {
        close(lanes->event_fd);
    }
    pthread_mutex_destroy(&lanes->mutex);
    free(lanes);
}

int rumor_lanes_fd(const rumor_lanes *lanes)
{
    return lanes->event_fd;
}

void rumor_lanes_wake(rumor_lanes *lanes)
{
    eventfd_write(lanes->event_fd, 1);
}

void rumor_lanes_submit(rumor_lanes *lanes, rumor_lane lane, rumor_task *task)
{
    lanes->pending++;
    pthread_mutex_lock(&lanes->mutex);
    STAILQ_INSERT_TAIL(&lanes->each[lane].queued, task, link);
    pthread_mutex_unlock(&lanes->mutex);
    pthread_cond_signal(&lanes->each[lane].has_work);
}

void rumor_lanes_collect(rumor_lanes *lanes)
{
    eventfd_t wakes;
    eventfd_read(lanes->event_fd, &wakes);
    struct task_queue finished = STAILQ_HEAD_INITIALIZER(finished);
    pthread_mutex_lock(&lanes->mutex);
    STAILQ_CONCAT(&finished, &lanes->finished);
    pthread_mutex_unlock(&lanes->mutex);
    while (!STAILQ_EMPTY(&finished)) {
        rumor_task *task = STAILQ_FIRST(&finished);
        STAILQ_REMOVE_HEAD(&finished, link);
        lanes->pending--;
        task->done(task->context);
    }
}

size_t rumor_lanes_pending(const rumor_lanes *lanes)
{
    return lanes->pending;
}
