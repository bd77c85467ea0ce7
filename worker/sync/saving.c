/* When a worker saves checkpoints, and where. */
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/state/model_file.h"
#include "worker/sync/worker.h"

enum {
    OFFER_MS = 1000,
    /* A notice is short, so a worker that leaves waits no longer before it tries another disk. */
    BRIEF_PATIENCE_SECONDS = 5,
    SPARE_BYTES = 4 * RUMOR_CHUNK_BYTES,
};

static double stall_seconds(const rumor_worker *worker)
{
    return worker->seat->spec->timeouts->stall_seconds;
}

static uint32_t period_of(const rumor_worker *worker, uint32_t step)
{
    const Rumor__V1__CheckpointSpec *saving = worker->seat->spec->checkpoint;
    return saving && saving->every > 0 ? step / saving->every : 0;
}

void rumor_saving_fail_job(rumor_worker *worker, const char *reason)
{
    worker->saving.has_failed_job = true;
    rumor_control_fail_job(worker->control, reason);
}

void rumor_saving_hold_spare(rumor_worker *worker, bool holds)
{
    free(worker->saving.spare);
    worker->saving.spare = holds ? malloc(SPARE_BYTES) : NULL;
}

rumor_status rumor_saving_begin(rumor_worker *worker, rumor_error *err)
{
    rumor_saving *saving = &worker->saving;
    const char *job_id = rumor_control_job_id(worker->control);
    *saving = (rumor_saving){.rescue = {.job = worker->seat->spec->name, .job_id = job_id},
                             .parted_step = -1,
                             .restored_step = -1};
    rumor_saving_hold_spare(worker, true);
    RUMOR_TRY(rumor_own_groups_reserve(worker, err));
    RUMOR_TRY(rumor_provenance_make(&worker->state, job_id, &saving->provenance, err));
    if (!*worker->seat->spec->output) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_output_open(worker->control, &worker->state, &saving->output, err));
    rumor_error problem;
    rumor_status status = rumor_output_begin(saving->output, &worker->state, &saving->provenance,
                                             &worker->origin, &problem);
    if (status == RUMOR_OK) {
        return RUMOR_OK;
    }
    bool is_own_fault = status == RUMOR_NO_MEMORY || status == RUMOR_EXHAUSTED;
    if (!is_own_fault && rumor_control_joined_late(worker->control)) {
        rumor_control_warn(worker->control, problem.message);
        return RUMOR_OK;
    }
    if (!is_own_fault) {
        rumor_saving_fail_job(worker, problem.message);
    }
    return rumor_fail(err, status, "%s", problem.message);
}

rumor_status rumor_saving_flush(rumor_worker *worker, rumor_error *err)
{
    (void)err;
    rumor_output *output = worker->saving.output;
    rumor_error problem;
    if (output && rumor_destination_wait(output->destination, &problem) != RUMOR_OK) {
        rumor_control_warn(worker->control, problem.message);
    }
    return RUMOR_OK;
}

static bool has_succeeded(rumor_worker *worker)
{
    rumor_view view = rumor_control_look(worker->control);
    return view.verdict == RUMOR_ENDED && !view.was_removed;
}

void rumor_saving_free(rumor_worker *worker)
{
    rumor_saving *saving = &worker->saving;
    if (saving->provenance.job_id && has_succeeded(worker)) {
        if (!saving->model_went_astray) {
            rumor_rescue_prune(&saving->rescue, worker->origin.rank, UINT32_MAX, 0);
        }
        if (saving->output) {
            rumor_model_forget(saving->output->destination, saving->provenance.job_id);
        }
    }
    rumor_rescue_close(&saving->rescue);
    rumor_output_close(saving->output);
    rumor_provenance_free(&saving->provenance);
    free(saving->spare);
    *saving = (rumor_saving){0};
}

rumor_status rumor_saving_offer(rumor_worker *worker, rumor_error *err)
{
    (void)err;
    if (worker->saving.output) {
        rumor_output_offer(worker->saving.output, true);
    }
    return RUMOR_OK;
}

rumor_status rumor_saving_offer_again(rumor_worker *worker, rumor_error *err)
{
    (void)err;
    rumor_saving *saving = &worker->saving;
    if (saving->output && rumor_now_ms() >= saving->next_offer_ms) {
        saving->next_offer_ms = rumor_now_ms() + OFFER_MS;
        rumor_output_offer(saving->output, false);
    }
    return RUMOR_OK;
}

void rumor_saving_skip_before(rumor_worker *worker, uint32_t step)
{
    if (step > 0) {
        worker->saving.period = period_of(worker, step - 1);
    }
}

static void note_in_output(rumor_worker *worker, uint32_t step)
{
    rumor_error_set(&worker->saving.whereabouts, RUMOR_OK,
                    "step %u is saved; to resume, run the job again with --output %s", step,
                    worker->saving.output->destination->path);
}

void rumor_saving_note_restored(rumor_worker *worker)
{
    uint32_t step = worker->state.progress.step;
    worker->saving.period = period_of(worker, step);
    worker->saving.parted_step = -1;
    worker->saving.restored_step = step;
}

rumor_status rumor_saving_periodic(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_saving *saving = &worker->saving;
    worker->state.has_own_state = true;
    uint32_t period = period_of(worker, worker->state.progress.step);
    if (period <= saving->period || !saving->output || rumor_epoch_is_visiting(worker)) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_guard_measure(worker, stream, err));
    if (rumor_guard_is_suspect(worker)) {
        return RUMOR_OK;
    }
    saving->period = period;
    /* Steps can jump, and then ranks still agree on the folder. */
    uint32_t step = period * worker->seat->spec->checkpoint->every;
    rumor_checkpoint_plan plan;
    rumor_error problem;
    rumor_status status = rumor_checkpoint_plan_draw(
        &worker->state, &worker->origin, &saving->provenance, step, stream, &plan, &problem);
    bool is_harmless = status == RUMOR_NO_MEMORY;
    if (status == RUMOR_OK) {
        status = rumor_output_save(saving->output, &plan, step, worker->is_leader, &problem);
        is_harmless = rumor_is_folders_fault(status);
    }
    rumor_checkpoint_plan_free(&plan);
    if (is_harmless) {
        rumor_error_prefix(&problem, "checkpoint %u was not saved", step);
        rumor_control_warn(worker->control, problem.message);
    }
    return status == RUMOR_OK || is_harmless ? RUMOR_OK
                                             : rumor_fail(err, status, "%s", problem.message);
}

bool rumor_saving_has_state(const rumor_worker *worker)
{
    return worker->holding && !worker->state.is_torn && worker->state.progress.step > 0;
}

void rumor_saving_host(char host[RUMOR_HOST_BYTES])
{
    host[0] = host[RUMOR_HOST_BYTES - 1] = '\0';
    (void)gethostname(host, RUMOR_HOST_BYTES - 1);
}

typedef struct {
    rumor_worker *worker;
    uint32_t step;
    rumor_checkpoint_plan plan;
    rumor_error hindrance; /* why it is not in the output */
} parting;

static rumor_status write_plan(void *plan, rumor_destination *destination, rumor_error *err)
{
    return rumor_checkpoint_plan_write(plan, destination, err);
}

/* After a failure of any kind the newest state may be the bad one. */
static bool parting_prunes(rumor_worker *worker)
{
    rumor_view view = rumor_control_look(worker->control);
    bool is_asked = view.stop_requested || view.wants_save || view.was_removed ||
                    view.verdict == RUMOR_CANCELLED;
    return worker->is_leader && is_asked && view.verdict != RUMOR_ABORTED &&
           !worker->saving.has_failed_job;
}

static rumor_status part_to_output(parting *part, double patience_seconds)
{
    rumor_worker *worker = part->worker;
    rumor_output *output = worker->saving.output;
    output->destination->patience_seconds = patience_seconds;
    rumor_status status = write_plan(&part->plan, output->destination, &part->hindrance);
    output->destination->patience_seconds = stall_seconds(worker);
    if (status == RUMOR_OK) {
        note_in_output(worker, part->step);
        rumor_output_offer(output, true);
        if (parting_prunes(worker)) {
            rumor_output_prune_in_background(output);
        }
    }
    return status;
}

static rumor_status part_to_rescue(parting *part, double patience_seconds, rumor_error *err)
{
    rumor_worker *worker = part->worker;
    rumor_saving *saving = &worker->saving;
    rumor_destination *where = NULL;
    rumor_cargo cargo = {write_plan, &part->plan};
    RUMOR_TRY(rumor_rescue_write(&saving->rescue, patience_seconds, cargo, &where, err));
    char host[RUMOR_HOST_BYTES];
    rumor_saving_host(host);
    bool is_sharded = worker->origin.shards > 1;
    rumor_error_set(
        &saving->whereabouts, RUMOR_OK,
        "step %u is rescued on %s; to resume, %srun the job again with --output %s", part->step,
        host, is_sharded ? "copy the rescue folders of the replica's machines together, and " : "",
        where->path);
    rumor_error words;
    rumor_error_set(&words, RUMOR_OK, "%s (it is there because %s)", saving->whereabouts.message,
                    part->hindrance.message);
    rumor_control_warn(worker->control, words.message);
    /* Other shards may not get as far as this one has. */
    rumor_rescue_prune(&saving->rescue, worker->origin.rank, part->step, is_sharded);
    return RUMOR_OK;
}

/* A disk that is only slow still gets the file in the end, since a rescue may go with its machine.
 */
static rumor_status deliver(parting *part, bool tries_output, rumor_error *err)
{
    double patience_seconds = stall_seconds(part->worker);
    double brief_seconds = RUMOR_MIN(patience_seconds, BRIEF_PATIENCE_SECONDS);
    rumor_status in_output = tries_output ? part_to_output(part, brief_seconds) : RUMOR_NOT_FOUND;
    if (!rumor_is_folders_fault(in_output)) {
        return in_output == RUMOR_OK ? RUMOR_OK
                                     : rumor_fail(err, in_output, "%s", part->hindrance.message);
    }
    rumor_error problem;
    rumor_status rescued = part_to_rescue(part, brief_seconds, &problem);
    if (in_output == RUMOR_TIMEOUT && part_to_output(part, patience_seconds) == RUMOR_OK) {
        return RUMOR_OK;
    }
    if (rescued == RUMOR_TIMEOUT) {
        rescued = part_to_rescue(part, patience_seconds, &problem);
    }
    return rescued == RUMOR_OK
               ? RUMOR_OK
               : rumor_fail(err, rescued,
                            "step %u could not be saved anywhere: %s, and no rescue folder took it "
                            "(RUMOR_RESCUE names one): %s",
                            part->step, part->hindrance.message, problem.message);
}

static rumor_status part_with(parting *part, void *stream, rumor_error *err)
{
    rumor_worker *worker = part->worker;
    const rumor_provenance *provenance = &worker->saving.provenance;
    rumor_origin origin = worker->origin;
    origin.parting = true;
    if (rumor_checkpoint_plan_draw(&worker->state, &origin, provenance, part->step, stream,
                                   &part->plan, &part->hindrance) == RUMOR_OK) {
        rumor_error_set(&part->hindrance, RUMOR_OK, "the job has no output");
        return deliver(part, worker->saving.output != NULL, err);
    }
    /* The tensors are still worth having, but must not pass for a whole checkpoint. */
    rumor_error_prefix(&part->hindrance,
                       "it lacks the program's own state, which was not to be had");
    rumor_state bare = worker->state;
    bare.hooks = (rumor_hooks){0};
    rumor_checkpoint_plan_free(&part->plan);
    RUMOR_TRY(rumor_checkpoint_plan_draw(&bare, &origin, provenance, part->step, stream,
                                         &part->plan, err));
    return deliver(part, false, err);
}

rumor_status rumor_saving_parting(rumor_worker *worker, uint32_t step, void *stream,
                                  rumor_error *err)
{
    rumor_saving *saving = &worker->saving;
    if (!rumor_saving_has_state(worker) || saving->parted_step == step) {
        return RUMOR_OK;
    }
    /* It would only put the files that it came from at risk. */
    if (saving->restored_step == step && worker->state.progress.step == step &&
        !worker->finish.has_finished) {
        note_in_output(worker, step);
        return RUMOR_OK;
    }
    rumor_saving_hold_spare(worker, false);
    rumor_status status = rumor_guard_measure(worker, stream, err);
    if (status == RUMOR_OK) {
        parting part = {.worker = worker, .step = step};
        status = part_with(&part, stream, err);
        rumor_checkpoint_plan_free(&part.plan);
    }
    rumor_saving_hold_spare(worker, true);
    saving->parted_step = status == RUMOR_OK ? step : saving->parted_step;
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}

const char *rumor_saving_whereabouts(const rumor_worker *worker)
{
    return worker->saving.whereabouts.message;
}
