/* One queue of one detour, at a worker between its ends; see relay.h. */
#include "worker/transport/tcp/relay.h"

#include "common/clock.h"
#include "common/macros.h"
#include "worker/transport/tcp/backlog.h"
#include "worker/transport/tcp/stripes.h"

/* Other peers wait meanwhile. */
enum { PORTIONS_A_TURN = 16 };

typedef struct {
    rumor_stripes *from, *to;
} direction;

/* From the leg `in` to the other. */
static direction direction_of(const rumor_relay *relay, size_t in)
{
    rumor_connection *from = relay->legs[in];
    rumor_connection *to = relay->legs[1 - in];
    return (direction){from ? rumor_connection_cede(from) : NULL,
                       to ? rumor_connection_cede(to) : NULL};
}

static bool has_work(direction way)
{
    return way.from && way.to && rumor_stripes_may_receive(way.from) &&
           rumor_stripes_can_send(way.to);
}

/* The relay's own heartbeats wait behind what it passes on. */
static uint64_t room_of(const rumor_relay *relay, size_t in, direction way)
{
    int64_t rated_ms = 0;
    return rumor_backlog_room(rumor_connection_speed(relay->legs[1 - in], &rated_ms),
                              relay->timeout_ms, rumor_stripes_unacknowledged(way.to));
}

static rumor_status pass_on(const rumor_relay *relay, size_t in, size_t *failed, rumor_error *err)
{
    direction way = direction_of(relay, in);
    uint64_t room = has_work(way) ? room_of(relay, in, way) : 0;
    char portion[RUMOR_PORTION_BYTES];
    for (int i = 0; i < PORTIONS_A_TURN && room > 0 && has_work(way); i++) {
        rumor_vectors vectors;
        size_t moved = 0;
        rumor_vectors_begin(&vectors, 0);
        rumor_vectors_add(&vectors, portion, 0, RUMOR_MIN(room, sizeof portion));
        *failed = in;
        RUMOR_TRY(rumor_stripes_receive(way.from, &vectors, &moved, err));
        room -= moved;
        rumor_vectors_limit(&vectors, moved);
        *failed = 1 - in;
        RUMOR_TRY(rumor_stripes_send(way.to, &vectors, &moved, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_relay_advance(const rumor_relay *relay, bool measures, size_t *failed,
                                 rumor_error *err)
{
    for (size_t in = 0; in < RUMOR_LEGS; in++) {
        RUMOR_TRY(pass_on(relay, in, failed, err));
    }
    for (*failed = 0; *failed < RUMOR_LEGS; ++*failed) {
        rumor_connection *leg = relay->legs[*failed];
        RUMOR_TRY(leg ? rumor_connection_pump(leg, err) : RUMOR_OK);
        RUMOR_TRY(leg && measures ? rumor_connection_measure(leg, rumor_now_ms(), err) : RUMOR_OK);
    }
    return RUMOR_OK;
}

int64_t rumor_relay_patience_ms(const rumor_relay *relay)
{
    int64_t patience_ms = INT64_MAX;
    for (size_t in = 0; in < RUMOR_LEGS && patience_ms > 0; in++) {
        direction way = direction_of(relay, in);
        if (has_work(way)) {
            patience_ms = room_of(relay, in, way) > 0 ? 0 : RUMOR_BACKLOG_LOOK_MS;
        }
    }
    return patience_ms;
}
