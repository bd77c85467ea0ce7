/* One rank's state over a small model, without a job around it. */
#ifndef RUMOR_TESTS_UNIT_STATE_RANKS_H
#define RUMOR_TESTS_UNIT_STATE_RANKS_H

#include "worker/state/checkpoint.h"

enum { ROWS = 7, COLUMNS = 3 };

/* `weight` [ROWS, COLUMNS] is split over the shards; `bias` [COLUMNS] and `count` are whole. */
typedef struct {
    float weight[ROWS * COLUMNS];
    float bias[COLUMNS];
    int64_t count;
    float cache[COLUMNS];
    size_t first_row;
    size_t rows;
    rumor_device device;
    rumor_state state;
} test_rank;

/* All its tensors are 0. */
void rank_open(test_rank *rank, const char *kind, uint32_t shard, uint32_t shards);
/* The whole model and, unless `cache_size` is 0, the transient tensor `cache`. */
void rank_open_with_cache(test_rank *rank, uint64_t cache_size);
/* One step from values and gradients that depend only on an element's place in the whole model. */
void rank_train(test_rank *rank);
void rank_close(test_rank *rank);

/* A whole image at once. */
rumor_status capture_state(const rumor_state *state, const rumor_capture *capture, void *stream,
                           rumor_safetensors *image, rumor_error *err);

/* Tensors and first moments equal those of the same rows of `whole`. */
void rank_assert_matches(test_rank *rank, test_rank *whole);

/* A cmocka set-up and tear-down, whose state is the path of a temporary folder. */
int output_make(void **output);
int output_remove(void **output);
/* With a minute of patience. */
rumor_destination *output_open(const char *output);
#define IN_A_FOLDER(test) cmocka_unit_test_setup_teardown(test, output_make, output_remove)

#endif
