/* A fake link's transfers and collectives. Only the oldest posting of each link moves. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/split.h"
#include "tests/unit/fakes/link.h"

enum { MOST_PARTS = 8 };

static fake_posting *moving_posting(const rumor_link *link)
{
    bool is_up = link && link->state.phase == RUMOR_LINK_UP;
    return is_up && link->oldest && link->oldest->done_ms == FAKE_NEVER ? link->oldest : NULL;
}

static uint32_t next_in(const Rumor__V1__Team *team, uint32_t rank)
{
    return team->size > 1 ? team->ahead[team->n_ahead - 1] : rank;
}

static bool waits_for(const fake_posting *posting, uint32_t rank)
{
    for (size_t i = 0; posting->team && i < posting->team->n_ahead; i++) {
        if (posting->team->ahead[i] == rank || posting->team->behind[i] == rank) {
            return true;
        }
    }
    for (size_t i = 0; !posting->team && i < posting->count; i++) {
        if (posting->pieces[i].transfer.peer == rank && !posting->pieces[i].has_moved) {
            return true;
        }
    }
    return false;
}

/* On a real link, each would take the other's bytes for what it expects. */
static void check_kinds(const rumor_link *link, uint32_t rank)
{
    fake_require(rank < FAKE_MOST_RANKS && link->peer_pids[rank] != 0);
    const fake_posting *own = link->oldest;
    const fake_posting *theirs = moving_posting(fake_link_peer(link, rank));
    if (theirs && waits_for(theirs, link->options.rank) &&
        (own->kind != theirs->kind || (own->team && own->team->size != theirs->team->size))) {
        fake_fail("in epoch %u, ranks %u and %u are in different collectives", link->state.epoch,
                  link->options.rank, rank);
    }
}

static void finish_soon(rumor_link *link)
{
    link->oldest->done_ms = fake_now_ms() + link->oldest->slowness_ms + fake_link_delay_ms();
    fake_link_alert(link);
}

static fake_piece *first_unmoved(fake_posting *posting, int64_t peer, bool is_send)
{
    for (fake_piece *piece = posting->pieces; piece < posting->pieces + posting->count; piece++) {
        if (!piece->has_moved && (peer == RUMOR_NO_RANK || (piece->transfer.peer == peer &&
                                                            piece->transfer.is_send == is_send))) {
            return piece;
        }
    }
    return NULL;
}

static void move(rumor_link *from, fake_piece *send, rumor_link *to, fake_piece *receive)
{
    size_t bytes = send->transfer.bytes;
    if (bytes != receive->transfer.bytes || send->transfer.on_host != receive->transfer.on_host) {
        fake_fail("in epoch %u, rank %u sends %zu bytes where rank %u expects %zu, or another kind "
                  "of memory",
                  from->state.epoch, from->options.rank, bytes, to->options.rank,
                  receive->transfer.bytes);
    }
    if (bytes > 0) {
        memcpy(receive->transfer.data, send->transfer.data, bytes);
    }
    send->has_moved = receive->has_moved = true;
    fake_link_count_traffic(from, to, bytes);
    if (send->transfer.on_host && bytes >= FAKE_COPY_BYTES) {
        from->oldest->slowness_ms = to->oldest->slowness_ms = fake_network.copy_ms;
    }
}

static void start_transfers(rumor_link *link)
{
    fake_posting *posting = link->oldest;
    for (fake_piece *own = posting->pieces; own < posting->pieces + posting->count; own++) {
        check_kinds(link, own->transfer.peer);
        rumor_link *peer = fake_link_peer(link, own->transfer.peer);
        fake_posting *other = moving_posting(peer);
        fake_piece *theirs = other && !other->team
                                 ? first_unmoved(other, link->options.rank, !own->transfer.is_send)
                                 : NULL;
        if (!theirs) {
            continue;
        }
        if (own->transfer.is_send) {
            move(link, own, peer, theirs);
        } else {
            move(peer, theirs, link, own);
        }
        if (!first_unmoved(other, RUMOR_NO_RANK, false)) {
            finish_soon(peer);
        }
    }
    if (!first_unmoved(posting, RUMOR_NO_RANK, false)) {
        finish_soon(link);
    }
}

/* NULL unless `link` is at that place in a collective of that size. */
static rumor_link *next_member(rumor_link *link, uint32_t size, uint32_t index)
{
    const fake_posting *posting = moving_posting(link);
    const Rumor__V1__Team *team = posting ? posting->team : NULL;
    if (!team || team->size != size || team->index != index) {
        return NULL;
    }
    return size > 1 ? fake_link_peer(link, next_in(team, link->options.rank)) : link;
}

/* By their index. False while one has yet to come. */
static bool gather_members(rumor_link *link, uint32_t size, rumor_link **members)
{
    /* The ring is walked from member 0, so that a sum has one order. */
    rumor_link *first = link;
    for (uint32_t i = link->oldest->team->index; first && i % size != 0; i++) {
        first = next_member(first, size, i);
    }
    rumor_link *at = first;
    for (uint32_t i = 0; i < size; i++) {
        if (!at) {
            return false;
        }
        members[i] = at;
        at = next_member(at, size, i);
    }
    return at == first && members[link->oldest->team->index] == link;
}

static void check_parts(const rumor_link *link, const rumor_link *other)
{
    const fake_posting *own = link->oldest;
    const fake_posting *theirs = other->oldest;
    bool is_alike = own->kind == theirs->kind && own->count == theirs->count;
    for (size_t i = 0; is_alike && i < own->count; i++) {
        is_alike = own->pieces[i].transfer.bytes == theirs->pieces[i].transfer.bytes &&
                   own->pieces[i].element_bytes == theirs->pieces[i].element_bytes &&
                   own->pieces[i].reduction == theirs->pieces[i].reduction;
    }
    if (!is_alike) {
        fake_fail("in epoch %u, ranks %u and %u give different parts to a collective",
                  link->state.epoch, link->options.rank, other->options.rank);
    }
}

static void reduce(fake_piece *into, const fake_piece *from)
{
    for (size_t i = 0; i < into->transfer.bytes / into->element_bytes; i++) {
        if (into->reduction == RUMOR_SUM_FLOATS) {
            ((float *)into->transfer.data)[i] += ((const float *)from->transfer.data)[i];
            continue;
        }
        double *value = (double *)into->transfer.data + i;
        double other = ((const double *)from->transfer.data)[i];
        *value = into->reduction == RUMOR_SUM_HOST_DOUBLES ? *value + other : fmax(*value, other);
    }
}

typedef struct {
    size_t begin;
    size_t bytes;
} slice;

static slice slice_of(const fake_piece *piece, uint32_t size, uint32_t index)
{
    size_t count = piece->transfer.bytes / piece->element_bytes;
    return (slice){rumor_split_begin(count, size, index) * piece->element_bytes,
                   rumor_split_count(count, size, index) * piece->element_bytes};
}

/* The result is put together in the first member's buffer. */
static void combine(rumor_link **members, uint32_t size, size_t part)
{
    fake_piece *result = &members[0]->oldest->pieces[part];
    if (result->transfer.bytes == 0) {
        return;
    }
    for (uint32_t i = 1; i < size; i++) {
        const fake_piece *piece = &members[i]->oldest->pieces[part];
        if (members[0]->oldest->kind == FAKE_ALLREDUCE) {
            reduce(result, piece);
        } else {
            slice own = slice_of(piece, size, i);
            memcpy((char *)result->transfer.data + own.begin,
                   (char *)piece->transfer.data + own.begin, own.bytes);
        }
    }
    for (uint32_t i = 1; i < size; i++) {
        memcpy(members[i]->oldest->pieces[part].transfer.data, result->transfer.data,
               result->transfer.bytes);
    }
    for (uint32_t i = 0; size > 1 && i < size; i++) {
        fake_link_count_traffic(members[i], members[(i + 1) % size], result->transfer.bytes);
    }
}

static void start_collective(rumor_link *link)
{
    const Rumor__V1__Team *team = link->oldest->team;
    for (size_t k = 0; k < team->n_ahead; k++) {
        check_kinds(link, team->ahead[k]);
        check_kinds(link, team->behind[k]);
    }
    rumor_link *members[FAKE_MOST_RANKS];
    uint32_t size = team->size;
    if (size == 0 || !gather_members(link, size, members)) {
        return;
    }
    for (uint32_t i = 0; i < size; i++) {
        check_parts(link, members[i]);
    }
    for (size_t part = 0; part < link->oldest->count; part++) {
        combine(members, size, part);
    }
    for (uint32_t i = 0; i < size; i++) {
        finish_soon(members[i]);
    }
}

static void start_oldest(rumor_link *link)
{
    if (link->oldest && link->oldest->preparation.run) {
        rumor_preparation preparation = link->oldest->preparation;
        fake_require(preparation.run(preparation.context, NULL, NULL) == RUMOR_OK);
    }
    if (link->oldest && link->oldest->team) {
        start_collective(link);
    } else if (link->oldest) {
        start_transfers(link);
    }
}

static void remove_oldest(rumor_link *link)
{
    fake_posting *posting = link->oldest;
    link->oldest = posting->next;
    free(posting);
    fake_wake(&link->oldest);
}

int64_t fake_postings_advance(rumor_link *link)
{
    if (link->oldest && link->oldest->done_ms <= fake_now_ms()) {
        remove_oldest(link);
        start_oldest(link);
    }
    return link->oldest ? link->oldest->done_ms : FAKE_NEVER;
}

static void spoil(const fake_posting *posting, const fake_piece *piece)
{
    char *data = piece->transfer.data;
    slice kept = {0};
    if (posting->kind == FAKE_ALLGATHER) {
        kept = slice_of(piece, posting->team->size, posting->team->index);
    }
    if (!piece->transfer.is_send && piece->transfer.bytes > 0) {
        memset(data, 0xFF, kept.begin);
        memset(data + kept.begin + kept.bytes, 0xFF,
               piece->transfer.bytes - kept.begin - kept.bytes);
    }
}

void fake_postings_interrupt(rumor_link *link)
{
    fake_background_interrupt(link);
    for (; link->oldest; remove_oldest(link)) {
        for (size_t i = 0; i < link->oldest->count; i++) {
            spoil(link->oldest, &link->oldest->pieces[i]);
        }
        link->last_lost = link->oldest->ticket;
    }
}

static fake_posting *new_posting(fake_posting_kind kind, const Rumor__V1__Team *team, size_t count)
{
    fake_posting *posting = calloc(1, sizeof *posting + count * sizeof(fake_piece));
    *posting = (fake_posting){.kind = kind, .team = team, .done_ms = FAKE_NEVER, .count = count};
    return posting;
}

static rumor_status submit(rumor_link *link, uint32_t epoch, fake_posting *posting,
                           rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    if (link->state.phase != RUMOR_LINK_UP || link->state.epoch != epoch) {
        free(posting);
        return rumor_fail(err, RUMOR_INTERRUPTED, "the link of epoch %u is not up", epoch);
    }
    fake_posting **place = &link->oldest;
    while (*place) {
        place = &(*place)->next;
    }
    *place = posting;
    *ticket = posting->ticket = ++link->issued;
    if (posting == link->oldest) {
        start_oldest(link);
    }
    return RUMOR_OK;
}

rumor_status rumor_link_post_prepared(rumor_link *link, uint32_t epoch,
                                      rumor_preparation preparation,
                                      const rumor_transfer *transfers, size_t count, void *stream,
                                      rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_posting *posting = new_posting(FAKE_TRANSFERS, NULL, count);
    posting->preparation = preparation;
    for (size_t i = 0; i < count; i++) {
        posting->pieces[i].transfer = transfers[i];
    }
    return submit(link, epoch, posting, ticket, err);
}

rumor_status rumor_link_post(rumor_link *link, uint32_t epoch, const rumor_transfer *transfers,
                             size_t count, void *stream, rumor_ticket *ticket, rumor_error *err)
{
    return rumor_link_post_prepared(link, epoch, (rumor_preparation){0}, transfers, count, stream,
                                    ticket, err);
}

rumor_status rumor_link_post_confirmed(rumor_link *link, uint32_t epoch,
                                       const rumor_transfer *transfers, size_t count, void *stream,
                                       rumor_ticket *ticket, rumor_error *err)
{
    return rumor_link_post(link, epoch, transfers, count, stream, ticket, err);
}

uint64_t rumor_link_moved_bytes(rumor_link *link, rumor_ticket ticket)
{
    (void)link, (void)ticket;
    return 0;
}

rumor_status rumor_link_allreduce(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_require(count <= MOST_PARTS);
    fake_posting *posting = new_posting(FAKE_ALLREDUCE, team, count);
    for (size_t i = 0; i < count; i++) {
        size_t element = parts[i].reduction == RUMOR_SUM_FLOATS ? sizeof(float) : sizeof(double);
        posting->pieces[i] =
            (fake_piece){.transfer = {.data = parts[i].data, .bytes = parts[i].count * element},
                         .reduction = parts[i].reduction,
                         .element_bytes = element};
    }
    return submit(link, epoch, posting, ticket, err);
}

rumor_status rumor_link_allgather(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  void *data, size_t count, size_t element_bytes, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_posting *posting = new_posting(FAKE_ALLGATHER, team, 1);
    posting->pieces[0] = (fake_piece){.transfer = {.data = data, .bytes = count * element_bytes},
                                      .element_bytes = element_bytes};
    return submit(link, epoch, posting, ticket, err);
}

bool rumor_link_await_stream(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms)
{
    (void)link, (void)ticket, (void)timeout_ms;
    return true;
}

rumor_status rumor_link_mark_stream(rumor_link *link, void *stream, rumor_error *err)
{
    (void)link, (void)stream, (void)err;
    return RUMOR_OK;
}

static int32_t awaited_rank(const rumor_link *link)
{
    fake_posting *posting = moving_posting(link);
    if (posting && posting->team) {
        return (int32_t)next_in(posting->team, link->options.rank);
    }
    const fake_piece *piece = posting ? first_unmoved(posting, RUMOR_NO_RANK, false) : NULL;
    return piece ? (int32_t)piece->transfer.peer : RUMOR_NO_RANK;
}

rumor_status rumor_link_wait(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms,
                             int32_t *pending)
{
    int64_t deadline_ms = fake_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
    if (ticket & FAKE_BACKGROUND_TICKET) {
        return fake_background_wait(link, ticket, deadline_ms, pending);
    }
    bool is_queued;
    while ((is_queued = link->oldest && link->oldest->ticket <= ticket) &&
           fake_now_ms() < deadline_ms) {
        fake_wait(&link->oldest, deadline_ms);
    }
    if (pending) {
        *pending = is_queued ? awaited_rank(link) : RUMOR_NO_RANK;
    }
    if (is_queued) {
        return RUMOR_TIMEOUT;
    }
    return ticket != 0 && ticket <= link->last_lost ? RUMOR_INTERRUPTED : RUMOR_OK;
}
