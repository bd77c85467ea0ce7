#include "worker/state/rescue.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/files.h"
#include "worker/state/checkpoint.h"

enum { CHOSEN, WORKING_FOLDER, STATE_FOLDER, LASTING_TEMPORARY, TEMPORARY };
enum { TIDYING_SECONDS = 2 };

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

/* The folder that holds one for each job. NULL if there is no such place. */
static const char *base_of(int place, rumor_arena *arena)
{
    const char *state = variable("XDG_STATE_HOME");
    const char *home = variable("HOME");
    const char *temporary = variable("TMPDIR");
    switch (place) {
    case CHOSEN:
        return variable("RUMOR_RESCUE");
    case WORKING_FOLDER:
        return "rumor-rescue";
    case STATE_FOLDER:
        if (state) {
            return rumor_arena_printf(arena, "%s/rumor/rescue", state);
        }
        return home ? rumor_arena_printf(arena, "%s/.local/state/rumor/rescue", home) : NULL;
    case LASTING_TEMPORARY:
        return rumor_arena_printf(arena, "/var/tmp/rumor-rescue-%u", geteuid());
    default:
        return rumor_arena_printf(arena, "%s/rumor-rescue-%u", temporary ? temporary : "/tmp",
                                  geteuid());
    }
}

/* Leaves it NULL if there is no such place. */
static rumor_status open_place(rumor_rescue *rescue, int place, double patience_seconds,
                               rumor_error *err)
{
    rumor_arena arena = {0};
    const char *base = rescue->places[place] ? NULL : base_of(place, &arena);
    char path[PATH_MAX];
    rumor_status status = RUMOR_OK;
    if (base) {
        status = rumor_path_print(path, err, "%s/%s-%s", base, rescue->job, rescue->job_id);
        status =
            status == RUMOR_OK ? rumor_destination_open(path, &rescue->places[place], err) : status;
    }
    rumor_arena_free(&arena);
    if (rescue->places[place]) {
        rescue->places[place]->patience_seconds = patience_seconds;
    }
    return status;
}

static const char *parent_of(const char *path, char copy[PATH_MAX])
{
    return dirname(memcpy(copy, path, strlen(path) + 1));
}

/* Where others can write, one of them may have put a folder or a link there first. */
static rumor_status check_private(const char *path, bool makes, bool is_chosen, rumor_error *err)
{
    char copy[PATH_MAX];
    const char *parent = parent_of(path, copy);
    RUMOR_TRY(makes ? rumor_folder_make(parent, err) : RUMOR_OK);
    struct stat above;
    struct stat made;
    if ((makes && mkdir(path, S_IRWXU) != 0 && errno != EEXIST) || stat(parent, &above) != 0 ||
        lstat(path, &made) != 0) {
        return rumor_file_fail("make the folder", path, err);
    }
    /* A volume that the user has chosen may set owners and modes by itself. */
    bool is_private = S_ISDIR(made.st_mode) &&
                      (is_chosen || (made.st_uid == geteuid() && !(made.st_mode & S_IWOTH)));
    return is_private || !(above.st_mode & (S_IWGRP | S_IWOTH))
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "%s is in a shared folder, and is not this user's own",
                            path);
}

static rumor_status check_folders(const rumor_destination *destination, int place, bool makes,
                                  rumor_error *err)
{
    char copy[PATH_MAX];
    if (place != CHOSEN) {
        RUMOR_TRY(check_private(parent_of(destination->path, copy), makes, false, err));
    }
    return check_private(destination->path, makes, place == CHOSEN, err);
}

static rumor_status make_folders(rumor_destination *destination, void *place, rumor_error *err)
{
    return check_folders(destination, *(int *)place, true, err);
}

static rumor_status try_place(rumor_rescue *rescue, int place, double patience_seconds,
                              rumor_cargo cargo, rumor_error *err)
{
    RUMOR_TRY(open_place(rescue, place, patience_seconds, err));
    rumor_destination *destination = rescue->places[place];
    if (!destination) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_destination_run(destination, make_folders, &place, sizeof place, err));
    return cargo.write(cargo.context, destination, err);
}

rumor_status rumor_rescue_write(rumor_rescue *rescue, double patience_seconds, rumor_cargo cargo,
                                rumor_destination **where, rumor_error *err)
{
    rumor_error first = {0};
    bool any_is_stuck = false;
    for (int place = 0; place < RUMOR_RESCUE_PLACES; place++) {
        rumor_error problem;
        rumor_status status = try_place(rescue, place, patience_seconds, cargo, &problem);
        if (status == RUMOR_OK && rescue->places[place]) {
            *where = rescue->places[place];
            return RUMOR_OK;
        }
        if (status != RUMOR_OK && !rumor_is_folders_fault(status)) {
            return rumor_fail(err, status, "%s", problem.message);
        }
        first = first.code == RUMOR_OK && status != RUMOR_OK ? problem : first;
        any_is_stuck |= status == RUMOR_TIMEOUT;
    }
    return rumor_fail(err, any_is_stuck ? RUMOR_TIMEOUT : RUMOR_IO, "%s", first.message);
}

typedef struct {
    int place;
    uint32_t rank;
    uint32_t step;
    uint32_t spared;
} pruning;

static rumor_status prune(rumor_destination *destination, void *argument, rumor_error *err)
{
    const pruning *task = argument;
    RUMOR_TRY(check_folders(destination, task->place, false, err));
    return rumor_checkpoint_remove_rank(destination, task->rank, task->step, task->spared, err);
}

void rumor_rescue_prune(rumor_rescue *rescue, uint32_t rank, uint32_t step, uint32_t spared)
{
    for (int place = 0; place < RUMOR_RESCUE_PLACES; place++) {
        pruning task = {place, rank, step, spared};
        if (open_place(rescue, place, TIDYING_SECONDS, NULL) == RUMOR_OK && rescue->places[place]) {
            (void)rumor_destination_run(rescue->places[place], prune, &task, sizeof task, NULL);
        }
    }
}

static rumor_status remove_if_empty(rumor_destination *destination, void *place, rumor_error *err)
{
    char path[PATH_MAX];
    RUMOR_TRY(check_folders(destination, *(int *)place, false, err));
    RUMOR_TRY(rumor_path_print(path, err, "%s/checkpoints", destination->path));
    rmdir(path);
    if (rmdir(destination->path) == 0 && *(int *)place != CHOSEN) {
        rmdir(parent_of(destination->path, path));
    }
    return RUMOR_OK;
}

void rumor_rescue_close(rumor_rescue *rescue)
{
    for (int place = 0; place < RUMOR_RESCUE_PLACES; place++) {
        rumor_destination *destination = rescue->places[place];
        if (destination) {
            (void)rumor_destination_run(destination, remove_if_empty, &place, sizeof place, NULL);
        }
        rumor_destination_close(destination);
    }
    *rescue = (rumor_rescue){0};
}
