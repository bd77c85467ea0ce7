#include "worker/feed/donor.h"

#include <stdlib.h>

#include "common/macros.h"
#include "worker/feed/supply.h"

#define FEED(name) RUMOR__V1__FEED__FEED_##name

enum { HISTORY_SHARE = 2 }; /* of the window */
enum { NAP_MS = 2 };

struct rumor_donor {
    const rumor_kit *kit;
    rumor_pieces pieces; /* listed while there are feeds */
    rumor_history history;
    rumor_supply *supplies;
};

rumor_donor *rumor_donor_create(const rumor_kit *kit)
{
    rumor_donor *donor = calloc(1, sizeof *donor);
    if (donor) {
        donor->kit = donor->history.kit = kit;
    }
    return donor;
}

static void drop(rumor_supply **place)
{
    rumor_supply *supply = *place;
    *place = supply->next;
    rumor_supply_destroy(supply);
}

void rumor_donor_destroy(rumor_donor *donor)
{
    if (!donor) {
        return;
    }
    while (donor->supplies) {
        drop(&donor->supplies);
    }
    rumor_pieces_free(&donor->pieces);
    rumor_history_restart(&donor->history, 0);
    free(donor);
}

static rumor_status find_or_add(rumor_donor *self, uint32_t peer, rumor_supply **out,
                                rumor_error *err)
{
    rumor_supply **place = &self->supplies;
    while (*place && (*place)->outflow.peer != peer) {
        place = &(*place)->next;
    }
    *out = *place = *place ? *place : rumor_supply_create(&self->history, &self->pieces, peer);
    return *out ? RUMOR_OK : rumor_fail_memory(err, "a feed");
}

/* Says hello in each of the epoch's feeds that is a remainder, or in each that is not. */
static rumor_status say_hellos(rumor_donor *self, uint32_t rank, bool remainders, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->kit->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        if (copy->source == rank && copy->feed != FEED(NONE) &&
            (copy->feed == FEED(REMAINDER)) == remainders) {
            rumor_supply *supply = NULL;
            RUMOR_TRY(find_or_add(self, copy->target, &supply, err));
            RUMOR_TRY(rumor_supply_say_hello(supply, copy->feed, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status await_answers(rumor_donor *self, void *stream, rumor_error *err)
{
    for (rumor_supply *supply = self->supplies; supply; supply = supply->next) {
        if (rumor_supply_is_open(supply)) {
            RUMOR_TRY(rumor_supply_await_answer(supply, stream, err));
        }
    }
    return RUMOR_OK;
}

static bool goes_on(const rumor_donor *self, uint32_t rank, uint32_t peer)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->kit->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        if (copy->source == rank && copy->target == peer && copy->feed != FEED(NONE)) {
            return copy->feed != FEED(REMAINDER);
        }
    }
    return false;
}

rumor_status rumor_donor_settle(rumor_donor *donor, uint32_t rank, void *stream, rumor_error *err)
{
    RUMOR_TRY(say_hellos(donor, rank, true, err));
    RUMOR_TRY(await_answers(donor, stream, err));
    for (rumor_supply **place = &donor->supplies; *place;) {
        if (rumor_supply_is_open(*place)) {
            RUMOR_TRY(rumor_outflow_await_sent(&(*place)->outflow, err));
        }
        if (goes_on(donor, rank, (*place)->outflow.peer)) {
            place = &(*place)->next;
        } else {
            drop(place);
        }
    }
    if (!donor->supplies) {
        rumor_history_restart(&donor->history, 0);
        rumor_pieces_free(&donor->pieces);
    }
    return RUMOR_OK;
}

void rumor_donor_note_gap(rumor_donor *donor)
{
    for (rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        rumor_supply_note_gap(supply);
    }
    rumor_history_restart(&donor->history, donor->history.ring_bytes);
}

rumor_status rumor_donor_open(rumor_donor *donor, const rumor_state *state, uint32_t rank,
                              size_t window_bytes, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(donor->kit->channel);
    size_t count = 0;
    bool keeps_history = false;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        count +=
            copy->source == rank && (copy->feed == FEED(PIECES) || copy->feed == FEED(CHANGES));
        keeps_history |= copy->source == rank && copy->feed == FEED(CHANGES);
    }
    if (count == 0) {
        return RUMOR_OK;
    }
    uint64_t form = donor->pieces.form;
    rumor_pieces_free(&donor->pieces);
    RUMOR_TRY(rumor_feed_list_pieces(donor->kit, state, &donor->pieces, err));
    for (rumor_supply *supply = donor->supplies; supply && donor->pieces.form != form;
         supply = supply->next) {
        rumor_supply_abandon(supply);
    }
    if (donor->pieces.form != form || !rumor_donor_is_followed(donor)) {
        rumor_history_restart(&donor->history, keeps_history ? window_bytes / HISTORY_SHARE : 0);
    }
    window_bytes -= RUMOR_MIN(donor->history.ring_bytes, window_bytes / 2);
    RUMOR_TRY(say_hellos(donor, rank, false, err));
    for (rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        rumor_supply_set_window(supply, window_bytes / count);
    }
    return await_answers(donor, stream, err);
}

rumor_status rumor_donor_listen(rumor_donor *donor, bool *has_work, rumor_error *err)
{
    *has_work = false;
    for (rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        if (rumor_supply_is_open(supply)) {
            RUMOR_TRY(rumor_supply_listen(supply, err));
            *has_work |= rumor_supply_has_work(supply);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_donor_feed(rumor_donor *donor, const rumor_state *state, void *stream,
                              rumor_error *err)
{
    for (rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        if (rumor_supply_is_open(supply)) {
            RUMOR_TRY(rumor_supply_answer(supply, state, stream, err));
        }
    }
    return RUMOR_OK;
}

bool rumor_donor_is_outrun(const rumor_donor *donor)
{
    for (const rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        if (rumor_supply_is_open(supply) && rumor_supply_has_work(supply) &&
            rumor_outflow_is_empty(&supply->outflow)) {
            return true;
        }
    }
    return false;
}

bool rumor_donor_await_order(rumor_donor *donor)
{
    for (const rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        if (rumor_supply_is_open(supply) && !supply->is_busy &&
            !rumor_outflow_is_empty(&supply->outflow)) {
            (void)rumor_link_wait(rumor_channel_link(donor->kit->channel),
                                  supply->tickets[supply->next_order], NAP_MS, NULL);
            return true;
        }
    }
    return false;
}

bool rumor_donor_is_followed(const rumor_donor *donor)
{
    const rumor_supply *supply = donor ? donor->supplies : NULL;
    while (supply && !supply->followed) {
        supply = supply->next;
    }
    return supply != NULL;
}

rumor_status rumor_donor_forward(rumor_donor *donor, const rumor_change *change, bool is_last,
                                 void *stream, rumor_error *err)
{
    if (!rumor_donor_is_followed(donor)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_history_add(&donor->history, change, stream, err));
    for (rumor_supply *supply = donor->supplies; supply; supply = supply->next) {
        if (supply->followed) {
            RUMOR_TRY(rumor_supply_forward(supply, change, is_last, stream, err));
        }
    }
    return RUMOR_OK;
}
