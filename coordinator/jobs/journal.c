/* Collects what must be stored, told and woken, until the caller takes it. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/state.h"

void *rumor_jobs_checked(rumor_cluster *cluster, void *memory)
{
    cluster->out_of_memory |= memory == NULL;
    return memory;
}

static bool grow_set(struct rank_set *set, uint32_t from, uint32_t to)
{
    uint32_t *ranks = reallocarray(set->ranks, to, sizeof *ranks);
    if (!ranks) {
        return false;
    }
    set->ranks = ranks;
    bool *has = reallocarray(set->has, to, sizeof *has);
    if (!has) {
        return false;
    }
    set->has = has;
    memset(has + from, 0, (to - from) * sizeof *has);
    return true;
}

bool rumor_journal_reserve(rumor_cluster *cluster, uint32_t ranks)
{
    struct journal *journal = &cluster->journal;
    return grow_set(&journal->members, cluster->capacity, ranks) &&
           grow_set(&journal->shards, cluster->capacity, ranks) &&
           grow_set(&journal->woken, cluster->capacity, ranks);
}

void rumor_journal_free(struct journal *journal)
{
    struct rank_set *sets[] = {&journal->members, &journal->shards, &journal->woken};
    for (size_t i = 0; i < RUMOR_COUNT(sets); i++) {
        free(sets[i]->ranks);
        free(sets[i]->has);
    }
    free(journal->events);
    rumor_arena_free(&journal->arena);
}

void rumor_rank_set_add(struct rank_set *set, uint32_t rank)
{
    if (!set->has[rank]) {
        set->has[rank] = true;
        set->ranks[set->count++] = rank;
    }
}

static void clear_set(struct rank_set *set)
{
    while (set->count > 0) {
        set->has[set->ranks[--set->count]] = false;
    }
}

void rumor_journal_save(rumor_cluster *cluster, const struct member *member)
{
    rumor_rank_set_add(&cluster->journal.members, member->record.rank);
}

void rumor_journal_wake_all(rumor_cluster *cluster)
{
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        if (is_present(cluster->members[rank])) {
            rumor_rank_set_add(&cluster->journal.woken, rank);
        }
    }
}

static Rumor__V1__Event *append_event(struct journal *journal)
{
    if (journal->event_count == journal->event_capacity) {
        size_t capacity = 2 * journal->event_capacity + 8;
        Rumor__V1__Event **events = reallocarray(journal->events, capacity, sizeof(void *));
        if (!events) {
            return NULL;
        }
        journal->events = events;
        journal->event_capacity = capacity;
    }
    Rumor__V1__Event *event = rumor_message_new(&journal->arena, &rumor__v1__event__descriptor);
    if (event) {
        journal->events[journal->event_count++] = event;
    }
    return event;
}

void rumor_journal_event(rumor_cluster *cluster, const char *kind, uint32_t rank, uint32_t other,
                         const char *format, ...)
{
    rumor_arena *arena = &cluster->journal.arena;
    Rumor__V1__Event *event = rumor_jobs_checked(cluster, append_event(&cluster->journal));
    uint32_t *ranks = JOBS_NEW(cluster, arena, uint32_t, 2);
    if (!event || !ranks) {
        return;
    }
    char text[2 * REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    rumor_wording_vformat(text, sizeof text, format, arguments);
    va_end(arguments);

    event->id = ++cluster->record.last_event;
    event->epoch = cluster->record.epoch;
    event->kind = rumor_jobs_checked(cluster, rumor_arena_strdup(arena, kind));
    event->message = rumor_jobs_checked(cluster, rumor_arena_strdup(arena, text));
    ranks[0] = RUMOR_MIN(rank, other);
    ranks[1] = RUMOR_MAX(rank, other);
    event->ranks = ranks;
    event->n_ranks = (size_t)(rank != NO_RANK) + (other != NO_RANK);
    cluster->journal.cluster = true;
}

static void *copy_out(rumor_cluster *cluster, rumor_arena *arena, const void *message)
{
    return rumor_jobs_checked(cluster, rumor_message_copy(arena, message));
}

static void *list_out(rumor_cluster *cluster, rumor_arena *arena, size_t count)
{
    return count ? JOBS_NEW(cluster, arena, void *, count) : NULL;
}

static void take_records(rumor_cluster *cluster, rumor_arena *arena, rumor_cluster_records *out)
{
    const struct journal *journal = &cluster->journal;
    out->cluster = journal->cluster ? copy_out(cluster, arena, &cluster->record) : NULL;
    out->epoch = journal->epoch ? copy_out(cluster, arena, cluster->epoch.record) : NULL;

    out->member_count = journal->members.count;
    out->members = list_out(cluster, arena, out->member_count);
    for (size_t i = 0; out->members && i < out->member_count; i++) {
        Rumor__V1__MemberRecord vacant = RUMOR__V1__MEMBER_RECORD__INIT;
        vacant.rank = journal->members.ranks[i];
        const struct member *member = cluster->members[vacant.rank];
        out->members[i] = copy_out(cluster, arena, member ? &member->record : &vacant);
    }

    out->layout_count = journal->shards.count;
    out->layouts = list_out(cluster, arena, out->layout_count);
    for (size_t i = 0; out->layouts && i < out->layout_count; i++) {
        out->layouts[i] = copy_out(cluster, arena, cluster->layouts[journal->shards.ranks[i]]);
    }
}

void rumor_journal_take(rumor_cluster *cluster, rumor_arena *arena, rumor_cluster_changes *changes)
{
    struct journal *journal = &cluster->journal;
    take_records(cluster, arena, &changes->records);

    changes->event_count = journal->event_count;
    changes->events = list_out(cluster, arena, changes->event_count);
    for (size_t i = 0; changes->events && i < changes->event_count; i++) {
        changes->events[i] = copy_out(cluster, arena, journal->events[i]);
    }

    changes->woken_count = journal->woken.count;
    if (changes->woken_count > 0) {
        changes->woken = JOBS_NEW(cluster, arena, uint32_t, changes->woken_count);
    }
    if (changes->woken) {
        memcpy(changes->woken, journal->woken.ranks, changes->woken_count * sizeof(uint32_t));
    }

    journal->cluster = false;
    journal->epoch = false;
    journal->event_count = 0;
    rumor_arena_free(&journal->arena);
    clear_set(&journal->members);
    clear_set(&journal->shards);
    clear_set(&journal->woken);
}
