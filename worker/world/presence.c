/* Telling the coordinator where the program is, so that meetings know whether to wait for it. */
#include <stdlib.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/world/internal.h"

/* As heartbeats: this often, or a millisecond for each worker, and thrice in a lease. */
enum { SHORTEST_PERIOD_MS = 250 };
/* Less time in the library than this means nothing to the coordinator. */
static const double NOTABLE_SECONDS = 0.05;

/* With the mutex held. The result points into nothing that may change once that is released. */
static bool complete(rumor_world *world, Rumor__V1__MeetRequest *request, rumor_arena *arena)
{
    Rumor__V1__Whereabouts at = world->at;
    at.inside_seconds =
        world->inside_since_seconds > 0 ? rumor_now_seconds() - world->inside_since_seconds : 0;
    world->told_inside |= at.inside_seconds > NOTABLE_SECONDS;
    request->at = rumor_message_copy(arena, &at);
    request->identity =
        world->control ? rumor_control_identity(world->control, arena) : world->identity;
    request->caller = world->caller;
    request->sequence = ++world->sequence;
    request->serial = world->serial;
    request->memory = world->memory;
    request->closes = world->is_closing;
    request->companions = world->companions;
    request->n_companions = world->companion_count;
    if (world->reminded == world->memory) {
        return request->at && request->identity;
    }
    request->remembered = RUMOR_NEW(arena, Rumor__V1__Outcome *, world->lasting_count + 1);
    if (!request->remembered) {
        return false;
    }
    for (size_t i = 0; i < world->lasting_count; i++) {
        request->remembered[request->n_remembered++] = world->lasting[i];
    }
    Rumor__V1__Outcome *last = world->last ? rumor_message_copy(arena, world->last) : NULL;
    if (last) {
        request->remembered[request->n_remembered++] = last;
    }
    return request->at && request->identity && (last || !world->last);
}

rumor_status rumor_world_ask(rumor_world *world, rumor_client *client,
                             Rumor__V1__MeetRequest *request, int64_t timeout_ms,
                             rumor_arena *arena, Rumor__V1__MeetResponse **response,
                             rumor_error *err)
{
    pthread_mutex_lock(&world->mutex);
    bool is_whole = complete(world, request, arena);
    pthread_mutex_unlock(&world->mutex);
    if (!is_whole) {
        return rumor_fail_memory(err, "a request");
    }
    RUMOR_TRY(rumor_client_call(client, "Meet", request, timeout_ms, arena, response, err));
    pthread_mutex_lock(&world->mutex);
    world->memory = (*response)->memory;
    if (request->memory == world->memory) {
        world->reminded = world->memory;
    } else {
        world->has_news = true;
        pthread_cond_broadcast(&world->changed);
    }
    pthread_mutex_unlock(&world->mutex);
    return RUMOR_OK;
}

static bool add_companions(rumor_world *world, const Rumor__V1__Outcome *outcome)
{
    const Rumor__V1__Outcome *kept = rumor_message_copy(&world->lasting_arena, outcome);
    for (size_t i = 0; kept && i < kept->n_present; i++) {
        kept->present[i]->part.len = 0;
    }
    if (kept) {
        world->companions = kept->present;
        world->companion_count = kept->n_present;
    }
    return kept != NULL;
}

static bool add_lasting(rumor_world *world, const Rumor__V1__Outcome *outcome)
{
    Rumor__V1__Outcome *kept = rumor_message_copy(&world->lasting_arena, outcome);
    Rumor__V1__Outcome **longer =
        kept ? reallocarray((void *)world->lasting, world->lasting_count + 1, sizeof(void *))
             : NULL;
    if (longer) {
        world->lasting = longer;
        world->lasting[world->lasting_count++] = kept;
    }
    return longer != NULL;
}

rumor_status rumor_world_remember(rumor_world *world, const Rumor__V1__Outcome *outcome,
                                  rumor_error *err)
{
    pthread_mutex_lock(&world->mutex);
    bool is_kept = false;
    if (outcome->occasion->needs_all) {
        is_kept = add_companions(world, outcome);
    } else if (outcome->is_lasting) {
        is_kept = add_lasting(world, outcome);
    } else {
        rumor_arena_free(&world->last_arena);
        world->last = rumor_message_copy(&world->last_arena, outcome);
        is_kept = world->last != NULL;
    }
    pthread_mutex_unlock(&world->mutex);
    return is_kept ? RUMOR_OK : rumor_fail_memory(err, "a meeting's outcome");
}

/* False once there is nothing more to tell. */
static bool await_turn(rumor_world *world, int64_t deadline_ms)
{
    pthread_mutex_lock(&world->mutex);
    while (!world->has_news && !world->is_closing &&
           rumor_cond_wait_until(&world->changed, &world->mutex, deadline_ms)) {
    }
    world->has_news = false;
    bool goes_on = !world->is_closing && !world->has_left;
    pthread_mutex_unlock(&world->mutex);
    return goes_on;
}

/* A companion that was dropped and lives gets a lease to come back. Time without an answer does not
 * count, since then all may have been cut off together. */
static void watch_companions(rumor_world *world, const Rumor__V1__MeetResponse *response,
                             int64_t *missed_since_ms)
{
    if (!response || !response->has_missing_case) {
        *missed_since_ms = 0;
        return;
    }
    *missed_since_ms = *missed_since_ms ? *missed_since_ms : rumor_now_ms();
    if (response->is_replaced || rumor_now_ms() - *missed_since_ms > world->contact.lease_ms) {
        atomic_store(&world->lost_companion, (int)response->missing_companion);
    }
}

void *rumor_world_keep_present(void *argument)
{
    rumor_world *world = argument;
    int64_t lease_ms = world->contact.lease_ms;
    int64_t period_ms =
        RUMOR_MIN(RUMOR_MAX((int64_t)world->contact.workers, SHORTEST_PERIOD_MS), lease_ms / 3);
    int64_t missed_since_ms = 0;
    for (int64_t next_ms = 0; await_turn(world, next_ms); next_ms = rumor_now_ms() + period_ms) {
        Rumor__V1__MeetRequest request = RUMOR__V1__MEET_REQUEST__INIT;
        Rumor__V1__MeetResponse *response = NULL;
        rumor_arena arena = {0};
        rumor_error problem;
        /* The control thread deals with a coordinator that is away, or refuses this worker. */
        rumor_status status = rumor_world_ask(world, world->presence_client, &request, lease_ms,
                                              &arena, &response, &problem);
        watch_companions(world, status == RUMOR_OK ? response : NULL, &missed_since_ms);
        rumor_arena_free(&arena);
    }
    return NULL;
}
