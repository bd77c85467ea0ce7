/* A rank's replica, shard and group. */
#include "common/placement.h"
#include "tests/unit/check.h"

static Rumor__V1__GridSpec grid_of(char **axes, uint32_t *dims, size_t count)
{
    Rumor__V1__GridSpec grid = RUMOR__V1__GRID_SPEC__INIT;
    grid.axes = axes;
    grid.dims = dims;
    grid.n_axes = grid.n_dims = count;
    return grid;
}

static void shards_count_up_within_a_replica_wherever_data_stands(void **state)
{
    (void)state;
    static char *orders[][3] = {
        {"data", "pipe", "model"}, {"pipe", "data", "model"}, {"model", "pipe", "data"}};
    uint32_t dims[] = {2, 3, 4};
    for (size_t position = 0; position < 3; position++) {
        Rumor__V1__GridSpec grid = grid_of(orders[position], dims, 3);
        assert_int_equal(rumor_axis_size(&grid, "data"), dims[position]);
        assert_int_equal(rumor_shard_count(&grid), 24 / dims[position]);
        uint32_t next_shard[4] = {0};
        for (uint32_t rank = 0; rank < 24; rank++) {
            uint32_t coordinates[] = {rank / 12, rank / 4 % 3, rank % 4};
            uint32_t replica = coordinates[position];
            assert_int_equal(rumor_axis_index(&grid, "data", rank), replica);
            assert_int_equal(rumor_shard_of(&grid, rank), next_shard[replica]);
            assert_int_equal(rumor_rank_at(&grid, replica, next_shard[replica]++), rank);
            assert_int_equal(rumor_axis_move(&grid, orders[position][1], rank, 1),
                             coordinates[0] * 12 + 4 + coordinates[2]);
        }
    }
}

static void a_missing_axis_has_one_place(void **state)
{
    (void)state;
    Rumor__V1__GridSpec grid = grid_of((char *[]){"pipe"}, (uint32_t[]){5}, 1);
    assert_int_equal(rumor_axis_size(&grid, "data"), 1);
    assert_int_equal(rumor_axis_index(&grid, "data", 3), 0);
    assert_int_equal(rumor_axis_move(&grid, "data", 3, 0), 3);
    assert_int_equal(rumor_shard_of(&grid, 3), 3);
    assert_int_equal(rumor_rank_at(&grid, 0, 3), 3);
}

static void groups_take_replicas_a_stride_apart(void **state)
{
    (void)state;
    static const uint32_t members[4][3] = {{0, 2, 4}, {1, 3, 5}, {6, 8, 10}, {7, 9, 11}};
    Rumor__V1__GroupSpec spec = RUMOR__V1__GROUP_SPEC__INIT;
    spec.size = 3;
    spec.stride = 2;
    for (uint32_t group = 0; group < 4; group++) {
        for (uint32_t place = 0; place < 3; place++) {
            assert_int_equal(rumor_group_replica(&spec, group, place), members[group][place]);
            assert_int_equal(rumor_group_of(&spec, members[group][place]), group);
            assert_int_equal(rumor_group_place(&spec, members[group][place]), place);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_count_up_within_a_replica_wherever_data_stands),
        cmocka_unit_test(a_missing_axis_has_one_place),
        cmocka_unit_test(groups_take_replicas_a_stride_apart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
