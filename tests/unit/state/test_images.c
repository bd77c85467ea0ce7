/* State into images and back, under any split. */
#include <stdio.h>
#include <unistd.h>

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
        ASSERT_OK(rumor_state_capture(&rank.state, &(rumor_capture){.scope = scope}, NULL,
                                      &images[shard], &err));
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
    ASSERT_OK(rumor_state_capture(&state, &(rumor_capture){.scope = all}, NULL, &image, &err));
    const float by_row[] = {0, 1, 2, 3, 4, 5};
    assert_memory_equal(rumor_safetensors_find(&image, "w")->data, by_row, sizeof by_row);
    memset(by_column, 0, sizeof by_column);
    ASSERT_OK(rumor_state_load(&state, all, &list, 1, NULL, &err));
    assert_memory_equal(by_column, ((const float[]){0, 3, 1, 4, 2, 5}), sizeof by_column);
    rumor_safetensors_free(&image);
    rumor_optimizer_destroy(state.optimizer);
}

static void the_model_file_holds_whole_tensors_alone(void **unused)
{
    (void)unused;
    char path[] = "/tmp/rumor-model-XXXXXX";
    close(mkstemp(path));
    rumor_safetensors images[MOST_SHARDS];
    capture_shards((rumor_scope){.kind = RUMOR_SCOPE_MODEL}, MOST_SHARDS, images);
    ASSERT_OK(rumor_model_file_write(path, images, MOST_SHARDS, &err));
    free_images(images, MOST_SHARDS);

    test_rank whole;
    rank_open(&whole, "adam", 0, 1);
    rank_train(&whole);
    rumor_safetensors model;
    ASSERT_OK(rumor_safetensors_open(path, &model, &err));
    assert_int_equal(model.count, 3);
    const rumor_stored_tensor *weight = rumor_safetensors_find(&model, "weight");
    assert_int_equal(weight->shape[0], ROWS);
    assert_memory_equal(weight->data, whole.weight, sizeof whole.weight);
    rumor_safetensors_free(&model);
    rank_close(&whole);
    unlink(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(state_loads_under_any_other_split),
        cmocka_unit_test(missing_rows_are_refused_by_name),
        cmocka_unit_test(another_shape_or_type_is_refused_by_name),
        cmocka_unit_test(a_narrow_scope_moves_nothing_else),
        cmocka_unit_test(strided_tensors_are_stored_row_major),
        cmocka_unit_test(the_model_file_holds_whole_tensors_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
