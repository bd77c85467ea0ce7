/* The leader writes the final model, its replica scores it, and then it takes its name. */
#include <math.h>

#include "worker/recovery/internal.h"
#include "worker/recovery/model_relay.h"

typedef struct {
    rumor_recovery *recovery;
    void *stream;
    rumor_model_relay relay;
    rumor_model_names names;
    rumor_destination *where; /* NULL: nowhere */
    rumor_error hindrance;    /* why it is not in the output */
    rumor_error rescue_hindrance;
} publication;

struct rumor_publishing {
    char path[PATH_MAX]; /* of whatever holds the model */
    bool went_astray;
    bool is_in_output;
};

rumor_status rumor_publish_begin(rumor_recovery *self, rumor_error *err)
{
    self->publishing = RUMOR_NEW(&self->arena, struct rumor_publishing, 1);
    return self->publishing ? RUMOR_OK : rumor_fail_memory(err, "a worker");
}

bool rumor_publish_went_astray(const rumor_recovery *self)
{
    return self->publishing && self->publishing->went_astray;
}

bool rumor_publish_is_in_output(const rumor_recovery *self)
{
    return self->publishing && self->publishing->is_in_output;
}

static bool is_in_output(const publication *model)
{
    const rumor_output *output = rumor_saving_output(model->recovery);
    return output && model->where == output->destination;
}

static rumor_status write_model(void *context, rumor_destination *destination, rumor_error *err)
{
    publication *model = context;
    RUMOR_TRY(rumor_model_relay_greet(&model->relay, err));
    return rumor_model_write(destination, &model->names, &model->relay.pieces, err);
}

/* A disk's fault is no error here, and leaves `where` NULL if every disk has one. */
static rumor_status write_somewhere(publication *model, rumor_output *output, rumor_error *err)
{
    /* The replica's other ranks wait for a whole stall. */
    double stall_seconds = model->recovery->spec->timeouts->stall_seconds;
    rumor_status status = RUMOR_NOT_FOUND;
    const rumor_error *problem = &model->hindrance;
    if (output) {
        output->destination->patience_seconds = stall_seconds / 2;
        status = write_model(model, output->destination, &model->hindrance);
        output->destination->patience_seconds = stall_seconds;
        model->where = status == RUMOR_OK ? output->destination : NULL;
    }
    if (rumor_is_folders_fault(status)) {
        problem = &model->rescue_hindrance;
        status = rumor_saving_to_rescue(model->recovery, (rumor_cargo){write_model, model},
                                        stall_seconds / 2, &model->where, &model->rescue_hindrance);
    }
    return status == RUMOR_OK || rumor_is_folders_fault(status)
               ? RUMOR_OK
               : rumor_fail(err, status, "%s", problem->message);
}

static rumor_status write_unscored(publication *model, rumor_output *output, rumor_error *err)
{
    rumor_recovery *self = model->recovery;
    rumor_saving_hold_spare(self, false);
    rumor_status status = rumor_model_relay_open(self, model->stream, &model->relay, err);
    if (status == RUMOR_OK && self->origin->is_leader) {
        status = write_somewhere(model, output, err);
    }
    if (status == RUMOR_OK && self->origin->is_leader) {
        status = rumor_model_relay_dismiss(&model->relay, err);
    }
    rumor_model_relay_free(&model->relay);
    rumor_saving_hold_spare(self, true);
    return status;
}

static rumor_status evaluate(rumor_recovery *self, Rumor__V1__Result *result, rumor_error *err)
{
    const rumor_hooks *hooks = self->kit->hooks;
    if (hooks->evaluate) {
        rumor_evaluation evaluation = {0};
        RUMOR_TRY(hooks->evaluate(hooks->context, &evaluation, err));
        result->loss = evaluation.loss;
        result->accuracy = evaluation.accuracy;
    }
    return RUMOR_OK;
}

static rumor_status refuse_loss(rumor_recovery *self, double loss, rumor_error *err)
{
    rumor_error_set(
        err, RUMOR_ABORTED,
        "the final loss is %s, so no model was written and no checkpoint removed; "
        "check the data, or lower the learning rate and remove the checkpoints that have gone bad",
        isnan(loss) ? "NaN" : "infinite");
    rumor_saving_fail_job(self, err->message);
    return RUMOR_ABORTED;
}

/* Give the file its name, and set the path of whatever holds the model in the end. */
static rumor_status settle(publication *model, rumor_error *err)
{
    rumor_recovery *self = model->recovery;
    char *path = self->publishing->path;
    if (is_in_output(model)) {
        if (rumor_model_settle(model->where, &model->names, true, &model->hindrance) == RUMOR_OK) {
            return rumor_path_print(path, err, "%s/" RUMOR_MODEL_FILE, model->where->path);
        }
        if (model->hindrance.code != RUMOR_NOT_FOUND) {
            RUMOR_TRY(
                rumor_path_print(path, err, "%s/%s", model->where->path, model->names.unscored));
        }
        model->where = NULL;
        /* The other ranks of a replica have gone on. */
        RUMOR_TRY(self->kit->sync->is_sharded ? RUMOR_OK : write_unscored(model, NULL, err));
    }
    if (!model->where) {
        return RUMOR_OK;
    }
    rumor_status status =
        rumor_model_settle(model->where, &model->names, false, &model->rescue_hindrance);
    return status == RUMOR_NOT_FOUND
               ? RUMOR_OK
               : rumor_path_print(path, err, "%s/%s", model->where->path,
                                  status == RUMOR_OK ? RUMOR_MODEL_FILE : model->names.unscored);
}

/* Only a script has its own way to save. */
static rumor_status announce(const publication *model, rumor_error *err)
{
    rumor_recovery *self = model->recovery;
    const char *path = self->publishing->path;
    char host[RUMOR_HOST_BYTES];
    rumor_saving_host(host);
    rumor_error words = {0};
    if (!*path) {
        rumor_error_set(&words, RUMOR_IO,
                        "the model could not be written anywhere: %s, and no rescue folder took it "
                        "(RUMOR_RESCUE names one): %s",
                        model->hindrance.message, model->rescue_hindrance.message);
    } else if (!is_in_output(model)) {
        rumor_error_set(&words, RUMOR_OK, "the model is rescued in %s on %s, because %s", path,
                        host, model->hindrance.message);
    } else if (*model->names.earlier) {
        rumor_error_set(&words, RUMOR_OK, "an earlier run's model is kept as %s/%s",
                        model->where->path, model->names.earlier);
    }
    if (!*path && self->spec->model) {
        rumor_saving_fail_job(self, words.message);
        return rumor_fail(err, RUMOR_IO, "%s", words.message);
    }
    if (*words.message) {
        rumor_control_warn(self->control, words.message);
    }
    return RUMOR_OK;
}

/* `scored` is how the evaluation went, and `problem` holds its error. */
static rumor_status conclude(publication *model, rumor_status scored, Rumor__V1__Result *result,
                             rumor_error *problem)
{
    rumor_recovery *self = model->recovery;
    struct rumor_publishing *published = self->publishing;
    rumor_error own;
    published->path[0] = '\0';
    rumor_status status = settle(model, &own);
    status = status == RUMOR_OK ? announce(model, &own) : status;
    published->went_astray =
        !*published->path || (rumor_saving_output(self) && !is_in_output(model));
    if (scored != RUMOR_OK) {
        if (*published->path) {
            rumor_error_set(problem, scored, "%s; the model is in %s", problem->message,
                            published->path);
        }
        return scored;
    }
    if (status != RUMOR_OK) {
        return rumor_fail(problem, status, "%s", own.message);
    }
    result->model = published->path;
    published->is_in_output = is_in_output(model);
    return RUMOR_OK;
}

static rumor_status publish(publication *model, Rumor__V1__Result *result, rumor_error *err)
{
    rumor_recovery *self = model->recovery;
    bool keeps = rumor_job_keeps_model(self->spec);
    rumor_status status = keeps ? write_unscored(model, rumor_saving_output(self), err) : RUMOR_OK;
    bool is_wanted = status == RUMOR_OK && self->origin->is_leader;
    status = status == RUMOR_OK ? evaluate(self, result, err) : status;
    /* Another worker may lead by now. */
    if (is_wanted && (status == RUMOR_INTERRUPTED ||
                      rumor_channel_commit(self->channel, rumor_channel_progress(self->channel),
                                           NULL) != RUMOR_OK)) {
        is_wanted = false;
        status = status == RUMOR_OK ? rumor_channel_interrupt(self->channel, err) : status;
    }
    if (is_wanted && status == RUMOR_OK && !isfinite(result->loss)) {
        is_wanted = false;
        status = refuse_loss(self, result->loss, err);
    }
    if (is_wanted && keeps) {
        return conclude(model, status, result, err);
    }
    if (model->where) {
        rumor_model_discard(model->where, &model->names);
    }
    return status;
}

rumor_status rumor_publish(rumor_recovery *self, void *stream, Rumor__V1__Result *result,
                           rumor_error *err)
{
    publication model = {.recovery = self,
                         .stream = stream,
                         .names = rumor_model_names_make(rumor_control_job_id(self->control),
                                                         rumor_channel_epoch(self->channel)),
                         .hindrance = {.message = "the job has no output"}};
    return publish(&model, result, err);
}
