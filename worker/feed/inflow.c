#include "worker/feed/inflow.h"

#include "common/macros.h"

rumor_status rumor_inflow_open(rumor_inflow *inflow, const rumor_kit *kit, uint32_t peer,
                               uint64_t frames, size_t frame_bytes, size_t bytes, rumor_error *err)
{
    size_t count = RUMOR_MIN(RUMOR_MAX(bytes / frame_bytes, 2), (size_t)RUMOR_MOST_SLOTS);
    *inflow = (rumor_inflow){.kit = kit,
                             .peer = peer,
                             .slot_count = count,
                             .frame_bytes = frame_bytes,
                             .unlisted_frames = frames};
    return kit->device->ops->allocate_pinned(kit->device, count * frame_bytes,
                                             (void **)&inflow->slots, err);
}

void rumor_inflow_close(rumor_inflow *inflow)
{
    if (inflow->kit) {
        inflow->kit->device->ops->release_pinned(inflow->kit->device, inflow->slots);
    }
    *inflow = (rumor_inflow){0};
}

static char *slot_of(const rumor_inflow *self, size_t slot)
{
    return self->slots + slot * self->frame_bytes;
}

static rumor_status take_manifest(rumor_inflow *self, rumor_error *err)
{
    RUMOR_TRY(rumor_channel_wait(self->kit->channel, self->manifest_ticket, err));
    const rumor_manifest *manifest = &self->manifest;
    bool is_sound = manifest->count > 0 &&
                    manifest->count <= RUMOR_MIN(self->unlisted_frames, RUMOR_SHIPMENT_FRAMES);
    for (uint32_t i = 0; is_sound && i < manifest->count; i++) {
        is_sound = manifest->bytes[i] <= self->frame_bytes;
    }
    if (!is_sound) {
        return rumor_fail(err, RUMOR_INVALID, "rank %u announced frames that cannot be",
                          self->peer);
    }
    self->manifest_ticket = 0;
    self->posted = 0;
    self->unlisted_frames -= manifest->count;
    return RUMOR_OK;
}

static rumor_status post_frames(rumor_inflow *self, rumor_error *err)
{
    while (self->posted < self->manifest.count && self->in_flight < self->slot_count) {
        size_t slot = (self->oldest + self->in_flight) % self->slot_count;
        size_t bytes = self->awaited[slot].bytes = self->manifest.bytes[self->posted];
        RUMOR_TRY(rumor_channel_start_move(self->kit->channel, self->peer, false,
                                           slot_of(self, slot), bytes, &self->awaited[slot].ticket,
                                           err));
        self->awaited[slot].ends_shipment = ++self->posted == self->manifest.count;
        self->in_flight++;
    }
    return RUMOR_OK;
}

static rumor_status post_receives(rumor_inflow *self, rumor_error *err)
{
    rumor_channel *channel = self->kit->channel;
    if (self->manifest_ticket != 0 && rumor_channel_is_pending(channel, self->manifest_ticket)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(self->manifest_ticket != 0 ? take_manifest(self, err) : RUMOR_OK);
    RUMOR_TRY(post_frames(self, err));
    return self->posted == self->manifest.count && self->unlisted_frames > 0
               ? rumor_channel_start_move(channel, self->peer, false, &self->manifest,
                                          sizeof self->manifest, &self->manifest_ticket, err)
               : RUMOR_OK;
}

rumor_status rumor_inflow_peek(rumor_inflow *inflow, rumor_frame_in *frame, rumor_error *err)
{
    *frame = (rumor_frame_in){0};
    RUMOR_TRY(post_receives(inflow, err));
    size_t slot = inflow->oldest;
    rumor_ticket ticket = inflow->awaited[slot].ticket;
    if (inflow->in_flight == 0 || rumor_channel_is_pending(inflow->kit->channel, ticket)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_channel_wait(inflow->kit->channel, ticket, err));
    *frame = (rumor_frame_in){slot_of(inflow, slot), inflow->awaited[slot].bytes,
                              inflow->awaited[slot].ends_shipment};
    return RUMOR_OK;
}

void rumor_inflow_release(rumor_inflow *inflow)
{
    inflow->oldest = (inflow->oldest + 1) % inflow->slot_count;
    inflow->in_flight--;
}

bool rumor_inflow_has_more(const rumor_inflow *inflow)
{
    return inflow->unlisted_frames > 0 || inflow->in_flight > 0 ||
           inflow->posted < inflow->manifest.count;
}

rumor_ticket rumor_inflow_awaited(const rumor_inflow *inflow)
{
    return inflow->in_flight > 0 ? inflow->awaited[inflow->oldest].ticket : inflow->manifest_ticket;
}

bool rumor_inflow_is_idle(const rumor_inflow *inflow)
{
    return inflow->in_flight == 0;
}
