/* Staggered calls; see dialer.h. */
#include "worker/transport/tcp/dialer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "worker/transport/tcp/address.h"

enum {
    /* A peer listens before it tells its address. Trying again covers a lobby that was full. */
    LOCAL_ROUNDS = 4,
    ROUND_PAUSE_MS = 1000,
    REASON_BYTES = 96,
};

struct rumor_dialer {
    rumor_callee callee;
    rumor_targets targets; /* none until its address has been resolved */
    rumor_connection *calls[RUMOR_MOST_ADDRESSES];
    /* Why each target's last call failed. Without targets, the first is why there are none. */
    char reasons[RUMOR_MOST_ADDRESSES][REASON_BYTES];
    size_t next; /* target */
    unsigned rounds;
    int64_t due_ms;
};

rumor_status rumor_dialer_create(const rumor_callee *callee, rumor_dialer **out, rumor_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out) {
        return rumor_fail_memory(err, "a call to a peer");
    }
    (*out)->callee = *callee;
    return RUMOR_OK;
}

void rumor_dialer_drop(rumor_dialer **dialer)
{
    for (size_t i = 0; *dialer && i < RUMOR_MOST_ADDRESSES; i++) {
        rumor_connection_drop(&(*dialer)->calls[i]);
    }
    free(*dialer);
    *dialer = NULL;
}

static void note_failure(rumor_dialer *self, size_t target, const rumor_error *reason)
{
    rumor_connection_drop(&self->calls[target]);
    snprintf(self->reasons[target], REASON_BYTES, "%.*s", REASON_BYTES - 1, reason->message);
    if (self->next > 0 || self->callee.shares_machine) {
        self->due_ms = 0;
    }
}

static rumor_status call(rumor_dialer *self, size_t target, rumor_error *err)
{
    const rumor_callee *callee = &self->callee;
    int fd = -1;
    if (self->targets.count == 0) {
        RUMOR_TRY(
            rumor_address_resolve(callee->address, callee->shares_machine, &self->targets, err));
    }
    RUMOR_TRY(rumor_address_call(&self->targets.at[target], &fd, err));
    rumor_greeting greeting = {.epoch = callee->epoch,
                               .callee = (int32_t)callee->rank,
                               .queue = callee->queue,
                               .detour = callee->detour};
    return rumor_connection_create(fd, callee->options, greeting, &self->calls[target], err);
}

static void call_next(rumor_dialer *self, int64_t now_ms)
{
    size_t target = self->next++;
    rumor_error reason;
    bool has_failed = !self->calls[target] && call(self, target, &reason) != RUMOR_OK;
    if (self->next >= self->targets.count) {
        self->next = 0;
        self->rounds++;
    }
    self->due_ms = now_ms + (self->next > 0 ? RUMOR_STAGGER_MS : ROUND_PAUSE_MS);
    if (has_failed) {
        note_failure(self, target, &reason);
    }
}

static bool is_calling(const rumor_dialer *self)
{
    bool is_calling = false;
    for (size_t i = 0; i < self->targets.count; i++) {
        is_calling |= self->calls[i] != NULL;
    }
    return is_calling;
}

int64_t rumor_dialer_due_ms(const rumor_dialer *dialer)
{
    bool has_tried_enough =
        dialer->rounds >= LOCAL_ROUNDS || (dialer->next == 0 && is_calling(dialer));
    return dialer->callee.shares_machine && has_tried_enough ? INT64_MAX : dialer->due_ms;
}

bool rumor_dialer_has_given_up(const rumor_dialer *dialer)
{
    return rumor_dialer_due_ms(dialer) == INT64_MAX && !is_calling(dialer);
}

static rumor_connection *greet(rumor_dialer *self)
{
    for (size_t i = 0; i < self->targets.count; i++) {
        rumor_connection *connection = self->calls[i];
        rumor_error reason;
        if (connection && rumor_connection_pump(connection, &reason) != RUMOR_OK) {
            note_failure(self, i, &reason);
        } else if (connection &&
                   rumor_connection_get_phase(connection) != RUMOR_CONNECTION_GREETING) {
            self->calls[i] = NULL;
            snprintf(self->reasons[i], REASON_BYTES, "it answered, and then the call broke off");
            return connection;
        }
    }
    return NULL;
}

rumor_connection *rumor_dialer_advance(rumor_dialer *dialer, bool may_call, int64_t now_ms)
{
    rumor_connection *greeted = greet(dialer);
    while (!greeted && may_call && now_ms >= rumor_dialer_due_ms(dialer)) {
        call_next(dialer, now_ms);
        greeted = greet(dialer);
    }
    return greeted;
}

static const char *outcome_of(const rumor_dialer *self, size_t target)
{
    if (*self->reasons[target]) {
        return self->reasons[target];
    }
    if (!self->calls[target]) {
        return "not called yet";
    }
    rumor_ip other;
    bool is_connected = getpeername(rumor_connection_socket(self->calls[target]), &other.any,
                                    &(socklen_t){sizeof other}) == 0;
    return is_connected ? "it takes the call, but says nothing" : "no answer";
}

void rumor_dialer_explain(const rumor_dialer *dialer, rumor_error *err)
{
    size_t length = strlen(err->message);
    if (dialer->targets.count == 0) {
        snprintf(err->message + length, sizeof err->message - length, ": %s", dialer->reasons[0]);
    }
    for (size_t i = 0; i < dialer->targets.count; i++) {
        char target[RUMOR_TARGET_BYTES];
        rumor_address_format(&dialer->targets.at[i], target);
        snprintf(err->message + length, sizeof err->message - length, "%s %s (%s)",
                 i > 0 ? "," : " at", target, outcome_of(dialer, i));
        length += strlen(err->message + length);
    }
}
