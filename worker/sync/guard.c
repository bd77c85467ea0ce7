#include "worker/sync/guard.h"

#include <math.h>

#include "worker/sync/worker.h"

static const float RUNAWAY_FACTOR = 100;

/* Below 1, any ratio is harmless. */
static bool dwarfs(double large, double small)
{
    return large > RUNAWAY_FACTOR * fmax(small, 1);
}

bool rumor_magnitude_has_run_away(rumor_magnitude own, float peers)
{
    return dwarfs(own.now, own.usual) && dwarfs(own.now, peers);
}

void rumor_magnitude_settle(rumor_magnitude *own)
{
    own->usual = fmaxf(fminf(own->now, 2 * own->usual), 1);
}

rumor_status rumor_guard_measure(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_optimizer *optimizer = worker->state.optimizer;
    rumor_engine_stats stats;
    RUMOR_TRY(rumor_engine_probe(optimizer, stream, err));
    RUMOR_TRY(rumor_engine_read_magnitude(optimizer, &worker->magnitude.now, stream, err));
    RUMOR_TRY(rumor_engine_read_stats(optimizer, true, stream, &stats, err));
    return stats.non_finite ? rumor_heal_discard(worker, "are not finite", err) : RUMOR_OK;
}

bool rumor_guard_is_suspect(const rumor_worker *worker)
{
    return dwarfs(worker->magnitude.now, worker->magnitude.usual);
}

rumor_reduce_part rumor_guard_place_bid(rumor_magnitude own, rumor_guard_bid *bid)
{
    *bid = (rumor_guard_bid){dwarfs(own.now, own.usual) ? own.now : 0, -own.now};
    return (rumor_reduce_part){RUMOR_MAX_HOST_DOUBLES, bid, sizeof *bid / sizeof(double)};
}

rumor_status rumor_guard_give_up(rumor_worker *worker, rumor_magnitude own, float peers,
                                 rumor_error *err)
{
    rumor_error fault;
    rumor_error_set(&fault, RUMOR_OK, "ran away to a magnitude %s %.3g, where a peer's have %.3g",
                    isinf(own.now) ? "above" : "of", isinf(own.now) ? 4e9 : own.now, peers);
    return rumor_heal_discard(worker, fault.message, err);
}

rumor_status rumor_guard_judge(rumor_worker *worker, rumor_magnitude own,
                               const rumor_guard_bid *highest, rumor_error *err)
{
    float smallest = (float)-highest->negated;
    if (rumor_magnitude_has_run_away(own, smallest)) {
        return rumor_guard_give_up(worker, own, smallest, err);
    }
    return dwarfs(highest->suspect, smallest) ? rumor_sync_interrupt(worker, err) : RUMOR_OK;
}
