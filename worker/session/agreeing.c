/* The public calls by which one worker acts for the whole job: stopping it, turns and notes. None
 * of their failures ends the worker. */
#include <unistd.h>

#include "worker/session/internal.h"

/* The child has no control thread, and the mutex may be locked there for good. */
static rumor_status check_process(const rumor_worker *worker, rumor_error *err)
{
    return worker->pid == getpid() ? RUMOR_OK
                                   : rumor_fail(err, RUMOR_PRECONDITION,
                                                "a forked process cannot use its parent's worker");
}

rumor_status rumor_worker_stop_training(rumor_worker *worker, rumor_error *err)
{
    RUMOR_TRY(check_process(worker, err));
    rumor_control_stop_training(worker->control, true);
    return RUMOR_OK;
}

rumor_status rumor_worker_take_turn(rumor_worker *worker, const char *name, uint32_t due_step,
                                    uint32_t *is_taken, rumor_error *err)
{
    *is_taken = 0;
    RUMOR_TRY(check_process(worker, err));
    bool takes = false;
    RUMOR_TRY(rumor_control_take_turn(worker->control, name ? name : "", due_step, &takes, err));
    *is_taken = takes;
    return RUMOR_OK;
}

rumor_status rumor_worker_keep(rumor_worker *worker, const char *name, uint64_t number,
                               const void *bytes, size_t size, rumor_error *err)
{
    RUMOR_TRY(check_process(worker, err));
    Rumor__V1__Note note = RUMOR__V1__NOTE__INIT;
    note.name = (char *)(name ? name : "");
    note.number = number;
    note.value = (ProtobufCBinaryData){size, (uint8_t *)bytes};
    return rumor_control_keep(worker->control, &note, err);
}

rumor_status rumor_worker_read_notes(rumor_worker *worker, const rumor_note **notes,
                                     uint32_t *count, rumor_error *err)
{
    *count = 0;
    RUMOR_TRY(check_process(worker, err));
    rumor_arena *arena = &worker->notes_arena;
    rumor_arena_free(arena);
    Rumor__V1__Note **known = NULL;
    size_t known_count = 0;
    rumor_note *listed = rumor_control_copy_notes(worker->control, arena, &known, &known_count)
                             ? RUMOR_NEW(arena, rumor_note, known_count)
                             : NULL;
    if (!listed) {
        return rumor_fail_memory(err, "the job's notes");
    }
    for (size_t i = 0; i < known_count; i++) {
        listed[i] = (rumor_note){.name = known[i]->name,
                                 .number = known[i]->number,
                                 .bytes = known[i]->value.data,
                                 .size = (uint32_t)known[i]->value.len,
                                 .revision = known[i]->revision};
    }
    *notes = listed;
    *count = (uint32_t)known_count;
    return RUMOR_OK;
}
