/* A table of notes by name, in which a note gives way only to one of a higher number. So tables
 * that are given the same notes end alike, in whatever order and however often those come. */
#ifndef RUMOR_COMMON_NOTES_H
#define RUMOR_COMMON_NOTES_H

#include <rumor/v1/worker.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

enum {
    RUMOR_MOST_NOTES = 4096,
    RUMOR_MOST_NOTE_NAME_BYTES = 255,
    RUMOR_MOST_NOTE_BYTES = 64 << 10,
    RUMOR_MOST_TABLE_BYTES = 1 << 20, /* of names and values */
};

/* Zero is an empty table. It owns its notes, of which the last to be stored is last. */
typedef struct {
    Rumor__V1__Note **all;
    size_t count;
    size_t bytes;
} rumor_notes;

/* Its name and its size. */
rumor_status rumor_note_check(const Rumor__V1__Note *note, rumor_error *err);

void rumor_notes_free(rumor_notes *notes);
/* NULL when there is none. */
Rumor__V1__Note *rumor_notes_find(const rumor_notes *notes, const char *name);
/* Whether the table has no note of that name and of so high a number. */
bool rumor_notes_lack(const rumor_notes *notes, const Rumor__V1__Note *note);
/* Store a copy if the table lacks it. A failure changes nothing. */
rumor_status rumor_notes_put(rumor_notes *notes, const Rumor__V1__Note *note, rumor_error *err);
void rumor_notes_remove(rumor_notes *notes, const char *name);
/* The notes from a place on, as a repeated field in `arena`. False when memory runs out. */
bool rumor_notes_copy_from(const rumor_notes *notes, size_t first, rumor_arena *arena,
                           Rumor__V1__Note ***copies);

#endif
