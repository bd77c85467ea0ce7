/* Calling and answering peers; see mesh.h. */
#include "worker/backend/cpu/tcp/mesh.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "worker/backend/cpu/tcp/address.h"
#include "worker/backend/cpu/tcp/socket.h"

enum {
    /* A peer listens before it tells its address, so a refusal is not waited out. Trying again
     * only covers a name's other addresses and a lobby that was full. */
    ATTEMPTS = 4,
    LOBBY_SPARE = 64,
    CALLERS_A_TURN = 64,
};

rumor_status rumor_mesh_open(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    mesh->channels = calloc(assignment->n_peers + 1, sizeof *mesh->channels);
    mesh->lobby = calloc(assignment->n_peers + LOBBY_SPARE, sizeof(rumor_connection *));
    if (!mesh->channels || !mesh->lobby) {
        return rumor_fail_memory(err, "the list of connections");
    }
    mesh->epoch = assignment->epoch;
    mesh->count = assignment->n_peers;
    for (size_t i = 0; i < mesh->count; i++) {
        mesh->channels[i].peer = assignment->peers[i];
    }
    return RUMOR_OK;
}

static void empty_lobby(rumor_mesh *mesh)
{
    while (mesh->lobby_count > 0) {
        rumor_connection_drop(&mesh->lobby[--mesh->lobby_count]);
    }
}

void rumor_mesh_close(rumor_mesh *mesh)
{
    empty_lobby(mesh);
    for (size_t i = 0; i < mesh->count; i++) {
        rumor_connection_drop(&mesh->channels[i].connection);
    }
    free(mesh->channels);
    free(mesh->lobby);
    mesh->channels = NULL;
    mesh->lobby = NULL;
    mesh->count = 0;
    mesh->complete = false;
}

static rumor_status try_calling(rumor_mesh *mesh, rumor_channel *channel, rumor_error *err)
{
    if (!channel->connection) {
        int fd = -1;
        RUMOR_TRY(rumor_address_call(channel->peer->address, channel->attempts, &fd, err));
        RUMOR_TRY(rumor_connection_create(fd, mesh->epoll, mesh->options, mesh->epoch,
                                          (int32_t)channel->peer->rank, &channel->connection, err));
    }
    return rumor_connection_greet(channel->connection, err);
}

static rumor_status call(rumor_mesh *mesh, rumor_channel *channel, rumor_error *err)
{
    rumor_error reason;
    rumor_status status;
    while ((status = try_calling(mesh, channel, &reason)) != RUMOR_OK) {
        rumor_connection_drop(&channel->connection);
        if (++channel->attempts == ATTEMPTS) {
            return rumor_fail(err, status, "cannot connect to rank %u at %s: %s",
                              channel->peer->rank, channel->peer->address, reason.message);
        }
    }
    return RUMOR_OK;
}

/* Give a proven caller its channel, if it is expected and has none. */
static void seat(rumor_mesh *mesh, rumor_connection **caller)
{
    uint32_t rank = rumor_handshake_caller(&(*caller)->handshake);
    for (size_t i = 0; i < mesh->count && rank < mesh->options->rank; i++) {
        rumor_channel *channel = &mesh->channels[i];
        if (channel->peer->rank == rank && !channel->connection) {
            channel->connection = *caller;
            *caller = NULL;
            return;
        }
    }
    rumor_connection_drop(caller);
}

/* A stranger's failure is nobody's concern: it is only closed. */
static void serve_lobby(rumor_mesh *mesh)
{
    size_t kept = 0;
    for (size_t i = 0; i < mesh->lobby_count; i++) {
        rumor_connection *caller = mesh->lobby[i];
        if (caller && rumor_connection_greet(caller, NULL) != RUMOR_OK) {
            rumor_connection_drop(&caller);
        } else if (caller && caller->proven) {
            seat(mesh, &caller);
        }
        if (caller) {
            mesh->lobby[kept++] = caller;
        }
    }
    mesh->lobby_count = kept;
}

/* The caller that has been silent longest goes first. */
static void make_room(rumor_mesh *mesh)
{
    size_t silent = 0;
    while (silent < mesh->lobby_count && rumor_handshake_greeted(&mesh->lobby[silent]->handshake)) {
        silent++;
    }
    rumor_connection_drop(&mesh->lobby[silent < mesh->lobby_count ? silent : 0]);
    serve_lobby(mesh);
}

static rumor_status admit(rumor_mesh *mesh, int fd, rumor_error *err)
{
    if (mesh->complete) {
        rumor_socket_close(fd);
        return RUMOR_OK;
    }
    if (mesh->lobby_count == mesh->count + LOBBY_SPARE) {
        make_room(mesh);
    }
    RUMOR_TRY(rumor_connection_create(fd, mesh->epoll, mesh->options, mesh->epoch, RUMOR_NO_RANK,
                                      &mesh->lobby[mesh->lobby_count], err));
    mesh->lobby_count++;
    serve_lobby(mesh);
    return RUMOR_OK;
}

static rumor_status answer(rumor_mesh *mesh, rumor_error *err)
{
    serve_lobby(mesh);
    for (int i = 0; i < CALLERS_A_TURN && mesh->has_callers; i++) {
        int fd = rumor_socket_accept(mesh->listener);
        if (fd >= 0) {
            RUMOR_TRY(admit(mesh, fd, err));
        } else if ((errno == EMFILE || errno == ENFILE) && !mesh->complete) {
            return rumor_fail(err, RUMOR_EXHAUSTED,
                              "cannot accept a peer's connection: %s; raise `ulimit -n`",
                              strerror(errno));
        } else {
            mesh->has_callers = errno == ECONNABORTED;
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_mesh_connect(rumor_mesh *mesh, int32_t *peer, rumor_error *err)
{
    RUMOR_TRY(answer(mesh, err));
    if (mesh->complete) {
        return RUMOR_OK;
    }
    int32_t missing = RUMOR_NO_RANK;
    for (size_t i = 0; i < mesh->count; i++) {
        rumor_channel *channel = &mesh->channels[i];
        *peer = (int32_t)channel->peer->rank;
        if (channel->peer->rank > mesh->options->rank) {
            RUMOR_TRY(call(mesh, channel, err));
        }
        if (!channel->connection || !channel->connection->proven) {
            missing = *peer;
        }
    }
    *peer = missing;
    mesh->complete = missing == RUMOR_NO_RANK;
    if (mesh->complete) {
        empty_lobby(mesh);
    }
    return RUMOR_OK;
}
