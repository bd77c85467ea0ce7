#include "tests/unit/planner/jobs.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/random.h"
#include "coordinator/plan/lists.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

int test_arena_setup(void **state)
{
    *state = calloc(1, sizeof(rumor_arena));
    return *state ? 0 : -1;
}

int test_arena_teardown(void **state)
{
    rumor_arena_free(*state);
    free(*state);
    return 0;
}

static void read_operator(rumor_arena *arena, char *text, Rumor__V1__OperatorSpec *op)
{
    char *rest;
    op->name = strtok_r(text, " ", &rest);
    op->kind = strtok_r(NULL, " ", &rest);
    for (char *word; (word = strtok_r(NULL, " ", &rest));) {
        if (*word == '@') {
            op->has_stage_case = RUMOR__V1__OPERATOR_SPEC__HAS_STAGE_STAGE;
            op->stage = (uint32_t)strtoul(word + 1, NULL, 10);
        } else if (*word == '/') {
            op->parallel = word + 1;
        } else if (isdigit((unsigned char)*word)) {
            op->features = (uint32_t)strtoul(word, NULL, 10);
        } else {
            *(char **)rumor_append(arena, &op->inputs, &op->n_inputs, sizeof word) = word;
        }
    }
}

Rumor__V1__JobSpec *test_spec(rumor_arena *arena, const test_job *job)
{
    uint32_t replicas = RUMOR_MAX(job->replicas, 1);
    uint32_t stages = RUMOR_MAX(job->stages, 1);
    uint32_t width = RUMOR_MAX(job->width, 1);
    const char *text = rumor_arena_printf(
        arena,
        "{\"name\": \"test\", \"workers\": %u, %s%s \"model\": {},"
        " \"grid\": {\"axes\": [\"pipe\", \"data\", \"model\"], \"dims\": [%u, %u, %u]},"
        " \"data\": {\"train\": {\"x\": \"/x\", \"y\": \"/y\"}, \"features\": %d},"
        " \"train\": {\"steps\": 1, \"batch\": %u, \"microBatches\": %u}}",
        replicas * stages * width, job->more ? job->more : "", job->more ? "," : "", stages,
        replicas, width, X_FEATURES, job->batch ? job->batch : 12,
        RUMOR_MAX(job->micro_batches, 1));
    Rumor__V1__JobSpec *spec;
    ASSERT_OK(
        rumor_json_parse(arena, &rumor__v1__job_spec__descriptor, text, strlen(text), &spec, &err));
    char *rest = rumor_arena_strdup(arena, job->ops);
    for (char *op; (op = strtok_r(rest, ";", &rest));) {
        read_operator(arena, op, RUMOR_ADD(arena, spec->model, ops, operator_spec));
    }
    ASSERT_OK(rumor_spec_normalize(arena, spec, &err));
    return spec;
}

Rumor__V1__Plan *test_plan_spec(rumor_arena *arena, const Rumor__V1__JobSpec *spec)
{
    Rumor__V1__Plan *plan;
    ASSERT_OK(rumor_plan_create(arena, spec, &plan, &err));
    return plan;
}

Rumor__V1__Plan *test_plan(rumor_arena *arena, const test_job *job)
{
    return test_plan_spec(arena, test_spec(arena, job));
}

enum { MOST_TENSORS = 80 };

/* Tensor 0 is x, and tensor n is the output of "tN". */
struct drawing {
    uint64_t state;
    FILE *text;
    uint32_t count;
    uint32_t features[MOST_TENSORS];
    bool is_read[MOST_TENSORS];
};

static uint32_t draw(struct drawing *drawing, uint32_t limit)
{
    return rumor_random_below(&drawing->state, limit);
}

static void write_input(struct drawing *drawing, uint32_t tensor)
{
    drawing->is_read[tensor] = true;
    fprintf(drawing->text, tensor ? " t%u" : " x", tensor);
}

/* `other` is the second input of an `add`, or the features of a `linear`. */
static uint32_t add_operator(struct drawing *drawing, const char *kind, uint32_t input,
                             uint32_t other, uint32_t stage)
{
    static const char *const policies[] = {"", "/data", "/model", "/model"};
    uint32_t tensor = drawing->count++;
    drawing->features[tensor] = drawing->features[input];
    fprintf(drawing->text, "t%u %s", tensor, kind);
    write_input(drawing, input);
    if (strcmp(kind, "add") == 0) {
        write_input(drawing, other);
    } else if (strcmp(kind, "linear") == 0) {
        drawing->features[tensor] = other;
        fprintf(drawing->text, " %u", other);
    }
    fprintf(drawing->text, " @%u %s; ", stage,
            policies[draw(drawing, strcmp(kind, "layernorm") == 0 ? 2 : 4)]);
    return tensor;
}

static uint32_t draw_alike(struct drawing *drawing, uint32_t tensor)
{
    uint32_t other = draw(drawing, drawing->count);
    while (drawing->features[other] != drawing->features[tensor]) {
        other = (other + 1) % drawing->count;
    }
    return other;
}

static void draw_operator(struct drawing *drawing, uint32_t stage)
{
    static const char *const kinds[] = {"linear", "linear", "linear", "add",      "add",
                                        "relu",   "tanh",   "gelu",   "layernorm"};
    static const uint32_t widths[] = {2, X_FEATURES, X_FEATURES, 7};
    const char *kind = kinds[draw(drawing, RUMOR_COUNT(kinds))];
    uint32_t input = draw(drawing, 2) ? drawing->count - 1 : draw(drawing, drawing->count);
    /* Over two features its gradient is nothing but rounding error. */
    kind = strcmp(kind, "layernorm") == 0 && drawing->features[input] == 2 ? "tanh" : kind;
    uint32_t other = strcmp(kind, "add") == 0 ? draw_alike(drawing, input)
                                              : widths[draw(drawing, RUMOR_COUNT(widths))];
    add_operator(drawing, kind, input, other, stage);
}

static void draw_mse(struct drawing *drawing, uint32_t stage)
{
    uint32_t target = draw(drawing, drawing->count);
    uint32_t guess = add_operator(drawing, "linear", draw(drawing, drawing->count),
                                  drawing->features[target], stage);
    fputs("aux mse", drawing->text);
    write_input(drawing, guess);
    write_input(drawing, target);
    fputs("; ", drawing->text);
}

static void draw_head(struct drawing *drawing, uint32_t stage)
{
    uint32_t body = drawing->count;
    uint32_t scores = add_operator(drawing, "linear", body - 1, CLASSES, stage);
    for (uint32_t tensor = 1; tensor < body; tensor++) {
        if (!drawing->is_read[tensor]) {
            uint32_t more = add_operator(drawing, "linear", tensor, CLASSES, stage);
            scores = add_operator(drawing, "add", scores, more, stage);
        }
    }
    fprintf(drawing->text, "loss cross-entropy t%u y", scores);
}

test_job test_random_job(rumor_arena *arena, uint64_t seed, uint32_t most)
{
    char *text;
    size_t size;
    struct drawing drawing = {seed, open_memstream(&text, &size), 1, .features = {X_FEATURES}};
    assert_non_null(drawing.text);
    test_job job = {0};
    job.stages = 1 + draw(&drawing, most);
    job.width = 1 + draw(&drawing, most);
    job.micro_batches = 1 + draw(&drawing, 6);
    job.batch = job.micro_batches + draw(&drawing, 20);
    uint32_t mse_stage = draw(&drawing, 2 * job.stages);
    for (uint32_t stage = 0; stage < job.stages; stage++) {
        for (uint32_t left = 1 + draw(&drawing, 4); left > 0; left--) {
            draw_operator(&drawing, stage);
        }
        if (stage == mse_stage) {
            draw_mse(&drawing, stage);
        }
    }
    draw_head(&drawing, job.stages - 1);
    fclose(drawing.text);
    job.ops = rumor_arena_strdup(arena, text);
    free(text);
    return job;
}
