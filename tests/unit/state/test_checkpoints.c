/* Which checkpoint a folder of files amounts to. */
#include <stdio.h>
#include <unistd.h>

#include "common/files.h"
#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"

/* A file of a job with two replicas of two shards. */
typedef struct {
    uint32_t step;
    uint32_t rank;
    const char *key; /* one value that is not the usual one */
    const char *value;
} saved_file;

static int make_output(void **output)
{
    *output = strdup("/tmp/rumor-checkpoints-XXXXXX");
    return mkdtemp(*output) ? 0 : -1;
}

static int remove_output(void **output)
{
    rumor_status status = rumor_folder_remove(*output, NULL);
    free(*output);
    return status;
}

static void save(const char *output, saved_file file)
{
    rumor_arena arena = {0};
    rumor_metadata metadata[] = {
        {"rumor_checkpoint", "1"},
        {"replica", file.rank / 2 ? "1" : "0"},
        {"replicas", "2"},
        {"shard", file.rank % 2 ? "1" : "0"},
        {"shards", "2"},
        {"sharding", "model=2"},
        {"live", "4"},
        {"parting", "0"},
        {"saved_ms", "1000"},
        {"outer_steps", "0"},
        {"round", "0"},
        {"step", rumor_arena_printf(&arena, "%u", file.step)},
    };
    for (size_t i = 0; file.key && i < RUMOR_COUNT(metadata); i++) {
        metadata[i].value = strcmp(metadata[i].key, file.key) == 0 ? file.value : metadata[i].value;
    }
    rumor_safetensors image;
    ASSERT_OK(rumor_safetensors_create(NULL, 0, metadata, RUMOR_COUNT(metadata), &image, &err));
    const char *path = rumor_arena_printf(&arena, "%s/checkpoints/step-%u/rank-%u.safetensors",
                                          output, file.step, file.rank);
    ASSERT_OK(rumor_file_replace(path, image.bytes, image.size, &err));
    rumor_safetensors_free(&image);
    rumor_arena_free(&arena);
}

static void save_ranks(const char *output, uint32_t step, uint32_t ranks)
{
    for (uint32_t rank = 0; rank < ranks; rank++) {
        save(output, (saved_file){.step = step, .rank = rank});
    }
}

static int64_t resumed_step(const char *output, uint32_t last_step)
{
    rumor_checkpoint found;
    ASSERT_OK(rumor_checkpoint_find(output, last_step, &found, &err));
    int64_t step = found.usable ? (int64_t)found.step : -1;
    rumor_checkpoint_close(&found);
    return step;
}

static void the_newest_complete_one_is_resumed(void **output)
{
    assert_int_equal(resumed_step(*output, UINT32_MAX), -1);
    save_ranks(*output, 9, 1);
    assert_int_equal(resumed_step(*output, UINT32_MAX), -1);
    save_ranks(*output, 9, 2);
    assert_int_equal(resumed_step(*output, UINT32_MAX), 9);
    save_ranks(*output, 10, 3);
    assert_int_equal(resumed_step(*output, UINT32_MAX), 9);
    save_ranks(*output, 10, 4);
    assert_int_equal(resumed_step(*output, UINT32_MAX), 10);
    assert_int_equal(resumed_step(*output, 9), 9);
}

static void a_damaged_file_is_named_and_the_one_before_loads(void **output)
{
    save_ranks(*output, 10, 4);
    save_ranks(*output, 20, 4);
    save(*output, (saved_file){20, 3, "shard", "2"});
    rumor_checkpoint found;
    ASSERT_OK(rumor_checkpoint_find(*output, UINT32_MAX, &found, &err));
    assert_int_equal(found.step, 10);
    assert_non_null(strstr(found.damage.message, "step-20/rank-3.safetensors"));
    rumor_checkpoint_close(&found);
}

static void a_later_format_is_refused(void **output)
{
    save(*output, (saved_file){10, 0, "rumor_checkpoint", "2"});
    rumor_checkpoint found;
    ASSERT_FAILS(rumor_checkpoint_find(*output, UINT32_MAX, &found, &err), RUMOR_UNIMPLEMENTED,
                 "format 2");
}

static void each_replica_takes_its_own_files(void **output)
{
    save_ranks(*output, 10, 4);
    rumor_checkpoint found;
    ASSERT_OK(rumor_checkpoint_find(*output, UINT32_MAX, &found, &err));
    for (uint32_t replica = 0; replica < 5; replica++) {
        const rumor_checkpoint_file *file = rumor_checkpoint_pick(&found, replica, 1);
        assert_int_equal(file->origin.replica, replica % 2);
        assert_int_equal(file->origin.shard, 1);
    }
    rumor_checkpoint_close(&found);
}

static void pruning_keeps_the_one_to_resume_and_the_one_before(void **output)
{
    for (uint32_t step = 10; step <= 40; step += 10) {
        save_ranks(*output, step, 4);
    }
    save_ranks(*output, 50, 2);
    ASSERT_OK(rumor_checkpoint_prune(*output, &err));
    assert_int_equal(resumed_step(*output, 50), 50);
    assert_int_equal(resumed_step(*output, 30), 30);
    assert_int_equal(resumed_step(*output, 29), -1);
}

static void a_failed_one_does_not_count_as_the_one_before(void **output)
{
    save_ranks(*output, 10, 4);
    save_ranks(*output, 20, 1);
    save_ranks(*output, 30, 4);
    ASSERT_OK(rumor_checkpoint_prune(*output, &err));
    assert_int_equal(resumed_step(*output, 29), 10);
}

static void a_parting_one_needs_one_file_a_shard_and_goes_with_success(void **output)
{
    save_ranks(*output, 10, 4);
    save(*output, (saved_file){13, 1, "parting", "1"});
    save(*output, (saved_file){13, 2, "parting", "1"});
    assert_int_equal(resumed_step(*output, UINT32_MAX), 13);
    ASSERT_OK(rumor_checkpoint_remove_parting(*output, &err));
    assert_int_equal(resumed_step(*output, UINT32_MAX), 10);
}

#define IN_A_FOLDER(test) cmocka_unit_test_setup_teardown(test, make_output, remove_output)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(the_newest_complete_one_is_resumed),
        IN_A_FOLDER(a_damaged_file_is_named_and_the_one_before_loads),
        IN_A_FOLDER(a_later_format_is_refused),
        IN_A_FOLDER(each_replica_takes_its_own_files),
        IN_A_FOLDER(pruning_keeps_the_one_to_resume_and_the_one_before),
        IN_A_FOLDER(a_failed_one_does_not_count_as_the_one_before),
        IN_A_FOLDER(a_parting_one_needs_one_file_a_shard_and_goes_with_success),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
