/* Reading pods and a Job's status: what is wrong with them, in words. No I/O. */
#ifndef RUMOR_COORDINATOR_LAUNCH_KUBERNETES_PODS_H
#define RUMOR_COORDINATOR_LAUNCH_KUBERNETES_PODS_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    /* The same for as long as it lasts, and for all pods that wait for one reason. */
    const char *key;
    const char *kind;   /* of the event */
    char message[2048]; /* more than an event holds, which cuts it between characters */
    bool may_lack_secret;
} rumor_pod_trouble;

/* False for a pod that is well. `key` may point into the pod. */
bool rumor_pod_diagnose(const json_t *pod, rumor_pod_trouble *out);

/* Whether the Job has forgotten every index from `size` on, given all of its pods. Until then,
 * growing it would count a pod that was told to go as complete, and never start it again. */
bool rumor_pods_have_shrunk(const json_t *job, const json_t *pods, uint32_t size);

#endif
