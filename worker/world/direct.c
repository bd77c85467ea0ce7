/* Large meetings. The data goes over a link of their own, and all then meet again to say whether it
 * has come. If anyone lacks some, those who are left move it again. */
#include <string.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/reach_map.h"
#include "worker/transport/tcp/address.h"
#include "worker/world/internal.h"

enum { SLICE_MS = 100, MOST_FRUITLESS_TRIES = 3, HEARING_MS = 2000 };
/* A part is a note (see peers.c), which begins with one of these. */
enum { HAS_ALL = '+', LACKS_SOME = '-' };

static void notice_change(void *context)
{
    rumor_world *world = context;
    pthread_mutex_lock(&world->mutex);
    pthread_cond_broadcast(&world->changed);
    pthread_mutex_unlock(&world->mutex);
}

/* The link's own timeout bounds this. */
static rumor_link_state await_link(rumor_world *world)
{
    rumor_link_state state;
    pthread_mutex_lock(&world->mutex);
    rumor_link_get_state(world->link, &state);
    while (state.phase == RUMOR_LINK_RESETTING || state.phase == RUMOR_LINK_OPENING) {
        rumor_cond_wait_until(&world->changed, &world->mutex, rumor_now_ms() + SLICE_MS);
        rumor_link_get_state(world->link, &state);
    }
    pthread_mutex_unlock(&world->mutex);
    return state;
}

/* The link then no longer touches any buffer. */
static rumor_link_state reset_link(rumor_world *world, uint32_t number)
{
    rumor_link_reset(world->link, number);
    return await_link(world);
}

static rumor_status make_link(rumor_world *world, rumor_error *err)
{
    const rumor_contact *contact = &world->contact;
    if (rumor_address_names_port(contact->advertise)) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "RUMOR_ADVERTISE names one port; give it a host alone, and RUMOR_PORTS "
                          "a range");
    }
    rumor_link_options options = {.rank = world->rank,
                                  .machine = contact->machine,
                                  .advertise = contact->advertise,
                                  .secret = contact->secret.data,
                                  .secret_size = contact->secret.len,
                                  .timeout_ms = contact->lease_ms * 3 / 2,
                                  .changed = notice_change,
                                  .context = world};
    RUMOR_TRY(rumor_device_open("cpu", &options.device, err));
    return rumor_link_create(&options, &world->link, err);
}

/* The others must time out too, to learn whom they cannot reach, before this one hangs up. */
static void await_other_timeouts(rumor_world *world)
{
    int64_t until_ms = rumor_now_ms() + RUMOR_MIN(HEARING_MS, world->contact.lease_ms / 2);
    pthread_mutex_lock(&world->mutex);
    while (rumor_cond_wait_until(&world->changed, &world->mutex, until_ms)) {
    }
    pthread_mutex_unlock(&world->mutex);
}

static rumor_status open_link(rumor_visit *visit, const Rumor__V1__Outcome *outcome,
                              rumor_error *err)
{
    rumor_world *world = visit->world;
    Rumor__V1__Assignment assignment = RUMOR__V1__ASSIGNMENT__INIT;
    assignment.epoch = outcome->number;
    assignment.forces_tls = world->contact.forces_tls;
    if (!rumor_visit_list_peers(visit, outcome, &assignment)) {
        return rumor_fail_memory(err, "the list of peers");
    }
    reset_link(world, outcome->number);
    RUMOR_TRY(rumor_link_open(world->link, &assignment, err));
    rumor_link_state state = await_link(world);
    if (rumor_world_note_unreached(world, &assignment, &state.unreached)) {
        await_other_timeouts(world);
        return rumor_fail(err, RUMOR_UNAVAILABLE,
                          "two workers cannot connect; " RUMOR_CUT_REMEDY ": %s",
                          state.failure.message);
    }
    return state.phase == RUMOR_LINK_UP
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_UNAVAILABLE, "%s", state.failure.message);
}

static rumor_status await_transfers(rumor_visit *visit, rumor_ticket ticket, rumor_error *err)
{
    rumor_world *world = visit->world;
    uint64_t moved_bytes = 0;
    int64_t moved_ms = rumor_now_ms();
    int32_t pending = RUMOR_NO_RANK;
    rumor_status status;
    while ((status = rumor_link_wait(world->link, ticket, SLICE_MS, &pending)) == RUMOR_TIMEOUT) {
        RUMOR_TRY(rumor_visit_may_go_on(visit, err));
        uint64_t bytes = rumor_link_moved_bytes(world->link, ticket);
        moved_ms = bytes != moved_bytes ? rumor_now_ms() : moved_ms;
        moved_bytes = bytes;
        if (rumor_now_ms() - moved_ms > 2 * world->contact.lease_ms) {
            return rumor_fail(err, RUMOR_UNAVAILABLE, "nothing moves to or from rank %d", pending);
        }
    }
    return status == RUMOR_OK
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_UNAVAILABLE, "%s", await_link(world).failure.message);
}

static size_t place_of(const Rumor__V1__Outcome *outcome, uint32_t rank)
{
    size_t place = 0;
    while (place < outcome->n_present && outcome->present[place]->rank != rank) {
        place++;
    }
    return place;
}

/* What is received for the ranks of the first outcome, among which all later ones' are. */
typedef struct {
    const Rumor__V1__Outcome *first;
    void **parts;
} inbox;

static rumor_status make_room(rumor_visit *visit, inbox *in, rumor_error *err)
{
    const rumor_meeting *meeting = visit->meeting;
    uint32_t own = visit->world->rank;
    in->parts = RUMOR_NEW(&visit->arena, void *, in->first->n_present + 1);
    if (!in->parts) {
        return rumor_fail_memory(err, "a meeting's data");
    }
    for (size_t i = 0; rumor_visit_is_in(visit, in->first) && i < in->first->n_present; i++) {
        size_t offset = 0;
        uint32_t rank = in->first->present[i]->rank;
        if (!rumor_part_find(meeting, rank, own, &offset)) {
            continue;
        }
        in->parts[i] = rumor_arena_alloc(&visit->arena, 1, rumor_part_bytes(meeting));
        if (!in->parts[i]) {
            return rumor_fail_memory(err, "a meeting's data");
        }
        if (rank == own) {
            memcpy(in->parts[i], (const char *)meeting->data + offset, rumor_part_bytes(meeting));
        }
    }
    return RUMOR_OK;
}

static rumor_status move_data(rumor_visit *visit, const inbox *in,
                              const Rumor__V1__Outcome *outcome, rumor_error *err)
{
    rumor_world *world = visit->world;
    const rumor_meeting *meeting = visit->meeting;
    rumor_transfer *transfers = RUMOR_NEW(&visit->arena, rumor_transfer, 2 * outcome->n_present);
    if (!transfers) {
        return rumor_fail_memory(err, "a meeting's transfers");
    }
    size_t count = 0;
    size_t bytes = rumor_part_bytes(meeting);
    for (size_t i = 0; i < outcome->n_present; i++) {
        uint32_t peer = outcome->present[i]->rank;
        void *room = in->parts[place_of(in->first, peer)];
        size_t offset = 0;
        if (peer != world->rank && rumor_part_find(meeting, world->rank, peer, &offset)) {
            transfers[count++] =
                (rumor_transfer){peer, true, true, (char *)meeting->data + offset, bytes};
        }
        if (peer != world->rank && room) {
            transfers[count++] = (rumor_transfer){peer, false, true, room, bytes};
        }
    }
    RUMOR_TRY(open_link(visit, outcome, err));
    rumor_ticket ticket = 0;
    rumor_status status = count == 0 ? RUMOR_OK
                                     : rumor_link_post(world->link, outcome->number, transfers,
                                                       count, NULL, &ticket, err);
    if (status == RUMOR_INTERRUPTED) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "%s", await_link(world).failure.message);
    }
    return status == RUMOR_OK ? await_transfers(visit, ticket, err) : status;
}

/* NULL when all have their data. */
static const Rumor__V1__Attendance *find_lacking(const Rumor__V1__Outcome *outcome)
{
    for (size_t i = 0; i < outcome->n_present; i++) {
        const ProtobufCBinaryData *part = &outcome->present[i]->part;
        if (part->len == 0 || part->data[0] != HAS_ALL) {
            return outcome->present[i];
        }
    }
    return NULL;
}

static rumor_status attend_with_note(rumor_visit *visit, char mark, Rumor__V1__Outcome **outcome,
                                     rumor_error *err)
{
    char *note = rumor_visit_write_note(visit, mark, visit->world->address);
    return note ? rumor_visit_attend(visit, note, strlen(note), outcome, err)
                : rumor_fail_memory(err, "a meeting's note");
}

static rumor_status repeat_until_moved(rumor_visit *visit, const inbox *in,
                                       Rumor__V1__Outcome **outcome, rumor_error *err)
{
    uint32_t fruitless = 0;
    rumor_error problem = {0};
    for (const Rumor__V1__Attendance *lacking;
         rumor_visit_is_in(visit, *outcome) && (lacking = find_lacking(*outcome));) {
        if (fruitless == MOST_FRUITLESS_TRIES) {
            return rumor_fail(err, RUMOR_UNAVAILABLE, "%s: its data does not reach rank %u%s%s",
                              visit->occasion.name, lacking->rank, *problem.message ? ": " : "",
                              problem.message);
        }
        rumor_status status = move_data(visit, in, *outcome, &problem);
        if (status != RUMOR_OK) {
            reset_link(visit->world, 0);
        }
        if (status != RUMOR_OK && status != RUMOR_UNAVAILABLE) {
            return rumor_fail(err, status, "%s", problem.message);
        }
        size_t present = (*outcome)->n_present;
        visit->occasion.follows = (*outcome)->number;
        RUMOR_TRY(attend_with_note(visit, status == RUMOR_OK ? HAS_ALL : LACKS_SOME, outcome, err));
        fruitless = (*outcome)->n_present == present ? fruitless + 1 : 0;
    }
    return RUMOR_OK;
}

rumor_status rumor_visit_directly(rumor_visit *visit, Rumor__V1__Outcome **outcome, void ***parts,
                                  rumor_error *err)
{
    rumor_world *world = visit->world;
    rumor_status status = world->link ? RUMOR_OK : make_link(world, err);
    if (status != RUMOR_OK) {
        return rumor_fail_within(err, status, "%s needs a second port", visit->occasion.name);
    }
    rumor_link_state state = reset_link(world, 0);
    memcpy(world->address, state.address, sizeof world->address);
    RUMOR_TRY(attend_with_note(visit, LACKS_SOME, outcome, err));
    inbox in = {.first = *outcome};
    RUMOR_TRY(make_room(visit, &in, err));
    RUMOR_TRY(repeat_until_moved(visit, &in, outcome, err));
    *parts = RUMOR_NEW(&visit->arena, void *, (*outcome)->n_present + 1);
    if (!*parts) {
        return rumor_fail_memory(err, "a meeting's data");
    }
    for (size_t i = 0; rumor_visit_is_in(visit, *outcome) && i < (*outcome)->n_present; i++) {
        (*parts)[i] = in.parts[place_of(in.first, (*outcome)->present[i]->rank)];
    }
    return RUMOR_OK;
}
