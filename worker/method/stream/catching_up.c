/* An epoch ends with some flights applied on some nodes only. Before any state is compared, a node
 * that still has their means hands them to the rest, so that anchors are equal again with no copy,
 * and nobody loses what it has learned alone.
 *
 * Whoever cannot be helped, as when it has missed an epoch, is left to the coordinator's copies. */
#include <math.h>

#include "common/macros.h"
#include "common/team.h"
#include "worker/method/stream/internal.h"

/* What each speaker tells the others. */
typedef struct {
    double epoch;
    double arrived;
} speaker_report;

/* What it then tells its group. */
typedef struct {
    double epoch;
    double first;
    double count;
    rumor_flight_bits bits;
} group_plan;

static rumor_status find_highest(rumor_turn *turn, const Rumor__V1__Team *team, void *values,
                                 size_t bytes, rumor_error *err)
{
    rumor_reduce_part part = {RUMOR_MAX_HOST_DOUBLES, values, bytes / sizeof(double)};
    return rumor_channel_reduce(turn->kit->channel, team, &part, 1, turn->stream, err);
}

static rumor_status move_means(rumor_turn *turn, uint32_t peer, bool is_send, uint32_t first,
                               uint32_t end, rumor_error *err)
{
    rumor_stream *self = turn->state;
    for (uint32_t number = first; number < end; number++) {
        rumor_flight *flight = rumor_courier_find(self->courier, number);
        if (!flight) {
            return rumor_fail(err, RUMOR_INTERNAL, "flight %u has not been kept", number);
        }
        RUMOR_TRY(rumor_channel_move(turn->kit->channel, peer, is_send, flight->mean,
                                     rumor_cut_box_bytes(&self->cut, number), err));
        /* A node that owns nothing of it may not have had all the headers. */
        RUMOR_TRY(rumor_channel_move(turn->kit->channel, peer, is_send, &flight->outcome.has_leap,
                                     sizeof flight->outcome.has_leap, err));
        self->arrived = RUMOR_MAX(self->arrived, number + 1);
    }
    return RUMOR_OK;
}

/* Those that have every mean share the work. `has_them` says whether this node ends up with all. */
static rumor_status share_means(rumor_turn *turn, uint32_t end, bool *has_them, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    const Rumor__V1__Team *nodes = rumor_channel_assignment(turn->kit->channel)->nodes;
    speaker_report reports[RUMOR_MOST_MESHED] = {0};
    if (self->courier) {
        reports[nodes->index] = (speaker_report){self->epoch, self->arrived};
    }
    RUMOR_TRY(find_highest(turn, nodes, reports, nodes->size * sizeof *reports, err));
    double epoch = 1;
    for (uint32_t node = 0; node < nodes->size; node++) {
        epoch = fmax(epoch, reports[node].epoch);
    }
    uint32_t donors[RUMOR_MOST_MESHED];
    uint32_t donor_count = 0;
    for (uint32_t node = 0; node < nodes->size; node++) {
        if (reports[node].epoch == epoch && reports[node].arrived >= end) {
            donors[donor_count++] = node;
        }
    }
    *has_them = donor_count > 0 && reports[nodes->index].epoch == epoch;
    for (uint32_t node = 0, served = 0; *has_them && node < nodes->size; node++) {
        if (reports[node].epoch != epoch || reports[node].arrived >= end) {
            continue;
        }
        uint32_t donor = donors[served++ % donor_count];
        bool is_send = donor == nodes->index;
        if (is_send || node == nodes->index) {
            RUMOR_TRY(move_means(turn, nodes->members[is_send ? node : donor], is_send,
                                 (uint32_t)reports[node].arrived, end, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status make_plan(rumor_turn *turn, uint32_t end, group_plan *plan, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    bool has_them = false;
    RUMOR_TRY(share_means(turn, end, &has_them, err));
    uint32_t first = rumor_stream_landed(turn);
    *plan = (group_plan){self->epoch, first, has_them ? end - first : 0, {0, 0}};
    for (uint32_t i = 0; i < plan->count; i++) {
        rumor_flight_bits_add(&plan->bits, i, rumor_courier_find(self->courier, first + i));
    }
    return RUMOR_OK;
}

rumor_status rumor_stream_catch_up(rumor_turn *turn, rumor_error *err)
{
    const rumor_stream *self = turn->state;
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(turn->kit->channel);
    double landed = rumor_stream_landed(turn);
    double extremes[] = {self->epoch ? landed : -INFINITY, self->epoch ? -landed : -INFINITY};
    RUMOR_TRY(find_highest(turn, assignment->replicas, extremes, sizeof extremes, err));
    if (extremes[0] <= -extremes[1]) {
        return RUMOR_OK;
    }
    group_plan plan = {0};
    bool speaks = rumor_stream_speaks(turn);
    RUMOR_TRY(speaks ? make_plan(turn, (uint32_t)extremes[0], &plan, err) : RUMOR_OK);
    RUMOR_TRY(find_highest(turn, assignment->group, &plan, sizeof plan, err));
    for (uint32_t i = 0; i < plan.count; i++) {
        uint32_t number = (uint32_t)plan.first + i;
        RUMOR_TRY(rumor_stream_land(
            turn, number, speaks ? rumor_courier_find(self->courier, number) : NULL,
            rumor_flight_bits_read(&plan.bits, i), plan.epoch == self->epoch, err));
    }
    return RUMOR_OK;
}
