#include "coordinator/http/gate.h"

#include <string.h>

#include "coordinator/service/secret.h"

rumor_status rumor_gate_check_site(const rumor_gate *gate, const char *host, const char *origin,
                                   rumor_error *err)
{
    /* Without a token, a web page whose name resolves to loopback would be the admin. */
    if (!gate->admin_token && host && !rumor_listener_goes_by(gate->listener, host)) {
        return rumor_fail(err, RUMOR_DENIED,
                          "this coordinator has no token, so it does not answer to the name "
                          "'%.200s'; call it localhost or %s",
                          host, gate->listener->host);
    }
    if (!origin) {
        return RUMOR_OK;
    }
    /* The scheme may differ from ours behind a proxy that ends TLS. */
    const char *separator = strstr(origin, "://");
    if (!separator || !host || strcasecmp(separator + strlen("://"), host) != 0) {
        return rumor_fail(err, RUMOR_DENIED, "requests from another origin ('%.200s') are refused",
                          origin);
    }
    return RUMOR_OK;
}

static const char *bearer_token(const char *authorization)
{
    static const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0) {
        return NULL;
    }
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

rumor_status rumor_gate_check_token(const rumor_gate *gate, const rumor_match *match,
                                    const char *authorization, int64_t *only_job, rumor_error *err)
{
    *only_job = 0;
    bool shows_jobs = match->method || match->route->kind == RUMOR_ROUTE_PROMETHEUS;
    if (!gate->admin_token || !shows_jobs) {
        return RUMOR_OK;
    }
    const char *token = bearer_token(authorization);
    if (!token) {
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "this coordinator needs a token: set RUMOR_TOKEN, or send the header "
                          "'Authorization: Bearer TOKEN'");
    }
    if (rumor_secret_matches(gate->admin_token, token)) {
        return RUMOR_OK;
    }
    *only_job = rumor_service_job_of_token(gate->service, token);
    if (*only_job == 0) {
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "the token is neither the admin's nor that of an existing job");
    }
    if (!match->method || !rumor_rpc_is_for_workers(match->method)) {
        return rumor_fail(err, RUMOR_DENIED,
                          "a job's token only lets workers in; this needs the admin token");
    }
    return RUMOR_OK;
}
