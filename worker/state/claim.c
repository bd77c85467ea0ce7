#include "worker/state/claim.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/clock.h"
#include "common/files.h"
#include "common/macros.h"
#include "worker/state/errand.h"

enum {
    SILENT_BEATS = 4,
    ENDING_BEATS = 60, /* how long a job may take to save and go */
    LOOKS_PER_BEAT = 10,
    MOST_BEAT_MS = 60000,
    TAKE_TRIES = 8,
    RELEASE_SECONDS = 5,
    BOOT_ID_BYTES = 36,
};

/* NEED.MACHINE.PID.RANK.BEAT_MS.BEAT.JOB_ID.JOB */
static const char PATTERN[] = "@(live|ending).+([0-9]).+([0-9]).+([0-9]).+([0-9]).+([0-9]).*.*";

struct rumor_claim {
    rumor_claim_options options;
    rumor_arena arena;
    const char *folder;
    unsigned long long machine; /* within which process ids mean the same; 0 if unknown */

    /* The thread's, once it runs. */
    char path[PATH_MAX]; /* "" while it is not taken */
    unsigned long long beat;
    json_t *watched; /* the rivals' files that have not changed during the last wait */

    atomic_bool is_void; /* files cannot be removed here, so dead claims look alive */
    rumor_errand errand;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool is_closing;
};

typedef struct {
    const char *path;
    const char *job;
    bool is_ending;
    bool is_gone;
    unsigned long long beat_ms;
    unsigned long long beat; /* 0: it may yet step back */
} rival;

typedef struct {
    rival *all;
    size_t count;
    rumor_arena arena;
} rivals;

static unsigned long long identify_machine(void)
{
    char boot[BOOT_ID_BYTES];
    struct stat space;
    return stat("/proc/self/ns/pid", &space) == 0 &&
                   rumor_file_read_part("/proc/sys/kernel/random/boot_id", 0, sizeof boot, boot,
                                        NULL) == RUMOR_OK
               ? XXH3_64bits_withSeed(boot, sizeof boot, space.st_ino)
               : 0;
}

rumor_status rumor_claim_create(const rumor_claim_options *options, rumor_claim **out,
                                rumor_error *err)
{
    rumor_claim *claim = *out = calloc(1, sizeof *claim);
    if (!claim) {
        return rumor_fail_memory(err, "a claim to the output");
    }
    pthread_mutex_init(&claim->mutex, NULL);
    rumor_cond_init(&claim->changed);
    claim->options = *options;
    claim->options.beat_ms = RUMOR_MIN(options->beat_ms, MOST_BEAT_MS);
    claim->options.output = rumor_arena_strdup(&claim->arena, options->output);
    claim->options.job = rumor_arena_strdup(&claim->arena, options->job);
    claim->options.job_id = rumor_arena_strdup(&claim->arena, options->job_id);
    claim->folder = rumor_arena_printf(&claim->arena, "%s/" RUMOR_NOTES_FOLDER, options->output);
    claim->machine = identify_machine();
    claim->watched = json_object();
    if (!claim->options.output || !claim->options.job || !claim->options.job_id || !claim->folder ||
        !claim->watched) {
        rumor_claim_destroy(claim);
        *out = NULL;
        return rumor_fail_memory(err, "a claim to the output");
    }
    return RUMOR_OK;
}

/* False for one of this job's. The path matches PATTERN. */
static bool read_rival(const rumor_claim *claim, const char *path, rival *out)
{
    const char *name = strrchr(path, '/') + 1;
    char *rest = strchr(name, '.');
    enum { MACHINE, PID, RANK, BEAT_MS, BEAT, NUMBERS };
    unsigned long long numbers[NUMBERS];
    for (size_t i = 0; i < NUMBERS; i++) {
        numbers[i] = strtoull(rest + 1, &rest, 10);
    }
    const char *job_id = rest + 1;
    size_t id_length = strcspn(job_id, ".");
    bool is_near = claim->machine != 0 && numbers[MACHINE] == claim->machine && numbers[PID] > 0 &&
                   numbers[PID] <= INT_MAX;
    *out = (rival){.path = path,
                   .job = job_id + id_length + 1,
                   .is_ending = name[0] == 'e',
                   .is_gone = is_near && kill((pid_t)numbers[PID], 0) != 0 && errno == ESRCH,
                   .beat_ms = RUMOR_MIN(numbers[BEAT_MS], MOST_BEAT_MS),
                   .beat = numbers[BEAT]};
    return id_length != strlen(claim->options.job_id) ||
           memcmp(job_id, claim->options.job_id, id_length) != 0;
}

/* Replaces what `found` held. The caller frees its arena. */
static rumor_status list_rivals(const rumor_claim *claim, rivals *found, rumor_error *err)
{
    rumor_arena_free(&found->arena);
    found->count = 0;
    rumor_listing files;
    RUMOR_TRY(rumor_folder_list(claim->folder, PATTERN, &found->arena, &files, err));
    found->all = RUMOR_NEW(&found->arena, rival, files.count);
    if (!found->all) {
        return rumor_fail_memory(err, "a list of claims");
    }
    for (size_t i = 0; i < files.count; i++) {
        found->count += read_rival(claim, files.paths[i], &found->all[found->count]);
    }
    return RUMOR_OK;
}

static rumor_status refuse(const rumor_claim *claim, const rival *owner, rumor_error *err)
{
    return rumor_fail(err, RUMOR_EXISTS,
                      "%s is in use by another job, '%s'; end that job, or choose another output",
                      claim->options.output, owner->job);
}

/* False once the claim is being closed. */
static bool pause_for(rumor_claim *claim, int64_t ms)
{
    int64_t deadline_ms = rumor_now_ms() + ms;
    pthread_mutex_lock(&claim->mutex);
    while (!claim->is_closing &&
           rumor_cond_wait_until(&claim->changed, &claim->mutex, deadline_ms)) {
    }
    bool goes_on = !claim->is_closing;
    pthread_mutex_unlock(&claim->mutex);
    return goes_on;
}

static rumor_status watch(rumor_claim *claim, rivals *found, atomic_uint *pulse, rumor_error *err)
{
    int64_t start_ms = rumor_now_ms();
    int64_t silent_ms = start_ms; /* from when on all that have been seen count as dead */
    json_object_clear(claim->watched);
    for (bool is_first_look = true;; is_first_look = false) {
        int64_t now_ms = rumor_now_ms();
        RUMOR_TRY(list_rivals(claim, found, err));
        atomic_fetch_add(pulse, 1);
        bool any = false;
        for (const rival *other = found->all; other < found->all + found->count; other++) {
            any |= !other->is_gone;
            if (other->is_gone || json_object_get(claim->watched, other->path)) {
                continue;
            }
            int64_t beat_ms = (int64_t)other->beat_ms;
            bool may_go = (other->is_ending || other->beat == 0) &&
                          now_ms < start_ms + ENDING_BEATS * beat_ms;
            if (!is_first_look && !may_go) {
                return refuse(claim, other, err);
            }
            json_object_set_new_nocheck(claim->watched, other->path, json_true());
            silent_ms = RUMOR_MAX(silent_ms, now_ms + SILENT_BEATS * beat_ms);
        }
        if (!any || now_ms >= silent_ms) {
            return RUMOR_OK;
        }
        if (!pause_for(claim, claim->options.beat_ms / LOOKS_PER_BEAT)) {
            return rumor_fail(err, RUMOR_CANCELLED, "the worker is closing");
        }
    }
}

rumor_status rumor_claim_await(rumor_claim *claim, atomic_uint *pulse, rumor_error *err)
{
    rivals found = {0};
    rumor_status status = watch(claim, &found, pulse, err);
    rumor_arena_free(&found.arena);
    return status;
}

static void remove_file(rumor_claim *claim, const char *path)
{
    if (*path && unlink(path) != 0 && (errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP)) {
        atomic_store(&claim->is_void, true);
    }
}

static void drop(rumor_claim *claim)
{
    remove_file(claim, claim->path);
    claim->path[0] = '\0';
}

static rumor_status write_beat(rumor_claim *claim, rumor_claim_need need, unsigned long long beat,
                               rumor_error *err)
{
    const rumor_claim_options *options = &claim->options;
    char path[PATH_MAX];
    RUMOR_TRY(rumor_path_print(path, err, "%s/%s.%llu.%d.%u.%u.%llu.%s.%s", claim->folder,
                               need == RUMOR_CLAIM_LIVE ? "live" : "ending", claim->machine,
                               getpid(), options->rank, options->beat_ms, beat, options->job_id,
                               options->job));
    int file = -1;
    /* A worker that leaves removes the folder if it is empty. */
    for (int tries = 0; tries < TAKE_TRIES; tries++) {
        file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
        if (file >= 0 || (errno != ENOENT && errno != ENOTDIR)) {
            break;
        }
        RUMOR_TRY(rumor_folder_make(claim->folder, err));
    }
    if (file < 0) {
        return rumor_file_fail("write in", claim->folder, err);
    }
    close(file);
    drop(claim);
    memcpy(claim->path, path, sizeof path);
    claim->beat = beat;
    return RUMOR_OK;
}

/* It writes before it looks, so of two that start together at least one sees the other. */
static rumor_status try_to_take(rumor_claim *claim, rivals *found, rumor_error *err)
{
    RUMOR_TRY(write_beat(claim, RUMOR_CLAIM_LIVE, 0, err));
    RUMOR_TRY(list_rivals(claim, found, err));
    for (const rival *other = found->all; other < found->all + found->count; other++) {
        if (!other->is_gone && !json_object_get(claim->watched, other->path)) {
            return refuse(claim, other, err);
        }
    }
    for (size_t i = 0; i < found->count; i++) {
        remove_file(claim, found->all[i].path);
    }
    return RUMOR_OK;
}

rumor_status rumor_claim_take(rumor_claim *claim, atomic_uint *pulse, rumor_error *err)
{
    for (int tries = 1;; tries++) {
        rivals found = {0};
        rumor_status status = try_to_take(claim, &found, err);
        rumor_arena_free(&found.arena);
        if (status != RUMOR_OK) {
            drop(claim);
        }
        if (status != RUMOR_EXISTS || tries == TAKE_TRIES) {
            return status;
        }
        const char *job_id = claim->options.job_id;
        uint64_t chance = XXH3_64bits_withSeed(job_id, strlen(job_id), (uint64_t)tries);
        pause_for(claim, (int64_t)(chance % claim->options.beat_ms) / SILENT_BEATS);
        RUMOR_TRY(rumor_claim_await(claim, pulse, err));
    }
}

static void *beat_until_closed(void *argument)
{
    rumor_claim *claim = argument;
    atomic_uint *pulse = &claim->errand.pulse;
    while (pause_for(claim, claim->options.beat_ms) && !atomic_load(&claim->is_void)) {
        rumor_claim_need need = claim->options.need(claim->options.context);
        if (need == RUMOR_CLAIM_LEFT || need == RUMOR_CLAIM_OVER) {
            break;
        }
        /* A rival removes the file of a worker that was frozen or cut off. */
        if (*claim->path && access(claim->path, F_OK) == 0) {
            (void)write_beat(claim, need, claim->beat + 1, NULL);
        } else {
            drop(claim);
            if (rumor_claim_await(claim, pulse, NULL) == RUMOR_OK) {
                (void)rumor_claim_take(claim, pulse, NULL);
            }
        }
    }
    drop(claim);
    /* Its workers that were killed have left theirs. */
    if (claim->options.need(claim->options.context) == RUMOR_CLAIM_OVER) {
        char pattern[PATH_MAX];
        (void)snprintf(pattern, sizeof pattern, "*.%s.%s", claim->options.job_id,
                       claim->options.job);
        rumor_files_remove(claim->folder, pattern);
    }
    rmdir(claim->folder);
    return NULL;
}

rumor_status rumor_claim_keep(rumor_claim *claim, rumor_error *err)
{
    return rumor_errand_start(&claim->errand, "rumor-claim", beat_until_closed, claim, err);
}

rumor_status rumor_claim_check(rumor_claim *claim, rumor_error *err)
{
    rivals found = {0};
    rumor_status status = atomic_load(&claim->is_void) ? RUMOR_OK : list_rivals(claim, &found, err);
    for (size_t i = 0; status == RUMOR_OK && i < found.count; i++) {
        if (!found.all[i].is_gone && found.all[i].beat > 0) {
            status = refuse(claim, &found.all[i], err);
        }
    }
    rumor_arena_free(&found.arena);
    return status;
}

bool rumor_claim_destroy(rumor_claim *claim)
{
    if (!claim) {
        return true;
    }
    pthread_mutex_lock(&claim->mutex);
    claim->is_closing = true;
    pthread_cond_broadcast(&claim->changed);
    pthread_mutex_unlock(&claim->mutex);
    if (!rumor_errand_wait(&claim->errand, RELEASE_SECONDS)) {
        rumor_errand_abandon(&claim->errand);
        return false;
    }
    drop(claim);
    json_decref(claim->watched);
    rumor_arena_free(&claim->arena);
    pthread_cond_destroy(&claim->changed);
    pthread_mutex_destroy(&claim->mutex);
    free(claim);
    return true;
}
