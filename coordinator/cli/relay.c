#include "coordinator/cli/relay.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/thread.h"
#include "coordinator/cli/spout.h"

enum {
    /* All that a pipe holds, so that no line that was written whole is cut. */
    READ_BYTES = 64 << 10,
    LOOK_MS = 200,
    /* More than a pipe or a pseudo-terminal can hold when the worker ends. */
    LAST_READS = 64,
};

struct rumor_relay {
    rumor_display *display;
    rumor_local_output output;
    pthread_t thread;
    _Atomic bool is_finishing;
    _Atomic bool is_drained;
    _Atomic uint64_t byte_count;
    pthread_mutex_t mutex;
    rumor_tail tail; /* under `mutex` */
};

static void copy_size(int terminal_fd, int to_fd)
{
    struct winsize size;
    if (ioctl(terminal_fd, TIOCGWINSZ, &size) == 0) {
        ioctl(to_fd, TIOCSWINSZ, &size);
    }
}

static bool open_stream(int target_fd, rumor_local_stream *stream)
{
    int ends[2];
    struct termios modes;
    bool is_open = false;
    if (tcgetattr(target_fd, &modes) == 0) {
        /* The real terminal turns the line ends. */
        modes.c_oflag &= ~(tcflag_t)OPOST;
        is_open = openpty(&ends[0], &ends[1], NULL, &modes, NULL) == 0;
    }
    if (!is_open && pipe2(ends, O_CLOEXEC) != 0) {
        return false;
    }
    copy_size(target_fd, ends[0]);
    *stream = (rumor_local_stream){.read_fd = ends[0], .write_fd = ends[1], .target_fd = target_fd};
    return true;
}

/* One stream for both then keeps their order. */
static bool go_to_one_place(void)
{
    struct stat out;
    struct stat error;
    return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &error) == 0 &&
           out.st_dev == error.st_dev && out.st_ino == error.st_ino;
}

/* False at the stream's end. Where the reader has gone, the worker trains on unheard. */
static bool pass_on(rumor_relay *relay, const rumor_local_stream *stream)
{
    char bytes[READ_BYTES];
    ssize_t size = read(stream->read_fd, bytes, sizeof bytes);
    if (size <= 0) {
        return size < 0 && errno == EINTR;
    }
    pthread_mutex_lock(&relay->mutex);
    rumor_tail_add(&relay->tail, bytes, (size_t)size);
    pthread_mutex_unlock(&relay->mutex);
    relay->byte_count += (uint64_t)size;
    if (stream->target_fd == STDERR_FILENO) {
        rumor_display_pass(relay->display, bytes, (size_t)size);
    } else {
        rumor_spout_add(STDOUT_FILENO, bytes, (size_t)size);
    }
    rumor_spout_drain(stream->target_fd);
    return true;
}

static void *run(void *context)
{
    rumor_relay *relay = context;
    const rumor_local_stream *streams = relay->output.streams;
    uint32_t count = relay->output.count;
    struct pollfd watched[2];
    for (uint32_t i = 0; i < count; i++) {
        watched[i] = (struct pollfd){streams[i].read_fd, POLLIN, 0};
    }
    for (uint32_t open = count, last_reads = 0; open > 0 && last_reads < LAST_READS;) {
        bool is_finishing = relay->is_finishing;
        if (poll(watched, count, is_finishing ? 0 : LOOK_MS) == 0 && is_finishing) {
            break;
        }
        last_reads += is_finishing;
        /* Standard error comes last, as a traceback does. */
        for (uint32_t i = count; i-- > 0;) {
            copy_size(streams[i].target_fd, streams[i].read_fd);
            if (watched[i].revents && !pass_on(relay, &streams[i])) {
                watched[i].fd = -1;
                open--;
            }
        }
    }
    relay->is_drained = true;
    return NULL;
}

void rumor_relay_let_go(rumor_relay *relay)
{
    for (uint32_t i = 0; i < relay->output.count; i++) {
        close(relay->output.streams[i].write_fd);
    }
}

static void free_relay(rumor_relay *relay)
{
    for (uint32_t i = 0; i < relay->output.count; i++) {
        close(relay->output.streams[i].read_fd);
    }
    pthread_mutex_destroy(&relay->mutex);
    free(relay);
}

rumor_status rumor_relay_open(rumor_display *display, bool only_stderr, rumor_local_output *output,
                              rumor_relay **out, rumor_error *err)
{
    rumor_relay *relay = *out = calloc(1, sizeof *relay);
    if (!relay) {
        return rumor_fail_memory(err, "a worker's output");
    }
    relay->display = display;
    pthread_mutex_init(&relay->mutex, NULL);
    uint32_t wanted = only_stderr || go_to_one_place() ? 1 : 2;
    rumor_local_output *own = &relay->output;
    while (own->count < wanted && open_stream(own->count == 0 ? STDERR_FILENO : STDOUT_FILENO,
                                              &own->streams[own->count])) {
        own->count++;
    }
    *output = *own;
    rumor_status status = own->count < wanted
                              ? rumor_fail(err, RUMOR_EXHAUSTED, "cannot start a worker: %m")
                              : rumor_thread_start(&relay->thread, "rumor-relay", run, relay, err);
    if (status != RUMOR_OK) {
        rumor_relay_let_go(relay);
        free_relay(relay);
        *out = NULL;
    }
    return status;
}

void rumor_relay_finish(rumor_relay *relay)
{
    relay->is_finishing = true;
}

void rumor_relay_close(rumor_relay *relay)
{
    rumor_relay_finish(relay);
    pthread_join(relay->thread, NULL);
    free_relay(relay);
}

bool rumor_relay_is_drained(const rumor_relay *relay)
{
    return relay->is_drained;
}

uint64_t rumor_relay_count_bytes(const rumor_relay *relay)
{
    return relay->byte_count;
}

void rumor_relay_copy_tail(rumor_relay *relay, rumor_tail *tail)
{
    pthread_mutex_lock(&relay->mutex);
    *tail = relay->tail;
    pthread_mutex_unlock(&relay->mutex);
}
