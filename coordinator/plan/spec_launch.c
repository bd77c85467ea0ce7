/* A job's `launch`: what Kubernetes would refuse later is refused here. */
#include <stdio.h>
#include <string.h>

#include "coordinator/plan/spec_parts.h"

enum { MOST_GPUS = 64, MOST_VARIABLES = 1024, MOST_VOLUMES = 64, LONGEST_CLAIM = 253 };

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
        for (size_t j = 0; j < i; j++) {
            if (strcmp(volume->path, pod->volumes[j]->path) == 0) {
                return rumor_fail(err, RUMOR_INVALID, "%s: volumes[%zu] is mounted there too", path,
                                  j);
            }
        }
    }
    return RUMOR_OK;
}

static rumor_status check_pod(const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    const Rumor__V1__KubernetesSpec *pod = spec->launch->kubernetes;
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
    return check_volumes(pod, err);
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
    rumor_error problem;
    if (check_pod(spec, &problem) != RUMOR_OK) {
        return rumor_fail(err, RUMOR_INVALID, "launch.kubernetes.%s", problem.message);
    }
    return RUMOR_OK;
}
