/* Reading and writing one stream; see connection.h. */
#include "worker/transport/tcp/connection.h"

#include <errno.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/transport/tcp/backlog.h"
#include "worker/transport/tcp/head_start.h"
#include "worker/transport/tcp/rate.h"
#include "worker/transport/tcp/stripes.h"
#include "worker/transport/tcp/width.h"

enum {
    BIN_BYTES = 32 << 10,
    /* A transfer that has moved nothing for so long waits for its peer, or for a lost packet. */
    STALLED_MS = 50,
    MOST_STALE_BYTES = 64 << 10,
};

struct rumor_connection {
    rumor_stripes *stripes;
    const rumor_transport_options *options;
    rumor_connection_phase phase;
    int64_t created_ms;
    uint32_t epoch; /* while resting, the last one */
    rumor_sender *sender;
    rumor_receiver *receiver;
    rumor_credit *credit;    /* only the background's uses it */
    bool asks, has_answered; /* while resuming */
    bool is_ceded;

    /* The step's. */
    uint64_t moved_bytes[2]; /* by `is_send` */
    bool may_have_backlog;
    int64_t received_ms; /* a part of a transfer; 0 once that has ended */
    uint64_t told_ready, heard_ready;
    uint64_t backlog_room; /* what may be written before the kernel is asked again */

    bool has_left_bbr;
    rumor_rate rate;
    rumor_socket_totals judged; /* for its width */
    int64_t glanced_ms, rated_ms;
    double round_trip_seconds;
};

rumor_status rumor_connection_create(int fd, const rumor_transport_options *options,
                                     rumor_greeting greeting, rumor_connection **out,
                                     rumor_error *err)
{
    rumor_connection *self = malloc(sizeof *self);
    if (!self) {
        rumor_socket_close(fd);
        return rumor_fail_memory(err, "a connection");
    }
    *self = (rumor_connection){.options = options,
                               .created_ms = rumor_now_ms(),
                               .epoch = greeting.epoch,
                               .sender = rumor_sender_create(),
                               .receiver = rumor_receiver_create()};
    self->credit = rumor_credit_create(self->sender, self->receiver);
    rumor_status status = rumor_stripes_create(fd, options, greeting, &self->stripes, err);
    if (status == RUMOR_OK && !(self->sender && self->receiver && self->credit)) {
        status = rumor_fail_memory(err, "a connection");
    }
    if (status != RUMOR_OK) {
        rumor_connection_drop(&self);
    }
    *out = self;
    return status;
}

void rumor_connection_drop(rumor_connection **connection)
{
    rumor_connection *self = *connection;
    if (self) {
        rumor_stripes_destroy(self->stripes);
        rumor_sender_destroy(self->sender);
        free(self->receiver);
        free(self->credit);
        free(self);
        *connection = NULL;
    }
}

rumor_connection_phase rumor_connection_get_phase(const rumor_connection *connection)
{
    return connection->phase;
}

const rumor_handshake *rumor_connection_handshake(const rumor_connection *connection)
{
    return rumor_tls_handshake(rumor_stripes_first(connection->stripes));
}

int rumor_connection_socket(const rumor_connection *connection)
{
    return rumor_tls_socket(rumor_stripes_first(connection->stripes));
}

bool rumor_connection_is_stripe(const rumor_connection *caller)
{
    return rumor_connection_handshake(caller)->greeting.widens != 0;
}

void rumor_connection_adopt(rumor_connection *connection, rumor_connection *caller)
{
    if (connection && connection->phase != RUMOR_CONNECTION_GREETING) {
        rumor_stripes_adopt(connection->stripes, caller->stripes);
    }
    rumor_connection_drop(&caller);
}

static bool is_long(const rumor_connection *self)
{
    int fd = rumor_connection_socket(self);
    return rumor_width_may_grow(rumor_socket_inspect(fd).round_trip_seconds);
}

bool rumor_connection_expects_stripes(const rumor_connection *connection)
{
    return !rumor_connection_handshake(connection)->is_caller && is_long(connection);
}

static bool is_background(const rumor_connection *self)
{
    return rumor_handshake_queue(rumor_connection_handshake(self)) == RUMOR_BACKGROUND_QUEUE;
}

static void notify(rumor_connection *self, rumor_frame_kind kind)
{
    rumor_sender_notify(self->sender, (rumor_frame){self->epoch, 0, kind, 0});
}

static bool has_heard(const rumor_connection *self, rumor_frame_kind kind)
{
    return rumor_receiver_notice(self->receiver, kind).epoch == self->epoch;
}

static void begin_epoch(rumor_connection *self, uint32_t epoch)
{
    self->epoch = epoch;
    self->told_ready = self->heard_ready = 0;
    rumor_credit_begin_epoch(self->credit, epoch);
    rumor_receiver_reset(self->receiver, epoch, !is_background(self));
}

bool rumor_connection_rest(rumor_connection *connection)
{
    connection->phase = RUMOR_CONNECTION_RESTING;
    rumor_receiver_reset(connection->receiver, 0, false);
    return rumor_sender_abandon(connection->sender);
}

void rumor_connection_tell_leaving(rumor_connection *connection)
{
    notify(connection, RUMOR_FRAME_LEAVE);
}

bool rumor_connection_is_clogged(rumor_connection *connection)
{
    return rumor_stripes_inspect(connection->stripes).unsent_bytes > MOST_STALE_BYTES;
}

void rumor_connection_resume(rumor_connection *connection, uint32_t epoch, bool asks)
{
    begin_epoch(connection, epoch);
    connection->phase = RUMOR_CONNECTION_RESUMING;
    connection->has_answered = false;
    connection->asks = asks;
    if (asks) {
        notify(connection, RUMOR_FRAME_ASK);
    }
}

/* The end that asks learns that both directions work, and the other that this is the one. */
static void keep_resuming(rumor_connection *self)
{
    if (has_heard(self, self->asks ? RUMOR_FRAME_ANSWER : RUMOR_FRAME_ASK) && !self->has_answered) {
        self->has_answered = true;
        notify(self, self->asks ? RUMOR_FRAME_CONFIRM : RUMOR_FRAME_ANSWER);
    }
    if (self->has_answered && (self->asks || has_heard(self, RUMOR_FRAME_CONFIRM))) {
        self->phase = RUMOR_CONNECTION_IN_EPOCH;
    }
}

bool rumor_connection_is_left(const rumor_connection *connection)
{
    return has_heard(connection, RUMOR_FRAME_LEAVE);
}

rumor_stripes *rumor_connection_cede(rumor_connection *connection)
{
    connection->is_ceded = true;
    return rumor_sender_has_frames(connection->sender) ? NULL : connection->stripes;
}

void rumor_connection_start(rumor_connection *connection, rumor_operation *operation)
{
    if (operation->transfer.is_send) {
        rumor_sender_push(connection->sender, operation);
    } else {
        rumor_receiver_push(connection->receiver, operation);
    }
}

static rumor_status greet(rumor_connection *self, rumor_error *err)
{
    bool is_done = false;
    RUMOR_TRY(rumor_tls_greet(rumor_stripes_first(self->stripes), &is_done, err));
    if (!is_done) {
        /* Callers may be answered for a whole epoch. Whoever calls has a deadline of its own. */
        bool is_late = !rumor_connection_handshake(self)->is_caller &&
                       rumor_now_ms() - self->created_ms > self->options->timeout_ms;
        return is_late ? rumor_socket_fail(ETIMEDOUT, err) : RUMOR_OK;
    }
    if (is_long(self)) {
        rumor_socket_open_window(rumor_connection_socket(self));
    }
    begin_epoch(self, self->epoch);
    self->phase = RUMOR_CONNECTION_IN_EPOCH;
    return RUMOR_OK;
}

static rumor_route_speed speed_of(const rumor_connection *self)
{
    return (rumor_route_speed){self->rate.bytes_per_second, self->round_trip_seconds};
}

static uint64_t head_start_room(const rumor_connection *self)
{
    return is_background(self) ? RUMOR_UNLIMITED
                               : rumor_head_start_room(speed_of(self), self->heard_ready,
                                                       rumor_sender_moved(self->sender));
}

/* Between epochs nobody looks for room, and at most one burst is left to send. */
static uint64_t backlog_room(const rumor_connection *self)
{
    bool is_bounded = !is_background(self) && self->phase == RUMOR_CONNECTION_IN_EPOCH;
    return is_bounded ? self->backlog_room : RUMOR_UNLIMITED;
}

static void look_for_room(rumor_connection *self)
{
    self->backlog_room = rumor_backlog_room(speed_of(self), self->options->timeout_ms,
                                            rumor_stripes_unacknowledged(self->stripes));
}

static bool would_send(const rumor_connection *self)
{
    if (!rumor_stripes_can_send(self->stripes) || head_start_room(self) == 0) {
        return false;
    }
    return rumor_sender_has_frames(self->sender) ||
           (is_background(self) ? rumor_credit_can_move(self->credit)
                                : rumor_sender_has_uncut(self->sender));
}

static bool can_send(const rumor_connection *self)
{
    return backlog_room(self) > 0 && would_send(self);
}

bool rumor_connection_awaits_room(const rumor_connection *connection)
{
    return backlog_room(connection) == 0 && would_send(connection);
}

static rumor_status send_frames(rumor_connection *self, rumor_error *err)
{
    if (is_background(self)) {
        rumor_credit_move(self->credit, rumor_now_seconds());
    } else {
        rumor_sender_cut(self->sender, self->epoch, RUMOR_UNLIMITED);
        self->may_have_backlog = true;
    }
    rumor_vectors vectors;
    size_t moved = 0;
    rumor_sender_next(self->sender, &vectors);
    rumor_vectors_limit(&vectors, RUMOR_MIN(head_start_room(self), backlog_room(self)));
    RUMOR_TRY(rumor_stripes_send(self->stripes, &vectors, &moved, err));
    self->moved_bytes[true] += moved;
    rumor_sender_advance(self->sender, moved);
    self->backlog_room -= RUMOR_MIN(moved, self->backlog_room);
    if (rumor_connection_awaits_room(self)) {
        look_for_room(self);
    }
    return RUMOR_OK;
}

/* A header that came before its receive was read whole, which left the stream readable. */
static bool can_receive(const rumor_connection *self)
{
    return !self->is_ceded && rumor_stripes_may_receive(self->stripes) &&
           rumor_receiver_has_room(self->receiver);
}

static rumor_status receive_frames(rumor_connection *self, rumor_error *err)
{
    char bin[BIN_BYTES];
    rumor_vectors vectors;
    size_t moved = 0;
    uint64_t bytes_read = rumor_stripes_bytes_read(self->stripes);
    rumor_receiver_next(self->receiver, (struct iovec){bin, sizeof bin}, &vectors);
    if (vectors.count > 0) {
        RUMOR_TRY(rumor_stripes_receive(self->stripes, &vectors, &moved, err));
        self->moved_bytes[false] += moved;
    }
    RUMOR_TRY(rumor_receiver_advance(self->receiver, moved, err));
    if (moved > 0 && is_background(self)) {
        rumor_credit_note_arrival(self->credit, rumor_now_seconds());
    } else if (moved > 0) {
        self->received_ms = rumor_receiver_is_midway(self->receiver) ? rumor_now_ms() : 0;
    } else if (rumor_stripes_bytes_read(self->stripes) > bytes_read) {
        /* On a slow wire, one record takes longer to come than a stall does. */
        self->received_ms = rumor_now_ms();
    }
    return RUMOR_OK;
}

rumor_status rumor_connection_pump(rumor_connection *connection, rumor_error *err)
{
    if (connection->phase == RUMOR_CONNECTION_GREETING) {
        return greet(connection, err);
    }
    RUMOR_TRY(rumor_stripes_flush(connection->stripes, err));
    if (rumor_connection_awaits_room(connection)) {
        look_for_room(connection);
    }
    if (can_send(connection)) {
        RUMOR_TRY(send_frames(connection, err));
    }
    if (can_receive(connection)) {
        RUMOR_TRY(receive_frames(connection, err));
    }
    if (!can_receive(connection)) {
        rumor_stripes_acknowledge(connection->stripes);
    }
    rumor_stripes_dial(connection->stripes,
                       connection->phase == RUMOR_CONNECTION_IN_EPOCH ? connection->epoch : 0);
    if (connection->phase == RUMOR_CONNECTION_RESUMING) {
        keep_resuming(connection);
    }
    return can_receive(connection) ? RUMOR_OK : rumor_stripes_check(connection->stripes, err);
}

bool rumor_connection_is_busy(const rumor_connection *connection)
{
    return connection->phase != RUMOR_CONNECTION_GREETING &&
           (can_send(connection) || can_receive(connection) ||
            rumor_stripes_can_flush(connection->stripes));
}

void rumor_connection_drain(rumor_connection *connection)
{
    rumor_stripes_look_again(connection->stripes);
    while (rumor_receiver_arrived(connection->receiver) <
               rumor_receiver_posted(connection->receiver) &&
           can_receive(connection) && receive_frames(connection, NULL) == RUMOR_OK) {
    }
}

uint64_t rumor_connection_take_moved(rumor_connection *connection, bool is_send)
{
    uint64_t bytes = connection->moved_bytes[is_send];
    connection->moved_bytes[is_send] = 0;
    return bytes;
}

static rumor_socket_facts inspect_backlog(rumor_connection *self)
{
    rumor_socket_facts facts = rumor_stripes_inspect(self->stripes);
    self->may_have_backlog = facts.has_backlog;
    rumor_rate_glance(&self->rate, &facts);
    return facts;
}

bool rumor_connection_uses_wire(rumor_connection *connection, bool is_send, int64_t now_ms)
{
    if (!is_send) {
        return now_ms - connection->received_ms < STALLED_MS;
    }
    if (!connection->may_have_backlog) {
        return false;
    }
    rumor_socket_facts facts = inspect_backlog(connection);
    return facts.has_backlog && facts.since_sent_ms < STALLED_MS;
}

bool rumor_connection_relay_readiness(rumor_connection *step, rumor_connection *background)
{
    if (has_heard(background, RUMOR_FRAME_READY)) {
        step->heard_ready = rumor_receiver_notice(background->receiver, RUMOR_FRAME_READY).number;
    }
    uint64_t posted = rumor_receiver_posted(step->receiver);
    if (!rumor_head_start_must_tell(posted, step->told_ready)) {
        return false;
    }
    step->told_ready = posted;
    rumor_sender_notify(background->sender,
                        (rumor_frame){background->epoch, 0, RUMOR_FRAME_READY, posted});
    return true;
}

rumor_credit *rumor_connection_credit(const rumor_connection *connection)
{
    return connection->credit;
}

bool rumor_connection_wants_glance(const rumor_connection *connection)
{
    return connection->may_have_backlog && connection->rate.awaits_tail;
}

void rumor_connection_glance(rumor_connection *connection, int64_t now_ms)
{
    if (rumor_connection_wants_glance(connection) &&
        now_ms - connection->glanced_ms >= RUMOR_GLANCE_MS) {
        connection->glanced_ms = now_ms;
        inspect_backlog(connection);
    }
}

rumor_status rumor_connection_measure(rumor_connection *connection, int64_t now_ms,
                                      rumor_error *err)
{
    rumor_socket_facts facts = rumor_stripes_inspect(connection->stripes);
    connection->may_have_backlog = facts.has_backlog && !is_background(connection);
    connection->round_trip_seconds = facts.round_trip_seconds;
    /* A leg's is only a part of the way. */
    if (rumor_connection_handshake(connection)->greeting.detour == 0) {
        rumor_credit_note_round_trip(connection->credit, facts.round_trip_seconds);
    }
    if (rumor_rate_update(&connection->rate, &facts)) {
        connection->rated_ms = now_ms;
        look_for_room(connection);
    }
    rumor_stripes_widen(
        connection->stripes,
        rumor_width_needed(rumor_stripes_count(connection->stripes),
                           rumor_socket_send_buffer(rumor_connection_socket(connection)),
                           &connection->judged, &facts));
    if (!connection->has_left_bbr &&
        rumor_socket_defeats_bbr(&facts, connection->rate.bytes_per_second)) {
        connection->has_left_bbr = true;
        rumor_socket_leave_bbr(rumor_connection_socket(connection));
    }
    bool is_cut = facts.unanswered_ms >= connection->options->timeout_ms;
    return is_cut ? rumor_socket_fail(ETIMEDOUT, err) : RUMOR_OK;
}

rumor_route_speed rumor_connection_speed(const rumor_connection *connection, int64_t *rated_ms)
{
    *rated_ms = connection->rated_ms;
    return speed_of(connection);
}
