#include "proto/client.h"

#include <arpa/inet.h>
#include <assert.h>
#include <curl/curl.h>
#include <pthread.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/macros.h"
#include "common/token.h"
#include "proto/codes.h"
#include "proto/json.h"

enum { LARGEST_REPLY_BYTES = 1 << 28, POLL_MS = 1000 };

static const char content_type[] = "application/proto";

struct rumor_client {
    rumor_arena arena;
    char *url;
    CURLM *multi; /* owns the kept-alive connection */
    CURL *easy;
    struct curl_slist *headers;
    atomic_bool interrupted;
    char problem[CURL_ERROR_SIZE];
    char local_address[INET6_ADDRSTRLEN];
};

typedef struct {
    char *bytes;
    size_t size;
} reply_body;

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* A child process that kept the connection open would hide this one's death. */
static curl_socket_t open_socket(void *unused, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)unused;
    (void)purpose;
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

static size_t append_to_reply(char *bytes, size_t one, size_t size, void *context)
{
    (void)one;
    reply_body *body = context;
    char *grown = body->size + size <= LARGEST_REPLY_BYTES
                      ? realloc(body->bytes, body->size + size + 1)
                      : NULL;
    if (!grown) {
        return 0;
    }
    memcpy(grown + body->size, bytes, size);
    *body = (reply_body){grown, body->size + size};
    return size;
}

static bool is_this_machine(const char *host)
{
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1) {
        return ntohl(address.s_addr) >> 24U == 127 || address.s_addr == INADDR_ANY;
    }
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 ||
           strcmp(host, "[::]") == 0;
}

static rumor_status set_url(rumor_client *client, const char *url, rumor_error *err)
{
    client->url =
        rumor_arena_printf(&client->arena, "%s%s", strstr(url, "://") ? "" : "http://", url);
    if (!client->url) {
        return rumor_fail_memory(err, "a client");
    }
    if (strchr(url, '@')) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the coordinator's URL takes no user or password; set RUMOR_TOKEN");
    }
    for (char *end = strchr(client->url, '\0'); end[-1] == '/' && end[-2] != ':'; end--) {
        end[-1] = '\0';
    }
    CURLU *parts = curl_url();
    char *host = NULL;
    bool is_http =
        strncasecmp(client->url, "http://", 7) == 0 || strncasecmp(client->url, "https://", 8) == 0;
    bool valid = is_http && !strpbrk(url, "?#") &&
                 curl_url_set(parts, CURLUPART_URL, client->url, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK;
    if (valid && is_this_machine(host)) {
        curl_easy_setopt(client->easy, CURLOPT_PROXY, "");
    }
    curl_free(host);
    curl_url_cleanup(parts);
    return valid ? RUMOR_OK
                 : rumor_fail(err, RUMOR_INVALID,
                              "'%s' is no coordinator's URL, such as http://127.0.0.1:7460", url);
}

static rumor_status add_header(rumor_client *client, const char *header, rumor_error *err)
{
    struct curl_slist *longer = header ? curl_slist_append(client->headers, header) : NULL;
    if (!longer) {
        return rumor_fail_memory(err, "a client");
    }
    client->headers = longer;
    return RUMOR_OK;
}

static rumor_status set_headers(rumor_client *client, const char *token, rumor_error *err)
{
    rumor_arena *arena = &client->arena;
    RUMOR_TRY(add_header(client, rumor_arena_printf(arena, "Content-Type: %s", content_type), err));
    RUMOR_TRY(add_header(client, "Connect-Protocol-Version: 1", err));
    RUMOR_TRY(add_header(client, "Expect:", err));
    if (token && *token) {
        RUMOR_TRY(rumor_token_copy(arena, "RUMOR_TOKEN", token, &token, err));
        char *header = rumor_arena_printf(arena, "Authorization: Bearer %s", token);
        RUMOR_TRY(add_header(client, header, err));
    }
    curl_easy_setopt(client->easy, CURLOPT_HTTPHEADER, client->headers);
    return RUMOR_OK;
}

static rumor_status configure(rumor_client *client, const char *url, const char *token,
                              rumor_error *err)
{
    client->multi = curl_multi_init();
    client->easy = curl_easy_init();
    if (!client->multi || !client->easy) {
        return rumor_fail_memory(err, "a client");
    }
    CURL *easy = client->easy;
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "rumor/" RUMOR_VERSION);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append_to_reply);
    const char *ca_file = getenv("RUMOR_CA_FILE");
    if (ca_file && *ca_file) {
        curl_easy_setopt(easy, CURLOPT_CAINFO, ca_file);
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    }
    RUMOR_TRY(set_url(client, url, err));
    return set_headers(client, token, err);
}

rumor_status rumor_client_create(const char *url, const char *token, rumor_client **out,
                                 rumor_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    *out = NULL;
    rumor_client *client = calloc(1, sizeof *client);
    if (!client) {
        return rumor_fail_memory(err, "a client");
    }
    rumor_status status = configure(client, url, token, err);
    if (status != RUMOR_OK) {
        rumor_client_destroy(client);
        return status;
    }
    *out = client;
    return RUMOR_OK;
}

void rumor_client_destroy(rumor_client *client)
{
    if (!client) {
        return;
    }
    curl_easy_cleanup(client->easy);
    curl_multi_cleanup(client->multi);
    curl_slist_free_all(client->headers);
    rumor_arena_free(&client->arena);
    free(client);
}

/* CURLE_ABORTED_BY_CALLBACK stands for an interruption. */
static CURLcode transfer(rumor_client *client)
{
    while (!atomic_exchange(&client->interrupted, false)) {
        int count;
        if (curl_multi_perform(client->multi, &count) != CURLM_OK) {
            return CURLE_OUT_OF_MEMORY;
        }
        const CURLMsg *finished = curl_multi_info_read(client->multi, &count);
        if (finished) {
            return finished->data.result;
        }
        curl_multi_poll(client->multi, NULL, 0, POLL_MS, NULL);
    }
    return CURLE_ABORTED_BY_CALLBACK;
}

static rumor_status explain_silence(const rumor_client *client, CURLcode code, rumor_error *err)
{
    const char *why = client->problem[0] ? client->problem : curl_easy_strerror(code);
    switch (code) {
    case CURLE_ABORTED_BY_CALLBACK:
        return rumor_fail(err, RUMOR_INTERRUPTED, "the call to %s was interrupted", client->url);
    case CURLE_OPERATION_TIMEDOUT:
        return rumor_fail(err, RUMOR_TIMEOUT, "no answer from the coordinator at %s: %s",
                          client->url, why);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "cannot verify the coordinator at %s: %s (RUMOR_CA_FILE names the "
                          "certificate to trust)",
                          client->url, why);
    default:
        return rumor_fail(err, RUMOR_UNAVAILABLE, "cannot reach the coordinator at %s: %s",
                          client->url, why);
    }
}

static rumor_status explain_refusal(const rumor_client *client, long http_status,
                                    const reply_body *body, rumor_error *err)
{
    json_t *json = json_loadb(body->bytes, body->size, 0, NULL);
    const char *code = json_string_value(json_object_get(json, "code"));
    const char *message = json_string_value(json_object_get(json, "message"));
    rumor_status status = rumor_status_of_reply(code, (unsigned)http_status);
    if (code && message) {
        rumor_error_set(err, status, "%s", message);
    } else {
        rumor_error_set(err, status, "%s did not answer as a coordinator does (HTTP status %ld)",
                        client->url, http_status);
    }
    json_decref(json);
    return status;
}

/* Leaves a message in `body`, or fails. */
static rumor_status exchange(rumor_client *client, reply_body *body, rumor_error *err)
{
    client->problem[0] = '\0';
    curl_easy_setopt(client->easy, CURLOPT_WRITEDATA, body);
    if (curl_multi_add_handle(client->multi, client->easy) != CURLM_OK) {
        return rumor_fail_memory(err, "a request");
    }
    CURLcode code = transfer(client);
    curl_multi_remove_handle(client->multi, client->easy);
    if (code != CURLE_OK) {
        return explain_silence(client, code, err);
    }
    long http_status = 0;
    char *type = NULL;
    char *address = NULL;
    curl_easy_getinfo(client->easy, CURLINFO_RESPONSE_CODE, &http_status);
    curl_easy_getinfo(client->easy, CURLINFO_CONTENT_TYPE, &type);
    curl_easy_getinfo(client->easy, CURLINFO_LOCAL_IP, &address);
    if (address && *address) {
        snprintf(client->local_address, sizeof client->local_address, "%s", address);
    }
    bool is_message = http_status == 200 && type && strcasecmp(type, content_type) == 0;
    return is_message ? RUMOR_OK : explain_refusal(client, http_status, body, err);
}

rumor_status rumor_client_call(rumor_client *client, const char *method, const void *request,
                               int64_t timeout_ms, rumor_arena *arena, void *response,
                               rumor_error *err)
{
    const ProtobufCServiceDescriptor *service = &rumor__v1__coordinator__descriptor;
    const ProtobufCMethodDescriptor *signature =
        protobuf_c_service_descriptor_get_method_by_name(service, method);
    assert(signature && signature->input == ((const ProtobufCMessage *)request)->descriptor);

    rumor_arena scratch = {0};
    size_t size = 0;
    void *bytes = rumor_message_pack(&scratch, request, &size);
    char *url = rumor_arena_printf(&scratch, "%s/%s/%s", client->url, service->name, method);
    if (!bytes || !url || curl_easy_setopt(client->easy, CURLOPT_URL, url) != CURLE_OK) {
        rumor_arena_free(&scratch);
        return rumor_fail_memory(err, "a request");
    }
    curl_easy_setopt(client->easy, CURLOPT_POSTFIELDS, bytes);
    curl_easy_setopt(client->easy, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)size);
    /* To libcurl, 0 would mean for ever. */
    curl_easy_setopt(client->easy, CURLOPT_TIMEOUT_MS, (long)RUMOR_MAX(timeout_ms, 1));

    reply_body body = {0};
    rumor_status status = exchange(client, &body, err);
    if (status == RUMOR_OK && rumor_proto_parse(arena, signature->output, body.bytes, body.size,
                                                response, err) != RUMOR_OK) {
        status = rumor_fail(err, RUMOR_INTERNAL, "cannot read the answer of %s", url);
    }
    free(body.bytes);
    rumor_arena_free(&scratch);
    return status;
}

void rumor_client_interrupt(rumor_client *client)
{
    client->interrupted = true;
    curl_multi_wakeup(client->multi);
}

const char *rumor_client_local_address(const rumor_client *client)
{
    return client->local_address;
}
