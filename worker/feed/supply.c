#include "worker/feed/supply.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/state/extras.h"

#define FEED(name) RUMOR__V1__FEED__FEED_##name

/* Changes could take every frame for ever, so a byte of pieces is due for so many of theirs. */
enum { CHANGE_BYTES_A_BYTE = 4 };
/* Beyond that, pieces leave frames to the changes, which cannot be put off. */
static const double MOST_FULLNESS = 0.75;

rumor_supply *rumor_supply_create(const rumor_history *history, const rumor_pieces *pieces,
                                  uint32_t peer)
{
    rumor_supply *supply = calloc(1, sizeof *supply);
    if (supply) {
        supply->outflow = (rumor_outflow){.kit = history->kit, .peer = peer};
        supply->history = history;
        supply->pieces = pieces;
    }
    return supply;
}

static const rumor_kit *kit_of(const rumor_supply *self)
{
    return self->outflow.kit;
}

void rumor_supply_abandon(rumor_supply *supply)
{
    free(supply->followed);
    supply->followed = NULL;
    supply->began = supply->epoch = 0;
}

void rumor_supply_note_gap(rumor_supply *supply)
{
    if (supply->followed) {
        memset(supply->followed, 0, supply->pieces->count * sizeof *supply->followed);
        supply->owes_gap = true;
    }
}

static void reset(rumor_supply *self)
{
    rumor_outflow_clear(&self->outflow);
    rumor_spool_close(&self->extras);
    kit_of(self)->device->ops->release_pinned(kit_of(self)->device, self->scratch);
    self->scratch = NULL;
    free(self->followed);
    self->followed = NULL;
    self->owes_gap = false;
    self->answered = self->sent_extras = self->change_bytes = 0;
}

void rumor_supply_destroy(rumor_supply *supply)
{
    reset(supply);
    free(supply->items);
    free(supply);
}

static rumor_status expect_order(rumor_supply *self, size_t place, rumor_error *err)
{
    return rumor_channel_start_move(kit_of(self)->channel, self->outflow.peer, false,
                                    &self->orders[place], sizeof(rumor_order),
                                    &self->tickets[place], err);
}

rumor_status rumor_supply_say_hello(rumor_supply *supply, Rumor__V1__Feed feed, rumor_error *err)
{
    const rumor_kit *kit = kit_of(supply);
    if (supply->owes_gap || (feed != supply->feed && feed != FEED(REMAINDER))) {
        rumor_supply_abandon(supply);
    }
    supply->feed = feed;
    supply->next_order = supply->first_item = supply->item_count = 0;
    supply->hello = (rumor_hello){.form = supply->pieces->form,
                                  .frames = supply->outflow.filled_frames,
                                  .answered = supply->answered,
                                  .began = supply->began,
                                  .oldest_stamp = supply->history->since,
                                  .stamp = rumor_change_stamp(kit)};
    rumor_ticket ticket = 0;
    RUMOR_TRY(rumor_channel_start_move(kit->channel, supply->outflow.peer, true, &supply->hello,
                                       sizeof supply->hello, &ticket, err));
    /* Copies with that peer follow a remainder, and no receive may be left over for them. */
    size_t count = feed == FEED(REMAINDER) ? 1 : RUMOR_AWAITED_ORDERS;
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(expect_order(supply, i, err));
    }
    supply->epoch = rumor_channel_epoch(kit->channel);
    return RUMOR_OK;
}

bool rumor_supply_is_open(const rumor_supply *supply)
{
    return supply->epoch == rumor_channel_epoch(kit_of(supply)->channel);
}

void rumor_supply_set_window(rumor_supply *supply, size_t bytes)
{
    supply->outflow.most_frames = RUMOR_MAX(bytes / rumor_feed_frame_bytes(supply->pieces), 1);
}

static rumor_status keep_item(rumor_supply *self, rumor_order_item item, rumor_error *err)
{
    if (self->first_item == self->item_count) {
        self->first_item = self->item_count = 0;
    }
    if (self->item_count == self->item_room) {
        size_t room = 2 * self->item_room + RUMOR_ORDER_ITEMS;
        rumor_order_item *items = reallocarray(self->items, room, sizeof *items);
        if (!items) {
            return rumor_fail_memory(err, "a feed's orders");
        }
        self->items = items;
        self->item_room = room;
    }
    self->items[self->item_count++] = item;
    return RUMOR_OK;
}

static rumor_status take_item(rumor_supply *self, rumor_order_item item, rumor_error *err)
{
    if (item.kind > RUMOR_ORDER_ECHO || item.count == 0 ||
        (uint64_t)item.first + item.count > RUMOR_MAX(self->pieces->count, 1)) {
        return rumor_fail(err, RUMOR_INVALID, "rank %u ordered a piece that does not exist",
                          self->outflow.peer);
    }
    return keep_item(self, item, err);
}

static rumor_status begin_feed(rumor_supply *self, rumor_error *err)
{
    reset(self);
    self->began = self->epoch;
    self->outflow.frame_bytes = rumor_feed_frame_bytes(self->pieces);
    if (self->feed != FEED(CHANGES) || rumor_change_layer(kit_of(self)) == RUMOR_LAYERS) {
        return RUMOR_OK;
    }
    self->followed = calloc(self->pieces->count + 1, sizeof *self->followed);
    return self->followed ? RUMOR_OK : rumor_fail_memory(err, "a feed");
}

/* A remainder has only one. Its other places hold orders that were taken in earlier epochs. */
static bool gets_more_orders(const rumor_supply *self)
{
    return self->feed != FEED(REMAINDER);
}

/* Waits for the next order. `has_more` may be NULL. */
static rumor_status take_order(rumor_supply *self, bool is_first, bool *has_more, rumor_error *err)
{
    size_t place = self->next_order;
    RUMOR_TRY(rumor_channel_wait(kit_of(self)->channel, self->tickets[place], err));
    const rumor_order *order = &self->orders[place];
    bool goes_on = order->goes_on && self->began != 0;
    RUMOR_TRY(is_first && !goes_on ? begin_feed(self, err) : RUMOR_OK);
    self->is_busy = order->is_busy;
    rumor_outflow_note_applied(&self->outflow, order->applied_frames);
    for (uint32_t i = 0; i < RUMOR_MIN(order->count, (uint32_t)RUMOR_ORDER_ITEMS); i++) {
        RUMOR_TRY(take_item(self, order->items[i], err));
    }
    if (has_more) {
        *has_more = order->has_more && gets_more_orders(self);
    }
    self->next_order = (place + 1) % RUMOR_AWAITED_ORDERS;
    rumor_status status = gets_more_orders(self) ? expect_order(self, place, err) : RUMOR_OK;
    /* Its place holds an order that has been taken. */
    self->epoch = status == RUMOR_OK ? self->epoch : 0;
    return status;
}

rumor_status rumor_supply_listen(rumor_supply *supply, rumor_error *err)
{
    while (
        !rumor_channel_is_pending(kit_of(supply)->channel, supply->tickets[supply->next_order])) {
        RUMOR_TRY(take_order(supply, false, NULL, err));
    }
    return RUMOR_OK;
}

bool rumor_supply_has_work(const rumor_supply *supply)
{
    return supply->first_item < supply->item_count || supply->sent_extras < supply->extras.size ||
           supply->owes_gap;
}

/* *room is NULL if there is none, and it was not to wait or nothing would come of waiting. */
static rumor_status append(rumor_supply *self, rumor_record record, bool waits, void **room,
                           void *stream, rumor_error *err)
{
    record.stamp = record.stamp ? record.stamp : rumor_change_stamp(kit_of(self));
    while (!(*room = rumor_outflow_append(&self->outflow, record)) && waits && !self->is_busy &&
           gets_more_orders(self) && rumor_supply_is_open(self) &&
           !rumor_outflow_is_empty(&self->outflow)) {
        RUMOR_TRY(rumor_outflow_send(&self->outflow, stream, err));
        RUMOR_TRY(take_order(self, false, NULL, err));
    }
    return RUMOR_OK;
}

/* Each of these sets *has_room to false if it could not answer. */

static rumor_status append_sign(rumor_supply *self, rumor_record_kind kind, bool *has_room,
                                void *stream, rumor_error *err)
{
    void *room = NULL;
    RUMOR_TRY(append(self, (rumor_record){kind, .bytes = sizeof self->answered}, true, &room,
                     stream, err));
    *has_room = room != NULL;
    if (room) {
        memcpy(room, &self->answered, sizeof self->answered);
    }
    return RUMOR_OK;
}

static rumor_status answer_hash(rumor_supply *self, uint32_t piece, bool *has_room, void *stream,
                                rumor_error *err)
{
    rumor_device *device = kit_of(self)->device;
    *has_room = self->scratch || device->ops->allocate_pinned(device, self->outflow.frame_bytes,
                                                              &self->scratch, NULL) == RUMOR_OK;
    void *room = NULL;
    rumor_record record = {RUMOR_RECORD_HASH, piece, .bytes = sizeof(rumor_piece_hash)};
    RUMOR_TRY(*has_room ? append(self, record, false, &room, stream, err) : RUMOR_OK);
    *has_room = room != NULL;
    if (room) {
        RUMOR_TRY(rumor_piece_read(self->pieces, piece, self->scratch, stream, err));
        RUMOR_TRY(device->ops->synchronize(device, stream, err));
        *(rumor_piece_hash *)room = rumor_piece_digest(self->pieces, piece, self->scratch);
    }
    return RUMOR_OK;
}

static rumor_status answer_piece(rumor_supply *self, uint32_t piece, bool *has_room, void *stream,
                                 rumor_error *err)
{
    const rumor_piece *facts = &self->pieces->list[piece];
    void *room = NULL;
    rumor_record record = {RUMOR_RECORD_PIECE, piece, .bytes = (uint32_t)facts->bytes};
    bool is_due = self->change_bytes > 0;
    if (is_due || !self->followed || rumor_outflow_fullness(&self->outflow) < MOST_FULLNESS) {
        RUMOR_TRY(append(self, record, is_due, &room, stream, err));
    }
    *has_room = room != NULL;
    if (!room) {
        return RUMOR_OK;
    }
    self->change_bytes -= RUMOR_MIN(self->change_bytes, CHANGE_BYTES_A_BYTE * facts->bytes);
    if (self->followed && facts->layer == rumor_change_layer(kit_of(self))) {
        self->followed[piece] = true;
    }
    return rumor_piece_read(self->pieces, piece, room, stream, err);
}

static rumor_status spool_extras(rumor_supply *self, const rumor_extras *extras, rumor_error *err)
{
    rumor_spool_close(&self->extras);
    self->sent_extras = 0;
    RUMOR_TRY(rumor_spool_open(&self->extras, extras->own.size + extras->extra.size, err));
    RUMOR_TRY(rumor_spool_append(&self->extras, extras->own.bytes, extras->own.size, err));
    return rumor_spool_append(&self->extras, extras->extra.bytes, extras->extra.size, err);
}

static rumor_status answer_offer(rumor_supply *self, const rumor_state *state, bool *has_room,
                                 void *stream, rumor_error *err)
{
    void *room = NULL;
    rumor_record record = {RUMOR_RECORD_OFFER, .bytes = sizeof(rumor_offer)};
    /* Holders are ranked by epoch, so it names none that this worker may yet fail to open. */
    rumor_channel *channel = kit_of(self)->channel;
    RUMOR_TRY(rumor_channel_is_open(channel) ? append(self, record, true, &room, stream, err)
                                             : RUMOR_OK);
    *has_room = room != NULL;
    if (!room) {
        return RUMOR_OK;
    }
    rumor_spool own_copy = {0};
    rumor_extras extras;
    rumor_status status = rumor_extras_fetch(state, &own_copy, &extras, err);
    if (status == RUMOR_OK) {
        rumor_offer *offer = room;
        *offer = rumor_offer_make(state, &extras);
        offer->progress.blurred_epoch = rumor_channel_epoch(channel);
        status = spool_extras(self, &extras, err);
    }
    rumor_spool_close(&own_copy);
    return status;
}

static rumor_status send_extras(rumor_supply *self, void *stream, rumor_error *err)
{
    void *room = NULL;
    while (self->sent_extras < self->extras.size) {
        size_t bytes = RUMOR_MIN(self->extras.size - self->sent_extras, self->pieces->most_bytes);
        rumor_record record = {RUMOR_RECORD_EXTRAS, .bytes = (uint32_t)bytes};
        RUMOR_TRY(append(self, record, self->change_bytes > 0, &room, stream, err));
        if (!room) {
            return RUMOR_OK;
        }
        rumor_spool_read(&self->extras, self->sent_extras, room, bytes);
        self->sent_extras += bytes;
        self->change_bytes -= RUMOR_MIN(self->change_bytes, CHANGE_BYTES_A_BYTE * bytes);
    }
    rumor_spool_close(&self->extras);
    self->sent_extras = 0;
    return RUMOR_OK;
}

static rumor_status answer_next(rumor_supply *self, const rumor_state *state, bool *has_room,
                                void *stream, rumor_error *err)
{
    rumor_order_item item = self->items[self->first_item];
    if (item.kind == RUMOR_ORDER_EXTRAS) {
        RUMOR_TRY(answer_offer(self, state, has_room, stream, err));
    } else if (item.kind == RUMOR_ORDER_ECHO) {
        RUMOR_TRY(append_sign(self, RUMOR_RECORD_ECHO, has_room, stream, err));
    } else {
        RUMOR_TRY((item.kind == RUMOR_ORDER_HASHES ? answer_hash : answer_piece)(
            self, item.first, has_room, stream, err));
    }
    if (*has_room) {
        self->items[self->first_item] =
            (rumor_order_item){item.kind, item.first + 1, item.count - 1, item.stamp};
        self->first_item += item.count == 1;
        self->answered++;
    }
    return RUMOR_OK;
}

rumor_status rumor_supply_answer(rumor_supply *supply, const rumor_state *state, void *stream,
                                 rumor_error *err)
{
    bool has_room = true;
    rumor_status status =
        supply->owes_gap ? append_sign(supply, RUMOR_RECORD_GAP, &has_room, stream, err) : RUMOR_OK;
    supply->owes_gap &= status != RUMOR_OK || !has_room;
    /* Orders that come meanwhile wait for the next step, or that step might never come. */
    size_t end = supply->item_count;
    while (status == RUMOR_OK && has_room && supply->first_item < end) {
        status = answer_next(supply, state, &has_room, stream, err);
    }
    status = status == RUMOR_OK ? send_extras(supply, stream, err) : status;
    supply->change_bytes = 0;
    if (status != RUMOR_OK && status != RUMOR_INTERRUPTED) {
        /* A record may lack its bytes. */
        rumor_supply_abandon(supply);
    }
    return status == RUMOR_OK ? rumor_outflow_send(&supply->outflow, stream, err) : status;
}

/* `stamp` is 0 for the change just made. */
static rumor_status append_change(rumor_supply *self, uint32_t piece, const rumor_change *change,
                                  uint32_t stamp, bool *has_room, void *stream, rumor_error *err)
{
    const rumor_kit *kit = kit_of(self);
    rumor_change part = rumor_change_within(kit, change, &self->pieces->list[piece].range);
    if (part.range.count == 0) {
        return RUMOR_OK;
    }
    void *room = NULL;
    rumor_record record = {RUMOR_RECORD_CHANGE, piece, stamp,
                           (uint32_t)rumor_change_bytes(kit, &part)};
    RUMOR_TRY(append(self, record, true, &room, stream, err));
    *has_room = room != NULL;
    self->change_bytes += record.bytes;
    return room ? rumor_change_write(kit, &part, room, stream, err) : RUMOR_OK;
}

static rumor_status append_changes(rumor_supply *self, const rumor_change *change, bool *has_room,
                                   void *stream, rumor_error *err)
{
    for (uint32_t piece = 0; *has_room && piece < self->pieces->count; piece++) {
        if (self->followed[piece]) {
            RUMOR_TRY(append_change(self, piece, change, 0, has_room, stream, err));
        }
    }
    return RUMOR_OK;
}

/* These orders come first, and are answered before the state can change again. */
static rumor_status adopt(rumor_supply *self, bool *has_room, void *stream, rumor_error *err)
{
    for (; self->first_item < self->item_count; self->first_item++) {
        rumor_order_item item = self->items[self->first_item];
        if (item.kind != RUMOR_ORDER_CHANGES) {
            break;
        }
        self->answered += item.count;
        for (uint32_t piece = item.first; self->followed && piece < item.first + item.count;
             piece++) {
            self->followed[piece] = true;
            for (const rumor_past_change *past = self->history->oldest; past && *has_room;
                 past = past->newer) {
                if (past->stamp > item.stamp) {
                    RUMOR_TRY(append_change(self, piece, &past->change, past->stamp, has_room,
                                            stream, err));
                }
            }
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_supply_await_answer(rumor_supply *supply, void *stream, rumor_error *err)
{
    rumor_outflow_rewind(&supply->outflow);
    bool has_more = true;
    for (bool is_first = true; has_more; is_first = false) {
        RUMOR_TRY(take_order(supply, is_first, &has_more, err));
    }
    bool has_room = true;
    rumor_status status = adopt(supply, &has_room, stream, err);
    if (status != RUMOR_OK || !has_room) {
        rumor_supply_note_gap(supply);
    }
    return status == RUMOR_OK ? rumor_outflow_send(&supply->outflow, stream, err) : status;
}

rumor_status rumor_supply_forward(rumor_supply *supply, const rumor_change *change, bool is_last,
                                  void *stream, rumor_error *err)
{
    if (supply->owes_gap) {
        return RUMOR_OK;
    }
    bool has_room = true;
    rumor_status status = append_changes(supply, change, &has_room, stream, err);
    if (status == RUMOR_OK && has_room && is_last) {
        status = append_sign(supply, RUMOR_RECORD_STAMP, &has_room, stream, err);
    }
    if (status != RUMOR_OK || !has_room) {
        rumor_supply_note_gap(supply);
    }
    if (status == RUMOR_OK) {
        rumor_device *device = kit_of(supply)->device;
        status = rumor_supply_is_open(supply) ? rumor_outflow_send(&supply->outflow, stream, err)
                                              : device->ops->synchronize(device, stream, err);
    }
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}
