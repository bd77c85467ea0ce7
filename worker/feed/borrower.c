#include "worker/feed/borrower.h"

#include <string.h>

enum { NAP_MS = 2 };

void rumor_borrower_close(rumor_borrower *borrower)
{
    if (borrower->ranks) {
        rumor_device *device = borrower->kit->device;
        device->ops->release_pinned(device, borrower->room);
        device->ops->release(device, borrower->staging);
    }
    rumor_arena_free(&borrower->arena);
    *borrower = (rumor_borrower){.kit = borrower->kit};
}

static size_t place_of(const rumor_borrower *self, size_t party, uint32_t piece)
{
    return party * self->slots + piece % self->slots;
}

static float *slot_at(const rumor_borrower *self, size_t place)
{
    return self->room + place * rumor_loan_slot_floats();
}

static void add_rank(rumor_borrower *self, uint32_t rank)
{
    size_t place = self->count++;
    for (; place > 0 && self->ranks[place - 1] > rank; place--) {
        self->ranks[place] = self->ranks[place - 1];
    }
    self->ranks[place] = rank;
}

static rumor_status make_room(rumor_borrower *self, rumor_error *err)
{
    rumor_device *device = self->kit->device;
    self->slots =
        rumor_loan_slots(self->kit, rumor_feed_get_sizes()->least_window_bytes, self->count);
    size_t places = self->count * self->slots;
    size_t slot_bytes = rumor_loan_slot_floats() * sizeof(float);
    self->tickets = RUMOR_NEW(&self->arena, rumor_ticket, places);
    self->sums = RUMOR_NEW(&self->arena, double, rumor_loan_slot_floats());
    if (!self->tickets || !self->sums) {
        return rumor_fail_memory(err, "the mean");
    }
    RUMOR_TRY(device->ops->allocate(device, slot_bytes, (void **)&self->staging, err));
    return device->ops->allocate_pinned(device, (places + 1) * slot_bytes, (void **)&self->room,
                                        err);
}

rumor_status rumor_borrower_open(rumor_borrower *borrower, uint32_t rank, rumor_error *err)
{
    const rumor_kit *kit = borrower->kit;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(kit->channel);
    uint32_t done = borrower->done;
    rumor_borrower_close(borrower);
    borrower->done = borrower->posted = done;
    borrower->order = (rumor_loan_order){done, rumor_channel_progress(kit->channel).step};
    borrower->ranks = RUMOR_NEW(&borrower->arena, uint32_t, assignment->n_loans + 1);
    if (!borrower->ranks) {
        return rumor_fail_memory(err, "the mean");
    }
    add_rank(borrower, rank);
    for (size_t i = 0; i < assignment->n_loans; i++) {
        const Rumor__V1__Loan *loan = assignment->loans[i];
        if (loan->borrower == rank) {
            add_rank(borrower, loan->lender);
            rumor_ticket unused = 0;
            RUMOR_TRY(rumor_loan_post(kit, loan->lender, true, &borrower->order,
                                      sizeof borrower->order, &unused, err));
        }
    }
    return make_room(borrower, err);
}

static rumor_status post_receives(rumor_borrower *self, uint32_t rank, rumor_error *err)
{
    uint32_t end = RUMOR_MIN(self->done + self->slots, rumor_loan_pieces(self->kit));
    for (; self->posted < end; self->posted++) {
        size_t bytes = (1 + rumor_loan_range(self->kit, self->posted).count) * sizeof(float);
        for (size_t i = 0; i < self->count; i++) {
            size_t place = place_of(self, i, self->posted);
            if (self->ranks[i] != rank) {
                RUMOR_TRY(rumor_loan_post(self->kit, self->ranks[i], false, slot_at(self, place),
                                          bytes, &self->tickets[place], err));
            }
        }
    }
    return RUMOR_OK;
}

/* In doubles, so that the mean of equal weights is those weights. Returns how many counted. */
static double add_up(rumor_borrower *self, size_t count)
{
    double total = 0;
    memset(self->sums, 0, count * sizeof *self->sums);
    for (size_t i = 0; i < self->count; i++) {
        const float *slot = slot_at(self, place_of(self, i, self->done));
        for (size_t k = 0; slot[0] > 0 && k < count; k++) {
            self->sums[k] += slot[1 + k];
        }
        total += slot[0] > 0;
    }
    return total;
}

static rumor_status write_mean(rumor_borrower *self, const rumor_loan_party *party, void *stream,
                               rumor_error *err)
{
    const rumor_kit *kit = self->kit;
    rumor_range range = rumor_loan_range(kit, self->done);
    size_t bytes = range.count * sizeof(float);
    size_t own = 0;
    while (self->ranks[own] != party->rank) {
        own++;
    }
    float *slot = slot_at(self, place_of(self, own, self->done));
    slot[0] = party->share;
    RUMOR_TRY(rumor_device_copy_now(kit->device, slot + 1, party->aside + range.begin, bytes,
                                    stream, err));
    double total = add_up(self, range.count);
    if (total == 0) {
        return RUMOR_OK;
    }
    float *mean = slot_at(self, self->count * self->slots);
    for (size_t k = 0; k < range.count; k++) {
        mean[k] = (float)(self->sums[k] / total);
    }
    RUMOR_TRY(kit->device->ops->copy(kit->device, self->staging, mean, bytes, stream, err));
    RUMOR_TRY(rumor_engine_import_range(kit->optimizer, &range, self->staging, stream, err));
    return kit->device->ops->synchronize(kit->device, stream, err);
}

rumor_status rumor_borrower_advance(rumor_borrower *borrower, const rumor_loan_party *self,
                                    int32_t *awaited, void *stream, rumor_error *err)
{
    RUMOR_TRY(post_receives(borrower, self->rank, err));
    for (size_t i = 0; i < borrower->count; i++) {
        rumor_ticket ticket = borrower->tickets[place_of(borrower, i, borrower->done)];
        bool has_come = false;
        RUMOR_TRY(rumor_loan_poll(borrower->kit, ticket, NAP_MS, &has_come, err));
        if (!has_come) {
            *awaited = (int32_t)borrower->ranks[i];
            return RUMOR_OK;
        }
    }
    RUMOR_TRY(write_mean(borrower, self, stream, err));
    borrower->done++;
    return RUMOR_OK;
}
