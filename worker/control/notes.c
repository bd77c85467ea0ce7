/* What this worker tells all through the coordinator, and what it is told: notes, and that the
 * training is to stop. A note without a revision is its own, and goes with every standing. */
#include "common/clock.h"
#include "worker/control/internal.h"

bool rumor_noting_list_own(const rumor_control *control, rumor_arena *arena,
                           Rumor__V1__Standing *standing)
{
    const rumor_notes *notes = &control->notes;
    standing->notes = RUMOR_NEW(arena, Rumor__V1__Note *, notes->count);
    for (size_t i = 0; standing->notes && i < notes->count; i++) {
        if (notes->all[i]->revision == 0) {
            standing->notes[standing->n_notes++] = notes->all[i];
        }
    }
    return standing->notes != NULL;
}

void rumor_noting_obey(rumor_control *control, const Rumor__V1__Directive *directive)
{
    control->stop_is_stored = directive->stops_training;
    control->standing.stops_training |= directive->stops_training;
    bool has_all = true;
    for (size_t i = 0; i < directive->n_notes; i++) {
        const Rumor__V1__Note *note = directive->notes[i];
        Rumor__V1__Note *known = rumor_notes_find(&control->notes, note->name);
        if (known && known->number == note->number) {
            /* Another worker may have used that number first. */
            rumor_notes_remove(&control->notes, note->name);
        }
        has_all &= rumor_notes_put(&control->notes, note, NULL) == RUMOR_OK;
    }
    if (has_all) {
        control->standing.notes_revision = directive->notes_revision;
    }
}

typedef bool stored_test(const rumor_control *control, const char *name);

/* With the mutex held. Training goes on while the coordinator is away. */
static void report_and_wait(rumor_control *control, stored_test *is_stored, const char *name)
{
    control->has_news = true;
    rumor_control_wake(control);
    int64_t timeout_ms = rumor_control_call_timeout_ms(control);
    int64_t deadline_ms = rumor_now_ms() + timeout_ms;
    bool is_away = rumor_now_ms() - control->answered_ms > timeout_ms;
    while (!is_away && !is_stored(control, name) && control->verdict.code == RUMOR_OK &&
           rumor_cond_wait_until(&control->changed, &control->mutex, deadline_ms)) {
    }
}

static bool stop_is_stored(const rumor_control *control, const char *name)
{
    (void)name;
    return control->stop_is_stored;
}

void rumor_control_stop_training(rumor_control *control, bool waits)
{
    pthread_mutex_lock(&control->mutex);
    control->standing.stops_training = true;
    if (waits && !control->stop_is_stored) {
        report_and_wait(control, stop_is_stored, NULL);
    }
    pthread_mutex_unlock(&control->mutex);
}

static bool note_is_stored(const rumor_control *control, const char *name)
{
    const Rumor__V1__Note *note = rumor_notes_find(&control->notes, name);
    return !note || note->revision != 0;
}

rumor_status rumor_control_keep(rumor_control *control, const Rumor__V1__Note *note,
                                rumor_error *err)
{
    pthread_mutex_lock(&control->mutex);
    rumor_status status = rumor_notes_put(&control->notes, note, err);
    if (status == RUMOR_OK) {
        report_and_wait(control, note_is_stored, note->name);
    }
    pthread_mutex_unlock(&control->mutex);
    return status;
}

bool rumor_control_copy_notes(rumor_control *control, rumor_arena *arena, Rumor__V1__Note ***notes,
                              size_t *count)
{
    pthread_mutex_lock(&control->mutex);
    *count = control->notes.count;
    bool is_copied = rumor_notes_copy_from(&control->notes, 0, arena, notes);
    pthread_mutex_unlock(&control->mutex);
    return is_copied;
}
