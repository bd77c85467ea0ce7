#include "tests/unit/state/ranks.h"

#include <stdio.h>

#include "common/split.h"
#include "tests/unit/check.h"
#include "tests/unit/folders.h"

static void open_rank(test_rank *rank, const char *kind, uint32_t shard, uint32_t shards,
                      uint64_t cache_size)
{
    *rank = (test_rank){.first_row = rumor_split_begin(ROWS, shards, shard),
                        .rows = rumor_split_count(ROWS, shards, shard)};
    const uint64_t shape[] = {rank->rows, COLUMNS};
    const rumor_tensor tensors[] = {
        {.size = sizeof(rumor_tensor),
         .name = "weight",
         .data = rank->weight,
         .shape = shape,
         .dims = 2,
         .split_id = shards > 1,
         .first_row = rank->first_row,
         .total_rows = ROWS},
        {.size = sizeof(rumor_tensor),
         .name = "bias",
         .data = rank->bias,
         .shape = shape + 1,
         .dims = 1,
         .flags = RUMOR_TENSOR_REPLICATED},
        {.size = sizeof(rumor_tensor),
         .name = "count",
         .data = &rank->count,
         .dtype = RUMOR_INT64,
         .role = RUMOR_BUFFER},
        {.size = sizeof(rumor_tensor),
         .name = "cache",
         .data = rank->cache,
         .shape = &cache_size,
         .dims = 1,
         .role = RUMOR_BUFFER,
         .flags = RUMOR_TENSOR_TRANSIENT},
    };
    char description[64];
    (void)snprintf(description, sizeof description, "{\"kind\": \"%s\", \"lr\": 0.1}", kind);
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = 3 + (cache_size > 0),
                                       .tensors = tensors,
                                       .description = description,
                                       .split_tensors = 1,
                                       .threads = 1};
    ASSERT_OK(rumor_device_open("cpu", &rank->device, &err));
    ASSERT_OK(rumor_optimizer_create(&options, &rank->state.optimizer, &err));
    rank->state.layout = rumor_engine_describe(rank->state.optimizer);
    rank->state.device = &rank->device;
    rank->state.weight = 1;
}

void rank_open(test_rank *rank, const char *kind, uint32_t shard, uint32_t shards)
{
    open_rank(rank, kind, shard, shards, 0);
}

void rank_open_with_cache(test_rank *rank, uint64_t cache_size)
{
    open_rank(rank, "adam", 0, 1, cache_size);
}

void rank_train(test_rank *rank)
{
    float weight_gradient[ROWS * COLUMNS];
    float bias_gradient[COLUMNS] = {-1, 2, -3};
    for (size_t i = 0; i < rank->rows * COLUMNS; i++) {
        rank->weight[i] = (float)(rank->first_row * COLUMNS + i);
        weight_gradient[i] = 10.5F - rank->weight[i];
    }
    rank->count = 41;
    void *const gradients[] = {weight_gradient, bias_gradient, NULL, NULL};
    ASSERT_OK(rumor_optimizer_bind(rank->state.optimizer, NULL, gradients, &err));
    ASSERT_OK(rumor_optimizer_step(rank->state.optimizer, NULL, &err));
}

void rank_close(test_rank *rank)
{
    rumor_optimizer_destroy(rank->state.optimizer);
}

void rank_assert_matches(test_rank *rank, test_rank *whole)
{
    size_t offset = rank->first_row * COLUMNS;
    size_t bytes = rank->rows * COLUMNS * sizeof(float);
    assert_memory_equal(rank->weight, whole->weight + offset, bytes);
    assert_memory_equal(rank->bias, whole->bias, sizeof rank->bias);
    assert_int_equal(rank->count, whole->count);

    float moment[ROWS * COLUMNS];
    float whole_moment[ROWS * COLUMNS];
    ASSERT_OK(
        rumor_optimizer_read_slot(rank->state.optimizer, 0, "exp_avg", moment, bytes, NULL, &err));
    ASSERT_OK(rumor_optimizer_read_slot(whole->state.optimizer, 0, "exp_avg", whole_moment,
                                        sizeof whole_moment, NULL, &err));
    assert_memory_equal(moment, whole_moment + offset, bytes);
}

int output_make(void **output)
{
    *output = strdup("/tmp/rumor-output-XXXXXX");
    return mkdtemp(*output) ? 0 : -1;
}

int output_remove(void **output)
{
    int status = remove_tree(*output);
    free(*output);
    return status;
}

rumor_destination *output_open(const char *output)
{
    rumor_destination *destination = NULL;
    ASSERT_OK(rumor_destination_open(output, &destination, &err));
    destination->patience_seconds = 60;
    return destination;
}

rumor_status capture_state(const rumor_state *state, const rumor_capture *capture, void *stream,
                           rumor_safetensors *image, rumor_error *err)
{
    *image = (rumor_safetensors){0};
    rumor_outline outline;
    rumor_status status = rumor_outline_draw(state, capture, &outline, err);
    if (status == RUMOR_OK) {
        status = rumor_outline_copy(&outline, stream, image, err);
    }
    rumor_outline_free(&outline);
    return status;
}
