/* Every call on an NCCL communicator; see communicator.h. */
#include "worker/backend/cuda/nccl/communicator.h"

#include <string.h>

/* Enough for headers and small state, so that growing, which waits for the GPU, is rare. */
enum { FIRST_STAGING_BYTES = 1 << 20 };

_Static_assert(sizeof(ncclUniqueId) <= RUMOR_BOOTSTRAP_BYTES, "the id fits the bootstrap data");

static bool has_failed(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

static rumor_status check(ncclResult_t result, const char *action, rumor_error *err)
{
    if (!has_failed(result)) {
        return RUMOR_OK;
    }
    const char *detail = ncclGetLastError(NULL);
    return rumor_fail(err, RUMOR_UNAVAILABLE, "NCCL cannot %s: %s%s%s", action,
                      ncclGetErrorString(result), *detail ? ": " : "", detail);
}

static rumor_status set_up(rumor_communicator *self, rumor_error *err)
{
    rumor_device *device = &self->device;
    rumor_communicator_free(self); /* what an earlier attempt has left */
    RUMOR_TRY(rumor_cuda_select(device, err));
    /* Peers wait for these kernels, so they go ahead of the caller's. */
    int lowest = 0;
    int highest = 0;
    cudaError_t result = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    if (result == cudaSuccess) {
        result = cudaStreamCreateWithPriority(&self->stream, cudaStreamNonBlocking, highest);
    }
    RUMOR_TRY(rumor_cuda_check(device, result, "create a stream", err));
    RUMOR_TRY(rumor_scratch_reserve(&self->staging, device, FIRST_STAGING_BYTES, err));
    return rumor_watcher_start(&self->watcher, device, self->stream, self->wake_fd, err);
}

void rumor_communicator_free(rumor_communicator *self)
{
    rumor_watcher_stop(&self->watcher);
    rumor_scratch_free(&self->staging, &self->device);
    self->device.ops->destroy_stream(&self->device, self->stream);
    self->stream = NULL;
}

rumor_status rumor_communicator_make_id(rumor_link_state *state, rumor_error *err)
{
    ncclUniqueId id;
    RUMOR_TRY(check(ncclGetUniqueId(&id), "make a communicator id", err));
    memcpy(state->bootstrap, &id, sizeof id);
    state->bootstrap_size = sizeof id;
    return RUMOR_OK;
}

rumor_status rumor_communicator_join(rumor_communicator *self,
                                     const Rumor__V1__Assignment *assignment, rumor_error *err)
{
    ncclUniqueId id;
    if (assignment->bootstrap.len != sizeof id) {
        return rumor_fail(err, RUMOR_INVALID, "epoch %u came with %zu bytes for NCCL's id, not %zu",
                          assignment->epoch, assignment->bootstrap.len, sizeof id);
    }
    memcpy(&id, assignment->bootstrap.data, sizeof id);
    if (!self->watcher.has_thread) {
        RUMOR_TRY(set_up(self, err));
    }
    self->assignment = assignment;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return check(ncclCommInitRankConfig(&self->comm, (int)assignment->members, id,
                                        (int)assignment->index, &config),
                 "join the epoch", err);
}

/* A transfer or a part of a collective, as NCCL sees it. */
typedef struct {
    void *data;
    size_t bytes;
    bool staged;
    bool goes_out, comes_back;
} buffer;

static size_t buffer_count(const rumor_communicator *self)
{
    return self->collective ? self->collective->count : self->count;
}

static buffer buffer_at(const rumor_communicator *self, size_t i)
{
    if (self->collective) {
        const rumor_payload *part = &self->collective->parts[i];
        return (buffer){part->data, part->count * part->element_bytes, part->on_host, true, true};
    }
    /* An empty transfer moves one spare byte, so that it too waits for its peer. */
    const rumor_transfer *transfer = &self->operations[i].transfer;
    return (buffer){transfer->data, transfer->bytes, transfer->on_host || transfer->bytes == 0,
                    transfer->is_send, !transfer->is_send};
}

static size_t staged_bytes(buffer item)
{
    return item.staged ? rumor_scratch_span(item.bytes ? item.bytes : 1) : 0;
}

/* Where the buffer is on the device. Staged ones lie in order, from `*offset` on. */
static char *place(const rumor_communicator *self, buffer item, size_t *offset)
{
    char *at = item.staged ? (char *)self->staging.memory + *offset : item.data;
    *offset += staged_bytes(item);
    return at;
}

/* Only on an idle stream: a copy with ordinary host memory blocks until the stream reaches it. */
static rumor_status copy_staged(rumor_communicator *self, bool to_device, rumor_error *err)
{
    rumor_device *device = &self->device;
    size_t offset = 0;
    for (size_t i = 0; i < buffer_count(self); i++) {
        buffer item = buffer_at(self, i);
        char *at = place(self, item, &offset);
        if (item.staged && (to_device ? item.goes_out : item.comes_back)) {
            RUMOR_TRY(device->ops->copy(device, to_device ? at : item.data,
                                        to_device ? item.data : at, item.bytes, self->stream, err));
        }
    }
    return offset > 0 && !to_device ? device->ops->synchronize(device, self->stream, err)
                                    : RUMOR_OK;
}

static ncclResult_t call_transfer(rumor_communicator *self, const rumor_operation *operation,
                                  char *at)
{
    size_t bytes = operation->transfer.bytes ? operation->transfer.bytes : 1;
    int peer = (int)self->assignment->peers[operation->slot]->index;
    return operation->transfer.is_send
               ? ncclSend(at, bytes, ncclUint8, peer, self->comm, self->stream)
               : ncclRecv(at, bytes, ncclUint8, peer, self->comm, self->stream);
}

static ncclResult_t call_collective(rumor_communicator *self, const rumor_payload *part, char *at)
{
    if (part->count == 0) {
        return ncclSuccess;
    }
    if (!self->collective->reduces) {
        size_t share = part->count / self->assignment->members * part->element_bytes;
        return ncclAllGather(at + self->assignment->index * share, at, share, ncclUint8, self->comm,
                             self->stream);
    }
    ncclDataType_t type = part->reduction == RUMOR_SUM_FLOATS ? ncclFloat32 : ncclFloat64;
    ncclRedOp_t operation = part->reduction == RUMOR_MAX_HOST_DOUBLES ? ncclMax : ncclSum;
    return ncclAllReduce(at, at, part->count, type, operation, self->comm, self->stream);
}

/* One group, so that the sends and receives cannot wait for each other. */
static rumor_status call_group(rumor_communicator *self, rumor_error *err)
{
    RUMOR_TRY(check(ncclGroupStart(), "start a transfer", err));
    ncclResult_t result = ncclSuccess;
    size_t offset = 0;
    for (size_t i = 0; i < buffer_count(self) && !has_failed(result); i++) {
        char *at = place(self, buffer_at(self, i), &offset);
        result = self->collective ? call_collective(self, &self->collective->parts[i], at)
                                  : call_transfer(self, &self->operations[i], at);
    }
    ncclResult_t ended = ncclGroupEnd();
    return check(has_failed(result) ? result : ended, "start a transfer", err);
}

rumor_status rumor_communicator_launch(rumor_communicator *self, const rumor_collective *collective,
                                       rumor_operation *operations, size_t count, rumor_error *err)
{
    self->collective = collective;
    self->operations = operations;
    self->count = count;
    size_t bytes = 0;
    for (size_t i = 0; i < buffer_count(self); i++) {
        bytes += staged_bytes(buffer_at(self, i));
    }
    RUMOR_TRY(rumor_scratch_reserve(&self->staging, &self->device, bytes, err));
    RUMOR_TRY(copy_staged(self, true, err));
    return call_group(self, err);
}

static void forget_work(rumor_communicator *self)
{
    self->collective = NULL;
    self->operations = NULL;
    self->count = 0;
}

rumor_status rumor_communicator_poll(rumor_communicator *self, bool *idle, rumor_error *err)
{
    ncclResult_t state = ncclSuccess;
    RUMOR_TRY(check(ncclCommGetAsyncError(self->comm, &state), "report its state", err));
    RUMOR_TRY(check(state, "reach a peer", err));
    /* While NCCL is in progress its kernel is not on the stream yet, which would look done. */
    *idle = state == ncclSuccess;
    if (!*idle || !self->operations) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_watcher_poll(&self->watcher, idle, err));
    if (!*idle) {
        return RUMOR_OK;
    }
    RUMOR_TRY(copy_staged(self, false, err));
    for (size_t i = 0; i < self->count; i++) {
        self->operations[i].done = true;
    }
    forget_work(self);
    return RUMOR_OK;
}

void rumor_communicator_abort(rumor_communicator *self)
{
    if (self->comm) {
        ncclCommAbort(self->comm);
        self->comm = NULL;
        rumor_watcher_settle(&self->watcher);
        self->device.ops->synchronize(&self->device, self->stream, NULL);
    }
    forget_work(self);
}
