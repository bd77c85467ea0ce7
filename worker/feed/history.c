#include "worker/feed/history.h"

#include <stdlib.h>

#include "common/macros.h"

static void forget_oldest(rumor_history *self)
{
    rumor_past_change *past = self->oldest;
    self->since = RUMOR_MAX(self->since, past->stamp);
    self->oldest = past->newer;
    free(past);
}

static void forget_all(rumor_history *self)
{
    while (self->oldest) {
        forget_oldest(self);
    }
    self->since = rumor_change_stamp(self->kit);
    self->next_offset = 0;
}

void rumor_history_restart(rumor_history *history, size_t bytes)
{
    forget_all(history);
    if (bytes != history->ring_bytes) {
        history->kit->device->ops->release_pinned(history->kit->device, history->ring);
        history->ring = NULL;
        history->ring_bytes = bytes;
    }
}

static size_t offset_of_oldest(const rumor_history *self)
{
    return (size_t)((const char *)self->oldest->change.box - self->ring);
}

/* NULL if it has no room. */
static char *make_room(rumor_history *self, size_t bytes)
{
    rumor_device *device = self->kit->device;
    if (bytes > self->ring_bytes ||
        (!self->ring && device->ops->allocate_pinned(device, self->ring_bytes, (void **)&self->ring,
                                                     NULL) != RUMOR_OK)) {
        return NULL;
    }
    if (self->next_offset + bytes > self->ring_bytes) {
        while (self->oldest && offset_of_oldest(self) >= self->next_offset) {
            forget_oldest(self);
        }
        self->next_offset = 0;
    }
    size_t offset = self->next_offset;
    self->next_offset += bytes;
    while (self->oldest && offset_of_oldest(self) >= offset &&
           offset_of_oldest(self) < self->next_offset) {
        forget_oldest(self);
    }
    return self->ring + offset;
}

rumor_status rumor_history_add(rumor_history *history, const rumor_change *change, void *stream,
                               rumor_error *err)
{
    if (change->range.count == 0) {
        return RUMOR_OK;
    }
    char *room = make_room(history, rumor_record_padded(rumor_change_bytes(history->kit, change)));
    rumor_past_change *past = room ? calloc(1, sizeof *past) : NULL;
    if (!past) {
        forget_all(history);
        return RUMOR_OK;
    }
    past->stamp = rumor_change_stamp(history->kit);
    *(history->oldest ? &history->newest->newer : &history->oldest) = past;
    history->newest = past;
    return rumor_change_copy(history->kit, change, room, &past->change, stream, err);
}
