/* The stand-in's communicator, groups and collectives. */
#include <math.h>
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "tests/standin/fabric.h"
#include "tests/standin/gpu.h"

enum { MAX_MESSAGES = 1024, MAX_REDUCTIONS = 16, POLLS_TO_LAUNCH = 2 };
typedef enum { TRANSFER, REDUCE, GATHER } call_kind;

/* Every rank sends its addend to every other, and each sums them in rank order. */
typedef struct {
    void *to;
    char *addends;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t operation;
} reduction;

struct standin_comm {
    standin_fabric *fabric;
    int rank, size;
    pthread_t owner;
    ncclResult_t state;
    bool connected[2][STANDIN_MAX_RANKS];

    /* One group, from its start until its kernel ends. */
    bool grouping, running;
    int polls_to_launch;
    cudaStream_t stream;
    standin_message messages[MAX_MESSAGES];
    size_t message_count;
    reduction reductions[MAX_REDUCTIONS];
    size_t reduction_count;
};

static ncclComm_t current;

ncclResult_t ncclGetVersion(int *version)
{
    *version = rumor_standin.version;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclInvalidUsage ? "invalid usage" : "remote process exited";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return current && current->state == ncclInvalidUsage ? "two ranks on one GPU" : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    standin_fabric_create(id);
    return ncclSuccess;
}

static void enter(ncclComm_t comm)
{
    standin_enter_unhindered();
    REQUIRE(comm && comm == current, "an aborted communicator is not used");
    REQUIRE(pthread_equal(comm->owner, pthread_self()), "one thread makes every NCCL call");
}

static ncclResult_t leave(ncclResult_t result)
{
    standin_leave(cudaSuccess);
    return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    standin_enter();
    REQUIRE(!config->blocking, "a communicator is non-blocking, or it cannot be aborted");
    REQUIRE(!current, "the previous communicator is aborted before the next is made");
    REQUIRE(rank >= 0 && rank < size && size <= STANDIN_MAX_RANKS, "the rank is a member");
    *out = current = standin_alloc(sizeof *current);
    current->fabric = standin_fabric_join(&id, rank);
    current->rank = rank;
    current->size = size;
    current->owner = pthread_self();
    current->state = ncclInProgress;
    rumor_standin.connections = 0;
    return leave(ncclInProgress);
}

static size_t size_of(ncclDataType_t type)
{
    static const size_t sizes[] = {[ncclUint8] = 1, [ncclFloat32] = 4, [ncclFloat64] = 8};
    return sizes[type];
}

static void fold(const reduction *job, int size)
{
    for (size_t i = 0; i < job->count; i++) {
        double result = job->operation == ncclSum ? 0 : NAN;
        for (size_t at = i; at < job->count * (size_t)size; at += job->count) {
            double value = job->type == ncclFloat32 ? ((const float *)job->addends)[at]
                                                    : ((const double *)job->addends)[at];
            result = job->operation == ncclSum ? result + value : fmax(result, value);
        }
        if (job->type == ncclFloat32) {
            ((float *)job->to)[i] = (float)result;
        } else {
            ((double *)job->to)[i] = result;
        }
    }
}

static void end_group(ncclComm_t comm)
{
    while (comm->reduction_count > 0) {
        free(comm->reductions[--comm->reduction_count].addends);
    }
    comm->message_count = 0;
    comm->running = false;
}

static bool run_group(standin_task *task)
{
    (void)task;
    ncclComm_t comm = current;
    if (!comm || !comm->running) {
        return true; /* aborted */
    }
    if (!standin_fabric_move(comm->fabric, comm->rank, comm->messages, comm->message_count)) {
        return false;
    }
    for (size_t i = 0; i < comm->reduction_count; i++) {
        const reduction *job = &comm->reductions[i];
        size_t bytes = job->count * size_of(job->type);
        memcpy(job->addends + (size_t)comm->rank * bytes, job->to, bytes);
        fold(job, comm->size);
    }
    end_group(comm);
    return true;
}

static void launch(ncclComm_t comm)
{
    standin_task *kernel = standin_alloc(sizeof *kernel);
    kernel->run = run_group;
    comm->running = true;
    comm->state = ncclSuccess;
    standin_set_launching(comm->stream, false);
    standin_enqueue(comm->stream, kernel);
    rumor_standin.launches++;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    enter(comm);
    if (rumor_standin.reports_error) {
        comm->state = ncclRemoteError;
    } else if (comm->state == ncclInProgress && comm->polls_to_launch == 0) {
        comm->state =
            comm->fabric ? standin_fabric_state(comm->fabric, comm->size) : ncclSystemError;
    } else if (comm->state == ncclInProgress && --comm->polls_to_launch == 0) {
        launch(comm);
    }
    *state = comm->state;
    return leave(ncclSuccess);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    rumor_standin.aborts_begun++;
    const char *delay_ms = getenv("RUMOR_STANDIN_ABORT_MS");
    int64_t end_ms = rumor_now_ms() + (delay_ms ? strtol(delay_ms, NULL, 10) : 0);
    while (rumor_standin.holds_abort || rumor_now_ms() < end_ms) {
        usleep(1000);
    }
    enter(comm);
    REQUIRE(!comm->grouping, "a group is ended before an abort");
    if (comm->stream) {
        standin_set_launching(comm->stream, false);
    }
    end_group(comm);
    if (comm->fabric) {
        standin_fabric_leave(comm->fabric);
    }
    free(comm);
    current = NULL;
    return leave(ncclSuccess);
}

ncclResult_t ncclGroupStart(void)
{
    enter(current);
    REQUIRE(current->state == ncclSuccess, "a communicator is polled until ready before each use");
    REQUIRE(!current->grouping && !current->running, "one group is in flight at a time");
    current->grouping = true;
    return leave(ncclSuccess);
}

ncclResult_t ncclGroupEnd(void)
{
    enter(current);
    REQUIRE(current->grouping, "a group is started before it is ended");
    current->grouping = false;
    if (current->message_count > 0) {
        current->state = ncclInProgress;
        current->polls_to_launch = POLLS_TO_LAUNCH;
        standin_set_launching(current->stream, true);
    }
    return leave(current->state);
}

static void add_message(ncclComm_t comm, cudaStream_t stream, call_kind kind, ncclDataType_t type,
                        size_t count, int peer, bool is_send, char *data)
{
    REQUIRE(comm->grouping, "calls that may wait for each other go in one group");
    REQUIRE(stream, "NCCL's kernels stay off the default stream");
    REQUIRE(peer >= 0 && peer < comm->size && peer != comm->rank, "the peer is another member");
    REQUIRE(comm->message_count < MAX_MESSAGES, "a group fits the stand-in");
    comm->stream = stream;
    comm->messages[comm->message_count++] = (standin_message){
        .peer = peer,
        .is_send = is_send,
        .shape = (uint64_t)count << 8 | (unsigned)kind << 4 | (unsigned)type,
        .data = data,
        .bytes = count * size_of(type),
    };
}

static ncclResult_t transfer(const void *data, size_t count, ncclDataType_t type, int peer,
                             bool is_send, ncclComm_t comm, cudaStream_t stream)
{
    enter(comm);
    REQUIRE(count > 0, "an empty transfer would not wait for its peer");
    add_message(comm, stream, TRANSFER, type, count, peer, is_send,
                standin_resolve(data, count * size_of(type)));
    rumor_standin.connections += !comm->connected[is_send][peer];
    comm->connected[is_send][peer] = true;
    return leave(ncclSuccess);
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return transfer(data, count, type, peer, true, comm, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return transfer(data, count, type, peer, false, comm, stream);
}

/* Send `own` to everyone, and receive rank i's as the i-th piece of `all`. */
static ncclResult_t share(ncclComm_t comm, cudaStream_t stream, call_kind kind, ncclDataType_t type,
                          size_t count, char *own, char *all)
{
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer != comm->rank) {
            add_message(comm, stream, kind, type, count, peer, true, own);
            add_message(comm, stream, kind, type, count, peer, false,
                        all + (size_t)peer * count * size_of(type));
        }
    }
    rumor_standin.collectives++;
    return leave(ncclSuccess);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream)
{
    enter(comm);
    REQUIRE(from == to && type != ncclUint8 && comm->reduction_count < MAX_REDUCTIONS,
            "the stand-in reduces a few buffers of real numbers, in place");
    size_t bytes = count * size_of(type);
    reduction *job = &comm->reductions[comm->reduction_count++];
    *job = (reduction){standin_resolve(to, bytes), standin_alloc(bytes * (size_t)comm->size), count,
                       type, operation};
    return share(comm, stream, REDUCE, type, count, job->to, job->addends);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    enter(comm);
    size_t bytes = count * size_of(type);
    char *all = standin_resolve(to, bytes * (size_t)comm->size);
    char *own = standin_resolve(from, bytes);
    REQUIRE(own == all + (size_t)comm->rank * bytes, "in place, a rank's piece is at its index");
    return share(comm, stream, GATHER, type, count, own, all);
}
