/* What a checkpoint says was trained, and whether that is what this job trains. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "common/macros.h"
#include "worker/state/checkpoint.h"

enum { HASH_TEXT_BYTES = sizeof((rumor_provenance *)0)->facts_hash, MOST_FACTS_BYTES = 256 << 20 };

static void print_hash(char text[HASH_TEXT_BYTES], const char *bytes, size_t size)
{
    (void)snprintf(text, HASH_TEXT_BYTES, "%016llx", (unsigned long long)XXH3_64bits(bytes, size));
}

rumor_status rumor_provenance_make(const rumor_state *state, const char *job_id,
                                   rumor_provenance *out, rumor_error *err)
{
    *out = (rumor_provenance){.job_id = job_id};
    json_auto_t *facts = json_object();
    for (size_t i = 0; facts && i < state->fact_count; i++) {
        const rumor_fact *fact = &state->facts[i];
        if (json_object_set_new(facts, fact->name, json_string(fact->value)) != 0) {
            return rumor_fail(err, RUMOR_INVALID, "cannot record %s, which must be UTF-8",
                              fact->name);
        }
    }
    out->facts = facts ? json_dumps(facts, JSON_COMPACT) : NULL;
    if (!out->facts) {
        return rumor_fail_memory(err, "what is being trained");
    }
    print_hash(out->facts_hash, out->facts, strlen(out->facts));
    return RUMOR_OK;
}

void rumor_provenance_free(rumor_provenance *provenance)
{
    free(provenance->facts);
    *provenance = (rumor_provenance){0};
}

static rumor_status read_part(rumor_destination *destination, const char *path, size_t offset,
                              size_t size, char *to, rumor_error *err)
{
    rumor_reading reading;
    rumor_status status = rumor_reading_open(destination, path, &reading, err);
    for (size_t done = 0; status == RUMOR_OK && done < size; done += RUMOR_CHUNK_BYTES) {
        size_t some = RUMOR_MIN(size - done, RUMOR_CHUNK_BYTES);
        const void *bytes = NULL;
        status = rumor_reading_fetch(&reading, offset + done, some, &bytes, err);
        if (status == RUMOR_OK) {
            memcpy(to + done, bytes, some);
        }
    }
    rumor_reading_close(&reading);
    return status;
}

static rumor_status read_facts(rumor_destination *destination, const rumor_checkpoint_file *file,
                               const char *hash, json_t **facts, rumor_error *err)
{
    const rumor_stored_tensor *stored = rumor_safetensors_find(&file->header, RUMOR_FACTS_TENSOR);
    size_t size = stored && stored->size <= MOST_FACTS_BYTES ? stored->size : 0;
    char *text = malloc(size + 1);
    if (!text) {
        return rumor_fail_memory(err, "what a checkpoint has trained");
    }
    rumor_status status =
        size > 0 ? read_part(destination, file->path, stored->offset, size, text, err) : RUMOR_OK;
    if (status == RUMOR_OK && size > 0) {
        char found[HASH_TEXT_BYTES];
        print_hash(found, text, size);
        *facts = strcmp(found, hash) == 0 ? json_loadb(text, size, 0, NULL) : NULL;
    }
    free(text);
    return status != RUMOR_OK || json_is_object(*facts)
               ? status
               : rumor_fail(err, RUMOR_INVALID, "%s is damaged: its facts cannot be read",
                            file->path);
}

rumor_status rumor_checkpoint_file_compare(rumor_destination *destination,
                                           const rumor_checkpoint_file *file,
                                           const rumor_state *state, rumor_error *err)
{
    const char *hash = rumor_safetensors_metadata(&file->header, "facts_hash");
    json_auto_t *theirs = NULL;
    RUMOR_TRY(hash ? read_facts(destination, file, hash, &theirs, err) : RUMOR_OK);
    for (size_t i = 0; i < state->fact_count; i++) {
        const rumor_fact *fact = &state->facts[i];
        const char *value = json_string_value(json_object_get(theirs, fact->name));
        if (value && strcmp(value, fact->value) != 0) {
            return rumor_fail(err, RUMOR_PRECONDITION, "%s is %s there and %s in this job",
                              fact->name, value, fact->value);
        }
    }
    return RUMOR_OK;
}

typedef struct {
    rumor_shelf *shelf;
    const rumor_state *state;
    const rumor_provenance *provenance;
    const rumor_origin *reader;
    bool places_vary;
    json_t *numbers;  /* of this rank's tensors */
    json_t *matching; /* the hashes of facts that have been compared */
    json_t *jobs;     /* whose files have matched so far */
    bool has_others;
} vetting;

/* A file whose facts are damaged vouches for nobody. */
static rumor_status vet_facts(vetting *vet, const rumor_checkpoint_file *file, rumor_error *err)
{
    const char *hash = rumor_safetensors_metadata(&file->header, "facts_hash");
    if (hash && !json_object_get(vet->matching, hash)) {
        rumor_error problem;
        rumor_status status =
            rumor_checkpoint_file_compare(vet->shelf->destination, file, vet->state, &problem);
        if (status == RUMOR_PRECONDITION || status == RUMOR_NO_MEMORY || status == RUMOR_TIMEOUT) {
            return rumor_fail(err, status, "%s", problem.message);
        }
        if (status != RUMOR_OK) {
            return RUMOR_OK;
        }
        json_object_set_new(vet->matching, hash, json_true());
    }
    return json_object_set_new(vet->jobs, file->job_id, json_true()) == 0
               ? RUMOR_OK
               : rumor_fail_memory(err, "a list of checkpoints");
}

static rumor_status refuse_extra(const vetting *vet, const rumor_load_source *source,
                                 rumor_error *err)
{
    static const char state_prefix[] = "state/";
    const rumor_safetensors *header = source->header;
    for (size_t i = 0; i < header->count + source->frozen->count; i++) {
        const char *name = i < header->count
                               ? header->tensors[i].name
                               : source->frozen->references[i - header->count].stored.name;
        char key[PATH_MAX];
        (void)snprintf(key, sizeof key, "transient/%s", name);
        if (!json_object_get(vet->numbers, name) && !rumor_safetensors_metadata(header, key) &&
            strncmp(name, state_prefix, sizeof state_prefix - 1) != 0) {
            return rumor_fail(err, RUMOR_INVALID, "it has a tensor '%s', which this model lacks",
                              name);
        }
    }
    return RUMOR_OK;
}

static rumor_status vet_tensors(const vetting *vet, rumor_checkpoint *checkpoint, rumor_error *err)
{
    const rumor_origin *reader = vet->reader;
    uint32_t shards = checkpoint->shards;
    rumor_load_source *sources = RUMOR_NEW(&checkpoint->arena, rumor_load_source, shards);
    if (!sources) {
        return rumor_fail_memory(err, "a list of checkpoint files");
    }
    for (uint32_t i = 0; i < shards; i++) {
        uint32_t shard = (rumor_checkpoint_first_shard(checkpoint, reader) + i) % shards;
        const rumor_checkpoint_file *file =
            rumor_checkpoint_pick(checkpoint, reader->replica, shard);
        sources[i] = (rumor_load_source){.header = &file->header, .frozen = &file->frozen};
    }
    RUMOR_TRY(rumor_load_check(vet->state, sources, shards, err));
    /* The files whose every tensor would be this rank's. */
    bool has_own = !vet->places_vary && rumor_checkpoint_is_alike(checkpoint, reader);
    uint32_t own_files = reader->shards == 1 ? shards : has_own;
    for (uint32_t i = 0; i < own_files; i++) {
        RUMOR_TRY(refuse_extra(vet, &sources[i], err));
    }
    return RUMOR_OK;
}

static rumor_status vet_checkpoint(vetting *vet, rumor_checkpoint *checkpoint, rumor_error *err)
{
    bool is_ours = true;
    for (size_t i = 0; i < checkpoint->own_count; i++) {
        if (strcmp(checkpoint->files[i].job_id, vet->provenance->job_id) != 0) {
            is_ours = false;
            RUMOR_TRY(vet_facts(vet, &checkpoint->files[i], err));
        }
    }
    vet->has_others |= !is_ours || checkpoint->has_damage;
    return is_ours || !checkpoint->usable ? RUMOR_OK : vet_tensors(vet, checkpoint, err);
}

static rumor_status vet_folder(vetting *vet, const char *folder, rumor_error *err)
{
    rumor_checkpoint checkpoint;
    rumor_status status =
        rumor_checkpoint_open(vet->shelf, folder, RUMOR_LOOK_AT_ANY_JOB, &checkpoint, err);
    status = status == RUMOR_OK ? vet_checkpoint(vet, &checkpoint, err) : status;
    rumor_checkpoint_close(&checkpoint);
    if (status != RUMOR_PRECONDITION && status != RUMOR_INVALID) {
        return status;
    }
    return rumor_fail(err, RUMOR_PRECONDITION,
                      "%s is from another training: %s; choose another output, or remove "
                      "%s/checkpoints to start afresh",
                      folder, err ? err->message : "", vet->shelf->destination->path);
}

rumor_status rumor_shelf_vet(rumor_shelf *shelf, const rumor_state *state,
                             const rumor_provenance *provenance, const rumor_origin *reader,
                             bool places_vary, bool *has_others, rumor_error *err)
{
    json_auto_t *numbers = rumor_state_numbers(state);
    json_auto_t *matching = json_pack("{s:b}", provenance->facts_hash, true);
    json_auto_t *jobs = json_object();
    if (!numbers || !matching || !jobs) {
        return rumor_fail_memory(err, "a list of checkpoints");
    }
    vetting vet = {shelf, state, provenance, reader, places_vary, numbers, matching, jobs, false};
    rumor_arena arena = {0};
    rumor_listing folders;
    rumor_status status = rumor_shelf_list(shelf->destination, &arena, &folders, err);
    for (size_t i = 0; status == RUMOR_OK && i < folders.count; i++) {
        status = vet_folder(&vet, folders.paths[i], err);
    }
    rumor_arena_free(&arena);
    *has_others = vet.has_others;
    RUMOR_TRY(status);
    return json_object_update(shelf->jobs, jobs) == 0
               ? RUMOR_OK
               : rumor_fail_memory(err, "a list of checkpoints");
}
