/* Keeping, calling and seating peers' connections; see mesh.h. */
#include "worker/transport/tcp/mesh.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "proto/detour.h"
#include "worker/transport/tcp/address.h"
#include "worker/transport/tcp/lobby.h"
#include "worker/transport/tcp/pairing.h"
#include "worker/transport/tcp/relay.h"

typedef struct {
    uint32_t rank;   /* at the other end of its connections */
    uint32_t detour; /* of which they are legs, else 0 */
    char address[RUMOR_ADDRESS_BYTES];
    bool shares_machine;
    rumor_pairing pairings[RUMOR_QUEUES];
} contact;

struct rumor_mesh {
    const rumor_transport_options *options;
    rumor_lobby *lobby;
    uint32_t epoch;    /* the last one opened */
    contact *contacts; /* its peers by slot, and then two for each detour that it relays */
    size_t count, peer_count;
    int64_t deadline_ms;
    bool is_complete;
    bool has_left;
};

static bool is_in(const rumor_connection *connection, rumor_connection_phase phase)
{
    return connection && rumor_connection_get_phase(connection) == phase;
}

/* NULL if the caller is no peer. */
static rumor_pairing *find_pairing(rumor_mesh *mesh, const rumor_handshake *handshake)
{
    for (size_t i = 0; i < mesh->count; i++) {
        if (mesh->contacts[i].rank == rumor_handshake_caller(handshake) &&
            mesh->contacts[i].detour == handshake->greeting.detour) {
            return &mesh->contacts[i].pairings[rumor_handshake_queue(handshake)];
        }
    }
    return NULL;
}

static void seat(void *context, rumor_connection *caller)
{
    rumor_pairing *pairing = find_pairing(context, rumor_connection_handshake(caller));
    if (!pairing) {
        rumor_connection_drop(&caller);
    } else if (rumor_connection_is_stripe(caller)) {
        rumor_connection_adopt(pairing->connection, caller);
    } else {
        rumor_pairing_offer(pairing, caller);
    }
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
        rumor_pairing_stop(&mesh->contacts[slot].pairings[queue]);
        rumor_connection_drop(&mesh->contacts[slot].pairings[queue].connection);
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
static rumor_connection *take_over(rumor_mesh *mesh, const rumor_callee *callee)
{
    /* A coordinator with an older database repeats numbers, so stale bytes would pass. */
    for (size_t i = 0; i < mesh->count && callee->epoch > mesh->epoch; i++) {
        contact *old = &mesh->contacts[i];
        rumor_connection *kept = old->pairings[callee->queue].connection;
        if (kept && old->detour == 0 && callee->detour == 0 && old->rank == callee->rank &&
            strcmp(old->address, callee->address) == 0 && !rumor_connection_is_clogged(kept)) {
            old->pairings[callee->queue].connection = NULL;
            return kept;
        }
    }
    return NULL;
}

static void begin_contact(rumor_mesh *mesh, contact *self, const Rumor__V1__Peer *peer,
                          uint32_t detour, uint32_t epoch)
{
    self->rank = peer->rank;
    self->detour = detour;
    self->shares_machine = rumor_shares_machine(mesh->options, peer);
    snprintf(self->address, sizeof self->address, "%s", peer->address);
    rumor_callee callee = {.options = mesh->options,
                           .epoch = epoch,
                           .rank = peer->rank,
                           .detour = detour,
                           .address = self->address,
                           .shares_machine = self->shares_machine};
    for (callee.queue = 0; callee.queue < RUMOR_QUEUES; callee.queue++) {
        rumor_pairing_begin(&self->pairings[callee.queue], &callee, take_over(mesh, &callee),
                            rumor_now_ms());
    }
}

/* The count of peers if it is none. */
static size_t find_slot(const Rumor__V1__Assignment *assignment, uint32_t rank)
{
    size_t slot = 0;
    while (slot < assignment->n_peers && assignment->peers[slot]->rank != rank) {
        slot++;
    }
    return slot;
}

/* An end's leg takes the slot of the other end. A relay's two are appended. */
static void begin_legs(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                       const Rumor__V1__Detour *detour, contact *contacts, size_t *count)
{
    size_t place = rumor_detour_place(detour, mesh->options->rank);
    size_t last = detour->n_ranks - 1;
    for (size_t next = place > 0 ? place - 1 : 1; next <= RUMOR_MIN(place + 1, last); next += 2) {
        bool is_end = place == 0 || place == last;
        size_t slot = is_end ? find_slot(assignment, detour->ranks[last - place]) : (*count)++;
        begin_contact(mesh, &contacts[slot],
                      assignment->peers[find_slot(assignment, detour->ranks[next])], detour->number,
                      assignment->epoch);
    }
}

rumor_status rumor_mesh_open(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                             rumor_error *err)
{
    contact *contacts =
        calloc(assignment->n_peers + RUMOR_LEGS * assignment->n_detours + 1, sizeof *contacts);
    if (!contacts) {
        return rumor_fail_memory(err, "the list of connections");
    }
    for (size_t slot = 0; slot < assignment->n_peers; slot++) {
        if (!assignment->peers[slot]->is_relayed) {
            begin_contact(mesh, &contacts[slot], assignment->peers[slot], 0, assignment->epoch);
        }
    }
    size_t count = assignment->n_peers;
    for (size_t i = 0; i < assignment->n_detours; i++) {
        begin_legs(mesh, assignment, assignment->detours[i], contacts, &count);
    }
    drop_contacts(mesh);
    mesh->contacts = contacts;
    mesh->count = count;
    mesh->peer_count = assignment->n_peers;
    mesh->epoch = assignment->epoch;
    mesh->deadline_ms = rumor_now_ms() + mesh->options->timeout_ms;
    mesh->is_complete = false;
    mesh->has_left = false;
    return rumor_lobby_open(mesh->lobby, mesh->epoch, RUMOR_QUEUES * mesh->count, err);
}

/* NULL if it has all its connections. */
static const rumor_pairing *find_lacking(const contact *peer)
{
    for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
        if (!is_in(peer->pairings[queue].connection, RUMOR_CONNECTION_IN_EPOCH)) {
            return &peer->pairings[queue];
        }
    }
    return NULL;
}

/* The lowest rank above `floor` that lacks a connection, or NULL. */
static const contact *next_unreached(const rumor_mesh *mesh, int64_t floor)
{
    const contact *lowest = NULL;
    for (size_t i = 0; i < mesh->count; i++) {
        const contact *peer = &mesh->contacts[i];
        if (peer->rank > floor && (!lowest || peer->rank < lowest->rank) && find_lacking(peer)) {
            lowest = peer;
        }
    }
    return lowest;
}

static rumor_status give_up(const rumor_mesh *mesh, const contact *first,
                            rumor_unreached *unreached, rumor_error *err)
{
    for (const contact *peer = first; peer && unreached->count < RUMOR_MOST_UNREACHED;
         peer = next_unreached(mesh, peer->rank)) {
        unreached->ranks[unreached->count++] = peer->rank;
    }
    rumor_error_set(err, RUMOR_TIMEOUT, "after %g s, no connection with rank %u",
                    (double)mesh->options->timeout_ms / 1e3, first->rank);
    rumor_pairing_explain(find_lacking(first), err);
    return RUMOR_TIMEOUT;
}

static bool expects_stripes(const rumor_mesh *mesh)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            if (rumor_connection_expects_stripes(mesh->contacts[slot].pairings[queue].connection)) {
                return true;
            }
        }
    }
    return false;
}

rumor_status rumor_mesh_connect(rumor_mesh *mesh, rumor_transport_report *report, rumor_error *err)
{
    report->peer = RUMOR_NO_RANK;
    RUMOR_TRY(rumor_lobby_serve(mesh->lobby, err));
    if (mesh->is_complete) {
        return RUMOR_OK;
    }
    int64_t now_ms = rumor_now_ms();
    for (size_t slot = 0; slot < mesh->count; slot++) {
        contact *peer = &mesh->contacts[slot];
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_status status = rumor_pairing_advance(&peer->pairings[queue], now_ms, err);
            if (status == RUMOR_UNAVAILABLE) {
                report->peer = (int32_t)peer->rank;
                report->unreached = (rumor_unreached){{peer->rank}, 1};
            }
            RUMOR_TRY(status);
        }
    }
    const contact *missing = next_unreached(mesh, RUMOR_NO_RANK);
    if (!missing) {
        mesh->is_complete = true;
        if (!expects_stripes(mesh)) {
            rumor_lobby_close(mesh->lobby);
        }
        return RUMOR_OK;
    }
    report->peer = (int32_t)missing->rank;
    return now_ms < mesh->deadline_ms ? RUMOR_OK : give_up(mesh, missing, &report->unreached, err);
}

int64_t rumor_mesh_patience_ms(const rumor_mesh *mesh)
{
    int64_t due_ms = mesh->deadline_ms;
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            int64_t own_ms = rumor_pairing_due_ms(&mesh->contacts[slot].pairings[queue]);
            due_ms = RUMOR_MIN(due_ms, own_ms);
        }
    }
    int64_t left_ms = due_ms - rumor_now_ms();
    return RUMOR_MAX(left_ms, 0);
}

static rumor_relay relay_at(const rumor_mesh *mesh, size_t slot, rumor_queue_kind queue)
{
    return (rumor_relay){
        {rumor_mesh_connection(mesh, slot, queue), rumor_mesh_connection(mesh, slot + 1, queue)},
        mesh->options->timeout_ms};
}

rumor_status rumor_mesh_relay(rumor_mesh *mesh, rumor_transport_report *report, rumor_error *err)
{
    for (size_t slot = mesh->peer_count; slot < mesh->count; slot += RUMOR_LEGS) {
        for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_relay relay = relay_at(mesh, slot, queue);
            size_t failed = 0;
            rumor_status status = rumor_relay_advance(&relay, report->has_measured, &failed, err);
            if (status != RUMOR_OK) {
                report->peer = rumor_mesh_blame(mesh, slot + failed, err);
                return status;
            }
        }
    }
    return RUMOR_OK;
}

int64_t rumor_mesh_relay_patience_ms(const rumor_mesh *mesh)
{
    int64_t patience_ms = INT64_MAX;
    for (size_t slot = mesh->peer_count; slot < mesh->count; slot += RUMOR_LEGS) {
        for (rumor_queue_kind queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_relay relay = relay_at(mesh, slot, queue);
            int64_t own_ms = rumor_relay_patience_ms(&relay);
            patience_ms = RUMOR_MIN(patience_ms, own_ms);
        }
    }
    return patience_ms;
}

void rumor_mesh_halt(rumor_mesh *mesh)
{
    for (size_t slot = 0; slot < mesh->count; slot++) {
        for (size_t queue = 0; queue < RUMOR_QUEUES; queue++) {
            rumor_connection **connection = &mesh->contacts[slot].pairings[queue].connection;
            if (*connection && !rumor_connection_rest(*connection)) {
                rumor_connection_drop(connection);
            }
        }
    }
}

/* The notice goes by the background's connection: the step's may be full of bytes that the peer has
 * not asked for. A pair that lacks a connection hears it by losing the other. Legs are not kept,
 * since a relay does not know where an epoch's bytes end. */
void rumor_mesh_leave(rumor_mesh *mesh)
{
    if (mesh->has_left) {
        return;
    }
    mesh->has_left = true;
    rumor_mesh_halt(mesh);
    rumor_lobby_close(mesh->lobby);
    for (size_t slot = 0; slot < mesh->count; slot++) {
        rumor_pairing *step = &mesh->contacts[slot].pairings[RUMOR_STEP_QUEUE];
        rumor_pairing *background = &mesh->contacts[slot].pairings[RUMOR_BACKGROUND_QUEUE];
        if (mesh->contacts[slot].detour == 0 && rumor_pairing_is_settled(step) &&
            rumor_pairing_is_settled(background)) {
            rumor_pairing_stop(step);
            rumor_pairing_stop(background);
            rumor_connection_tell_leaving(background->connection);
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
            rumor_connection **connection = &mesh->contacts[slot].pairings[queue].connection;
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
            const rumor_connection *connection = mesh->contacts[slot].pairings[queue].connection;
            if (connection && rumor_connection_is_busy(connection)) {
                return true;
            }
        }
    }
    return answers_callers && rumor_lobby_has_callers(mesh->lobby);
}

size_t rumor_mesh_peer_count(const rumor_mesh *mesh)
{
    return mesh->peer_count;
}

rumor_connection *rumor_mesh_connection(const rumor_mesh *mesh, size_t slot, rumor_queue_kind queue)
{
    rumor_connection *connection = mesh->contacts[slot].pairings[queue].connection;
    return is_in(connection, RUMOR_CONNECTION_IN_EPOCH) ? connection : NULL;
}

bool rumor_mesh_is_left(const rumor_mesh *mesh, size_t slot)
{
    const rumor_connection *connection =
        mesh->contacts[slot].pairings[RUMOR_BACKGROUND_QUEUE].connection;
    return connection && rumor_connection_is_left(connection);
}

int32_t rumor_mesh_blame(const rumor_mesh *mesh, size_t slot, rumor_error *err)
{
    const contact *peer = &mesh->contacts[slot];
    char used[RUMOR_TARGET_BYTES] = "";
    for (size_t queue = 0; queue < RUMOR_QUEUES && !*used; queue++) {
        if (peer->pairings[queue].other_end.any.sa_family != AF_UNSPEC) {
            rumor_address_pick(peer->address, &peer->pairings[queue].other_end, used);
        }
    }
    rumor_error_prefix(err, "lost rank %u at %s", peer->rank, *used ? used : peer->address);
    return (int32_t)peer->rank;
}
