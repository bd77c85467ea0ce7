/* When a worker saves checkpoints, and where. */
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "worker/recovery/internal.h"
#include "worker/recovery/origin.h"
#include "worker/state/model_file.h"

enum {
    OFFER_MS = 1000,
    /* A notice is short, so a worker that leaves waits no longer before it tries another disk. */
    BRIEF_PATIENCE_SECONDS = 5,
    SPARE_BYTES = 4 * RUMOR_CHUNK_BYTES,
};

struct rumor_saving {
    rumor_provenance provenance;
    rumor_output *output; /* NULL if the job has none */
    rumor_rescue rescue;
    void *spare;

    uint32_t period;       /* the last one saved, or not to be */
    int64_t parted_step;   /* or -1 */
    int64_t restored_step; /* or -1 */
    uint32_t finish_step;  /* 0 until the caller has finished */
    int64_t next_offer_ms;
    bool has_failed_job;
    bool is_half_stepped;
    rumor_error whereabouts;
};

static double stall_seconds(const rumor_recovery *self)
{
    return self->spec->timeouts->stall_seconds;
}

static uint32_t period_of(const rumor_recovery *self, uint32_t step)
{
    const Rumor__V1__CheckpointSpec *saving = self->spec->checkpoint;
    return saving && saving->every > 0 ? step / saving->every : 0;
}

void rumor_saving_fail_job(rumor_recovery *self, const char *reason)
{
    self->saving->has_failed_job = true;
    rumor_control_fail_job(self->control, reason);
}

void rumor_saving_hold_spare(rumor_recovery *self, bool holds)
{
    free(self->saving->spare);
    self->saving->spare = holds ? malloc(SPARE_BYTES) : NULL;
}

rumor_status rumor_saving_begin(rumor_recovery *self, rumor_error *err)
{
    struct rumor_saving *saving = self->saving = RUMOR_NEW(&self->arena, struct rumor_saving, 1);
    if (!saving) {
        return rumor_fail_memory(err, "a worker's files");
    }
    const char *job_id = rumor_control_job_id(self->control);
    saving->rescue = (rumor_rescue){.job = self->spec->name, .job_id = job_id};
    saving->parted_step = saving->restored_step = -1;
    rumor_saving_hold_spare(self, true);
    RUMOR_TRY(rumor_provenance_make(rumor_holding_state(self), job_id, &saving->provenance, err));
    if (!*self->spec->output) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_output_open(self->control, rumor_holding_state(self), &saving->output, err));
    rumor_error problem;
    rumor_status status = rumor_output_begin(saving->output, rumor_holding_state(self),
                                             &saving->provenance, self->origin, &problem);
    if (status == RUMOR_OK) {
        return RUMOR_OK;
    }
    bool is_own_fault = status == RUMOR_NO_MEMORY || status == RUMOR_EXHAUSTED;
    if (!is_own_fault && rumor_control_joined_late(self->control)) {
        rumor_control_warn(self->control, problem.message);
        return RUMOR_OK;
    }
    if (!is_own_fault) {
        rumor_saving_fail_job(self, problem.message);
    }
    return rumor_fail(err, status, "%s", problem.message);
}

rumor_output *rumor_saving_output(const rumor_recovery *self)
{
    return self->saving->output;
}

rumor_status rumor_saving_check_rewind(rumor_recovery *self, uint32_t step, rumor_error *err)
{
    if (step >= self->saving->finish_step) {
        return RUMOR_OK;
    }
    rumor_error_set(err, RUMOR_ABORTED,
                    "a part of the model was lost, and finished workers cannot go back; run the "
                    "job again to resume from step %u",
                    step);
    rumor_saving_fail_job(self, err->message);
    return RUMOR_ABORTED;
}

void rumor_recovery_finish(rumor_recovery *recovery)
{
    recovery->saving->finish_step = rumor_channel_progress(recovery->channel).step;
    /* The final mean will change the state without a step. */
    recovery->saving->restored_step = -1;
    rumor_output *output = recovery->saving->output;
    rumor_error problem;
    if (output && rumor_destination_wait(output->destination, &problem) != RUMOR_OK) {
        rumor_control_warn(recovery->control, problem.message);
    }
}

static bool has_succeeded(rumor_recovery *self)
{
    rumor_view view = rumor_control_look(self->control);
    return view.verdict == RUMOR_ENDED && !view.was_removed;
}

void rumor_saving_close(rumor_recovery *self, bool keeps_rescue, bool wrote_model)
{
    struct rumor_saving *saving = self->saving;
    if (!saving) {
        return;
    }
    if (saving->provenance.job_id && has_succeeded(self)) {
        if (!keeps_rescue) {
            rumor_rescue_prune(&saving->rescue, self->origin->rank, UINT32_MAX, 0);
        }
        /* No sooner, since a job that goes on may yet resume from one. */
        if (wrote_model) {
            rumor_output_remove_parting(saving->output);
        }
        if (saving->output) {
            rumor_model_forget(saving->output->destination, saving->provenance.job_id);
        }
    }
    rumor_rescue_close(&saving->rescue);
    rumor_output_close(saving->output);
    rumor_provenance_free(&saving->provenance);
    free(saving->spare);
    self->saving = NULL;
}

void rumor_saving_offer(rumor_recovery *self)
{
    if (self->saving->output) {
        rumor_output_offer(self->saving->output, true);
    }
}

void rumor_saving_offer_again(rumor_recovery *self)
{
    struct rumor_saving *saving = self->saving;
    if (saving->output && rumor_now_ms() >= saving->next_offer_ms) {
        saving->next_offer_ms = rumor_now_ms() + OFFER_MS;
        rumor_output_offer(saving->output, false);
    }
}

void rumor_saving_skip_before(rumor_recovery *self, uint32_t step)
{
    if (step > 0) {
        self->saving->period = period_of(self, step - 1);
    }
}

static void note_in_output(rumor_recovery *self, uint32_t step)
{
    rumor_error_set(&self->saving->whereabouts, RUMOR_OK,
                    "%sstep %u is saved; to resume, run the job again with --output %s",
                    self->origin->shards > 1 ? "this rank's part of " : "", step,
                    self->saving->output->destination->path);
}

void rumor_saving_note_restored(rumor_recovery *self)
{
    uint32_t step = rumor_channel_progress(self->channel).step;
    self->saving->period = period_of(self, step);
    self->saving->parted_step = -1;
    self->saving->restored_step = step;
}

void rumor_recovery_note_half_step(rumor_recovery *recovery)
{
    recovery->saving->is_half_stepped = true;
}

static bool is_healing(const rumor_recovery *self)
{
    return rumor_channel_progress(self->channel).blurred_epoch != 0;
}

/* Why no resume should prefer this state to an older one; NULL if it may. */
static const char *suspicion(const rumor_recovery *self)
{
    if (is_healing(self)) {
        return "it was still healing, and its state is of several steps";
    }
    if (self->saving->is_half_stepped) {
        return "its last update failed, and may be half applied";
    }
    /* Only an exchange raises what is usual, so a lone replica would be suspect for ever. */
    return self->origin->live > self->origin->shards && rumor_guard_is_suspect(self->kit->guard)
               ? "its weights have just grown a hundredfold, and may be bad"
               : NULL;
}

rumor_status rumor_saving_periodic(rumor_recovery *self, void *stream, rumor_error *err)
{
    struct rumor_saving *saving = self->saving;
    uint32_t period = period_of(self, rumor_channel_progress(self->channel).step);
    if (period <= saving->period || !saving->output || is_healing(self) ||
        rumor_control_look(self->control).is_visitor) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_guard_measure(self->kit->guard, stream, err));
    /* Rounds may be far apart, so it is put off by one period at the most. */
    if (suspicion(self) && period == saving->period + 1) {
        return RUMOR_OK;
    }
    saving->period = period;
    /* Steps can jump, and then ranks still agree on the folder. */
    uint32_t step = period * self->spec->checkpoint->every;
    rumor_origin origin = rumor_recovery_origin(self);
    rumor_checkpoint_plan plan;
    rumor_error problem;
    rumor_status status = rumor_checkpoint_plan_draw(
        rumor_holding_state(self), &origin, &saving->provenance, step, stream, &plan, &problem);
    bool is_harmless = status == RUMOR_NO_MEMORY;
    if (status == RUMOR_OK) {
        status = rumor_output_save(saving->output, &plan, step, &origin, &problem);
        is_harmless = rumor_is_folders_fault(status);
    }
    rumor_checkpoint_plan_free(&plan);
    if (is_harmless) {
        rumor_error_prefix(&problem, "checkpoint %u was not saved", step);
        rumor_control_warn(self->control, problem.message);
    }
    return status == RUMOR_OK || is_harmless ? RUMOR_OK
                                             : rumor_fail(err, status, "%s", problem.message);
}

rumor_status rumor_saving_to_rescue(rumor_recovery *self, rumor_cargo cargo,
                                    double patience_seconds, rumor_destination **where,
                                    rumor_error *err)
{
    return rumor_rescue_write(&self->saving->rescue, patience_seconds, cargo, where, err);
}

void rumor_saving_host(char host[RUMOR_HOST_BYTES])
{
    host[0] = host[RUMOR_HOST_BYTES - 1] = '\0';
    (void)gethostname(host, RUMOR_HOST_BYTES - 1);
}

typedef struct {
    rumor_recovery *recovery;
    uint32_t step;
    rumor_checkpoint_plan plan;
    rumor_error hindrance; /* why it is not in the output */
} parting;

static rumor_status write_plan(void *plan, rumor_destination *destination, rumor_error *err)
{
    return rumor_checkpoint_plan_write(plan, destination, err);
}

/* After a failure of any kind the newest state may be the bad one. */
static bool parting_prunes(rumor_recovery *self)
{
    rumor_view view = rumor_control_look(self->control);
    bool is_asked = view.stop_requested || view.wants_save || view.was_removed ||
                    view.verdict == RUMOR_CANCELLED;
    return self->origin->is_leader && is_asked && view.verdict != RUMOR_ABORTED &&
           !self->saving->has_failed_job;
}

static rumor_status part_to_output(parting *part, double patience_seconds)
{
    rumor_recovery *self = part->recovery;
    rumor_output *output = self->saving->output;
    rumor_status status =
        rumor_destination_deliver(output->destination, (rumor_cargo){write_plan, &part->plan},
                                  patience_seconds, &part->hindrance);
    if (status == RUMOR_OK) {
        note_in_output(self, part->step);
        rumor_output_offer(output, true);
        if (parting_prunes(self)) {
            rumor_output_prune_in_background(output);
        }
    }
    return status;
}

static rumor_status part_to_rescue(parting *part, double patience_seconds, rumor_error *err)
{
    rumor_recovery *self = part->recovery;
    struct rumor_saving *saving = self->saving;
    rumor_destination *where = NULL;
    rumor_cargo cargo = {write_plan, &part->plan};
    RUMOR_TRY(rumor_saving_to_rescue(self, cargo, patience_seconds, &where, err));
    char host[RUMOR_HOST_BYTES];
    rumor_saving_host(host);
    bool is_sharded = self->origin->shards > 1;
    rumor_error_set(
        &saving->whereabouts, RUMOR_OK,
        "step %u is rescued on %s; to resume, %srun the job again with --output %s", part->step,
        host, is_sharded ? "copy the rescue folders of the replica's machines together, and " : "",
        where->path);
    rumor_error words;
    rumor_error_set(&words, RUMOR_OK, "%s (it is there because %s)", saving->whereabouts.message,
                    part->hindrance.message);
    rumor_control_warn(self->control, words.message);
    /* Other shards may not get as far as this one has, and these weights may be bad. */
    rumor_rescue_prune(&saving->rescue, self->origin->rank, part->step,
                       is_sharded || suspicion(self));
    return RUMOR_OK;
}

/* A disk that is only slow still gets the file in the end, since a rescue may go with its machine.
 */
static rumor_status deliver(parting *part, bool tries_output, rumor_error *err)
{
    double patience_seconds = stall_seconds(part->recovery);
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
    rumor_recovery *self = part->recovery;
    const rumor_provenance *provenance = &self->saving->provenance;
    rumor_origin origin = rumor_recovery_origin(self);
    origin.parting = true;
    if (rumor_checkpoint_plan_draw(rumor_holding_state(self), &origin, provenance, part->step,
                                   stream, &part->plan, &part->hindrance) == RUMOR_OK) {
        /* A resume would give such weights to every worker, with no peer left to tell. */
        rumor_error_set(&part->hindrance, RUMOR_OK, "%s",
                        suspicion(self) ? suspicion(self) : "the job has no output");
        return deliver(part, self->saving->output && !suspicion(self), err);
    }
    /* The tensors are still worth having, but must not pass for a whole checkpoint. */
    rumor_error_prefix(&part->hindrance,
                       "it lacks the program's own state, which was not to be had");
    rumor_state bare = *rumor_holding_state(self);
    bare.hooks = (rumor_hooks){0};
    rumor_checkpoint_plan_free(&part->plan);
    RUMOR_TRY(rumor_checkpoint_plan_draw(&bare, &origin, provenance, part->step, stream,
                                         &part->plan, err));
    return deliver(part, false, err);
}

static rumor_status save_parting(rumor_recovery *self, uint32_t step, void *stream,
                                 rumor_error *err)
{
    struct rumor_saving *saving = self->saving;
    if (!rumor_holding_has_state(self) || saving->parted_step == step) {
        return RUMOR_OK;
    }
    /* It would only put the files that it came from at risk. */
    if (saving->restored_step == step && rumor_channel_progress(self->channel).step == step) {
        note_in_output(self, step);
        return RUMOR_OK;
    }
    rumor_saving_hold_spare(self, false);
    rumor_status status = rumor_guard_measure(self->kit->guard, stream, err);
    if (status == RUMOR_OK) {
        parting part = {.recovery = self, .step = step};
        status = part_with(&part, stream, err);
        rumor_checkpoint_plan_free(&part.plan);
    }
    rumor_saving_hold_spare(self, true);
    saving->parted_step = status == RUMOR_OK ? step : saving->parted_step;
    return status == RUMOR_INTERRUPTED ? RUMOR_OK : status;
}

rumor_worth rumor_recovery_appraise(rumor_recovery *recovery, void *stream)
{
    if (!recovery || rumor_holding_mend(recovery, stream, NULL) != RUMOR_OK ||
        !rumor_holding_has_state(recovery) ||
        rumor_guard_measure(recovery->kit->guard, stream, NULL) != RUMOR_OK) {
        return RUMOR_WORTHLESS;
    }
    return suspicion(recovery) ? RUMOR_SUSPECT : RUMOR_SOUND;
}

rumor_status rumor_recovery_save_last(rumor_recovery *recovery, uint32_t step, void *stream,
                                      const char **whereabouts, rumor_error *err)
{
    *whereabouts = recovery->saving->whereabouts.message;
    return save_parting(recovery, step, stream, err);
}
