#include "worker/feed/outflow.h"

#include <stdlib.h>

#include "common/macros.h"

enum { BLOCK_FRAMES = 16 };

typedef struct rumor_out_frame {
    struct rumor_out_frame *next;
    char *data;
    size_t bytes;
    rumor_manifest manifest; /* if it is the first of a shipment */
} out_frame;

struct rumor_frame_block {
    struct rumor_frame_block *next;
    char *memory; /* pinned */
    out_frame frames[BLOCK_FRAMES];
};

void rumor_outflow_clear(rumor_outflow *outflow)
{
    rumor_device *device = outflow->kit->device;
    while (outflow->blocks) {
        struct rumor_frame_block *block = outflow->blocks;
        outflow->blocks = block->next;
        device->ops->release_pinned(device, block->memory);
        free(block);
    }
    *outflow = (rumor_outflow){.kit = outflow->kit,
                               .peer = outflow->peer,
                               .frame_bytes = outflow->frame_bytes,
                               .most_frames = outflow->most_frames};
}

/* A donor that is short of memory goes on with the frames that it has. */
static void grow(rumor_outflow *self)
{
    rumor_device *device = self->kit->device;
    size_t frame_bytes = self->frame_bytes;
    size_t count = RUMOR_MIN(self->most_frames - self->frame_count, (size_t)BLOCK_FRAMES);
    struct rumor_frame_block *block = calloc(1, sizeof *block);
    if (!block || device->ops->allocate_pinned(device, count * frame_bytes, (void **)&block->memory,
                                               NULL) != RUMOR_OK) {
        free(block);
        self->most_frames = RUMOR_MAX(self->frame_count, 1);
        return;
    }
    block->next = self->blocks;
    self->blocks = block;
    self->frame_count += count;
    for (size_t i = 0; i < count; i++) {
        block->frames[i] =
            (out_frame){.next = self->spare, .data = block->memory + i * frame_bytes};
        self->spare = &block->frames[i];
    }
}

static bool open_frame(rumor_outflow *self)
{
    if (!self->spare && self->frame_count < self->most_frames) {
        grow(self);
    }
    out_frame *frame = self->spare;
    if (!frame) {
        return false;
    }
    self->spare = frame->next;
    frame->next = NULL;
    frame->bytes = 0;
    *(self->oldest ? &self->newest->next : &self->oldest) = frame;
    self->newest = frame;
    self->unsent = self->unsent ? self->unsent : frame;
    self->newest_is_open = true;
    self->filled_frames++;
    return true;
}

void *rumor_outflow_append(rumor_outflow *outflow, rumor_record record)
{
    size_t bytes = sizeof record + rumor_record_padded(record.bytes);
    bool fits = outflow->newest_is_open && outflow->newest->bytes + bytes <= outflow->frame_bytes;
    if (!fits && !open_frame(outflow)) {
        return NULL;
    }
    rumor_record *place = (void *)(outflow->newest->data + outflow->newest->bytes);
    *place = record;
    outflow->newest->bytes += bytes;
    return place + 1;
}

double rumor_outflow_fullness(const rumor_outflow *outflow)
{
    return (double)(outflow->filled_frames - outflow->applied_frames) /
           (double)outflow->most_frames;
}

bool rumor_outflow_is_empty(const rumor_outflow *outflow)
{
    return !outflow->oldest;
}

static rumor_status post(rumor_outflow *self, void *data, size_t bytes, rumor_error *err)
{
    return rumor_channel_start_move(self->kit->channel, self->peer, true, data, bytes,
                                    &self->last_ticket, err);
}

static rumor_status send_shipment(rumor_outflow *self, rumor_error *err)
{
    rumor_manifest *manifest = &self->unsent->manifest;
    *manifest = (rumor_manifest){0};
    for (const out_frame *frame = self->unsent; frame && manifest->count < RUMOR_SHIPMENT_FRAMES;
         frame = frame->next) {
        manifest->bytes[manifest->count++] = (uint32_t)frame->bytes;
    }
    RUMOR_TRY(post(self, manifest, sizeof *manifest, err));
    for (uint32_t i = 0; self->unsent && i < manifest->count; i++) {
        RUMOR_TRY(post(self, self->unsent->data, self->unsent->bytes, err));
        self->unsent = self->unsent->next;
    }
    return RUMOR_OK;
}

rumor_status rumor_outflow_send(rumor_outflow *outflow, void *stream, rumor_error *err)
{
    rumor_device *device = outflow->kit->device;
    outflow->newest_is_open = false;
    RUMOR_TRY(outflow->unsent ? device->ops->synchronize(device, stream, err) : RUMOR_OK);
    while (outflow->unsent) {
        RUMOR_TRY(send_shipment(outflow, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_outflow_await_sent(rumor_outflow *outflow, rumor_error *err)
{
    return rumor_channel_wait(outflow->kit->channel, outflow->last_ticket, err);
}

void rumor_outflow_note_applied(rumor_outflow *outflow, uint64_t frames)
{
    for (; outflow->oldest && outflow->applied_frames < frames; outflow->applied_frames++) {
        out_frame *frame = outflow->oldest;
        outflow->oldest = frame->next;
        outflow->unsent = outflow->unsent == frame ? frame->next : outflow->unsent;
        outflow->newest_is_open &= outflow->oldest != NULL;
        frame->next = outflow->spare;
        outflow->spare = frame;
    }
}

void rumor_outflow_rewind(rumor_outflow *outflow)
{
    outflow->unsent = outflow->oldest;
    outflow->newest_is_open = false;
    outflow->last_ticket = 0;
}
