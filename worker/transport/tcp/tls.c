/* Records, and the buffers between them and the socket; see tls.h. */
#include "worker/transport/tcp/tls.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/macros.h"
#include "worker/transport/tcp/socket.h"

enum {
    RECORD_BYTES = 16 << 10,
    /* With room for the records' headers and tags, and for a change of keys. */
    BUFFER_BYTES = RUMOR_TLS_BATCH_BYTES + (4 << 10),
};

typedef struct {
    size_t start, end;
    uint8_t *bytes;
} buffer;

struct rumor_tls {
    int fd;
    rumor_poller *poller;
    rumor_readiness is;
    unsigned seen_arrivals;
    rumor_handshake handshake;
    bool is_proven;

    buffer out, in;
    uint64_t bytes_read;
    bool is_starved; /* GnuTLS has asked for more than has come */
    bool has_ended;  /* nothing more will come */
    int socket_error;
    int record_error; /* GnuTLS's */
};

static ssize_t push(gnutls_transport_ptr_t context, const void *from, size_t bytes)
{
    rumor_tls *self = context;
    if (bytes > BUFFER_BYTES - self->out.end) {
        gnutls_transport_set_errno(self->handshake.session, ENOBUFS);
        return -1;
    }
    memcpy(self->out.bytes + self->out.end, from, bytes);
    self->out.end += bytes;
    return (ssize_t)bytes;
}

/* Getting less than it could means that the socket has no more to give for now. */
static void refill(rumor_tls *self)
{
    ssize_t result = recv(self->fd, self->in.bytes, BUFFER_BYTES, 0);
    if (result == 0 || (result < 0 && errno != EAGAIN)) {
        self->has_ended = true;
        self->socket_error = result == 0 ? 0 : errno;
    }
    self->in.start = 0;
    self->in.end = result < 0 ? 0 : (size_t)result;
    self->bytes_read += self->in.end;
    self->is.readable = result == BUFFER_BYTES;
}

static ssize_t pull(gnutls_transport_ptr_t context, void *to, size_t bytes)
{
    rumor_tls *self = context;
    if (self->in.start == self->in.end && self->is.readable && !self->has_ended) {
        refill(self);
    }
    bytes = RUMOR_MIN(bytes, self->in.end - self->in.start);
    self->is_starved = bytes == 0;
    if (self->is_starved) {
        gnutls_transport_set_errno(self->handshake.session, EAGAIN);
        return -1;
    }
    memcpy(to, self->in.bytes + self->in.start, bytes);
    self->in.start += bytes;
    return (ssize_t)bytes;
}

static rumor_status set_up(rumor_tls *self, const rumor_transport_options *options,
                           rumor_greeting greeting, rumor_error *err)
{
    self->out.bytes = malloc(BUFFER_BYTES);
    self->in.bytes = malloc(BUFFER_BYTES);
    if (!self->out.bytes || !self->in.bytes) {
        return rumor_fail_memory(err, "a connection");
    }
    RUMOR_TRY(rumor_handshake_begin(&self->handshake, options, greeting, err));
    gnutls_transport_set_ptr(self->handshake.session, self);
    gnutls_transport_set_push_function(self->handshake.session, push);
    gnutls_transport_set_pull_function(self->handshake.session, pull);
    rumor_socket_tune(self->fd, options->timeout_ms);
    return rumor_poller_watch(self->poller, self->fd, &self->is, err);
}

rumor_status rumor_tls_create(int fd, const rumor_transport_options *options,
                              rumor_greeting greeting, rumor_tls **out, rumor_error *err)
{
    rumor_tls *self = *out = malloc(sizeof *self);
    if (!self) {
        rumor_socket_close(fd);
        return rumor_fail_memory(err, "a connection");
    }
    *self = (rumor_tls){
        .fd = fd, .poller = options->poller, .is = {.readable = true, .writable = true}};
    rumor_status status = set_up(self, options, greeting, err);
    if (status != RUMOR_OK) {
        rumor_tls_destroy(self);
        *out = NULL;
    }
    return status;
}

void rumor_tls_destroy(rumor_tls *tls)
{
    if (tls) {
        rumor_poller_forget(tls->poller, tls->fd);
        rumor_socket_close(tls->fd);
        rumor_handshake_end(&tls->handshake);
        free(tls->out.bytes);
        free(tls->in.bytes);
    }
    free(tls);
}

int rumor_tls_socket(const rumor_tls *tls)
{
    return tls->fd;
}

const rumor_handshake *rumor_tls_handshake(const rumor_tls *tls)
{
    return &tls->handshake;
}

rumor_status rumor_tls_check(const rumor_tls *tls, rumor_error *err)
{
    if (tls->record_error) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "its bytes were changed on the way (TLS: %s)",
                          gnutls_strerror(tls->record_error));
    }
    if (!tls->is.hung_up && !tls->has_ended) {
        return RUMOR_OK;
    }
    int error = tls->socket_error;
    if (!error) {
        getsockopt(tls->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    return rumor_socket_fail(error, err);
}

size_t rumor_tls_held(const rumor_tls *tls)
{
    return tls->out.end - tls->out.start;
}

bool rumor_tls_can_flush(const rumor_tls *tls)
{
    return rumor_tls_held(tls) > 0 && tls->is.writable && !tls->is.hung_up;
}

rumor_status rumor_tls_flush(rumor_tls *tls, rumor_error *err)
{
    if (!rumor_tls_can_flush(tls)) {
        return RUMOR_OK;
    }
    buffer *out = &tls->out;
    ssize_t result = send(tls->fd, out->bytes + out->start, rumor_tls_held(tls), MSG_NOSIGNAL);
    if (result < 0 && errno != EAGAIN) {
        return rumor_socket_fail(errno, err);
    }
    out->start += result < 0 ? 0 : (size_t)result;
    tls->is.writable = out->start == out->end;
    if (tls->is.writable) {
        out->start = out->end = 0;
    }
    return RUMOR_OK;
}

bool rumor_tls_may_receive(const rumor_tls *tls)
{
    return !tls->record_error && (!tls->is_starved || (tls->is.readable && !tls->has_ended));
}

rumor_status rumor_tls_greet(rumor_tls *tls, bool *is_done, rumor_error *err)
{
    rumor_status status = RUMOR_OK;
    while (status == RUMOR_OK && !tls->is_proven && rumor_tls_may_receive(tls)) {
        status = rumor_handshake_advance(&tls->handshake, &tls->is_proven, err);
    }
    *is_done = tls->is_proven;
    if (status != RUMOR_OK) {
        (void)rumor_tls_flush(tls, NULL);
        return status;
    }
    if (!tls->is_proven) {
        RUMOR_TRY(rumor_tls_check(tls, err));
    }
    return rumor_tls_flush(tls, err);
}

bool rumor_tls_can_send(const rumor_tls *tls)
{
    return rumor_tls_held(tls) == 0 && !tls->is.hung_up;
}

static rumor_status seal(rumor_tls *self, const void *from, size_t bytes, rumor_error *err)
{
    ssize_t result = gnutls_record_send(self->handshake.session, from, bytes);
    return result == (ssize_t)bytes
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "cannot encrypt: %s", gnutls_strerror((int)result));
}

/* Whole records come straight from the caller's memory, and the rest is gathered into some. */
rumor_status rumor_tls_send(rumor_tls *tls, const struct iovec *parts, size_t count,
                            rumor_error *err)
{
    uint8_t record[RECORD_BYTES];
    size_t gathered = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0, bytes; at < parts[i].iov_len; at += bytes) {
            const uint8_t *from = (const uint8_t *)parts[i].iov_base + at;
            bytes = RUMOR_MIN(parts[i].iov_len - at, RECORD_BYTES - gathered);
            if (bytes < RECORD_BYTES) {
                memcpy(record + gathered, from, bytes);
                from = record;
            }
            gathered = (gathered + bytes) % RECORD_BYTES;
            if (gathered == 0) {
                RUMOR_TRY(seal(tls, from, RECORD_BYTES, err));
            }
        }
    }
    if (gathered > 0) {
        RUMOR_TRY(seal(tls, record, gathered, err));
    }
    return rumor_tls_flush(tls, err);
}

size_t rumor_tls_receive(rumor_tls *tls, void *to, size_t bytes)
{
    size_t moved = 0;
    while (moved < bytes && rumor_tls_may_receive(tls)) {
        ssize_t result =
            gnutls_record_recv(tls->handshake.session, (char *)to + moved, bytes - moved);
        if (result > 0) {
            moved += (size_t)result;
        } else if (result != GNUTLS_E_AGAIN) { /* which it also says after a change of keys */
            tls->record_error = result == 0 ? GNUTLS_E_UNEXPECTED_PACKET : (int)result;
        }
    }
    return moved;
}

uint64_t rumor_tls_bytes_read(const rumor_tls *tls)
{
    return tls->bytes_read;
}

void rumor_tls_look_again(rumor_tls *tls)
{
    tls->is.readable = true;
}

void rumor_tls_acknowledge(rumor_tls *tls)
{
    if (tls->seen_arrivals != tls->is.arrivals && tls->is.readable) {
        rumor_socket_acknowledge(tls->fd);
    }
    tls->seen_arrivals = tls->is.arrivals;
}
