/* A job's `launch`: what Kubernetes would refuse later is refused here. */
#include <stdio.h>
#include <string.h>

#include "common/defaults.h"
#include "common/macros.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/spec_parts.h"

enum { MOST_GPUS = 64, MOST_VARIABLES = 1024, MOST_VOLUMES = 64, LONGEST_CLAIM = 253 };
enum { DEFAULT_RETRIES = 6, MOST_RETRIES = 1000000, LARGEST_POD_BYTES = 256 << 10 };
enum { DAY_SECONDS = 24 * 3600 };

static bool is_reserved(const char *variable)
{
    static const char *const names[] = {
        "RUMOR_COORDINATOR", "RUMOR_JOB",           "RUMOR_TOKEN",
        "RUMOR_RANK",        "RUMOR_LOCAL_WORKERS", "RANK",
        "LOCAL_RANK",        "SLURM_PROCID",        "JOB_COMPLETION_INDEX",
    };
    for (size_t i = 0; i < RUMOR_COUNT(names); i++) {
        if (strcmp(variable, names[i]) == 0) {
            return true;
        }
    }
    return false;
}

static rumor_status check_environment(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    if (pod->n_env > MOST_VARIABLES) {
        return rumor_fail(err, RUMOR_INVALID, "env: more than %d variables", MOST_VARIABLES);
    }
    for (size_t i = 0; i < pod->n_env; i++) {
        const char *name = pod->env[i]->key;
        size_t length =
            strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");
        if (length == 0 || name[length] || (*name >= '0' && *name <= '9')) {
            return rumor_fail(err, RUMOR_INVALID,
                              "env: '%s' is no variable's name; use letters, digits and '_'", name);
        }
        if (is_reserved(name)) {
            return rumor_fail(
                err, RUMOR_INVALID,
                "env: %s tells a worker its job or rank, which the launch does itself", name);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_volumes(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    if (pod->n_volumes > MOST_VOLUMES) {
        return rumor_fail(err, RUMOR_INVALID, "volumes: more than %d", MOST_VOLUMES);
    }
    for (size_t i = 0; i < pod->n_volumes; i++) {
        const Rumor__V1__VolumeSpec *volume = pod->volumes[i];
        if (!rumor_spec_is_dns_name(volume->claim, true) || strlen(volume->claim) > LONGEST_CLAIM) {
            return rumor_fail(err, RUMOR_INVALID,
                              "volumes[%zu].claim: '%s' is no name of a PersistentVolumeClaim", i,
                              volume->claim);
        }
        char path[48];
        snprintf(path, sizeof path, "volumes[%zu].path", i);
        RUMOR_TRY(rumor_spec_absolute(path, volume->path, err));
        if (strcmp(volume->path, "/dev/shm") == 0) {
            return rumor_fail(err, RUMOR_INVALID, "%s: every pod has memory mounted there", path);
        }
        for (size_t j = 0; j < i; j++) {
            if (strcmp(volume->path, pod->volumes[j]->path) == 0) {
                return rumor_fail(err, RUMOR_INVALID, "%s: volumes[%zu] is mounted there too", path,
                                  j);
            }
        }
    }
    return RUMOR_OK;
}

static rumor_status check_resources(const Rumor__V1__ResourcesSpec *resources, rumor_error *err)
{
    for (size_t i = 0; resources && i < resources->n_requests + resources->n_limits; i++) {
        const char *name = i < resources->n_requests
                               ? resources->requests[i]->key
                               : resources->limits[i - resources->n_requests]->key;
        if (strcmp(name, "nvidia.com/gpu") == 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "resources: ask for %s with `gpus`, which starts a worker for each",
                              name);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_pod(const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    Rumor__V1__KubernetesSpec *pod = spec->launch->kubernetes;
    RUMOR_DEFAULT_FIELD(pod, retries, DEFAULT_RETRIES);
    RUMOR_DEFAULT_FIELD(pod, stop_seconds, RUMOR_POD_STOP_SECONDS);
    if (!*pod->image || strpbrk(pod->image, " \t\r\n")) {
        return rumor_fail(err, RUMOR_INVALID, "image: required, without spaces");
    }
    RUMOR_TRY(rumor_spec_range("gpus", pod->gpus, 0, MOST_GPUS, err));
    if (pod->gpus > 1 && spec->workers % pod->gpus != 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "gpus: a pod runs one worker for each of its %u GPUs, so `workers` must "
                          "be a multiple of %u, not %u",
                          pod->gpus, pod->gpus, spec->workers);
    }
    RUMOR_TRY(check_environment(pod, err));
    RUMOR_TRY(check_volumes(pod, err));
    RUMOR_TRY(check_resources(pod->resources, err));
    RUMOR_TRY(rumor_spec_range("retries", pod->retries, 0, MOST_RETRIES, err));
    RUMOR_TRY(rumor_spec_range("stopSeconds", pod->stop_seconds, 1, DAY_SECONDS, err));
    RUMOR_TRY(rumor_spec_range("fsGroup", pod->fs_group, 0, INT32_MAX, err));
    if (pod->n_command == 0 && !spec->model) {
        return rumor_fail(err, RUMOR_INVALID,
                          "command: required, since rumor-worker trains only a job with a `model`");
    }
    return RUMOR_OK;
}

rumor_status rumor_spec_check_launch(const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    if (!spec->launch) {
        return RUMOR_OK;
    }
    if (!spec->launch->kubernetes) {
        return rumor_fail(err, RUMOR_INVALID,
                          "launch.kubernetes: required; leave `launch` out to start the workers "
                          "yourself");
    }
    if (protobuf_c_message_get_packed_size(&spec->launch->base) > LARGEST_POD_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "launch.kubernetes: more than %d KiB",
                          LARGEST_POD_BYTES >> 10);
    }
    rumor_error problem;
    if (check_pod(spec, &problem) != RUMOR_OK) {
        return rumor_fail(err, RUMOR_INVALID, "launch.kubernetes.%s", problem.message);
    }
    return RUMOR_OK;
}

/* An absolute path without ".", ".." or repeated slashes, and with a slash at its end. */
static char *tidy_folder(rumor_arena *arena, const char *path)
{
    char *tidy = RUMOR_NEW(arena, char, strlen(path) + 2);
    size_t length = 0;
    for (size_t span; tidy && *path; path += span + (path[span] == '/')) {
        span = strcspn(path, "/");
        if (span == 2 && strncmp(path, "..", span) == 0) {
            while (length > 0 && tidy[--length] != '/') {
            }
        } else if (span > 1 || (span == 1 && *path != '.')) {
            tidy[length++] = '/';
            memcpy(tidy + length, path, span);
            length += span;
        }
    }
    if (tidy) {
        memcpy(tidy + length, "/", 2);
    }
    return tidy;
}

static bool is_within(const char *folder, const char *outer)
{
    return strncmp(folder, outer, strlen(outer)) == 0;
}

rumor_status rumor_spec_check_output_volume(rumor_arena *arena, const Rumor__V1__JobSpec *spec,
                                            rumor_error *err)
{
    if (!spec->launch || !*spec->output) {
        return RUMOR_OK;
    }
    const Rumor__V1__KubernetesSpec *pod = spec->launch->kubernetes;
    const char *output = tidy_folder(arena, spec->output);
    /* The memory at /dev/shm hides whatever volume is mounted above it. */
    bool is_in_memory = output && is_within(output, "/dev/shm/");
    for (size_t i = 0; i < pod->n_volumes; i++) {
        const char *mount = tidy_folder(arena, pod->volumes[i]->path);
        if (!output || !mount) {
            return rumor_fail_memory(err, "a path");
        }
        if (is_within(output, mount) && (!is_in_memory || is_within(mount, "/dev/shm/"))) {
            return RUMOR_OK;
        }
    }
    return rumor_fail(err, RUMOR_INVALID,
                      "output: %s is on no volume, so the model and checkpoints would vanish with "
                      "the pods; mount a claim there with launch.kubernetes.volumes",
                      spec->output);
}
