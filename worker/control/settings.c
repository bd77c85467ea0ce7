#include "worker/control/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/files.h"
#include "common/macros.h"
#include "worker/backend/driver.h"

static rumor_status read_text(rumor_arena *arena, const char *given, const char *variable,
                              char **out, rumor_error *err)
{
    const char *text = given || !variable ? given : getenv(variable);
    if (!text || !*text) {
        return RUMOR_OK;
    }
    *out = rumor_arena_strdup(arena, text);
    return *out ? RUMOR_OK : rumor_fail_memory(err, "a worker's options");
}

/* Leaves a number that is already known as it is. */
static rumor_status read_number(const char *variable, int64_t *number, rumor_error *err)
{
    const char *text = getenv(variable);
    if (*number >= 0 || !text || !*text) {
        return RUMOR_OK;
    }
    char *end = NULL;
    *number = strtoll(text, &end, 10);
    if (*end || *number < 0 || *number > INT32_MAX) {
        return rumor_fail(err, RUMOR_INVALID, "%s is '%s', which is not a whole number from 0",
                          variable, text);
    }
    return RUMOR_OK;
}

static rumor_status read_ranks(int32_t given, rumor_settings *settings, rumor_error *err)
{
    settings->rank = given < 0 ? -1 : given;
    settings->local_rank = -1;
    settings->local_workers = -1;
    RUMOR_TRY(read_number("RUMOR_RANK", &settings->rank, err));
    RUMOR_TRY(read_number("RANK", &settings->rank, err));
    bool is_stated = settings->rank >= 0;
    RUMOR_TRY(read_number("SLURM_PROCID", &settings->rank, err));
    settings->rank_is_wish = !is_stated && settings->rank >= 0;
    RUMOR_TRY(read_number("LOCAL_RANK", &settings->local_rank, err));
    RUMOR_TRY(read_number("SLURM_LOCALID", &settings->local_rank, err));
    RUMOR_TRY(read_number("RUMOR_LOCAL_WORKERS", &settings->local_workers, err));
    RUMOR_TRY(read_number("LOCAL_WORLD_SIZE", &settings->local_workers, err));
    if (settings->rank >= 0) {
        return RUMOR_OK;
    }
    int64_t pod = -1;
    RUMOR_TRY(read_number("JOB_COMPLETION_INDEX", &pod, err));
    if (pod < 0) {
        return RUMOR_OK;
    }
    int64_t per_pod = RUMOR_MAX(settings->local_workers, 1);
    if (settings->local_rank >= per_pod) {
        return rumor_fail(err, RUMOR_INVALID,
                          "LOCAL_RANK is %lld; set RUMOR_LOCAL_WORKERS to the workers in each pod",
                          (long long)settings->local_rank);
    }
    settings->rank = RUMOR_MIN(pod * per_pod + RUMOR_MAX(settings->local_rank, 0), INT32_MAX);
    return RUMOR_OK;
}

/* A host's name will not do: containers may share one, and have networks of their own. */
static uint64_t identify_machine(void)
{
    char boot_id[36];
    struct stat network;
    bool is_known = rumor_file_read_part("/proc/sys/kernel/random/boot_id", 0, sizeof boot_id,
                                         boot_id, NULL) == RUMOR_OK &&
                    stat("/proc/self/ns/net", &network) == 0;
    return is_known ? XXH3_64bits_withSeed(boot_id, sizeof boot_id, network.st_ino) : 0;
}

/* Training on the CPU beside a GPU is too slow to happen by accident. Offered as unusable, the GPU
 * makes the coordinator refuse this worker, unless the job runs on the CPU anyway. */
static void notice_unusable_gpu(rumor_settings *settings)
{
    rumor_driver driver;
    rumor_driver_ask(&driver);
    if (!rumor_driver_has_gpu(&driver)) {
        return;
    }
    rumor_error cause = *rumor_driver_blame(&driver, &settings->why_no_gpu);
    rumor_error_set(&settings->why_no_gpu, RUMOR_DEVICE,
                    "this machine has a GPU, but %s. To train on the CPU instead, say --device "
                    "cpu; `rumor doctor` shows what was found",
                    cause.message);
    settings->backends[settings->backend_count++] = "unusable-cuda";
}

static rumor_status find_backends(rumor_settings *settings, rumor_error *err)
{
    rumor_device asked = {0};
    if (settings->device) {
        RUMOR_TRY(rumor_device_open(settings->device, &asked, err));
    }
    if (!settings->device || asked.is_host) {
        settings->backends[settings->backend_count++] = "cpu";
    }
    if (!asked.is_host) {
        settings->gpus = rumor_cuda_device_count(&settings->why_no_gpu);
    }
    if (settings->gpus > 0) {
        settings->backends[settings->backend_count++] = "cuda";
    } else if (!settings->device) {
        notice_unusable_gpu(settings);
    }
    return RUMOR_OK;
}

rumor_status rumor_settings_locate(const rumor_worker_options *options, rumor_arena *arena,
                                   rumor_settings *settings, rumor_error *err)
{
    RUMOR_TRY(
        read_text(arena, options->coordinator, "RUMOR_COORDINATOR", &settings->coordinator, err));
    RUMOR_TRY(read_text(arena, options->job, "RUMOR_JOB", &settings->job, err));
    RUMOR_TRY(read_text(arena, options->token, "RUMOR_TOKEN", &settings->token, err));
    RUMOR_TRY(read_text(arena, options->advertise, "RUMOR_ADVERTISE", &settings->advertise, err));
    RUMOR_TRY(read_text(arena, options->device, NULL, &settings->device, err));
    if (!settings->coordinator || !settings->job) {
        return rumor_fail(err, RUMOR_INVALID,
                          "no %s is named; start this program with `rumor run`, or set "
                          "RUMOR_COORDINATOR and RUMOR_JOB",
                          settings->coordinator ? "job" : "coordinator");
    }
    return read_ranks(options->rank, settings, err);
}

rumor_status rumor_settings_read(const rumor_worker_options *options, rumor_arena *arena,
                                 rumor_settings *settings, rumor_error *err)
{
    RUMOR_TRY(rumor_settings_locate(options, arena, settings, err));
    (void)gethostname(settings->host, sizeof settings->host - 1);
    settings->machine = identify_machine();
    return find_backends(settings, err);
}

rumor_status rumor_settings_pick_device(const rumor_settings *settings,
                                        const Rumor__V1__JoinResponse *joined, rumor_device *device,
                                        rumor_error *err)
{
    if (strcmp(joined->backend, "cuda") != 0 || settings->gpus == 0) {
        return rumor_device_open(joined->backend, device, err);
    }
    int64_t place = settings->local_rank >= 0 ? settings->local_rank : joined->host_index;
    if (settings->device && strchr(settings->device, ':')) {
        return rumor_device_open(settings->device, device, err);
    }
    char name[sizeof device->name];
    (void)snprintf(name, sizeof name, "cuda:%u", (unsigned)(place % settings->gpus));
    return rumor_device_open(name, device, err);
}
