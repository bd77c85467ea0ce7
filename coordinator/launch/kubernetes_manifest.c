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

static json_t *command(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *words = pod->gpus > 1 ? json_pack("[s, s, s, o, s]", "rumor", "pod", "--workers",
                                              json_sprintf("%u", pod->gpus), "--")
                                  : json_array();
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
    for (size_t i = 0; i < pod->n_env; i++) {
        if (strcmp(pod->env[i]->key, name) == 0) {
            return true;
        }
    }
    return false;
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

/* Those that torchrun sets. With several GPUs, `rumor pod` replaces those of a single worker. */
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

static json_t *environment(const rumor_manifest *manifest, const json_t *resources)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    json_t *list = json_pack(
        "[o, o, {s:s, s:{s:{s:o, s:s}}}]", variable("RUMOR_COORDINATOR", manifest->coordinator_url),
        variable("RUMOR_JOB", manifest->spec->name), "name", "RUMOR_TOKEN", "valueFrom",
        "secretKeyRef", "name", object_name(manifest), "key", "token");
    list = with_torchrun_variables(list, manifest);
    for (size_t i = 0; i < pod->n_env; i++) {
        list = with_item(list, variable(pod->env[i]->key, pod->env[i]->value));
    }
    if (!job_sets(pod, "RUMOR_THREADS") && pod->gpus == 0 && cpu_allowance(resources)) {
        list = with_item(list, json_pack("{s:s, s:{s:{s:s}}}", "name", "RUMOR_THREADS", "valueFrom",
                                         "resourceFieldRef", "resource", cpu_allowance(resources)));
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

static json_t *volume_name(size_t index)
{
    return json_sprintf("volume-%zu", index);
}

static json_t *mounts(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *list = json_pack("[{s:s, s:s}]", "name", "shm", "mountPath", "/dev/shm");
    for (size_t i = 0; i < pod->n_volumes; i++) {
        list =
            with_item(list, json_pack("{s:o, s:s}", "name", volume_name(first_use_of_claim(pod, i)),
                                      "mountPath", pod->volumes[i]->path));
    }
    return list;
}

static json_t *volumes(const Rumor__V1__KubernetesSpec *pod)
{
    json_t *list = json_pack("[{s:s, s:{s:s}}]", "name", "shm", "emptyDir", "medium", "Memory");
    for (size_t i = 0; i < pod->n_volumes; i++) {
        if (first_use_of_claim(pod, i) == i) {
            list = with_item(list, json_pack("{s:o, s:{s:s}}", "name", volume_name(i),
                                             "persistentVolumeClaim", "claimName",
                                             pod->volumes[i]->claim));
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
    all = with_field(all, "resources", allowance);
    all = with_field(all, "volumeMounts", mounts(pod));
    /* So that a failed pod's last words reach the job's events. */
    return with_field(all, "terminationMessagePolicy", json_string("FallbackToLogsOnError"));
}

static json_t *pod_spec(const rumor_manifest *manifest)
{
    const Rumor__V1__KubernetesSpec *pod = manifest->spec->launch->kubernetes;
    /* Service links would set variables such as RUMOR_PORT for a Service named rumor. */
    json_t *all = json_pack("{s:s, s:b, s:b, s:[o], s:o}", "restartPolicy", "Never",
                            "automountServiceAccountToken", false, "enableServiceLinks", false,
                            "containers", container(manifest), "volumes", volumes(pod));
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
    if (pod->fs_group == 0) {
        return all;
    }
    return with_field(all, "securityContext",
                      json_pack("{s:I, s:s}", "fsGroup", (json_int_t)pod->fs_group,
                                "fsGroupChangePolicy", "OnRootMismatch"));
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
    spec = with_field(spec, "template",
                      json_pack("{s:{s:o}, s:o}", "metadata", "labels", labels(manifest), "spec",
                                pod_spec(manifest)));
    return json_pack("{s:s, s:s, s:o, s:o}", "apiVersion", "batch/v1", "kind", "Job", "metadata",
                     metadata(manifest), "spec", spec);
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
