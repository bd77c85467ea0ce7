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
#include <unistd.h>

#include "common/ip.h"
#include "common/macros.h"
#include "common/socket_user.h"
#include "common/token.h"
#include "proto/codes.h"
#include "proto/json.h"
#include "proto/pin.h"

enum { LARGEST_REPLY_BYTES = 1 << 28, POLL_MS = 1000 };

static const char content_type[] = "application/proto";

struct rumor_client {
    rumor_arena arena;
    char *url;
    uint16_t port;
    bool is_local;
    bool uses_tls;
    bool keeps_to_loopback; /* it has a token, and nothing to protect it with */
    bool has_held_back;     /* in this call, for that reason */
    bool has_dialled;       /* in this call */
    bool may_ask_for_pin;   /* nobody has said whom to trust */
    bool checks_listener;   /* nothing else tells the coordinator from another user's program */
    bool is_checked;        /* the connection that it keeps */
    rumor_error suspicion;  /* why this call was not sent, if the check has failed */
    char pin[RUMOR_PIN_SIZE];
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
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)purpose;
    rumor_client *client = context;
    /* By address, since a machine's own name may be loopback, and any name may change. */
    const rumor_ip ip = rumor_ip_of(&address->addr);
    if (client->keeps_to_loopback && !rumor_ip_is_loopback(&ip) && !rumor_ip_is_wildcard(&ip)) {
        client->has_held_back = true;
        return CURL_SOCKET_BAD;
    }
    client->has_dialled = true;
    client->is_checked = false;
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

/* Any user may take a free port, or [::1]'s while the coordinator has 127.0.0.1's. They would get
 * the token, and could name the command that `rumor join` runs. */
static rumor_status check_listener(const rumor_client *client, rumor_ip near, rumor_ip far,
                                   rumor_error *err)
{
    uid_t user = 0;
    int kernel = rumor_socket_user_open();
    rumor_status status = rumor_socket_user_of_listener(kernel, near, far, &user);
    if (kernel >= 0) {
        close(kernel);
    }
    if (status == RUMOR_CANCELLED) {
        return rumor_fail(err, RUMOR_UNAVAILABLE,
                          "cannot reach the coordinator at %s: it has stopped listening",
                          client->url);
    }
    if (status == RUMOR_OK && user != geteuid() && user != 0) {
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "another user (uid %u) listens at %s, so nothing was sent. If that is "
                          "your coordinator, use https:// and its RUMOR_PIN, or set "
                          "RUMOR_PLAIN_HTTP=1",
                          user, client->url);
    }
    return RUMOR_OK;
}

/* libcurl calls it on an open connection, before each request. */
// NOLINTNEXTLINE(readability-non-const-parameter)
static int check_connection(void *context, char *far_host, char *near_host, int far_port,
                            int near_port)
{
    rumor_client *client = context;
    rumor_ip near;
    rumor_ip far;
    if (!client->checks_listener || client->is_checked || !rumor_ip_parse(near_host, &near) ||
        !rumor_ip_parse(far_host, &far)) {
        return CURL_PREREQFUNC_OK;
    }
    far = rumor_ip_is_wildcard(&far) ? near : far;
    *rumor_ip_port(&near) = htons((uint16_t)near_port);
    *rumor_ip_port(&far) = htons((uint16_t)far_port);
    client->is_checked = !rumor_ip_is_loopback(&far) ||
                         check_listener(client, near, far, &client->suspicion) == RUMOR_OK;
    return client->is_checked ? CURL_PREREQFUNC_OK : CURL_PREREQFUNC_ABORT;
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

static rumor_status read_url(rumor_client *client, const char *scheme, const char *url,
                             rumor_error *err)
{
    client->url = rumor_arena_printf(&client->arena, "%s%s", scheme, url);
    if (!client->url) {
        return rumor_fail_memory(err, "a client");
    }
    for (char *end = strchr(client->url, '\0'); end[-1] == '/' && end[-2] != ':'; end--) {
        end[-1] = '\0';
    }
    CURLU *parts = curl_url();
    char *host = NULL;
    char *port = NULL;
    client->uses_tls = strncasecmp(client->url, "https://", 8) == 0;
    bool valid = (client->uses_tls || strncasecmp(client->url, "http://", 7) == 0) &&
                 !strpbrk(url, "?#") &&
                 curl_url_set(parts, CURLUPART_URL, client->url, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
                 curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK;
    if (valid) {
        client->is_local = is_this_machine(host);
        client->port = (uint16_t)strtoul(port, NULL, 10);
    }
    curl_free(port);
    curl_free(host);
    curl_url_cleanup(parts);
    return valid ? RUMOR_OK
                 : rumor_fail(err, RUMOR_INVALID,
                              "'%s' is no coordinator's URL, such as http://127.0.0.1:7460", url);
}

static rumor_status set_url(rumor_client *client, const char *url, bool allows_plain,
                            rumor_error *err)
{
    if (strchr(url, '@')) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the coordinator's URL takes no user or password; set RUMOR_TOKEN");
    }
    if (strstr(url, "://")) {
        return read_url(client, "", url, err);
    }
    RUMOR_TRY(read_url(client, "http://", url, err));
    bool is_plain = !*client->pin && (client->is_local || allows_plain);
    return is_plain ? RUMOR_OK : read_url(client, "https://", url, err);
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

/* A pin stands for the issuer and the name, and needs none of the system's certificates. */
static rumor_status trust_pin(rumor_client *client, const char *pin, rumor_error *err)
{
    CURL *easy = client->easy;
    CURLcode code = curl_easy_setopt(easy, CURLOPT_PINNEDPUBLICKEY, *pin ? pin : NULL);
    if (code != CURLE_OK) {
        return rumor_fail(err, RUMOR_UNIMPLEMENTED, "libcurl cannot check a pin: %s",
                          curl_easy_strerror(code));
    }
    snprintf(client->pin, sizeof client->pin, "%s", pin);
    curl_easy_setopt(easy, CURLOPT_SSL_VERIFYPEER, *pin ? 0L : 1L);
    curl_easy_setopt(easy, CURLOPT_SSL_VERIFYHOST, *pin ? 0L : 2L);
    return RUMOR_OK;
}

static rumor_status set_trust(rumor_client *client, rumor_error *err)
{
    const char *pin = getenv("RUMOR_PIN");
    const char *ca_file = getenv("RUMOR_CA_FILE");
    if (pin && *pin) {
        if (rumor_token_copy(&client->arena, "RUMOR_PIN", pin, &pin, NULL) != RUMOR_OK ||
            !rumor_pin_is_valid(pin)) {
            return rumor_fail(err, RUMOR_INVALID,
                              "RUMOR_PIN (or --pin) is not a whole pin: that is " RUMOR_PIN_PREFIX
                              " and 44 characters, of which the last is =");
        }
        return trust_pin(client, pin, err);
    }
    client->may_ask_for_pin = !ca_file || !*ca_file;
    if (!client->may_ask_for_pin) {
        curl_easy_setopt(client->easy, CURLOPT_CAINFO, ca_file);
        curl_easy_setopt(client->easy, CURLOPT_CAPATH, NULL);
    }
    return RUMOR_OK;
}

static rumor_status read_plain_http(bool *is_allowed, rumor_error *err)
{
    const char *text = getenv("RUMOR_PLAIN_HTTP");
    *is_allowed = text && strcmp(text, "1") == 0;
    return *is_allowed || !text || !*text || strcmp(text, "0") == 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "RUMOR_PLAIN_HTTP is '%.50s'; write 1 or 0", text);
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
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, client);
    curl_easy_setopt(easy, CURLOPT_PREREQFUNCTION, check_connection);
    curl_easy_setopt(easy, CURLOPT_PREREQDATA, client);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, append_to_reply);
    bool allows_plain = false;
    RUMOR_TRY(read_plain_http(&allows_plain, err));
    RUMOR_TRY(set_trust(client, err));
    RUMOR_TRY(set_url(client, url, allows_plain, err));
    client->checks_listener = !client->uses_tls && !allows_plain;
    client->keeps_to_loopback = client->checks_listener && token && *token;
    if (client->is_local || client->keeps_to_loopback) {
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
    }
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
    if (client->suspicion.code != RUMOR_OK) {
        return rumor_fail(err, client->suspicion.code, "%s", client->suspicion.message);
    }
    if (client->has_held_back && !client->has_dialled) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the token is not sent to %s, since plain HTTP would show it to the "
                          "network. Write https://, or set RUMOR_PLAIN_HTTP=1 if the coordinator "
                          "runs with --plain-http on a network that you trust",
                          client->url);
    }
    switch (code) {
    case CURLE_ABORTED_BY_CALLBACK:
        return rumor_fail(err, RUMOR_INTERRUPTED, "the call to %s was interrupted", client->url);
    case CURLE_OPERATION_TIMEDOUT:
        return rumor_fail(err, RUMOR_TIMEOUT, "no answer from the coordinator at %s: %s",
                          client->url, why);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "cannot verify the coordinator at %s: %s. If it made its own "
                          "certificate, set RUMOR_PIN as `rumor serve` and `rumor submit` print "
                          "it. Otherwise RUMOR_CA_FILE names the certificates to trust",
                          client->url, why);
    case CURLE_SSL_PINNEDPUBKEYNOTMATCH:
        return rumor_fail(err, RUMOR_UNAUTHENTICATED,
                          "the coordinator at %s does not have the key that RUMOR_PIN names, so "
                          "nothing was sent. Compare the pin with the one that `rumor serve` "
                          "prints: a new database has a new key. If they agree, something else "
                          "answers at that address",
                          client->url);
    case CURLE_SSL_CONNECT_ERROR:
        return rumor_fail(err, RUMOR_UNAVAILABLE,
                          "cannot reach the coordinator at %s: %s (one that listens on loopback, "
                          "or has --plain-http, takes http://)",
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

static CURLcode attempt(rumor_client *client)
{
    client->problem[0] = '\0';
    client->has_held_back = client->has_dialled = false;
    client->suspicion.code = RUMOR_OK;
    if (curl_multi_add_handle(client->multi, client->easy) != CURLM_OK) {
        return CURLE_OUT_OF_MEMORY;
    }
    CURLcode code = transfer(client);
    curl_multi_remove_handle(client->multi, client->easy);
    return code;
}

/* Whatever the URL calls it, only the coordinator on this machine has the key of its pin. */
static CURLcode attempt_as_its_user(rumor_client *client, CURLcode refusal)
{
    char pin[RUMOR_PIN_SIZE];
    if (!rumor_pin_ask(client->port, pin) || trust_pin(client, pin, NULL) != RUMOR_OK) {
        return refusal;
    }
    CURLcode code = attempt(client);
    if (code != CURLE_SSL_PINNEDPUBKEYNOTMATCH) {
        return code;
    }
    trust_pin(client, "", NULL);
    client->problem[0] = '\0';
    return refusal;
}

/* Leaves a message in `body`, or fails. */
static rumor_status exchange(rumor_client *client, reply_body *body, rumor_error *err)
{
    curl_easy_setopt(client->easy, CURLOPT_WRITEDATA, body);
    CURLcode code = attempt(client);
    if (client->may_ask_for_pin &&
        (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE ||
         code == CURLE_SSL_PINNEDPUBKEYNOTMATCH)) {
        code = attempt_as_its_user(client, code);
    }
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

void rumor_client_let_root_call_anyone(rumor_client *client)
{
    client->checks_listener &= geteuid() != 0 || client->keeps_to_loopback;
}

void rumor_client_interrupt(rumor_client *client)
{
    client->interrupted = true;
    curl_multi_wakeup(client->multi);
}

const char *rumor_client_url(const rumor_client *client)
{
    return client->url;
}

bool rumor_client_is_local(const rumor_client *client)
{
    return client->is_local;
}

const char *rumor_client_pin(const rumor_client *client)
{
    return client->uses_tls ? client->pin : "";
}

const char *rumor_client_local_address(const rumor_client *client)
{
    return client->local_address;
}
