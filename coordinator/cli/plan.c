/* `rumor plan`: check a job and show its plan, offline. */
#include "coordinator/plan/plan.h"

#include "common/macros.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/cli/job_file.h"
#include "coordinator/plan/spec.h"

struct plan_request {
    const char *path;
    bool json;
    bool dot;
};

static rumor_status show_plan(rumor_arena *arena, void *context, rumor_error *err)
{
    const struct plan_request *request = context;
    if (request->json && request->dot) {
        return rumor_fail(err, RUMOR_INVALID, "give either --json or --dot");
    }
    Rumor__V1__JobSpec *spec;
    Rumor__V1__Plan *plan;
    RUMOR_TRY(rumor_job_file_load(arena, request->path, &spec, err));
    RUMOR_TRY(rumor_spec_normalize(arena, spec, err));
    RUMOR_TRY(rumor_plan_create(arena, spec, &plan, err));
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
    };
    const rumor_usage usage = {
        .synopsis = "JOB [--json | --dot]",
        .about = "Check a job without running it. Show its operators, chains and tasks, each\n"
                 "rank's memory and traffic, the optimizer's passes, and the bytes that a node\n"
                 "sends a step beside all-reduce's.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
        .operand_name = "JOB",
        .operand = &request.path,
    };
    return rumor_cli_main(&usage, argc, argv, show_plan, &request);
}
