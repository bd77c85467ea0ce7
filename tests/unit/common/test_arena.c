/* Arenas, and messages that live in them. */
#include <rumor/v1/model.pb-c.h>
#include <stdalign.h>

#include "common/arena.h"
#include "tests/unit/check.h"

static void allocations_are_zeroed_aligned_and_apart(void **state)
{
    (void)state;
    enum { COUNT = 200 };
    rumor_arena arena = {0};
    uint8_t *blocks[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        blocks[i] = rumor_arena_alloc(&arena, i, i);
        assert_non_null(blocks[i]);
        assert_int_equal((uintptr_t)blocks[i] % alignof(max_align_t), 0);
        for (size_t at = 0; at < i * i; at++) {
            blocks[i][at] += i;
        }
    }
    for (size_t i = 1; i < COUNT; i++) {
        assert_int_equal(blocks[i][0], i);
        assert_int_equal(memcmp(blocks[i], blocks[i] + 1, i * i - 1), 0);
    }
    rumor_arena_free(&arena);
    assert_string_equal(rumor_arena_printf(&arena, "%s %d", "used", 2), "used 2");
    rumor_arena_free(&arena);
}

static void impossible_sizes_give_null(void **state)
{
    (void)state;
    rumor_arena arena = {0};
    assert_null(rumor_arena_alloc(&arena, SIZE_MAX / 2 + 2, 2));
    assert_null(rumor_arena_alloc(&arena, SIZE_MAX - 3, 1));
    assert_null(arena.newest);
}

static void a_copy_outlives_its_original(void **state)
{
    (void)state;
    rumor_arena first = {0};
    rumor_arena second = {0};
    Rumor__V1__ModelSpec *model = rumor_message_new(&first, &rumor__v1__model_spec__descriptor);
    model->n_ops = 2;
    model->ops = rumor_message_array(&first, &rumor__v1__operator_spec__descriptor, 2);
    model->ops[1]->name = rumor_arena_strdup(&first, "fc");
    const Rumor__V1__ModelSpec *copy = rumor_message_copy(&second, model);
    rumor_arena_free(&first);
    assert_int_equal(copy->n_ops, 2);
    assert_string_equal(copy->ops[0]->name, "");
    assert_string_equal(copy->ops[1]->name, "fc");
    rumor_arena_free(&second);
}

static void an_empty_message_unpacks_and_a_cut_one_does_not(void **state)
{
    (void)state;
    const ProtobufCMessageDescriptor *type = &rumor__v1__model_spec__descriptor;
    rumor_arena arena = {0};
    assert_non_null(rumor_message_copy(&arena, rumor_message_new(&arena, type)));
    assert_null(rumor_message_unpack(&arena, type, "\x0A\x05xy", 4));
    rumor_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(allocations_are_zeroed_aligned_and_apart),
        cmocka_unit_test(impossible_sizes_give_null),
        cmocka_unit_test(a_copy_outlives_its_original),
        cmocka_unit_test(an_empty_message_unpacks_and_a_cut_one_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
