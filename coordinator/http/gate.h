/* Who may make a request: the host and origin checks, and the tokens. */
#ifndef RUMOR_COORDINATOR_HTTP_GATE_H
#define RUMOR_COORDINATOR_HTTP_GATE_H

#include "coordinator/http/listener.h"
#include "coordinator/http/routes.h"
#include "coordinator/service/service.h"

typedef struct {
    const rumor_listener *listener;
    const rumor_service *service;
    const char *admin_token; /* NULL: everyone is the admin */
} rumor_gate;

/* These take header values, which are NULL when absent. */
rumor_status rumor_gate_check_site(const rumor_gate *gate, const char *host, const char *origin,
                                   rumor_error *err);
/* *only_job is what rumor_call wants. */
rumor_status rumor_gate_check_token(const rumor_gate *gate, const rumor_match *match,
                                    const char *authorization, int64_t *only_job, rumor_error *err);

#endif
