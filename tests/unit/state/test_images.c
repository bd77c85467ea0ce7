/* State into images and back, under any split. */
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"

enum { MOST_SHARDS = 8 };

static const rumor_scope all = {.kind = RUMOR_SCOPE_ALL};

static void capture_shards(rumor_scope scope, uint32_t shards, rumor_safetensors *images)
{
    for (uint32_t shard = 0; shard < shards; shard++) {
        test_rank rank;
        rank_open(&rank, "adam", shard, shards);
        rank_train(&rank);
        ASSERT_OK(capture_state(&rank.state, &(rumor_capture){.scope = scope}, NULL, &images[shard],
                                &err));
        rank_close(&rank);
    }
}

static void free_images(rumor_safetensors *images, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        rumor_safetensors_free(&images[i]);
    }
}

static void state_loads_under_any_other_split(void **unused)
{
    (void)unused;
    test_rank whole;
    rank_open(&whole, "adam", 0, 1);
    rank_train(&whole);
    for (uint32_t saved = 1; saved <= MOST_SHARDS; saved++) {
        rumor_safetensors images[MOST_SHARDS];
        const rumor_safetensors *list[MOST_SHARDS];
        capture_shards(all, saved, images);
        for (uint32_t i = 0; i < saved; i++) {
            list[i] = &images[i];
        }
        for (uint32_t shards = 1; shards <= 4; shards++) {
            for (uint32_t shard = 0; shard < shards; shard++) {
                test_rank rank;
                rank_open(&rank, "adam", shard, shards);
                ASSERT_OK(rumor_state_load(&rank.state, all, list, saved, NULL, &err));
                rank_assert_matches(&rank, &whole);
                rank_close(&rank);
            }
        }
        free_images(images, saved);
    }
    rank_close(&whole);
}

static void missing_rows_are_refused_by_name(void **unused)
{
    (void)unused;
    rumor_safetensors images[2];
    capture_shards(all, 2, images);
    const rumor_safetensors *first = &images[0];
    test_rank rank;
    rank_open(&rank, "adam", 0, 1);
    ASSERT_FAILS(rumor_state_load(&rank.state, all, &first, 1, NULL, &err), RUMOR_INVALID,
                 "'weight' is incomplete");
    rank_close(&rank);
    free_images(images, 2);
}

static void another_shape_or_type_is_refused_by_name(void **unused)
{
    (void)unused;
    static const struct {
        uint64_t shape[2];
        rumor_dtype dtype;
        const char *words;
    } cases[] = {
        {{ROWS, COLUMNS + 1}, RUMOR_FP32, "'weight' is stored as fp32 [7, 4]"},
        {{ROWS + 1, COLUMNS}, RUMOR_FP32, "'weight' is stored as fp32 [8, 3]"},
        {{ROWS, COLUMNS}, RUMOR_BF16, "'weight' is stored as bf16 [7, 3]"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rumor_stored_tensor stored = {
            .name = "weight", .dtype = cases[i].dtype, .dims = 2, .shape = cases[i].shape};
        rumor_safetensors image;
        const rumor_safetensors *list = &image;
        ASSERT_OK(rumor_safetensors_create(&stored, 1, NULL, 0, &image, &err));
        test_rank rank;
        rank_open(&rank, "adam", 0, 1);
        ASSERT_FAILS(rumor_state_load(&rank.state, all, &list, 1, NULL, &err), RUMOR_INVALID,
                     cases[i].words);
        rank_close(&rank);
        rumor_safetensors_free(&image);
    }
}

static void a_narrow_scope_moves_nothing_else(void **unused)
{
    (void)unused;
    rumor_scope replicated = {.kind = RUMOR_SCOPE_REPLICATED};
    rumor_safetensors image;
    const rumor_safetensors *list = &image;
    capture_shards(replicated, 1, &image);
    assert_null(rumor_safetensors_find(&image, "weight"));
    test_rank rank;
    rank_open(&rank, "adam", 0, 1);
    ASSERT_OK(rumor_state_load(&rank.state, replicated, &list, 1, NULL, &err));
    assert_float_equal(rank.bias[0], 0.1, 1e-6);
    assert_true(rank.weight[1] == 0 && rank.count == 0);
    rank_close(&rank);
    rumor_safetensors_free(&image);
}

static void strided_tensors_are_stored_row_major(void **unused)
{
    (void)unused;
    float by_column[] = {0, 3, 1, 4, 2, 5};
    const uint64_t shape[] = {2, 3};
    const uint64_t strides[] = {1, 2};
    rumor_tensor tensor = {.size = sizeof tensor,
                           .name = "w",
                           .data = by_column,
                           .shape = shape,
                           .strides = strides,
                           .dims = 2};
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = 1,
                                       .tensors = &tensor,
                                       .description = "{\"kind\": \"sgd\"}"};
    rumor_device device;
    rumor_state state = {.device = &device, .weight = 1};
    ASSERT_OK(rumor_device_open("cpu", &device, &err));
    ASSERT_OK(rumor_optimizer_create(&options, &state.optimizer, &err));
    state.layout = rumor_engine_describe(state.optimizer);

    rumor_safetensors image;
    const rumor_safetensors *list = &image;
    ASSERT_OK(capture_state(&state, &(rumor_capture){.scope = all}, NULL, &image, &err));
    const float by_row[] = {0, 1, 2, 3, 4, 5};
    assert_memory_equal(rumor_safetensors_find(&image, "w")->data, by_row, sizeof by_row);
    memset(by_column, 0, sizeof by_column);
    ASSERT_OK(rumor_state_load(&state, all, &list, 1, NULL, &err));
    assert_memory_equal(by_column, ((const float[]){0, 3, 1, 4, 2, 5}), sizeof by_column);
    rumor_safetensors_free(&image);
    rumor_optimizer_destroy(state.optimizer);
}

/* A tensor of `shape` whose every element holds its row-major position. */
static void check_strided_reads(const uint64_t shape[3], const uint64_t strides[3], bool is_host)
{
    size_t count = shape[0] * shape[1] * shape[2];
    int32_t *values = malloc(2 * count * sizeof *values);
    int32_t *read = malloc(count * sizeof *read);
    for (size_t i = 0; i < count; i++) {
        values[i / shape[2] / shape[1] * strides[0] + i / shape[2] % shape[1] * strides[1] +
               i % shape[2] * strides[2]] = (int32_t)i;
    }
    rumor_device device;
    ASSERT_OK(rumor_device_open("cpu", &device, &err));
    device.is_host = is_host;
    rumor_outline outline = {
        .tensors = &(rumor_stored_tensor){.dtype = RUMOR_INT32, .dims = 3, .shape = shape},
        .sources = &(rumor_source){values, RUMOR_INT32, strides, 0},
        .device = &device};
    for (size_t first = 0, some = 1; first < count; first += some, some = 2 * some + 1) {
        some = RUMOR_MIN(some, count - first);
        ASSERT_OK(rumor_outline_read(&outline, 0, first * sizeof *read, some * sizeof *read,
                                     read + first, NULL, &err));
    }
    for (size_t i = 0; i < count; i++) {
        if (read[i] != (int32_t)i) {
            FAIL("element %zu is %d", i, read[i]);
        }
    }
    rumor_outline_free(&outline);
    free(values);
    free(read);
}

static void any_run_of_a_strided_tensor_can_be_read(void **unused)
{
    (void)unused;
    /* Larger than the window that a GPU's memory comes through. */
    const uint64_t shape[] = {70, 130, 150};
    const uint64_t orders[][3] = {{1, 70, 70 * 130}, {130 * 150, 1, 130}, {2 * 130 * 150, 300, 2}};
    for (size_t i = 0; i < RUMOR_COUNT(orders); i++) {
        check_strided_reads(shape, orders[i], true);
        check_strided_reads(shape, orders[i], false);
    }
}

/* Both save hooks use one buffer, as they may. */
typedef struct {
    char buffer;
    char extra;
    char own;
    int is_own; /* -1 until `restore_own` is called */
} program;

static rumor_status give(program *self, char byte, const void **bytes, size_t *size)
{
    self->buffer = byte;
    *bytes = &self->buffer;
    *size = 1;
    return RUMOR_OK;
}

static rumor_status save(void *self, const void **bytes, size_t *size, rumor_error *err)
{
    (void)err;
    return give(self, 'e', bytes, size);
}

static rumor_status save_own(void *self, const void **bytes, size_t *size, rumor_error *err)
{
    (void)err;
    return give(self, 'o', bytes, size);
}

static rumor_status restore(void *self, const void *bytes, size_t size, rumor_error *err)
{
    (void)err;
    memcpy(&((program *)self)->extra, bytes, size);
    return RUMOR_OK;
}

static rumor_status restore_own(void *self, const void *bytes, size_t size, uint32_t is_own,
                                rumor_error *err)
{
    (void)err;
    memcpy(&((program *)self)->own, bytes, size);
    ((program *)self)->is_own = (int)is_own;
    return RUMOR_OK;
}

static void a_heal_gives_own_state_only_to_a_newcomer(void **unused)
{
    (void)unused;
    static const struct {
        uint32_t step;
        bool has_own_state;
        char own;
        int is_own;
    } cases[] = {{5, false, 'o', 0}, {5, true, 0, -1}, {0, false, 0, -1}};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        program self = {.is_own = -1};
        test_rank rank;
        rank_open(&rank, "sgd", 0, 1);
        rank.state.hooks = (rumor_hooks){.context = &self,
                                         .save = save,
                                         .restore = restore,
                                         .save_own = save_own,
                                         .restore_own = restore_own};
        rank.state.progress.step = cases[i].step;
        rank.state.stretch = (rumor_stretch){2, 3, 4, 1ULL << 40};
        rumor_safetensors image;
        const rumor_safetensors *list = &image;
        ASSERT_OK(capture_state(&rank.state, &(rumor_capture){0}, NULL, &image, &err));
        rank.state.stretch = (rumor_stretch){0};
        rank.state.has_own_state = cases[i].has_own_state;
        ASSERT_OK(rumor_state_load(&rank.state, all, &list, 1, NULL, &err));
        assert_true(self.extra == 'e' && self.own == cases[i].own);
        assert_int_equal(self.is_own, cases[i].is_own);
        assert_int_equal(rank.state.stretch.resizes, 2);
        assert_int_equal(rumor_stretch_batches(&rank.state.stretch, 6), (1ULL << 40) + 6);
        rumor_safetensors_free(&image);
        rank_close(&rank);
    }
}

static void a_transient_tensor_may_be_missing_or_of_another_shape(void **unused)
{
    (void)unused;
    for (int stored_size = 0; stored_size <= 3; stored_size++) {
        test_rank saver;
        rank_open_with_cache(&saver, (uint64_t)stored_size);
        saver.cache[0] = 1;
        rumor_safetensors image;
        const rumor_safetensors *list = &image;
        ASSERT_OK(capture_state(&saver.state, &(rumor_capture){0}, NULL, &image, &err));
        test_rank rank;
        rank_open_with_cache(&rank, 2);
        rank.cache[0] = 9;
        ASSERT_OK(rumor_state_load(&rank.state, all, &list, 1, NULL, &err));
        assert_float_equal(rank.cache[0], stored_size == 2 ? 1 : 9, 0);
        rumor_safetensors_free(&image);
        rank_close(&rank);
        rank_close(&saver);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(state_loads_under_any_other_split),
        cmocka_unit_test(missing_rows_are_refused_by_name),
        cmocka_unit_test(another_shape_or_type_is_refused_by_name),
        cmocka_unit_test(a_narrow_scope_moves_nothing_else),
        cmocka_unit_test(strided_tensors_are_stored_row_major),
        cmocka_unit_test(any_run_of_a_strided_tensor_can_be_read),
        cmocka_unit_test(a_heal_gives_own_state_only_to_a_newcomer),
        cmocka_unit_test(a_transient_tensor_may_be_missing_or_of_another_shape),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
