#include "worker/feed/lender.h"

struct rumor_loan {
    uint32_t peer;
    enum { AWAITS_ORDER, SENDS, IS_PAID } stage;
    rumor_loan_order order;
    rumor_ticket order_ticket;
    /* The pieces from `oldest` up to `next` are on their way, each in its slot of `room`. */
    uint32_t oldest, next;
    float *room;
    rumor_ticket *tickets;
};

void rumor_lender_close(rumor_lender *lender)
{
    if (lender->loans) {
        rumor_device *device = lender->kit->device;
        for (size_t i = 0; i < lender->count; i++) {
            device->ops->release_pinned(device, lender->loans[i].room);
        }
        device->ops->release(device, lender->staging);
    }
    rumor_arena_free(&lender->arena);
    *lender = (rumor_lender){.kit = lender->kit};
}

static rumor_status add_loan(rumor_lender *self, uint32_t peer, rumor_error *err)
{
    struct rumor_loan *loan = &self->loans[self->count++];
    loan->peer = peer;
    loan->tickets = RUMOR_NEW(&self->arena, rumor_ticket, self->slots);
    if (!loan->tickets) {
        return rumor_fail_memory(err, "a loan");
    }
    return rumor_loan_post(self->kit, peer, false, &loan->order, sizeof loan->order,
                           &loan->order_ticket, err);
}

rumor_status rumor_lender_open(rumor_lender *lender, uint32_t rank, size_t window_bytes,
                               rumor_error *err)
{
    rumor_lender_close(lender);
    const rumor_kit *kit = lender->kit;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    size_t count = 0;
    for (size_t i = 0; i < assignment->n_loans; i++) {
        count += assignment->loans[i]->lender == rank;
    }
    if (count == 0) {
        return RUMOR_OK;
    }
    lender->slots = rumor_loan_slots(kit, window_bytes, count);
    lender->loans = RUMOR_NEW(&lender->arena, struct rumor_loan, count);
    if (!lender->loans) {
        return rumor_fail_memory(err, "a loan");
    }
    RUMOR_TRY(kit->device->ops->allocate(kit->device, rumor_loan_slot_floats() * sizeof(float),
                                         (void **)&lender->staging, err));
    for (size_t i = 0; i < assignment->n_loans; i++) {
        const Rumor__V1__Loan *loan = assignment->loans[i];
        RUMOR_TRY(loan->lender == rank ? add_loan(lender, loan->borrower, err) : RUMOR_OK);
    }
    lender->epoch = rumor_channel_epoch(kit->channel);
    return RUMOR_OK;
}

static float *slot_of(const rumor_lender *self, const struct rumor_loan *loan, uint32_t piece)
{
    return loan->room + piece % self->slots * rumor_loan_slot_floats();
}

static rumor_status take_order(rumor_lender *self, struct rumor_loan *loan, uint32_t step,
                               rumor_error *err)
{
    bool has_come = false;
    RUMOR_TRY(rumor_loan_poll(self->kit, loan->order_ticket, 0, &has_come, err));
    if (!has_come || step <= loan->order.step) {
        return RUMOR_OK;
    }
    rumor_device *device = self->kit->device;
    size_t bytes = self->slots * rumor_loan_slot_floats() * sizeof(float);
    RUMOR_TRY(device->ops->allocate_pinned(device, bytes, (void **)&loan->room, err));
    loan->oldest = loan->next = RUMOR_MIN(loan->order.first_piece, rumor_loan_pieces(self->kit));
    loan->stage = SENDS;
    return RUMOR_OK;
}

static rumor_status fill(rumor_lender *self, const rumor_loan_party *party, uint32_t piece,
                         float *slot, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    rumor_range range = rumor_loan_range(kit, piece);
    if (!party->aside) {
        RUMOR_TRY(rumor_engine_export_range(kit->optimizer, &range, self->staging, stream, err));
    }
    slot[0] = party->share;
    return kit->device->ops->copy(kit->device, slot + 1,
                                  party->aside ? party->aside + range.begin : self->staging,
                                  range.count * sizeof(float), stream, err);
}

static rumor_status send_more(rumor_lender *self, struct rumor_loan *loan,
                              const rumor_loan_party *party, void *stream, rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    for (bool has_gone = true; has_gone && loan->oldest < loan->next; loan->oldest += has_gone) {
        RUMOR_TRY(
            rumor_loan_poll(kit, loan->tickets[loan->oldest % self->slots], 0, &has_gone, err));
    }
    if (loan->oldest == rumor_loan_pieces(kit)) {
        kit->device->ops->release_pinned(kit->device, loan->room);
        loan->room = NULL;
        loan->stage = IS_PAID;
        return RUMOR_OK;
    }
    uint32_t end = RUMOR_MIN(loan->oldest + self->slots, rumor_loan_pieces(kit));
    for (uint32_t piece = loan->next; piece < end; piece++) {
        RUMOR_TRY(fill(self, party, piece, slot_of(self, loan, piece), stream, err));
    }
    RUMOR_TRY(loan->next < end ? kit->device->ops->synchronize(kit->device, stream, err)
                               : RUMOR_OK);
    for (; loan->next < end; loan->next++) {
        size_t bytes = (1 + rumor_loan_range(kit, loan->next).count) * sizeof(float);
        RUMOR_TRY(rumor_loan_post(kit, loan->peer, true, slot_of(self, loan, loan->next), bytes,
                                  &loan->tickets[loan->next % self->slots], err));
    }
    return RUMOR_OK;
}

rumor_status rumor_lender_serve(rumor_lender *lender, const rumor_loan_party *self, uint32_t step,
                                void *stream, rumor_error *err)
{
    for (size_t i = 0; rumor_lender_creditor(lender) != RUMOR_NO_RANK && i < lender->count; i++) {
        struct rumor_loan *loan = &lender->loans[i];
        rumor_status status =
            loan->stage == AWAITS_ORDER ? take_order(lender, loan, step, err) : RUMOR_OK;
        if (status == RUMOR_OK && loan->stage == SENDS) {
            status = send_more(lender, loan, self, stream, err);
        }
        lender->epoch = status == RUMOR_OK ? lender->epoch : 0;
        RUMOR_TRY(status);
    }
    return RUMOR_OK;
}

int32_t rumor_lender_creditor(const rumor_lender *lender)
{
    for (size_t i = 0; i < lender->count; i++) {
        if (lender->loans[i].stage != IS_PAID &&
            lender->epoch == rumor_channel_epoch(lender->kit->channel)) {
            return (int32_t)lender->loans[i].peer;
        }
    }
    return RUMOR_NO_RANK;
}

uint64_t rumor_lender_sent(const rumor_lender *lender)
{
    uint64_t pieces = 0;
    for (size_t i = 0; i < lender->count; i++) {
        pieces += lender->loans[i].oldest;
    }
    return pieces;
}
