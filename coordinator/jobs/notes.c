/* What one worker tells all through the coordinator: notes, and that the training is to stop. */
#include "coordinator/jobs/state.h"

static void show_in_record(rumor_cluster *cluster)
{
    cluster->record.notes = cluster->notes.all;
    cluster->record.n_notes = cluster->notes.count;
}

void rumor_noting_restore(rumor_cluster *cluster, const Rumor__V1__ClusterRecord *stored)
{
    for (size_t i = 0; i < stored->n_notes; i++) {
        cluster->out_of_memory |=
            rumor_notes_put(&cluster->notes, stored->notes[i], NULL) == RUMOR_NO_MEMORY;
    }
    show_in_record(cluster);
}

/* Its worker has checked the limits, so only one that lost a race for the last room is left out. */
static void store(rumor_cluster *cluster, Rumor__V1__Note note)
{
    if (!rumor_notes_lack(&cluster->notes, &note)) {
        return;
    }
    note.revision = cluster->record.notes_revision + 1;
    rumor_status status = rumor_notes_put(&cluster->notes, &note, NULL);
    cluster->out_of_memory |= status == RUMOR_NO_MEMORY;
    if (status == RUMOR_OK) {
        cluster->record.notes_revision++;
        show_in_record(cluster);
        cluster->journal.cluster = true;
        rumor_journal_wake_all(cluster);
    }
}

void rumor_noting_absorb(rumor_cluster *cluster, const struct member *member,
                         const Rumor__V1__Standing *standing)
{
    for (size_t i = 0; i < standing->n_notes; i++) {
        store(cluster, *standing->notes[i]);
    }
    if (standing->stops_training && !cluster->record.stops_training) {
        cluster->record.stops_training = true;
        rumor_journal_event(cluster, "stop", member->record.rank, NO_RANK,
                            "rank %u stops the training at step %u", member->record.rank,
                            member->progress.step);
        rumor_journal_wake_all(cluster);
    }
}

bool rumor_noting_direct(const rumor_cluster *cluster, const struct member *member,
                         rumor_arena *arena, Rumor__V1__Directive *directive)
{
    const rumor_notes *notes = &cluster->notes;
    directive->stops_training = cluster->record.stops_training;
    directive->notes_revision = cluster->record.notes_revision;
    /* A worker can be ahead of a database that was restored from a copy. */
    uint32_t known = member->standing.notes_revision;
    known = known > directive->notes_revision ? 0 : known;
    size_t first = notes->count;
    while (first > 0 && notes->all[first - 1]->revision > known) {
        first--;
    }
    directive->n_notes = notes->count - first;
    return rumor_notes_copy_from(notes, first, arena, &directive->notes);
}
