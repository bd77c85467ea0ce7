#include "worker/state/destination.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/files.h"
#include "common/macros.h"
#include "worker/state/outline.h"
#include "worker/state/seal.h"

static bool is_in_chore(rumor_destination *destination)
{
    return destination->has_doer && pthread_equal(destination->doer, pthread_self());
}

rumor_status rumor_destination_open(const char *path, rumor_destination **out, rumor_error *err)
{
    *out = NULL;
    rumor_destination *destination = calloc(1, sizeof *destination);
    if (!destination) {
        return rumor_fail_memory(err, "a folder's writer");
    }
    destination->draft.pulse = &destination->errand.pulse;
    /* The program may change its working folder, and messages are read elsewhere. */
    char working[PATH_MAX];
    bool is_relative = *path != '/' && getcwd(working, sizeof working);
    rumor_status status =
        rumor_path_print(destination->path, err, "%s%s%s", is_relative && working[1] ? working : "",
                         is_relative ? "/" : "", path);
    if (status != RUMOR_OK) {
        free(destination);
        return status;
    }
    *out = destination;
    return RUMOR_OK;
}

static rumor_status discard(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    (void)err;
    rumor_draft_discard(&destination->draft);
    return RUMOR_OK;
}

bool rumor_destination_close(rumor_destination *destination)
{
    if (!destination) {
        return true;
    }
    /* A write that was given up may have come through since. */
    if (rumor_destination_wait(destination, NULL) == RUMOR_OK && destination->draft.is_open) {
        (void)rumor_destination_run(destination, discard, NULL, 0, NULL);
    }
    if (!rumor_destination_is_idle(destination)) {
        rumor_errand_abandon(&destination->errand);
        return false;
    }
    json_decref(destination->saved_frozen);
    json_decref(destination->good_files);
    free(destination->argument);
    free(destination->chunk);
    free(destination);
    return true;
}

rumor_status rumor_destination_wait(rumor_destination *destination, rumor_error *err)
{
    return is_in_chore(destination) ||
                   rumor_errand_wait(&destination->errand, destination->patience_seconds)
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_TIMEOUT, "the disk under %s has not answered for %.0f s",
                            destination->path, destination->patience_seconds);
}

bool rumor_destination_is_idle(rumor_destination *destination)
{
    return is_in_chore(destination) || rumor_errand_wait(&destination->errand, 0);
}

bool rumor_destination_drop_chunk(rumor_destination *destination)
{
    if (!rumor_destination_is_idle(destination)) {
        return false;
    }
    free(destination->chunk);
    destination->chunk = NULL;
    return true;
}

static void *do_chore(void *argument)
{
    rumor_destination *destination = argument;
    destination->doer = pthread_self();
    destination->has_doer = true;
    destination->status =
        destination->chore(destination, destination->argument, &destination->problem);
    destination->has_doer = false;
    return NULL;
}

rumor_status rumor_destination_start(rumor_destination *destination, rumor_chore chore,
                                     const void *argument, size_t size, rumor_error *err)
{
    RUMOR_TRY(rumor_destination_wait(destination, err));
    free(destination->argument);
    destination->argument = malloc(size + 1);
    if (!destination->argument) {
        return rumor_fail_memory(err, "a folder's writer");
    }
    if (size > 0) {
        memcpy(destination->argument, argument, size);
    }
    destination->chore = chore;
    /* With no memory left for a thread, the file still has to be written. */
    if (rumor_errand_start(&destination->errand, "rumor-save", do_chore, destination, NULL) !=
        RUMOR_OK) {
        do_chore(destination);
    }
    return RUMOR_OK;
}

rumor_status rumor_destination_run(rumor_destination *destination, rumor_chore chore,
                                   void *argument, size_t size, rumor_error *err)
{
    if (is_in_chore(destination)) {
        return chore(destination, argument, err);
    }
    RUMOR_TRY(rumor_destination_start(destination, chore, argument, size, err));
    RUMOR_TRY(rumor_destination_wait(destination, err));
    if (size > 0) {
        memcpy(argument, destination->argument, size);
    }
    return destination->status == RUMOR_OK
               ? RUMOR_OK
               : rumor_fail(err, destination->status, "%s", destination->problem.message);
}

rumor_status rumor_destination_draft(rumor_destination *destination, const char *name, size_t size,
                                     rumor_error *err)
{
    char path[PATH_MAX];
    RUMOR_TRY(rumor_path_print(path, err, "%s/%s", destination->path, name));
    if (destination->may_write) {
        RUMOR_TRY(destination->may_write(destination->context, path, err));
    }
    return rumor_draft_open(&destination->draft, path, size, err);
}

typedef struct {
    char name[NAME_MAX + 1];
    size_t size;
} new_file;

static rumor_status open_file(rumor_destination *destination, void *argument, rumor_error *err)
{
    const new_file *file = argument;
    return rumor_destination_draft(destination, file->name, file->size, err);
}

static rumor_status write_chunk(rumor_destination *destination, void *size, rumor_error *err)
{
    return rumor_draft_write(&destination->draft, destination->chunk, *(size_t *)size, err);
}

static rumor_status commit(rumor_destination *destination, void *unused, rumor_error *err)
{
    (void)unused;
    return rumor_draft_commit(&destination->draft, err);
}

typedef struct {
    rumor_destination *destination;
    const rumor_contents *contents;
    XXH3_state_t *hash;
    size_t filled; /* of the chunk */
} filling;

static rumor_status hand_over(filling *fill, rumor_error *err)
{
    size_t size = fill->filled;
    fill->filled = 0;
    return rumor_destination_run(fill->destination, write_chunk, &size, sizeof size, err);
}

/* Append `bytes`, or if that is NULL the tensor. Wider types come first, so no element is cut. */
static rumor_status append(filling *fill, const char *bytes, size_t tensor, size_t size,
                           rumor_error *err)
{
    const rumor_contents *contents = fill->contents;
    for (size_t done = 0; done < size;) {
        char *to = fill->destination->chunk + fill->filled;
        size_t some = RUMOR_MIN(size - done, RUMOR_CHUNK_BYTES - fill->filled);
        if (bytes) {
            memcpy(to, bytes + done, some);
        } else {
            RUMOR_TRY(contents->read(contents->context, tensor, done, some, to, err));
        }
        XXH3_64bits_update(fill->hash, to, some);
        done += some;
        fill->filled += some;
        if (fill->filled == RUMOR_CHUNK_BYTES) {
            RUMOR_TRY(hand_over(fill, err));
        }
    }
    return RUMOR_OK;
}

static rumor_status write_contents(filling *fill, const char *name, rumor_error *err)
{
    const rumor_safetensors *header = fill->contents->header;
    new_file file = {.size = header->size};
    strncpy(file.name, name, NAME_MAX);
    RUMOR_TRY(rumor_destination_run(fill->destination, open_file, &file, sizeof file, err));
    XXH3_64bits_reset(fill->hash);
    RUMOR_TRY(append(fill, header->bytes, 0, header->header_size, err));
    for (size_t i = 0; i < header->count - fill->contents->is_sealed; i++) {
        const rumor_stored_tensor *stored = header->by_offset[i];
        RUMOR_TRY(append(fill, NULL, (size_t)(stored - header->tensors), stored->size, err));
    }
    if (fill->contents->is_sealed) {
        rumor_seal seal = rumor_seal_make(header, XXH3_64bits_digest(fill->hash));
        RUMOR_TRY(append(fill, (const char *)&seal, 0, sizeof seal, err));
    }
    RUMOR_TRY(hand_over(fill, err));
    return rumor_destination_run(fill->destination, commit, NULL, 0, err);
}

rumor_status rumor_destination_write(rumor_destination *destination, const char *name,
                                     const rumor_contents *contents, rumor_error *err)
{
    RUMOR_TRY(rumor_destination_wait(destination, err));
    free(destination->chunk);
    destination->chunk = malloc(RUMOR_CHUNK_BYTES);
    filling fill = {.destination = destination, .contents = contents, .hash = XXH3_createState()};
    rumor_status status = destination->chunk && fill.hash
                              ? write_contents(&fill, name, err)
                              : rumor_fail_memory(err, "room to write a file");
    XXH3_freeState(fill.hash);
    if (rumor_destination_drop_chunk(destination) && destination->draft.is_open) {
        (void)rumor_destination_run(destination, discard, NULL, 0, NULL);
    }
    return status;
}

rumor_status rumor_destination_deliver(rumor_destination *destination, rumor_cargo cargo,
                                       double patience_seconds, rumor_error *err)
{
    double usual_seconds = destination->patience_seconds;
    destination->patience_seconds = patience_seconds;
    rumor_status status = cargo.write(cargo.context, destination, err);
    destination->patience_seconds = usual_seconds;
    return status;
}
