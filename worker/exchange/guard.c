#include "worker/exchange/guard.h"

#include <math.h>

static const float RUNAWAY_FACTOR = 100;
/* Whose fourth power is the largest float. */
static const float LARGEST_MAGNITUDE = 0x1p32F;

struct rumor_guard {
    rumor_channel *channel;
    rumor_optimizer *optimizer;
    rumor_magnitude magnitude;
    bool has_peers;
    float on_meeting; /* the magnitude when it gained them, since `usual` stands still without */
    rumor_error fault;
};

/* Below 1, any ratio is harmless. */
static bool dwarfs(double large, double small)
{
    return large > RUNAWAY_FACTOR * fmax(small, 1);
}

bool rumor_magnitude_has_run_away(rumor_magnitude own, rumor_magnitude peers)
{
    return !peers.abstains && dwarfs(own.now, own.usual) && dwarfs(own.now, peers.now);
}

rumor_guard *rumor_guard_create(rumor_arena *arena, rumor_channel *channel,
                                rumor_optimizer *optimizer)
{
    rumor_guard *guard = RUMOR_NEW(arena, rumor_guard, 1);
    if (guard) {
        guard->channel = channel;
        guard->optimizer = optimizer;
    }
    return guard;
}

const char *rumor_guard_fault(const rumor_guard *guard)
{
    return guard->fault.code != RUMOR_OK ? guard->fault.message : NULL;
}

void rumor_guard_forget_fault(rumor_guard *guard)
{
    guard->fault.code = RUMOR_OK;
}

static rumor_status check_finite(rumor_guard *guard, bool waits, void *stream,
                                 rumor_engine_stats *stats, rumor_error *err)
{
    RUMOR_TRY(rumor_engine_read_stats(guard->optimizer, waits, stream, stats, err));
    if (!stats->non_finite) {
        return RUMOR_OK;
    }
    rumor_error_set(&guard->fault, RUMOR_INVALID, "are not finite");
    return rumor_channel_interrupt(guard->channel, err);
}

rumor_status rumor_guard_measure(rumor_guard *guard, void *stream, rumor_error *err)
{
    rumor_engine_stats stats;
    RUMOR_TRY(rumor_engine_probe(guard->optimizer, stream, err));
    RUMOR_TRY(rumor_engine_read_magnitude(guard->optimizer, &guard->magnitude.now, stream, err));
    return check_finite(guard, true, stream, &stats, err);
}

rumor_status rumor_guard_glance(rumor_guard *guard, void *stream, rumor_engine_stats *stats,
                                rumor_error *err)
{
    return check_finite(guard, false, stream, stats, err);
}

rumor_magnitude rumor_guard_magnitude(const rumor_guard *guard)
{
    return guard->magnitude;
}

bool rumor_guard_is_suspect(const rumor_guard *guard)
{
    return dwarfs(guard->magnitude.now, guard->magnitude.usual);
}

void rumor_guard_begin(rumor_guard *guard, float usual)
{
    guard->magnitude.usual = fmaxf(usual, 1);
}

void rumor_guard_abstain(rumor_guard *guard)
{
    guard->magnitude.abstains = true;
}

static rumor_status note_runaway(rumor_guard *guard, float magnitude, const char *whose,
                                 float theirs, rumor_error *err)
{
    rumor_error_set(&guard->fault, RUMOR_INVALID, "ran away to a magnitude %s %.3g, where %s %.3g",
                    isinf(magnitude) ? "above" : "of", fminf(magnitude, LARGEST_MAGNITUDE), whose,
                    theirs);
    return rumor_channel_interrupt(guard->channel, err);
}

rumor_status rumor_guard_note_company(rumor_guard *guard, bool has_peers, void *stream,
                                      rumor_error *err)
{
    if (guard->has_peers == has_peers) {
        return RUMOR_OK;
    }
    guard->has_peers = has_peers;
    RUMOR_TRY(rumor_guard_measure(guard, stream, err));
    rumor_magnitude own = guard->magnitude;
    guard->on_meeting = has_peers ? own.now : guard->on_meeting;
    float before = fmaxf(own.usual, guard->on_meeting);
    return dwarfs(own.now, before) ? note_runaway(guard, own.now, "they had", before, err)
                                   : RUMOR_OK;
}

void rumor_guard_forget_company(rumor_guard *guard)
{
    guard->has_peers = false;
}

void rumor_guard_settle(rumor_guard *guard, float magnitude, const rumor_guard_bid *of_all)
{
    float most = fmaxf(2 * guard->magnitude.usual, of_all ? (float)-of_all->negated : 0);
    guard->magnitude.now = magnitude;
    guard->magnitude.usual = fmaxf(fminf(magnitude, most), 1);
}

rumor_status rumor_guard_compare(rumor_guard *guard, rumor_magnitude own, rumor_magnitude peers,
                                 rumor_error *err)
{
    return rumor_magnitude_has_run_away(own, peers)
               ? note_runaway(guard, own.now, "a peer's have", peers.now, err)
               : RUMOR_OK;
}

rumor_reduce_part rumor_guard_place_bid(rumor_magnitude own, rumor_guard_bid *bid)
{
    *bid = (rumor_guard_bid){dwarfs(own.now, own.usual) ? own.now : 0,
                             own.abstains ? -INFINITY : -own.now};
    return (rumor_reduce_part){RUMOR_MAX_HOST_DOUBLES, bid, sizeof *bid / sizeof(double)};
}

rumor_status rumor_guard_judge(rumor_guard *guard, rumor_magnitude own,
                               const rumor_guard_bid *highest, rumor_error *err)
{
    float smallest = (float)-highest->negated;
    RUMOR_TRY(rumor_guard_compare(guard, own, (rumor_magnitude){.now = smallest}, err));
    return dwarfs(highest->suspect, smallest) ? rumor_channel_interrupt(guard->channel, err)
                                              : RUMOR_OK;
}
