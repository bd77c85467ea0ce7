/* `rumor metrics`: a job's figures over time, as CSV or for TensorBoard. */
#include <stdio.h>

#include "common/files.h"
#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/tensorboard.h"
#include "coordinator/cli/watch.h"
#include "coordinator/service/metric_table.h"

typedef struct {
    const char *tensorboard;
    bool follow;
} metrics_options;

typedef struct {
    char path[PATH_MAX];
    FILE *stream;
    double newest; /* the time of its last point */
} event_file;

static rumor_status fetch_after(rumor_remote *remote, double time, Rumor__V1__JobMetrics **metrics,
                                rumor_error *err)
{
    Rumor__V1__GetMetricsRequest request = RUMOR__V1__GET_METRICS_REQUEST__INIT;
    request.name = (char *)remote->operand;
    request.after = time;
    return rumor_remote_call(remote, "GetMetrics", &request, (void *)metrics, err);
}

static rumor_status write_new(rumor_remote *remote, void *context, rumor_error *err)
{
    event_file *file = context;
    Rumor__V1__JobMetrics *news = NULL;
    RUMOR_TRY(fetch_after(remote, file->newest, &news, err));
    for (size_t i = 0; i < news->n_points; i++) {
        if (!rumor_tensorboard_write(news->points[i], &remote->arena, file->stream)) {
            return rumor_fail_memory(err, "an event file");
        }
        file->newest = news->points[i]->time;
    }
    return fflush(file->stream) == 0 && !ferror(file->stream)
               ? RUMOR_OK
               : rumor_file_fail("write", file->path, err);
}

/* A job always gets the same file, so that a second export shows no point twice. */
static rumor_status open_file(rumor_remote *remote, const char *parent, event_file *file,
                              rumor_error *err)
{
    Rumor__V1__Job *job = NULL;
    char folder[PATH_MAX];
    RUMOR_TRY(rumor_remote_job(remote, "GetJob", remote->operand, &job, err));
    RUMOR_TRY(rumor_path_print(folder, err, "%s/%s", parent, remote->operand));
    RUMOR_TRY(rumor_path_print(file->path, err, "%s/events.out.tfevents.%.0f.rumor", folder,
                               job->create_time));
    RUMOR_TRY(rumor_folder_make(folder, err));
    file->stream = fopen(file->path, "we");
    if (!file->stream) {
        return rumor_file_fail("write", file->path, err);
    }
    return rumor_tensorboard_begin(job->create_time, &remote->arena, file->stream)
               ? RUMOR_OK
               : rumor_fail_memory(err, "an event file");
}

static rumor_status export_events(rumor_remote *remote, const metrics_options *options,
                                  rumor_error *err)
{
    event_file file = {0};
    rumor_status status = open_file(remote, options->tensorboard, &file, err);
    if (status == RUMOR_OK) {
        Rumor__V1__Job *job;
        printf("%s\n", file.path);
        fflush(stdout);
        status = options->follow ? rumor_watch(remote, write_new, &file, &job, err)
                                 : write_new(remote, &file, err);
    }
    if (file.stream && fclose(file.stream) != 0 && status == RUMOR_OK) {
        return rumor_file_fail("write", file.path, err);
    }
    return status;
}

static rumor_status show(rumor_remote *remote, rumor_error *err)
{
    const metrics_options *options = remote->options;
    if (options->tensorboard && (remote->json || !*options->tensorboard)) {
        return rumor_fail(err, RUMOR_INVALID, "--tensorboard takes a folder, and no --json");
    }
    if (options->tensorboard) {
        return export_events(remote, options, err);
    }
    if (options->follow) {
        return rumor_fail(err, RUMOR_INVALID,
                          "--follow needs --tensorboard, since a table cannot gain columns later");
    }
    Rumor__V1__JobMetrics *metrics = NULL;
    RUMOR_TRY(fetch_after(remote, 0, &metrics, err));
    if (remote->json) {
        return rumor_cli_print_json(metrics, err);
    }
    return rumor_metric_write_csv(metrics, stdout) ? RUMOR_OK : rumor_fail_memory(err, "a table");
}

int rumor_command_metrics(int argc, char **argv)
{
    metrics_options options = {0};
    const rumor_flag flags[] = {
        {"tensorboard", "DIR", "Write an event file under DIR/NAME instead",
         .text = &options.tensorboard},
        {"follow", NULL, "Go on writing that file until the job ends", .on = &options.follow,
         .letter = 'f'},
    };
    const rumor_remote_command command = {
        "NAME",
        "Print a job's loss, learning rate, logged values and speed over time, as CSV.",
        show,
        flags,
        RUMOR_COUNT(flags),
        "[--tensorboard DIR [--follow]]",
        &options};
    return rumor_remote_main(&command, argc, argv);
}
