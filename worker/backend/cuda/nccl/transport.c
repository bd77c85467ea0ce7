/* The GPU's transport: one NCCL communicator an epoch, joined, warmed up and polled. */
#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/backend/cuda/nccl/communicator.h"
#include "worker/backend/cuda/nccl/environment.h"

enum { IDLE_POLL_US = 100 * 1000 };

typedef enum { JOINING, WARMING, UP } stage;

typedef struct {
    const rumor_link_options *options;
    rumor_communicator communicator;
    int wake_fd;
    atomic_bool shares_gpu;
    stage stage;
    rumor_operation *warm_up;
    double busy_since; /* 0 while idle */
} nccl_transport;

static rumor_status nccl_create(const rumor_link_options *options, void **self, rumor_error *err)
{
    RUMOR_TRY(rumor_nccl_check_environment(err));
    nccl_transport *nccl = *self = malloc(sizeof *nccl);
    if (!nccl) {
        return rumor_fail_memory(err, "the NCCL transport");
    }
    *nccl = (nccl_transport){.options = options, .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    nccl->communicator = (rumor_communicator){.device = options->device, .wake_fd = nccl->wake_fd};
    if (nccl->wake_fd < 0) {
        return rumor_fail(err, RUMOR_IO, "cannot create an eventfd: %s", strerror(errno));
    }
    return RUMOR_OK;
}

static void nccl_destroy(void *self)
{
    nccl_transport *nccl = self;
    if (nccl) {
        rumor_communicator_free(&nccl->communicator);
        close(nccl->wake_fd);
        free(nccl);
    }
}

static void nccl_share_gpu(void *self)
{
    nccl_transport *nccl = self;
    nccl->shares_gpu = true;
}

static rumor_status nccl_prepare(void *self, bool makes_bootstrap, rumor_link_state *state,
                                 rumor_error *err)
{
    const nccl_transport *nccl = self;
    /* NCCL finds its own ways. The address only tells people where the worker is. */
    snprintf(state->address, sizeof state->address, "%s", nccl->options->advertise);
    RUMOR_TRY(rumor_cuda_select(&nccl->options->device, err));
    return makes_bootstrap ? rumor_communicator_make_id(state, err) : RUMOR_OK;
}

static rumor_status nccl_open(void *self, const Rumor__V1__Assignment *assignment, rumor_error *err)
{
    nccl_transport *nccl = self;
    /* A member without peers still joins, unless it is the only one: the others wait for it. */
    if (assignment->members <= 1 && assignment->n_peers == 0) {
        nccl->stage = UP;
        return RUMOR_OK;
    }
    if (nccl->shares_gpu) {
        RUMOR_TRY(rumor_nccl_pose_as_own_host(nccl->options->rank, err));
    }
    nccl->stage = JOINING;
    nccl->busy_since = rumor_now_seconds();
    return rumor_communicator_join(&nccl->communicator, assignment, err);
}

static void nccl_close(void *self)
{
    nccl_transport *nccl = self;
    rumor_communicator_abort(&nccl->communicator);
    free(nccl->warm_up);
    nccl->warm_up = NULL;
    nccl->busy_since = 0;
}

static rumor_status nccl_start_collective(void *self, const rumor_collective *collective,
                                          rumor_operation *operations, size_t count,
                                          rumor_error *err)
{
    nccl_transport *nccl = self;
    nccl->busy_since = rumor_now_seconds();
    return rumor_communicator_launch(&nccl->communicator, collective, operations, count, err);
}

static rumor_status nccl_start(void *self, rumor_operation *operations, size_t count,
                               rumor_error *err)
{
    return nccl_start_collective(self, NULL, operations, count, err);
}

/* NCCL connects a peer at first use, in each direction, and holds both ends up meanwhile. */
static rumor_status warm_up(nccl_transport *nccl, rumor_error *err)
{
    size_t count = 2 * nccl->communicator.assignment->n_peers;
    if (count == 0) {
        nccl->stage = UP;
        return RUMOR_OK;
    }
    nccl->warm_up = calloc(count, sizeof *nccl->warm_up);
    if (!nccl->warm_up) {
        return rumor_fail_memory(err, "the transfers that warm up NCCL");
    }
    for (size_t i = 0; i < count; i++) {
        nccl->warm_up[i] = (rumor_operation){.transfer = {.is_send = i % 2 == 0}, .slot = i / 2};
    }
    nccl->stage = WARMING;
    return nccl_start(nccl, nccl->warm_up, count, err);
}

/* NCCL does not say which peer failed, so it is known only where there is one other member. */
static int32_t only_peer(const Rumor__V1__Assignment *assignment)
{
    bool is_pair = assignment->members == 2 && assignment->n_peers == 1;
    return is_pair ? (int32_t)assignment->peers[0]->rank : RUMOR_NO_RANK;
}

static rumor_status advance(nccl_transport *nccl, rumor_error *err)
{
    bool idle = false;
    RUMOR_TRY(rumor_communicator_poll(&nccl->communicator, &idle, err));
    if (!idle) {
        return RUMOR_OK;
    }
    nccl->busy_since = 0;
    if (nccl->stage == JOINING) {
        return warm_up(nccl, err);
    }
    nccl->stage = UP;
    return RUMOR_OK;
}

static rumor_status nccl_progress(void *self, rumor_transport_report *report, rumor_error *err)
{
    nccl_transport *nccl = self;
    if (nccl->communicator.comm) {
        report->peer = only_peer(nccl->communicator.assignment);
        RUMOR_TRY(advance(nccl, err));
    }
    report->up = nccl->stage == UP;
    return RUMOR_OK;
}

static void nccl_sleep(void *self, int64_t limit_us)
{
    const nccl_transport *nccl = self;
    if (nccl->busy_since != 0) {
        int64_t interval_us = rumor_poll_interval_us(rumor_now_seconds() - nccl->busy_since);
        limit_us = RUMOR_MIN(limit_us, interval_us);
    } else if (nccl->communicator.comm) {
        limit_us = RUMOR_MIN(limit_us, IDLE_POLL_US);
    }
    struct pollfd woken = {.fd = nccl->wake_fd, .events = POLLIN};
    const struct timespec limit = {limit_us / 1000000, limit_us % 1000000 * 1000};
    if (ppoll(&woken, 1, &limit, NULL) > 0) {
        eventfd_t ignored = 0;
        eventfd_read(nccl->wake_fd, &ignored);
    }
}

static void nccl_wake(void *self)
{
    const nccl_transport *nccl = self;
    eventfd_write(nccl->wake_fd, 1);
}

const rumor_transport rumor_nccl_transport = {
    .aborts_look_done = true,
    .create = nccl_create,
    .destroy = nccl_destroy,
    .share_gpu = nccl_share_gpu,
    .prepare = nccl_prepare,
    .open = nccl_open,
    .halt = nccl_close,
    .close = nccl_close,
    .start = nccl_start,
    .start_collective = nccl_start_collective,
    .progress = nccl_progress,
    .sleep = nccl_sleep,
    .wake = nccl_wake,
};
