#include "worker/exchange/rack.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/exchange/gradients.h"

enum {
    TRANSFERS_PER_EDGE = 3, /* the header, the snapshot and the buffers */
    BOX_ALIGNMENT = 64,
};

/* In the step's queue, a node's own collectives would wait for the round. The background queue
 * also launches no kernel, whose order NCCL would want all ranks to agree on. */
static bool uses_background(const rumor_kit *kit)
{
    return kit->sync->staleness > 1 && kit->sync->needs_peers;
}

static bool stages(const rumor_kit *kit)
{
    return uses_background(kit) && !kit->device->is_host;
}

static const Rumor__V1__Team *group_of(const rumor_rack *rack)
{
    return rumor_channel_assignment(rack->kit->channel)->group;
}

rumor_status rumor_rack_open(rumor_rack *rack, const rumor_kit *kit, uint32_t index,
                             uint32_t siblings, size_t box_bytes, rumor_error *err)
{
    rack->kit = kit;
    rack->index = index;
    rack->siblings = siblings;
    rack->box_bytes = (box_bytes + BOX_ALIGNMENT - 1) / BOX_ALIGNMENT * BOX_ALIGNMENT;
    return kit->device->ops->allocate_pinned(kit->device, sizeof *rack->sent, (void **)&rack->sent,
                                             err);
}

static void release_box(const rumor_rack *rack, rumor_box *box)
{
    rumor_device *device = rack->kit->device;
    device->ops->release(device, box->is_lent ? NULL : box->data);
    device->ops->release_pinned(device, box->staged);
    *box = (rumor_box){0};
}

void rumor_rack_close(rumor_rack *rack)
{
    if (!rack->kit) {
        return;
    }
    for (size_t i = 0; i < RUMOR_COUNT(rack->boxes); i++) {
        release_box(rack, &rack->boxes[i]);
    }
    rack->kit->device->ops->release_pinned(rack->kit->device, rack->sent);
    free(rack->transfers);
}

/* NULL for a box that needs memory of its own. */
static void *place_in_flat(const rumor_rack *rack, size_t box)
{
    const rumor_kit *kit = rack->kit;
    size_t offset = (box * rack->siblings + rack->index) * rack->box_bytes;
    bool is_free = !rumor_gradients_are_shared(kit) && !kit->sync->shares_anchor;
    return is_free && offset + rack->box_bytes <= kit->layout->flat_count * sizeof(float)
               ? (char *)kit->flat + offset
               : NULL;
}

static rumor_status make_box(rumor_rack *rack, size_t index, rumor_error *err)
{
    rumor_device *device = rack->kit->device;
    rumor_box *box = &rack->boxes[index];
    if (!box->data) {
        box->data = place_in_flat(rack, index);
        box->is_lent = box->data != NULL;
    }
    if (!box->data) {
        RUMOR_TRY(device->ops->allocate(device, rack->box_bytes, &box->data, err));
    }
    if (!stages(rack->kit)) {
        return RUMOR_OK;
    }
    /* A slice grows when its group loses a member. */
    device->ops->release_pinned(device, box->staged);
    box->staged = NULL;
    size_t bytes = rack->box_bytes / group_of(rack)->size + rack->kit->sync->wire->block_bytes;
    return device->ops->allocate_pinned(device, bytes, &box->staged, err);
}

rumor_status rumor_rack_fit(rumor_rack *rack, size_t edges, size_t inboxes, rumor_error *err)
{
    free(rack->transfers);
    rack->transfers = calloc(TRANSFERS_PER_EDGE * edges + 1, sizeof(rumor_transfer));
    if (!rack->transfers) {
        return rumor_fail_memory(err, "a round's transfers");
    }
    for (size_t i = 0; i < RUMOR_COUNT(rack->boxes); i++) {
        if (edges > 0 && i <= inboxes) {
            RUMOR_TRY(make_box(rack, i, err));
        } else {
            release_box(rack, &rack->boxes[i]);
        }
    }
    return RUMOR_OK;
}

static rumor_slice own_slice(const rumor_rack *rack, const rumor_load *load)
{
    const Rumor__V1__Team *group = group_of(rack);
    return rumor_codec_slice(rack->kit->sync->wire, load->range, group->size, group->index);
}

static rumor_transfer *add_edge(rumor_rack *rack, const rumor_load *load, rumor_transfer *next,
                                uint32_t peer, bool is_send, size_t inbox)
{
    const rumor_box *box = &rack->boxes[is_send ? 0 : 1 + inbox];
    rumor_slice slice = own_slice(rack, load);
    next[0] = (rumor_transfer){.peer = peer,
                               .is_send = is_send,
                               .on_host = true,
                               .data = is_send ? rack->sent : &rack->received[inbox],
                               .bytes = sizeof(rumor_snapshot_header)};
    next[1] = (rumor_transfer){.peer = peer,
                               .is_send = is_send,
                               .data = box->staged ? box->staged : (char *)box->data + slice.offset,
                               .bytes = slice.bytes};
    return rumor_buffers_add_transfer(load->buffers, next + 2, peer, is_send, inbox);
}

static rumor_status post_gathers(rumor_rack *rack, const rumor_load *load, void *stream,
                                 rumor_error *err)
{
    const rumor_wire *wire = rack->kit->sync->wire;
    for (size_t i = 0; group_of(rack)->size > 1 && i < load->edges->n_receives; i++) {
        RUMOR_TRY(rumor_channel_gather(rack->kit->channel, rack->boxes[1 + i].data,
                                       rumor_codec_blocks(wire, load->range), wire->block_bytes,
                                       stream, &rack->ticket, err));
    }
    return RUMOR_OK;
}

static rumor_status post_in_background(rumor_rack *rack, const rumor_load *load, size_t count,
                                       void *stream, rumor_error *err)
{
    rumor_device *device = rack->kit->device;
    if (stages(rack->kit)) {
        const rumor_box *outbox = &rack->boxes[0];
        rumor_slice slice = own_slice(rack, load);
        RUMOR_TRY(rumor_device_copy_now(device, outbox->staged, (char *)outbox->data + slice.offset,
                                        slice.bytes, stream, err));
    }
    return rumor_channel_post_background(rack->kit->channel, rack->transfers, count, &rack->ticket,
                                         err);
}

rumor_status rumor_rack_post(rumor_rack *rack, const rumor_load *load, void *stream,
                             rumor_error *err)
{
    const Rumor__V1__OwnRound *edges = load->edges;
    rumor_transfer *next = rack->transfers;
    for (size_t i = 0; i < edges->n_sends; i++) {
        next = add_edge(rack, load, next, edges->sends[i]->peer, true, 0);
    }
    for (size_t i = 0; i < edges->n_receives; i++) {
        next = add_edge(rack, load, next, edges->receives[i]->peer, false, i);
    }
    size_t count = (size_t)(next - rack->transfers);
    rack->ticket = 0;
    if (count == 0) {
        return RUMOR_OK;
    }
    if (uses_background(rack->kit)) {
        return post_in_background(rack, load, count, stream, err);
    }
    RUMOR_TRY(
        rumor_channel_post(rack->kit->channel, rack->transfers, count, stream, &rack->ticket, err));
    return post_gathers(rack, load, stream, err);
}

bool rumor_rack_is_pending(const rumor_rack *rack)
{
    return rumor_channel_is_pending(rack->kit->channel, rack->ticket);
}

rumor_status rumor_rack_collect(rumor_rack *rack, const rumor_load *load, void *stream,
                                rumor_error *err)
{
    const rumor_kit *kit = rack->kit;
    RUMOR_TRY(rumor_channel_wait(kit->channel, rack->ticket, err));
    if (!uses_background(kit)) {
        return RUMOR_OK;
    }
    rumor_slice slice = own_slice(rack, load);
    for (size_t i = 0; stages(kit) && i < load->edges->n_receives; i++) {
        const rumor_box *inbox = &rack->boxes[1 + i];
        RUMOR_TRY(kit->device->ops->copy(kit->device, (char *)inbox->data + slice.offset,
                                         inbox->staged, slice.bytes, stream, err));
    }
    RUMOR_TRY(post_gathers(rack, load, stream, err));
    return rumor_channel_wait(kit->channel, rack->ticket, err);
}
