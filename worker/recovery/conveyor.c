#include "worker/recovery/conveyor.h"

#include "common/clock.h"
#include "common/macros.h"
#include "worker/feed/sizes.h"
#include "worker/state/pages.h"

/* 8 MiB in flight fill a gigabit link with a round trip of 60 ms. */
enum { MOST_SLOTS = 32 };

typedef struct {
    rumor_conveyor *conveyor;
    const rumor_pieces *pieces;
    const uint8_t *wanted;
    bool is_send;
    size_t oldest; /* the slot */
    size_t in_flight;
    size_t numbers[MOST_SLOTS]; /* of the pieces */
    rumor_ticket tickets[MOST_SLOTS];
} shipment;

rumor_status rumor_conveyor_open(rumor_conveyor *conveyor, size_t most_pieces, rumor_error *err)
{
    rumor_device *device = conveyor->device;
    conveyor->slot_count = RUMOR_MIN(RUMOR_MAX(most_pieces, 1), MOST_SLOTS);
    return device->ops->allocate_pinned(device,
                                        conveyor->slot_count * rumor_feed_get_sizes()->piece_bytes,
                                        (void **)&conveyor->slots, err);
}

void rumor_conveyor_close(rumor_conveyor *conveyor)
{
    conveyor->device->ops->release_pinned(conveyor->device, conveyor->slots);
    if (conveyor->awaited_bytes > 0) {
        rumor_control_set_copying(conveyor->control, (rumor_copying){0});
    }
}

static char *slot_of(const rumor_conveyor *self, size_t slot)
{
    return self->slots + slot * rumor_feed_get_sizes()->piece_bytes;
}

static rumor_status synchronize(const rumor_conveyor *self, rumor_error *err)
{
    return self->device->ops->synchronize(self->device, self->stream, err);
}

rumor_status rumor_conveyor_hash(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                 rumor_piece_hash *hashes, rumor_error *err)
{
    size_t count = pieces->count;
    for (size_t first = 0; first < count; first += conveyor->slot_count) {
        size_t end = RUMOR_MIN(first + conveyor->slot_count, count);
        for (size_t i = first; i < end; i++) {
            RUMOR_TRY(
                rumor_piece_read(pieces, i, slot_of(conveyor, i - first), conveyor->stream, err));
        }
        RUMOR_TRY(synchronize(conveyor, err));
        for (size_t i = first; i < end; i++) {
            hashes[i] = rumor_piece_digest(pieces, i, slot_of(conveyor, i - first));
        }
    }
    return RUMOR_OK;
}

static void note_received(rumor_conveyor *self, size_t bytes)
{
    self->received_bytes += bytes;
    rumor_control_set_copying(self->control,
                              (rumor_copying){self->peer, self->awaited_bytes, self->received_bytes,
                                              rumor_now_seconds() - self->since_seconds, false});
}

void rumor_conveyor_expect(rumor_conveyor *conveyor, uint64_t bytes)
{
    conveyor->awaited_bytes = bytes;
    conveyor->since_seconds = rumor_now_seconds();
    note_received(conveyor, 0);
}

static size_t after(const rumor_conveyor *self, size_t slot, size_t count)
{
    return slot + count < self->slot_count ? slot + count : slot + count - self->slot_count;
}

static size_t take_oldest(shipment *ship)
{
    size_t slot = ship->oldest;
    ship->oldest = after(ship->conveyor, slot, 1);
    ship->in_flight--;
    return slot;
}

static rumor_status post(shipment *ship, size_t piece, rumor_error *err)
{
    rumor_conveyor *self = ship->conveyor;
    size_t slot = after(self, ship->oldest, ship->in_flight);
    if (ship->is_send) {
        RUMOR_TRY(rumor_piece_read(ship->pieces, piece, slot_of(self, slot), self->stream, err));
        RUMOR_TRY(synchronize(self, err));
    }
    RUMOR_TRY(rumor_channel_start_move(self->channel, self->peer, ship->is_send,
                                       slot_of(self, slot), ship->pieces->list[piece].bytes,
                                       &ship->tickets[slot], err));
    ship->numbers[slot] = piece;
    ship->in_flight++;
    return RUMOR_OK;
}

/* Wait for the oldest piece in flight, and free its slot. */
static rumor_status land(shipment *ship, rumor_error *err)
{
    rumor_conveyor *self = ship->conveyor;
    size_t slot = take_oldest(ship);
    RUMOR_TRY(rumor_channel_wait(self->channel, ship->tickets[slot], err));
    if (ship->is_send) {
        return RUMOR_OK;
    }
    size_t piece = ship->numbers[slot];
    note_received(self, ship->pieces->list[piece].bytes);
    RUMOR_TRY(rumor_piece_write(ship->pieces, piece, slot_of(self, slot), self->stream, err));
    return synchronize(self, err);
}

static rumor_status ship_all(shipment *ship, rumor_error *err)
{
    for (size_t piece = 0; piece < ship->pieces->count; piece++) {
        if (!ship->wanted[piece]) {
            continue;
        }
        if (ship->in_flight == ship->conveyor->slot_count) {
            RUMOR_TRY(land(ship, err));
        }
        RUMOR_TRY(post(ship, piece, err));
    }
    while (ship->in_flight > 0) {
        RUMOR_TRY(land(ship, err));
    }
    return RUMOR_OK;
}

static rumor_status run(shipment *ship, rumor_error *err)
{
    rumor_status status = ship_all(ship, err);
    /* Only the link can say that it has let go of the slots. */
    while (ship->in_flight > 0) {
        (void)rumor_channel_wait(ship->conveyor->channel, ship->tickets[take_oldest(ship)], NULL);
    }
    return status;
}

rumor_status rumor_conveyor_send(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                 const uint8_t *wanted, rumor_error *err)
{
    shipment ship = {.conveyor = conveyor, .pieces = pieces, .wanted = wanted, .is_send = true};
    return run(&ship, err);
}

rumor_status rumor_conveyor_receive(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                    const uint8_t *wanted, rumor_error *err)
{
    shipment ship = {.conveyor = conveyor, .pieces = pieces, .wanted = wanted};
    return run(&ship, err);
}

static size_t blob_part(const rumor_conveyor *self, size_t left)
{
    return RUMOR_MIN(left, self->slot_count * rumor_feed_get_sizes()->piece_bytes);
}

rumor_status rumor_conveyor_send_blob(rumor_conveyor *conveyor, rumor_blob blob, rumor_error *err)
{
    bool lets_go =
        blob_part(conveyor, blob.size) < blob.size && rumor_pages_come_back(blob.bytes, blob.size);
    for (size_t done = 0; done < blob.size;) {
        size_t bytes = blob_part(conveyor, blob.size - done);
        RUMOR_TRY(rumor_channel_move(conveyor->channel, conveyor->peer, true,
                                     (char *)blob.bytes + done, bytes, err));
        done += bytes;
        if (lets_go) {
            rumor_pages_let_go(blob.bytes, done);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_conveyor_receive_blob(rumor_conveyor *conveyor, size_t size, rumor_spool *spool,
                                         rumor_error *err)
{
    for (size_t left = size; left > 0; left -= blob_part(conveyor, left)) {
        size_t bytes = blob_part(conveyor, left);
        RUMOR_TRY(rumor_channel_move(conveyor->channel, conveyor->peer, false, conveyor->slots,
                                     bytes, err));
        RUMOR_TRY(rumor_spool_append(spool, conveyor->slots, bytes, err));
        note_received(conveyor, bytes);
    }
    return RUMOR_OK;
}
