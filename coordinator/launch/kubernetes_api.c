#include "coordinator/launch/kubernetes_api.h"

#include <curl/curl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "common/arena.h"
#include "common/files.h"
#include "common/token.h"

enum { TIMEOUT_MS = 15000, LARGEST_FILE_BYTES = 1 << 20, LARGEST_REPLY_BYTES = 1 << 28 };

static const struct {
    const char *group;
    const char *plural;
} kinds[] = {
    [RUMOR_KUBE_JOBS] = {"apis/batch/v1", "jobs"},
    [RUMOR_KUBE_SECRETS] = {"api/v1", "secrets"},
    [RUMOR_KUBE_CONFIG_MAPS] = {"api/v1", "configmaps"},
    [RUMOR_KUBE_SERVICES] = {"api/v1", "services"},
    [RUMOR_KUBE_PODS] = {"api/v1", "pods"},
    [RUMOR_KUBE_EVENTS] = {"api/v1", "events"},
};

struct rumor_kube {
    rumor_arena arena;
    char *url;
    char *namespace;
    char *token_file;
    CURL *easy;
    atomic_bool interrupted;
    char problem[CURL_ERROR_SIZE];
};

typedef struct {
    const char *method;
    const char *action; /* in messages */
    rumor_kube_kind kind;
    const char *name; /* or NULL */
    const char *query;
    json_t *body; /* or NULL */
} api_request;

/* NULL when memory runs out. */
static char *escape(rumor_kube *api, rumor_arena *arena, const char *text)
{
    char *escaped = curl_easy_escape(api->easy, text, 0);
    char *copy = escaped ? rumor_arena_strdup(arena, escaped) : NULL;
    curl_free(escaped);
    return copy;
}

static int should_abort(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                        curl_off_t sent)
{
    (void)to_get;
    (void)to_send;
    (void)sent;
    const rumor_kube *api = context;
    return api->interrupted || got > LARGEST_REPLY_BYTES;
}

static rumor_status read_account(rumor_kube *api, const char *account, rumor_error *err)
{
    rumor_arena *arena = &api->arena;
    char *namespace_file = rumor_arena_printf(arena, "%s/namespace", account);
    char *ca_file = rumor_arena_printf(arena, "%s/ca.crt", account);
    api->token_file = rumor_arena_printf(arena, "%s/token", account);
    if (!namespace_file || !ca_file || !api->token_file) {
        return rumor_fail_memory(err, "a Kubernetes client");
    }
    char *text;
    size_t size;
    RUMOR_TRY(rumor_file_read(ca_file, LARGEST_FILE_BYTES, &text, &size, err));
    free(text);
    curl_easy_setopt(api->easy, CURLOPT_CAINFO, ca_file);
    curl_easy_setopt(api->easy, CURLOPT_CAPATH, NULL);
    const char *word;
    RUMOR_TRY(rumor_token_read(arena, api->token_file, LARGEST_FILE_BYTES, &word, err));
    RUMOR_TRY(rumor_token_read(arena, namespace_file, LARGEST_FILE_BYTES, &word, err));
    api->namespace = escape(api, arena, word);
    return api->namespace ? RUMOR_OK : rumor_fail_memory(err, "a Kubernetes client");
}

static rumor_status configure(rumor_kube *api, const char *url, const char *account,
                              rumor_error *err)
{
    size_t scheme = strlen("https://");
    if (strncmp(url, "https://", scheme) != 0 || strchr("/:", url[scheme]) ||
        strpbrk(url, "@?# ")) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the Kubernetes API server's URL must be like https://HOST:6443");
    }
    int length = (int)strlen(url);
    api->url = rumor_arena_printf(&api->arena, "%.*s", length - (url[length - 1] == '/'), url);
    api->easy = curl_easy_init();
    if (!api->url || !api->easy) {
        return rumor_fail_memory(err, "a Kubernetes client");
    }
    CURL *easy = api->easy;
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_PROXY, "");
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "rumor/" RUMOR_VERSION);
    curl_easy_setopt(easy, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)TIMEOUT_MS);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, api->problem);
    curl_easy_setopt(easy, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(easy, CURLOPT_XFERINFOFUNCTION, should_abort);
    curl_easy_setopt(easy, CURLOPT_XFERINFODATA, api);
    rumor_status status = read_account(api, account, err);
    return status == RUMOR_OK ? status : rumor_fail_within(err, status, "the Kubernetes account");
}

rumor_status rumor_kube_open(const char *url, const char *account, rumor_kube **out,
                             rumor_error *err)
{
    *out = NULL;
    rumor_kube *api = calloc(1, sizeof *api);
    if (!api) {
        return rumor_fail_memory(err, "a Kubernetes client");
    }
    rumor_status status = configure(api, url, account, err);
    if (status != RUMOR_OK) {
        rumor_kube_close(api);
        return status;
    }
    *out = api;
    return RUMOR_OK;
}

void rumor_kube_close(rumor_kube *api)
{
    if (api) {
        curl_easy_cleanup(api->easy);
        rumor_arena_free(&api->arena);
    }
    free(api);
}

void rumor_kube_interrupt(rumor_kube *api)
{
    api->interrupted = true;
}

static rumor_status status_of_refusal(long http_status)
{
    switch (http_status) {
    case 400:
    case 413:
    case 422:
        return RUMOR_INVALID;
    case 401:
    case 403:
        return RUMOR_DENIED;
    case 404:
        return RUMOR_NOT_FOUND;
    case 409:
        return RUMOR_EXISTS;
    default:
        /* Such as a webhook's failure, which may concern one job alone. */
        return RUMOR_INTERNAL;
    }
}

static rumor_status judge(rumor_kube *api, const api_request *request, CURLcode code,
                          const json_t *reply, rumor_error *err)
{
    if (api->interrupted) {
        return rumor_fail(err, RUMOR_INTERRUPTED, "the coordinator is stopping");
    }
    if (code != CURLE_OK) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "cannot reach Kubernetes at %s: %s", api->url,
                          api->problem[0] ? api->problem : curl_easy_strerror(code));
    }
    long http_status = 0;
    curl_easy_getinfo(api->easy, CURLINFO_RESPONSE_CODE, &http_status);
    if (http_status / 100 == 2 && json_is_object(reply)) {
        return RUMOR_OK;
    }
    const char *message = rumor_kube_text(reply, "message");
    rumor_status status = *message ? status_of_refusal(http_status) : RUMOR_UNAVAILABLE;
    return rumor_fail(err, status, "Kubernetes refused to %s %s (%ld): %s", request->action,
                      kinds[request->kind].plural, http_status,
                      *message ? message : "the answer is not an API server's");
}

static rumor_status transfer(rumor_kube *api, const api_request *request, json_t **reply,
                             rumor_error *err)
{
    bool patches = strcmp(request->method, "PATCH") == 0;
    struct curl_slist *headers =
        curl_slist_append(NULL, patches ? "Content-Type: application/merge-patch+json"
                                        : "Content-Type: application/json");
    char *body = json_dumps(request->body, JSON_COMPACT);
    char *bytes = NULL;
    size_t size = 0;
    FILE *stream = headers && (body || !request->body) ? open_memstream(&bytes, &size) : NULL;
    rumor_status status;
    if (stream) {
        if (body) {
            curl_easy_setopt(api->easy, CURLOPT_POSTFIELDS, body);
        } else {
            curl_easy_setopt(api->easy, CURLOPT_HTTPGET, 1L);
        }
        curl_easy_setopt(api->easy, CURLOPT_CUSTOMREQUEST, request->method);
        curl_easy_setopt(api->easy, CURLOPT_HTTPHEADER, headers);
        curl_easy_setopt(api->easy, CURLOPT_WRITEDATA, stream);
        api->problem[0] = '\0';
        CURLcode code = api->interrupted ? CURLE_ABORTED_BY_CALLBACK : curl_easy_perform(api->easy);
        fclose(stream);
        /* A failed pod's last words may hold any character. */
        *reply = json_loadb(bytes, size, JSON_ALLOW_NUL, NULL);
        status = judge(api, request, code, *reply, err);
    } else {
        status = rumor_fail_memory(err, "a request to Kubernetes");
    }
    free(bytes);
    free(body);
    curl_slist_free_all(headers);
    return status;
}

static rumor_status address(rumor_kube *api, rumor_arena *arena, const api_request *request,
                            rumor_error *err)
{
    /* Read each time, since the kubelet replaces it before it expires. */
    const char *token;
    RUMOR_TRY(rumor_token_read(arena, api->token_file, LARGEST_FILE_BYTES, &token, err));
    char *url = rumor_arena_printf(arena, "%s/%s/namespaces/%s/%s%s%s%s", api->url,
                                   kinds[request->kind].group, api->namespace,
                                   kinds[request->kind].plural, request->name ? "/" : "",
                                   request->name ? request->name : "", request->query);
    if (!url || curl_easy_setopt(api->easy, CURLOPT_URL, url) != CURLE_OK ||
        curl_easy_setopt(api->easy, CURLOPT_XOAUTH2_BEARER, token) != CURLE_OK) {
        return rumor_fail_memory(err, "a request to Kubernetes");
    }
    return RUMOR_OK;
}

/* Takes over the request's body. `out` may be NULL. */
static rumor_status send_request(rumor_kube *api, api_request request, json_t **out,
                                 rumor_error *err)
{
    rumor_arena scratch = {0};
    json_t *reply = NULL;
    rumor_status status = address(api, &scratch, &request, err);
    if (status == RUMOR_OK) {
        status = transfer(api, &request, &reply, err);
    }
    if (status == RUMOR_OK && out) {
        *out = json_incref(reply);
    }
    json_decref(reply);
    json_decref(request.body);
    rumor_arena_free(&scratch);
    return status;
}

static rumor_status list_pages(rumor_kube *api, rumor_arena *arena, rumor_kube_kind kind,
                               const char *labels, const char *fields, json_t *items,
                               rumor_error *err)
{
    labels = escape(api, arena, labels);
    fields = escape(api, arena, fields);
    const char *next = "";
    do {
        const char *query =
            labels && fields && next
                ? rumor_arena_printf(arena,
                                     "?limit=500&labelSelector=%s&fieldSelector=%s&continue=%s",
                                     labels, fields, next)
                : NULL;
        if (!query) {
            return rumor_fail_memory(err, "a request to Kubernetes");
        }
        json_t *page = NULL;
        RUMOR_TRY(
            send_request(api, (api_request){"GET", "list", kind, .query = query}, &page, err));
        next = escape(api, arena, rumor_kube_text(page, "metadata.continue"));
        int failed = json_array_extend(items, json_object_get(page, "items"));
        json_decref(page);
        if (failed) {
            return rumor_fail(err, RUMOR_UNAVAILABLE, "cannot read the list of %s from %s",
                              kinds[kind].plural, api->url);
        }
    } while (!next || *next);
    return RUMOR_OK;
}

rumor_status rumor_kube_list(rumor_kube *api, rumor_kube_kind kind, const char *labels,
                             const char *fields, json_t **items, rumor_error *err)
{
    rumor_arena scratch = {0};
    json_t *all = json_array();
    rumor_status status = list_pages(api, &scratch, kind, labels, fields, all, err);
    rumor_arena_free(&scratch);
    *items = status == RUMOR_OK ? json_incref(all) : NULL;
    json_decref(all);
    return status;
}

rumor_status rumor_kube_create(rumor_kube *api, rumor_kube_kind kind, json_t *object,
                               json_t **created, rumor_error *err)
{
    api_request request = {"POST", "create", kind, NULL, "?fieldValidation=Strict", object};
    return object ? send_request(api, request, created, err) : rumor_fail_memory(err, "an object");
}

rumor_status rumor_kube_dry_run(rumor_kube *api, rumor_kube_kind kind, json_t *object,
                                rumor_error *err)
{
    api_request request = {"POST", "create", kind, NULL, "?dryRun=All", object};
    return object ? send_request(api, request, NULL, err) : rumor_fail_memory(err, "an object");
}

rumor_status rumor_kube_patch(rumor_kube *api, rumor_kube_kind kind, const char *name,
                              json_t *changes, rumor_error *err)
{
    api_request request = {"PATCH", "change", kind, name, "", changes};
    return changes ? send_request(api, request, NULL, err) : rumor_fail_memory(err, "a patch");
}

rumor_status rumor_kube_delete(rumor_kube *api, rumor_kube_kind kind, const char *name,
                               rumor_error *err)
{
    /* By default a Job's pods would be left running. */
    api_request request = {"DELETE", "delete", kind, name, "?propagationPolicy=Background", NULL};
    rumor_status status = send_request(api, request, NULL, err);
    return status == RUMOR_NOT_FOUND ? RUMOR_OK : status;
}

json_t *rumor_kube_field(const json_t *object, const char *path)
{
    for (;;) {
        size_t length = strcspn(path, ".");
        char key[64]; /* Paths are literals, with short parts. */
        snprintf(key, sizeof key, "%.*s", (int)length, path);
        json_t *value = json_object_get(object, key);
        if (!path[length]) {
            return value;
        }
        object = value;
        path += length + 1;
    }
}

const char *rumor_kube_text(const json_t *object, const char *path)
{
    const char *text = json_string_value(rumor_kube_field(object, path));
    return text ? text : "";
}

const json_t *rumor_kube_condition(const json_t *object, const char *type, const char *status)
{
    const json_t *conditions = rumor_kube_field(object, "status.conditions");
    for (size_t i = 0; i < json_array_size(conditions); i++) {
        const json_t *condition = json_array_get(conditions, i);
        if (strcmp(rumor_kube_text(condition, "type"), type) == 0 &&
            strcmp(rumor_kube_text(condition, "status"), status) == 0) {
            return condition;
        }
    }
    return NULL;
}
