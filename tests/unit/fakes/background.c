/* A fake link's background queue. Transfers with one peer move in order, each direction by itself.
 */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/fakes/link.h"

struct fake_errand {
    struct fake_errand *next;
    rumor_ticket ticket;
    rumor_transfer transfer;
    int64_t done_ms; /* FAKE_NEVER until it has moved */
};

static struct fake_errand *first_unmoved(const rumor_link *link, uint32_t peer, bool is_send)
{
    struct fake_errand *at = link->errands;
    while (at && (at->done_ms != FAKE_NEVER || at->transfer.peer != peer ||
                  at->transfer.is_send != is_send)) {
        at = at->next;
    }
    return at;
}

static void move_all(rumor_link *from, rumor_link *to)
{
    struct fake_errand *send;
    struct fake_errand *receive;
    while ((send = first_unmoved(from, to->options.rank, true)) &&
           (receive = first_unmoved(to, from->options.rank, false))) {
        size_t bytes = send->transfer.bytes;
        if (bytes != receive->transfer.bytes) {
            fake_fail("in epoch %u, rank %u sends %zu bytes in the background, and rank %u "
                      "expects %zu",
                      from->state.epoch, from->options.rank, bytes, to->options.rank,
                      receive->transfer.bytes);
        }
        if (bytes > 0) {
            memcpy(receive->transfer.data, send->transfer.data, bytes);
        }
        fake_link_count_traffic(from, to, bytes);
        int64_t arrival_ms = fake_now_ms() + (bytes >= FAKE_COPY_BYTES ? fake_network.copy_ms : 0);
        int64_t *sent_ms = &from->errands_done_ms[to->options.rank][true];
        int64_t *received_ms = &to->errands_done_ms[from->options.rank][false];
        send->done_ms = *sent_ms = RUMOR_MAX(*sent_ms, arrival_ms) + fake_link_delay_ms();
        receive->done_ms = *received_ms =
            RUMOR_MAX(*received_ms, arrival_ms) + fake_link_delay_ms();
        fake_link_alert(from);
        fake_link_alert(to);
    }
}

static void move_with(rumor_link *link, uint32_t rank)
{
    fake_require(rank < FAKE_MOST_RANKS && link->peer_pids[rank] != 0);
    rumor_link *peer = fake_link_peer(link, rank);
    if (peer && peer->state.phase == RUMOR_LINK_UP) {
        move_all(link, peer);
        move_all(peer, link);
    }
}

int64_t fake_background_advance(rumor_link *link)
{
    int64_t next_ms = FAKE_NEVER;
    for (struct fake_errand **place = &link->errands; *place;) {
        struct fake_errand *errand = *place;
        if (errand->done_ms > fake_now_ms()) {
            next_ms = RUMOR_MIN(next_ms, errand->done_ms);
            place = &errand->next;
            continue;
        }
        *place = errand->next;
        free(errand);
        fake_wake(&link->errands);
    }
    return next_ms;
}

void fake_background_interrupt(rumor_link *link)
{
    while (link->errands) {
        struct fake_errand *errand = link->errands;
        if (!errand->transfer.is_send && errand->transfer.bytes > 0) {
            memset(errand->transfer.data, 0xFF, errand->transfer.bytes);
        }
        link->last_lost_errand = errand->ticket;
        link->errands = errand->next;
        free(errand);
    }
    memset(link->errands_done_ms, 0, sizeof link->errands_done_ms);
    fake_wake(&link->errands);
}

rumor_status rumor_link_post_background(rumor_link *link, uint32_t epoch,
                                        const rumor_transfer *transfers, size_t count,
                                        rumor_ticket *ticket, rumor_error *err)
{
    *ticket = 0;
    if (link->state.phase != RUMOR_LINK_UP || link->state.epoch != epoch) {
        return rumor_fail(err, RUMOR_INTERRUPTED, "the link of epoch %u is not up", epoch);
    }
    *ticket = FAKE_BACKGROUND_TICKET | ++link->issued;
    struct fake_errand **place = &link->errands;
    while (*place) {
        place = &(*place)->next;
    }
    for (size_t i = 0; i < count; i++, place = &(*place)->next) {
        *place = malloc(sizeof **place);
        **place = (struct fake_errand){NULL, *ticket, transfers[i], FAKE_NEVER};
    }
    for (size_t i = 0; i < count; i++) {
        move_with(link, transfers[i].peer);
    }
    return RUMOR_OK;
}

static const struct fake_errand *find(const rumor_link *link, rumor_ticket ticket)
{
    const struct fake_errand *at = link->errands;
    while (at && at->ticket != ticket) {
        at = at->next;
    }
    return at;
}

rumor_status fake_background_wait(rumor_link *link, rumor_ticket ticket, int64_t deadline_ms,
                                  int32_t *pending)
{
    const struct fake_errand *errand;
    while ((errand = find(link, ticket)) && fake_now_ms() < deadline_ms) {
        fake_wait(&link->errands, deadline_ms);
    }
    if (pending) {
        *pending = errand ? (int32_t)errand->transfer.peer : RUMOR_NO_RANK;
    }
    if (errand) {
        return RUMOR_TIMEOUT;
    }
    return ticket <= link->last_lost_errand ? RUMOR_INTERRUPTED : RUMOR_OK;
}
