/* rumor_world_meet: naming a call so that it pairs with the right ones, and handing out its data.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/clock.h"
#include "common/sized.h"
#include "common/utf8.h"
#include "worker/control/meter.h"
#include "worker/world/internal.h"

enum {
    MOST_NAME_BYTES = 160,
    /* Up to this, data goes through the coordinator. Only that can be kept for later workers, so
     * more does before the first step. */
    RELAYED_BYTES = 16 << 10,
    EARLY_RELAYED_BYTES = 64 << 10,
    EARLY_SOURCE_BYTES = 1 << 20,
    TIMEOUT_SECONDS = 1800,
};

typedef struct {
    rumor_attendance attendance;
    rumor_arena arena;
} owned_attendance;

void rumor_meeting_init(rumor_meeting *meeting)
{
    *meeting = (rumor_meeting){.size = sizeof *meeting,
                               .name = "barrier",
                               .source = -1,
                               .target = -1,
                               .timeout_seconds = TIMEOUT_SECONDS};
}

static bool gives(const rumor_world *world, const rumor_meeting *meeting)
{
    return meeting->source < 0 || (uint32_t)meeting->source == world->rank;
}

static bool includes(const rumor_meeting *meeting, int32_t rank)
{
    bool is_included = rank < 0 || meeting->rank_count == 0;
    for (uint32_t i = 0; i < meeting->rank_count; i++) {
        is_included |= meeting->ranks[i] == (uint32_t)rank;
    }
    return is_included;
}

static rumor_status check(const rumor_world *world, const rumor_meeting *meeting, rumor_error *err)
{
    const char *name = meeting->name;
    if (!name || strlen(name) > MOST_NAME_BYTES || !rumor_utf8_is_valid(name, strlen(name))) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a meeting needs a name, in UTF-8 of at most %d bytes", MOST_NAME_BYTES);
    }
    bool ranks_fit = meeting->rank_count == 0 || meeting->ranks;
    for (uint32_t i = 1; ranks_fit && i < meeting->rank_count; i++) {
        ranks_fit = meeting->ranks[i - 1] < meeting->ranks[i];
    }
    if (!ranks_fit || !includes(meeting, (int32_t)world->rank) ||
        !includes(meeting, meeting->source) || !includes(meeting, meeting->target)) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "%s: its ranks must ascend, and include rank %u, the source and the target", name,
            world->rank);
    }
    if (meeting->owner_count && (!meeting->owners || meeting->bytes % meeting->owner_count != 0)) {
        return rumor_fail(err, RUMOR_INVALID, "%s: %zu bytes are no equal slices for %u owners",
                          name, meeting->bytes, meeting->owner_count);
    }
    if (meeting->bytes > 0 && !meeting->data && gives(world, meeting)) {
        return rumor_fail(err, RUMOR_INVALID, "%s: its data is at NULL", name);
    }
    return meeting->timeout_seconds > 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "%s: its timeout must be above 0", name);
}

/* With all else that must be the same on all ranks. */
static char *full_name(const rumor_meeting *meeting, rumor_arena *arena)
{
    char *name = (char *)meeting->name;
    if (meeting->source >= 0) {
        name = rumor_arena_printf(arena, "%s from rank %d", name, meeting->source);
    }
    if (name && meeting->target >= 0) {
        name = rumor_arena_printf(arena, "%s to rank %d", name, meeting->target);
    }
    if (name && meeting->owner_count > 0) {
        name = rumor_arena_printf(arena, "%s in %u slices", name, meeting->owner_count);
    }
    return name && meeting->bytes > 0
               ? rumor_arena_printf(arena, "%s (%zu bytes)", name, meeting->bytes)
               : name;
}

static rumor_status count_call(rumor_world *world, uint64_t hash, uint32_t *before,
                               rumor_error *err)
{
    size_t place = 0;
    while (place < world->count_count && world->counts[place].hash != hash) {
        place++;
    }
    if (place == world->count_count) {
        rumor_call_count *longer = reallocarray(world->counts, place + 1, sizeof *longer);
        if (!longer) {
            return rumor_fail_memory(err, "the count of meetings");
        }
        world->counts = longer;
        world->counts[world->count_count++] = (rumor_call_count){.hash = hash};
    }
    *before = world->counts[place].count++;
    return RUMOR_OK;
}

static rumor_status describe(rumor_visit *visit, rumor_error *err)
{
    const rumor_meeting *meeting = visit->meeting;
    Rumor__V1__Occasion *occasion = &visit->occasion;
    occasion->name = full_name(meeting, &visit->arena);
    if (!occasion->name) {
        return rumor_fail_memory(err, "a meeting's name");
    }
    occasion->ranks = (uint32_t *)meeting->ranks;
    occasion->n_ranks = meeting->rank_count;
    occasion->needs_all = meeting->needs_all != 0;
    if (meeting->source >= 0) {
        occasion->has_source_case = RUMOR__V1__OCCASION__HAS_SOURCE_SOURCE;
        occasion->source = (uint32_t)meeting->source;
    }
    if (meeting->needs_all) {
        return RUMOR_OK;
    }
    uint64_t ranks = XXH3_64bits(meeting->ranks, meeting->rank_count * sizeof *meeting->ranks);
    RUMOR_TRY(count_call(visit->world, ranks, &occasion->index, err));
    return count_call(visit->world,
                      XXH3_64bits_withSeed(occasion->name, strlen(occasion->name), ranks),
                      &occasion->ordinal, err);
}

static bool is_relayed(const rumor_visit *visit)
{
    const rumor_meeting *meeting = visit->meeting;
    if (visit->occasion.at->stage >= STAGE(TRAINING) || meeting->needs_all) {
        return meeting->bytes <= RELAYED_BYTES;
    }
    return meeting->bytes <= (meeting->source >= 0 ? EARLY_SOURCE_BYTES : EARLY_RELAYED_BYTES);
}

static ProtobufCBinaryData own_part(const rumor_visit *visit)
{
    const rumor_meeting *meeting = visit->meeting;
    return (ProtobufCBinaryData){gives(visit->world, meeting) ? meeting->bytes : 0,
                                 (uint8_t *)meeting->data};
}

static rumor_status stay_alone(rumor_visit *visit, Rumor__V1__Outcome **outcome, rumor_error *err)
{
    Rumor__V1__Attendance own = RUMOR__V1__ATTENDANCE__INIT;
    own.rank = visit->world->rank;
    own.part = own_part(visit);
    Rumor__V1__Attendance *present = &own;
    Rumor__V1__Outcome alone = RUMOR__V1__OUTCOME__INIT;
    alone.present = &present;
    alone.n_present = 1;
    *outcome = rumor_message_copy(&visit->arena, &alone);
    return *outcome ? RUMOR_OK : rumor_fail_memory(err, "a meeting's data");
}

/* Each part gets memory of its own, which is aligned for any type. */
static rumor_status unpack(rumor_visit *visit, const Rumor__V1__Outcome *outcome, void ***parts,
                           rumor_error *err)
{
    const rumor_meeting *meeting = visit->meeting;
    size_t bytes = rumor_part_bytes(meeting);
    *parts = RUMOR_NEW(&visit->arena, void *, outcome->n_present + 1);
    for (size_t i = 0; *parts && bytes > 0 && i < outcome->n_present; i++) {
        const Rumor__V1__Attendance *one = outcome->present[i];
        size_t offset = 0;
        if (!rumor_part_find(meeting, one->rank, visit->world->rank, &offset)) {
            continue;
        }
        if (one->part.len != meeting->bytes) {
            return rumor_fail(err, RUMOR_INTERNAL, "%s: rank %u gave %zu bytes",
                              visit->occasion.name, one->rank, one->part.len);
        }
        (*parts)[i] = rumor_arena_alloc(&visit->arena, 1, bytes);
        if (!(*parts)[i]) {
            return rumor_fail_memory(err, "a meeting's data");
        }
        memcpy((*parts)[i], one->part.data + offset, bytes);
    }
    return *parts ? RUMOR_OK : rumor_fail_memory(err, "a meeting's data");
}

static rumor_status meet_others(rumor_visit *visit, Rumor__V1__Outcome **outcome, void ***parts,
                                rumor_error *err)
{
    if (!is_relayed(visit)) {
        return rumor_visit_directly(visit, outcome, parts, err);
    }
    ProtobufCBinaryData part = own_part(visit);
    RUMOR_TRY(rumor_visit_attend(visit, part.data, part.len, outcome, err));
    return unpack(visit, *outcome, parts, err);
}

/* It stops the stall clock, and `auto` does not take the wait for a slow step. */
static rumor_status meet_in_library(rumor_visit *visit, Rumor__V1__Outcome **outcome, void ***parts,
                                    rumor_error *err)
{
    rumor_world *world = visit->world;
    if (world->control) {
        rumor_control_set_in_library(world->control, true);
    }
    rumor_status status = meet_others(visit, outcome, parts, err);
    if (world->control) {
        rumor_control_set_in_library(world->control, false);
        rumor_meter_add_wait(rumor_control_meter(world->control), RUMOR_NO_RANK,
                             rumor_now_seconds() - visit->since_seconds);
    }
    if (status == RUMOR_OK && !rumor_visit_is_in(visit, *outcome)) {
        pthread_mutex_lock(&world->mutex);
        world->at.is_unbroken = false;
        pthread_mutex_unlock(&world->mutex);
    }
    return status;
}

static rumor_status meet(rumor_visit *visit, rumor_attendance *attendance, rumor_error *err)
{
    rumor_world *world = visit->world;
    const rumor_meeting *meeting = visit->meeting;
    const Rumor__V1__Whereabouts *at = visit->occasion.at;
    bool is_alone = world->has_left || world->inside_since_seconds > 0;
    RUMOR_TRY(is_alone ? RUMOR_OK : describe(visit, err));
    /* A step that only warms up keeps nobody waiting, but needs a source's latest data to run. */
    is_alone |=
        at->is_warming_up && !meeting->needs_all && (gives(world, meeting) || !is_relayed(visit));
    Rumor__V1__Outcome *outcome = NULL;
    void **parts = NULL;
    if (is_alone) {
        RUMOR_TRY(stay_alone(visit, &outcome, err));
        RUMOR_TRY(unpack(visit, outcome, &parts, err));
    } else {
        RUMOR_TRY(meet_in_library(visit, &outcome, &parts, err));
    }
    uint32_t *ranks = RUMOR_NEW(&visit->arena, uint32_t, outcome->n_present + 1);
    if (!ranks) {
        return rumor_fail_memory(err, "a meeting's ranks");
    }
    for (size_t i = 0; i < outcome->n_present; i++) {
        ranks[i] = outcome->present[i]->rank;
    }
    *attendance = (rumor_attendance){.count = (uint32_t)outcome->n_present,
                                     .was_missed = !rumor_visit_is_in(visit, outcome),
                                     .ranks = ranks,
                                     .parts = parts,
                                     .is_before_training = at->stage < STAGE(TRAINING),
                                     .is_warming_up = at->is_warming_up};
    return RUMOR_OK;
}

rumor_status rumor_world_meet(rumor_world *world, const rumor_meeting *meeting,
                              rumor_attendance **out, rumor_error *err)
{
    *out = NULL;
    if (world->pid != getpid()) {
        return rumor_fail(err, RUMOR_PRECONDITION,
                          "a forked process cannot use its parent's world");
    }
    rumor_meeting known;
    rumor_meeting_init(&known);
    RUMOR_TRY(rumor_sized_read(&known, sizeof known, meeting, "rumor_meeting", err));
    RUMOR_TRY(check(world, &known, err));
    owned_attendance *owned = calloc(1, sizeof *owned);
    if (!owned) {
        return rumor_fail_memory(err, "a meeting");
    }
    Rumor__V1__Whereabouts at = world->at;
    rumor_visit visit = {.world = world,
                         .meeting = &known,
                         .occasion = RUMOR__V1__OCCASION__INIT,
                         .since_seconds = rumor_now_seconds()};
    visit.occasion.at = &at;
    rumor_error problem = {0};
    rumor_status status = meet(&visit, &owned->attendance, &problem);
    owned->arena = visit.arena;
    if (status != RUMOR_OK) {
        rumor_attendance_destroy(&owned->attendance);
        return rumor_fail(err, status, "%s", problem.message);
    }
    *out = &owned->attendance;
    return RUMOR_OK;
}

void rumor_attendance_destroy(rumor_attendance *attendance)
{
    owned_attendance *owned = (owned_attendance *)attendance;
    if (owned) {
        rumor_arena_free(&owned->arena);
    }
    free(owned);
}
