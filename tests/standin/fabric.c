/* Pipes in shared memory; see fabric.h. */
#include "tests/standin/fabric.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/macros.h"
#include "tests/standin/gpu.h"

enum { PIPE_BYTES = 256 << 10 };

typedef struct {
    _Atomic uint64_t written, read;
    atomic_bool has_reader; /* a receive is waiting; only then may anything be written */
    char bytes[PIPE_BYTES];
} ring;

struct standin_fabric {
    atomic_bool joined[STANDIN_MAX_RANKS];
    standin_member members[STANDIN_MAX_RANKS];
    ring pipes[STANDIN_MAX_RANKS][STANDIN_MAX_RANKS];
};

/* The id names a descriptor of its maker, which like NCCL's listener goes with the process. */
void standin_fabric_create(ncclUniqueId *id)
{
    int fd = memfd_create("standin-fabric", MFD_CLOEXEC);
    REQUIRE(fd >= 0 && ftruncate(fd, sizeof(standin_fabric)) == 0, "shared memory is available");
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", (int)getpid(), fd);
}

standin_fabric *standin_fabric_join(const ncclUniqueId *id, int rank, const standin_member *member)
{
    int fd = open(id->internal, O_RDWR | O_CLOEXEC);
    if (fd < 0) {
        return NULL;
    }
    standin_fabric *fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    REQUIRE(fabric != MAP_FAILED, "shared memory is available");
    REQUIRE(!fabric->joined[rank], "an id serves one communicator, and each rank is taken once");
    fabric->members[rank] = *member;
    fabric->joined[rank] = true;
    return fabric;
}

void standin_fabric_leave(standin_fabric *fabric)
{
    munmap(fabric, sizeof *fabric);
}

static const char *compare(const standin_member *one, const standin_member *other)
{
    REQUIRE(one->most_blocks == other->most_blocks, "all ranks give a communicator one maxCTAs");
    if (one->version != other->version) {
        return "the ranks' versions differ";
    }
    bool share_gpu = strcmp(one->host_id, other->host_id) == 0 && strcmp(one->gpu, other->gpu) == 0;
    return share_gpu ? "two ranks on one GPU" : NULL;
}

ncclResult_t standin_fabric_state(const standin_fabric *fabric, int own, int size, const char **why)
{
    for (int rank = 0; rank < size; rank++) {
        if (!fabric->joined[rank]) {
            return ncclInProgress;
        }
    }
    for (int rank = 0; rank < size; rank++) {
        for (int other = 0; other < rank; other++) {
            const char *objection = compare(&fabric->members[rank], &fabric->members[other]);
            if (objection) {
                *why = objection;
                return ncclInvalidUsage;
            }
        }
    }
    bool spans_machines = false;
    bool has_fault = false;
    for (const standin_member *at = fabric->members; at < fabric->members + size; at++) {
        spans_machines |= at->machine != fabric->members->machine;
        has_fault |= at->network != STANDIN_NETWORK_WORKS;
    }
    if (spans_machines && fabric->members[own].network == STANDIN_NETWORK_REFUSES) {
        *why = "connection refused";
        return ncclSystemError;
    }
    return spans_machines && has_fault ? ncclInProgress : ncclSuccess;
}

static size_t move_bytes(ring *pipe, bool is_send, char *data, size_t bytes)
{
    size_t moved = 0;
    for (;;) {
        uint64_t position = is_send ? pipe->written : pipe->read;
        size_t ready = is_send ? PIPE_BYTES - (position - pipe->read) : pipe->written - position;
        size_t offset = position % PIPE_BYTES;
        size_t length = RUMOR_MIN(RUMOR_MIN(ready, bytes - moved), PIPE_BYTES - offset);
        if (length == 0) {
            return moved;
        }
        if (is_send) {
            memcpy(pipe->bytes + offset, data + moved, length);
            pipe->written += length;
        } else {
            memcpy(data + moved, pipe->bytes + offset, length);
            pipe->read += length;
        }
        moved += length;
    }
}

static bool move_message(ring *pipe, standin_message *message)
{
    enum { SHAPE_BYTES = sizeof message->shape };
    if (message->moved == 0 && message->is_send && !atomic_exchange(&pipe->has_reader, false)) {
        return false;
    }
    if (message->moved == 0 && !message->is_send && message->shape_received == 0) {
        message->shape_received = UINT64_MAX;
        pipe->has_reader = true;
    }
    if (message->moved < SHAPE_BYTES) {
        char *shape = (char *)(message->is_send ? &message->shape : &message->shape_received);
        message->moved += move_bytes(pipe, message->is_send, shape + message->moved,
                                     SHAPE_BYTES - message->moved);
    }
    if (message->moved < SHAPE_BYTES) {
        return false;
    }
    REQUIRE(message->is_send || message->shape_received == message->shape,
            "both ends agree on the call, the count and the type");
    size_t done = message->moved - SHAPE_BYTES;
    message->moved +=
        move_bytes(pipe, message->is_send, message->data + done, message->bytes - done);
    return message->moved == SHAPE_BYTES + message->bytes;
}

bool standin_fabric_move(standin_fabric *fabric, int rank, standin_message *messages, size_t count)
{
    bool blocked[2][STANDIN_MAX_RANKS] = {0};
    bool done = true;
    for (size_t i = 0; i < count; i++) {
        standin_message *message = &messages[i];
        int peer = message->peer;
        ring *pipe = message->is_send ? &fabric->pipes[rank][peer] : &fabric->pipes[peer][rank];
        if (blocked[message->is_send][peer] || !move_message(pipe, message)) {
            blocked[message->is_send][peer] = true;
            done = false;
        }
    }
    return done;
}
