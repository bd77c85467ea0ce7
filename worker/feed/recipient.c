#include "worker/feed/recipient.h"

#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/feed/inflow.h"
#include "worker/feed/sizes.h"
#include "worker/feed/stock.h"

#define FEED(name) RUMOR__V1__FEED__FEED_##name

/* An order comes at least this often, since it frees the donor's frames. */
enum { FRAMES_AN_ORDER = 32 };
enum { PLAIN_QUOTAS = 4 };
enum { MOST_QUOTA_BYTES = 256 << 20, MOST_DOUBLINGS = 3, LEAST_BUSY_MS = 40, MOST_BUSY_MS = 2000 };

typedef struct source {
    struct source *next;
    rumor_account account;
    uint32_t began; /* see rumor_hello */
    uint64_t applied_frames;
    size_t quota_bytes;

    /* Within one epoch. */
    enum { AWAITS_HELLO, ADOPTS, FLOWS } stage;
    rumor_hello hello;
    rumor_order order;
    rumor_ticket ticket; /* of the hello, and then of the last order */
    size_t orphans;      /* that it is still to adopt */
    bool owes_order;
    enum { NO_ECHO, ECHO_IS_DUE, ECHO_IS_ORDERED } echo;
    int64_t burst_ms, piece_ms; /* when the first and the last of a run of pieces came */
    uint32_t doublings;         /* of its quota since then */
    rumor_inflow inflow;
} source;

struct rumor_recipient {
    const rumor_kit *kit;
    Rumor__V1__Feed feed;
    rumor_stock stock;
    source *sources;
    size_t source_count;
    size_t unanswered; /* hellos */
    bool is_forgotten;
    bool is_busy;
    uint64_t frames;
    void *pinned;  /* a frame */
    void *scratch; /* two frames, on the device */

    enum { NOT_NEEDED, LACKING, ORDERED, OFFERED } extras_are;
    uint32_t extras_donor;
    uint64_t extras_ordinal;
    rumor_offer offer;
    rumor_spool extras;
};

rumor_recipient *rumor_recipient_create(const rumor_kit *kit)
{
    rumor_recipient *recipient = calloc(1, sizeof *recipient);
    if (recipient) {
        recipient->kit = kit;
    }
    return recipient;
}

static bool has_extras(const rumor_recipient *self)
{
    return self->extras_are == OFFERED && self->extras.filled == self->extras.size;
}

static bool owes_extras(const rumor_recipient *self, const source *from)
{
    return self->extras_are >= ORDERED && self->extras_donor == from->account.rank &&
           !has_extras(self);
}

static void end_feed(rumor_recipient *self, source *from)
{
    rumor_stock_close_account(&self->stock, &from->account);
    from->began = 0;
    from->applied_frames = 0;
    if (owes_extras(self, from)) {
        rumor_spool_close(&self->extras);
        self->extras_are = LACKING;
    }
}

static void remove_source(rumor_recipient *self, source **place)
{
    source *from = *place;
    end_feed(self, from);
    rumor_inflow_close(&from->inflow);
    *place = from->next;
    free(from);
}

void rumor_recipient_close(rumor_recipient *recipient)
{
    while (recipient->sources) {
        remove_source(recipient, &recipient->sources);
    }
    rumor_device *device = recipient->kit->device;
    device->ops->release_pinned(device, recipient->pinned);
    device->ops->release(device, recipient->scratch);
    rumor_stock_close(&recipient->stock);
    rumor_spool_close(&recipient->extras);
    *recipient = (rumor_recipient){.kit = recipient->kit};
}

void rumor_recipient_destroy(rumor_recipient *recipient)
{
    if (recipient) {
        rumor_recipient_close(recipient);
    }
    free(recipient);
}

void rumor_recipient_forget(rumor_recipient *recipient)
{
    recipient->is_forgotten = true;
}

static rumor_status take_stock(rumor_recipient *self, const rumor_state *state, rumor_error *err)
{
    rumor_pieces pieces;
    rumor_status status = rumor_feed_list_pieces(self->kit, state, &pieces, err);
    bool is_same = self->scratch && !self->is_forgotten && pieces.form == self->stock.pieces.form;
    if (status != RUMOR_OK || is_same) {
        rumor_pieces_free(&pieces);
        return status;
    }
    rumor_recipient_close(self);
    RUMOR_TRY(rumor_stock_open(&self->stock, pieces, err));
    rumor_device *device = self->kit->device;
    size_t frame_bytes = rumor_feed_frame_bytes(&self->stock.pieces);
    RUMOR_TRY(device->ops->allocate_pinned(device, frame_bytes, &self->pinned, err));
    return device->ops->allocate(device, 2 * frame_bytes, &self->scratch, err);
}

static bool is_own_feed(const Rumor__V1__Copy *copy, uint32_t rank)
{
    return copy->target == rank && copy->feed != FEED(NONE);
}

static void remove_lost_sources(rumor_recipient *self, uint32_t rank)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->kit->channel);
    for (source **place = &self->sources; *place;) {
        bool stays = false;
        for (size_t i = 0; i < assignment->n_copies; i++) {
            const Rumor__V1__Copy *copy = assignment->copies[i];
            stays |= is_own_feed(copy, rank) && copy->source == (*place)->account.rank &&
                     (copy->feed == self->feed || copy->feed == FEED(REMAINDER));
        }
        if (stays) {
            place = &(*place)->next;
        } else {
            remove_source(self, place);
        }
    }
}

static rumor_status await_hello(rumor_recipient *self, uint32_t donor, rumor_error *err)
{
    source **place = &self->sources;
    while (*place && (*place)->account.rank != donor) {
        place = &(*place)->next;
    }
    if (!*place && (*place = calloc(1, sizeof **place))) {
        (*place)->account.rank = donor;
        (*place)->quota_bytes = rumor_feed_get_sizes()->first_quota_bytes;
    }
    source *from = *place;
    if (!from) {
        return rumor_fail_memory(err, "a feed");
    }
    rumor_inflow_close(&from->inflow);
    from->stage = AWAITS_HELLO;
    from->echo = NO_ECHO;
    from->piece_ms = 0;
    self->unanswered = ++self->source_count;
    return rumor_channel_start_move(self->kit->channel, donor, false, &from->hello,
                                    sizeof from->hello, &from->ticket, err);
}

rumor_status rumor_recipient_open(rumor_recipient *recipient, const rumor_state *state,
                                  rumor_needs needs, rumor_error *err)
{
    RUMOR_TRY(take_stock(recipient, state, err));
    remove_lost_sources(recipient, needs.rank);
    if (needs.needs_extras && recipient->extras_are == NOT_NEEDED) {
        recipient->extras_are = LACKING;
    }
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(recipient->kit->channel);
    recipient->source_count = 0;
    recipient->is_busy = false;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        if (is_own_feed(assignment->copies[i], needs.rank)) {
            recipient->feed = assignment->copies[i]->feed;
            RUMOR_TRY(await_hello(recipient, assignment->copies[i]->source, err));
        }
    }
    rumor_stock_want(&recipient->stock, needs.layers,
                     recipient->feed == FEED(PIECES) ? RUMOR_LAYERS
                                                     : rumor_change_layer(recipient->kit));
    return RUMOR_OK;
}

static rumor_status take_hello(rumor_recipient *self, source *from, rumor_error *err)
{
    const rumor_hello *hello = &from->hello;
    bool is_remainder = self->feed == FEED(REMAINDER);
    if (!is_remainder && hello->form != self->stock.pieces.form) {
        return rumor_fail(err, RUMOR_INVALID,
                          "its tensors differ from rank %u's in name, order, type or size",
                          from->account.rank);
    }
    bool goes_on = hello->began != 0 && hello->began == from->began;
    if (goes_on) {
        rumor_stock_take_back(&self->stock, &from->account, hello->answered);
        if (owes_extras(self, from) && self->extras_ordinal >= hello->answered) {
            self->extras_are = LACKING;
        }
    } else {
        end_feed(self, from);
        from->began = rumor_channel_epoch(self->kit->channel);
    }
    from->order.goes_on = goes_on;
    from->stage = ADOPTS;
    size_t orphans = is_remainder ? 0 : rumor_stock_count_orphans(&self->stock, hello);
    from->orphans = (orphans + self->unanswered - 1) / self->unanswered;
    uint64_t left_frames = goes_on ? hello->frames - from->applied_frames : 0;
    return rumor_inflow_open(&from->inflow, self->kit, from->account.rank,
                             is_remainder ? left_frames : UINT64_MAX,
                             rumor_feed_frame_bytes(&self->stock.pieces),
                             rumor_feed_get_sizes()->least_window_bytes / self->source_count, err);
}

static void order_extras(rumor_recipient *self, source *from)
{
    from->order.items[from->order.count++] = (rumor_order_item){RUMOR_ORDER_EXTRAS, .count = 1};
    self->extras_are = ORDERED;
    self->extras_donor = from->account.rank;
    self->extras_ordinal = from->account.ordered++;
}

/* Towards the end each donor gets a part of the rest, or a slow one would hold up the heal. */
static void order_more(rumor_recipient *self, source *from)
{
    if (from->echo == ECHO_IS_DUE) {
        from->order.items[from->order.count++] = (rumor_order_item){RUMOR_ORDER_ECHO, .count = 1};
        from->account.ordered++;
        from->echo = ECHO_IS_ORDERED;
    }
    size_t part =
        RUMOR_MAX(self->stock.missing_bytes / self->source_count, self->stock.pieces.most_bytes);
    /* A donor answers between its steps, so what is not ordered ahead costs one of them. */
    bool holds_up_changes = self->feed == FEED(CHANGES);
    size_t due_bytes = RUMOR_MIN(from->quota_bytes * (holds_up_changes ? 1 : PLAIN_QUOTAS), part);
    if (from->account.due_bytes <= due_bytes / 2) {
        rumor_stock_order(&self->stock, &from->account, due_bytes, &from->order);
    }
    /* They come last, and with them the step. */
    if (rumor_stock_has_ordered_all(&self->stock) && self->extras_are == LACKING &&
        (!holds_up_changes || from->account.due_bytes <= self->stock.pieces.most_bytes) &&
        from->order.count < RUMOR_ORDER_ITEMS) {
        order_extras(self, from);
    }
}

static rumor_status send_order(rumor_recipient *self, source *from, rumor_error *err)
{
    rumor_order *order = &from->order;
    order->count = 0;
    bool answers_hello = from->stage == ADOPTS;
    if (answers_hello) {
        rumor_stock_adopt(&self->stock, &from->account, &from->hello, &from->orphans, order);
        order->has_more = from->orphans > 0;
        from->stage = order->has_more ? ADOPTS : FLOWS;
        if (!order->has_more && --self->unanswered == 0 && self->feed == FEED(CHANGES)) {
            rumor_stock_drop_orphans(&self->stock);
        }
    }
    bool flows = from->stage == FLOWS && self->feed != FEED(REMAINDER);
    if (flows) {
        order_more(self, from);
    }
    bool is_due =
        from->owes_order || from->applied_frames >= order->applied_frames + FRAMES_AN_ORDER;
    if (!answers_hello && !(flows && (is_due || order->count > 0))) {
        return RUMOR_OK;
    }
    from->owes_order = false;
    order->is_busy = self->is_busy;
    order->applied_frames = from->applied_frames;
    return rumor_channel_start_move(self->kit->channel, from->account.rank, true, order,
                                    sizeof *order, &from->ticket, err);
}

static rumor_status compare(rumor_recipient *self, source *from, const rumor_record *record,
                            void *stream, rumor_error *err)
{
    const rumor_pieces *pieces = &self->stock.pieces;
    RUMOR_TRY(rumor_piece_read(pieces, record->piece, self->pinned, stream, err));
    RUMOR_TRY(self->kit->device->ops->synchronize(self->kit->device, stream, err));
    rumor_piece_hash own = rumor_piece_digest(pieces, record->piece, self->pinned);
    rumor_stock_note_hash(&self->stock, &from->account, record->piece,
                          memcmp(&own, record + 1, sizeof own) == 0);
    return RUMOR_OK;
}

static void note_piece(source *from)
{
    int64_t now_ms = rumor_now_ms();
    from->burst_ms = from->piece_ms == 0 || from->doublings > 0 ? now_ms : from->burst_ms;
    from->piece_ms = now_ms;
    from->doublings = 0;
}

/* The quota grows until it keeps the link busy through one of the donor's steps. More would only
 * hold up the changes behind it. */
static void note_idleness(source *from)
{
    int64_t busy_ms =
        RUMOR_MAX(RUMOR_MIN(from->piece_ms - from->burst_ms, MOST_BUSY_MS), LEAST_BUSY_MS);
    if (from->piece_ms != 0 && from->doublings < MOST_DOUBLINGS &&
        rumor_now_ms() > from->piece_ms + (busy_ms << from->doublings) / 2) {
        from->quota_bytes = RUMOR_MIN(2 * from->quota_bytes, (size_t)MOST_QUOTA_BYTES);
        from->doublings++;
    }
}

static bool is_expected(const rumor_recipient *self, const source *from, const rumor_record *record)
{
    switch (record->kind) {
    case RUMOR_RECORD_STAMP:
        return record->bytes == sizeof from->account.stamped;
    case RUMOR_RECORD_GAP:
    case RUMOR_RECORD_ECHO:
        return true;
    case RUMOR_RECORD_OFFER:
        return owes_extras(self, from) && self->extras_are == ORDERED &&
               record->bytes == sizeof self->offer;
    case RUMOR_RECORD_EXTRAS:
        return owes_extras(self, from) && self->extras_are == OFFERED;
    default:
        return record->kind <= RUMOR_RECORD_CHANGE &&
               rumor_stock_expects(&self->stock, &from->account, record);
    }
}

static rumor_status apply(rumor_recipient *self, source *from, const rumor_record *record,
                          void *stream, rumor_error *err)
{
    switch (record->kind) {
    case RUMOR_RECORD_HASH:
        return compare(self, from, record, stream, err);
    case RUMOR_RECORD_PIECE:
        note_piece(from);
        rumor_stock_note_piece(&self->stock, &from->account, record);
        return rumor_piece_write(&self->stock.pieces, record->piece, record + 1, stream, err);
    case RUMOR_RECORD_CHANGE:
        rumor_stock_note_change(&self->stock, record);
        return rumor_change_repeat(self->kit, &self->stock.pieces, record, self->scratch, stream,
                                   err);
    case RUMOR_RECORD_STAMP:
        from->account.stamp = record->stamp;
        memcpy(&from->account.stamped, record + 1, sizeof from->account.stamped);
        return RUMOR_OK;
    case RUMOR_RECORD_GAP:
        rumor_stock_note_gap(&self->stock, &from->account);
        return RUMOR_OK;
    case RUMOR_RECORD_ECHO:
        from->echo = NO_ECHO;
        return RUMOR_OK;
    case RUMOR_RECORD_OFFER:
        memcpy(&self->offer, record + 1, sizeof self->offer);
        self->extras_are = OFFERED;
        rumor_spool_close(&self->extras);
        return rumor_offer_make_room(&self->offer, &self->extras, err);
    default:
        return rumor_spool_append(&self->extras, record + 1, record->bytes, err);
    }
}

static rumor_status apply_frame(rumor_recipient *self, source *from, rumor_frame_in frame,
                                void *stream, rumor_error *err)
{
    for (size_t done = 0; done < frame.bytes;) {
        const rumor_record *record = (const void *)(frame.data + done);
        bool is_whole = frame.bytes - done >= sizeof *record &&
                        frame.bytes - done - sizeof *record >= record->bytes;
        if (!is_whole || !is_expected(self, from, record)) {
            return rumor_fail(err, RUMOR_INVALID, "rank %u sent a record that was not ordered",
                              from->account.rank);
        }
        RUMOR_TRY(apply(self, from, record, stream, err));
        done += sizeof *record + rumor_record_padded(record->bytes);
    }
    from->applied_frames++;
    from->owes_order |= frame.ends_shipment;
    self->frames++;
    return self->kit->device->ops->synchronize(self->kit->device, stream, err);
}

/* Sets *has_moved if anything had come. */
static rumor_status serve(rumor_recipient *self, source *from, bool *has_moved, void *stream,
                          rumor_error *err)
{
    rumor_channel *channel = self->kit->channel;
    rumor_frame_in frame = {0};
    RUMOR_TRY(from->stage == FLOWS ? rumor_inflow_peek(&from->inflow, &frame, err) : RUMOR_OK);
    if (frame.data) {
        RUMOR_TRY(apply_frame(self, from, frame, stream, err));
        rumor_inflow_release(&from->inflow);
        *has_moved = true;
    } else if (from->stage == FLOWS && rumor_inflow_is_idle(&from->inflow)) {
        note_idleness(from);
    }
    if (rumor_channel_is_pending(channel, from->ticket)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_channel_wait(channel, from->ticket, err));
    *has_moved |= from->stage != FLOWS;
    RUMOR_TRY(from->stage == AWAITS_HELLO ? take_hello(self, from, err) : RUMOR_OK);
    return send_order(self, from, err);
}

static rumor_ticket awaited_from(const rumor_recipient *self, const source *from)
{
    rumor_ticket frame = from->stage == FLOWS ? rumor_inflow_awaited(&from->inflow) : 0;
    bool is_pending = rumor_channel_is_pending(self->kit->channel, from->ticket);
    return frame == 0 && is_pending ? from->ticket : frame;
}

rumor_status rumor_recipient_advance(rumor_recipient *recipient, rumor_ticket *awaited,
                                     void *stream, rumor_error *err)
{
    bool has_moved = false;
    *awaited = 0;
    for (source *from = recipient->sources; from; from = from->next) {
        RUMOR_TRY(serve(recipient, from, &has_moved, stream, err));
        *awaited = *awaited ? *awaited : awaited_from(recipient, from);
    }
    *awaited = has_moved ? 0 : *awaited;
    return RUMOR_OK;
}

void rumor_recipient_set_busy(rumor_recipient *recipient, bool is_busy)
{
    recipient->is_busy = is_busy;
    for (source *from = recipient->sources; from; from = from->next) {
        from->owes_order = true;
        from->echo = is_busy ? NO_ECHO : ECHO_IS_DUE;
    }
}

void rumor_recipient_drop_extras(rumor_recipient *recipient)
{
    rumor_spool_close(&recipient->extras);
    recipient->extras_are = NOT_NEEDED;
}

rumor_delivery rumor_recipient_look(rumor_recipient *recipient)
{
    const rumor_stock *stock = &recipient->stock;
    rumor_delivery delivery = {.bytes = stock->come_bytes + stock->missing_bytes +
                                        recipient->extras.size,
                               .come_bytes = stock->come_bytes + recipient->extras.filled,
                               .frames = recipient->frames,
                               .awaited = RUMOR_NO_RANK,
                               .offer = has_extras(recipient) ? &recipient->offer : NULL,
                               .extras = &recipient->extras};
    bool is_remainder = recipient->feed == FEED(REMAINDER);
    for (source *from = recipient->sources; from; from = from->next) {
        bool owes = is_remainder
                        ? awaited_from(recipient, from) != 0 || rumor_inflow_has_more(&from->inflow)
                        : from->account.due_bytes > 0 || owes_extras(recipient, from);
        delivery.has_frames_on_way |= !rumor_inflow_is_idle(&from->inflow);
        owes = recipient->is_busy ? !from->order.is_busy : owes || from->echo != NO_ECHO;
        if (owes || from->stage != FLOWS) {
            delivery.awaited = (int32_t)from->account.rank;
        }
    }
    bool lacks = stock->missing > 0 || recipient->extras_are == LACKING;
    delivery.is_whole =
        delivery.awaited == RUMOR_NO_RANK && (is_remainder || recipient->is_busy || !lacks);
    return delivery;
}
