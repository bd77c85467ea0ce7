/* A job's `launch`: what Kubernetes would refuse later is refused here. */
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "common/defaults.h"
#include "common/macros.h"
#include "common/suggest.h"
#include "coordinator/plan/spec.h"
#include "coordinator/plan/spec_parts.h"

enum { MOST_GPUS = 64, MOST_VARIABLES = 1024, MOST_VOLUMES = 64, MOST_SECRETS = 64 };
enum { LONGEST_OBJECT_NAME = 253, LONGEST_LABEL = 63 };
enum { DEFAULT_RETRIES = 6, MOST_RETRIES = 1000000, LARGEST_POD_BYTES = 256 << 10 };
enum { DAY_SECONDS = 24 * 3600 };

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-"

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

static rumor_status check_variable(const char *field, const char *name, rumor_error *err)
{
    size_t length = strspn(name, NAME_CHARACTERS);
    if (length == 0 || name[length] || (*name >= '0' && *name <= '9')) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s: '%s' is no variable's name; use letters, digits and '_'", field,
                          name);
    }
    if (is_reserved(name)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s: %s tells a worker its job or rank, which the launch does itself",
                          field, name);
    }
    return RUMOR_OK;
}

static rumor_status check_environment(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    if (pod->n_env > MOST_VARIABLES) {
        return rumor_fail(err, RUMOR_INVALID, "env: more than %d variables", MOST_VARIABLES);
    }
    for (size_t i = 0; i < pod->n_env; i++) {
        RUMOR_TRY(check_variable("env", pod->env[i]->key, err));
    }
    return RUMOR_OK;
}

static bool is_object_name(const char *name)
{
    return rumor_spec_is_dns_name(name, true) && strlen(name) <= LONGEST_OBJECT_NAME;
}

static rumor_status check_name(const char *field, const char *name, const char *kind,
                               rumor_error *err)
{
    return is_object_name(name)
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "%s: '%s' is no name of a %s", field, name, kind);
}

static rumor_status check_volumes(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    if (pod->n_volumes > MOST_VOLUMES) {
        return rumor_fail(err, RUMOR_INVALID, "volumes: more than %d", MOST_VOLUMES);
    }
    for (size_t i = 0; i < pod->n_volumes; i++) {
        char field[48];
        snprintf(field, sizeof field, "volumes[%zu].claim", i);
        RUMOR_TRY(check_name(field, pod->volumes[i]->claim, "PersistentVolumeClaim", err));
    }
    return RUMOR_OK;
}

size_t rumor_spec_count_variable(const Rumor__V1__KubernetesSpec *pod, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; i < pod->n_env; i++) {
        count += strcmp(pod->env[i]->key, name) == 0;
    }
    for (size_t i = 0; i < pod->n_secrets; i++) {
        count += strcmp(pod->secrets[i]->env, name) == 0;
    }
    return count;
}

static rumor_status check_secret(const Rumor__V1__KubernetesSpec *pod,
                                 const Rumor__V1__SecretSpec *secret, rumor_error *err)
{
    RUMOR_TRY(check_name("name", secret->name, "Secret", err));
    if (!*secret->env) {
        return *secret->key ? rumor_fail(err, RUMOR_INVALID,
                                         "key: needs `env`, the variable that gets its value")
                            : RUMOR_OK;
    }
    if (*secret->path) {
        return rumor_fail(err, RUMOR_INVALID, "path: not with `env`; list the Secret twice");
    }
    if (!*secret->key || secret->key[strspn(secret->key, NAME_CHARACTERS)]) {
        return rumor_fail(err, RUMOR_INVALID,
                          "key: required with `env`, in letters, digits, '-', '_' and '.'");
    }
    RUMOR_TRY(check_variable("env", secret->env, err));
    return rumor_spec_count_variable(pod, secret->env) > 1
               ? rumor_fail(err, RUMOR_INVALID, "env: %s is set twice", secret->env)
               : RUMOR_OK;
}

static rumor_status check_secrets(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    if (pod->n_secrets + pod->n_image_pull_secrets > MOST_SECRETS) {
        return rumor_fail(err, RUMOR_INVALID, "secrets: more than %d with imagePullSecrets",
                          MOST_SECRETS);
    }
    for (size_t i = 0; i < pod->n_secrets; i++) {
        rumor_error problem;
        if (check_secret(pod, pod->secrets[i], &problem) != RUMOR_OK) {
            return rumor_fail(err, RUMOR_INVALID, "secrets[%zu].%s", i, problem.message);
        }
    }
    for (size_t i = 0; i < pod->n_image_pull_secrets; i++) {
        RUMOR_TRY(check_name("imagePullSecrets", pod->image_pull_secrets[i], "Secret", err));
    }
    return RUMOR_OK;
}

/* Mounts count through the volumes and then the secrets, of which some have no path. */
static const char *mount_path(const Rumor__V1__KubernetesSpec *pod, size_t mount)
{
    return mount < pod->n_volumes ? pod->volumes[mount]->path
                                  : pod->secrets[mount - pod->n_volumes]->path;
}

#define MOUNT_FIELD(pod, mount)                                                                    \
    (mount) < (pod)->n_volumes ? "volumes" : "secrets",                                            \
        (mount) < (pod)->n_volumes ? (mount) : (mount) - (pod)->n_volumes

static rumor_status check_mounts(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    for (size_t i = 0; i < pod->n_volumes + pod->n_secrets; i++) {
        const char *path = mount_path(pod, i);
        if (i >= pod->n_volumes && !*path) {
            continue;
        }
        char field[48];
        snprintf(field, sizeof field, "%s[%zu].path", MOUNT_FIELD(pod, i));
        RUMOR_TRY(rumor_spec_absolute(field, path, err));
        if (strcmp(path, "/dev/shm") == 0) {
            return rumor_fail(err, RUMOR_INVALID, "%s: every pod has memory mounted there", field);
        }
        if (strcmp(path, RUMOR_POD_HOME) == 0) {
            return rumor_fail(err, RUMOR_INVALID,
                              "%s: that is the pod's own; choose another, and set HOME in `env`",
                              field);
        }
        for (size_t j = 0; j < i; j++) {
            if (strcmp(path, mount_path(pod, j)) == 0) {
                return rumor_fail(err, RUMOR_INVALID, "%s: %s[%zu] is mounted there too", field,
                                  MOUNT_FIELD(pod, j));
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

static rumor_status check_identity(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    static const char *const standards[] = {"restricted", "baseline"};
    size_t standard;
    if (*pod->pod_security) {
        RUMOR_TRY(
            RUMOR_CHOOSE("podSecurity", "standard", pod->pod_security, standards, &standard, err));
    }
    if (pod->has_run_as_user_case) {
        if (pod->run_as_user == 0 && strcmp(pod->pod_security, "baseline") != 0) {
            return rumor_fail(err, RUMOR_INVALID, "runAsUser: root needs `podSecurity: baseline`");
        }
        RUMOR_TRY(rumor_spec_range("runAsUser", pod->run_as_user, 0, INT32_MAX, err));
    } else if (pod->has_run_as_group_case) {
        return rumor_fail(err, RUMOR_INVALID, "runAsGroup: needs `runAsUser`");
    }
    RUMOR_TRY(rumor_spec_range("runAsGroup", pod->run_as_group, 0, INT32_MAX, err));
    RUMOR_TRY(rumor_spec_range("fsGroup", pod->fs_group, 0, INT32_MAX, err));
    if (*pod->service_account) {
        RUMOR_TRY(check_name("serviceAccount", pod->service_account, "ServiceAccount", err));
    }
    return *pod->runtime_class ? check_name("runtimeClass", pod->runtime_class, "RuntimeClass", err)
                               : RUMOR_OK;
}

/* A label's value, or a key without its prefix. */
static bool is_label_word(const char *word)
{
    size_t length = strspn(word, NAME_CHARACTERS);
    return length > 0 && length <= LONGEST_LABEL && !word[length] && !strchr("_.-", word[0]) &&
           !strchr("_.-", word[length - 1]);
}

static rumor_status check_key(const char *field, const char *key, rumor_error *err)
{
    /* The coordinator, the Job's controller and the Services find their pods by these. */
    static const char *const taken[] = {"rumor/*", "batch.kubernetes.io/*",
                                        "app.kubernetes.io/name", "job-name", "controller-uid"};
    const char *slash = strchr(key, '/');
    char prefix[LONGEST_OBJECT_NAME + 2];
    snprintf(prefix, sizeof prefix, "%.*s", slash ? (int)(slash - key) : 0, key);
    if ((slash && !is_object_name(prefix)) || !is_label_word(slash ? slash + 1 : key)) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s: '%s' is no key, such as team or example.com/team", field, key);
    }
    for (size_t i = 0; i < RUMOR_COUNT(taken); i++) {
        if (fnmatch(taken[i], key, 0) == 0) {
            return rumor_fail(err, RUMOR_INVALID, "%s: %s belongs to the launch itself", field,
                              key);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_metadata(const Rumor__V1__KubernetesSpec *pod, rumor_error *err)
{
    for (size_t i = 0; i < pod->n_labels; i++) {
        const char *value = pod->labels[i]->value;
        RUMOR_TRY(check_key("labels", pod->labels[i]->key, err));
        if (*value && !is_label_word(value)) {
            return rumor_fail(err, RUMOR_INVALID,
                              "labels.%s: takes up to %d letters and digits, with '-', '_' or '.' "
                              "between them; other text fits in `annotations`",
                              pod->labels[i]->key, LONGEST_LABEL);
        }
    }
    for (size_t i = 0; i < pod->n_annotations; i++) {
        RUMOR_TRY(check_key("annotations", pod->annotations[i]->key, err));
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
    RUMOR_TRY(check_secrets(pod, err));
    RUMOR_TRY(check_mounts(pod, err));
    RUMOR_TRY(check_resources(pod->resources, err));
    RUMOR_TRY(check_identity(pod, err));
    RUMOR_TRY(check_metadata(pod, err));
    RUMOR_TRY(rumor_spec_range("retries", pod->retries, 0, MOST_RETRIES, err));
    RUMOR_TRY(rumor_spec_range("stopSeconds", pod->stop_seconds, 1, DAY_SECONDS, err));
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
    /* The innermost mount hides the others, and the memory at /dev/shm is one. */
    size_t depth = output && is_within(output, "/dev/shm/") ? strlen("/dev/shm") : 0;
    size_t holder = SIZE_MAX;
    for (size_t i = 0; i < pod->n_volumes + pod->n_secrets; i++) {
        const char *mount = tidy_folder(arena, mount_path(pod, i));
        if (!output || !mount) {
            return rumor_fail_memory(err, "a path");
        }
        if (*mount_path(pod, i) && is_within(output, mount) && strlen(mount) > depth) {
            depth = strlen(mount);
            holder = i;
        }
    }
    if (holder == SIZE_MAX) {
        return rumor_fail(err, RUMOR_INVALID,
                          "output: %s is on no volume, so the model and checkpoints would vanish "
                          "with the pods; mount a claim there with launch.kubernetes.volumes",
                          spec->output);
    }
    if (holder >= pod->n_volumes || pod->volumes[holder]->read_only) {
        return rumor_fail(err, RUMOR_INVALID,
                          "output: %s is on launch.kubernetes.%s[%zu], which is read-only",
                          spec->output, MOUNT_FIELD(pod, holder));
    }
    return RUMOR_OK;
}
