/* Calls to the coordinator: unary Connect in protobuf, over one kept-alive connection. */
#ifndef RUMOR_PROTO_CLIENT_H
#define RUMOR_PROTO_CLIENT_H

#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct rumor_client rumor_client;

/* Contacts nobody. `token` may be NULL. It trusts the key in $RUMOR_PIN, else the certificates in
 * $RUMOR_CA_FILE, else the system's and a coordinator that this user runs on this machine. Unless
 * $RUMOR_PLAIN_HTTP is 1, plain HTTP takes no token beyond loopback, and on loopback takes nothing
 * to a port of another user than this one and root. */
rumor_status rumor_client_create(const char *url, const char *token, rumor_client **out,
                                 rumor_error *err);
void rumor_client_destroy(rumor_client *client);
/* Without a token, root may then call any user's coordinator. Not for those who run what it says or
 * give it their weights. */
void rumor_client_let_root_call_anyone(rumor_client *client);

/* One attempt at a method of rumor.v1.Coordinator, from one thread at a time. `response` points to
 * the caller's message pointer. The coordinator's refusals keep their code and message. No answer
 * is RUMOR_UNAVAILABLE or RUMOR_TIMEOUT, naming the URL. */
rumor_status rumor_client_call(rumor_client *client, const char *method, const void *request,
                               int64_t timeout_ms, rumor_arena *arena, void *response,
                               rumor_error *err);

/* From any thread: the call in progress, or else the next one, returns RUMOR_INTERRUPTED at once.
 */
void rumor_client_interrupt(rumor_client *client);

/* With its scheme. */
const char *rumor_client_url(const rumor_client *client);
/* Whether the URL means this machine on every machine, as localhost does. */
bool rumor_client_is_local(const rumor_client *client);
/* The pin by which it trusts the coordinator, or "". */
const char *rumor_client_pin(const rumor_client *client);

/* The local IP address of the last connection; "" before the first. */
const char *rumor_client_local_address(const rumor_client *client);

#endif
