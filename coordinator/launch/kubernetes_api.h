/* Requests to a Kubernetes API server, within one namespace. One thread at a time. */
#ifndef RUMOR_COORDINATOR_LAUNCH_KUBERNETES_API_H
#define RUMOR_COORDINATOR_LAUNCH_KUBERNETES_API_H

#include <jansson.h>

#include "common/error.h"

typedef struct rumor_kube rumor_kube;

typedef enum {
    RUMOR_KUBE_JOBS,
    RUMOR_KUBE_SECRETS,
    RUMOR_KUBE_CONFIG_MAPS,
    RUMOR_KUBE_SERVICES,
    RUMOR_KUBE_PODS,
    RUMOR_KUBE_EVENTS
} rumor_kube_kind;

/* Contacts nobody. `account` is a folder with the files `token`, `ca.crt` and `namespace`. */
rumor_status rumor_kube_open(const char *url, const char *account, rumor_kube **out,
                             rumor_error *err);
/* Accepts NULL. */
void rumor_kube_close(rumor_kube *api);
/* From any thread: the request in progress and all later ones give RUMOR_INTERRUPTED. */
void rumor_kube_interrupt(rumor_kube *api);

/* A refusal holds the server's words, under the status that matches its own. No answer is
 * RUMOR_UNAVAILABLE. Bodies are taken over, and a NULL one is RUMOR_NO_MEMORY. */

/* *items is a new array of all pages. Either selector may be empty. */
rumor_status rumor_kube_list(rumor_kube *api, rumor_kube_kind kind, const char *labels,
                             const char *fields, json_t **items, rumor_error *err);
/* *created is a new reference. `created` may be NULL. */
rumor_status rumor_kube_create(rumor_kube *api, rumor_kube_kind kind, json_t *object,
                               json_t **created, rumor_error *err);
/* Whether it would be created. It is not. */
rumor_status rumor_kube_dry_run(rumor_kube *api, rumor_kube_kind kind, json_t *object,
                                rumor_error *err);
rumor_status rumor_kube_patch(rumor_kube *api, rumor_kube_kind kind, const char *name,
                              json_t *changes, rumor_error *err);
/* With all that it owns. One that is not there is no error. */
rumor_status rumor_kube_delete(rumor_kube *api, rumor_kube_kind kind, const char *name,
                               rumor_error *err);

/* What lies under a path of keys such as "status.phase": NULL, or "", when nothing does. */
json_t *rumor_kube_field(const json_t *object, const char *path);
const char *rumor_kube_text(const json_t *object, const char *path);
/* The entry of status.conditions with this type and status, or NULL. */
const json_t *rumor_kube_condition(const json_t *object, const char *type, const char *status);

#endif
