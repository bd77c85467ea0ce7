/* `rumor run`: make a job of a file, flags and a command, and train it on this machine. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/methods.h"
#include "common/wires.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/cli/remote.h"
#include "coordinator/cli/supervisor.h"
#include "coordinator/cli/worker_path.h"
#include "coordinator/launch/local.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

enum { HELP_BYTES = 256 };

static char algorithm_help[HELP_BYTES];
static char wire_help[HELP_BYTES];

/* Flags that set a field of the job. */
static const struct {
    const char *name;
    const char *value;
    const char *help;
    const char *path[4];
} settings[] = {
    {"workers", "N", "Processes to start", {"workers"}},
    {"name", "NAME", "The job's name; without JOB, `local`", {"name"}},
    {"output", "DIR", "Folder for the model and checkpoints", {"output"}},
    {"checkpoint-every", "N", "Steps between checkpoints", {"checkpoint", "every"}},
    {"device", "KIND", "auto, cpu or cuda", {"device"}},
    {"algorithm", "KIND", algorithm_help, {"sync", "algorithm"}},
    {"graph", "GRAPH", "The peer graph", {"topology", "graph"}},
    {"peers", "K", "Out-edges a round", {"topology", "peers"}},
    {"every", "N", "Steps a round", {"sync", "every"}},
    {"fragments", "N", "Parts in which gossip sends the model", {"sync", "fragments"}},
    {"staleness", "N", "Steps that may finish during a round", {"sync", "staleness"}},
    {"wire", "TYPE", wire_help, {"sync", "wire"}},
    {"group", "N", "Replicas that act as one node", {"sync", "group", "size"}},
    {"outer", "KIND", "slowmo, nesterov or local", {"sync", "outer", "kind"}},
    {"outer-every", "N", "Rounds an outer step", {"sync", "outer", "every"}},
    {"routes", "KIND", "auto, tls or private", {"network", "routes"}},
    {"min-workers", "N", "Pause below this many", {"minWorkers"}},
};

typedef struct {
    const char *path;
    char **command;
    const char *values[RUMOR_COUNT(settings)];
    const char *shards;
    rumor_supervision supervision;
} run_request;

/* The mapper reads numbers in quotes too, so every value can go in as text. */
static rumor_status set_field(json_t *object, const char *const *path, const char *value,
                              rumor_error *err)
{
    for (; path[1]; path++) {
        if (!json_object_get(object, *path)) {
            json_object_set_new(object, *path, json_object());
        }
        object = json_object_get(object, *path);
    }
    return json_object_set_new(object, *path, json_string(value)) == 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "%s: the text is not UTF-8", *path);
}

static rumor_status apply_flags(rumor_arena *arena, const run_request *asked,
                                Rumor__V1__JobSpec **spec, rumor_error *err)
{
    json_t *json = *spec ? rumor_json_write(*spec) : json_pack("{s:s}", "name", "local");
    rumor_status status = json ? RUMOR_OK : rumor_fail_memory(err, "the job");
    for (size_t i = 0; status == RUMOR_OK && i < RUMOR_COUNT(settings); i++) {
        if (asked->values[i]) {
            status = set_field(json, settings[i].path, asked->values[i], err);
        }
    }
    if (status == RUMOR_OK) {
        status = rumor_json_read(arena, &rumor__v1__job_spec__descriptor, json, (void *)spec, err);
    }
    json_decref(json);
    RUMOR_TRY(status);
    char **output = &(*spec)->output;
    return **output ? rumor_path_resolve(arena, NULL, *output, output, err) : RUMOR_OK;
}

/* The grid `data, model`, with as many replicas as the workers make. */
static rumor_status split_replicas(rumor_arena *arena, const char *text, Rumor__V1__JobSpec *spec,
                                   rumor_error *err)
{
    uint32_t shards = 0;
    RUMOR_TRY(rumor_flags_count("--shards", text, &shards, err));
    if (shards == 0 || spec->workers % shards != 0) {
        return rumor_fail(err, RUMOR_INVALID, "--shards: %u does not divide the %u workers", shards,
                          spec->workers);
    }
    for (size_t i = 0; spec->grid && i < spec->grid->n_axes; i++) {
        const char *axis = spec->grid->axes[i];
        if (strcmp(axis, "data") != 0 && strcmp(axis, "model") != 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "--shards: the job has the axis '%s', so change its `grid` instead",
                              axis);
        }
    }
    json_auto_t *grid = json_pack("{s:[s,s],s:[I,I]}", "axes", "data", "model", "dims",
                                  (json_int_t)(spec->workers / shards), (json_int_t)shards);
    return grid ? rumor_json_read(arena, &rumor__v1__grid_spec__descriptor, grid,
                                  (void *)&spec->grid, err)
                : rumor_fail_memory(err, "the job");
}

static rumor_status check_fits_here(const run_request *asked, Rumor__V1__JobSpec *spec,
                                    rumor_error *err)
{
    if (spec->workers > RUMOR_MAX_LOCAL_WORKERS) {
        return rumor_fail(err, RUMOR_INVALID,
                          "workers: at most %d on one machine; for more, see 'rumor serve'",
                          RUMOR_MAX_LOCAL_WORKERS);
    }
    if (!spec->model && !asked->command) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "the job has no `model`, so it needs your command: add -- python train.py");
    }
    if (asked->supervision.kill_one && spec->workers < 2) {
        return rumor_fail(err, RUMOR_INVALID, "--kill-one needs at least 2 workers");
    }
    rumor_job_input inputs[RUMOR_MAX_JOB_INPUTS];
    size_t count = rumor_job_inputs(spec, inputs);
    for (size_t i = 0; i < count; i++) {
        if (**inputs[i].path && access(*inputs[i].path, R_OK) != 0) {
            return rumor_fail(err, RUMOR_INVALID, "%s: cannot read %s: %s", inputs[i].field,
                              *inputs[i].path, strerror(errno));
        }
    }
    return RUMOR_OK;
}

static rumor_status make_job(rumor_arena *arena, const run_request *asked,
                             Rumor__V1__JobSpec **spec, rumor_error *err)
{
    if (!asked->path && !asked->command) {
        return rumor_fail(err, RUMOR_INVALID,
                          "give a job file, or a command as in: rumor run -n 4 -- python train.py");
    }
    RUMOR_TRY(asked->path ? rumor_job_file_load(arena, asked->path, spec, err) : RUMOR_OK);
    RUMOR_TRY(apply_flags(arena, asked, spec, err));
    if (!asked->path && (*spec)->workers == 0) {
        return rumor_fail(err, RUMOR_INVALID, "workers: say how many, as in -n 4");
    }
    RUMOR_TRY(asked->shards ? split_replicas(arena, asked->shards, *spec, err) : RUMOR_OK);
    if ((*spec)->launch) {
        fputs("The job's `launch` is left out: its workers run on this machine\n", stderr);
        (*spec)->launch = NULL;
    }
    RUMOR_TRY(rumor_spec_normalize(arena, *spec, err));
    return check_fits_here(asked, *spec, err);
}

static rumor_status run(rumor_arena *arena, void *context, rumor_error *err)
{
    const run_request *asked = context;
    Rumor__V1__JobSpec *spec = NULL;
    char *worker[2] = {NULL};
    RUMOR_TRY(make_job(arena, asked, &spec, err));
    RUMOR_TRY(asked->command ? RUMOR_OK : rumor_worker_path(arena, &worker[0], err));
    rumor_supervision supervision = asked->supervision;
    supervision.crew.command = asked->command ? asked->command : worker;

    Rumor__V1__Job *job = NULL;
    rumor_status status = rumor_supervise(arena, spec, &supervision, &job, err);
    if (job && supervision.crew.keep_stdout) {
        RUMOR_TRY(rumor_cli_print_json(job, err));
    } else if (job && rumor_job_is(job, "succeeded")) {
        rumor_job_print(job);
    }
    return status;
}

/* One more of "a, b or c". */
static void add_choice(char help[HELP_BYTES], const char *name, size_t index, size_t count)
{
    size_t used = index == 0 ? 0 : strlen(help);
    const char *joint = index + 1 < count ? ", " : " or ";
    snprintf(help + used, HELP_BYTES - used, "%s%s", index == 0 ? "" : joint, name);
}

static void list_choices(void)
{
    add_choice(algorithm_help, RUMOR_AUTO, 0, 1 + rumor_method_count);
    for (size_t i = 0; i < rumor_method_count; i++) {
        add_choice(algorithm_help, rumor_methods[i].name, 1 + i, 1 + rumor_method_count);
    }
    for (size_t i = 0; i < rumor_wire_count; i++) {
        add_choice(wire_help, rumor_wires[i].name, i, rumor_wire_count);
    }
}

int rumor_command_run(int argc, char **argv)
{
    list_choices();
    run_request asked = {0};
    rumor_supervision *how = &asked.supervision;
    const rumor_flag own[] = {
        {"shards", "N", "Workers that share one copy of the model, as under FSDP",
         .text = &asked.shards},
        {"kill-one", NULL, "Kill a worker halfway, to watch the job recover", .on = &how->kill_one},
        {"port", "PORT", "The dashboard's port; by default a free one", .count = &how->port},
        {"json", NULL, "Print the finished job as JSON, and all else to standard error",
         .on = &how->crew.keep_stdout},
    };
    rumor_flag flags[RUMOR_COUNT(settings) + RUMOR_CREW_FLAGS + RUMOR_COUNT(own)];
    for (size_t i = 0; i < RUMOR_COUNT(settings); i++) {
        flags[i] = (rumor_flag){settings[i].name, settings[i].value, settings[i].help,
                                .text = &asked.values[i]};
    }
    flags[0].letter = 'n';
    rumor_crew_flags(&how->crew, flags + RUMOR_COUNT(settings));
    memcpy(flags + RUMOR_COUNT(settings) + RUMOR_CREW_FLAGS, own, sizeof own);
    const rumor_usage usage = {
        .synopsis = "[JOB] [FLAGS] [-- COMMAND...]",
        .about =
            "Train on this machine. JOB is a JSON or YAML file, and flags override its fields.\n"
            "COMMAND is your own training loop, started once for each worker.\n\n"
            "  rumor run examples/fashion.json\n"
            "  rumor run -n 4 -- python train.py",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "JOB",
        .operand = &asked.path,
        .command = &asked.command,
    };
    return rumor_cli_main(&usage, argc, argv, run, &asked);
}
