#include "coordinator/launch/kubernetes_manifest.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

#define GPU_RESOURCE "nvidia.com/gpu"
#define INDEX_KEY "batch.kubernetes.io/job-completion-index"
#define FAILURES_KEY "batch.kubernetes.io/job-index-failure-count"

/* The user and the group of Rumor's own images. */
enum { POD_USER = 65532 };
/* Of each worker, before its pod fails and is replaced. */
enum { RESTARTS_IN_POD = 3 };

/* These take over both values, and give NULL if either is NULL, so that one check will do. */
static json_t *with_item(json_t *array, json_t *item)
{
    if (json_array_append_new(array, item) != 0) {
        json_decref(array);
        return NULL;
    }
    return array;
}

static json_t *with_field(json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) != 0) {
        json_decref(object);
        return NULL;
    }
    return object;
}

/* Kubernetes expands $(NAME) in commands and variables, and reads $$ as $. */
static json_t *literal(const char *text)
{
    char *escaped = malloc(2 * strlen(text) + 1);
    if (!escaped) {
        return NULL;
    }
    size_t length = 0;
    for (; *text; text++) {
        escaped[length++] = *text;
        if (*text == '$') {
            escaped[length++] = '$';
        }
    }
    json_t *string = json_stringn(escaped, length);
    free(escaped);
    return string;
}

void rumor_manifest_name(const rumor_manifest *manifest, char name[static RUMOR_OBJECT_NAME_SIZE])
{
    /* With "-INDEX" it is a pod's host name, which has at most 63 characters. */
    snprintf(name, RUMOR_OBJECT_NAME_SIZE, "%.44s-%.10s", manifest->spec->name, manifest->job_id);
}

uint32_t rumor_manifest_pods(const rumor_manifest *manifest, uint32_t workers)
{
    return workers / RUMOR_MAX(manifest->spec->launch->kubernetes->gpus, 1);
}

static json_t *labels(const rumor_manifest *manifest)
{
    return json_pack("{s:s, s:s, s:s, s:s}", "app.kubernetes.io/name", "rumor-worker",
                     RUMOR_COORDINATOR_LABEL, manifest->coordinator_id, "rumor/job",
                     manifest->spec->name, "rumor/job-id", manifest->job_id);
}

static json_t *object_name(const rumor_manifest *manifest)
{
    char name[RUMOR_OBJECT_NAME_SIZE];
    rumor_manifest_name(manifest, name);
    return json_string(name);
}

/* Unlike a job's, a Service's name must start with a letter. */
static json_t *service_name(const rumor_manifest *manifest)
{
    return json_sprintf("rumor-%.10s", manifest->job_id);
}

static json_t *metadata(const rumor_manifest *manifest)
{
    return json_pack("{s:o, s:o}", "name", object_name(manifest), "labels", labels(manifest));
}

/* The job's own labels and annotations go on the Job, where queues read them, and on its pods. */
static json_t *with_job_metadata(json_t *about, const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *all = labels(manifest);
    for (size_t i = 0; i < pod->n_labels; i++) {
        all = with_field(all, pod->labels[i]->key, json_string(pod->labels[i]->value));
    }
    about = with_field(about, "labels", all);
    if (pod->n_annotations == 0) {
        return about;
    }
    all = json_object();
    for (size_t i = 0; i < pod->n_annotations; i++) {
        all = with_field(all, pod->annotations[i]->key, json_string(pod->annotations[i]->value));
    }
    return with_field(about, "annotations", all);
}

static bool is_restricted(const rumor_manifest *manifest)
{
    const char *asked = manifest->spec->launch->kubernetes->pod_security;
    return *asked ? strcmp(asked, "restricted") == 0 : !manifest->admits_baseline;
}

/* An image's own user may be root, or a name, and `restricted` runs neither. The image may not know
 * the user that it gets instead, who therefore needs a name and a home. */
static bool is_given_a_user(const rumor_manifest *manifest)
{
    return is_restricted(manifest) && !manifest->spec->launch->kubernetes->has_run_as_user_case;
}

static json_t *command(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *words =
        json_pack("[s, s, s, s, o, s, o, s]", "rumor", "join", "--pod", "--workers",
                  json_sprintf("%u", RUMOR_MAX(pod->gpus, 1)), "--max-restarts",
                  json_sprintf("%u", RUMOR_MIN(pod->retries, (uint32_t)RESTARTS_IN_POD)), "--");
    for (size_t i = 0; i < pod->n_command; i++) {
        words = with_item(words, literal(pod->command[i]));
    }
    return pod->n_command > 0 ? words : with_item(words, json_string("rumor-worker"));
}

static json_t *variable(const char *name, const char *value)
{
    return json_pack("{s:s, s:o}", "name", name, "value", literal(value));
}

/* A container sees all of its node's cores, however few it may use. NULL when it names none. */
static const char *cpu_allowance(const json_t *resources)
{
    if (json_object_get(json_object_get(resources, "limits"), "cpu")) {
        return "limits.cpu";
    }
    return json_object_get(json_object_get(resources, "requests"), "cpu") ? "requests.cpu" : NULL;
}

static bool job_sets(const Rumor__V1__KubernetesSpec *pod, const char *name)
{
    return rumor_spec_count_variable(pod, name) > 0;
}

static json_t *fixed(json_t *text)
{
    return json_pack("{s:o}", "value", text);
}

static json_t *from_annotation(const char *key)
{
    return json_pack("{s:{s:{s:o}}}", "valueFrom", "fieldRef", "fieldPath",
                     json_sprintf("metadata.annotations['%s']", key));
}

/* A Job's template cannot change, and pods that start after a resize must get the new size. */
static json_t *from_size(const rumor_manifest *manifest, const char *key)
{
    return json_pack("{s:{s:{s:o, s:s}}}", "valueFrom", "configMapKeyRef", "name",
                     object_name(manifest), "key", key);
}

/* Those that torchrun sets. `rumor join` replaces those that tell its workers apart. */
static json_t *with_torchrun_variables(json_t *list, const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    char name[RUMOR_OBJECT_NAME_SIZE];
    rumor_manifest_name(manifest, name);
    json_t *service = service_name(manifest);
    const struct {
        const char *name;
        json_t *source;
    } variables[] = {
        {"RANK", from_annotation(INDEX_KEY)},
        {"ROLE_RANK", from_annotation(INDEX_KEY)},
        {"GROUP_RANK", from_annotation(INDEX_KEY)},
        {"LOCAL_RANK", fixed(json_string("0"))},
        {"LOCAL_WORLD_SIZE", fixed(json_string("1"))},
        {"WORLD_SIZE", from_size(manifest, "workers")},
        {"ROLE_WORLD_SIZE", from_size(manifest, "workers")},
        {"GROUP_WORLD_SIZE", from_size(manifest, "pods")},
        {"ROLE_NAME", fixed(json_string("default"))},
        {"MASTER_ADDR",
         fixed(service ? json_sprintf("%s-0.%s", name, json_string_value(service)) : NULL)},
        {"MASTER_PORT", fixed(json_string("29500"))},
        {"TORCHELASTIC_RUN_ID", fixed(json_string(manifest->spec->name))},
        {"TORCHELASTIC_RESTART_COUNT", from_annotation(FAILURES_KEY)},
        {"TORCHELASTIC_MAX_RESTARTS", fixed(json_sprintf("%u", pod->retries))},
        {"TORCHELASTIC_USE_AGENT_STORE", fixed(json_string("False"))},
    };
    json_decref(service);
    for (size_t i = 0; i < RUMOR_COUNT(variables); i++) {
        json_t *entry = with_field(variables[i].source, "name", json_string(variables[i].name));
        if (job_sets(pod, variables[i].name)) {
            json_decref(entry);
        } else {
            list = with_item(list, entry);
        }
    }
    return list;
}

static json_t *secret_variable(const char *name, json_t *secret, const char *key)
{
    return json_pack("{s:s, s:{s:{s:o, s:s}}}", "name", name, "valueFrom", "secretKeyRef", "name",
                     secret, "key", key);
}

static json_t *environment(const rumor_manifest *manifest, const json_t *resources)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *list = json_pack("[o, o, o]", variable("RUMOR_COORDINATOR", manifest->coordinator_url),
                             variable("RUMOR_JOB", manifest->spec->name),
                             secret_variable("RUMOR_TOKEN", object_name(manifest), "token"));
    if (manifest->pin && *manifest->pin && !job_sets(pod, "RUMOR_PIN")) {
        list = with_item(list, variable("RUMOR_PIN", manifest->pin));
    }
    if (manifest->plain_http && !job_sets(pod, "RUMOR_PLAIN_HTTP")) {
        list = with_item(list, variable("RUMOR_PLAIN_HTTP", "1"));
    }
    list = with_torchrun_variables(list, manifest);
    if (is_given_a_user(manifest)) {
        list = job_sets(pod, "HOME") ? list : with_item(list, variable("HOME", RUMOR_POD_HOME));
        list = job_sets(pod, "USER") ? list : with_item(list, variable("USER", "rumor"));
    }
    for (size_t i = 0; i < pod->n_secrets; i++) {
        const Rumor__V1__SecretSpec *secret = pod->secrets[i];
        if (*secret->env) {
            list = with_item(list,
                             secret_variable(secret->env, json_string(secret->name), secret->key));
        }
    }
    for (size_t i = 0; i < pod->n_env; i++) {
        list = with_item(list, variable(pod->env[i]->key, pod->env[i]->value));
    }
    if (!job_sets(pod, "RUMOR_THREADS") && pod->gpus == 0 && cpu_allowance(resources)) {
        list = with_item(list, json_pack("{s:s, s:{s:{s:s}}}", "name", "RUMOR_THREADS", "valueFrom",
                                         "resourceFieldRef", "resource", cpu_allowance(resources)));
    }
    return list;
}

/* Variables that are set by name win over these. */
static json_t *whole_secrets(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *list = json_array();
    for (size_t i = 0; i < pod->n_secrets; i++) {
        const Rumor__V1__SecretSpec *secret = pod->secrets[i];
        if (!*secret->env && !*secret->path) {
            list = with_item(list, json_pack("{s:{s:s}}", "secretRef", "name", secret->name));
        }
    }
    return list;
}

static json_t *resources(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *all = pod->resources ? rumor_json_write(pod->resources)
                                 : json_pack("{s:{}, s:{}}", "requests", "limits");
    if (pod->gpus == 0) {
        return all;
    }
    json_t *limits = json_incref(json_object_get(all, "limits"));
    return with_field(all, "limits",
                      with_field(limits, GPU_RESOURCE, json_sprintf("%u", pod->gpus)));
}

/* A claim that is mounted twice must still be one volume. */
static size_t first_use_of_claim(const Rumor__V1__KubernetesSpec *pod, size_t index)
{
    size_t first = 0;
    while (strcmp(pod->volumes[first]->claim, pod->volumes[index]->claim) != 0) {
        first++;
    }
    return first;
}

static bool is_claim_read_only(const Rumor__V1__KubernetesSpec *pod, const char *claim)
{
    for (size_t i = 0; i < pod->n_volumes; i++) {
        if (strcmp(pod->volumes[i]->claim, claim) == 0 && !pod->volumes[i]->read_only) {
            return false;
        }
    }
    return true;
}

static json_t *volume_name(size_t index)
{
    return json_sprintf("volume-%zu", index);
}

static json_t *secret_volume_name(size_t index)
{
    return json_sprintf("secret-%zu", index);
}

static json_t *with_read_only(json_t *object, bool read_only)
{
    return read_only ? with_field(object, "readOnly", json_true()) : object;
}

static json_t *mount(json_t *name, const char *path, bool read_only)
{
    return with_read_only(json_pack("{s:o, s:s}", "name", name, "mountPath", path), read_only);
}

static json_t *mounts(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *list = json_pack("[o]", mount(json_string("shm"), "/dev/shm", false));
    if (is_given_a_user(manifest)) {
        list = with_item(list, mount(json_string("home"), RUMOR_POD_HOME, false));
    }
    for (size_t i = 0; i < pod->n_volumes; i++) {
        list = with_item(list, mount(volume_name(first_use_of_claim(pod, i)), pod->volumes[i]->path,
                                     pod->volumes[i]->read_only));
    }
    for (size_t i = 0; i < pod->n_secrets; i++) {
        if (*pod->secrets[i]->path) {
            list = with_item(list, mount(secret_volume_name(i), pod->secrets[i]->path, true));
        }
    }
    return list;
}

static json_t *volumes(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *list = json_pack("[{s:s, s:{s:s}}]", "name", "shm", "emptyDir", "medium", "Memory");
    if (is_given_a_user(manifest)) {
        list = with_item(list, json_pack("{s:s, s:{}}", "name", "home", "emptyDir"));
    }
    for (size_t i = 0; i < pod->n_volumes; i++) {
        const char *claim = pod->volumes[i]->claim;
        if (first_use_of_claim(pod, i) == i) {
            json_t *source = with_read_only(json_pack("{s:s}", "claimName", claim),
                                            is_claim_read_only(pod, claim));
            list = with_item(list, json_pack("{s:o, s:o}", "name", volume_name(i),
                                             "persistentVolumeClaim", source));
        }
    }
    for (size_t i = 0; i < pod->n_secrets; i++) {
        if (*pod->secrets[i]->path) {
            list = with_item(list, json_pack("{s:o, s:{s:s}}", "name", secret_volume_name(i),
                                             "secret", "secretName", pod->secrets[i]->name));
        }
    }
    return list;
}

static json_t *container(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *allowance = resources(pod);
    json_t *all = json_pack("{s:s, s:s}", "name", "worker", "image", pod->image);
    all = with_field(all, "command", command(pod));
    all = with_field(all, "env", environment(manifest, allowance));
    all = with_field(all, "envFrom", whole_secrets(pod));
    all = with_field(all, "resources", allowance);
    all = with_field(all, "volumeMounts", mounts(manifest));
    if (is_restricted(manifest)) {
        all = with_field(all, "securityContext",
                         json_pack("{s:b, s:{s:[s]}}", "allowPrivilegeEscalation", false,
                                   "capabilities", "drop", "ALL"));
    }
    /* So that a failed pod's last words reach the job's events. */
    return with_field(all, "terminationMessagePolicy", json_string("FallbackToLogsOnError"));
}

/* Without a group of its own on them, only root could write to new volumes. */
static uint32_t volume_group(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    if (pod->has_fs_group_case) {
        return pod->fs_group;
    }
    bool writes = false;
    for (size_t i = 0; i < pod->n_volumes; i++) {
        writes |= !pod->volumes[i]->read_only;
    }
    if (!writes || !(is_restricted(manifest) || pod->run_as_user > 0)) {
        return 0;
    }
    return pod->run_as_group > 0 ? pod->run_as_group : POD_USER;
}

static json_t *security_context(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *all = is_restricted(manifest) ? json_pack("{s:b, s:{s:s}}", "runAsNonRoot", true,
                                                      "seccompProfile", "type", "RuntimeDefault")
                                          : json_object();
    bool is_given = is_given_a_user(manifest);
    if (is_given || pod->has_run_as_user_case) {
        all = with_field(all, "runAsUser", json_integer(is_given ? POD_USER : pod->run_as_user));
    }
    if (is_given || pod->has_run_as_group_case) {
        all = with_field(all, "runAsGroup", json_integer(is_given ? POD_USER : pod->run_as_group));
    }
    if (volume_group(manifest) > 0) {
        all = with_field(all, "fsGroup", json_integer(volume_group(manifest)));
        all = with_field(all, "fsGroupChangePolicy", json_string("OnRootMismatch"));
    }
    return all;
}

static json_t *with_grants(json_t *spec, const Rumor__V1__KubernetesSpec *pod)
{
    /* An account that is named decides for itself whether its token is mounted. */
    spec = *pod->service_account
               ? with_field(spec, "serviceAccountName", json_string(pod->service_account))
               : with_field(spec, "automountServiceAccountToken", json_false());
    if (*pod->runtime_class) {
        spec = with_field(spec, "runtimeClassName", json_string(pod->runtime_class));
    }
    json_t *secrets = json_array();
    for (size_t i = 0; i < pod->n_image_pull_secrets; i++) {
        secrets = with_item(secrets, json_pack("{s:s}", "name", pod->image_pull_secrets[i]));
    }
    return with_field(spec, "imagePullSecrets", secrets);
}

static json_t *pod_spec(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    /* Service links would set variables such as RUMOR_PORT for a Service named rumor. */
    json_t *all =
        json_pack("{s:s, s:b, s:[o], s:o}", "restartPolicy", "Never", "enableServiceLinks", false,
                  "containers", container(manifest), "volumes", volumes(manifest));
    uint32_t stop_seconds = pod->has_stop_seconds_case ? pod->stop_seconds : RUMOR_POD_STOP_SECONDS;
    all = with_field(all, "terminationGracePeriodSeconds", json_integer(stop_seconds));
    all = with_field(all, "subdomain", service_name(manifest));
    json_t *selector = json_object();
    for (size_t i = 0; i < pod->n_node_selector; i++) {
        selector = with_field(selector, pod->node_selector[i]->key,
                              json_string(pod->node_selector[i]->value));
    }
    json_t *tolerations = json_array();
    for (size_t i = 0; i < pod->n_tolerations; i++) {
        tolerations = with_item(tolerations, rumor_json_write(pod->tolerations[i]));
    }
    all = with_field(with_field(all, "nodeSelector", selector), "tolerations", tolerations);
    return with_grants(with_field(all, "securityContext", security_context(manifest)), pod);
}

json_t *rumor_manifest_job(const rumor_manifest *manifest, uint32_t pods)
{
    json_t *spec = json_pack("{s:s, s:i, s:i, s:i}", "completionMode", "Indexed", "completions",
                             (int)pods, "parallelism", (int)pods, "backoffLimitPerIndex",
                             (int)manifest->spec->launch->kubernetes->retries);
    /* An eviction, a preemption or a node's shutdown is not the pod's fault. */
    spec = with_field(spec, "podFailurePolicy",
                      json_pack("{s:[{s:s, s:[{s:s, s:s}]}]}", "rules", "action", "Ignore",
                                "onPodConditions", "type", "DisruptionTarget", "status", "True"));
    spec =
        with_field(spec, "template",
                   json_pack("{s:o, s:o}", "metadata", with_job_metadata(json_object(), manifest),
                             "spec", pod_spec(manifest)));
    return json_pack("{s:s, s:s, s:o, s:o}", "apiVersion", "batch/v1", "kind", "Job", "metadata",
                     with_job_metadata(metadata(manifest), manifest), "spec", spec);
}

json_t *rumor_manifest_probe(const rumor_manifest *manifest)
{
    return json_pack("{s:s, s:s, s:o, s:{s:[{s:s, s:s}]}}", "apiVersion", "v1", "kind", "Pod",
                     "metadata", metadata(manifest), "spec", "containers", "name", "worker",
                     "image", manifest->spec->launch->kubernetes->image);
}

static json_t *owned_metadata(const rumor_manifest *manifest, const char *owner_uid)
{
    json_t *about = metadata(manifest);
    return owner_uid
               ? with_field(about, "ownerReferences",
                            json_pack("[{s:s, s:s, s:o, s:s}]", "apiVersion", "batch/v1", "kind",
                                      "Job", "name", object_name(manifest), "uid", owner_uid))
               : about;
}

json_t *rumor_manifest_secret(const rumor_manifest *manifest, const char *owner_uid)
{
    return json_pack("{s:s, s:s, s:o, s:{s:s}}", "apiVersion", "v1", "kind", "Secret", "metadata",
                     owned_metadata(manifest, owner_uid), "stringData", "token", manifest->token);
}

json_t *rumor_manifest_size(const rumor_manifest *manifest, const char *owner_uid)
{
    uint32_t workers = manifest->spec->workers;
    return json_pack("{s:s, s:s, s:o, s:{s:o, s:o}}", "apiVersion", "v1", "kind", "ConfigMap",
                     "metadata", owned_metadata(manifest, owner_uid), "data", "workers",
                     json_sprintf("%u", workers), "pods",
                     json_sprintf("%u", rumor_manifest_pods(manifest, workers)));
}

json_t *rumor_manifest_service(const rumor_manifest *manifest, const char *owner_uid)
{
    json_t *about = with_field(owned_metadata(manifest, owner_uid), "name", service_name(manifest));
    return json_pack("{s:s, s:s, s:o, s:{s:s, s:b, s:{s:s, s:s}}}", "apiVersion", "v1", "kind",
                     "Service", "metadata", about, "spec", "clusterIP", "None",
                     "publishNotReadyAddresses", true, "selector", "rumor/job-id", manifest->job_id,
                     INDEX_KEY, "0");
}

json_t *rumor_manifest_list(const rumor_manifest *manifest)
{
    uint32_t pods = rumor_manifest_pods(manifest, manifest->spec->workers);
    return json_pack("{s:s, s:s, s:[o, o, o, o]}", "apiVersion", "v1", "kind", "List", "items",
                     rumor_manifest_secret(manifest, NULL), rumor_manifest_size(manifest, NULL),
                     rumor_manifest_service(manifest, NULL), rumor_manifest_job(manifest, pods));
}
