/* Frozen tensors in checkpoints: stored once, mended, pruned and never loaded wrongly. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/split.h"
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"

enum { SIDE = 256, COUNT = SIDE * SIDE };

/* `base` is split over the shards, and `teacher` lies column by column. */
typedef struct {
    float weight;
    float base[COUNT];
    float teacher[COUNT];
    size_t base_count;
    rumor_origin origin;
    rumor_device device;
    rumor_state state;
    rumor_shelf shelf;
} worker;

static void fill(float *values, size_t count, float first)
{
    for (size_t i = 0; i < count; i++) {
        values[i] = first + (float)i;
    }
}

static void assert_filled(const float *values, size_t count, float first)
{
    for (size_t i = 0; i < count; i++) {
        assert_true(values[i] == first + (float)i);
    }
}

static worker *open_shard(const char *output, uint32_t replica, uint32_t shard, uint32_t shards)
{
    worker *self = calloc(1, sizeof *self);
    assert_non_null(self);
    size_t first_row = rumor_split_begin(SIDE, shards, shard);
    const uint64_t shape[] = {rumor_split_count(SIDE, shards, shard), SIDE, SIDE};
    const rumor_tensor tensors[] = {
        {.size = sizeof *tensors, .name = "weight", .data = &self->weight},
        {.size = sizeof *tensors,
         .name = "base",
         .role = RUMOR_FROZEN,
         .data = self->base,
         .shape = shape,
         .dims = 2,
         .split_id = shards > 1,
         .first_row = first_row,
         .total_rows = SIDE},
        {.size = sizeof *tensors,
         .name = "teacher",
         .role = RUMOR_FROZEN,
         .data = self->teacher,
         .shape = shape + 1,
         .strides = (const uint64_t[]){1, SIDE},
         .dims = 2},
    };
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = RUMOR_COUNT(tensors),
                                       .tensors = tensors,
                                       .description = "{\"kind\": \"sgd\"}",
                                       .split_tensors = 1,
                                       .threads = 1};
    self->base_count = shape[0] * SIDE;
    fill(self->base, self->base_count, (float)(first_row * SIDE));
    fill(self->teacher, COUNT, 0);
    self->origin = (rumor_origin){.rank = replica * shards + shard,
                                  .replica = replica,
                                  .replicas = 2,
                                  .shard = shard,
                                  .shards = shards,
                                  .live = shards,
                                  .sharding = shards > 1 ? "model=2" : ""};
    ASSERT_OK(rumor_device_open("cpu", &self->device, &err));
    self->state = (rumor_state){.device = &self->device, .weight = 1};
    ASSERT_OK(rumor_optimizer_create(&options, &self->state.optimizer, &err));
    self->state.layout = rumor_engine_describe(self->state.optimizer);
    ASSERT_OK(rumor_shelf_open(&self->shelf, output_open(output), "ours", &self->state, &err));
    return self;
}

static worker *open_replica(const char *output, uint32_t replica)
{
    return open_shard(output, replica, 0, 1);
}

static void close_worker(worker *self)
{
    assert_true(rumor_destination_close(self->shelf.destination));
    rumor_shelf_close(&self->shelf);
    rumor_optimizer_destroy(self->state.optimizer);
    free(self);
}

static rumor_listing list(const char *output, const char *folder, rumor_arena *arena)
{
    rumor_listing files;
    const char *path = rumor_arena_printf(arena, "%s/checkpoints/%s", output, folder);
    ASSERT_OK(rumor_folder_list(path, "!(.|..)", arena, &files, &err));
    return files;
}

static size_t count_frozen(const char *output)
{
    rumor_arena arena = {0};
    size_t count = list(output, "frozen", &arena).count;
    rumor_arena_free(&arena);
    return count;
}

/* A disk's clock is too coarse for these tests, so all that is there gets a minute older. */
static void let_time_pass(const char *output)
{
    rumor_arena arena = {0};
    rumor_listing folders = list(output, "", &arena);
    for (size_t i = 0; i < folders.count; i++) {
        rumor_listing files = list(output, strrchr(folders.paths[i], '/'), &arena);
        for (size_t j = 0; j < files.count; j++) {
            struct timespec earlier = {(time_t)rumor_file_written_seconds(files.paths[j]) - 60, 0};
            ASSERT_OK(utimensat(AT_FDCWD, files.paths[j], (struct timespec[]){earlier, earlier}, 0)
                          ? rumor_file_fail("age", files.paths[j], &err)
                          : RUMOR_OK);
        }
    }
    rumor_arena_free(&arena);
}

static void draw(worker *self, uint32_t step, rumor_checkpoint_plan *plan)
{
    static const rumor_provenance provenance = {.job_id = "ours", .facts = "{}"};
    self->state.progress.step = step;
    self->weight = (float)step;
    ASSERT_OK(rumor_checkpoint_plan_draw(&self->state, &self->origin, &provenance, step, NULL, plan,
                                         &err));
}

static void save_frozen_only(worker *self)
{
    rumor_checkpoint_plan plan;
    draw(self, 0, &plan);
    for (size_t i = 0; i < plan.frozen_count; i++) {
        ASSERT_OK(rumor_frozen_store(self->shelf.destination, &plan.frozen[i], &err));
    }
    rumor_checkpoint_plan_free(&plan);
}

static void save(worker *self, uint32_t step)
{
    rumor_checkpoint_plan plan;
    draw(self, step, &plan);
    ASSERT_OK(rumor_checkpoint_plan_write(&plan, self->shelf.destination, &err));
    assert_true(plan.header.size < 4096);
    rumor_checkpoint_plan_free(&plan);
}

static void prune(worker *self)
{
    rumor_error damage;
    ASSERT_OK(rumor_checkpoint_prune(&self->shelf, &damage, &err));
}

static rumor_status resume(worker *self, rumor_error *err)
{
    rumor_checkpoint found;
    RUMOR_TRY(rumor_checkpoint_find(&self->shelf, UINT32_MAX, RUMOR_LOOK_VERIFYING, &found, err));
    assert_true(found.usable);
    rumor_status status =
        rumor_checkpoint_restore(&found, &self->origin, (rumor_scope){0}, &self->state, NULL, err);
    rumor_checkpoint_close(&found);
    return status;
}

/* For a new worker that has none of the saved values. */
static void assert_resumes(const char *output, uint32_t replica, float step, float teacher)
{
    worker *self = open_replica(output, replica);
    self->base[7] = self->teacher[7] = -1;
    ASSERT_OK(resume(self, &err));
    assert_true(self->weight == step);
    assert_filled(self->base, COUNT, 0);
    assert_filled(self->teacher, COUNT, teacher);
    close_worker(self);
}

/* A copy of the tensor that the worker has now. */
static const char *file_of(worker *self, size_t frozen)
{
    static rumor_frozen_file file;
    rumor_checkpoint_plan plan;
    draw(self, 0, &plan);
    ASSERT_OK(rumor_frozen_find(self->shelf.destination, &plan.frozen[frozen].hash, &file, &err));
    rumor_checkpoint_plan_free(&plan);
    return file.path;
}

static void spoil(const char *path)
{
    int file = open(path, O_WRONLY | O_CLOEXEC);
    assert_int_equal(pwrite(file, "x", 1, 1000), 1);
    close(file);
}

static void ranks_and_steps_share_one_file_for_each(void **output)
{
    worker *first = open_replica(*output, 0);
    worker *second = open_replica(*output, 1);
    save(first, 10);
    let_time_pass(*output);
    double written_seconds = rumor_file_written_seconds(file_of(first, 0));
    save(second, 10);
    save(first, 20);
    save(second, 20);
    assert_int_equal(count_frozen(*output), 2);
    assert_true(rumor_file_written_seconds(file_of(first, 0)) == written_seconds);
    assert_resumes(*output, 1, 20, 0);
    close_worker(first);
    close_worker(second);
}

static void replicas_and_shards_keep_their_own_values(void **output)
{
    for (uint32_t rank = 0; rank < 4; rank++) {
        worker *self = open_shard(*output, rank / 2, rank % 2, 2);
        fill(self->teacher, COUNT, (float)self->origin.replica);
        save(self, 10);
        close_worker(self);
    }
    assert_int_equal(count_frozen(*output), 4);
    assert_resumes(*output, 0, 10, 0);
    assert_resumes(*output, 1, 10, 1);
}

static void a_worker_that_has_them_needs_no_file_and_another_is_refused(void **output)
{
    worker *self = open_replica(*output, 0);
    save(self, 10);
    save(self, 20);
    assert_int_equal(unlink(file_of(self, 0)), 0);
    spoil(file_of(self, 1));
    close_worker(self);

    self = open_replica(*output, 0);
    ASSERT_OK(resume(self, &err));
    assert_true(self->weight == 20);
    self->teacher[COUNT - 1]++;
    ASSERT_FAILS(resume(self, &err), RUMOR_INVALID, "is damaged");
    self->base[COUNT - 1]++;
    ASSERT_FAILS(resume(self, &err), RUMOR_INVALID, "frozen tensor 'base'");
    close_worker(self);
}

static void the_next_save_mends_what_is_damaged_or_missing(void **output)
{
    worker *self = open_replica(*output, 0);
    save(self, 10);
    let_time_pass(*output);
    assert_int_equal(unlink(file_of(self, 0)), 0);
    spoil(file_of(self, 1));
    save(self, 20);
    assert_resumes(*output, 0, 20, 0);
    close_worker(self);
}

static void a_changed_tensor_is_saved_anew_and_its_damage_costs_one_checkpoint(void **output)
{
    worker *self = open_replica(*output, 0);
    for (uint32_t step = 10; step <= 50; step += 10) {
        fill(self->teacher, COUNT, (float)step);
        save(self, step);
        prune(self);
        let_time_pass(*output);
    }
    /* One more may have been written in the same tick as the last file that was removed. */
    assert_in_range(count_frozen(*output), 3, 4);
    assert_resumes(*output, 0, 50, 50);
    spoil(file_of(self, 1));
    assert_resumes(*output, 0, 40, 40);
    close_worker(self);
}

static void pruning_spares_a_save_in_progress_and_not_a_dead_one(void **output)
{
    worker *leader = open_replica(*output, 0);
    worker *other = open_replica(*output, 1);
    fill(other->teacher, COUNT, 1);
    save_frozen_only(other);
    let_time_pass(*output);
    for (uint32_t step = 10; step <= 30; step += 10) {
        save(leader, step);
    }
    let_time_pass(*output);
    fill(other->teacher, COUNT, 2);
    save_frozen_only(other);
    assert_int_equal(count_frozen(*output), 4);
    prune(leader);
    assert_int_equal(count_frozen(*output), 3);
    assert_non_null(file_of(other, 1));
    close_worker(leader);
    close_worker(other);
}

static void pruning_spares_an_old_file_that_a_save_returns_to(void **output)
{
    worker *leader = open_replica(*output, 0);
    worker *other = open_replica(*output, 1);
    fill(other->teacher, COUNT, 1);
    save_frozen_only(other);
    let_time_pass(*output);
    for (uint32_t step = 10; step <= 30; step += 10) {
        fill(other->teacher, COUNT, step == 10 ? 1 : 0);
        save(other, step);
        save(leader, step);
        let_time_pass(*output);
    }
    fill(other->teacher, COUNT, 1);
    rumor_checkpoint_plan plan;
    rumor_checkpoint_copy copy;
    assert_non_null(file_of(other, 1));
    draw(other, 40, &plan);
    rumor_destination *destination = other->shelf.destination;
    ASSERT_OK(rumor_checkpoint_copy_take(&plan, destination, UINT64_MAX, &copy, &err));
    rumor_checkpoint_plan_free(&plan);
    prune(leader);
    assert_int_equal(count_frozen(*output), 3);
    ASSERT_OK(rumor_checkpoint_copy_write(&copy, destination, &err));
    rumor_checkpoint_copy_free(&copy);
    assert_resumes(*output, 1, 40, 1);
    close_worker(leader);
    close_worker(other);
}

static void without_rename_no_writer_touches_anothers_file(void **output)
{
    worker *self = open_replica(*output, 0);
    self->shelf.destination->draft.cannot_rename = true;
    save_frozen_only(self);
    /* As if its writer were half way, and then came to its end after the next one. */
    char slow[PATH_MAX];
    char *bytes = NULL;
    size_t size = 0;
    ASSERT_OK(rumor_path_print(slow, &err, "%s", file_of(self, 0)));
    ASSERT_OK(rumor_file_read(slow, SIZE_MAX / 2, &bytes, &size, &err));
    assert_int_equal(truncate(slow, 1000), 0);
    save(self, 10);
    assert_int_equal(count_frozen(*output), 3);
    assert_resumes(*output, 0, 10, 0);
    ASSERT_OK(rumor_file_replace(slow, bytes, size, &err));
    free(bytes);
    prune(self);
    assert_int_equal(count_frozen(*output), 2);
    assert_resumes(*output, 0, 10, 0);
    close_worker(self);
}

static void a_copy_holds_only_what_the_folder_may_lack(void **output)
{
    worker *self = open_replica(*output, 0);
    rumor_destination *destination = self->shelf.destination;
    save(self, 10);
    fill(self->teacher, COUNT, 1);
    rumor_checkpoint_plan plan;
    rumor_checkpoint_copy copy;
    draw(self, 20, &plan);
    ASSERT_FAILS(rumor_checkpoint_copy_take(&plan, destination, sizeof self->teacher, &copy, &err),
                 RUMOR_NO_MEMORY, "a copy");
    rumor_checkpoint_copy_free(&copy);
    ASSERT_OK(
        rumor_checkpoint_copy_take(&plan, destination, sizeof self->teacher + 4096, &copy, &err));
    rumor_checkpoint_plan_free(&plan);
    fill(self->teacher, COUNT, 2);
    ASSERT_OK(rumor_checkpoint_copy_write(&copy, destination, &err));
    rumor_checkpoint_copy_free(&copy);
    assert_resumes(*output, 0, 20, 1);
    close_worker(self);
}

static void they_go_with_the_last_rank_that_refers_to_them(void **output)
{
    for (uint32_t replica = 0; replica < 2; replica++) {
        worker *self = open_replica(*output, replica);
        save(self, 10);
        close_worker(self);
    }
    rumor_destination *destination = output_open(*output);
    ASSERT_OK(rumor_checkpoint_remove_rank(destination, 0, UINT32_MAX, 0, &err));
    assert_resumes(*output, 1, 10, 0);
    ASSERT_OK(rumor_checkpoint_remove_rank(destination, 1, UINT32_MAX, 0, &err));
    assert_false(rumor_frozen_has_any(destination));
    assert_true(rumor_destination_close(destination));
}

static void a_reference_that_is_no_hash_type_and_shape_is_refused(void **unused)
{
    (void)unused;
#define HASH "\"0123456789abcdef0123456789abcdef"
    static const char *const texts[] = {
        "[]",
        "{\"a\": 1}",
        "{\"a\": [\"../../../../../../../../../../ab\", \"fp32\", [1]]}",
        "{\"a\": [" HASH "0\", \"fp32\", [1]]}",
        "{\"a\": [" HASH "\", \"fp8\", [1]]}",
        "{\"a\": [" HASH "\", \"fp32\", [-1]]}",
        "{\"a\": [" HASH "\", \"fp32\", [4294967296, 4294967296]]}",
    };
    for (size_t i = 0; i < RUMOR_COUNT(texts); i++) {
        rumor_safetensors header;
        rumor_frozen_list list;
        ASSERT_OK(rumor_safetensors_create(NULL, 0, &(rumor_metadata){RUMOR_FROZEN_KEY, texts[i]},
                                           1, &header, &err));
        ASSERT_FAILS(rumor_frozen_list_read(&header, &list, &err), RUMOR_INVALID, "frozen");
        rumor_frozen_list_free(&list);
        rumor_safetensors_free(&header);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(ranks_and_steps_share_one_file_for_each),
        IN_A_FOLDER(replicas_and_shards_keep_their_own_values),
        IN_A_FOLDER(a_worker_that_has_them_needs_no_file_and_another_is_refused),
        IN_A_FOLDER(the_next_save_mends_what_is_damaged_or_missing),
        IN_A_FOLDER(a_changed_tensor_is_saved_anew_and_its_damage_costs_one_checkpoint),
        IN_A_FOLDER(pruning_spares_a_save_in_progress_and_not_a_dead_one),
        IN_A_FOLDER(pruning_spares_an_old_file_that_a_save_returns_to),
        IN_A_FOLDER(without_rename_no_writer_touches_anothers_file),
        IN_A_FOLDER(a_copy_holds_only_what_the_folder_may_lack),
        IN_A_FOLDER(they_go_with_the_last_rank_that_refers_to_them),
        cmocka_unit_test(a_reference_that_is_no_hash_type_and_shape_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
