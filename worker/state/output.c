#include "worker/state/output.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/state/headroom.h"
#include "worker/state/model_file.h"

enum {
    LEAST_BEAT_MS = 2000,
    BEAT_MS_PER_WORKER = 20,
    COPIES_OF_ROOM = 2, /* training goes on beside the copy, and its needs vary */
};

static void warn(rumor_output *output, const char *message)
{
    pthread_mutex_lock(&output->mutex);
    if (output->control) {
        rumor_control_warn(output->control, message);
    }
    pthread_mutex_unlock(&output->mutex);
}

void rumor_output_warn_of_damage(rumor_output *output, const rumor_error *damage)
{
    if (damage->code != RUMOR_OK) {
        rumor_error words = *damage;
        rumor_error_prefix(&words, "skipped a checkpoint file");
        warn(output, words.message);
    }
}

static rumor_claim_need need_of_claim(void *context)
{
    rumor_output *output = context;
    pthread_mutex_lock(&output->mutex);
    bool is_closed = !output->control;
    rumor_view view = is_closed ? (rumor_view){0} : rumor_control_look(output->control);
    pthread_mutex_unlock(&output->mutex);
    if (is_closed) {
        return RUMOR_CLAIM_LEFT;
    }
    if (view.verdict == RUMOR_ENDED && !view.was_removed) {
        return RUMOR_CLAIM_OVER;
    }
    return view.verdict != RUMOR_OK || view.stop_requested ? RUMOR_CLAIM_ENDING : RUMOR_CLAIM_LIVE;
}

static rumor_status may_write(void *context, const char *path, rumor_error *err)
{
    rumor_output *output = context;
    RUMOR_TRY(rumor_claim_check(output->claim, err));
    rumor_checkpoint_file old;
    rumor_status status = rumor_checkpoint_file_open(output->destination, path, &old, NULL);
    bool is_others = status == RUMOR_UNIMPLEMENTED ||
                     (status == RUMOR_OK && !json_object_get(output->shelf.jobs, old.job_id));
    rumor_checkpoint_file_close(&old);
    return is_others ? rumor_fail(err, RUMOR_EXISTS, "%s is another job's", path) : RUMOR_OK;
}

static rumor_status set_up(rumor_output *output, const rumor_state *state, rumor_error *err)
{
    const rumor_seat *seat = rumor_control_seat(output->control);
    const char *job_id = rumor_control_job_id(output->control);
    RUMOR_TRY(rumor_destination_open(seat->spec->output, &output->destination, err));
    rumor_destination *destination = output->destination;
    destination->patience_seconds = seat->spec->timeouts->stall_seconds;
    destination->may_write = may_write;
    destination->context = output;
    RUMOR_TRY(rumor_shelf_open(&output->shelf, destination, job_id, state, err));
    rumor_claim_options options = {
        .output = destination->path,
        .job = seat->spec->name,
        .job_id = job_id,
        .rank = seat->rank,
        .beat_ms = RUMOR_MAX(LEAST_BEAT_MS, seat->spec->workers * BEAT_MS_PER_WORKER),
        .need = need_of_claim,
        .context = output};
    return rumor_claim_create(&options, &output->claim, err);
}

rumor_status rumor_output_open(rumor_control *control, const rumor_state *state, rumor_output **out,
                               rumor_error *err)
{
    *out = NULL;
    rumor_output *output = calloc(1, sizeof *output);
    if (!output) {
        return rumor_fail_memory(err, "the output's writer");
    }
    pthread_mutex_init(&output->mutex, NULL);
    output->control = control;
    rumor_status status = set_up(output, state, err);
    if (status != RUMOR_OK) {
        rumor_output_close(output);
        return status;
    }
    *out = output;
    return RUMOR_OK;
}

void rumor_output_close(rumor_output *output)
{
    if (!output) {
        return;
    }
    /* A chore that is stuck may still use the claim, whose thread then ends at its next beat. */
    bool is_idle =
        rumor_destination_close(output->destination) && rumor_claim_destroy(output->claim);
    pthread_mutex_lock(&output->mutex);
    output->control = NULL;
    pthread_mutex_unlock(&output->mutex);
    if (is_idle) {
        rumor_shelf_close(&output->shelf);
        pthread_mutex_destroy(&output->mutex);
        free(output);
    }
}

static void set_offer(rumor_output *output, const rumor_checkpoint *found)
{
    pthread_mutex_lock(&output->mutex);
    if (output->control && found->usable) {
        rumor_control_set_checkpoint(output->control, found->step, found->round);
    }
    pthread_mutex_unlock(&output->mutex);
}

static rumor_status offer(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    rumor_output *output = destination->context;
    rumor_checkpoint found;
    RUMOR_TRY(
        rumor_checkpoint_find(&output->shelf, UINT32_MAX, RUMOR_LOOK_AT_HEADERS, &found, err));
    set_offer(output, &found);
    rumor_checkpoint_close(&found);
    return RUMOR_OK;
}

void rumor_output_offer(rumor_output *output, bool waits)
{
    rumor_error problem;
    if (waits && rumor_destination_run(output->destination, offer, NULL, 0, &problem) != RUMOR_OK) {
        warn(output, problem.message);
    }
    if (!waits && rumor_destination_is_idle(output->destination)) {
        (void)rumor_destination_start(output->destination, offer, NULL, 0, NULL);
    }
}

static rumor_status await_claim(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    rumor_output *output = destination->context;
    return rumor_claim_await(output->claim, destination->draft.pulse, err);
}

static rumor_status take_claim(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    rumor_output *output = destination->context;
    return rumor_claim_take(output->claim, destination->draft.pulse, err);
}

static rumor_status offer_verified(rumor_destination *destination, void *has_others,
                                   rumor_error *err)
{
    rumor_output *output = destination->context;
    rumor_checkpoint found;
    RUMOR_TRY(rumor_checkpoint_find(&output->shelf, UINT32_MAX, RUMOR_LOOK_VERIFYING, &found, err));
    rumor_status status = RUMOR_OK;
    if (found.usable || !*(bool *)has_others) {
        rumor_output_warn_of_damage(output, &found.damage);
        set_offer(output, &found);
    } else {
        status = rumor_fail(err, RUMOR_PRECONDITION,
                            "no checkpoint under %s can be resumed; put its files right, choose "
                            "another output, or remove %s/checkpoints to start afresh: %s",
                            destination->path, destination->path,
                            found.has_damage ? found.damage.message
                                             : "none has a good file for every shard, as when "
                                               "some are still on another machine");
    }
    rumor_checkpoint_close(&found);
    return status;
}

/* Some mounts give no size. A reservation would not do, since every worker asks at once. */
static uint64_t room_in(const char *folder)
{
    struct statvfs disk;
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    (void)getrlimit(RLIMIT_FSIZE, &limit);
    if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0) {
        return limit.rlim_cur;
    }
    return RUMOR_MIN(limit.rlim_cur,
                     (geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize);
}

typedef struct {
    char name[NAME_MAX];
    unsigned long long model_bytes;
} output_trial;

static rumor_status try_writing(rumor_destination *destination, void *argument, rumor_error *err)
{
    const output_trial *task = argument;
    rumor_draft *draft = &destination->draft;
    char path[PATH_MAX];
    RUMOR_TRY(rumor_path_print(path, err, "%s/%s", destination->path, task->name));
    RUMOR_TRY(rumor_draft_open(draft, path, 1, err));
    RUMOR_TRY(rumor_draft_write(draft, "\n", 1, err));
    RUMOR_TRY(rumor_draft_commit(draft, err));
    unlink(path);
    unsigned long long room = room_in(destination->path);
    return room >= task->model_bytes
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "%s has room for %llu bytes, and the model takes %llu",
                            destination->path, room, task->model_bytes);
}

static rumor_status inspect(rumor_output *output, const rumor_state *state,
                            const rumor_provenance *provenance, const rumor_origin *reader,
                            rumor_error *err)
{
    rumor_destination *destination = output->destination;
    bool is_declared = rumor_control_seat(output->control)->spec->model != NULL;
    bool has_others = false;
    RUMOR_TRY(rumor_destination_run(destination, await_claim, NULL, 0, err));
    RUMOR_TRY(
        rumor_shelf_vet(&output->shelf, state, provenance, reader, is_declared, &has_others, err));
    RUMOR_TRY(
        rumor_destination_run(destination, offer_verified, &has_others, sizeof has_others, err));
    output_trial task = {.model_bytes = rumor_model_least_bytes(state)};
    (void)snprintf(task.name, sizeof task.name, ".trial-%s-%u-%d", provenance->job_id, reader->rank,
                   getpid());
    RUMOR_TRY(rumor_destination_run(destination, try_writing, &task, sizeof task, err));
    return rumor_destination_run(destination, take_claim, NULL, 0, err);
}

rumor_status rumor_output_begin(rumor_output *output, const rumor_state *state,
                                const rumor_provenance *provenance, const rumor_origin *reader,
                                rumor_error *err)
{
    rumor_status status = inspect(output, state, provenance, reader, err);
    if (status == RUMOR_IO || status == RUMOR_NOT_FOUND || status == RUMOR_TIMEOUT) {
        rumor_error_prefix(err, "`output` cannot be used; make it writable and give it room, or "
                                "choose another");
    }
    /* A chore that is stuck may still be using the claim. */
    if (status == RUMOR_TIMEOUT) {
        return status;
    }
    rumor_status kept = rumor_claim_keep(output->claim, status == RUMOR_OK ? err : NULL);
    return status == RUMOR_OK ? kept : status;
}

static rumor_status prune(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    rumor_output *output = destination->context;
    rumor_error damage;
    if (rumor_checkpoint_prune(&output->shelf, &damage, err) != RUMOR_OK) {
        warn(output, err->message);
    } else if (!destination->draft.cannot_rename) {
        /* Elsewhere a file that is still being written looks cut short. */
        rumor_output_warn_of_damage(output, &damage);
    }
    return RUMOR_OK;
}

void rumor_output_prune_in_background(rumor_output *output)
{
    (void)rumor_destination_start(output->destination, prune, NULL, 0, NULL);
}

static rumor_status remove_parting(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    rumor_output *output = destination->context;
    return rumor_checkpoint_remove_parting(&output->shelf, err);
}

void rumor_output_remove_parting(rumor_output *output)
{
    rumor_error problem;
    if (rumor_destination_run(output->destination, remove_parting, NULL, 0, &problem) != RUMOR_OK) {
        warn(output, problem.message);
    }
}

typedef struct {
    rumor_checkpoint_copy copy; /* none if the file is written already */
    uint32_t step;
    uint32_t live;
    bool leads;
} saving;

/* If every rank read every header, the work would grow with the square of their number. */
static bool may_be_complete(const rumor_destination *destination, const saving *task)
{
    char folder[PATH_MAX];
    rumor_arena arena = {0};
    rumor_listing files;
    bool is_listed = rumor_path_print(folder, NULL, "%s/checkpoints/step-%u", destination->path,
                                      task->step) == RUMOR_OK &&
                     rumor_folder_list(folder, RUMOR_RANK_FILES, &arena, &files, NULL) == RUMOR_OK;
    rumor_arena_free(&arena);
    return !is_listed || files.count >= task->live;
}

static rumor_status finish_saving(rumor_destination *destination, void *argument, rumor_error *err)
{
    saving *task = argument;
    rumor_status status = task->copy.image.bytes
                              ? rumor_checkpoint_copy_write(&task->copy, destination, err)
                              : RUMOR_OK;
    rumor_checkpoint_copy_free(&task->copy);
    if (status != RUMOR_OK) {
        rumor_error_prefix(err, "checkpoint %u was not saved", task->step);
    } else if (task->leads || may_be_complete(destination, task)) {
        status = offer(destination, NULL, err);
    }
    if (status != RUMOR_OK) {
        warn(destination->context, err->message);
        return RUMOR_OK;
    }
    return task->leads ? prune(destination, NULL, err) : RUMOR_OK;
}

rumor_status rumor_output_save(rumor_output *output, rumor_checkpoint_plan *plan, uint32_t step,
                               const rumor_origin *origin, rumor_error *err)
{
    rumor_destination *destination = output->destination;
    RUMOR_TRY(rumor_destination_wait(destination, err));
    saving task = {.step = step, .live = origin->live, .leads = origin->is_leader};
    uint64_t room = rumor_headroom_bytes("", rumor_control_host_workers(output->control));
    rumor_status status =
        rumor_checkpoint_copy_take(plan, destination, room / COPIES_OF_ROOM, &task.copy, err);
    if (status == RUMOR_NO_MEMORY) {
        rumor_checkpoint_copy_free(&task.copy);
        status = rumor_checkpoint_plan_write(plan, destination, err);
    }
    if (status == RUMOR_OK) {
        status = rumor_destination_start(destination, finish_saving, &task, sizeof task, err);
    }
    if (status != RUMOR_OK) {
        rumor_checkpoint_copy_free(&task.copy);
    }
    return status;
}
