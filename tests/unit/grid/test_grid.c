/* The queries of the process grid, and a job's way of writing one. */
#include "common/grid_message.h"
#include "common/macros.h"
#include "proto/json.h"
#include "tests/unit/check.h"

#define NAMES(...) ((const char *const[]){__VA_ARGS__})
#define NUMBERS(...) ((const uint32_t[]){__VA_ARGS__})

/* `call` fills `ranks` and `count`. */
#define ASSERT_RANKS(call, ...)                                                                    \
    do {                                                                                           \
        uint32_t ranks[ROOM];                                                                      \
        uint32_t count;                                                                            \
        assert_int_equal(call, RUMOR_OK);                                                          \
        assert_int_equal(count, RUMOR_COUNT(NUMBERS(__VA_ARGS__)));                                \
        assert_memory_equal(ranks, NUMBERS(__VA_ARGS__), count * sizeof *ranks);                   \
    } while (0)

#define ASSERT_REFUSED(call, words) ASSERT_FAILS(call, RUMOR_INVALID, words)

enum { ROOM = 12 };

static rumor_grid *grid; /* pipe 3, data 2, model 2 */
static rumor_grid *flat; /* row 2, column 120 */

static int create_grids(void **state)
{
    (void)state;
    return rumor_grid_create(NAMES("pipe", "data", "model"), NUMBERS(3, 2, 2), 3, &grid, NULL) ||
           rumor_grid_create(NAMES("row", "column"), NUMBERS(2, 120), 2, &flat, NULL);
}

static int destroy_grids(void **state)
{
    (void)state;
    rumor_grid_destroy(grid);
    rumor_grid_destroy(flat);
    return 0;
}

static void axes_have_names_and_sizes(void **state)
{
    (void)state;
    assert_int_equal(rumor_grid_rank_count(grid), 12);
    assert_int_equal(rumor_grid_axis_count(grid), 3);
    assert_string_equal(rumor_grid_axis_name(grid, 2), "model");
    assert_null(rumor_grid_axis_name(grid, 3));
    assert_int_equal(rumor_grid_axis_size(grid, "pipe"), 3);
    assert_int_equal(rumor_grid_axis_size(grid, "expert"), 0);
    assert_int_equal(rumor_grid_axis_size(flat, "data"), 0);
}

static void ranks_are_row_major(void **state)
{
    (void)state;
    uint32_t coord[3];
    uint32_t found;
    for (uint32_t rank = 0; rank < 12; rank++) {
        assert_int_equal(rumor_grid_coord(grid, rank, coord, NULL), RUMOR_OK);
        assert_memory_equal(coord, NUMBERS(rank / 4, rank / 2 % 2, rank % 2), sizeof coord);
        assert_int_equal(rumor_grid_rank(grid, NAMES("model", "pipe", "data"),
                                         NUMBERS(coord[2], coord[0], coord[1]), 3, &found, NULL),
                         RUMOR_OK);
        assert_int_equal(found, rank);
    }
    ASSERT_REFUSED(rumor_grid_coord(grid, 12, coord, &err), "rank 12 is out of range");
    ASSERT_REFUSED(rumor_grid_rank(flat, NAMES("row"), NUMBERS(1), 1, &found, &err),
                   "'column' is missing");
    ASSERT_REFUSED(rumor_grid_rank(flat, NAMES("row", "column"), NUMBERS(2, 0), 2, &found, &err),
                   "index 2 is out of range");
    ASSERT_REFUSED(rumor_grid_rank(flat, NAMES("row", "row"), NUMBERS(0, 0), 2, &found, &err),
                   "twice");
    ASSERT_REFUSED(rumor_grid_rank(flat, NAMES("row", "col"), NUMBERS(0, 0), 2, &found, &err),
                   "no axis 'col'");
}

static void slices_filters_and_groups_list_their_ranks(void **state)
{
    (void)state;
    ASSERT_RANKS(rumor_grid_slice(grid, "data", 1, ranks, ROOM, &count, NULL), 2, 3, 6, 7, 10, 11);
    ASSERT_RANKS(rumor_grid_filter(grid, NAMES("model", "pipe"), NUMBERS(1, 2), 2, ranks, ROOM,
                                   &count, NULL),
                 9, 11);
    ASSERT_RANKS(rumor_grid_groups(grid, "data", ranks, ROOM, &count, NULL), 0, 2, 1, 3, 4, 6, 5, 7,
                 8, 10, 9, 11);
    ASSERT_RANKS(rumor_grid_groups(grid, "pipe", ranks, ROOM, &count, NULL), 0, 4, 8, 1, 5, 9, 2, 6,
                 10, 3, 7, 11);
    uint32_t count = 1;
    assert_int_equal(rumor_grid_groups(grid, "expert", NULL, 0, &count, NULL), RUMOR_OK);
    assert_int_equal(count, 0);
}

static void a_short_array_is_told_the_count_and_left_alone(void **state)
{
    (void)state;
    uint32_t ranks[4] = {99};
    uint32_t count = 0;
    assert_int_equal(rumor_grid_slice(grid, "pipe", 1, NULL, 0, &count, NULL), RUMOR_OK);
    assert_int_equal(count, 4);
    assert_int_equal(rumor_grid_slice(grid, "pipe", 1, ranks, 3, &count, NULL), RUMOR_EXHAUSTED);
    assert_int_equal(rumor_grid_groups(grid, "pipe", ranks, 4, &count, NULL), RUMOR_EXHAUSTED);
    assert_true(ranks[0] == 99 && count == 12);
    assert_int_equal(rumor_grid_slice(grid, "pipe", 1, ranks, 4, &count, NULL), RUMOR_OK);

    char label[sizeof "model_01"];
    size_t size;
    assert_int_equal(rumor_grid_label(grid, 1, NULL, label, sizeof label - 1, &size, NULL),
                     RUMOR_EXHAUSTED);
    assert_int_equal(size, sizeof label);
    assert_int_equal(rumor_grid_label(grid, 1, NULL, label, size, &size, NULL), RUMOR_OK);
    assert_string_equal(label, "model_01");
}

static void labels_follow_their_options(void **state)
{
    (void)state;
    const struct {
        const rumor_grid *grid;
        uint32_t rank;
        rumor_label_options options;
        const char *want;
    } cases[] = {
        {grid, 11, {0}, "model_01"},
        {flat, 239, {0}, "row_01-column_119"},
        {grid, 6, {.omit = NAMES("model"), .omit_count = 0}, "pipe_01-data_01-model_00"},
        {grid, 6, {.omit = NAMES("model", "other"), .omit_count = 2}, "pipe_01-data_01"},
        {flat, 0, {.omit = NAMES("row", "column"), .omit_count = 2}, ""},
        {flat, 3, {.inner = "→", .outer = "%s"}, "row→00%scolumn→03"},
        {flat, 3, {.inner = "", .outer = ""}, "row00column03"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_label_options options = cases[i].options;
        options.size = sizeof options;
        char label[64] = "stale";
        size_t size;
        assert_int_equal(rumor_grid_label(cases[i].grid, cases[i].rank, &options, label,
                                          sizeof label, &size, NULL),
                         RUMOR_OK);
        assert_string_equal(label, cases[i].want);
        assert_int_equal(size, strlen(label) + 1);
    }
}

static void a_rank_sees_its_pipeline(void **state)
{
    (void)state;
    const struct {
        const rumor_grid *grid;
        uint32_t rank;
        rumor_pipeline_view want;
    } cases[] = {
        {grid, 1, {sizeof(rumor_pipeline_view), 0, 3, 0, 2, 1, 2, true, false}},
        {grid, 6, {sizeof(rumor_pipeline_view), 1, 3, 1, 2, 0, 2, false, false}},
        {grid, 8, {sizeof(rumor_pipeline_view), 2, 3, 0, 2, 0, 2, false, true}},
        {flat, 7, {sizeof(rumor_pipeline_view), 0, 1, 0, 1, 0, 1, true, true}},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        rumor_pipeline_view view = {.size = sizeof view};
        assert_int_equal(rumor_grid_pipeline_view(cases[i].grid, cases[i].rank, &view, NULL),
                         RUMOR_OK);
        assert_memory_equal(&view, &cases[i].want, sizeof view);
    }
    ASSERT_REFUSED(rumor_grid_pipeline_view(grid, 0, &(rumor_pipeline_view){0}, &err), "size");
    ASSERT_RANKS(rumor_grid_replica_ranks(grid, 5, ranks, ROOM, &count, NULL), 0, 1, 4, 5, 8, 9);
    uint32_t all;
    assert_int_equal(rumor_grid_replica_ranks(flat, 5, NULL, 0, &all, NULL), RUMOR_OK);
    assert_int_equal(all, 240);
}

static void a_rank_finds_its_like_at_another_stage(void **state)
{
    (void)state;
    uint32_t found;
    assert_int_equal(rumor_grid_stage_rank(grid, 3, 2, NULL, NULL, 0, &found, NULL), RUMOR_OK);
    assert_int_equal(found, 11);
    assert_int_equal(rumor_grid_stage_rank(grid, 3, 1, NAMES("data"), NUMBERS(0), 1, &found, NULL),
                     RUMOR_OK);
    assert_int_equal(found, 5);
    assert_int_equal(rumor_grid_stage_rank(flat, 7, 0, NULL, NULL, 0, &found, NULL), RUMOR_OK);
    assert_int_equal(found, 7);
    ASSERT_REFUSED(rumor_grid_stage_rank(flat, 7, 1, NULL, NULL, 0, &found, &err),
                   "'pipe' has 0 to");
    ASSERT_REFUSED(rumor_grid_stage_rank(grid, 3, 1, NAMES("pipe"), NUMBERS(0), 1, &found, &err),
                   "by the stage");
}

static void prime_factors_are_dealt_to_pipe_and_data(void **state)
{
    (void)state;
    static const uint32_t cases[][3] = {
        {1, 1, 1},  {2, 2, 1},  {6, 2, 3},   {8, 4, 2},
        {12, 6, 2}, {49, 7, 7}, {60, 6, 10}, {4294967291, 4294967291, 1},
    };
    rumor_grid *dealt;
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        assert_int_equal(rumor_grid_create_pipe_data(cases[i][0], &dealt, NULL), RUMOR_OK);
        assert_int_equal(rumor_grid_axis_size(dealt, "pipe"), cases[i][1]);
        assert_int_equal(rumor_grid_axis_size(dealt, "data"), cases[i][2]);
        rumor_grid_destroy(dealt);
    }
    ASSERT_REFUSED(rumor_grid_create_pipe_data(0, &dealt, &err), "0 cannot be factored");
    assert_null(dealt);
}

/* The normalised grid as "axis=size;", or the refusal. */
static const char *normalized(rumor_arena *arena, const char *json, uint32_t workers)
{
    Rumor__V1__GridSpec *spec;
    rumor_error err;
    assert_int_equal(
        rumor_json_parse(arena, &rumor__v1__grid_spec__descriptor, json, strlen(json), &spec, NULL),
        RUMOR_OK);
    if (rumor_grid_normalize(arena, spec, workers, &err) != RUMOR_OK) {
        return rumor_arena_strdup(arena, err.message);
    }
    const char *text = "";
    for (size_t i = 0; i < spec->n_axes; i++) {
        text = rumor_arena_printf(arena, "%s%s=%u;", text, spec->axes[i], spec->dims[i]);
    }
    return text;
}

static void a_jobs_grid_is_completed_or_refused(void **state)
{
    (void)state;
    static const struct {
        const char *json;
        uint32_t workers;
        const char *want;
    } cases[] = {
        {"{}", 5, "data=5;"},
        {"{\"dims\":[5]}", 5, "data=5;"},
        {"{\"axes\":[\"model\"]}", 4, "model=4;"},
        {"{\"axes\":[\"pipe\",\"data\"]}", 12, "pipe=6;data=2;"},
        {"{\"axes\":[\"a\",\"b\"],\"dims\":[65537,65535]}", UINT32_MAX, "a=65537;b=65535;"},
        {"{\"axes\":[\"a\",\"b\"],\"dims\":[65536,65536]}", 4, "grid.dims: their product is above"},
        {"{\"axes\":[\"a\",\"b\"],\"dims\":[2,3]}", 4, "grid.dims: their product is 6, but"},
        {"{\"axes\":[\"data\",\"model\"]}", 4, "grid.dims: give one size for each axis"},
        {"{\"axes\":[\"a\"],\"dims\":[2,2]}", 4, "grid.dims: give one size for each axis"},
        {"{\"axes\":[\"a\",\"b\"],\"dims\":[2,0]}", 4, "grid.dims[1]: axis 'b' has size 0"},
        {"{\"axes\":[\"a\",\"a\"],\"dims\":[2,2]}", 4, "grid.axes[1]: the name 'a' is repeated"},
        {"{\"axes\":[\"\"]}", 4, "grid.axes[0]: an axis needs a name"},
    };
    rumor_arena arena = {0};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        const char *got = normalized(&arena, cases[i].json, cases[i].workers);
        if (strncmp(got, cases[i].want, strlen(cases[i].want)) != 0) {
            fail_msg("%s: %s", cases[i].json, got);
        }
    }
    rumor_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(axes_have_names_and_sizes),
        cmocka_unit_test(ranks_are_row_major),
        cmocka_unit_test(slices_filters_and_groups_list_their_ranks),
        cmocka_unit_test(a_short_array_is_told_the_count_and_left_alone),
        cmocka_unit_test(labels_follow_their_options),
        cmocka_unit_test(a_rank_sees_its_pipeline),
        cmocka_unit_test(a_rank_finds_its_like_at_another_stage),
        cmocka_unit_test(prime_factors_are_dealt_to_pipe_and_data),
        cmocka_unit_test(a_jobs_grid_is_completed_or_refused),
    };
    return cmocka_run_group_tests(tests, create_grids, destroy_grids);
}
