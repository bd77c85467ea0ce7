/* The Kubernetes objects of a job: an Indexed Job, a Secret with the job's token, a ConfigMap with
 * its size, and a Service that gives its first pod a name. */
#ifndef RUMOR_COORDINATOR_LAUNCH_KUBERNETES_MANIFEST_H
#define RUMOR_COORDINATOR_LAUNCH_KUBERNETES_MANIFEST_H

#include <jansson.h>
#include <rumor/v1/job.pb-c.h>
#include <stdbool.h>

#define RUMOR_COORDINATOR_LABEL "rumor/coordinator"

enum { RUMOR_OBJECT_NAME_SIZE = 64 };

typedef struct {
    const char *coordinator_id;
    const char *coordinator_url; /* as pods reach it */
    const char *job_id;
    const char *token;
    const Rumor__V1__JobSpec *spec; /* normalised, with `launch` */
    bool admits_baseline;           /* the namespace is known to */
    const char *pin;                /* NULL or "": none */
    bool plain_http;
} rumor_manifest;

/* Of all but the Service. A job that is deleted and created again gets another. */
void rumor_manifest_name(const rumor_manifest *manifest, char name[static RUMOR_OBJECT_NAME_SIZE]);
uint32_t rumor_manifest_pods(const rumor_manifest *manifest, uint32_t workers);

/* These return a new reference, or NULL when memory runs out. */
json_t *rumor_manifest_job(const rumor_manifest *manifest, uint32_t pods);
/* With the Job's uid, these go when the Job does. `owner_uid` may be NULL. */
json_t *rumor_manifest_secret(const rumor_manifest *manifest, const char *owner_uid);
json_t *rumor_manifest_size(const rumor_manifest *manifest, const char *owner_uid);
json_t *rumor_manifest_service(const rumor_manifest *manifest, const char *owner_uid);
/* The plainest pod of the job's image, which meets `baseline` and not `restricted`. */
json_t *rumor_manifest_probe(const rumor_manifest *manifest);
/* All of them, for kubectl. */
json_t *rumor_manifest_list(const rumor_manifest *manifest);

#endif
