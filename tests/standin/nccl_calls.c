/* The stand-in's transfers and collectives, as messages on the fabric. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/standin/communicator.h"

typedef enum { TRANSFER, REDUCE, GATHER } call_kind;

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

bool standin_run_calls(ncclComm_t comm)
{
    if (!standin_fabric_move(comm->fabric, comm->rank, comm->messages, comm->message_count)) {
        return false;
    }
    for (size_t i = 0; i < comm->reduction_count; i++) {
        const reduction *job = &comm->reductions[i];
        size_t bytes = job->count * size_of(job->type);
        memcpy(job->addends + (size_t)comm->rank * bytes, job->to, bytes);
        fold(job, comm->size);
    }
    return true;
}

void standin_forget_calls(ncclComm_t comm)
{
    while (comm->reduction_count > 0) {
        free(comm->reductions[--comm->reduction_count].addends);
    }
    comm->message_count = 0;
    comm->kernel = 0;
}

static void add_message(ncclComm_t comm, call_kind kind, ncclDataType_t type, size_t count,
                        int peer, bool is_send, char *data)
{
    REQUIRE(peer >= 0 && peer < comm->size && peer != comm->rank, "the peer is another member");
    REQUIRE(comm->message_count < MAX_MESSAGES, "a group fits the stand-in");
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
    standin_enter_group(comm, stream);
    REQUIRE(comm->most_blocks <= 8, "a transfer, which may wait for long, holds few SMs");
    REQUIRE(count > 0, "an empty transfer would not wait for its peer");
    add_message(comm, TRANSFER, type, count, peer, is_send,
                standin_resolve(data, count * size_of(type)));
    rumor_standin.connections += !comm->connected[is_send][peer];
    comm->connected[is_send][peer] = true;
    return standin_leave_nccl(ncclSuccess);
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
static ncclResult_t share(ncclComm_t comm, call_kind kind, ncclDataType_t type, size_t count,
                          char *own, char *all)
{
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer != comm->rank) {
            add_message(comm, kind, type, count, peer, true, own);
            add_message(comm, kind, type, count, peer, false,
                        all + (size_t)peer * count * size_of(type));
        }
    }
    rumor_standin.collectives++;
    return standin_leave_nccl(ncclSuccess);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream)
{
    standin_enter_group(comm, stream);
    REQUIRE(from == to && type != ncclUint8 && comm->reduction_count < MAX_REDUCTIONS,
            "the stand-in reduces a few buffers of real numbers, in place");
    size_t bytes = count * size_of(type);
    reduction *job = &comm->reductions[comm->reduction_count++];
    *job = (reduction){standin_resolve(to, bytes), standin_alloc(bytes * (size_t)comm->size), count,
                       type, operation};
    return share(comm, REDUCE, type, count, job->to, job->addends);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    standin_enter_group(comm, stream);
    size_t bytes = count * size_of(type);
    char *all = standin_resolve(to, bytes * (size_t)comm->size);
    char *own = standin_resolve(from, bytes);
    REQUIRE(own == all + (size_t)comm->rank * bytes, "in place, a rank's piece is at its index");
    return share(comm, GATHER, type, count, own, all);
}
