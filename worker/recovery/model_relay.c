#include "worker/recovery/model_relay.h"

#include <stdlib.h>

#include "common/clock.h"
#include "common/placement.h"
#include "worker/recovery/internal.h"

enum { GREETINGS_PER_STALL = 8 };

typedef struct {
    uint64_t is_last;
    uint64_t tensor;
    uint64_t offset;
    uint64_t bytes; /* 0 asks for nothing */
} request;

static uint32_t rank_of(const rumor_recovery *self, size_t shard)
{
    return rumor_rank_at(rumor_channel_assignment(self->channel)->grid, self->origin->replica,
                         (uint32_t)shard);
}

static rumor_status answer(rumor_model_relay *relay, char *chunk, rumor_error *err)
{
    rumor_recovery *self = relay->recovery;
    uint32_t leader = rumor_channel_assignment(self->channel)->leader;
    const rumor_safetensors *header = &relay->headers[0];
    uint64_t sizes[] = {header->header_size, header->size};
    RUMOR_TRY(rumor_channel_move(self->channel, leader, true, sizes, sizeof sizes, err));
    RUMOR_TRY(
        rumor_channel_move(self->channel, leader, true, header->bytes, header->header_size, err));
    for (request asked = {0}; !asked.is_last;) {
        RUMOR_TRY(rumor_channel_move(self->channel, leader, false, &asked, sizeof asked, err));
        if (asked.bytes == 0) {
            continue;
        }
        size_t size = asked.tensor < header->count ? header->tensors[asked.tensor].size : 0;
        if (asked.bytes > RUMOR_CHUNK_BYTES || asked.offset > size ||
            asked.bytes > size - asked.offset) {
            return rumor_fail(err, RUMOR_INVALID, "rank %u asked for more than the model has",
                              leader);
        }
        RUMOR_TRY(rumor_outline_read(&relay->outline, asked.tensor, asked.offset, asked.bytes,
                                     chunk, relay->stream, err));
        RUMOR_TRY(rumor_channel_move(self->channel, leader, true, chunk, asked.bytes, err));
    }
    return RUMOR_OK;
}

static rumor_status serve(rumor_model_relay *relay, rumor_error *err)
{
    char *chunk = malloc(RUMOR_CHUNK_BYTES);
    rumor_status status =
        chunk ? answer(relay, chunk, err) : rumor_fail_memory(err, "room to send the model");
    free(chunk);
    return status;
}

static rumor_status receive_header(rumor_recovery *self, uint32_t peer, rumor_safetensors *header,
                                   rumor_error *err)
{
    uint64_t sizes[2] = {0};
    RUMOR_TRY(rumor_channel_move(self->channel, peer, false, sizes, sizeof sizes, err));
    void *bytes = sizes[0] > 0 ? malloc(sizes[0]) : NULL;
    rumor_status status = bytes
                              ? rumor_channel_move(self->channel, peer, false, bytes, sizes[0], err)
                              : rumor_fail_memory(err, "the model's outline");
    if (status != RUMOR_OK) {
        free(bytes);
        return status;
    }
    return rumor_safetensors_adopt_header(bytes, sizes[0], sizes[1], header, err);
}

static rumor_status tell_all(rumor_model_relay *relay, request message, rumor_error *err)
{
    rumor_recovery *self = relay->recovery;
    for (size_t shard = 1; shard < relay->shards.count; shard++) {
        RUMOR_TRY(rumor_channel_move(self->channel, rank_of(self, shard), true, &message,
                                     sizeof message, err));
    }
    relay->greeted_seconds = rumor_now_seconds();
    return RUMOR_OK;
}

rumor_status rumor_model_relay_greet(rumor_model_relay *relay, rumor_error *err)
{
    double stall_seconds = relay->recovery->spec->timeouts->stall_seconds;
    return rumor_now_seconds() - relay->greeted_seconds < stall_seconds / GREETINGS_PER_STALL
               ? RUMOR_OK
               : tell_all(relay, (request){0}, err);
}

rumor_status rumor_model_relay_dismiss(rumor_model_relay *relay, rumor_error *err)
{
    return tell_all(relay, (request){.is_last = true}, err);
}

/* The leader has the first shard. */
static rumor_status fetch(void *context, size_t shard, size_t tensor, size_t offset, size_t bytes,
                          void *to, rumor_error *err)
{
    rumor_model_relay *relay = context;
    RUMOR_TRY(rumor_model_relay_greet(relay, err));
    if (shard == 0) {
        return rumor_outline_read(&relay->outline, tensor, offset, bytes, to, relay->stream, err);
    }
    rumor_recovery *self = relay->recovery;
    request wanted = {.tensor = tensor, .offset = offset, .bytes = bytes};
    RUMOR_TRY(
        rumor_channel_move(self->channel, rank_of(self, shard), true, &wanted, sizeof wanted, err));
    return rumor_channel_move(self->channel, rank_of(self, shard), false, to, bytes, err);
}

rumor_status rumor_model_relay_open(rumor_recovery *self, void *stream, rumor_model_relay *relay,
                                    rumor_error *err)
{
    size_t count = self->origin->is_leader ? self->origin->shards : 1;
    *relay = (rumor_model_relay){.recovery = self,
                                 .stream = stream,
                                 .headers = calloc(count, sizeof(rumor_safetensors)),
                                 .greeted_seconds = rumor_now_seconds()};
    if (!relay->headers) {
        return rumor_fail_memory(err, "the model's outline");
    }
    relay->shards = (rumor_model_shards){relay->headers, count, fetch, relay};
    rumor_capture model = {.scope = {.kind = RUMOR_SCOPE_MODEL},
                           .grouped = rumor_own_groups_values(self)};
    RUMOR_TRY(rumor_outline_draw(rumor_holding_state(self), &model, &relay->outline, err));
    RUMOR_TRY(rumor_outline_header(&relay->outline, &relay->headers[0], err));
    for (size_t shard = 1; shard < count; shard++) {
        RUMOR_TRY(receive_header(self, rank_of(self, shard), &relay->headers[shard], err));
    }
    return self->origin->is_leader ? RUMOR_OK : serve(relay, err);
}

void rumor_model_relay_free(rumor_model_relay *relay)
{
    for (size_t i = 0; i < relay->shards.count; i++) {
        rumor_safetensors_free(&relay->headers[i]);
    }
    free(relay->headers);
    rumor_outline_free(&relay->outline);
    *relay = (rumor_model_relay){0};
}
