/* Keeping, calling and seating peers' connections; see mesh.h. */
#include "worker/transport/tcp/mesh.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "worker/transport/tcp/address.h"
#include "worker/transport/tcp/lobby.h"

enum {
    /* A peer listens before it tells its address, so a refusal is not waited out. Trying again
     * only covers a name's other addresses and a lobby that was full. */
    ATTEMPTS = 4,
    /* A kept connection gets this part of the time to connect. It may be cut, or clogged with the
     * last epoch's bytes, and the rest is for a new one. */
    RESUMING_SHARE = 4,
};

typedef struct {
    uint32_t rank;
    char address[RUMOR_ADDRESS_BYTES];
    rumor_connection *connections[RUMOR_QUEUES]; /* NULL while there is none */
    unsigned attempts[RUMOR_QUEUES];
} contact;

struct rumor_mesh {
    const rumor_transport_options *options;
    rumor_lobby *lobby;
    uint32_t epoch;    /* the last one opened */
    contact *contacts; /* its peers, by slot */
    size_t count;
    int64_t redial_ms;
    bool is_complete;
    bool has_left;
};

static bool is_in(const rumor_connection *connection, rumor_connection_phase phase)
{
    return connection && rumor_connection_get_phase(connection) == phase;
}

/* A proven caller that is expected gets its place, and replaces what was kept there. */
static void seat(void *context, rumor_connection *caller)
{
    rumor_mesh *mesh = context;
    const rumor_handshake *handshake = rumor_connection_handshake(caller);
    uint32_t rank = rumor_handshake_caller(handshake);
    for (size_t i = 0; i < mesh->count && rank < mesh->options->rank; i++) {
        rumor_connection **place = &mesh->contacts[i].connections[rumor_handshake_queue(handshake)];
        if (mesh->contacts[i].rank == rank && !is_in(*place, RUMOR_CONNECTION_IN_EPOCH)) {
            rumor_connection_drop(place);
            *place = caller;
            return;
        }
    }
    rumor_connection_drop(&caller);
}

rumor_status rumor_mesh_create(const rumor_transport_options *options, rumor_mesh **out,
                               rumor_error *err)
{
    rumor_mesh *mesh = *out = calloc(1, sizeof *mesh);
    if (!mesh) {
        return rumor_fail_memory(err, "the list of connections");
    }
    mesh->options = options;
    return rumor_lobby_create(options, seat, mesh, &mesh->lobby, err);
}

void rumor_mesh_hang_up(rumor_mesh *mesh, size_t slot)
{
    for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
        rumor_connection_drop(&mesh->contacts[slot].connections[queue]);
    }
}

static void drop_contacts(rumor_mesh *mesh)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        rumor_mesh_hang_up(mesh, slot);
    }
    free(mesh->contacts);
}

void rumor_mesh_destroy(rumor_mesh *mesh)
{
    if (mesh) {
        drop_contacts(mesh);
        rumor_lobby_destroy(mesh->lobby);
    }
    free(mesh);
}

const char *rumor_mesh_address(const rumor_mesh *mesh)
{
    return rumor_lobby_address(mesh->lobby);
}

/* The address may be a new process's. Then nobody answers on the old connections. */
static void take_over(rumor_mesh *mesh, contact *peer, uint32_t epoch)
{
    for (size_t i = 0; i < mesh->count; i++) {
        contact *old = &mesh->contacts[i];
        bool is_same = old->rank == peer->rank && strcmp(old->address, peer->address) == 0;
        for (size_t queue = 0; is_same && queue < RUMOR_QUEUES; queue++) {
            if (old->connections[queue] && !rumor_connection_is_clogged(old->connections[queue])) {
                rumor_connection_resume(old->connections[queue], epoch);
                peer->connections[queue] = old->connections[queue];
                old->connections[queue] = NULL;
            }
        }
    }
}

rumor_status rumor_mesh_open(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    contact *contacts = calloc(assignment->n_peers + 1, sizeof *contacts);
    if (!contacts) {
        return rumor_fail_memory(err, "the list of connections");
    }
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        contact *peer = &contacts[slot];
        peer->rank = assignment->peers[slot]->rank;
        snprintf(peer->address, sizeof peer->address, "%s", assignment->peers[slot]->address);
        /* A coordinator with an older database repeats numbers, so stale bytes would pass. */
        if (assignment->epoch > mesh->epoch) {
            take_over(mesh, peer, assignment->epoch);
        }
    }
    drop_contacts(mesh);
    mesh->contacts = contacts;
    mesh->count = assignment->n_peers;
    mesh->epoch = assignment->epoch;
    mesh->redial_ms = rumor_now_ms() + mesh->options->timeout_ms / RESUMING_SHARE;
    mesh->is_complete = false;
    mesh->has_left = false;
    return rumor_lobby_open(mesh->lobby, mesh->epoch, RUMOR_QUEUES * mesh->count, err);
}

static rumor_status try_calling(rumor_mesh *mesh, contact *peer, rumor_queue_kind queue,
                                rumor_error *err)
{
    rumor_connection **connection = &peer->connections[queue];
    if (!*connection) {
        int fd = -1;
        RUMOR_TRY(rumor_address_call(peer->address, peer->attempts[queue], &fd, err));
        RUMOR_TRY(rumor_connection_create(fd, mesh->options, mesh->epoch, (int32_t)peer->rank,
                                          queue, connection, err));
    }
    return is_in(*connection, RUMOR_CONNECTION_GREETING) ? rumor_connection_pump(*connection, err)
                                                         : RUMOR_OK;
}

static rumor_status connect_queue(rumor_mesh *mesh, contact *peer, rumor_queue_kind queue,
                                  rumor_error *err)
{
    rumor_connection **connection = &peer->connections[queue];
    bool is_caller = peer->rank > mesh->options->rank;
    if (is_in(*connection, RUMOR_CONNECTION_RESUMING) &&
        (rumor_connection_pump(*connection, NULL) != RUMOR_OK ||
         (is_caller && is_in(*connection, RUMOR_CONNECTION_RESUMING) &&
          rumor_now_ms() >= mesh->redial_ms))) {
        rumor_connection_drop(connection);
    }
    rumor_error reason;
    rumor_status status;
    while (is_caller && (status = try_calling(mesh, peer, queue, &reason)) != RUMOR_OK) {
        rumor_connection_drop(connection);
        if (++peer->attempts[queue] == ATTEMPTS) {
            return rumor_fail(err, status, "cannot connect to rank %u at %s: %s", peer->rank,
                              peer->address, reason.message);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_mesh_connect(rumor_mesh *mesh, int32_t *peer, rumor_error *err)
{
    *peer = RUMOR_NO_RANK;
    RUMOR_TRY(rumor_lobby_serve(mesh->lobby, err));
    if (mesh->is_complete) {
        return RUMOR_OK;
    }
    int32_t missing = RUMOR_NO_RANK;
    for (size_t slot = 0; slot < mesh->count; slot++) {
        *peer = (int32_t)mesh->contacts[slot].rank;
        for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
            RUMOR_TRY(connect_queue(mesh, &mesh->contacts[slot], queue, err));
            missing = rumor_mesh_connection(mesh, slot, queue) ? missing : *peer;
        }
    }
    *peer = missing;
    mesh->is_complete = missing == RUMOR_NO_RANK;
    if (mesh->is_complete) {
        rumor_lobby_close(mesh->lobby);
    }
    return RUMOR_OK;
}

void rumor_mesh_halt(rumor_mesh *mesh)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_connection **connection = &mesh->contacts[slot].connections[queue];
            if (*connection && !is_in(*connection, RUMOR_CONNECTION_GREETING) &&
                !rumor_connection_rest(*connection)) {
                rumor_connection_drop(connection);
            }
        }
    }
}

/* The notice goes by the background's connection: the step's may be full of bytes that the peer has
 * not asked for. A pair that lacks a connection hears it by losing the other. */
void rumor_mesh_leave(rumor_mesh *mesh)
{
    if (mesh->has_left) {
        return;
    }
    mesh->has_left = true;
    rumor_mesh_halt(mesh);
    rumor_lobby_close(mesh->lobby);
    for (size_t slot = 0; slot < mesh->count; slot++) {
        rumor_connection **connections = mesh->contacts[slot].connections;
        if (is_in(connections[RUMOR_STEP_QUEUE], RUMOR_CONNECTION_RESTING) &&
            is_in(connections[RUMOR_BACKGROUND_QUEUE], RUMOR_CONNECTION_RESTING)) {
            rumor_connection_tell_leaving(connections[RUMOR_BACKGROUND_QUEUE]);
        } else {
            rumor_mesh_hang_up(mesh, slot);
        }
    }
    rumor_mesh_tidy(mesh);
}

void rumor_mesh_tidy(rumor_mesh *mesh)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_connection **connection = &mesh->contacts[slot].connections[queue];
            if (is_in(*connection, RUMOR_CONNECTION_RESTING) &&
                rumor_connection_pump(*connection, NULL) != RUMOR_OK) {
                rumor_connection_drop(connection);
            }
        }
    }
}

bool rumor_mesh_is_busy(const rumor_mesh *mesh, bool answers_callers)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            const rumor_connection *connection = mesh->contacts[slot].connections[queue];
            if (connection && rumor_connection_is_busy(connection)) {
                return true;
            }
        }
    }
    return answers_callers && rumor_lobby_has_callers(mesh->lobby);
}

size_t rumor_mesh_peer_count(const rumor_mesh *mesh)
{
    return mesh->count;
}

rumor_connection *rumor_mesh_connection(const rumor_mesh *mesh, size_t slot, rumor_queue_kind queue)
{
    rumor_connection *connection = mesh->contacts[slot].connections[queue];
    return is_in(connection, RUMOR_CONNECTION_IN_EPOCH) ? connection : NULL;
}

bool rumor_mesh_is_left(const rumor_mesh *mesh, size_t slot)
{
    const rumor_connection *connection = mesh->contacts[slot].connections[RUMOR_BACKGROUND_QUEUE];
    return connection && rumor_connection_is_left(connection);
}

int32_t rumor_mesh_blame(const rumor_mesh *mesh, size_t slot, rumor_error *err)
{
    const contact *peer = &mesh->contacts[slot];
    rumor_error_prefix(err, "lost rank %u at %s", peer->rank, peer->address);
    return (int32_t)peer->rank;
}
