/* An edge-triggered epoll and an eventfd; see poller.h. */
#include "worker/transport/poller.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { EVENTS_A_TURN = 64 };

struct rumor_poller {
    int epoll;
    int wake_fd; /* each write to it is an edge of its own, so it is never read */
};

rumor_status rumor_poller_create(rumor_poller **out, rumor_error *err)
{
    rumor_poller *poller = *out = malloc(sizeof *poller);
    if (!poller) {
        return rumor_fail_memory(err, "a poller");
    }
    *poller = (rumor_poller){epoll_create1(EPOLL_CLOEXEC), eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    struct epoll_event event = {EPOLLIN | EPOLLET, {.ptr = NULL}};
    if (poller->epoll >= 0 && poller->wake_fd >= 0 &&
        epoll_ctl(poller->epoll, EPOLL_CTL_ADD, poller->wake_fd, &event) == 0) {
        return RUMOR_OK;
    }
    rumor_error_set(err, RUMOR_IO, "cannot set up epoll: %s", strerror(errno));
    rumor_poller_destroy(poller);
    *out = NULL;
    return RUMOR_IO;
}

void rumor_poller_destroy(rumor_poller *poller)
{
    if (poller) {
        close(poller->wake_fd);
        close(poller->epoll);
    }
    free(poller);
}

rumor_status rumor_poller_watch(rumor_poller *poller, int fd, rumor_readiness *readiness,
                                rumor_error *err)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = readiness}};
    if (epoll_ctl(poller->epoll, EPOLL_CTL_ADD, fd, &event) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot watch a connection: %s", strerror(errno));
    }
    return RUMOR_OK;
}

void rumor_poller_forget(rumor_poller *poller, int fd)
{
    epoll_ctl(poller->epoll, EPOLL_CTL_DEL, fd, NULL);
}

static void note(rumor_readiness *readiness, uint32_t events)
{
    bool hung_up = (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    readiness->arrivals += (events & EPOLLIN) != 0;
    readiness->hung_up |= hung_up;
    readiness->readable |= hung_up || (events & EPOLLIN) != 0;
    readiness->writable |= hung_up || (events & EPOLLOUT) != 0;
}

void rumor_poller_sleep(rumor_poller *poller, int64_t limit_us)
{
    /* epoll counts in milliseconds, which is too coarse for looking after a GPU. */
    int64_t limit_ms = (limit_us + 999) / 1000;
    if (limit_us > 0 && limit_us < 1000) {
        struct pollfd any = {.fd = poller->epoll, .events = POLLIN};
        ppoll(&any, 1, &(struct timespec){.tv_nsec = limit_us * 1000}, NULL);
        limit_ms = 0;
    }
    struct epoll_event events[EVENTS_A_TURN];
    int count = epoll_wait(poller->epoll, events, EVENTS_A_TURN, (int)limit_ms);
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr) {
            note(events[i].data.ptr, events[i].events);
        }
    }
}

void rumor_poller_wake(rumor_poller *poller)
{
    eventfd_write(poller->wake_fd, 1);
}
