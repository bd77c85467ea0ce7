/* Who calls when, and which connection stays; see pairing.h. */
#include "worker/transport/tcp/pairing.h"

#include <stdio.h>
#include <string.h>

/* A kept connection gets this part of the time to connect. It may be cut, or clogged with the last
 * epoch's bytes, and the rest is for a new one. */
enum { RESUMING_SHARE = 4 };

static bool chooses(const rumor_pairing *self)
{
    return self->callee.options->rank < self->callee.rank;
}

static bool is_in_epoch(const rumor_connection *connection)
{
    return connection && rumor_connection_get_phase(connection) == RUMOR_CONNECTION_IN_EPOCH;
}

void rumor_pairing_begin(rumor_pairing *pairing, const rumor_callee *callee, rumor_connection *kept,
                         int64_t now_ms)
{
    *pairing = (rumor_pairing){.connection = kept,
                               .callee = *callee,
                               .is_kept = kept != NULL,
                               .call_ms = now_ms,
                               .redial_ms = now_ms + callee->options->timeout_ms / RESUMING_SHARE};
    if (!chooses(pairing)) {
        pairing->call_ms = callee->shares_machine ? INT64_MAX : now_ms + RUMOR_STAGGER_MS;
    }
    if (kept) {
        rumor_connection_resume(kept, callee->epoch, chooses(pairing));
    }
}

void rumor_pairing_stop(rumor_pairing *pairing)
{
    rumor_dialer_drop(&pairing->dialer);
    for (size_t i = 0; i < RUMOR_MOST_CANDIDATES; i++) {
        rumor_connection_drop(&pairing->candidates[i]);
    }
}

/* NULL if a further connection is of no use. */
static rumor_connection **find_place(rumor_pairing *self)
{
    if (chooses(self)) {
        return self->connection ? NULL : &self->connection;
    }
    for (size_t i = 0; i < RUMOR_MOST_CANDIDATES && !is_in_epoch(self->connection); i++) {
        if (!self->candidates[i]) {
            return &self->candidates[i];
        }
    }
    return NULL;
}

void rumor_pairing_offer(rumor_pairing *pairing, rumor_connection *greeted)
{
    rumor_connection **place = find_place(pairing);
    if (place) {
        rumor_connection_resume(greeted, pairing->callee.epoch, chooses(pairing));
        *place = greeted;
    } else {
        rumor_connection_drop(&greeted);
    }
}

static void pump_or_drop(rumor_connection **connection)
{
    if (*connection && rumor_connection_pump(*connection, NULL) != RUMOR_OK) {
        rumor_connection_drop(connection);
    }
}

/* Only the lower rank gives a silent connection up, since it knows that it has not confirmed it. */
static void keep_agreeing(rumor_pairing *self, int64_t now_ms)
{
    pump_or_drop(&self->connection);
    if (chooses(self) && self->is_kept && now_ms >= self->redial_ms &&
        !is_in_epoch(self->connection)) {
        rumor_connection_drop(&self->connection);
    }
    self->is_kept &= self->connection != NULL;
    for (size_t i = 0; i < RUMOR_MOST_CANDIDATES && !is_in_epoch(self->connection); i++) {
        pump_or_drop(&self->candidates[i]);
        if (is_in_epoch(self->candidates[i])) {
            rumor_connection_drop(&self->connection);
            self->connection = self->candidates[i];
            self->candidates[i] = NULL;
        }
    }
}

static bool has_candidates(const rumor_pairing *self)
{
    bool has_some = false;
    for (size_t i = 0; i < RUMOR_MOST_CANDIDATES; i++) {
        has_some |= self->candidates[i] != NULL;
    }
    return has_some;
}

bool rumor_pairing_is_settled(const rumor_pairing *pairing)
{
    return pairing->connection && !has_candidates(pairing);
}

/* From when on it may call. Not while a new connection waits for the two to agree on it. */
static int64_t calling_ms(const rumor_pairing *self)
{
    if ((self->connection && !self->is_kept) || has_candidates(self)) {
        return INT64_MAX;
    }
    return self->is_kept && self->redial_ms > self->call_ms ? self->redial_ms : self->call_ms;
}

static void note_other_end(rumor_pairing *self)
{
    rumor_ip other;
    if (getpeername(rumor_connection_socket(self->connection), &other.any,
                    &(socklen_t){sizeof other}) == 0) {
        self->other_end = rumor_ip_of(&other.any);
    }
}

rumor_status rumor_pairing_advance(rumor_pairing *pairing, int64_t now_ms, rumor_error *err)
{
    if (!is_in_epoch(pairing->connection)) {
        keep_agreeing(pairing, now_ms);
    }
    if (is_in_epoch(pairing->connection)) {
        note_other_end(pairing);
        rumor_pairing_stop(pairing);
        return RUMOR_OK;
    }
    bool may_call = now_ms >= calling_ms(pairing);
    if (may_call && !pairing->dialer) {
        RUMOR_TRY(rumor_dialer_create(&pairing->callee, &pairing->dialer, err));
    }
    rumor_connection *greeted =
        pairing->dialer ? rumor_dialer_advance(pairing->dialer, may_call, now_ms) : NULL;
    if (greeted) {
        rumor_pairing_offer(pairing, greeted);
    } else if (may_call && rumor_dialer_has_given_up(pairing->dialer)) {
        rumor_error_set(err, RUMOR_UNAVAILABLE, "cannot connect to rank %u", pairing->callee.rank);
        rumor_pairing_explain(pairing, err);
        return RUMOR_UNAVAILABLE;
    }
    return RUMOR_OK;
}

static bool is_busy(const rumor_connection *connection)
{
    return connection && rumor_connection_is_busy(connection);
}

int64_t rumor_pairing_due_ms(const rumor_pairing *pairing)
{
    if (is_in_epoch(pairing->connection)) {
        return INT64_MAX;
    }
    for (size_t i = 0; i < RUMOR_MOST_CANDIDATES; i++) {
        if (is_busy(pairing->candidates[i])) {
            return 0;
        }
    }
    int64_t from_ms = calling_ms(pairing);
    int64_t due_ms = pairing->dialer ? rumor_dialer_due_ms(pairing->dialer) : 0;
    return due_ms > from_ms ? due_ms : from_ms;
}

void rumor_pairing_explain(const rumor_pairing *pairing, rumor_error *err)
{
    size_t length = err ? strlen(err->message) : 0;
    if (err && pairing->dialer) {
        rumor_dialer_explain(pairing->dialer, err);
    } else if (err) {
        snprintf(err->message + length, sizeof err->message - length, " at %s",
                 pairing->callee.address);
    }
}
