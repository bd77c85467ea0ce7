/* The GPU's transport: NCCL for the data, and beside it the CPU's transport for signals. Those
 * connections also tell when a peer is dead or cut off, which NCCL may never do. */
#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/link/nccl.h"
#include "worker/link/spread.h"

enum {
    /* A dying process closes its sockets one after the other, and NCCL's may come first. */
    BLAME_MS = 100,
    MOST_FAILED_STARTS = 3,
};

typedef enum { CONNECTING, SPREADING_ID, STARTING, UP } stage;

typedef struct {
    const rumor_link_options *options;
    const rumor_nccl *nccl;
    void *nccl_state, *tcp_state;

    const rumor_roster *roster;
    stage stage;
    rumor_spread group_id;
    int64_t start_deadline_ms;

    bool has_met_peers; /* in any epoch */
    unsigned failed_starts;
} gpu_transport;

static const rumor_transport *const tcp = &rumor_tcp_transport;

static rumor_status gpu_create(const rumor_link_options *options, void **self, rumor_error *err)
{
    gpu_transport *gpu = *self = calloc(1, sizeof *gpu);
    if (!gpu) {
        return rumor_fail_memory(err, "the GPU's transport");
    }
    gpu->options = options;
    gpu->nccl = rumor_cuda_table(RUMOR_NCCL_TRANSPORT_SYMBOL);
    if (!gpu->nccl) {
        return rumor_fail(err, RUMOR_DEVICE, "the CUDA backend has no NCCL transport");
    }
    RUMOR_TRY(tcp->create(options, &gpu->tcp_state, err));
    const rumor_nccl_options nccl = {options->device, options->rank, tcp->wake, gpu->tcp_state};
    return gpu->nccl->create(&nccl, &gpu->nccl_state, err);
}

static void gpu_destroy(void *self)
{
    gpu_transport *gpu = self;
    if (gpu && gpu->nccl) {
        gpu->nccl->destroy(gpu->nccl_state);
        tcp->destroy(gpu->tcp_state);
    }
    free(gpu);
}

static void gpu_share(void *self)
{
    const gpu_transport *gpu = self;
    gpu->nccl->share_gpu(gpu->nccl_state);
}

/* Whether a failure to start, for which no peer is to blame, shows that NCCL will never work here.
 * If so, the error gets what may help. */
static bool judge_start(gpu_transport *gpu, rumor_status status, rumor_error *err)
{
    bool is_refusal = status == RUMOR_PRECONDITION;
    if (gpu->has_met_peers || status == RUMOR_UNAVAILABLE ||
        (!is_refusal && ++gpu->failed_starts < MOST_FAILED_STARTS)) {
        return false;
    }
    const rumor_error cause = *err;
    rumor_error_set(err, status, "%.700s; %s", cause.message,
                    is_refusal ? "all workers need one version of NCCL, and one that shares a GPU "
                                 "must join the job before it uses NCCL for anything else"
                               : "this keeps happening, so check NCCL_SOCKET_IFNAME, firewalls, "
                                 "/dev/shm and the GPU's memory; NCCL_DEBUG=WARN says more");
    return true;
}

static rumor_status gpu_prepare(void *self, bool makes_bootstrap, rumor_link_state *state,
                                rumor_error *err)
{
    gpu_transport *gpu = self;
    RUMOR_TRY(tcp->prepare(gpu->tcp_state, false, state, err));
    rumor_status status = gpu->nccl->prepare(gpu->nccl_state, err);
    if (status == RUMOR_OK && makes_bootstrap) {
        status = gpu->nccl->make_id(state->bootstrap, err);
        state->bootstrap_size = sizeof state->bootstrap;
    }
    state->is_hopeless = status != RUMOR_OK && judge_start(gpu, status, err);
    return status;
}

static rumor_status gpu_open(void *self, const rumor_roster *roster, rumor_error *err)
{
    gpu_transport *gpu = self;
    gpu->roster = roster;
    gpu->stage = CONNECTING;
    return tcp->open(gpu->tcp_state, roster, err);
}

static void gpu_halt(void *self)
{
    gpu_transport *gpu = self;
    tcp->halt(gpu->tcp_state);
    gpu->nccl->close(gpu->nccl_state);
}

/* Peers hear of it first, since an abort can take seconds. */
static void gpu_close(void *self)
{
    gpu_transport *gpu = self;
    tcp->close(gpu->tcp_state);
    gpu->nccl->close(gpu->nccl_state);
}

static rumor_status gpu_start_collective(void *self, const rumor_collective *collective,
                                         bool in_group, rumor_operation *operations, size_t count,
                                         rumor_error *err)
{
    (void)err;
    gpu_transport *gpu = self;
    gpu->nccl->start(gpu->nccl_state, &(rumor_nccl_work){in_group, collective, operations, count});
    return RUMOR_OK;
}

static rumor_status gpu_start(void *self, rumor_operation *operations, size_t count,
                              rumor_error *err)
{
    return gpu_start_collective(self, NULL, false, operations, count, err);
}

static rumor_status gpu_signal(void *self, rumor_operation *operations, size_t count,
                               rumor_error *err)
{
    gpu_transport *gpu = self;
    return tcp->start(gpu->tcp_state, operations, count, err);
}

/* The group's first member makes the id of its communicator, and the others add zeros to it. */
static rumor_status begin_start(gpu_transport *gpu, rumor_error *err)
{
    const Rumor__V1__Team *group = gpu->roster->group;
    gpu->stage = SPREADING_ID;
    gpu->start_deadline_ms = rumor_now_ms() + gpu->options->nccl_timeout_ms;
    gpu->group_id = (rumor_spread){.roster = gpu->roster,
                                   .signal = gpu_signal,
                                   .transport_state = gpu,
                                   .bytes = RUMOR_BOOTSTRAP_BYTES,
                                   .done = !group};
    return group && group->index == 0 ? gpu->nccl->make_id(gpu->group_id.value, err) : RUMOR_OK;
}

static rumor_status advance_nccl(gpu_transport *gpu, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = gpu->roster->assignment;
    if (gpu->stage == CONNECTING) {
        RUMOR_TRY(begin_start(gpu, err));
    }
    bool moved = false;
    RUMOR_TRY(rumor_spread_advance(&gpu->group_id, &moved, err));
    if (moved) {
        tcp->wake(gpu->tcp_state);
    }
    if (gpu->stage == SPREADING_ID && gpu->group_id.done) {
        gpu->stage = STARTING;
        RUMOR_TRY(gpu->nccl->open(gpu->nccl_state, assignment, gpu->roster->group,
                                  gpu->group_id.value, err));
    }
    bool up = false;
    if (gpu->stage != SPREADING_ID) {
        RUMOR_TRY(gpu->nccl->progress(gpu->nccl_state, &up, err));
    }
    if (up) {
        gpu->stage = UP;
        gpu->has_met_peers |= assignment->members > 1;
    } else if (rumor_now_ms() >= gpu->start_deadline_ms) {
        return rumor_fail(err, RUMOR_TIMEOUT, "NCCL did not connect the epoch's %u members in %g s",
                          assignment->members, (double)gpu->options->nccl_timeout_ms / 1e3);
    }
    return RUMOR_OK;
}

/* NCCL does not say which peer failed. A connection that fails too replaces its error. */
static rumor_status await_culprit(gpu_transport *gpu, rumor_transport_report *report,
                                  rumor_error *err)
{
    int64_t deadline_ms = rumor_now_ms() + BLAME_MS;
    rumor_status status = RUMOR_OK;
    for (int64_t left_ms = BLAME_MS; left_ms > 0 && status == RUMOR_OK;
         left_ms = deadline_ms - rumor_now_ms()) {
        tcp->sleep(gpu->tcp_state, left_ms * 1000);
        status = tcp->progress(gpu->tcp_state, report, err);
    }
    return status;
}

static rumor_status gpu_progress(void *self, rumor_transport_report *report, rumor_error *err)
{
    gpu_transport *gpu = self;
    RUMOR_TRY(tcp->progress(gpu->tcp_state, report, err));
    if (!report->up) {
        return RUMOR_OK;
    }
    rumor_status status = advance_nccl(gpu, err);
    if (status != RUMOR_OK && status != RUMOR_PRECONDITION) {
        RUMOR_TRY(await_culprit(gpu, report, err));
    }
    const Rumor__V1__Assignment *assignment = gpu->roster->assignment;
    report->up = gpu->stage == UP;
    report->is_starting = !report->up;
    report->is_hopeless = status != RUMOR_OK && !report->up && judge_start(gpu, status, err);
    if (report->up && assignment->members == 2 && assignment->n_peers == 1) {
        report->peer = (int32_t)assignment->peers[0]->rank;
    }
    return status;
}

static void gpu_sleep(void *self, int64_t limit_us)
{
    gpu_transport *gpu = self;
    int64_t longest_us = gpu->nccl->longest_sleep_us(gpu->nccl_state);
    tcp->sleep(gpu->tcp_state, RUMOR_MIN(limit_us, longest_us));
}

static void gpu_wake(void *self)
{
    const gpu_transport *gpu = self;
    tcp->wake(gpu->tcp_state);
}

const rumor_transport rumor_gpu_transport = {
    .aborts_look_done = true,
    .create = gpu_create,
    .destroy = gpu_destroy,
    .share_gpu = gpu_share,
    .prepare = gpu_prepare,
    .open = gpu_open,
    .halt = gpu_halt,
    .close = gpu_close,
    .start = gpu_start,
    .start_collective = gpu_start_collective,
    .signal = gpu_signal,
    .progress = gpu_progress,
    .sleep = gpu_sleep,
    .wake = gpu_wake,
};
