/* `rumor grid`: the ranks and groups of a process grid, offline. */
#include <stdio.h>
#include <string.h>

#include "common/grid_message.h"
#include "common/log.h"
#include "common/macros.h"
#include "common/utf8.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/flags.h"
#include "coordinator/plan/peers/peers.h"

struct grid_request {
    const char *axes;
    const char *dims;
    uint32_t workers;
    bool json;
};

/* The words between commas, without the spaces around them. An empty word stays, to be refused. */
static rumor_status split(rumor_arena *arena, const char *text, char ***words, size_t *count,
                          rumor_error *err)
{
    char *rest = rumor_arena_strdup(arena, text);
    *words = RUMOR_NEW(arena, char *, strlen(text) + 1);
    if (!rest || !*words) {
        return rumor_fail_memory(err, "a list");
    }
    for (*count = 0; rest;) {
        char *word = strsep(&rest, ",");
        word += strspn(word, " ");
        for (char *end = word + strlen(word); end > word && end[-1] == ' '; end--) {
            end[-1] = '\0';
        }
        (*words)[(*count)++] = word;
    }
    return RUMOR_OK;
}

static rumor_status read_dims(rumor_arena *arena, const char *text, Rumor__V1__GridSpec *spec,
                              rumor_error *err)
{
    char **words;
    RUMOR_TRY(split(arena, text, &words, &spec->n_dims, err));
    spec->dims = RUMOR_NEW(arena, uint32_t, spec->n_dims);
    if (!spec->dims) {
        return rumor_fail_memory(err, "a list");
    }
    for (size_t i = 0; i < spec->n_dims; i++) {
        RUMOR_TRY(rumor_flags_count("--dims", words[i], &spec->dims[i], err));
    }
    return RUMOR_OK;
}

static rumor_status read_spec(rumor_arena *arena, const struct grid_request *request,
                              Rumor__V1__GridSpec *spec, rumor_error *err)
{
    if (!request->dims && request->workers == 0) {
        return rumor_fail(err, RUMOR_INVALID, "give --dims, or at least 1 as --workers");
    }
    RUMOR_TRY(split(arena, request->axes, &spec->axes, &spec->n_axes, err));
    for (size_t i = 0; i < spec->n_axes; i++) {
        if (!rumor_utf8_is_valid(spec->axes[i], strlen(spec->axes[i]))) {
            return rumor_fail(err, RUMOR_INVALID, "--axes: name %zu is not UTF-8", i + 1);
        }
    }
    if (request->dims) {
        RUMOR_TRY(read_dims(arena, request->dims, spec, err));
    }
    return request->workers > 0 ? rumor_grid_normalize(arena, spec, request->workers, err)
                                : RUMOR_OK;
}

static void print_ranks(const Rumor__V1__Grid *grid)
{
    printf("rank");
    for (size_t axis = 0; axis < grid->n_groups; axis++) {
        rumor_log_scrub(grid->groups[axis]->axis);
        printf("  %5s", grid->groups[axis]->axis);
    }
    puts("  label");
    for (size_t i = 0; i < grid->n_ranks; i++) {
        const Rumor__V1__GridRank *rank = grid->ranks[i];
        printf("%4u", rank->rank);
        for (size_t axis = 0; axis < rank->n_coord; axis++) {
            printf("  %*u", RUMOR_MAX((int)strlen(grid->groups[axis]->axis), 5), rank->coord[axis]);
        }
        rumor_log_scrub(rank->label);
        printf("%s%s\n", rank->label[0] ? "  " : "", rank->label);
    }
}

static void print_groups(const Rumor__V1__AxisGroups *groups)
{
    printf("Groups along %s:", groups->axis);
    for (size_t i = 0; i < groups->n_lists; i++) {
        for (size_t j = 0; j < groups->lists[i]->n_ranks; j++) {
            printf("%s%u", j == 0 ? " {" : ", ", groups->lists[i]->ranks[j]);
        }
        putchar('}');
    }
    putchar('\n');
}

static rumor_status show(rumor_arena *arena, const rumor_grid *grid, bool json, rumor_error *err)
{
    if (rumor_grid_rank_count(grid) > RUMOR_MAX_NODES) {
        return rumor_fail(err, RUMOR_INVALID, "the grid has %u ranks; at most %d can be listed",
                          rumor_grid_rank_count(grid), RUMOR_MAX_NODES);
    }
    Rumor__V1__Grid *whole;
    RUMOR_TRY(rumor_grid_describe(arena, grid, &whole, err));
    if (json) {
        return rumor_cli_print_json(whole, err);
    }
    print_ranks(whole);
    putchar('\n');
    for (size_t axis = 0; axis < whole->n_groups; axis++) {
        print_groups(whole->groups[axis]);
    }
    return RUMOR_OK;
}

static rumor_status run(rumor_arena *arena, void *context, rumor_error *err)
{
    const struct grid_request *request = context;
    Rumor__V1__GridSpec spec = RUMOR__V1__GRID_SPEC__INIT;
    rumor_grid *grid;
    RUMOR_TRY(read_spec(arena, request, &spec, err));
    RUMOR_TRY(rumor_grid_from_spec(&spec, &grid, err));
    rumor_status status = show(arena, grid, request->json, err);
    rumor_grid_destroy(grid);
    return status;
}

int rumor_command_grid(int argc, char **argv)
{
    struct grid_request request = {0};
    const rumor_flag flags[] = {
        {"axes", "A,B", "Names of the axes; the last varies fastest", .text = &request.axes,
         .required = true},
        {"dims", "2,4", "Their sizes", .text = &request.dims},
        {"workers", "N", "Instead of --dims, for one axis or for pipe,data",
         .count = &request.workers, .letter = 'n'},
        {"json", NULL, "Print JSON", .on = &request.json},
    };
    const rumor_usage usage = {
        .synopsis = "--axes A,B --dims 2,4 [--json]",
        .about = "Show each rank's place in a process grid, and the groups along each axis.",
        .flags = flags,
        .flag_count = RUMOR_COUNT(flags),
    };
    return rumor_cli_main(&usage, argc, argv, run, &request);
}
