#include "coordinator/http/gate.h"

#include <string.h>
#include <unistd.h>

#include "common/ip.h"
#include "common/socket_user.h"
#include "coordinator/service/secret.h"

rumor_status rumor_gate_check_site(const rumor_gate *gate, const rumor_requester *requester,
                                   rumor_error *err)
{
    const char *host = requester->host;
    const char *origin = requester->origin;
    const rumor_ip caller = rumor_ip_of(requester->address);
    if (gate->demands_tls && !requester->uses_tls && !rumor_ip_is_loopback(&caller)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "this coordinator speaks HTTPS to other machines: use https://%.200s. "
                          "Behind a proxy that ends TLS, start it with --plain-http",
                          host ? host : "");
    }
    /* Without a token, a web page whose name resolves to loopback would be the admin. */
    if (gate->admits_own_user && host && !rumor_listener_goes_by(gate->listener, host)) {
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

static bool is_own_user(const rumor_gate *gate, const rumor_requester *requester,
                        rumor_error *why_not)
{
    uid_t user = 0;
    rumor_error cause;
    rumor_status status = rumor_socket_user_of_caller(gate->kernel, requester->fd, &user, &cause);
    /* Workers interrupt their long polls all the time, which is no refusal worth a warning. */
    if (status == RUMOR_CANCELLED) {
        *why_not = cause;
        return false;
    }
    if (status != RUMOR_OK) {
        rumor_error_set(why_not, RUMOR_DENIED,
                        "this coordinator has no token, and cannot tell which user is calling: %s. "
                        "Run `rumor serve` with RUMOR_TOKEN set, and send that token",
                        cause.message);
        return false;
    }
    rumor_error_set(why_not, RUMOR_DENIED,
                    "this coordinator has no token, so only its own user (uid %u) and root get in, "
                    "and you are uid %u. A worker gets in with its job's token in RUMOR_TOKEN. To "
                    "share a coordinator, run `rumor serve` with RUMOR_TOKEN set",
                    geteuid(), user);
    return user == geteuid() || user == 0;
}

rumor_status rumor_gate_check_rights(const rumor_gate *gate, const rumor_match *match,
                                     const rumor_requester *requester, int64_t *only_job,
                                     rumor_error *err)
{
    *only_job = 0;
    bool shows_jobs = match->method || match->route->kind == RUMOR_ROUTE_PROMETHEUS;
    const char *token = bearer_token(requester->authorization);
    rumor_error stranger;
    if (!shows_jobs || (token && rumor_secret_matches(gate->admin_token, token)) ||
        (gate->admits_own_user && is_own_user(gate, requester, &stranger))) {
        return RUMOR_OK;
    }
    *only_job = token ? rumor_service_job_of_token(gate->service, token) : 0;
    if (*only_job == 0 && gate->admits_own_user) {
        return rumor_fail(err, stranger.code, "%s", stranger.message);
    }
    if (!token) {
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "this coordinator needs a token: set RUMOR_TOKEN, or send the header "
                          "'Authorization: Bearer TOKEN'");
    }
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
