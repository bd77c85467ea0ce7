/* Answering callers; see lobby.h. */
#include "worker/transport/tcp/lobby.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "worker/transport/tcp/address.h"
#include "worker/transport/tcp/socket.h"

enum { SPARE_PLACES = 64, CALLERS_A_TURN = 64 };

struct rumor_lobby {
    const rumor_transport_options *options;
    rumor_lobby_admit *admit;
    void *context;
    int listener;
    rumor_readiness listener_is;
    char address[RUMOR_ADDRESS_BYTES];

    uint32_t epoch;
    rumor_connection **callers; /* oldest first; NULL while closed */
    size_t count, capacity;
};

rumor_status rumor_lobby_create(const rumor_transport_options *options, rumor_lobby_admit *admit,
                                void *context, rumor_lobby **out, rumor_error *err)
{
    rumor_lobby *lobby = *out = malloc(sizeof *lobby);
    if (!lobby) {
        return rumor_fail_memory(err, "a listener");
    }
    *lobby = (rumor_lobby){.options = options, .admit = admit, .context = context, .listener = -1};
    RUMOR_TRY(rumor_address_listen(options->advertise, &lobby->listener, lobby->address, err));
    return rumor_poller_watch(options->poller, lobby->listener, &lobby->listener_is, err);
}

void rumor_lobby_destroy(rumor_lobby *lobby)
{
    if (lobby) {
        rumor_lobby_close(lobby);
        rumor_poller_forget(lobby->options->poller, lobby->listener);
        rumor_socket_close(lobby->listener);
    }
    free(lobby);
}

const char *rumor_lobby_address(const rumor_lobby *lobby)
{
    return lobby->address;
}

rumor_status rumor_lobby_open(rumor_lobby *lobby, uint32_t epoch, size_t expected, rumor_error *err)
{
    lobby->epoch = epoch;
    lobby->listener_is.readable = true;
    lobby->capacity = expected + SPARE_PLACES;
    lobby->callers = calloc(lobby->capacity, sizeof(rumor_connection *));
    return lobby->callers ? RUMOR_OK : rumor_fail_memory(err, "the list of callers");
}

void rumor_lobby_close(rumor_lobby *lobby)
{
    while (lobby->count > 0) {
        rumor_connection_drop(&lobby->callers[--lobby->count]);
    }
    free(lobby->callers);
    lobby->callers = NULL;
}

/* A stranger's failure is nobody's concern: it is only closed. */
static void greet_callers(rumor_lobby *lobby)
{
    size_t kept = 0;
    for (size_t i = 0; i < lobby->count; i++) {
        rumor_connection *caller = lobby->callers[i];
        if (!caller || rumor_connection_pump(caller, NULL) != RUMOR_OK) {
            rumor_connection_drop(&caller);
        } else if (rumor_connection_get_phase(caller) == RUMOR_CONNECTION_GREETING) {
            lobby->callers[kept++] = caller;
        } else {
            lobby->admit(lobby->context, caller);
        }
    }
    lobby->count = kept;
}

/* The caller that has been silent longest goes first. */
static void make_room(rumor_lobby *lobby)
{
    size_t silent = 0;
    while (silent < lobby->count &&
           rumor_handshake_greeted(rumor_connection_handshake(lobby->callers[silent]))) {
        silent++;
    }
    rumor_connection_drop(&lobby->callers[silent < lobby->count ? silent : 0]);
    greet_callers(lobby);
}

static rumor_status let_in(rumor_lobby *lobby, int fd, rumor_error *err)
{
    if (!lobby->callers) {
        rumor_socket_close(fd);
        return RUMOR_OK;
    }
    if (lobby->count == lobby->capacity) {
        make_room(lobby);
    }
    rumor_greeting greeting = {.epoch = lobby->epoch, .callee = RUMOR_NO_RANK};
    RUMOR_TRY(
        rumor_connection_create(fd, lobby->options, greeting, &lobby->callers[lobby->count], err));
    lobby->count++;
    greet_callers(lobby);
    return RUMOR_OK;
}

rumor_status rumor_lobby_serve(rumor_lobby *lobby, rumor_error *err)
{
    greet_callers(lobby);
    for (int i = 0; i < CALLERS_A_TURN && lobby->listener_is.readable; i++) {
        int fd = rumor_socket_accept(lobby->listener);
        if (fd >= 0) {
            RUMOR_TRY(let_in(lobby, fd, err));
        } else if ((errno == EMFILE || errno == ENFILE) && lobby->callers) {
            return rumor_fail(err, RUMOR_EXHAUSTED,
                              "cannot accept a peer's connection: %s; raise `ulimit -n`",
                              strerror(errno));
        } else {
            lobby->listener_is.readable = errno == ECONNABORTED;
        }
    }
    return RUMOR_OK;
}

bool rumor_lobby_has_callers(const rumor_lobby *lobby)
{
    return lobby->listener_is.readable;
}
