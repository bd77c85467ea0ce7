/* The one-forward-one-backward schedule.
 *
 * Data crosses between two stages next to the tick of the later one: just before it reads an
 * activation, and just after it has made a gradient. The earlier stage holds the micro-batch's slot
 * at both times, however far apart the stages are. All that a rank hands over between two ticks is
 * one batch, so every rank follows one order in time and none can wait for a later event. */
#include <stdlib.h>

#include "common/macros.h"
#include "coordinator/plan/tasks.h"

struct event {
    uint32_t tick;
    uint32_t route; /* RUMOR_NONE for a pass, which so comes after the handovers of its tick */
    uint32_t micro_batch;
    bool backward;
};

static uint32_t tick_of(uint32_t stages, uint32_t stage, uint32_t micro_batch, bool backward)
{
    return (backward ? 2 * stages - 1 - stage : stage) + 2 * micro_batch;
}

static int compare_events(const void *first_event, const void *second_event)
{
    const struct event *first = first_event;
    const struct event *second = second_event;
    if (first->tick != second->tick) {
        return first->tick < second->tick ? -1 : 1;
    }
    return (first->route > second->route) - (first->route < second->route);
}

static size_t list_events(const Rumor__V1__RankPlan *rank, uint32_t stages, uint32_t micro_batches,
                          bool backward, struct event *events)
{
    size_t count = 0;
    for (uint32_t m = 0; m < micro_batches; m++) {
        events[count++] =
            (struct event){tick_of(stages, rank->stage, m, backward), RUMOR_NONE, m, backward};
        for (uint32_t route = 0; route < rank->n_routes; route++) {
            if ((bool)rank->routes[route]->backward == backward) {
                uint32_t later = RUMOR_MAX(rank->stage, rank->routes[route]->stage);
                uint32_t tick = tick_of(stages, later, m, backward) + backward;
                events[count++] = (struct event){tick, route, m, backward};
            }
        }
    }
    return count;
}

static bool add_turns(rumor_arena *arena, struct event *events, size_t count,
                      Rumor__V1__Turn ***turns, size_t *turn_count)
{
    qsort(events, count, sizeof *events, compare_events);
    Rumor__V1__Turn *turn = NULL;
    for (size_t i = 0; i < count; i++) {
        const struct event *event = &events[i];
        if (!turn || event->route == RUMOR_NONE || event->tick != turn->tick) {
            turn = rumor_append_message(arena, turns, turn_count, &rumor__v1__turn__descriptor);
        }
        if (!turn) {
            return false;
        }
        turn->tick = event->tick;
        if (event->route == RUMOR_NONE) {
            turn->pass = event->backward ? "backward" : "forward";
            turn->micro_batch = event->micro_batch;
            continue;
        }
        turn->pass = "handover";
        Rumor__V1__Handover *handover = RUMOR_ADD(arena, turn, handovers, handover);
        if (!handover) {
            return false;
        }
        handover->route = event->route;
        handover->micro_batch = event->micro_batch;
    }
    return true;
}

rumor_status rumor_pipeline_schedule(rumor_arena *arena, uint32_t stages, uint32_t micro_batches,
                                     Rumor__V1__RankPlan *rank, rumor_error *err)
{
    rank->slots = RUMOR_MIN(stages - rank->stage, micro_batches);
    struct event *events = calloc((size_t)micro_batches * (2 + rank->n_routes), sizeof *events);
    bool added = events != NULL;
    if (added) {
        size_t count = list_events(rank, stages, micro_batches, false, events);
        count += list_events(rank, stages, micro_batches, true, events + count);
        added = add_turns(arena, events, count, &rank->schedule, &rank->n_schedule) &&
                add_turns(arena, events, list_events(rank, stages, 1, false, events),
                          &rank->evaluation, &rank->n_evaluation);
    }
    free(events);
    return added ? RUMOR_OK : rumor_fail_memory(err, "the pipeline's schedule");
}
