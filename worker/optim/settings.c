/* An optimizer's settings as JSON, for comparing them between workers. */
#include <stdio.h>
#include <string.h>

#include "proto/json.h"
#include "worker/optim/internal.h"

static bool add_tuned(json_t *settings, const rumor_optimizer *optimizer, uint32_t part)
{
    const rumor_tensor *tensor = &optimizer->tensors[optimizer->part_tensors[part]].tensor;
    rumor_hypers described = rumor_program_hypers(optimizer->spec, tensor->name);
    const double *current = optimizer->hypers[optimizer->parts[part].hypers].of;
    bool added = true;
    for (rumor_hyper hyper = RUMOR_LR; hyper < RUMOR_HYPER_COUNT; hyper++) {
        if (current[hyper] != described.of[hyper]) {
            char key[64];
            (void)snprintf(key, sizeof key, "tuned %s of group %u", rumor_hyper_name(hyper),
                           tensor->group);
            added &= json_object_set_new(settings, key, json_real(current[hyper])) == 0;
        }
    }
    return added;
}

json_t *rumor_engine_settings(const rumor_optimizer *optimizer)
{
    json_t *settings = rumor_json_write(optimizer->spec);
    bool is_whole = settings != NULL;
    /* Which settings may change later makes no difference to a step. */
    json_object_del(settings, "variable");
    if (is_whole && strcmp(optimizer->spec->schedule->kind, "constant") != 0) {
        is_whole =
            json_object_set_new(settings, "total_steps", json_integer(optimizer->total_steps)) == 0;
    }
    for (uint32_t part = 0; is_whole && part < optimizer->tables.part_count; part++) {
        is_whole = add_tuned(settings, optimizer, part);
    }
    if (!is_whole) {
        json_decref(settings);
        return NULL;
    }
    return settings;
}
