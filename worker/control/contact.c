/* What a part of the worker needs to reach the coordinator and its peers without the control
 * thread. */
#include <string.h>

#include "worker/control/internal.h"

Rumor__V1__Identity *rumor_control_identity(rumor_control *control, rumor_arena *arena)
{
    pthread_mutex_lock(&control->mutex);
    Rumor__V1__Identity *identity = rumor_identity_build(control, arena);
    pthread_mutex_unlock(&control->mutex);
    return identity;
}

rumor_status rumor_control_copy_contact(const rumor_control *control, rumor_arena *arena,
                                        rumor_contact *contact, rumor_error *err)
{
    const rumor_settings *settings = &control->settings;
    const Rumor__V1__JobSpec *spec = control->seat.spec;
    uint8_t *secret = RUMOR_NEW(arena, uint8_t, control->link_secret.len);
    *contact = (rumor_contact){
        .coordinator = rumor_arena_strdup(arena, settings->coordinator),
        .token = settings->token ? rumor_arena_strdup(arena, settings->token) : NULL,
        .advertise = rumor_arena_strdup(arena, control->advertise),
        .host = rumor_arena_strdup(arena, control->host),
        .machine = settings->machine,
        .forces_tls = spec->network && strcmp(spec->network->routes, "tls") == 0,
        .is_private = spec->network && strcmp(spec->network->routes, "private") == 0,
        .secret = {control->link_secret.len, secret},
        .workers = spec->workers,
        .lease_ms = (int64_t)(spec->timeouts->lease_seconds * 1000),
        .join_seconds = spec->timeouts->join_seconds,
    };
    if (!contact->coordinator || (settings->token && !contact->token) || !contact->advertise ||
        !contact->host || !secret) {
        return rumor_fail_memory(err, "the coordinator's address");
    }
    memcpy(secret, control->link_secret.data, control->link_secret.len);
    return RUMOR_OK;
}
