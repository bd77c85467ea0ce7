/* The listener, and the callers that have yet to prove that they belong to the job and epoch. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_LOBBY_H
#define RUMOR_WORKER_TRANSPORT_TCP_LOBBY_H

#include "worker/transport/tcp/connection.h"

typedef struct rumor_lobby rumor_lobby;

/* Takes over a caller that is proven. */
typedef void rumor_lobby_admit(void *context, rumor_connection *caller);

/* Destroy *out after a failure too. */
rumor_status rumor_lobby_create(const rumor_transport_options *options, rumor_lobby_admit *admit,
                                void *context, rumor_lobby **out, rumor_error *err);
/* Accepts NULL. */
void rumor_lobby_destroy(rumor_lobby *lobby);
const char *rumor_lobby_address(const rumor_lobby *lobby);

/* Make room for so many connections of this epoch, beside some strangers. */
rumor_status rumor_lobby_open(rumor_lobby *lobby, uint32_t epoch, size_t expected,
                              rumor_error *err);
/* Turn away those who wait, and from now on all who call. */
void rumor_lobby_close(rumor_lobby *lobby);

/* As far as it goes without waiting. */
rumor_status rumor_lobby_serve(rumor_lobby *lobby, rumor_error *err);
bool rumor_lobby_has_callers(const rumor_lobby *lobby);

#endif
