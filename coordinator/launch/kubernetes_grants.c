#include "coordinator/launch/kubernetes_grants.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "common/suggest.h"

typedef enum { SECRET, PULL_SECRET, ACCOUNT, RUNTIME_CLASS, LABEL, ANNOTATION } grant_kind;

/* Jobs' tokens are Secrets too, and the coordinator has an account, so no pattern reaches those. */
static const struct {
    const char *name;
    const char *field;
    bool takes_prefix;
} kinds[] = {
    [SECRET] = {"secret", "secrets", false},
    [PULL_SECRET] = {"imagePullSecret", "imagePullSecrets", false},
    [ACCOUNT] = {"serviceAccount", "serviceAccount", false},
    [RUNTIME_CLASS] = {"runtimeClass", "runtimeClass", true},
    [LABEL] = {"label", "labels", true},
    [ANNOTATION] = {"annotation", "annotations", true},
};

typedef struct {
    size_t kind;
    const char *name; /* not terminated */
    size_t length;
    bool is_prefix;
} grant;

/* Moves *text past one grant and its comma. */
static rumor_status read_grant(const char **text, grant *out, rumor_error *err)
{
    const char *start = *text;
    int length = (int)strcspn(start, ",");
    int kind_length = (int)strcspn(start, "=,");
    *text += length + (start[length] == ',');
    if (kind_length + 1 >= length) {
        return rumor_fail(err, RUMOR_INVALID, "'%.*s' is not like secret=NAME", length, start);
    }
    char kind[32];
    snprintf(kind, sizeof kind, "%.*s", kind_length, start);
    RUMOR_TRY(RUMOR_CHOOSE("", "kind", kind, kinds, &out->kind, err));
    out->name = start + kind_length + 1;
    out->length = strcspn(out->name, ",* ");
    out->is_prefix = kinds[out->kind].takes_prefix && out->name[out->length] == '*';
    if (out->name + out->length + out->is_prefix != start + length) {
        return rumor_fail(err, RUMOR_INVALID, "'%.*s': give %s", length, start,
                          kinds[out->kind].takes_prefix ? "a name, or its start and then *"
                                                        : "one whole name, without *");
    }
    return RUMOR_OK;
}

rumor_status rumor_grants_validate(const char *grants, rumor_error *err)
{
    for (grant each; *grants;) {
        RUMOR_TRY(read_grant(&grants, &each, err));
    }
    return RUMOR_OK;
}

static rumor_status require(const char *grants, grant_kind kind, const char *name, rumor_error *err)
{
    for (grant each; *grants;) {
        RUMOR_TRY(read_grant(&grants, &each, err));
        if (each.kind == kind && strncmp(name, each.name, each.length) == 0 &&
            (each.is_prefix || !name[each.length])) {
            return RUMOR_OK;
        }
    }
    return rumor_fail(err, RUMOR_INVALID,
                      "launch.kubernetes.%s: this coordinator does not allow '%s'; its operator "
                      "can add %s=%s to --kubernetes-allow, or the name to launch.allow.%s in "
                      "the chart",
                      kinds[kind].field, name, kinds[kind].name, name, kinds[kind].name);
}

rumor_status rumor_grants_check(const char *grants, const Rumor__V1__KubernetesSpec *pod,
                                rumor_error *err)
{
    for (size_t i = 0; i < pod->n_secrets; i++) {
        RUMOR_TRY(require(grants, SECRET, pod->secrets[i]->name, err));
    }
    for (size_t i = 0; i < pod->n_image_pull_secrets; i++) {
        RUMOR_TRY(require(grants, PULL_SECRET, pod->image_pull_secrets[i], err));
    }
    for (size_t i = 0; i < pod->n_labels; i++) {
        RUMOR_TRY(require(grants, LABEL, pod->labels[i]->key, err));
    }
    for (size_t i = 0; i < pod->n_annotations; i++) {
        RUMOR_TRY(require(grants, ANNOTATION, pod->annotations[i]->key, err));
    }
    if (*pod->service_account) {
        RUMOR_TRY(require(grants, ACCOUNT, pod->service_account, err));
    }
    return *pod->runtime_class ? require(grants, RUNTIME_CLASS, pod->runtime_class, err) : RUMOR_OK;
}
