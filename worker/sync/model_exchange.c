#include "worker/sync/model_exchange.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/placement.h"
#include "worker/sync/worker.h"

enum { GREETINGS_PER_STALL = 8 };

typedef struct {
    uint64_t is_last;
    uint64_t tensor;
    uint64_t offset;
    uint64_t bytes; /* 0 asks for nothing */
} request;

static rumor_status move(rumor_worker *worker, uint32_t peer, bool is_send, void *data,
                         size_t bytes, rumor_error *err)
{
    rumor_transfer transfer = {
        .peer = peer, .is_send = is_send, .on_host = true, .data = data, .bytes = bytes};
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_sync_post(worker, &transfer, 1, NULL, &ticket, err));
    return rumor_sync_wait(worker, ticket, err);
}

static uint32_t rank_of(const rumor_worker *worker, size_t shard)
{
    return rumor_rank_at(worker->epoch.assignment->grid, worker->origin.replica, (uint32_t)shard);
}

static rumor_status answer(rumor_model_exchange *exchange, char *chunk, rumor_error *err)
{
    rumor_worker *worker = exchange->worker;
    uint32_t leader = worker->epoch.assignment->leader;
    const rumor_safetensors *header = &exchange->headers[0];
    uint64_t sizes[] = {header->header_size, header->size};
    RUMOR_TRY(move(worker, leader, true, sizes, sizeof sizes, err));
    RUMOR_TRY(move(worker, leader, true, header->bytes, header->header_size, err));
    for (request asked = {0}; !asked.is_last;) {
        RUMOR_TRY(move(worker, leader, false, &asked, sizeof asked, err));
        if (asked.bytes == 0) {
            continue;
        }
        size_t size = asked.tensor < header->count ? header->tensors[asked.tensor].size : 0;
        if (asked.bytes > RUMOR_CHUNK_BYTES || asked.offset > size ||
            asked.bytes > size - asked.offset) {
            return rumor_fail(err, RUMOR_INVALID, "rank %u asked for more than the model has",
                              leader);
        }
        RUMOR_TRY(rumor_outline_read(&exchange->outline, asked.tensor, asked.offset, asked.bytes,
                                     chunk, exchange->stream, err));
        RUMOR_TRY(move(worker, leader, true, chunk, asked.bytes, err));
    }
    return RUMOR_OK;
}

static rumor_status serve(rumor_model_exchange *exchange, rumor_error *err)
{
    char *chunk = malloc(RUMOR_CHUNK_BYTES);
    rumor_status status =
        chunk ? answer(exchange, chunk, err) : rumor_fail_memory(err, "room to send the model");
    free(chunk);
    return status;
}

static rumor_status receive_header(rumor_worker *worker, uint32_t peer, rumor_safetensors *header,
                                   rumor_error *err)
{
    uint64_t sizes[2] = {0};
    RUMOR_TRY(move(worker, peer, false, sizes, sizeof sizes, err));
    void *bytes = sizes[0] > 0 ? malloc(sizes[0]) : NULL;
    rumor_status status = bytes ? move(worker, peer, false, bytes, sizes[0], err)
                                : rumor_fail_memory(err, "the model's outline");
    if (status != RUMOR_OK) {
        free(bytes);
        return status;
    }
    return rumor_safetensors_adopt_header(bytes, sizes[0], sizes[1], header, err);
}

static rumor_status tell_all(rumor_model_exchange *exchange, request message, rumor_error *err)
{
    rumor_worker *worker = exchange->worker;
    for (size_t shard = 1; shard < exchange->pieces.count; shard++) {
        RUMOR_TRY(move(worker, rank_of(worker, shard), true, &message, sizeof message, err));
    }
    exchange->greeted_seconds = rumor_now_seconds();
    return RUMOR_OK;
}

rumor_status rumor_model_exchange_greet(rumor_model_exchange *exchange, rumor_error *err)
{
    double stall_seconds = exchange->worker->seat->spec->timeouts->stall_seconds;
    return rumor_now_seconds() - exchange->greeted_seconds < stall_seconds / GREETINGS_PER_STALL
               ? RUMOR_OK
               : tell_all(exchange, (request){0}, err);
}

rumor_status rumor_model_exchange_dismiss(rumor_model_exchange *exchange, rumor_error *err)
{
    return tell_all(exchange, (request){.is_last = true}, err);
}

/* The leader has the first shard. */
static rumor_status fetch(void *context, size_t shard, size_t tensor, size_t offset, size_t bytes,
                          void *to, rumor_error *err)
{
    rumor_model_exchange *exchange = context;
    RUMOR_TRY(rumor_model_exchange_greet(exchange, err));
    if (shard == 0) {
        return rumor_outline_read(&exchange->outline, tensor, offset, bytes, to, exchange->stream,
                                  err);
    }
    rumor_worker *worker = exchange->worker;
    request wanted = {.tensor = tensor, .offset = offset, .bytes = bytes};
    RUMOR_TRY(move(worker, rank_of(worker, shard), true, &wanted, sizeof wanted, err));
    return move(worker, rank_of(worker, shard), false, to, bytes, err);
}

rumor_status rumor_model_exchange_open(rumor_worker *worker, void *stream,
                                       rumor_model_exchange *exchange, rumor_error *err)
{
    size_t count = worker->is_leader ? worker->origin.shards : 1;
    *exchange = (rumor_model_exchange){.worker = worker,
                                       .stream = stream,
                                       .headers = calloc(count, sizeof(rumor_safetensors)),
                                       .greeted_seconds = rumor_now_seconds()};
    if (!exchange->headers) {
        return rumor_fail_memory(err, "the model's outline");
    }
    exchange->pieces = (rumor_model_pieces){exchange->headers, count, fetch, exchange};
    rumor_capture model = {.scope = {.kind = RUMOR_SCOPE_MODEL}, .grouped = worker->finish.grouped};
    RUMOR_TRY(rumor_outline_draw(&worker->state, &model, &exchange->outline, err));
    RUMOR_TRY(rumor_outline_header(&exchange->outline, &exchange->headers[0], err));
    for (size_t shard = 1; shard < count; shard++) {
        RUMOR_TRY(receive_header(worker, rank_of(worker, shard), &exchange->headers[shard], err));
    }
    return worker->is_leader ? RUMOR_OK : serve(exchange, err);
}

void rumor_model_exchange_free(rumor_model_exchange *exchange)
{
    for (size_t i = 0; i < exchange->pieces.count; i++) {
        rumor_safetensors_free(&exchange->headers[i]);
    }
    free(exchange->headers);
    rumor_outline_free(&exchange->outline);
    *exchange = (rumor_model_exchange){0};
}
