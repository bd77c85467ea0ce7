/* Taking a node's change in a fragment. That alters no state, so an offer can be dropped at any
 * time: the change is still in the weights. */
#include "worker/method/stream/internal.h"

/* Until its last offer has landed, a fragment's change still contains that one. */
static bool is_free(const void *context, uint32_t number)
{
    const rumor_turn *turn = context;
    const rumor_stream *self = turn->state;
    uint32_t fragments = self->cut.fragments;
    for (uint32_t at = rumor_stream_landed(turn); at < number; at++) {
        if (self->offers[at % RUMOR_FLIGHT_SLOTS] && (number - at) % fragments == 0) {
            return false;
        }
    }
    return true;
}

static rumor_status take_spare(rumor_turn *turn, rumor_offer **out, rumor_error *err)
{
    rumor_stream *self = turn->state;
    rumor_device *device = turn->kit->device;
    *out = self->spare_offers;
    if (*out) {
        self->spare_offers = (*out)->next_spare;
        return RUMOR_OK;
    }
    return device->ops->allocate_pinned(device, sizeof **out + rumor_cut_room(&self->cut),
                                        (void **)out, err);
}

static rumor_status encode(rumor_turn *turn, uint32_t number, char *box, rumor_error *err)
{
    const rumor_cut *cut = &((const rumor_stream *)turn->state)->cut;
    const rumor_range *ranges = rumor_cut_ranges(cut, number);
    for (size_t i = 0; i < cut->sections; i++) {
        if (ranges[i].count > 0) {
            RUMOR_TRY(rumor_engine_encode_change(turn->kit->optimizer, &ranges[i], cut->wire,
                                                 (rumor_rounding){0}, box, turn->stream, err));
            box += rumor_cut_bytes(cut, ranges[i].count);
        }
    }
    return RUMOR_OK;
}

static rumor_status fill(rumor_turn *turn, uint32_t number, rumor_offer *offer, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    const rumor_kit *kit = turn->kit;
    rumor_device *device = kit->device;
    *offer = (rumor_offer){.magnitude = rumor_guard_magnitude(kit->guard),
                           .step = rumor_channel_progress(kit->channel).step,
                           .steps_taken = self->steps_taken,
                           .history = self->histories[number % self->cut.fragments]};
    RUMOR_TRY(
        rumor_engine_read_magnitude(kit->optimizer, &offer->magnitude.now, turn->stream, err));
    RUMOR_TRY(rumor_samples_take(kit, &self->cut, number, &offer->anchor, turn->stream, err));
    const rumor_window *window = rumor_cut_window(&self->cut, number);
    for (size_t i = 0; window && i < window->count; i++) {
        const rumor_pane *pane = &window->panes[i];
        RUMOR_TRY(device->ops->copy(device, offer->box + self->cut.most_bytes + pane->place,
                                    rumor_pane_address(pane), pane->bytes, turn->stream, err));
    }
    if (device->is_host) {
        return encode(turn, number, offer->box, err);
    }
    RUMOR_TRY(encode(turn, number, self->boxes, err));
    RUMOR_TRY(device->ops->copy(device, offer->box, self->boxes,
                                rumor_cut_box_bytes(&self->cut, number), turn->stream, err));
    return rumor_channel_post_unconfirmed(kit->channel, NULL, 0, turn->stream, &offer->ticket, err);
}

rumor_status rumor_stream_offer(rumor_turn *turn, uint32_t count, bool is_patient, rumor_error *err)
{
    rumor_stream *self = turn->state;
    /* Patient ranks must all decide alike, so not by how far their threads have got. */
    uint32_t most_waiting = is_patient ? RUMOR_MOST_IN_FLIGHT : count;
    uint32_t number = 0;
    for (uint32_t i = 0; i < count && self->offer_count + 1 < RUMOR_MOST_IN_FLIGHT + count &&
                         rumor_courier_promise(self->courier, most_waiting, is_free, turn, &number);
         i++) {
        rumor_offer **offer = &self->offers[number % RUMOR_FLIGHT_SLOTS];
        RUMOR_TRY(take_spare(turn, offer, err));
        self->offer_count++;
        RUMOR_TRY(fill(turn, number, *offer, err));
        rumor_courier_offer(self->courier, number, *offer);
    }
    return RUMOR_OK;
}

void rumor_stream_take_back(rumor_stream *self, uint32_t number)
{
    rumor_offer **offer = &self->offers[number % RUMOR_FLIGHT_SLOTS];
    if (*offer) {
        (*offer)->next_spare = self->spare_offers;
        self->spare_offers = *offer;
        self->offer_count--;
        *offer = NULL;
    }
}

void rumor_stream_free_offers(rumor_turn *turn)
{
    rumor_stream *self = turn->state;
    rumor_device *device = turn->kit->device;
    for (uint32_t i = 0; i < RUMOR_FLIGHT_SLOTS; i++) {
        rumor_stream_take_back(self, i);
    }
    while (self->spare_offers) {
        rumor_offer *offer = self->spare_offers;
        self->spare_offers = offer->next_spare;
        device->ops->release_pinned(device, offer);
    }
}
