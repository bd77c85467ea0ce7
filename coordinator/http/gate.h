/* Who may make a request: the checks of scheme, host and origin, the tokens, and the user. */
#ifndef RUMOR_COORDINATOR_HTTP_GATE_H
#define RUMOR_COORDINATOR_HTTP_GATE_H

#include "coordinator/http/listener.h"
#include "coordinator/http/routes.h"
#include "coordinator/service/service.h"

typedef struct {
    const rumor_listener *listener;
    const rumor_service *service;
    const char *admin_token;
    bool admits_own_user; /* and root, as the admin: nobody was given a token */
    bool demands_tls;     /* of callers beyond loopback */
    int kernel;           /* from rumor_socket_user_open, if it admits its own user */
} rumor_gate;

/* Header values are NULL when absent. */
typedef struct {
    int fd;
    const struct sockaddr *address;
    bool uses_tls;
    const char *host;
    const char *origin;
    const char *authorization;
} rumor_requester;

rumor_status rumor_gate_check_site(const rumor_gate *gate, const rumor_requester *requester,
                                   rumor_error *err);
/* *only_job is what rumor_call wants. */
rumor_status rumor_gate_check_rights(const rumor_gate *gate, const rumor_match *match,
                                     const rumor_requester *requester, int64_t *only_job,
                                     rumor_error *err);

#endif
