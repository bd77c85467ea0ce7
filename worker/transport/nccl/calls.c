/* Joining, staging host buffers and calling NCCL; see calls.h. */
#include "worker/transport/nccl/calls.h"

#include "worker/backend/cuda/runtime.h"

/* Enough for headers and small state, so that growing, which waits for the GPU, is rare. */
enum { FIRST_STAGING_BYTES = 1 << 20 };

static bool has_failed(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

rumor_status rumor_nccl_check(ncclResult_t result, const char *action, rumor_error *err)
{
    if (!has_failed(result)) {
        return RUMOR_OK;
    }
    rumor_status code = result == ncclRemoteError ? RUMOR_UNAVAILABLE : RUMOR_DEVICE;
    if (result == ncclInvalidUsage || result == ncclInvalidArgument) {
        code = RUMOR_PRECONDITION;
    }
    const char *detail = ncclGetLastError(NULL);
    return rumor_fail(err, code, "NCCL cannot %s: %s%s%s", action, ncclGetErrorString(result),
                      *detail ? ": " : "", detail);
}

rumor_status rumor_nccl_calls_init(rumor_nccl_calls *self, const rumor_device *device,
                                   rumor_error *err)
{
    *self = (rumor_nccl_calls){.device = *device};
    RUMOR_TRY(device->ops->create_event(&self->device, &self->event, err));
    /* Peers wait for these kernels, so they go ahead of the caller's. */
    int lowest = 0;
    int highest = 0;
    cudaStream_t stream = NULL;
    cudaError_t result = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    if (result == cudaSuccess) {
        result = cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest);
    }
    RUMOR_TRY(rumor_cuda_check(device, result, "create a stream", err));
    self->stream = stream;
    return rumor_scratch_reserve(&self->staging, &self->device, FIRST_STAGING_BYTES, err);
}

void rumor_nccl_calls_free(rumor_nccl_calls *self)
{
    rumor_device *device = &self->device;
    if (device->ops) {
        rumor_scratch_free(&self->staging, device);
        device->ops->destroy_stream(device, self->stream);
        device->ops->destroy_event(device, self->event);
    }
    *self = (rumor_nccl_calls){0};
}

rumor_status rumor_nccl_join(void *calls, rumor_error *err)
{
    rumor_nccl_calls *self = calls;
    const rumor_nccl_seat *seat = &self->seat;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    config.maxCTAs = seat->most_blocks;
    return rumor_nccl_check(
        ncclCommInitRankConfig(&self->comm, (int)seat->size, seat->id, (int)seat->index, &config),
        "join the epoch", err);
}

/* A transfer or a part of a collective, as NCCL sees it. */
typedef struct {
    void *data;
    size_t bytes;
    bool staged;
    bool goes_out, comes_back;
} buffer;

static size_t buffer_count(const rumor_nccl_calls *self)
{
    return self->work.collective ? self->work.collective->count : self->work.count;
}

static buffer buffer_at(const rumor_nccl_calls *self, size_t i)
{
    if (self->work.collective) {
        const rumor_payload *part = &self->work.collective->parts[i];
        return (buffer){part->data, part->count * part->element_bytes, part->on_host, true, true};
    }
    /* An empty transfer moves one spare byte, so that it too waits for its peer. */
    const rumor_transfer *transfer = &self->work.operations[i].transfer;
    return (buffer){transfer->data, transfer->bytes, transfer->on_host || transfer->bytes == 0,
                    transfer->is_send, !transfer->is_send};
}

static size_t staged_bytes(buffer item)
{
    return item.staged ? rumor_scratch_span(item.bytes ? item.bytes : 1) : 0;
}

/* Where the buffer is on the device. Staged ones lie in order, from `*offset` on. */
static char *place(const rumor_nccl_calls *self, buffer item, size_t *offset)
{
    char *at = item.staged ? (char *)self->staging.memory + *offset : item.data;
    *offset += staged_bytes(item);
    return at;
}

/* Only on an idle stream: a copy with ordinary host memory blocks until the stream reaches it. */
static rumor_status copy_staged(rumor_nccl_calls *self, bool to_device, rumor_error *err)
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

static ncclResult_t call_transfer(rumor_nccl_calls *self, const rumor_operation *operation,
                                  char *at)
{
    size_t bytes = operation->transfer.bytes ? operation->transfer.bytes : 1;
    int peer = (int)self->seat.indices[operation->slot];
    return operation->transfer.is_send
               ? ncclSend(at, bytes, ncclUint8, peer, self->comm, self->stream)
               : ncclRecv(at, bytes, ncclUint8, peer, self->comm, self->stream);
}

static ncclResult_t call_collective(rumor_nccl_calls *self, const rumor_payload *part, char *at)
{
    if (part->count == 0) {
        return ncclSuccess;
    }
    if (!self->work.collective->reduces) {
        size_t share = part->count / self->seat.size * part->element_bytes;
        return ncclAllGather(at + self->seat.index * share, at, share, ncclUint8, self->comm,
                             self->stream);
    }
    ncclDataType_t type = part->reduction == RUMOR_SUM_FLOATS ? ncclFloat32 : ncclFloat64;
    ncclRedOp_t operation = part->reduction == RUMOR_MAX_HOST_DOUBLES ? ncclMax : ncclSum;
    return ncclAllReduce(at, at, part->count, type, operation, self->comm, self->stream);
}

/* One group, so that the sends and receives cannot wait for each other. */
static rumor_status call_group(rumor_nccl_calls *self, rumor_error *err)
{
    RUMOR_TRY(rumor_nccl_check(ncclGroupStart(), "start a transfer", err));
    ncclResult_t result = ncclSuccess;
    size_t offset = 0;
    for (size_t i = 0; i < buffer_count(self) && !has_failed(result); i++) {
        char *at = place(self, buffer_at(self, i), &offset);
        result = self->work.collective ? call_collective(self, &self->work.collective->parts[i], at)
                                       : call_transfer(self, &self->work.operations[i], at);
    }
    ncclResult_t ended = ncclGroupEnd();
    return rumor_nccl_check(has_failed(result) ? result : ended, "start a transfer", err);
}

rumor_status rumor_nccl_launch(void *calls, rumor_error *err)
{
    rumor_nccl_calls *self = calls;
    size_t bytes = 0;
    for (size_t i = 0; i < buffer_count(self); i++) {
        bytes += staged_bytes(buffer_at(self, i));
    }
    RUMOR_TRY(rumor_scratch_reserve(&self->staging, &self->device, bytes, err));
    RUMOR_TRY(copy_staged(self, true, err));
    return call_group(self, err);
}

rumor_status rumor_nccl_finish(void *calls, rumor_error *err)
{
    rumor_nccl_calls *self = calls;
    rumor_device *device = &self->device;
    RUMOR_TRY(device->ops->record_event(device, self->event, self->stream, err));
    RUMOR_TRY(device->ops->wait_event(device, self->event, err));
    return copy_staged(self, false, err);
}
