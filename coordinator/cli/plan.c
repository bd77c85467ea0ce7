/* `rumor plan`: check a job and show its plan, offline. */
#include "coordinator/plan/plan.h"

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/plan/amounts.h"
#include "coordinator/plan/spec.h"

struct plan_request {
    const char *path;
    bool json;
    bool dot;
    const char *bandwidth;
    const char *step_time;
    const char *round_trip;
    const char *parameters;
    const char *workers;
    uint32_t host_workers;
};

static bool asks_for_forecast(const struct plan_request *request)
{
    return request->bandwidth || request->step_time || request->round_trip || request->parameters ||
           request->host_workers;
}

static rumor_status read_network(const struct plan_request *request, rumor_network *network,
                                 rumor_error *err)
{
    if (!request->bandwidth || !request->step_time) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a forecast needs both --bandwidth and --step-time, as in: "
                          "--bandwidth 1Gbit --step-time 0.5");
    }
    *network = (rumor_network){.host_workers = request->host_workers};
    RUMOR_TRY(rumor_read_rate("--bandwidth", request->bandwidth, &network->bytes_per_second, err));
    RUMOR_TRY(rumor_read_seconds("--step-time", request->step_time, &network->step_seconds, err));
    if (request->round_trip) {
        RUMOR_TRY(rumor_read_delay("--round-trip", request->round_trip,
                                   &network->round_trip_seconds, err));
    }
    return request->parameters
               ? rumor_read_count("--parameters", request->parameters, &network->parameters, err)
               : RUMOR_OK;
}

static rumor_status read_job(rumor_arena *arena, const struct plan_request *request,
                             Rumor__V1__JobSpec **spec, rumor_error *err)
{
    if (request->path) {
        RUMOR_TRY(rumor_job_file_load(arena, request->path, spec, err));
    } else if (!request->parameters || !request->workers) {
        return rumor_fail(err, RUMOR_INVALID,
                          "JOB is missing; without one, give --parameters and --workers, as in: "
                          "--parameters 124M -n 8");
    } else {
        *spec = rumor_message_new(arena, &rumor__v1__job_spec__descriptor);
        if (!*spec) {
            return rumor_fail_memory(err, "the job");
        }
        (*spec)->name = "local";
    }
    RUMOR_TRY(request->workers
                  ? rumor_flags_count("--workers", request->workers, &(*spec)->workers, err)
                  : RUMOR_OK);
    return rumor_spec_normalize(arena, *spec, err);
}

static rumor_status check_size_is_known(const Rumor__V1__JobSpec *spec,
                                        const rumor_network *network, rumor_error *err)
{
    if (network->host_workers > spec->workers) {
        return rumor_fail(err, RUMOR_INVALID, "--host-workers: the job has only %u workers",
                          spec->workers);
    }
    if (!spec->model && network->parameters == 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the job declares no model, so give its size, as in --parameters 124M");
    }
    if (spec->model && network->parameters > 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "--parameters: the job declares its model, so leave this out");
    }
    return RUMOR_OK;
}

static rumor_status show_plan(rumor_arena *arena, void *context, rumor_error *err)
{
    const struct plan_request *request = context;
    if (request->json && request->dot) {
        return rumor_fail(err, RUMOR_INVALID, "give either --json or --dot");
    }
    Rumor__V1__JobSpec *spec = NULL;
    Rumor__V1__Plan *plan;
    rumor_network network = {0};
    bool forecasts = asks_for_forecast(request);
    RUMOR_TRY(forecasts ? read_network(request, &network, err) : RUMOR_OK);
    RUMOR_TRY(read_job(arena, request, &spec, err));
    RUMOR_TRY(forecasts ? check_size_is_known(spec, &network, err) : RUMOR_OK);
    RUMOR_TRY(rumor_plan_create(arena, spec, &plan, err));
    RUMOR_TRY(forecasts ? rumor_plan_add_forecast(arena, spec, &network, plan, err) : RUMOR_OK);
    if (request->json) {
        return rumor_cli_print_json(plan, err);
    }
    if (request->dot) {
        rumor_plan_write_dot(plan, stdout);
    } else {
        rumor_plan_write_text(plan, stdout);
    }
    return RUMOR_OK;
}

int rumor_command_plan(int argc, char **argv)
{
    struct plan_request request = {0};
    const rumor_flag flags[] = {
        {"json", NULL, "Print JSON", .on = &request.json},
        {"dot", NULL, "Print a drawing for Graphviz", .on = &request.dot},
        {"bandwidth", "RATE", "Of each host's link, such as 1Gbit or 12MB/s",
         .text = &request.bandwidth},
        {"step-time", "TIME", "A step's computation on one worker, such as 0.5 or 50ms",
         .text = &request.step_time},
        {"round-trip", "TIME", "Between two hosts (none)", .text = &request.round_trip},
        {"parameters", "N", "The size of a model that is not declared, such as 124M",
         .text = &request.parameters},
        {"workers", "N", "In place of the job's", .text = &request.workers, .letter = 'n'},
        {"host-workers", "N", "Workers that share a host's link (a pod's, or 1)",
         .count = &request.host_workers},
    };
    const rumor_usage usage = {
        .synopsis = "[JOB] [FLAGS]",
        .about = "Check a job without running it. Show its operators, chains and tasks, each\n"
                 "rank's memory and traffic, the optimizer's passes, and the bytes that a node\n"
                 "sends a step beside all-reduce's. With --bandwidth and --step-time, also what\n"
                 "`auto` would choose, and the expected time a step.\n\n"
                 "  rumor plan job.yaml --bandwidth 1Gbit --step-time 0.5\n"
                 "  rumor plan --parameters 124M -n 8 --bandwidth 1Gbit --step-time 0.5",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "JOB",
        .operand = &request.path,
        .operand_is_optional = true,
    };
    return rumor_cli_main(&usage, argc, argv, show_plan, &request);
}
