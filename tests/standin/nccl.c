/* The life of the stand-in's communicators: joining, groups, launches and aborts.
 *
 * As in NCCL, NCCL_HOSTID is read once, and NCCL_LAUNCH_ORDER_IMPLICIT=1 runs one kernel at a time,
 * so that ranks which launch in different orders hang. $RUMOR_STANDIN_NCCL_VERSION changes the
 * version, and with $RUMOR_STANDIN_NCCL_FAULT each join fails for that reason. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "tests/standin/communicator.h"

enum { MAX_COMMS = 2, POLLS_TO_LAUNCH = 2 };

typedef struct {
    standin_task task;
    ncclComm_t comm;
    int number;
} kernel;

static struct standin_comm comms[MAX_COMMS];
static const char *last_error = "";
static _Thread_local struct {
    bool is_open, aborts;
    ncclComm_t comm;
} group;

static int64_t read_number(const char *variable, int64_t otherwise)
{
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : otherwise;
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = (int)read_number("RUMOR_STANDIN_NCCL_VERSION", rumor_standin.version);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    if (result == ncclSystemError) {
        return "unhandled system error";
    }
    return result == ncclInvalidUsage ? "invalid usage" : "remote process exited";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    standin_fabric_create(id);
    return ncclSuccess;
}

ncclResult_t standin_leave_nccl(ncclResult_t result)
{
    standin_leave(cudaSuccess);
    return result;
}

static ncclComm_t other_than(ncclComm_t comm)
{
    return comm == comms ? comms + 1 : comms;
}

static bool is_in_progress(ncclComm_t comm)
{
    return comm->is_open && !comm->is_aborted && comm->state == ncclInProgress;
}

static standin_member describe_member(int most_blocks)
{
    static standin_member member;
    standin_gpu gpu = standin_current_gpu();
    if (!*member.host_id) {
        const char *chosen = getenv("NCCL_HOSTID");
        snprintf(member.host_id, sizeof member.host_id, "%s", chosen ? chosen : gpu.host);
    }
    snprintf(member.gpu, sizeof member.gpu, "%s %d", gpu.host, gpu.index);
    ncclGetVersion(&member.version);
    member.most_blocks = most_blocks;
    member.machine = rumor_standin.machine;
    member.network = rumor_standin.network;
    return member;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    standin_enter();
    ncclComm_t comm = comms->is_open ? comms + 1 : comms;
    REQUIRE(!config->blocking, "a communicator is non-blocking, or it cannot be aborted");
    REQUIRE(config->maxCTAs > 0 && config->maxCTAs < 32, "a kernel that waits holds under 32 SMs");
    REQUIRE(!comm->is_open, "an epoch's communicators are aborted before the next are made");
    REQUIRE(!is_in_progress(other_than(comm)), "communicators join one after the other");
    REQUIRE(rank >= 0 && rank < size && size <= STANDIN_MAX_RANKS, "the rank is a member");
    standin_member member = describe_member(config->maxCTAs);
    *comm = (struct standin_comm){
        .is_open = true,
        .fabric = standin_fabric_join(&id, rank, &member),
        .rank = rank,
        .size = size,
        .ordinal = standin_ordinal(),
        .most_blocks = config->maxCTAs,
        .caller = pthread_self(),
        .state = ncclInProgress,
    };
    if (comm == comms) {
        rumor_standin.connections = 0;
    }
    *out = comm;
    return standin_leave_nccl(ncclInProgress);
}

static bool run_kernel(standin_task *task)
{
    const kernel *self = (const kernel *)task;
    ncclComm_t comm = self->comm;
    if (comm->kernel != self->number) {
        return true; /* aborted */
    }
    int other = other_than(comm)->kernel;
    bool is_behind = other != 0 && other < self->number;
    if ((is_behind && read_number("NCCL_LAUNCH_ORDER_IMPLICIT", 0)) || !standin_run_calls(comm)) {
        return false;
    }
    standin_forget_calls(comm);
    return true;
}

static void launch(ncclComm_t comm)
{
    kernel *launched = standin_alloc(sizeof *launched);
    comm->kernel = ++rumor_standin.launches;
    *launched = (kernel){{.run = run_kernel}, comm, comm->kernel};
    comm->state = ncclSuccess;
    standin_set_launching(comm->stream, false);
    standin_enqueue(comm->stream, &launched->task);
}

static ncclResult_t go_on_joining(ncclComm_t comm)
{
    const char *fault = getenv("RUMOR_STANDIN_NCCL_FAULT");
    ncclResult_t state =
        comm->fabric ? standin_fabric_state(comm->fabric, comm->rank, comm->size, &last_error)
                     : ncclRemoteError;
    if (fault && state == ncclSuccess) {
        last_error = fault;
        return ncclSystemError;
    }
    return state;
}

/* For the two calls that no wait for the whole device holds up. */
static void enter_unhindered(ncclComm_t comm)
{
    standin_enter_unhindered();
    REQUIRE(comm && comm->is_open && !comm->is_aborted, "an aborted communicator is not used");
    REQUIRE(!comm->grouping, "one thread at a time uses a communicator, and ends its group first");
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    enter_unhindered(comm);
    if (rumor_standin.reports_error) {
        comm->state = ncclRemoteError;
    } else if (comm->state == ncclInProgress && comm->polls_to_launch == 0) {
        comm->state = go_on_joining(comm);
    } else if (comm->state == ncclInProgress && --comm->polls_to_launch == 0) {
        launch(comm);
    }
    *state = comm->state;
    return standin_leave_nccl(ncclSuccess);
}

static void delay_abort(void)
{
    rumor_standin.aborts_begun++;
    int64_t end_ms = rumor_now_ms() + read_number("RUMOR_STANDIN_ABORT_MS", 0);
    while (rumor_standin.holds_abort || rumor_now_ms() < end_ms) {
        usleep(1000);
    }
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    REQUIRE(group.is_open && !group.comm, "an abort is in a group of aborts");
    if (!group.aborts) {
        delay_abort();
    }
    group.aborts = true;
    enter_unhindered(comm);
    ncclComm_t other = other_than(comm);
    REQUIRE(!is_in_progress(other) || !pthread_equal(other->caller, pthread_self()),
            "a thread has one unfinished call at a time");
    REQUIRE(!is_in_progress(comm) || other->kernel == 0,
            "an abort waits for a launch, so a kernel that could hold that up is aborted first");
    if (comm->stream) {
        standin_set_launching(comm->stream, false);
    }
    standin_forget_calls(comm);
    comm->is_aborted = true;
    return standin_leave_nccl(ncclSuccess);
}

static void free_aborted(void)
{
    for (ncclComm_t comm = comms; comm < comms + MAX_COMMS; comm++) {
        REQUIRE(!comm->is_open || comm->is_aborted, "all communicators are aborted in one group");
        if (comm->is_open && comm->fabric) {
            standin_fabric_leave(comm->fabric);
        }
        comm->is_open = false;
    }
    last_error = "";
}

ncclResult_t ncclGroupStart(void)
{
    REQUIRE(!group.is_open, "groups are not nested");
    group.is_open = true;
    group.aborts = false;
    group.comm = NULL;
    return ncclSuccess;
}

void standin_enter_group(ncclComm_t comm, cudaStream_t stream)
{
    standin_enter();
    REQUIRE(comm && comm->is_open && !comm->is_aborted, "an aborted communicator is not used");
    REQUIRE(group.is_open && !group.aborts, "calls that may wait for each other go in one group");
    REQUIRE(group.comm ? group.comm == comm : !comm->grouping, "a group has one communicator");
    REQUIRE(comm->state == ncclSuccess, "a communicator is polled until ready before each use");
    REQUIRE(comm->kernel == 0, "a communicator has one group in flight at a time");
    REQUIRE(stream, "NCCL's kernels stay off the default stream");
    REQUIRE(standin_stream_ordinal(stream) == comm->ordinal, "the stream is on the rank's GPU");
    ncclComm_t other = other_than(comm);
    REQUIRE(
        !is_in_progress(other) && !other->grouping,
        "a launch has taken place before the next is asked for, or their order is left to luck");
    group.comm = comm;
    comm->grouping = true;
    comm->caller = pthread_self();
    comm->stream = stream;
}

ncclResult_t ncclGroupEnd(void)
{
    REQUIRE(group.is_open, "a group is started before it is ended");
    group.is_open = false;
    standin_enter_unhindered();
    if (group.aborts) {
        free_aborted();
    }
    ncclComm_t comm = group.comm;
    if (!comm) {
        return standin_leave_nccl(ncclSuccess);
    }
    comm->grouping = false;
    comm->state = ncclInProgress;
    comm->polls_to_launch = POLLS_TO_LAUNCH;
    standin_set_launching(comm->stream, true);
    return standin_leave_nccl(ncclInProgress);
}
