/* An epoch's communicators, one of all members and one of the group: joined, warmed up, polled. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "worker/backend/cuda/nccl/communicator.h"
#include "worker/backend/cuda/nccl/environment.h"

_Static_assert(sizeof(ncclUniqueId) == RUMOR_BOOTSTRAP_BYTES, "an id is the bootstrap data");

enum { IDLE_POLL_US = 100 * 1000 };
/* The epoch's kernels wait for peers beside the caller's work, and a network needs few blocks. A
 * group's must fill NVLink, and its members begin together. */
enum { EPOCH_BLOCKS = 8, GROUP_BLOCKS = 24 };
enum { OF_EPOCH, OF_GROUP, COMMUNICATORS };

/* Each begins when the one before it is done. */
typedef enum { CLOSED, JOINING, WARMING, JOINING_GROUP, WARMING_GROUP, UP } stage;

typedef struct {
    rumor_nccl_options options;
    atomic_bool shares_gpu;
    rumor_communicator communicators[COMMUNICATORS];
    stage stage;
    const Rumor__V1__Assignment *assignment;
    rumor_nccl_seat group_seat; /* of size 0 if there is no group */
    rumor_nccl_work deferred;   /* the group's, while the epoch's communicator is launching */

    rumor_operation *warm_up;
    rumor_collective trial;
    double trial_value;
} nccl_transport;

static rumor_status nccl_create(const rumor_nccl_options *options, void **self, rumor_error *err)
{
    RUMOR_TRY(rumor_nccl_check_environment(err));
    nccl_transport *nccl = *self = calloc(1, sizeof *nccl);
    if (!nccl) {
        return rumor_fail_memory(err, "the NCCL transport");
    }
    nccl->options = *options;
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

static rumor_status nccl_prepare(void *self, rumor_error *err)
{
    const nccl_transport *nccl = self;
    return rumor_cuda_adopt_thread(&nccl->options.device, err);
}

static rumor_status nccl_make_id(uint8_t out[RUMOR_BOOTSTRAP_BYTES], rumor_error *err)
{
    ncclUniqueId id;
    RUMOR_TRY(rumor_nccl_check(ncclGetUniqueId(&id), "make a communicator id", err));
    memcpy(out, &id, sizeof id);
    return RUMOR_OK;
}

static rumor_status nccl_open(void *self, const Rumor__V1__Assignment *assignment,
                              const Rumor__V1__Team *group, const uint8_t *group_id,
                              rumor_error *err)
{
    nccl_transport *nccl = self;
    /* A member without peers still joins, unless it is the only one: the others wait for it. */
    if (assignment->members <= 1 && assignment->n_peers == 0) {
        nccl->stage = UP;
        return RUMOR_OK;
    }
    rumor_nccl_seat seat = {.size = assignment->members,
                            .index = assignment->index,
                            .most_blocks = EPOCH_BLOCKS,
                            .peers = assignment->peers};
    if (assignment->bootstrap.len != sizeof seat.id) {
        return rumor_fail(err, RUMOR_INVALID, "epoch %u came with %zu bytes for NCCL's id, not %zu",
                          assignment->epoch, assignment->bootstrap.len, sizeof seat.id);
    }
    memcpy(&seat.id, assignment->bootstrap.data, sizeof seat.id);
    nccl->group_seat = (rumor_nccl_seat){.most_blocks = GROUP_BLOCKS};
    if (group) {
        nccl->group_seat.size = group->size;
        nccl->group_seat.index = group->index;
        memcpy(&nccl->group_seat.id, group_id, sizeof seat.id);
    }
    if (nccl->shares_gpu) {
        RUMOR_TRY(rumor_nccl_pose_as_own_host(nccl->options.rank, err));
    }
    nccl->assignment = assignment;
    nccl->stage = JOINING;
    return rumor_communicator_join(&nccl->communicators[OF_EPOCH], &nccl->options, &seat, err);
}

static void nccl_close(void *self)
{
    nccl_transport *nccl = self;
    rumor_communicators_abort(nccl->communicators, COMMUNICATORS);
    free(nccl->warm_up);
    nccl->warm_up = NULL;
    nccl->deferred = (rumor_nccl_work){0};
    nccl->stage = CLOSED;
}

/* All ranks must launch in one order, and a launch takes place some time after it was asked for. */
static void nccl_start(void *self, const rumor_nccl_work *work)
{
    nccl_transport *nccl = self;
    if (!work->in_group) {
        rumor_communicator_launch(&nccl->communicators[OF_EPOCH], work);
    } else if (rumor_communicator_is_launching(&nccl->communicators[OF_EPOCH])) {
        nccl->deferred = *work;
    } else {
        nccl->deferred = (rumor_nccl_work){0};
        rumor_communicator_launch(&nccl->communicators[OF_GROUP], work);
    }
}

/* NCCL connects a peer at first use, in each direction, and holds both ends up meanwhile. */
static rumor_status warm_up(nccl_transport *nccl, rumor_error *err)
{
    size_t count = 2 * nccl->assignment->n_peers;
    if (count == 0) {
        return RUMOR_OK;
    }
    nccl->warm_up = calloc(count, sizeof *nccl->warm_up);
    if (!nccl->warm_up) {
        return rumor_fail_memory(err, "the transfers that warm up NCCL");
    }
    for (size_t i = 0; i < count; i++) {
        nccl->warm_up[i] = (rumor_operation){.transfer = {.is_send = i % 2 == 0}, .slot = i / 2};
    }
    nccl_start(nccl, &(rumor_nccl_work){.operations = nccl->warm_up, .count = count});
    return RUMOR_OK;
}

static void warm_up_group(nccl_transport *nccl)
{
    nccl->trial = (rumor_collective){
        .reduces = true,
        .parts = {{&nccl->trial_value, 1, sizeof(double), true, RUMOR_SUM_HOST_DOUBLES}},
        .count = 1,
    };
    nccl_start(nccl, &(rumor_nccl_work){.in_group = true, .collective = &nccl->trial});
}

static rumor_status begin_next_stage(nccl_transport *nccl, rumor_error *err)
{
    nccl->stage++;
    if (nccl->stage == WARMING) {
        return warm_up(nccl, err);
    }
    if (nccl->group_seat.size == 0) {
        nccl->stage = UP;
    } else if (nccl->stage == JOINING_GROUP) {
        return rumor_communicator_join(&nccl->communicators[OF_GROUP], &nccl->options,
                                       &nccl->group_seat, err);
    } else if (nccl->stage == WARMING_GROUP) {
        warm_up_group(nccl);
    }
    return RUMOR_OK;
}

static bool is_idle(const nccl_transport *nccl)
{
    return nccl->communicators[OF_EPOCH].phase == RUMOR_COMMUNICATOR_IDLE &&
           nccl->communicators[OF_GROUP].phase == RUMOR_COMMUNICATOR_IDLE;
}

static rumor_status nccl_progress(void *self, bool *up, rumor_error *err)
{
    nccl_transport *nccl = self;
    for (size_t i = 0; i < COMMUNICATORS; i++) {
        RUMOR_TRY(rumor_communicator_poll(&nccl->communicators[i], err));
    }
    if (nccl->deferred.collective) {
        rumor_nccl_work work = nccl->deferred;
        nccl_start(nccl, &work);
    }
    while (nccl->stage != UP && is_idle(nccl)) {
        RUMOR_TRY(begin_next_stage(nccl, err));
    }
    *up = nccl->stage == UP;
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
    return nccl->stage == CLOSED ? INT64_MAX : IDLE_POLL_US;
}

const rumor_nccl rumor_nccl_transport = {
    .create = nccl_create,
    .destroy = nccl_destroy,
    .share_gpu = nccl_share_gpu,
    .prepare = nccl_prepare,
    .make_id = nccl_make_id,
    .open = nccl_open,
    .close = nccl_close,
    .start = nccl_start,
    .progress = nccl_progress,
    .longest_sleep_us = nccl_longest_sleep_us,
};
