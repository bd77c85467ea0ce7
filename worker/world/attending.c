/* Waiting at the coordinator for a meeting's outcome. */
#include <time.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/world/internal.h"

enum { PAUSE_MS = 50, LEAST_TIMEOUT_MS = 2000 };
/* A worker that is asked to stop still ends the step that the others are in. */
static const double STOP_GRACE_SECONDS = 1;

bool rumor_visit_is_in(const rumor_visit *visit, const Rumor__V1__Outcome *outcome)
{
    for (size_t i = 0; i < outcome->n_present; i++) {
        if (outcome->present[i]->caller == visit->world->caller) {
            return true;
        }
    }
    return false;
}

rumor_status rumor_visit_may_go_on(rumor_visit *visit, rumor_error *err)
{
    rumor_world *world = visit->world;
    bool is_in_job = world->control && visit->occasion.at->stage != STAGE(FINISHED);
    if (is_in_job && rumor_control_look(world->control).verdict != RUMOR_OK) {
        return rumor_control_explain(world->control, err);
    }
    bool stops = world->control ? rumor_control_should_stop(world->control)
                                : world->should_stop && world->should_stop(world->context);
    if (stops && rumor_now_seconds() - visit->since_seconds > STOP_GRACE_SECONDS) {
        return rumor_fail(err, RUMOR_CANCELLED, "stopped on request in %s", visit->occasion.name);
    }
    return RUMOR_OK;
}

typedef struct {
    bool is_known; /* the coordinator has the call */
    uint32_t failures;
    double answered_seconds;
    rumor_error obstacle;
} waiting;

static rumor_status note_silence(rumor_visit *visit, waiting *wait, rumor_error *err)
{
    const rumor_world *world = visit->world;
    rumor_status status = wait->obstacle.code;
    /* While the worker is in its job, the control thread judges a refusal, and joins again. */
    bool may_pass = status == RUMOR_UNAVAILABLE || status == RUMOR_TIMEOUT ||
                    (visit->occasion.at->stage != STAGE(FINISHED) && status != RUMOR_INVALID &&
                     status != RUMOR_NO_MEMORY);
    if (!may_pass) {
        return rumor_fail(err, status, "%s: %s", visit->occasion.name, wait->obstacle.message);
    }
    rumor_error_prefix(&wait->obstacle, "the coordinator at %s", world->contact.coordinator);
    double silent_seconds = rumor_now_seconds() - wait->answered_seconds;
    if (silent_seconds > world->contact.join_seconds) {
        return rumor_fail(err, RUMOR_TIMEOUT, "%s waited %.0f s for %s", visit->occasion.name,
                          silent_seconds, wait->obstacle.message);
    }
    wait->failures += status == RUMOR_TIMEOUT;
    nanosleep(&(struct timespec){.tv_nsec = PAUSE_MS * 1000000L}, NULL);
    return RUMOR_OK;
}

/* *outcome stays NULL unless it has come. */
static rumor_status ask(rumor_visit *visit, ProtobufCBinaryData part, waiting *wait,
                        Rumor__V1__Outcome **outcome, rumor_error *err)
{
    rumor_world *world = visit->world;
    Rumor__V1__MeetRequest request = RUMOR__V1__MEET_REQUEST__INIT;
    request.waits = true;
    if (!wait->is_known) {
        request.occasion = &visit->occasion;
        request.part = part;
    }
    /* On a slow link a part can outlast any fixed timeout. */
    int64_t timeout_ms =
        RUMOR_MAX(world->contact.lease_ms, LEAST_TIMEOUT_MS) * (wait->failures + 1);
    rumor_arena arena = {0};
    Rumor__V1__MeetResponse *response = NULL;
    rumor_status status = rumor_world_ask(world, world->client, &request, timeout_ms, &arena,
                                          &response, &wait->obstacle);
    if (status != RUMOR_OK) {
        status = note_silence(visit, wait, err);
    } else if (response->outcome) {
        *outcome = rumor_message_copy(&visit->arena, response->outcome);
        status = *outcome ? RUMOR_OK : rumor_fail_memory(err, "a meeting's outcome");
    } else {
        wait->is_known = response->has_call;
        wait->answered_seconds = rumor_now_seconds();
        rumor_error_set(&wait->obstacle, RUMOR_OK, "%s",
                        response->has_call ? response->awaited : "the coordinator");
        if (response->must_serve && world->control) {
            status = world->serve(world->worker, err);
            rumor_control_set_in_library(world->control, true);
        }
    }
    rumor_arena_free(&arena);
    return status;
}

static rumor_status await_outcome(rumor_visit *visit, ProtobufCBinaryData part,
                                  Rumor__V1__Outcome **outcome, rumor_error *err)
{
    double since_seconds = rumor_now_seconds();
    waiting wait = {.answered_seconds = since_seconds};
    for (;;) {
        RUMOR_TRY(ask(visit, part, &wait, outcome, err));
        if (*outcome) {
            return RUMOR_OK;
        }
        RUMOR_TRY(rumor_visit_may_go_on(visit, err));
        double waited_seconds = rumor_now_seconds() - since_seconds;
        if (waited_seconds > visit->meeting->timeout_seconds) {
            return rumor_fail(err, RUMOR_TIMEOUT, "%s waited %.0f s for %s", visit->occasion.name,
                              waited_seconds, wait.obstacle.message);
        }
    }
}

static void set_serial(rumor_world *world, uint32_t serial)
{
    pthread_mutex_lock(&world->mutex);
    world->serial = serial;
    pthread_mutex_unlock(&world->mutex);
}

rumor_status rumor_visit_attend(rumor_visit *visit, const void *part, size_t bytes,
                                Rumor__V1__Outcome **outcome, rumor_error *err)
{
    rumor_world *world = visit->world;
    *outcome = NULL;
    set_serial(world, ++world->last_serial);
    rumor_status status =
        await_outcome(visit, (ProtobufCBinaryData){bytes, (uint8_t *)part}, outcome, err);
    set_serial(world, 0);
    RUMOR_TRY(status);
    if (*(*outcome)->refusal) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s; all ranks must make the same calls in the same order, so decide "
                          "on one by the step's number alone",
                          (*outcome)->refusal);
    }
    if (!(*outcome)->occasion) {
        return rumor_fail(err, RUMOR_INTERNAL, "the coordinator's outcome is for no meeting");
    }
    return rumor_world_remember(world, *outcome, err);
}
