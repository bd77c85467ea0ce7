/* One TLS session on a non-blocking socket. GnuTLS reads and writes buffers, so that one system
 * call moves many records, and a record is never half written as far as it knows.
 *
 * Errors say what happened, and leave it to the caller to say with whom. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_TLS_H
#define RUMOR_WORKER_TRANSPORT_TCP_TLS_H

#include <sys/uio.h>

#include "worker/transport/tcp/handshake.h"

/* The most that one send takes. Its ciphertext should stay in a core's own cache. */
enum { RUMOR_TLS_BATCH_BYTES = 128 << 10 };

typedef struct rumor_tls rumor_tls;

/* Takes over `fd`, also on failure. */
rumor_status rumor_tls_create(int fd, const rumor_transport_options *options,
                              rumor_greeting greeting, rumor_tls **out, rumor_error *err);
/* Accepts NULL. */
void rumor_tls_destroy(rumor_tls *tls);
int rumor_tls_socket(const rumor_tls *tls);
const rumor_handshake *rumor_tls_handshake(const rumor_tls *tls);

/* Take the handshake as far as it goes. May be repeated once it `is_done`. */
rumor_status rumor_tls_greet(rumor_tls *tls, bool *is_done, rumor_error *err);

bool rumor_tls_can_send(const rumor_tls *tls);
/* Takes all of a batch. What the socket has no room for is *held* until it is flushed. */
rumor_status rumor_tls_send(rumor_tls *tls, const struct iovec *parts, size_t count,
                            rumor_error *err);
size_t rumor_tls_held(const rumor_tls *tls);
bool rumor_tls_can_flush(const rumor_tls *tls);
rumor_status rumor_tls_flush(rumor_tls *tls, rumor_error *err);

/* Bytes may be waiting, in the socket or in a buffer that the poller knows nothing of. */
bool rumor_tls_may_receive(const rumor_tls *tls);
/* Gives only bytes that are verified, and returns how many. A failure shows in rumor_tls_check. */
size_t rumor_tls_receive(rumor_tls *tls, void *to, size_t bytes);
/* What it has taken from the socket, whole records or not. */
uint64_t rumor_tls_bytes_read(const rumor_tls *tls);
/* The poller may not have told yet of all that has come. */
void rumor_tls_look_again(rumor_tls *tls);
/* Acknowledge what has come since the last call and lies unread (see socket.h). */
void rumor_tls_acknowledge(rumor_tls *tls);

/* Fails once a record was damaged or the other end has hung up, even if bytes are left to receive.
 */
rumor_status rumor_tls_check(const rumor_tls *tls, rumor_error *err);

#endif
