// Carries frames between two TAP devices, each a fixed time late. Not every kernel has netem.
//   delay_line FD FD MICROSECONDS
// It ends with its parent.

#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { FRAME_BYTES = 9100, FRAMES = 4096, NANOSECONDS = 1000000000 };

struct frame {
    int64_t due;
    int to;
    size_t size;
    char bytes[FRAME_BYTES];
};

// All wait equally long, so one queue serves both directions.
static struct frame frames[FRAMES];
static size_t first, count;

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * NANOSECONDS + time.tv_nsec;
}

static void take_in(int from, int to, int64_t delay)
{
    for (; count < FRAMES; count++) {
        struct frame *frame = &frames[(first + count) % FRAMES];
        ssize_t size = read(from, frame->bytes, FRAME_BYTES);
        if (size <= 0) {
            return;
        }
        frame->due = now() + delay;
        frame->to = to;
        frame->size = (size_t)size;
    }
}

static void hand_on(void)
{
    for (; count && frames[first].due <= now(); first = (first + 1) % FRAMES, count--) {
        if (write(frames[first].to, frames[first].bytes, frames[first].size) < 0) {
            continue; // The device is down, and the frame is lost as it would be on a cable.
        }
    }
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: delay_line FD FD MICROSECONDS\n");
        return 2;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct pollfd ends[] = {{.fd = (int)strtol(argv[1], NULL, 10), .events = POLLIN},
                            {.fd = (int)strtol(argv[2], NULL, 10), .events = POLLIN}};
    int64_t delay = 1000 * strtoll(argv[3], NULL, 10);
    while (!((ends[0].revents | ends[1].revents) & (POLLERR | POLLNVAL))) {
        take_in(ends[0].fd, ends[1].fd, delay);
        take_in(ends[1].fd, ends[0].fd, delay);
        hand_on();
        int64_t left = count ? frames[first].due - now() : NANOSECONDS;
        left = left < 0 ? 0 : left;
        struct timespec wait = {.tv_sec = left / NANOSECONDS, .tv_nsec = left % NANOSECONDS};
        ppoll(ends, count < FRAMES ? 2 : 0, &wait, NULL);
    }
    return 0;
}
