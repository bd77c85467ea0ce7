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

/* Its node is setting it up. Only events tell whether that has got stuck. */
bool rumor_pod_is_being_created(const json_t *pod);

/* A new object with, by a pod's uid, the event that says what holds it up, given events about pods
 * in the order of their creation. */
json_t *rumor_pods_find_holdups(const json_t *events);

/* False for a pod that is well. `holdups` may be NULL. `key` may point into the pod. */
bool rumor_pod_diagnose(const json_t *pod, const json_t *holdups, rumor_pod_trouble *out);

/* Whether the Job has forgotten every index from `size` on, given all of its pods. Until then,
 * growing it would count a pod that was told to go as complete, and never start it again. */
bool rumor_pods_have_shrunk(const json_t *job, const json_t *pods, uint32_t size);

#endif
