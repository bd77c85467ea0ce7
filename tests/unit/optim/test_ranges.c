/* Working on a range of chunks: naming it, replaying a step on it, and its outer step. */
#include "common/dtype.h"
#include "common/random.h"
#include "tests/unit/optim/wire_reference.h"

enum { TENSORS = 5, CHUNKS = 6 };

static void open_model(rig *r, const char *description, uint32_t micro_batches)
{
    *r = (rig){.description = description,
               .options = {.tensor_count = TENSORS, .micro_batches = micro_batches},
               .sizes = {33, 0, 2 * RUMOR_CHUNK + 5, 70, 9},
               .tensors = {[3].dtype = RUMOR_BF16}};
    rig_open(r);
    for (size_t i = 0; i < TENSORS; i++) {
        rig_set_weight(r, i, 0.5 + (double)i);
    }
    ASSERT_OK(rumor_engine_restored(r->optimizer, true, NULL, &err));
}

static void chunks_tile_the_tensors_and_the_flat_space(void **state)
{
    (void)state;
    const rumor_chunk want[CHUNKS] = {{0, 0, 33, 0},      {2, 0, 4096, 64}, {2, 4096, 4096, 4160},
                                      {2, 8192, 5, 8256}, {3, 0, 70, 8288}, {4, 0, 9, 8384}};
    rig r;
    open_model(&r, "{}", 1);
    assert_int_equal(rumor_engine_chunk_count(r.optimizer), CHUNKS);
    for (uint32_t i = 0; i < CHUNKS; i++) {
        rumor_chunk chunk = rumor_engine_chunk(r.optimizer, i);
        assert_true(chunk.tensor == want[i].tensor && chunk.first == want[i].first &&
                    chunk.count == want[i].count && chunk.flat_begin == want[i].flat_begin);
        rumor_range rest = rumor_engine_chunks(r.optimizer, i, CHUNKS - i);
        assert_true(rest.begin == chunk.flat_begin && rest.begin + rest.count == 8416);
    }
    rumor_range none = rumor_engine_chunks(r.optimizer, CHUNKS, 0);
    size_t bytes = 1;
    rumor_engine_factors(r.optimizer, &none, &bytes);
    assert_true(none.count == 0 && bytes == 0);
    rig_close(&r);
}

static void put_gradients(rig *r, uint64_t *seed)
{
    for (size_t i = 0; i < TENSORS; i++) {
        double *values = RUMOR_NEW(&r->arena, double, r->sizes[i]);
        for (size_t j = 0; j < r->sizes[i]; j++) {
            values[j] = rumor_random_unit(seed) - 0.5;
        }
        rig_put(r, r->gradients[i], r->tensors[i].dtype, values, r->sizes[i]);
    }
    ASSERT_OK(rumor_optimizer_accumulate(r->optimizer, NULL, &err));
}

static void check_replay(const char *description, uint32_t micro_batches)
{
    rig first;
    rig second;
    open_model(&first, description, micro_batches);
    open_model(&second, description, micro_batches);
    ASSERT_OK(rumor_optimizer_bind(
        first.optimizer, NULL,
        (void *[TENSORS]){first.gradients[0], NULL, first.gradients[2], first.gradients[3]}, &err));
    ASSERT_OK(rumor_optimizer_bind(second.optimizer, NULL, (void *[TENSORS]){0}, &err));
    rumor_optimizer_set_scaler(first.optimizer, wire_floats(&first, (const float[]){3}, 1), NULL);
    const rumor_range ranges[] = {rumor_engine_chunks(first.optimizer, 0, 2),
                                  rumor_engine_chunks(first.optimizer, 2, CHUNKS - 2)};
    float *gradients[] = {rig_array(&first, RUMOR_FP32, ranges[0].count, 0),
                          rig_array(&first, RUMOR_FP32, ranges[1].count, 0)};
    uint64_t seed = 1;
    for (int step = 0; step < 3; step++) {
        for (uint32_t batch = 0; batch < micro_batches; batch++) {
            put_gradients(&first, &seed);
        }
        for (size_t i = 0; i < 2; i++) {
            ASSERT_OK(
                rumor_engine_copy_gradients(first.optimizer, &ranges[i], gradients[i], NULL, &err));
        }
        rig_step(&first);
        for (size_t i = 0; i < 2; i++) {
            size_t bytes = 0;
            const void *factors = rumor_engine_factors(first.optimizer, &ranges[i], &bytes);
            void *place = rumor_engine_factors(second.optimizer, &ranges[i], &bytes);
            wire_write(&second, place, factors, bytes);
            ASSERT_OK(rumor_engine_replay(second.optimizer, &ranges[i], gradients[i], NULL, &err));
        }
    }
    assert_true(*rig_slot(&second, 3, "master") != 3.5);
    for (size_t i = 0; i < rumor_engine_state_count(first.optimizer); i++) {
        rumor_state_entry want = rumor_engine_state(first.optimizer, i);
        size_t bytes = want.count * rumor_dtype_size(want.dtype);
        if (want.kind != RUMOR_STATE_SCALAR) {
            const void *got = rumor_engine_state(second.optimizer, i).data;
            assert_memory_equal(wire_read(&second, got, bytes), wire_read(&first, want.data, bytes),
                                bytes);
        }
    }
    rig_close(&first);
    rig_close(&second);
}

static void a_replayed_step_gives_the_same_bits(void **state)
{
    (void)state;
    check_replay("{'kind':'adamw','lr':0.1,'clipNorm':1}", 1);
    check_replay("{'kind':'lamb','lr':0.1,'lossScale':48}", 2);
}

static void an_outer_step_on_a_range_can_leave_the_weights(void **state)
{
    (void)state;
    rig r;
    open_model(&r, "{}", 1);
    ASSERT_OK(rumor_engine_add_outer(r.optimizer, &err));
    rumor_range range = rumor_engine_chunks(r.optimizer, 4, 1);
    float *sums = rig_array(&r, RUMOR_FP32, range.count, 0);
    rig_fill(&r, sums, RUMOR_FP32, 8, range.count);
    const rumor_outer outer = {.nesterov = true, .lr = 0.5};
    ASSERT_OK(rumor_engine_outer_range(r.optimizer, &range, &outer, sums, 0.5, true, NULL, &err));
    assert_true(rig_slot(&r, 3, "outer_anchor")[69] == 2 && rig_weights(&r, 3)[69] == 3.5);
    ASSERT_OK(rumor_engine_outer_range(r.optimizer, &range, &outer, sums, 0.5, false, NULL, &err));
    assert_true(rig_slot(&r, 3, "outer_anchor")[69] == 3 && rig_weights(&r, 3)[69] == 3);
    assert_true(*rig_slot(&r, 4, "outer_anchor") == 0);
    rig_close(&r);
}

static void the_outer_state_can_come_and_go_any_number_of_times(void **state)
{
    (void)state;
    rig r;
    open_model(&r, "{}", 1);
    size_t without = rumor_engine_state_count(r.optimizer);
    for (int turn = 0; turn < 40; turn++) {
        ASSERT_OK(rumor_engine_add_outer(r.optimizer, &err));
        assert_int_equal(rumor_engine_state_count(r.optimizer), without + (size_t)2 * TENSORS);
        assert_true(*rig_slot(&r, 0, "outer_anchor") == 0);
        rig_fill(&r, rumor_engine_anchor(r.optimizer), RUMOR_FP32, 1, 1);
        rumor_engine_remove_outer(r.optimizer);
        rumor_engine_remove_outer(r.optimizer);
        assert_int_equal(rumor_engine_state_count(r.optimizer), without);
    }
    ASSERT_FAILS(rumor_engine_encode_change(r.optimizer, NULL, rumor_wires, (rumor_rounding){0},
                                            NULL, NULL, &err),
                 RUMOR_INTERNAL, "before its state was added");
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunks_tile_the_tensors_and_the_flat_space),
        cmocka_unit_test(a_replayed_step_gives_the_same_bits),
        cmocka_unit_test(an_outer_step_on_a_range_can_leave_the_weights),
        cmocka_unit_test(the_outer_state_can_come_and_go_any_number_of_times),
    };
    int failures = 0;
    for (size_t level = 0; rig_use_kernels(level); level++) {
        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    return failures;
}
