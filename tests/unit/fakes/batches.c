/* A fake link's transfers and collectives. Only the oldest batch of each link moves. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/split.h"
#include "tests/unit/fakes/link.h"

enum { MOST_PARTS = 8 };

static fake_batch *moving_batch(const rumor_link *link)
{
    bool is_up = link && link->state.phase == RUMOR_LINK_UP;
    return is_up && link->oldest && link->oldest->done_ms == FAKE_NEVER ? link->oldest : NULL;
}

static uint32_t next_in(const Rumor__V1__Team *team, uint32_t rank)
{
    return team->size > 1 ? team->ahead[team->n_ahead - 1] : rank;
}

static bool waits_for(const fake_batch *batch, uint32_t rank)
{
    for (size_t i = 0; batch->team && i < batch->team->n_ahead; i++) {
        if (batch->team->ahead[i] == rank || batch->team->behind[i] == rank) {
            return true;
        }
    }
    for (size_t i = 0; !batch->team && i < batch->count; i++) {
        if (batch->pieces[i].transfer.peer == rank && !batch->pieces[i].has_moved) {
            return true;
        }
    }
    return false;
}

/* On a real link, each would take the other's bytes for what it expects. */
static void check_kinds(const rumor_link *link, uint32_t rank)
{
    fake_require(rank < FAKE_MOST_RANKS && link->peer_pids[rank] != 0);
    const fake_batch *own = link->oldest;
    const fake_batch *theirs = moving_batch(fake_link_peer(link, rank));
    if (theirs && waits_for(theirs, link->options.rank) &&
        (own->kind != theirs->kind || (own->team && own->team->size != theirs->team->size))) {
        fake_fail("in epoch %u, ranks %u and %u are in different collectives", link->state.epoch,
                  link->options.rank, rank);
    }
}

static void count_traffic(rumor_link *from, rumor_link *to, size_t bytes)
{
    from->sent[to->options.rank] += bytes;
    from->total_sent += bytes;
    to->received[from->options.rank] += bytes;
}

static void finish_soon(rumor_link *link)
{
    link->oldest->done_ms = fake_now_ms() + link->oldest->slowness_ms + fake_link_delay_ms();
    fake_link_alert(link);
}

static fake_piece *first_unmoved(fake_batch *batch, int64_t peer, bool is_send)
{
    for (fake_piece *piece = batch->pieces; piece < batch->pieces + batch->count; piece++) {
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
    count_traffic(from, to, bytes);
    if (send->transfer.on_host && bytes >= FAKE_COPY_BYTES) {
        from->oldest->slowness_ms = to->oldest->slowness_ms = fake_network.copy_ms;
    }
}

static void start_transfers(rumor_link *link)
{
    fake_batch *batch = link->oldest;
    for (fake_piece *own = batch->pieces; own < batch->pieces + batch->count; own++) {
        check_kinds(link, own->transfer.peer);
        rumor_link *peer = fake_link_peer(link, own->transfer.peer);
        fake_batch *other = moving_batch(peer);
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
    if (!first_unmoved(batch, RUMOR_NO_RANK, false)) {
        finish_soon(link);
    }
}

/* By their index. False while one has yet to come. */
static bool gather_members(rumor_link *link, rumor_link **members)
{
    const Rumor__V1__Team *team = link->oldest->team;
    rumor_link *at = link;
    for (uint32_t i = 0; i < team->size; i++) {
        uint32_t index = (team->index + i) % team->size;
        const fake_batch *batch = moving_batch(at);
        if (!batch || !batch->team || batch->team->size != team->size ||
            batch->team->index != index) {
            return false;
        }
        members[index] = at;
        at = team->size > 1 ? fake_link_peer(at, next_in(batch->team, at->options.rank)) : at;
    }
    return at == link;
}

static void check_parts(const rumor_link *link, const rumor_link *other)
{
    const fake_batch *own = link->oldest;
    const fake_batch *theirs = other->oldest;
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
        count_traffic(members[i], members[(i + 1) % size], result->transfer.bytes);
    }
}

static void start_collective(rumor_link *link)
{
    const Rumor__V1__Team *team = link->oldest->team;
    for (size_t k = 0; k < team->n_ahead; k++) {
        check_kinds(link, team->ahead[k]);
        check_kinds(link, team->behind[k]);
    }
    rumor_link *members[FAKE_MOST_RANKS] = {link};
    if (!gather_members(link, members)) {
        return;
    }
    for (uint32_t i = 0; i < team->size; i++) {
        check_parts(link, members[i]);
    }
    for (size_t part = 0; part < link->oldest->count; part++) {
        combine(members, team->size, part);
    }
    for (uint32_t i = 0; i < team->size; i++) {
        finish_soon(members[i]);
    }
}

static void start_oldest(rumor_link *link)
{
    if (link->oldest && link->oldest->team) {
        start_collective(link);
    } else if (link->oldest) {
        start_transfers(link);
    }
}

static void remove_oldest(rumor_link *link)
{
    fake_batch *batch = link->oldest;
    link->oldest = batch->next;
    free(batch);
    fake_wake(&link->oldest);
}

int64_t fake_batches_advance(rumor_link *link)
{
    if (link->oldest && link->oldest->done_ms <= fake_now_ms()) {
        remove_oldest(link);
        start_oldest(link);
    }
    return link->oldest ? link->oldest->done_ms : FAKE_NEVER;
}

static void spoil(const fake_batch *batch, const fake_piece *piece)
{
    char *data = piece->transfer.data;
    slice kept = {0};
    if (batch->kind == FAKE_ALLGATHER) {
        kept = slice_of(piece, batch->team->size, batch->team->index);
    }
    if (!piece->transfer.is_send && piece->transfer.bytes > 0) {
        memset(data, 0xFF, kept.begin);
        memset(data + kept.begin + kept.bytes, 0xFF,
               piece->transfer.bytes - kept.begin - kept.bytes);
    }
}

void fake_batches_interrupt(rumor_link *link)
{
    for (; link->oldest; remove_oldest(link)) {
        for (size_t i = 0; i < link->oldest->count; i++) {
            spoil(link->oldest, &link->oldest->pieces[i]);
        }
        link->last_lost = link->oldest->ticket;
    }
}

static fake_batch *new_batch(fake_batch_kind kind, const Rumor__V1__Team *team, size_t count)
{
    fake_batch *batch = calloc(1, sizeof *batch + count * sizeof(fake_piece));
    *batch = (fake_batch){.kind = kind, .team = team, .done_ms = FAKE_NEVER, .count = count};
    return batch;
}

static rumor_status submit(rumor_link *link, uint32_t epoch, fake_batch *batch,
                           rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    if (link->state.phase != RUMOR_LINK_UP || link->state.epoch != epoch) {
        free(batch);
        return rumor_fail(err, RUMOR_INTERRUPTED, "the link of epoch %u is not up", epoch);
    }
    if (batch->team && fake_network.on_collective) {
        fake_network.on_collective(epoch);
    }
    fake_batch **place = &link->oldest;
    while (*place) {
        place = &(*place)->next;
    }
    *place = batch;
    *ticket = batch->ticket = ++link->issued;
    if (batch == link->oldest) {
        start_oldest(link);
    }
    return RUMOR_OK;
}

rumor_status rumor_link_post(rumor_link *link, uint32_t epoch, const rumor_transfer *transfers,
                             size_t count, void *stream, rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_batch *batch = new_batch(FAKE_TRANSFERS, NULL, count);
    for (size_t i = 0; i < count; i++) {
        batch->pieces[i].transfer = transfers[i];
    }
    return submit(link, epoch, batch, ticket, err);
}

rumor_status rumor_link_post_confirmed(rumor_link *link, uint32_t epoch,
                                       const rumor_transfer *transfers, size_t count, void *stream,
                                       rumor_ticket *ticket, rumor_error *err)
{
    return rumor_link_post(link, epoch, transfers, count, stream, ticket, err);
}

rumor_status rumor_link_allreduce(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  const rumor_reduce_part *parts, size_t count, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_require(count <= MOST_PARTS);
    fake_batch *batch = new_batch(FAKE_ALLREDUCE, team, count);
    for (size_t i = 0; i < count; i++) {
        size_t element = parts[i].reduction == RUMOR_SUM_FLOATS ? sizeof(float) : sizeof(double);
        batch->pieces[i] =
            (fake_piece){.transfer = {.data = parts[i].data, .bytes = parts[i].count * element},
                         .reduction = parts[i].reduction,
                         .element_bytes = element};
    }
    return submit(link, epoch, batch, ticket, err);
}

rumor_status rumor_link_allgather(rumor_link *link, uint32_t epoch, const Rumor__V1__Team *team,
                                  void *data, size_t count, size_t element_bytes, void *stream,
                                  rumor_ticket *ticket, rumor_error *err)
{
    (void)stream;
    fake_batch *batch = new_batch(FAKE_ALLGATHER, team, 1);
    batch->pieces[0] = (fake_piece){.transfer = {.data = data, .bytes = count * element_bytes},
                                    .element_bytes = element_bytes};
    return submit(link, epoch, batch, ticket, err);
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
    fake_batch *batch = moving_batch(link);
    if (batch && batch->team) {
        return (int32_t)next_in(batch->team, link->options.rank);
    }
    const fake_piece *piece = batch ? first_unmoved(batch, RUMOR_NO_RANK, false) : NULL;
    return piece ? (int32_t)piece->transfer.peer : RUMOR_NO_RANK;
}

rumor_status rumor_link_wait(rumor_link *link, rumor_ticket ticket, int64_t timeout_ms,
                             int32_t *pending)
{
    int64_t deadline_ms = fake_now_ms() + RUMOR_MIN(timeout_ms, INT64_MAX / 2);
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
