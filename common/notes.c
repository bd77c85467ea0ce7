#include "common/notes.h"

#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"

void rumor_notes_free(rumor_notes *notes)
{
    for (size_t i = 0; i < notes->count; i++) {
        free(notes->all[i]);
    }
    free(notes->all);
    *notes = (rumor_notes){0};
}

static size_t place_of(const rumor_notes *notes, const char *name)
{
    size_t place = 0;
    while (place < notes->count && strcmp(notes->all[place]->name, name) != 0) {
        place++;
    }
    return place;
}

Rumor__V1__Note *rumor_notes_find(const rumor_notes *notes, const char *name)
{
    size_t place = place_of(notes, name);
    return place < notes->count ? notes->all[place] : NULL;
}

bool rumor_notes_lack(const rumor_notes *notes, const Rumor__V1__Note *note)
{
    const Rumor__V1__Note *known = rumor_notes_find(notes, note->name);
    return !known || known->number < note->number;
}

static size_t bytes_of(const Rumor__V1__Note *note)
{
    return strlen(note->name) + note->value.len;
}

rumor_status rumor_note_check(const Rumor__V1__Note *note, rumor_error *err)
{
    size_t length = strlen(note->name);
    if (length == 0 || length > RUMOR_MOST_NOTE_NAME_BYTES ||
        !rumor_utf8_is_valid(note->name, length)) {
        return rumor_fail(err, RUMOR_INVALID, "a name must be UTF-8 of 1 to %d bytes",
                          RUMOR_MOST_NOTE_NAME_BYTES);
    }
    if (note->value.len > RUMOR_MOST_NOTE_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "'%s' has %zu bytes, and the job keeps at most %d",
                          note->name, note->value.len, RUMOR_MOST_NOTE_BYTES);
    }
    return RUMOR_OK;
}

/* In one block, with its name and its value. */
static Rumor__V1__Note *copy_of(const Rumor__V1__Note *note)
{
    Rumor__V1__Note *copy = malloc(sizeof *copy + bytes_of(note) + 1);
    if (!copy) {
        return NULL;
    }
    rumor__v1__note__init(copy);
    copy->number = note->number;
    copy->revision = note->revision;
    copy->name = (char *)(copy + 1);
    copy->value =
        (ProtobufCBinaryData){note->value.len, (uint8_t *)stpcpy(copy->name, note->name) + 1};
    if (note->value.len > 0) {
        memcpy(copy->value.data, note->value.data, note->value.len);
    }
    return copy;
}

rumor_status rumor_notes_put(rumor_notes *notes, const Rumor__V1__Note *note, rumor_error *err)
{
    RUMOR_TRY(rumor_note_check(note, err));
    if (!rumor_notes_lack(notes, note)) {
        return RUMOR_OK;
    }
    const Rumor__V1__Note *old = rumor_notes_find(notes, note->name);
    size_t count = notes->count + !old;
    size_t bytes = notes->bytes + bytes_of(note) - (old ? bytes_of(old) : 0);
    if (count > RUMOR_MOST_NOTES || bytes > RUMOR_MOST_TABLE_BYTES) {
        return rumor_fail(err, RUMOR_EXHAUSTED,
                          "no room for '%s': a job keeps at most %d names and %d bytes, so use "
                          "the same names again",
                          note->name, RUMOR_MOST_NOTES, RUMOR_MOST_TABLE_BYTES);
    }
    Rumor__V1__Note *copy = copy_of(note);
    Rumor__V1__Note **all = copy ? reallocarray(notes->all, count, sizeof(void *)) : NULL;
    if (!all) {
        free(copy);
        return rumor_fail_memory(err, "a note");
    }
    notes->all = all;
    rumor_notes_remove(notes, copy->name);
    all[count - 1] = copy;
    *notes = (rumor_notes){all, count, bytes};
    return RUMOR_OK;
}

void rumor_notes_remove(rumor_notes *notes, const char *name)
{
    size_t place = place_of(notes, name);
    if (place < notes->count) {
        notes->bytes -= bytes_of(notes->all[place]);
        free(notes->all[place]);
        notes->count--;
        memmove(notes->all + place, notes->all + place + 1,
                (notes->count - place) * sizeof(void *));
    }
}

bool rumor_notes_copy_from(const rumor_notes *notes, size_t first, rumor_arena *arena,
                           Rumor__V1__Note ***copies)
{
    *copies =
        first < notes->count ? RUMOR_NEW(arena, Rumor__V1__Note *, notes->count - first) : NULL;
    for (size_t i = first; i < notes->count; i++) {
        Rumor__V1__Note *copy = *copies ? rumor_message_copy(arena, notes->all[i]) : NULL;
        if (!copy) {
            return false;
        }
        (*copies)[i - first] = copy;
    }
    return true;
}
