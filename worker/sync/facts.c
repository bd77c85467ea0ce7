/* What a worker says about its training, so that others who train something else are refused. */
#include <stdlib.h>
#include <string.h>

#include "common/utf8.h"
#include "proto/json.h"
#include "worker/sync/worker.h"

enum { MOST_TEXT_BYTES = 255, MOST_DECLARED = 256 };

rumor_status rumor_facts_add(rumor_worker *worker, rumor_fact fact, rumor_error *err)
{
    rumor_state *state = &worker->state;
    fact.name = rumor_arena_strdup(&worker->arena, fact.name);
    fact.value = rumor_arena_strdup(&worker->arena, fact.value);
    rumor_fact *longer = fact.name && fact.value
                             ? reallocarray(state->facts, state->fact_count + 1, sizeof fact)
                             : NULL;
    if (!longer) {
        return rumor_fail_memory(err, "what is being trained");
    }
    state->facts = longer;
    state->facts[state->fact_count++] = fact;
    return RUMOR_OK;
}

static bool is_short_text(const char *text)
{
    return text && strlen(text) <= MOST_TEXT_BYTES && rumor_utf8_is_valid(text, strlen(text));
}

rumor_status rumor_worker_declare(rumor_worker *worker, const char *name, const char *value,
                                  rumor_error *err)
{
    const rumor_state *state = &worker->state;
    if (state->optimizer) {
        return rumor_fail(err, RUMOR_PRECONDITION, "this worker has already joined");
    }
    if (!is_short_text(name) || !*name || !is_short_text(value)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "a declaration needs a name and a value, in UTF-8 of at most %d bytes",
                          MOST_TEXT_BYTES);
    }
    size_t declared = 0;
    for (size_t i = 0; i < state->fact_count; i++) {
        if (strcmp(state->facts[i].name, name) == 0) {
            return rumor_fail(err, RUMOR_EXISTS, "%s is declared already", name);
        }
        declared += !state->facts[i].is_the_jobs;
    }
    if (declared == MOST_DECLARED) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "a worker declares at most %d things",
                          MOST_DECLARED);
    }
    return rumor_facts_add(worker, (rumor_fact){.name = name, .value = value}, err);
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
    const rumor_state *state = &worker->state;
    Rumor__V1__Layout *layout = rumor_state_describe(state, arena);
    json_t *settings = layout ? rumor_engine_settings(state->optimizer) : NULL;
    if (!settings) {
        return NULL;
    }
    layout->facts = rumor_message_array(arena, &rumor__v1__fact__descriptor,
                                        state->fact_count + json_object_size(settings));
    for (size_t i = 0; layout->facts && i < state->fact_count; i++) {
        if (!state->facts[i].is_the_jobs) {
            list_fact(layout, state->facts[i].name, state->facts[i].value);
        }
    }
    bool listed = layout->facts && list_settings(layout, settings, arena);
    json_decref(settings);
    return listed ? layout : NULL;
}
