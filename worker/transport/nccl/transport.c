/* NCCL, which moves device memory and knows nothing of who is alive. An epoch has a communicator of
 * the site and one of the group: joined, warmed up, polled, and aborted at its end. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "worker/transport/nccl/communicator.h"
#include "worker/transport/nccl/environment.h"

_Static_assert(sizeof(ncclUniqueId) == RUMOR_BOOTSTRAP_BYTES, "an id is the bootstrap data");

enum { IDLE_POLL_US = 100 * 1000, MOST_FAILED_STARTS = 3 };
/* The epoch's kernels wait for peers beside the caller's work, and a network needs few blocks. A
 * group's must fill NVLink, and its members begin together. */
enum { EPOCH_BLOCKS = 8, GROUP_BLOCKS = 24 };
enum { OF_EPOCH, OF_GROUP, COMMUNICATORS };

/* Each begins when the one before it is done. */
typedef enum { CLOSED, JOINING, WARMING, JOINING_GROUP, WARMING_GROUP, UP } phase;

typedef struct {
    const rumor_transport_options *options;
    atomic_bool shares_gpu;
    rumor_communicator communicators[COMMUNICATORS];
    phase phase;
    const Rumor__V1__Assignment *assignment;
    const bool *carries;
    rumor_nccl_seat group_seat; /* of size 0 if there is no group */
    rumor_nccl_work deferred;   /* the group's, while the epoch's communicator is launching */

    rumor_operation *warm_up;
    rumor_collective trial;
    double trial_value;

    bool has_met_peers; /* in any epoch */
    unsigned failed_starts;
} nccl_transport;

static rumor_status nccl_create(const rumor_transport_options *options, void **self,
                                rumor_error *err)
{
    RUMOR_TRY(rumor_nccl_check_environment(err));
    nccl_transport *nccl = *self = calloc(1, sizeof *nccl);
    if (!nccl) {
        return rumor_fail_memory(err, "the NCCL transport");
    }
    nccl->options = options;
    return RUMOR_OK;
}

static void nccl_destroy(void *self)
{
    nccl_transport *nccl = self;
    for (size_t i = 0; nccl && i < COMMUNICATORS; i++) {
        rumor_communicator_free(&nccl->communicators[i]);
    }
    free(nccl);
}

static void nccl_share_gpu(void *self)
{
    nccl_transport *nccl = self;
    nccl->shares_gpu = true;
}

static rumor_status nccl_make_id(uint8_t out[RUMOR_BOOTSTRAP_BYTES], rumor_error *err)
{
    ncclUniqueId id;
    RUMOR_TRY(rumor_nccl_check(ncclGetUniqueId(&id), "make a communicator id", err));
    memcpy(out, &id, sizeof id);
    return RUMOR_OK;
}

static bool nccl_gives_up(void *self, rumor_status status, rumor_error *err)
{
    nccl_transport *nccl = self;
    bool is_refusal = status == RUMOR_PRECONDITION;
    if (nccl->has_met_peers || status == RUMOR_UNAVAILABLE ||
        (!is_refusal && ++nccl->failed_starts < MOST_FAILED_STARTS)) {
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

static rumor_nccl_seat seat_in(const rumor_crew *crew, int most_blocks)
{
    rumor_nccl_seat seat = {.size = crew->size,
                            .index = crew->index,
                            .most_blocks = most_blocks,
                            .indices = crew->indices};
    memcpy(&seat.id, crew->bootstrap, sizeof seat.id);
    return seat;
}

static rumor_status nccl_open(void *self, const rumor_transport_epoch *epoch, rumor_error *err)
{
    nccl_transport *nccl = self;
    if (epoch->site->size <= 1) {
        nccl->phase = UP;
        return RUMOR_OK;
    }
    const rumor_nccl_seat seat = seat_in(epoch->site, EPOCH_BLOCKS);
    nccl->group_seat = seat_in(epoch->group, GROUP_BLOCKS);
    if (nccl->shares_gpu) {
        RUMOR_TRY(rumor_nccl_pose_as_own_host(nccl->options->rank, err));
    }
    nccl->assignment = epoch->assignment;
    nccl->carries = epoch->carries;
    nccl->phase = JOINING;
    return rumor_communicator_join(&nccl->communicators[OF_EPOCH], nccl->options, &seat, err);
}

static void nccl_close(void *self)
{
    nccl_transport *nccl = self;
    rumor_communicators_abort(nccl->communicators, COMMUNICATORS);
    free(nccl->warm_up);
    nccl->warm_up = NULL;
    nccl->deferred = (rumor_nccl_work){0};
    nccl->phase = CLOSED;
}

/* All ranks must launch in one order, and a launch takes place some time after it was asked for. */
static void launch(nccl_transport *nccl, const rumor_nccl_work *work)
{
    if (!work->in_group) {
        rumor_communicator_launch(&nccl->communicators[OF_EPOCH], work);
    } else if (rumor_communicator_is_launching(&nccl->communicators[OF_EPOCH])) {
        nccl->deferred = *work;
    } else {
        nccl->deferred = (rumor_nccl_work){0};
        rumor_communicator_launch(&nccl->communicators[OF_GROUP], work);
    }
}

static void nccl_start(void *self, rumor_operation *operations, size_t count)
{
    launch(self, &(rumor_nccl_work){.operations = operations, .count = count});
}

static void nccl_start_collective(void *self, const rumor_collective *collective, bool in_group,
                                  rumor_operation *operations, size_t count)
{
    launch(self, &(rumor_nccl_work){in_group, collective, operations, count});
}

/* NCCL connects a peer at first use, in each direction, and holds both ends up meanwhile. */
static rumor_status warm_up(nccl_transport *nccl, rumor_error *err)
{
    size_t most = 2 * nccl->assignment->n_peers;
    nccl->warm_up = calloc(most + 1, sizeof *nccl->warm_up);
    if (!nccl->warm_up) {
        return rumor_fail_memory(err, "the transfers that warm up NCCL");
    }
    size_t count = 0;
    for (size_t i = 0; i < most; i++) {
        if (nccl->carries[i / 2]) {
            nccl->warm_up[count++] =
                (rumor_operation){.transfer = {.is_send = i % 2 == 0}, .slot = i / 2};
        }
    }
    if (count > 0) {
        nccl_start(nccl, nccl->warm_up, count);
    }
    return RUMOR_OK;
}

static void warm_up_group(nccl_transport *nccl)
{
    nccl->trial = (rumor_collective){
        .reduces = true,
        .parts = {{&nccl->trial_value, 1, sizeof(double), true, RUMOR_SUM_HOST_DOUBLES}},
        .count = 1,
    };
    launch(nccl, &(rumor_nccl_work){.in_group = true, .collective = &nccl->trial});
}

static rumor_status begin_next_phase(nccl_transport *nccl, rumor_error *err)
{
    nccl->phase++;
    if (nccl->phase == WARMING) {
        return warm_up(nccl, err);
    }
    if (nccl->group_seat.size == 0) {
        nccl->phase = UP;
    } else if (nccl->phase == JOINING_GROUP) {
        return rumor_communicator_join(&nccl->communicators[OF_GROUP], nccl->options,
                                       &nccl->group_seat, err);
    } else if (nccl->phase == WARMING_GROUP) {
        warm_up_group(nccl);
    }
    return RUMOR_OK;
}

static bool is_idle(const nccl_transport *nccl)
{
    return nccl->communicators[OF_EPOCH].phase == RUMOR_COMMUNICATOR_IDLE &&
           nccl->communicators[OF_GROUP].phase == RUMOR_COMMUNICATOR_IDLE;
}

static rumor_status nccl_advance(void *self, rumor_transport_report *report, rumor_error *err)
{
    nccl_transport *nccl = self;
    for (size_t i = 0; i < COMMUNICATORS; i++) {
        RUMOR_TRY(rumor_communicator_poll(&nccl->communicators[i], err));
    }
    if (nccl->deferred.collective) {
        rumor_nccl_work work = nccl->deferred;
        launch(nccl, &work);
    }
    while (nccl->phase != UP && is_idle(nccl)) {
        RUMOR_TRY(begin_next_phase(nccl, err));
        nccl->has_met_peers |= nccl->phase == UP;
    }
    report->up = nccl->phase == UP;
    return RUMOR_OK;
}

/* An attendant wakes the transport thread, but NCCL has to be asked. */
static int64_t nccl_longest_sleep_us(void *self)
{
    const nccl_transport *nccl = self;
    for (size_t i = 0; i < COMMUNICATORS; i++) {
        const rumor_communicator *communicator = &nccl->communicators[i];
        if (communicator->phase == RUMOR_COMMUNICATOR_STARTING) {
            return rumor_poll_interval_us(rumor_now_seconds() - communicator->called_at);
        }
    }
    return nccl->phase == CLOSED ? INT64_MAX : IDLE_POLL_US;
}

const rumor_transport rumor_nccl_transport = {
    .name = "NCCL",
    .route = RUMOR__V1__PEER_ROUTE__PEER_ROUTE_NCCL,
    .aborts_look_done = true,
    .moves_device_memory = true,
    .create = nccl_create,
    .destroy = nccl_destroy,
    .open = nccl_open,
    .close = nccl_close,
    .start = nccl_start,
    .advance = nccl_advance,
    .longest_sleep_us = nccl_longest_sleep_us,
    .make_bootstrap = nccl_make_id,
    .gives_up = nccl_gives_up,
    .start_collective = nccl_start_collective,
    .share_gpu = nccl_share_gpu,
};
