/* What a worker says about its training, so that others who train something else are refused. */
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "proto/json.h"
#include "worker/session/declared.h"
#include "worker/session/internal.h"

enum { MOST_TEXT_BYTES = 255, MOST_DECLARED = 256 };

rumor_status rumor_facts_add(rumor_worker *worker, rumor_fact fact, rumor_error *err)
{
    fact.name = rumor_arena_strdup(&worker->arena, fact.name);
    fact.value = rumor_arena_strdup(&worker->arena, fact.value);
    rumor_fact *longer = fact.name && fact.value
                             ? reallocarray(worker->facts, worker->fact_count + 1, sizeof fact)
                             : NULL;
    if (!longer) {
        return rumor_fail_memory(err, "what is being trained");
    }
    worker->facts = longer;
    worker->facts[worker->fact_count++] = fact;
    return RUMOR_OK;
}

static bool is_short_text(const char *text)
{
    return text && strlen(text) <= MOST_TEXT_BYTES && rumor_utf8_is_valid(text, strlen(text));
}

rumor_status rumor_worker_declare(rumor_worker *worker, const char *name, const char *value,
                                  rumor_error *err)
{
    if (worker->kit.optimizer) {
        return rumor_fail(err, RUMOR_PRECONDITION, "this worker has already joined");
    }
    if (!is_short_text(name) || !*name || !is_short_text(value)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a declaration needs a name and a value, in UTF-8 of at most %d bytes",
                          MOST_TEXT_BYTES);
    }
    size_t declared = 0;
    for (size_t i = 0; i < worker->fact_count; i++) {
        if (strcmp(worker->facts[i].name, name) == 0) {
            return rumor_fail(err, RUMOR_EXISTS, "%s is declared already", name);
        }
        declared += !worker->facts[i].is_the_jobs;
    }
    if (declared == MOST_DECLARED) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "a worker declares at most %d things",
                          MOST_DECLARED);
    }
    return rumor_facts_add(worker, (rumor_fact){.name = name, .value = value}, err);
}

static rumor_status fetch_plan(rumor_worker *worker, uint32_t features, rumor_arena *arena,
                               Rumor__V1__RankPlan **plan, rumor_error *err)
{
    Rumor__V1__GetTasksResponse *tasks = NULL;
    RUMOR_TRY(rumor_control_fetch_plan(worker->control, features, arena, &tasks, err));
    *plan = tasks->plan;
    for (size_t i = 0; i < tasks->n_graph; i++) {
        rumor_fact fact = {tasks->graph[i]->name, tasks->graph[i]->value, .is_the_jobs = true};
        RUMOR_TRY(rumor_facts_add(worker, fact, err));
    }
    return RUMOR_OK;
}

rumor_status rumor_worker_fetch_plan(rumor_worker *worker, uint32_t features, rumor_arena *arena,
                                     Rumor__V1__RankPlan **plan, rumor_error *err)
{
    RUMOR_TRY(rumor_call_begin(worker, RUMOR_BEFORE_JOINING, err));
    rumor_error problem = {0};
    return rumor_call_end(worker, fetch_plan(worker, features, arena, plan, &problem), &problem,
                          err);
}

static bool list_fact(Rumor__V1__Layout *layout, const char *name, const char *value)
{
    Rumor__V1__Fact *fact = layout->facts[layout->n_facts++];
    fact->name = (char *)name;
    fact->value = (char *)value;
    return name && value;
}

/* Workers must share these, but a resumed run may change them. */
static bool list_settings(Rumor__V1__Layout *layout, json_t *settings, rumor_arena *arena)
{
    const char *key = NULL;
    json_t *setting = NULL;
    bool listed = true;
    json_object_foreach(settings, key, setting)
    {
        char *text = rumor_json_dump(setting, false);
        listed &= list_fact(layout, rumor_arena_printf(arena, "the optimizer's %s", key),
                            text ? rumor_arena_strdup(arena, text) : NULL);
        free(text);
    }
    return listed;
}

Rumor__V1__Layout *rumor_facts_describe(const rumor_worker *worker, rumor_arena *arena)
{
    Rumor__V1__Layout *layout = rumor_state_describe(worker->kit.layout, arena);
    json_t *settings = layout ? rumor_engine_settings(worker->kit.optimizer) : NULL;
    if (!settings) {
        return NULL;
    }
    layout->facts = rumor_message_array(arena, &rumor__v1__fact__descriptor,
                                        worker->fact_count + json_object_size(settings));
    for (size_t i = 0; layout->facts && i < worker->fact_count; i++) {
        if (!worker->facts[i].is_the_jobs) {
            list_fact(layout, worker->facts[i].name, worker->facts[i].value);
        }
    }
    bool listed = layout->facts && list_settings(layout, settings, arena);
    json_decref(settings);
    return listed ? layout : NULL;
}
