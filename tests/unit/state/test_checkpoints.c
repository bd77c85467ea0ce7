/* Which checkpoint a folder of files amounts to, and whose it is. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/macros.h"
#include "tests/unit/check.h"
#include "tests/unit/state/ranks.h"

/* A file of a job with two replicas of two shards. */
typedef struct {
    uint32_t step;
    uint32_t rank;
    bool parting;
    const char *job;  /* NULL: "ours" */
    const char *seed; /* NULL: no facts */
} saved_file;

static const char *path_of(const char *output, uint32_t step, uint32_t rank)
{
    static char path[PATH_MAX];
    ASSERT_OK(rumor_path_print(path, &err, "%s/checkpoints/step-%u/rank-%u.safetensors", output,
                               step, rank));
    return path;
}

static void save_state(const char *output, rumor_state *state, rumor_origin origin, saved_file file)
{
    rumor_fact facts[] = {{.name = "only there", .value = "1"},
                          {.name = "the seed", .value = file.seed}};
    state->facts = facts;
    state->fact_count = file.seed ? RUMOR_COUNT(facts) : 0;
    state->progress.step = file.step;
    rumor_provenance provenance;
    rumor_checkpoint_plan plan;
    rumor_destination *destination = output_open(output);
    ASSERT_OK(rumor_provenance_make(state, file.job ? file.job : "ours", &provenance, &err));
    ASSERT_OK(
        rumor_checkpoint_plan_draw(state, &origin, &provenance, file.step, NULL, &plan, &err));
    ASSERT_OK(rumor_checkpoint_plan_write(&plan, destination, &err));
    assert_true(rumor_destination_close(destination));
    rumor_checkpoint_plan_free(&plan);
    rumor_provenance_free(&provenance);
    state->facts = NULL;
    state->fact_count = 0;
}

static void save(const char *output, saved_file file)
{
    test_rank rank;
    rank_open(&rank, "adam", file.rank % 2, 2);
    rank_train(&rank);
    save_state(output, &rank.state,
               (rumor_origin){file.rank, file.rank / 2, 2, file.rank % 2, 2, 4, "model=2", false,
                              file.parting, false, false, NULL},
               file);
    rank_close(&rank);
}

static void save_ranks(const char *output, uint32_t step, uint32_t ranks)
{
    for (uint32_t rank = 0; rank < ranks; rank++) {
        save(output, (saved_file){.step = step, .rank = rank});
    }
}

static size_t size_of(const char *path)
{
    struct stat about;
    assert_int_equal(stat(path, &about), 0);
    return (size_t)about.st_size;
}

static void flip(const char *path, size_t bit)
{
    int file = open(path, O_RDWR | O_CLOEXEC);
    char byte = 0;
    assert_int_equal(pread(file, &byte, 1, (off_t)(bit / 8)), 1);
    byte ^= 1 << bit % 8;
    assert_int_equal(pwrite(file, &byte, 1, (off_t)(bit / 8)), 1);
    close(file);
}

static void spoil_data(const char *output, uint32_t step, uint32_t rank)
{
    const char *path = path_of(output, step, rank);
    flip(path, (size_of(path) - 40) * 8);
}

/* One worker of an unsharded job, with the id "ours". */
typedef struct {
    test_rank rank;
    rumor_shelf shelf;
    rumor_checkpoint found;
} reader;

static const rumor_origin WHOLE = {.replicas = 1, .shards = 1, .live = 1, .sharding = ""};

static void reader_open(reader *self, const char *output)
{
    self->found = (rumor_checkpoint){0};
    rank_open(&self->rank, "adam", 0, 1);
    ASSERT_OK(rumor_shelf_open(&self->shelf, output_open(output), "ours", &self->rank.state, &err));
}

static void reader_close(reader *self)
{
    rumor_checkpoint_close(&self->found);
    assert_true(rumor_destination_close(self->shelf.destination));
    rumor_shelf_close(&self->shelf);
    rank_close(&self->rank);
}

static int64_t find(reader *self, uint32_t last_step, rumor_look look)
{
    rumor_checkpoint_close(&self->found);
    ASSERT_OK(rumor_checkpoint_find(&self->shelf, last_step, look, &self->found, &err));
    return self->found.usable ? (int64_t)self->found.step : -1;
}

static int64_t resumed_step(const char *output, uint32_t last_step)
{
    reader self;
    reader_open(&self, output);
    int64_t step = find(&self, last_step, RUMOR_LOOK_VERIFYING);
    reader_close(&self);
    return step;
}

static rumor_error prune(const char *output)
{
    reader self;
    rumor_error damage;
    reader_open(&self, output);
    ASSERT_OK(rumor_checkpoint_prune(&self.shelf, &damage, &err));
    reader_close(&self);
    return damage;
}

static void assert_restores_whole(reader *self, rumor_origin origin)
{
    test_rank whole;
    rank_open(&whole, "adam", 0, 1);
    rank_train(&whole);
    ASSERT_OK(rumor_checkpoint_restore(&self->found, &origin, (rumor_scope){0}, &self->rank.state,
                                       NULL, &err));
    rank_assert_matches(&self->rank, &whole);
    rank_close(&whole);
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

static void a_flipped_bit_is_noticed_in_every_byte(void **output)
{
    save(*output, (saved_file){.step = 10, .seed = "1"});
    const char *path = path_of(*output, 10, 0);
    rumor_destination *destination = output_open(*output);
    for (size_t byte = 0; byte < size_of(path); byte++) {
        /* The lowest bit is the one that turns format 3 into 2. */
        size_t bit = byte * 8 + (byte < 8 ? 7 : 0);
        flip(path, bit);
        rumor_checkpoint_file file;
        rumor_error problem;
        rumor_status status = rumor_checkpoint_file_open(destination, path, &file, &problem);
        status = status == RUMOR_OK
                     ? rumor_checkpoint_file_verify(destination, &file, NULL, &problem)
                     : status;
        if (status != RUMOR_INVALID || !strstr(problem.message, path)) {
            FAIL("byte %zu gave %s", byte, rumor_status_name(status));
        }
        rumor_checkpoint_file_close(&file);
        flip(path, bit);
    }
    assert_true(rumor_destination_close(destination));
}

static void a_file_that_is_cut_short_is_named_and_the_one_before_loads(void **output)
{
    save_ranks(*output, 10, 4);
    save_ranks(*output, 20, 4);
    assert_int_equal(truncate(path_of(*output, 20, 3), 100), 0);
    reader self;
    reader_open(&self, *output);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 10);
    assert_non_null(strstr(self.found.damage.message, "step-20/rank-3.safetensors"));
    reader_close(&self);
}

static void another_replica_stands_in_for_a_damaged_file_until_none_is_left(void **output)
{
    save_ranks(*output, 10, 4);
    save_ranks(*output, 20, 4);
    spoil_data(*output, 20, 3);
    reader self;
    reader_open(&self, *output);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 20);
    rumor_origin second = WHOLE;
    second.replica = 1;
    assert_restores_whole(&self, second);
    assert_int_equal(rumor_checkpoint_pick(&self.found, 1, 1)->origin.replica, 0);
    assert_non_null(strstr(self.found.damage.message, "step-20/rank-3.safetensors is damaged"));

    spoil_data(*output, 20, 1);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_AT_HEADERS), 20);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 10);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_AT_HEADERS), 10);
    reader_close(&self);
}

static void a_later_format_is_refused(void **output)
{
    rumor_safetensors image;
    ASSERT_OK(rumor_safetensors_create(NULL, 0, &(rumor_metadata){"rumor_checkpoint", "4"}, 1,
                                       &image, &err));
    ASSERT_OK(rumor_file_replace(path_of(*output, 10, 0), image.bytes, image.size, &err));
    rumor_safetensors_free(&image);
    reader self;
    reader_open(&self, *output);
    ASSERT_FAILS(rumor_checkpoint_find(&self.shelf, 10, RUMOR_LOOK_AT_HEADERS, &self.found, &err),
                 RUMOR_UNIMPLEMENTED, "format 4");
    reader_close(&self);
}

static void each_replica_takes_its_own_files(void **output)
{
    save_ranks(*output, 10, 4);
    reader self;
    reader_open(&self, *output);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_AT_HEADERS), 10);
    for (uint32_t replica = 0; replica < 5; replica++) {
        const rumor_checkpoint_file *file = rumor_checkpoint_pick(&self.found, replica, 1);
        assert_int_equal(file->origin.replica, replica % 2);
        assert_int_equal(file->origin.shard, 1);
    }
    reader_close(&self);
}

static void pruning_keeps_the_one_to_resume_and_the_one_before(void **output)
{
    for (uint32_t step = 10; step <= 40; step += 10) {
        save_ranks(*output, step, 4);
    }
    save_ranks(*output, 50, 2);
    prune(*output);
    assert_int_equal(resumed_step(*output, 50), 50);
    assert_int_equal(resumed_step(*output, 30), 30);
    assert_int_equal(resumed_step(*output, 29), -1);
}

static void a_failed_one_does_not_count_as_the_one_before(void **output)
{
    save_ranks(*output, 10, 4);
    save_ranks(*output, 20, 1);
    save_ranks(*output, 30, 4);
    prune(*output);
    assert_int_equal(resumed_step(*output, 29), 10);
}

static void pruning_does_not_count_damaged_ones(void **output)
{
    for (uint32_t step = 10; step <= 50; step += 10) {
        save_ranks(*output, step, 4);
    }
    for (uint32_t step = 40; step <= 50; step += 10) {
        spoil_data(*output, step, 0);
        spoil_data(*output, step, 2);
    }
    rumor_error damage = prune(*output);
    assert_non_null(strstr(damage.message, "step-50/rank-0"));
    assert_int_equal(resumed_step(*output, UINT32_MAX), 30);
    assert_int_equal(resumed_step(*output, 29), 20);
    assert_int_equal(resumed_step(*output, 19), -1);
}

static void files_that_were_not_vetted_are_neither_used_nor_removed(void **output)
{
    save(*output, (saved_file){.step = 5, .parting = true, .job = "theirs"});
    for (uint32_t step = 10; step <= 30; step += 10) {
        save_ranks(*output, step, 4);
    }
    save(*output, (saved_file){.step = 40, .rank = 0, .parting = true, .job = "theirs"});
    save(*output, (saved_file){.step = 40, .rank = 1, .parting = true, .job = "theirs"});
    prune(*output);
    reader self;
    reader_open(&self, *output);
    ASSERT_OK(rumor_checkpoint_remove_parting(&self.shelf, &err));
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 30);
    assert_int_equal(access(path_of(*output, 5, 0), F_OK), 0);
    assert_int_equal(access(path_of(*output, 40, 0), F_OK), 0);
    assert_int_equal(access(path_of(*output, 10, 0), F_OK), -1);
    reader_close(&self);
}

static void a_parting_one_needs_one_file_a_shard_and_goes_with_success(void **output)
{
    save_ranks(*output, 10, 4);
    save(*output, (saved_file){.step = 13, .rank = 1, .parting = true});
    save(*output, (saved_file){.step = 13, .rank = 2, .parting = true});
    reader self;
    reader_open(&self, *output);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 13);
    ASSERT_OK(rumor_checkpoint_remove_parting(&self.shelf, &err));
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 10);
    reader_close(&self);
}

static void shards_that_parted_a_step_apart_make_one_checkpoint(void **output)
{
    save(*output, (saved_file){.step = 14, .rank = 1, .parting = true});
    save(*output, (saved_file){.step = 12, .rank = 0, .parting = true});
    save(*output, (saved_file){.step = 13, .rank = 0});
    assert_int_equal(resumed_step(*output, UINT32_MAX), -1);
    save(*output, (saved_file){.step = 13, .rank = 0, .parting = true, .job = "theirs"});
    reader self;
    reader_open(&self, *output);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_AT_ANY_JOB), -1);

    save(*output, (saved_file){.step = 13, .rank = 0, .parting = true});
    save_ranks(*output, 10, 4);
    prune(*output);
    assert_int_equal(resumed_step(*output, 12), 10);
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 14);
    assert_restores_whole(&self, WHOLE);
    rumor_progress progress;
    ASSERT_OK(rumor_checkpoint_progress(&self.found, &WHOLE, &progress, &err));
    assert_int_equal(progress.step, 14);
    reader_close(&self);
}

static rumor_status vet(reader *self, const char *seed, rumor_error *err)
{
    rumor_fact facts[] = {{.name = "only here", .value = "2"}, {.name = "the seed", .value = seed}};
    rumor_state state = self->rank.state;
    state.facts = facts;
    state.fact_count = RUMOR_COUNT(facts);
    rumor_provenance provenance;
    RUMOR_TRY(rumor_provenance_make(&state, "ours", &provenance, err));
    bool has_others = false;
    rumor_status status =
        rumor_shelf_vet(&self->shelf, &state, &provenance, &WHOLE, false, &has_others, err);
    rumor_provenance_free(&provenance);
    assert_true(has_others || status != RUMOR_OK);
    return status;
}

static void a_fact_that_differs_in_any_shard_is_named(void **output)
{
    save(*output, (saved_file){.step = 10, .rank = 0, .parting = true, .job = "theirs"});
    save(*output,
         (saved_file){.step = 10, .rank = 1, .parting = true, .job = "theirs", .seed = "1"});
    reader self;
    reader_open(&self, *output);
    ASSERT_FAILS(vet(&self, "7", &err), RUMOR_PRECONDITION,
                 "the seed is 1 there and 7 in this job");
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), -1);
    ASSERT_OK(vet(&self, "1", &err));
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 10);
    reader_close(&self);
}

static void a_tensor_that_differs_is_named_unless_it_is_transient(void **output)
{
    static const struct {
        size_t tensor; /* which is changed in the checkpoint */
        const char *name;
        uint32_t flags;
        uint64_t length;
        const char *words; /* NULL: it is accepted */
    } cases[] = {
        {3, "cache", RUMOR_TENSOR_TRANSIENT, 2, NULL},
        {3, "cache", 0, 2, "a tensor 'cache', which this model lacks"},
        {1, "other", 0, COLUMNS, "tensor 'bias' is missing"},
        {1, "bias", 0, 2, "'bias' is stored as fp32 [2], but the model has fp32 [3]"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        test_rank saver;
        rank_open_with_cache(&saver, 2);
        rumor_engine_layout layout = *saver.state.layout;
        rumor_engine_tensor tensors[4];
        layout.tensors = memcpy(tensors, layout.tensors, sizeof tensors);
        tensors[cases[i].tensor].tensor.name = cases[i].name;
        tensors[cases[i].tensor].tensor.flags = cases[i].flags;
        tensors[cases[i].tensor].tensor.shape = &cases[i].length;
        saver.state.layout = &layout;
        save_state(*output, &saver.state, WHOLE, (saved_file){.step = 10, .job = "theirs"});
        rank_close(&saver);
        reader self;
        reader_open(&self, *output);
        if (cases[i].words) {
            ASSERT_FAILS(vet(&self, "0", &err), RUMOR_PRECONDITION, cases[i].words);
        } else {
            ASSERT_OK(vet(&self, "0", &err));
        }
        reader_close(&self);
    }
}

static void a_rank_removes_only_its_own_older_files(void **output)
{
    for (uint32_t step = 10; step <= 40; step += 10) {
        save_ranks(*output, step, 2);
    }
    rumor_destination *destination = output_open(*output);
    ASSERT_OK(rumor_checkpoint_remove_rank(destination, 1, 40, 1, &err));
    assert_true(rumor_destination_close(destination));
    for (uint32_t step = 10; step <= 40; step += 10) {
        assert_int_equal(access(path_of(*output, step, 0), F_OK), 0);
        assert_int_equal(access(path_of(*output, step, 1), F_OK), step < 30 ? -1 : 0);
    }
}

/* One element of the outer state, which is 9 until it is loaded. */
static void load_outer(const char *output, const char *rule, float *anchor, float *momentum)
{
    reader self;
    reader_open(&self, output);
    rumor_state *state = &self.rank.state;
    ASSERT_OK(rumor_engine_add_outer(state->optimizer, &err));
    float *outer = rumor_engine_anchor(state->optimizer);
    size_t last = state->layout->tensors[0].flat_begin + (size_t)ROWS * COLUMNS - 1;
    outer[last] = outer[state->layout->flat_count + last] = 9;
    rumor_origin origin = WHOLE;
    origin.outer = rule;
    assert_int_equal(find(&self, UINT32_MAX, RUMOR_LOOK_VERIFYING), 10);
    ASSERT_OK(rumor_checkpoint_restore(
        &self.found, &origin, (rumor_scope){.kind = RUMOR_SCOPE_OUTER}, state, NULL, &err));
    *anchor = outer[last];
    *momentum = outer[state->layout->flat_count + last];
    reader_close(&self);
}

static void
an_outer_state_that_is_absent_or_another_rules_starts_at_the_saved_weights(void **output)
{
    static const char *const rules[] = {NULL, "slowmo", "nesterov"};
    for (size_t i = 0; i < RUMOR_COUNT(rules); i++) {
        test_rank saver;
        rank_open(&saver, "adam", 0, 1);
        rank_train(&saver);
        if (rules[i]) {
            ASSERT_OK(rumor_engine_add_outer(saver.state.optimizer, &err));
            for (size_t j = 0; j < 2 * saver.state.layout->flat_count; j++) {
                rumor_engine_anchor(saver.state.optimizer)[j] = 5;
            }
        }
        rumor_origin origin = WHOLE;
        origin.outer = rules[i];
        save_state(*output, &saver.state, origin, (saved_file){.step = 10});
        float anchor = 0;
        float momentum = 0;
        load_outer(*output, "nesterov", &anchor, &momentum);
        assert_true(anchor == (i == 2 ? 5 : saver.weight[ROWS * COLUMNS - 1]));
        assert_true(momentum == (i == 2 ? 5 : 0));
        rank_close(&saver);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_A_FOLDER(the_newest_complete_one_is_resumed),
        IN_A_FOLDER(a_flipped_bit_is_noticed_in_every_byte),
        IN_A_FOLDER(a_file_that_is_cut_short_is_named_and_the_one_before_loads),
        IN_A_FOLDER(another_replica_stands_in_for_a_damaged_file_until_none_is_left),
        IN_A_FOLDER(a_later_format_is_refused),
        IN_A_FOLDER(each_replica_takes_its_own_files),
        IN_A_FOLDER(pruning_keeps_the_one_to_resume_and_the_one_before),
        IN_A_FOLDER(a_failed_one_does_not_count_as_the_one_before),
        IN_A_FOLDER(pruning_does_not_count_damaged_ones),
        IN_A_FOLDER(files_that_were_not_vetted_are_neither_used_nor_removed),
        IN_A_FOLDER(a_parting_one_needs_one_file_a_shard_and_goes_with_success),
        IN_A_FOLDER(shards_that_parted_a_step_apart_make_one_checkpoint),
        IN_A_FOLDER(a_fact_that_differs_in_any_shard_is_named),
        IN_A_FOLDER(a_tensor_that_differs_is_named_unless_it_is_transient),
        IN_A_FOLDER(a_rank_removes_only_its_own_older_files),
        IN_A_FOLDER(an_outer_state_that_is_absent_or_another_rules_starts_at_the_saved_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
