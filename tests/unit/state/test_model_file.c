/* The final model, out of its ranks' pieces and into its place. */
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"
#include "worker/state/model_file.h"

enum { MOST_SHARDS = 8 };

static rumor_status read_outline(void *outlines, size_t shard, size_t tensor, size_t offset,
                                 size_t bytes, void *to, rumor_error *err)
{
    return rumor_outline_read((rumor_outline *)outlines + shard, tensor, offset, bytes, to, NULL,
                              err);
}

/* Returns the name under which an earlier model was kept. */
static rumor_model_names publish(const char *output, const char *job_id, test_rank *ranks,
                                 size_t count, const rumor_group_values (*grouped)[3])
{
    rumor_outline outlines[MOST_SHARDS];
    rumor_safetensors headers[MOST_SHARDS];
    for (size_t i = 0; i < count; i++) {
        rumor_capture model = {.scope = {.kind = RUMOR_SCOPE_MODEL},
                               .grouped = grouped ? grouped[i] : NULL};
        ASSERT_OK(rumor_outline_draw(&ranks[i].state, &model, &outlines[i], &err));
        ASSERT_OK(rumor_outline_header(&outlines[i], &headers[i], &err));
    }
    rumor_destination *destination = NULL;
    ASSERT_OK(rumor_destination_open(output, &destination, &err));
    destination->patience_seconds = 60;
    rumor_model_names names = rumor_model_names_make(job_id, 1);
    rumor_model_shards pieces = {headers, count, read_outline, outlines};
    ASSERT_OK(rumor_model_write(destination, &names, &pieces, &err));
    ASSERT_OK(rumor_model_settle(destination, &names, true, &err));
    assert_true(rumor_destination_close(destination));
    for (size_t i = 0; i < count; i++) {
        rumor_outline_free(&outlines[i]);
        rumor_safetensors_free(&headers[i]);
    }
    return names;
}

static void assert_holds(const char *output, const char *file, size_t tensors, const char *name,
                         const void *values, size_t size)
{
    char path[PATH_MAX];
    rumor_safetensors model;
    ASSERT_OK(rumor_path_print(path, &err, "%s/%s", output, file));
    ASSERT_OK(rumor_safetensors_open(path, &model, &err));
    assert_int_equal(model.count, tensors);
    const rumor_stored_tensor *stored = rumor_safetensors_find(&model, name);
    assert_non_null(stored);
    assert_int_equal(stored->size, size);
    assert_memory_equal(stored->data, values, size);
    rumor_safetensors_free(&model);
}

static void it_holds_whole_tensors_and_no_transient_ones(void **output)
{
    test_rank whole;
    rank_open_with_cache(&whole, 2);
    rank_train(&whole);
    publish(*output, "job", &whole, 1, NULL);
    assert_holds(*output, RUMOR_MODEL_FILE, 3, "weight", whole.weight, sizeof whole.weight);

    test_rank ranks[MOST_SHARDS];
    for (uint32_t shard = 0; shard < MOST_SHARDS; shard++) {
        rank_open(&ranks[shard], "adam", shard, MOST_SHARDS);
        rank_train(&ranks[shard]);
    }
    publish(*output, "job", ranks, MOST_SHARDS, NULL);
    assert_holds(*output, RUMOR_MODEL_FILE, 3, "weight", whole.weight, sizeof whole.weight);
    for (uint32_t shard = 0; shard < MOST_SHARDS; shard++) {
        rank_close(&ranks[shard]);
    }
    rank_close(&whole);
}

static rumor_status list_model(void *context, const rumor_tensor **tensors, uint32_t *count,
                               rumor_error *err)
{
    (void)err;
    static const uint64_t twice[] = {2, COLUMNS};
    static const uint64_t repeating[] = {0, 1};
    static rumor_tensor listed[MOST_SHARDS][3];
    test_rank *rank = context;
    rumor_tensor *own = listed[rank->first_row];
    own[0] = rank->state.layout->tensors[0].tensor;
    own[0].split_id = 0;
    own[1] = own[2] = rank->state.layout->tensors[1].tensor;
    own[2].name = "tied";
    own[2].dims = 2;
    own[2].shape = twice;
    own[2].strides = repeating;
    *tensors = own;
    *count = 3;
    return RUMOR_OK;
}

static void listed_tensors_take_their_rows_and_groups_by_name(void **output)
{
    float table[2][ROWS * COLUMNS];
    float pieces[2][2 * ROWS * COLUMNS];
    rumor_group_values grouped[2][3] = {0};
    test_rank ranks[2];
    for (uint32_t shard = 0; shard < 2; shard++) {
        test_rank *rank = &ranks[shard];
        rank_open(rank, "adam", shard, 2);
        rank->bias[1] = 5;
        rank->state.hooks = (rumor_hooks){.context = rank, .list_model = list_model};
        size_t count = rank->rows * COLUMNS;
        for (size_t i = 0; i < 2 * count; i++) {
            table[i / count][rank->first_row * COLUMNS + i % count] = pieces[shard][i] =
                (float)(100 * shard + i);
        }
        grouped[shard][0] = (rumor_group_values){2, pieces[shard]};
    }
    publish(*output, "job", ranks, 2, grouped);
    assert_holds(*output, RUMOR_MODEL_FILE, 3, "weight", table, sizeof table);
    const float tied[] = {0, 5, 0, 0, 5, 0};
    assert_holds(*output, RUMOR_MODEL_FILE, 3, "tied", tied, sizeof tied);
    assert_holds(*output, RUMOR_MODEL_FILE, 3, "bias", tied, sizeof tied / 2);
    rank_close(&ranks[0]);
    rank_close(&ranks[1]);
}

static void only_the_model_of_another_job_is_kept(void **output)
{
    static const struct {
        const char *job_id;
        const char *earlier;
    } runs[] = {{"a", ""},
                {"a", ""},
                {"b", "model-earlier-1.safetensors"},
                {"a", "model-earlier-2.safetensors"}};
    test_rank rank;
    rank_open(&rank, "adam", 0, 1);
    for (rank.count = 0; rank.count < 4; rank.count++) {
        rumor_model_names names = publish(*output, runs[rank.count].job_id, &rank, 1, NULL);
        assert_string_equal(names.earlier, runs[rank.count].earlier);
        assert_holds(*output, RUMOR_MODEL_FILE, 3, "count", &rank.count, sizeof rank.count);
    }
    assert_holds(*output, runs[2].earlier, 3, "count", &(int64_t){1}, sizeof rank.count);
    assert_holds(*output, runs[3].earlier, 3, "count", &(int64_t){2}, sizeof rank.count);
    rank_close(&rank);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(it_holds_whole_tensors_and_no_transient_ones),
        IN_A_FOLDER(listed_tensors_take_their_rows_and_groups_by_name),
        IN_A_FOLDER(only_the_model_of_another_job_is_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
