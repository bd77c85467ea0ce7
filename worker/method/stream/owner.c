#include "worker/method/stream/owner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/team.h"
#include "worker/codec/codec.h"

struct rumor_owner {
    const rumor_cut *cut;
    rumor_link *link;
    uint32_t epoch;
    rumor_arena arena;
    const Rumor__V1__Team *nodes;
    /* These three are touched only as far as they are written. */
    char *zeros;
    char *inboxes; /* for each node, the largest slice that this one owns */
    float *residuals;
    size_t inbox_bytes;
    size_t *residual_begins; /* for each fragment */
    /* Of the flight that was last expected. */
    rumor_run slices[RUMOR_MOST_MESHED];
    rumor_flight_header headers[RUMOR_MOST_MESHED];
    rumor_ticket header_tickets[RUMOR_MOST_MESHED];
    rumor_ticket strip_tickets[RUMOR_MOST_STRIPS];
    float weights[RUMOR_MOST_MESHED];
    const char *change;
    /* The next posting. */
    rumor_transfer transfers[RUMOR_MOST_MESHED * (2 + RUMOR_MOST_STRIPS)];
    size_t count;
};

static bool make_room(rumor_owner *self)
{
    const rumor_cut *cut = self->cut;
    self->residual_begins = RUMOR_NEW(&self->arena, size_t, cut->fragments);
    if (!self->nodes || !self->residual_begins) {
        return false;
    }
    size_t owned = 0;
    for (uint32_t i = 0; i < cut->fragments; i++) {
        rumor_run slice = rumor_cut_slice(cut, i, self->nodes, self->nodes->index);
        self->residual_begins[i] = owned;
        owned += slice.count;
        self->inbox_bytes = RUMOR_MAX(self->inbox_bytes, rumor_cut_bytes(cut, slice.count));
    }
    bool rounds = cut->wire != rumor_wires && self->nodes->size > 1;
    self->zeros = calloc(rumor_cut_room(cut) + 1, 1);
    self->inboxes = malloc(self->inbox_bytes * self->nodes->size + 1);
    self->residuals = rounds ? calloc(owned + 1, sizeof(float)) : NULL;
    return self->zeros && self->inboxes && (self->residuals || !rounds);
}

rumor_owner *rumor_owner_create(const rumor_cut *cut, const rumor_channel *channel)
{
    rumor_owner *self = calloc(1, sizeof *self);
    if (!self) {
        return NULL;
    }
    self->cut = cut;
    self->link = rumor_channel_link(channel);
    self->epoch = rumor_channel_epoch(channel);
    /* The next epoch replaces the assignment before it ends this one's thread. */
    self->nodes = rumor_message_copy(&self->arena, rumor_channel_assignment(channel)->nodes);
    if (!make_room(self)) {
        rumor_owner_destroy(self);
        return NULL;
    }
    return self;
}

void rumor_owner_destroy(rumor_owner *owner)
{
    if (owner) {
        free(owner->zeros);
        free(owner->inboxes);
        free(owner->residuals);
        rumor_arena_free(&owner->arena);
        free(owner);
    }
}

static void add(rumor_owner *self, uint32_t node, bool is_send, void *data, size_t bytes)
{
    if (node != self->nodes->index) {
        self->transfers[self->count++] =
            (rumor_transfer){self->nodes->members[node], is_send, true, data, bytes};
    }
}

static void add_strips(rumor_owner *self, uint32_t node, bool is_send, char *box)
{
    const rumor_cut *cut = self->cut;
    for (uint32_t i = 0; i < rumor_cut_count_strips(cut, self->slices[node]); i++) {
        rumor_run strip = rumor_cut_strip(cut, self->slices[node], i);
        add(self, node, is_send, box + rumor_cut_bytes(cut, strip.first),
            rumor_cut_bytes(cut, strip.count));
    }
}

static void add_window(rumor_owner *self, const rumor_flight *flight, uint32_t node, bool is_send,
                       char *box)
{
    const rumor_window *window = rumor_cut_window(self->cut, flight->number);
    if (window && (is_send ? self->nodes->index : node) == 0) {
        add(self, node, is_send, box + self->cut->most_bytes, window->bytes);
    }
}

static rumor_status post(rumor_owner *self, rumor_ticket *ticket, rumor_error *err)
{
    size_t count = self->count;
    self->count = 0;
    *ticket = 0;
    return count > 0 ? rumor_link_post_background(self->link, self->epoch, self->transfers, count,
                                                  ticket, err)
                     : RUMOR_OK;
}

static rumor_status post_for(rumor_owner *self, rumor_flight *flight, rumor_error *err)
{
    return post(self, &flight->tickets[flight->ticket_count++], err);
}

static rumor_run own_slice(const rumor_owner *self)
{
    return self->slices[self->nodes->index];
}

static char *inbox_at(const rumor_owner *self, uint32_t node, rumor_run strip)
{
    return self->inboxes + node * self->inbox_bytes +
           rumor_cut_bytes(self->cut, strip.first - own_slice(self).first);
}

rumor_status rumor_owner_expect(rumor_owner *owner, rumor_flight *flight, rumor_error *err)
{
    uint32_t size = owner->nodes->size;
    for (uint32_t node = 0; node < size; node++) {
        owner->slices[node] = rumor_cut_slice(owner->cut, flight->number, owner->nodes, node);
        add(owner, node, false, &owner->headers[node], sizeof *owner->headers);
        RUMOR_TRY(post(owner, &owner->header_tickets[node], err));
    }
    for (uint32_t i = 0; i < rumor_owner_count_strips(owner); i++) {
        rumor_run strip = rumor_cut_strip(owner->cut, own_slice(owner), i);
        for (uint32_t node = 0; node < size; node++) {
            add(owner, node, false, inbox_at(owner, node, strip),
                rumor_cut_bytes(owner->cut, strip.count));
        }
        RUMOR_TRY(post(owner, &owner->strip_tickets[i], err));
    }
    for (uint32_t node = 0; node < size; node++) {
        add_window(owner, flight, node, false, flight->mean);
        add_strips(owner, node, false, flight->mean);
    }
    return post_for(owner, flight, err);
}

double rumor_owner_listen(const rumor_owner *owner)
{
    double shortest = INFINITY;
    for (uint32_t node = 0; node < owner->nodes->size; node++) {
        if (node != owner->nodes->index &&
            rumor_link_wait(owner->link, owner->header_tickets[node], 0, NULL) == RUMOR_OK &&
            owner->headers[node].has_change) {
            shortest = fmin(shortest, owner->headers[node].step_seconds);
        }
    }
    return shortest;
}

rumor_status rumor_owner_send(rumor_owner *owner, rumor_flight *flight, char *change,
                              rumor_error *err)
{
    char *box = change ? change : owner->zeros;
    owner->change = box;
    owner->headers[owner->nodes->index] = flight->header;
    for (uint32_t node = 0; node < owner->nodes->size; node++) {
        add(owner, node, true, &flight->header, sizeof flight->header);
        add_strips(owner, node, true, box);
        add_window(owner, flight, node, true, box);
    }
    return post_for(owner, flight, err);
}

rumor_ticket rumor_owner_header_ticket(const rumor_owner *owner, uint32_t node)
{
    return owner->header_tickets[node];
}

bool rumor_flight_counts(const rumor_flight_header *header)
{
    return header->has_change && isfinite(header->magnitude.now);
}

/* A late node's weight stays in the total. Its change comes with a later flight, and would
 * otherwise count twice. */
static void weigh(rumor_owner *self)
{
    double total = 0;
    for (uint32_t node = 0; node < self->nodes->size; node++) {
        total += self->headers[node].weight;
    }
    for (uint32_t node = 0; node < self->nodes->size; node++) {
        const rumor_flight_header *header = &self->headers[node];
        self->weights[node] = rumor_flight_counts(header) ? (float)(header->weight / total) : 0;
    }
}

void rumor_owner_judge(rumor_owner *owner, rumor_flight *flight)
{
    rumor_flight_outcome outcome = {.is_last = true,
                                    .has_window = owner->headers[0].has_change,
                                    .least_landed = UINT32_MAX,
                                    .bid = {0, -INFINITY}};
    for (uint32_t node = 0; node < owner->nodes->size; node++) {
        const rumor_flight_header *header = &owner->headers[node];
        rumor_guard_bid bid;
        (void)rumor_guard_place_bid(header->magnitude, &bid);
        outcome.bid.suspect = fmax(outcome.bid.suspect, header->has_change ? bid.suspect : 0);
        outcome.bid.negated = fmax(outcome.bid.negated, bid.negated);
        outcome.has_leap |= header->has_leap != 0;
        outcome.is_last &= header->is_idle != 0;
        outcome.highest_step = RUMOR_MAX(outcome.highest_step, header->step);
        outcome.least_landed = RUMOR_MIN(outcome.least_landed, header->landed);
    }
    outcome.is_spoiled =
        rumor_magnitude_has_run_away((rumor_magnitude){.now = (float)outcome.bid.suspect},
                                     (rumor_magnitude){.now = (float)-outcome.bid.negated});
    flight->outcome = outcome;
    weigh(owner);
}

uint32_t rumor_owner_count_strips(const rumor_owner *owner)
{
    return rumor_cut_count_strips(owner->cut, own_slice(owner));
}

rumor_ticket rumor_owner_strip_ticket(const rumor_owner *owner, uint32_t strip)
{
    return owner->strip_tickets[strip];
}

rumor_status rumor_owner_sum(rumor_owner *owner, rumor_flight *flight, uint32_t strip,
                             rumor_error *err)
{
    const rumor_cut *cut = owner->cut;
    const Rumor__V1__Team *nodes = owner->nodes;
    rumor_run run = rumor_cut_strip(cut, own_slice(owner), strip);
    size_t offset = rumor_cut_bytes(cut, run.first);
    const void *boxes[RUMOR_MOST_MESHED];
    for (uint32_t node = 0; node < nodes->size; node++) {
        boxes[node] = node == nodes->index ? owner->change + offset : inbox_at(owner, node, run);
    }
    /* A lone node's change is the mean. It would otherwise keep an error for every weight. */
    if (nodes->size == 1 && owner->weights[0] == 1) {
        memcpy(flight->mean + offset, owner->change + offset, rumor_cut_bytes(cut, run.count));
        return post_for(owner, flight, err);
    }
    rumor_coding coding = {.wire = cut->wire, .count = run.count};
    if (owner->residuals) {
        coding.residual = owner->residuals +
                          owner->residual_begins[flight->number % cut->fragments] +
                          (run.first - own_slice(owner).first);
    }
    rumor_terms terms = {.count = nodes->size, .boxes = boxes, .weights = owner->weights};
    RUMOR_TRY(rumor_codec_pack_sum(NULL, &coding, &terms, flight->mean + offset, NULL, err));
    for (uint32_t node = 0; node < nodes->size; node++) {
        add(owner, node, true, flight->mean + offset, rumor_cut_bytes(cut, run.count));
    }
    return post_for(owner, flight, err);
}
