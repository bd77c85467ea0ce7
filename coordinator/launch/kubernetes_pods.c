#include "coordinator/launch/kubernetes_pods.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/launch/kubernetes_api.h"

static const json_t *container_state(const json_t *pod, const char *state)
{
    const json_t *status = json_array_get(rumor_kube_field(pod, "status.containerStatuses"), 0);
    return json_object_get(json_object_get(status, "state"), state);
}

/* A program's last line is the likeliest to say what went wrong. */
static const char *last_line(const char *text, int *length)
{
    const char *end = strchr(text, '\0');
    while (end > text && strchr(" \t\r\n", end[-1])) {
        end--;
    }
    const char *start = end;
    while (start > text && start[-1] != '\n') {
        start--;
    }
    *length = (int)(end - start);
    return start;
}

static void describe_failure(const json_t *pod, const char *name, rumor_pod_trouble *out)
{
    const json_t *disruption = rumor_kube_condition(pod, "DisruptionTarget", "True");
    const json_t *end = container_state(pod, "terminated");
    out->key = name;
    out->kind = disruption ? "pod-evicted" : "pod-failed";
    if (disruption) {
        snprintf(out->message, sizeof out->message, "pod %s was evicted (%s): %s", name,
                 rumor_kube_text(disruption, "reason"), rumor_kube_text(disruption, "message"));
    } else if (end) {
        int length;
        const char *words = last_line(rumor_kube_text(end, "message"), &length);
        snprintf(out->message, sizeof out->message, "pod %s failed with status %d (%s)%s%.*s", name,
                 (int)json_integer_value(json_object_get(end, "exitCode")),
                 rumor_kube_text(end, "reason"), length ? ": " : "", length, words);
    } else {
        snprintf(out->message, sizeof out->message, "pod %s failed (%s): %s", name,
                 rumor_kube_text(pod, "status.reason"), rumor_kube_text(pod, "status.message"));
    }
}

bool rumor_pod_is_being_created(const json_t *pod)
{
    const char *reason = rumor_kube_text(container_state(pod, "waiting"), "reason");
    return strcmp(reason, "ContainerCreating") == 0 || strcmp(reason, "PodInitializing") == 0;
}

/* A node goes through these in order, and says nothing when a failure is over. So the event of the
 * latest stage counts. */
static const struct stage {
    const char *reason;
    const char *failure; /* NULL: it went well */
} stages[] = {
    {"FailedAttachVolume", "cannot attach a volume"},
    {"FailedMount", "cannot mount a volume"},
    {"FailedCreatePodSandBox", "cannot be set up"},
    {"Pulling", NULL},
    {"Pulled", NULL},
};

static const struct stage *stage_of(const json_t *event)
{
    for (size_t i = 0; i < RUMOR_COUNT(stages); i++) {
        if (strcmp(rumor_kube_text(event, "reason"), stages[i].reason) == 0) {
            return &stages[i];
        }
    }
    return NULL;
}

json_t *rumor_pods_find_holdups(const json_t *events)
{
    json_t *holdups = json_object();
    for (size_t i = 0; i < json_array_size(events); i++) {
        json_t *event = json_array_get(events, i);
        const char *uid = rumor_kube_text(event, "involvedObject.uid");
        const struct stage *stage = stage_of(event);
        const struct stage *reached = stage_of(json_object_get(holdups, uid));
        if (stage && (!reached || stage >= reached)) {
            json_object_set(holdups, uid, event);
        }
    }
    return holdups;
}

bool rumor_pod_diagnose(const json_t *pod, const json_t *holdups, rumor_pod_trouble *out)
{
    *out = (rumor_pod_trouble){.kind = "pod-waiting"};
    const char *name = rumor_kube_text(pod, "metadata.name");
    if (strcmp(rumor_kube_text(pod, "status.phase"), "Failed") == 0) {
        describe_failure(pod, name, out);
        return true;
    }
    const json_t *cause = rumor_kube_condition(pod, "PodScheduled", "False");
    if (cause) {
        out->key = "cannot be scheduled";
    } else if (rumor_pod_is_being_created(pod)) {
        cause = json_object_get(holdups, rumor_kube_text(pod, "metadata.uid"));
        const struct stage *stage = stage_of(cause);
        if (!stage || !stage->failure) {
            return false;
        }
        out->key = stage->failure;
    } else {
        cause = container_state(pod, "waiting");
        const char *reason = rumor_kube_text(cause, "reason");
        if (!*reason) {
            return false;
        }
        /* ErrImagePull, ImagePullBackOff, InvalidImageName and more. */
        out->key = strstr(reason, "Image") ? "cannot pull its image" : "cannot start";
        out->may_lack_secret = strcmp(reason, "CreateContainerConfigError") == 0;
    }
    snprintf(out->message, sizeof out->message, "pod %s %s (%s): %s", name, out->key,
             rumor_kube_text(cause, "reason"), rumor_kube_text(cause, "message"));
    return true;
}

/* Of a list such as "1,3-5", which ascends. */
static bool reaches(const char *indexes, uint32_t index)
{
    const char *last = strchr(indexes, '\0');
    while (last > indexes && !strchr(",-", last[-1])) {
        last--;
    }
    return *last && strtoul(last, NULL, 10) >= index;
}

/* The Job's controller takes this off a pod once it has counted or disowned it. */
static bool is_tracked(const json_t *pod)
{
    const json_t *finalizers = rumor_kube_field(pod, "metadata.finalizers");
    for (size_t i = 0; i < json_array_size(finalizers); i++) {
        const char *finalizer = json_string_value(json_array_get(finalizers, i));
        if (finalizer && strcmp(finalizer, "batch.kubernetes.io/job-tracking") == 0) {
            return true;
        }
    }
    return false;
}

bool rumor_pods_have_shrunk(const json_t *job, const json_t *pods, uint32_t size)
{
    for (size_t i = 0; i < json_array_size(pods); i++) {
        const json_t *pod = json_array_get(pods, i);
        const char *index =
            json_string_value(json_object_get(rumor_kube_field(pod, "metadata.annotations"),
                                              "batch.kubernetes.io/job-completion-index"));
        if (index && reaches(index, size) && is_tracked(pod)) {
            return false;
        }
    }
    return !reaches(rumor_kube_text(job, "status.completedIndexes"), size) &&
           !reaches(rumor_kube_text(job, "status.failedIndexes"), size);
}
