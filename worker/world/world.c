/* A world's life, and where its program is. */
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/thread.h"
#include "worker/world/internal.h"

#define MOMENT(name) RUMOR__V1__MOMENT__MOMENT_##name

enum { PARTING_TIMEOUT_MS = 2000 };

rumor_world *rumor_world_create(rumor_control *control, const rumor_worker_options *options,
                                rumor_world_serve *serve, rumor_worker *worker)
{
    rumor_world *world = calloc(1, sizeof *world);
    if (!world) {
        return NULL;
    }
    world->pid = getpid();
    world->rank = rumor_control_seat(control)->rank;
    world->should_stop = options->should_stop;
    world->context = options->context;
    world->serve = serve;
    world->worker = worker;
    world->control = control;
    world->lost_companion = RUMOR_NO_RANK;
    pthread_mutex_init(&world->mutex, NULL);
    rumor_cond_init(&world->changed);
    rumor__v1__whereabouts__init(&world->at);
    world->at.is_unbroken = !rumor_control_joined_late(control);
    return world;
}

static void destroy(rumor_world *world)
{
    rumor_client_destroy(world->client);
    rumor_client_destroy(world->presence_client);
    rumor_arena_free(&world->arena);
    rumor_arena_free(&world->identity_arena);
    rumor_arena_free(&world->lasting_arena);
    rumor_arena_free(&world->last_arena);
    free((void *)world->lasting);
    free(world->counts);
    pthread_cond_destroy(&world->changed);
    pthread_mutex_destroy(&world->mutex);
    free(world);
}

rumor_status rumor_world_start(rumor_world *world, rumor_error *err)
{
    if (world->was_opened) {
        return rumor_fail(err, RUMOR_PRECONDITION, "this worker's world has been opened already");
    }
    world->was_opened = true;
    const rumor_contact *contact = &world->contact;
    RUMOR_TRY(rumor_control_copy_contact(world->control, &world->arena, &world->contact, err));
    RUMOR_TRY(rumor_client_create(contact->coordinator, contact->token, &world->client, err));
    RUMOR_TRY(
        rumor_client_create(contact->coordinator, contact->token, &world->presence_client, err));
    if (getentropy(&world->caller, sizeof world->caller) != 0) {
        return rumor_fail(err, RUMOR_IO, "cannot get random bytes for a world: %m");
    }
    world->caller |= 1;
    RUMOR_TRY(
        rumor_thread_start(&world->thread, "rumor-world", rumor_world_keep_present, world, err));
    world->is_open = true;
    return RUMOR_OK;
}

void rumor_world_detach(rumor_world *world)
{
    if (!world) {
        return;
    }
    if (!world->is_open) {
        destroy(world);
        return;
    }
    pthread_mutex_lock(&world->mutex);
    world->identity = rumor_control_identity(world->control, &world->identity_arena);
    world->control = NULL;
    pthread_mutex_unlock(&world->mutex);
}

void rumor_world_close(rumor_world *world)
{
    if (!world || world->pid != getpid()) {
        return;
    }
    pthread_mutex_lock(&world->mutex);
    world->is_closing = true;
    pthread_cond_broadcast(&world->changed);
    pthread_mutex_unlock(&world->mutex);
    rumor_client_interrupt(world->presence_client);
    pthread_join(world->thread, NULL);

    /* If this is not heard, the others wait for a lease. */
    Rumor__V1__MeetRequest request = RUMOR__V1__MEET_REQUEST__INIT;
    Rumor__V1__MeetResponse *response = NULL;
    rumor_arena arena = {0};
    rumor_error problem;
    (void)rumor_world_ask(world, world->client, &request, PARTING_TIMEOUT_MS, &arena, &response,
                          &problem);
    rumor_arena_free(&arena);
    rumor_link_destroy(world->link);
    world->is_open = false;
    if (!world->control) {
        destroy(world);
    }
}

const char *rumor_world_host(const rumor_world *world)
{
    return world->contact.host;
}

int rumor_world_lost_companion(rumor_world *world)
{
    return atomic_load(&world->lost_companion);
}

static void go_to(rumor_world *world, Rumor__V1__Stage stage, uint32_t step,
                  Rumor__V1__Moment moment)
{
    world->at.stage = stage;
    world->at.step = step;
    world->at.moment = moment;
    world->count_count = 0;
}

static void begin_step(rumor_world *world, bool warms_up, rumor_world_step step)
{
    Rumor__V1__Whereabouts *at = &world->at;
    /* One loop has ended at this step, and another begins with it. */
    if (at->stage == STAGE(TRAINING) && at->moment == MOMENT(BEFORE_UPDATE) &&
        at->step == step.number && at->epoch == step.epoch) {
        return;
    }
    at->is_unbroken = at->is_unbroken && !warms_up &&
                      (at->stage != STAGE(TRAINING) || step.number == at->step + 1);
    at->is_warming_up = warms_up;
    at->epoch = step.epoch;
    at->in_lock_step = step.in_lock_step;
    at->needs_peers = step.needs_peers;
    go_to(world, STAGE(TRAINING), step.number, MOMENT(BEFORE_UPDATE));
}

static void move(rumor_world *world, rumor_world_event event, rumor_world_step step)
{
    Rumor__V1__Whereabouts *at = &world->at;
    switch (event) {
    case RUMOR_WORLD_CATCHES_UP:
        if (at->stage == STAGE(LOADING)) {
            go_to(world, STAGE(JOINED), 0, MOMENT(BEFORE_UPDATE));
        }
        break;
    case RUMOR_WORLD_ASKS_FOR_STEP:
        if (at->stage == STAGE(JOINED) || at->moment == MOMENT(AFTER_UPDATE)) {
            go_to(world, at->stage, at->step, MOMENT(STEP_OVER));
        }
        break;
    case RUMOR_WORLD_IS_READY:
        at->epoch = at->stage == STAGE(JOINED) ? step.epoch : at->epoch;
        break;
    case RUMOR_WORLD_BEGINS_STEP:
    case RUMOR_WORLD_WARMS_UP:
        begin_step(world, event == RUMOR_WORLD_WARMS_UP, step);
        break;
    case RUMOR_WORLD_UPDATES:
        go_to(world, at->stage, at->step, MOMENT(AFTER_UPDATE));
        break;
    case RUMOR_WORLD_GOES_AWAY:
        at->is_unbroken = false;
        break;
    case RUMOR_WORLD_FINISHES:
    case RUMOR_WORLD_HAS_FINISHED:
        at->is_warming_up = false;
        at->epoch = 0;
        go_to(world, event == RUMOR_WORLD_FINISHES ? STAGE(FINISHING) : STAGE(FINISHED), 0,
              MOMENT(BEFORE_UPDATE));
        break;
    case RUMOR_WORLD_HAS_LEFT:
        world->has_left = true;
        break;
    }
}

void rumor_world_follow(rumor_world *world, rumor_world_event event, rumor_world_step step)
{
    pthread_mutex_lock(&world->mutex);
    move(world, event, step);
    world->at.is_catching_up = event == RUMOR_WORLD_CATCHES_UP;
    bool is_inside = event == RUMOR_WORLD_CATCHES_UP || event == RUMOR_WORLD_UPDATES ||
                     event == RUMOR_WORLD_FINISHES;
    world->inside_since_seconds = is_inside ? rumor_now_seconds() : 0;
    /* Meetings go on without a worker that seems to be stuck, so that must not be believed long. */
    if (world->told_inside) {
        world->told_inside = false;
        world->has_news = true;
        pthread_cond_broadcast(&world->changed);
    }
    pthread_mutex_unlock(&world->mutex);
}
