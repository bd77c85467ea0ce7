/* The outcomes of meetings, kept for workers that come too late for them. */
#include <stdlib.h>
#include <string.h>

#include "coordinator/jobs/meetings.h"

enum {
    MOST_RECENT = 256,
    MOST_RECENT_BYTES = 4 << 20,
    /* A worker sends all lasting ones in one request. Large ones leave room for later small ones.
     */
    MOST_LASTING_BYTES = 10 << 20,
    SMALL_BYTES = 64 << 10,
    ROOM_FOR_SMALL_BYTES = 4 << 20,
};

struct record *rumor_records_make(rumor_cluster *cluster, const Rumor__V1__Outcome *outcome)
{
    struct record *record = rumor_jobs_checked(cluster, calloc(1, sizeof *record));
    if (!record) {
        return NULL;
    }
    record->outcome = rumor_jobs_checked(cluster, rumor_message_copy(&record->arena, outcome));
    if (!record->outcome) {
        record->holders = 1;
        rumor_records_release(record);
        return NULL;
    }
    record->bytes = rumor__v1__outcome__get_packed_size(outcome);
    cluster->meetings->last_number = RUMOR_MAX(cluster->meetings->last_number, outcome->number);
    return record;
}

void rumor_records_release(struct record *record)
{
    if (record && --record->holders == 0) {
        rumor_arena_free(&record->arena);
        free(record);
    }
}

static void drop_oldest(struct record_list *list)
{
    struct record *oldest = TAILQ_LAST(&list->queue, record_queue);
    TAILQ_REMOVE(&list->queue, oldest, link);
    list->count--;
    list->bytes -= oldest->bytes;
    rumor_records_release(oldest);
}

static bool has_room(const struct record_list *lasting, size_t bytes)
{
    size_t reserved_bytes = bytes > SMALL_BYTES ? ROOM_FOR_SMALL_BYTES : 0;
    return lasting->count < MOST_LASTING &&
           lasting->bytes + bytes + reserved_bytes <= MOST_LASTING_BYTES;
}

void rumor_records_keep(struct meetings *meetings, struct record *record)
{
    Rumor__V1__Outcome *outcome = record->outcome;
    outcome->is_lasting = outcome->is_lasting && has_room(&meetings->lasting, record->bytes);
    struct record_list *recent = &meetings->recent;
    while (recent->count >= MOST_RECENT || recent->bytes > MOST_RECENT_BYTES) {
        drop_oldest(recent);
    }
    struct record_list *list = outcome->is_lasting ? &meetings->lasting : recent;
    record->holders++;
    TAILQ_INSERT_HEAD(&list->queue, record, link);
    list->count++;
    list->bytes += record->bytes;
}

static bool is_same_call(const Rumor__V1__Occasion *one, const Rumor__V1__Occasion *other)
{
    return one->at->stage == other->at->stage && one->at->moment == other->at->moment &&
           one->ordinal == other->ordinal && one->follows == other->follows &&
           one->needs_all == other->needs_all && strcmp(one->name, other->name) == 0 &&
           rumor_occasions_share_ranks(one, other);
}

static struct record *find_in(const struct record_list *list, const Rumor__V1__Occasion *occasion,
                              bool in_any_step)
{
    struct record *record;
    TAILQ_FOREACH(record, &list->queue, link)
    {
        const Rumor__V1__Occasion *known = record->outcome->occasion;
        if ((in_any_step || known->at->step == occasion->at->step) &&
            is_same_call(known, occasion)) {
            return record;
        }
    }
    return NULL;
}

static struct record *find(const struct meetings *meetings, const Rumor__V1__Occasion *occasion)
{
    struct record *lasting =
        is_before_training(occasion) ? find_in(&meetings->lasting, occasion, false) : NULL;
    return lasting ? lasting : find_in(&meetings->recent, occasion, false);
}

void rumor_records_recall(rumor_cluster *cluster, const Rumor__V1__Outcome *outcome)
{
    const struct record *known = find(cluster->meetings, outcome->occasion);
    struct record *record = known && known->outcome->number >= outcome->number
                                ? NULL
                                : rumor_records_make(cluster, outcome);
    if (record) {
        rumor_records_keep(cluster->meetings, record);
    }
}

struct record *rumor_records_missed(const struct meetings *meetings, const struct caller *caller)
{
    const Rumor__V1__Occasion *occasion = caller->occasion;
    struct record *record = occasion->needs_all ? NULL : find(meetings, occasion);
    if (!record) {
        return NULL;
    }
    /* A step that is taken again gets meetings of its own. */
    const Rumor__V1__Outcome *outcome = record->outcome;
    for (size_t i = 0; i < outcome->n_present; i++) {
        if (outcome->present[i]->caller == caller->number &&
            outcome->present[i]->serial != caller->serial) {
            return NULL;
        }
    }
    return record;
}

struct record *rumor_records_alike(const struct meetings *meetings,
                                   const Rumor__V1__Occasion *occasion)
{
    return find_in(&meetings->recent, occasion, true);
}

const Rumor__V1__Outcome *rumor_records_numbered(const struct meetings *meetings, uint32_t number)
{
    const struct record_list *lists[] = {&meetings->recent, &meetings->lasting};
    for (size_t i = 0; i < RUMOR_COUNT(lists); i++) {
        const struct record *record;
        TAILQ_FOREACH(record, &lists[i]->queue, link)
        {
            if (record->outcome->number == number) {
                return record->outcome;
            }
        }
    }
    return NULL;
}

void rumor_records_clear(struct meetings *meetings)
{
    while (meetings->recent.count > 0) {
        drop_oldest(&meetings->recent);
    }
    while (meetings->lasting.count > 0) {
        drop_oldest(&meetings->lasting);
    }
}
