#include "coordinator/cli/spout.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/thread.h"

/* How long a reader has taken nothing when it counts as paused, and as stopped. */
enum { PAUSED_MS = 200, STOPPED_MS = 2000 };

typedef struct piece {
    STAILQ_ENTRY(piece) link;
    size_t size;
    char bytes[];
} piece;

typedef struct {
    int fd;
    STAILQ_HEAD(, piece) pieces;
    uint64_t added;
    uint64_t written;
    _Atomic int64_t moved_ms;
    pthread_cond_t changed;
} spout;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static spout spouts[2];
static _Atomic bool is_hurried;

/* In small parts, so that a slow reader is seen to move. */
static void pour(spout *out, const piece *next)
{
    for (size_t done = 0; done < next->size;) {
        ssize_t size =
            write(out->fd, next->bytes + done, RUMOR_MIN(next->size - done, (size_t)PIPE_BUF));
        if (size >= 0) {
            done += (size_t)size;
            out->moved_ms = rumor_now_ms();
        } else if (errno == EAGAIN || errno == EINTR) {
            poll(&(struct pollfd){out->fd, POLLOUT, 0}, 1, -1);
        } else {
            return;
        }
    }
}

static _Noreturn void *run(void *context)
{
    spout *out = context;
    for (;;) {
        pthread_mutex_lock(&mutex);
        while (STAILQ_EMPTY(&out->pieces)) {
            pthread_cond_wait(&out->changed, &mutex);
        }
        piece *next = STAILQ_FIRST(&out->pieces);
        pthread_mutex_unlock(&mutex);
        pour(out, next);
        pthread_mutex_lock(&mutex);
        STAILQ_REMOVE_HEAD(&out->pieces, link);
        out->written++;
        pthread_cond_broadcast(&out->changed);
        pthread_mutex_unlock(&mutex);
        free(next);
    }
}

rumor_status rumor_spouts_open(rumor_error *err)
{
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        spout *out = &spouts[fd - STDOUT_FILENO];
        out->fd = fd;
        STAILQ_INIT(&out->pieces);
        rumor_cond_init(&out->changed);
        pthread_t thread;
        RUMOR_TRY(rumor_thread_start(&thread, "rumor-spout", run, out, err));
        pthread_detach(thread);
    }
    return RUMOR_OK;
}

void rumor_spouts_hurry(void)
{
    is_hurried = true;
}

static bool is_given_up(const spout *out)
{
    return is_hurried && rumor_now_ms() - out->moved_ms >= STOPPED_MS;
}

void rumor_spout_add(int fd, const char *bytes, size_t size)
{
    spout *out = &spouts[fd - STDOUT_FILENO];
    pthread_mutex_lock(&mutex);
    if (out->written == out->added) {
        out->moved_ms = rumor_now_ms();
    }
    piece *next = is_given_up(out) ? NULL : malloc(sizeof *next + size);
    if (next) {
        next->size = size;
        memcpy(next->bytes, bytes, size);
        STAILQ_INSERT_TAIL(&out->pieces, next, link);
        out->added++;
        pthread_cond_broadcast(&out->changed);
    }
    pthread_mutex_unlock(&mutex);
}

static bool wait_for(int fd, int64_t patience_ms)
{
    spout *out = &spouts[fd - STDOUT_FILENO];
    pthread_mutex_lock(&mutex);
    uint64_t goal = out->added;
    while (out->written < goal && !is_given_up(out) &&
           rumor_now_ms() - out->moved_ms < patience_ms) {
        rumor_cond_wait_until(&out->changed, &mutex, rumor_now_ms() + PAUSED_MS);
    }
    bool is_written = out->written >= goal;
    pthread_mutex_unlock(&mutex);
    return is_written;
}

void rumor_spout_drain(int fd)
{
    wait_for(fd, INT64_MAX);
}

bool rumor_spout_keeps_up(int fd)
{
    return wait_for(fd, PAUSED_MS);
}
