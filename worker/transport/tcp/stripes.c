/* Dialling stripes, and dealing portions to them and back; see stripes.h. */
#include "worker/transport/tcp/stripes.h"

#include <endian.h>
#include <stdlib.h>

#include "common/macros.h"
#include "worker/transport/tcp/width.h"

enum {
    HEADER_BYTES = 8,
    /* Other peers wait meanwhile. */
    BYTES_A_CALL = 1 << 20,
    UNSENT_BYTES = 128 << 10,
};

typedef struct {
    rumor_tls *tls;
    uint64_t header; /* of its next portion, as on the wire */
    size_t header_bytes;
    rumor_socket_totals counted;
} stripe;

struct rumor_stripes {
    stripe at[RUMOR_MOST_STRIPES]; /* those that carry bytes, and then those being dialled */
    size_t count, dialling, wanted;
    uint32_t refused_epoch;
    rumor_socket_totals totals;

    uint32_t sent_portions;
    size_t turn; /* the stripe that was given the last */

    uint32_t begun_portions;
    rumor_tls *source; /* of the portion that is being received */
    size_t left_bytes; /* of it */
    bool is_starved, is_damaged;
};

rumor_status rumor_stripes_create(int fd, const rumor_transport_options *options,
                                  rumor_greeting greeting, rumor_stripes **out, rumor_error *err)
{
    rumor_tls *first = NULL;
    *out = NULL;
    RUMOR_TRY(rumor_tls_create(fd, options, greeting, &first, err));
    *out = malloc(sizeof **out);
    if (!*out) {
        rumor_tls_destroy(first);
        return rumor_fail_memory(err, "a connection");
    }
    **out = (rumor_stripes){.at = {{.tls = first}}, .count = 1, .wanted = 1};
    return RUMOR_OK;
}

void rumor_stripes_destroy(rumor_stripes *stripes)
{
    for (size_t i = 0; stripes && i < stripes->count + stripes->dialling; i++) {
        rumor_tls_destroy(stripes->at[i].tls);
    }
    free(stripes);
}

rumor_tls *rumor_stripes_first(const rumor_stripes *stripes)
{
    return stripes->at[0].tls;
}

size_t rumor_stripes_count(const rumor_stripes *stripes)
{
    return stripes->count;
}

void rumor_stripes_widen(rumor_stripes *stripes, size_t count)
{
    stripes->wanted = RUMOR_MAX(stripes->wanted, RUMOR_MIN(count, RUMOR_MOST_STRIPES));
}

/* True once it is whole. */
static bool read_header(stripe *one)
{
    one->header_bytes += rumor_tls_receive(one->tls, (char *)&one->header + one->header_bytes,
                                           HEADER_BYTES - one->header_bytes);
    return one->header_bytes == HEADER_BYTES;
}

/* A slow stripe that took a whole buffer of portions would hold up all that follow them. */
static void put_to_use(rumor_stripes *self, rumor_tls *tls)
{
    self->at[self->count++] = (stripe){.tls = tls};
    rumor_socket_limit_unsent(rumor_tls_socket(self->at[0].tls), UNSENT_BYTES);
    rumor_socket_limit_unsent(rumor_tls_socket(tls), UNSENT_BYTES);
    rumor_socket_open_window(rumor_tls_socket(tls));
}

/* It calls where the first stripe did, which is known to lead to the peer. */
static bool begin_call(rumor_stripes *self, uint32_t epoch)
{
    const rumor_handshake *first = rumor_tls_handshake(self->at[0].tls);
    rumor_greeting greeting = first->greeting;
    greeting.epoch = epoch;
    greeting.widens = rumor_handshake_id(first);
    stripe *added = &self->at[self->count + self->dialling];
    *added = (stripe){0};
    int fd = rumor_socket_call_again(rumor_tls_socket(self->at[0].tls));
    if (fd < 0 || rumor_tls_create(fd, first->options, greeting, &added->tls, NULL) != RUMOR_OK) {
        return false;
    }
    self->dialling++;
    return true;
}

void rumor_stripes_dial(rumor_stripes *stripes, uint32_t epoch)
{
    while (stripes->count + stripes->dialling < stripes->wanted && epoch != 0 &&
           stripes->refused_epoch != epoch && rumor_tls_handshake(stripes->at[0].tls)->is_caller) {
        stripes->refused_epoch = begin_call(stripes, epoch) ? 0 : epoch;
    }
    for (size_t i = stripes->count; i < stripes->count + stripes->dialling;) {
        stripe *one = &stripes->at[i];
        bool is_proven = false;
        rumor_status status = rumor_tls_greet(one->tls, &is_proven, NULL);
        if (status == RUMOR_OK && is_proven && read_header(one)) {
            rumor_tls *taken = one->tls;
            *one = stripes->at[stripes->count];
            put_to_use(stripes, taken);
            stripes->dialling--;
        } else if (status != RUMOR_OK || rumor_tls_check(one->tls, NULL) != RUMOR_OK) {
            if (rumor_tls_handshake(one->tls)->greeting.epoch == epoch) {
                stripes->refused_epoch = epoch;
            }
            rumor_tls_destroy(one->tls);
            *one = stripes->at[stripes->count + --stripes->dialling];
            continue;
        }
        i++;
    }
}

void rumor_stripes_adopt(rumor_stripes *stripes, rumor_stripes *caller)
{
    const rumor_handshake *first = rumor_tls_handshake(stripes->at[0].tls);
    rumor_tls *tls = caller->at[0].tls;
    uint64_t empty_portion = 0;
    if (!first->is_caller && stripes->count < RUMOR_MOST_STRIPES &&
        rumor_tls_handshake(tls)->greeting.widens == rumor_handshake_id(first) &&
        rumor_tls_send(tls, &(struct iovec){&empty_portion, HEADER_BYTES}, 1, NULL) == RUMOR_OK) {
        put_to_use(stripes, tls);
        caller->at[0].tls = NULL;
    }
}

static bool holds_for_any(const rumor_stripes *self, bool (*holds)(const rumor_tls *))
{
    for (size_t i = 0; i < self->count; i++) {
        if (holds(self->at[i].tls)) {
            return true;
        }
    }
    return false;
}

bool rumor_stripes_can_send(const rumor_stripes *stripes)
{
    return holds_for_any(stripes, rumor_tls_can_send);
}

/* Of what follows the first `moved` bytes, to which it adds. */
static rumor_status send_portion(rumor_stripes *self, const rumor_vectors *vectors, size_t *moved,
                                 rumor_error *err)
{
    do {
        self->turn = (self->turn + 1) % self->count;
    } while (!rumor_tls_can_send(self->at[self->turn].tls));

    uint64_t length = RUMOR_MIN(vectors->bytes - *moved, RUMOR_PORTION_BYTES);
    uint64_t header = htole64(self->sent_portions++ | length << 32 | (uint64_t)self->wanted << 56);
    struct iovec parts[1 + RUMOR_COUNT(vectors->at)] = {{&header, HEADER_BYTES}};
    size_t count = 1;
    size_t start = *moved;
    *moved += length;
    for (size_t i = 0, at = 0; at < *moved; at += vectors->at[i++].iov_len) {
        size_t from = RUMOR_MAX(at, start);
        size_t to = RUMOR_MIN(at + vectors->at[i].iov_len, *moved);
        if (from < to) {
            parts[count++] = (struct iovec){(char *)vectors->at[i].iov_base + from - at, to - from};
        }
    }
    return rumor_tls_send(self->at[self->turn].tls, parts, count, err);
}

rumor_status rumor_stripes_send(rumor_stripes *stripes, const rumor_vectors *vectors, size_t *moved,
                                rumor_error *err)
{
    *moved = 0;
    while (*moved < RUMOR_MIN(vectors->bytes, BYTES_A_CALL) && rumor_stripes_can_send(stripes)) {
        RUMOR_TRY(send_portion(stripes, vectors, moved, err));
    }
    return RUMOR_OK;
}

bool rumor_stripes_can_flush(const rumor_stripes *stripes)
{
    return holds_for_any(stripes, rumor_tls_can_flush);
}

rumor_status rumor_stripes_flush(rumor_stripes *stripes, rumor_error *err)
{
    for (size_t i = 0; i < stripes->count; i++) {
        RUMOR_TRY(rumor_tls_flush(stripes->at[i].tls, err));
    }
    return RUMOR_OK;
}

static bool has_next_portion(const rumor_stripes *self, const stripe *one)
{
    return one->header_bytes == HEADER_BYTES &&
           (uint32_t)le64toh(one->header) == self->begun_portions;
}

bool rumor_stripes_may_receive(const rumor_stripes *stripes)
{
    if (!stripes->is_starved || stripes->left_bytes > 0) {
        return !stripes->is_starved || rumor_tls_may_receive(stripes->source);
    }
    for (size_t i = 0; i < stripes->count && !stripes->is_damaged; i++) {
        const stripe *one = &stripes->at[i];
        if (one->header_bytes < HEADER_BYTES && rumor_tls_may_receive(one->tls)) {
            return true;
        }
    }
    return false;
}

/* Each stripe has its portions in order, so the next is at the front of one. */
static bool begin_portion(rumor_stripes *self)
{
    for (size_t i = 0; i < self->count && !self->is_damaged; i++) {
        stripe *one = &self->at[i];
        if (read_header(one) && has_next_portion(self, one)) {
            uint64_t header = le64toh(one->header);
            one->header_bytes = 0;
            self->begun_portions++;
            self->source = one->tls;
            self->left_bytes = header >> 32 & 0xFFFFFF;
            self->is_damaged = self->left_bytes == 0;
            rumor_stripes_widen(self, header >> 56);
            return !self->is_damaged;
        }
    }
    return false;
}

/* Returns how many it got. */
static size_t receive_part(rumor_stripes *self, char *to, size_t bytes)
{
    size_t got = 0;
    while (got < bytes && (self->left_bytes > 0 || begin_portion(self))) {
        size_t asked = RUMOR_MIN(bytes - got, self->left_bytes);
        size_t moved = rumor_tls_receive(self->source, to + got, asked);
        got += moved;
        self->left_bytes -= moved;
        if (moved < asked) {
            break;
        }
    }
    return got;
}

rumor_status rumor_stripes_receive(rumor_stripes *stripes, const rumor_vectors *vectors,
                                   size_t *moved, rumor_error *err)
{
    *moved = 0;
    stripes->is_starved = false;
    for (size_t i = 0; i < vectors->count && !stripes->is_starved && *moved < BYTES_A_CALL; i++) {
        size_t got = receive_part(stripes, vectors->at[i].iov_base, vectors->at[i].iov_len);
        stripes->is_starved = got < vectors->at[i].iov_len;
        *moved += got;
    }
    return *moved > 0 ? RUMOR_OK : rumor_stripes_check(stripes, err);
}

uint64_t rumor_stripes_bytes_read(const rumor_stripes *stripes)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < stripes->count; i++) {
        bytes += rumor_tls_bytes_read(stripes->at[i].tls);
    }
    return bytes;
}

void rumor_stripes_look_again(rumor_stripes *stripes)
{
    for (size_t i = 0; i < stripes->count; i++) {
        rumor_tls_look_again(stripes->at[i].tls);
    }
}

void rumor_stripes_acknowledge(rumor_stripes *stripes)
{
    for (size_t i = 0; i < stripes->count; i++) {
        rumor_tls_acknowledge(stripes->at[i].tls);
    }
}

rumor_status rumor_stripes_check(const rumor_stripes *stripes, rumor_error *err)
{
    for (size_t i = 0; i < stripes->count; i++) {
        RUMOR_TRY(rumor_tls_check(stripes->at[i].tls, err));
    }
    return stripes->is_damaged ? rumor_fail(err, RUMOR_IO, "it sent a damaged portion") : RUMOR_OK;
}

/* Stripes send side by side, so the time since the last look is that of the busiest. */
rumor_socket_facts rumor_stripes_inspect(rumor_stripes *stripes)
{
    rumor_socket_facts all = {0};
    rumor_socket_totals *totals = &stripes->totals;
    double sending_seconds = 0;
    double busy_seconds = 0;
    for (size_t i = 0; i < stripes->count; i++) {
        stripe *one = &stripes->at[i];
        rumor_socket_facts facts = rumor_socket_inspect(rumor_tls_socket(one->tls));
        totals->acknowledged_bytes +=
            facts.totals.acknowledged_bytes - one->counted.acknowledged_bytes;
        totals->segments += facts.totals.segments - one->counted.segments;
        sending_seconds =
            RUMOR_MAX(sending_seconds, facts.totals.sending_seconds - one->counted.sending_seconds);
        busy_seconds =
            RUMOR_MAX(busy_seconds, facts.totals.busy_seconds - one->counted.busy_seconds);
        one->counted = facts.totals;
        if (i == 0) {
            all = facts;
            continue;
        }
        all.unanswered_ms = RUMOR_MAX(all.unanswered_ms, facts.unanswered_ms);
        all.has_backlog |= facts.has_backlog;
        all.unsent_bytes += facts.unsent_bytes;
        all.since_sent_ms = RUMOR_MIN(all.since_sent_ms, facts.since_sent_ms);
    }
    totals->sending_seconds += sending_seconds;
    totals->busy_seconds += busy_seconds;
    all.totals = *totals;
    return all;
}

uint64_t rumor_stripes_unacknowledged(const rumor_stripes *stripes)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < stripes->count; i++) {
        const rumor_tls *tls = stripes->at[i].tls;
        bytes += rumor_socket_unacknowledged(rumor_tls_socket(tls)) + rumor_tls_held(tls);
    }
    return bytes;
}
