#include "coordinator/http/server.h"

#include <errno.h>
#include <malloc.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/socket_user.h"
#include "common/thread.h"
#include "coordinator/http/certificate.h"
#include "coordinator/http/inquiry.h"
#include "coordinator/http/openapi.h"
#include "coordinator/http/self_signed.h"
#include "coordinator/service/secret.h"

enum {
    DEFAULT_IDLE_SECONDS = 60,
    DEFAULT_MAX_JOBS = 10000,
    URL_SIZE = RUMOR_HOST_SIZE + sizeof "https://:65535",
    /* The largest plan twice, as when its job is changed. */
    DEFAULT_PLAN_MIB = 2048,
    /* For a request's headers and the buffers; most of what a worker costs. */
    CONNECTION_MEMORY_BYTES = 16 << 10,
    MAX_OPEN_FILES = 1 << 20,
    /* Left for the database and the rest of the program. */
    RESERVED_FILES = 32,
    /* Accepted past the limit, only to be told about it. */
    SURPLUS_CONNECTIONS = 32,
    SURPLUS_IDLE_SECONDS = 2,
    /* Left to itself, malloc keeps each thread's largest use for good, and these add up. */
    RETURNED_BLOCK_BYTES = 256 << 10,
    /* How long replies may take to go out at the stop. */
    DRAIN_MS = 1000,
    /* After the system had no room for another connection. */
    ACCEPT_PAUSE_MS = 100,
};

/* A daemon speaks one or the other, so a port that takes both has two. */
enum { PLAIN, TLS, SCHEMES };

struct rumor_server {
    rumor_site site;
    rumor_listener listener;
    struct MHD_Daemon *daemons[SCHEMES];
    int64_t next_accept_ms;
    char *admin_token;
    rumor_certificate *certificate; /* NULL without TLS */
    char first_pin[RUMOR_PIN_SIZE]; /* "" unless the certificate is self-signed */
    int pin_listener;
    char url[URL_SIZE];
    rumor_error complaint; /* libmicrohttpd's first */
    pthread_t loop;
    bool looping;
    atomic_bool stopping;
};

static size_t room_for_callers(const rumor_site *site)
{
    size_t limit = site->max_connections + SURPLUS_CONNECTIONS;
    return limit - RUMOR_MIN(site->connections, limit);
}

static void take_callers(rumor_server *server)
{
    rumor_caller caller;
    for (size_t room = room_for_callers(&server->site); room > 0; room--) {
        if (!rumor_listener_accept(&server->listener, &caller)) {
            if (errno != EAGAIN && errno != ECONNABORTED) {
                server->next_accept_ms = rumor_now_ms() + ACCEPT_PAUSE_MS;
            }
            return;
        }
        MHD_add_connection(server->daemons[caller.is_plain ? PLAIN : TLS], caller.fd,
                           (struct sockaddr *)&caller.address, caller.address_size);
    }
}

/* Wait for work until the deadline, and do it. Returns the next deadline. */
static int64_t turn(rumor_server *server, int64_t deadline_ms)
{
    rumor_site *site = &server->site;
    int64_t now_ms = rumor_now_ms();
    int64_t wait_ms = RUMOR_MIN(deadline_ms, rumor_inquiries_due_ms(site)) - now_ms;
    bool is_pausing = now_ms < server->next_accept_ms;
    if (is_pausing) {
        wait_ms = RUMOR_MIN(wait_ms, ACCEPT_PAUSE_MS);
    }
    enum { CLERKS = SCHEMES, CALLERS, PIN, FDS };
    struct pollfd fds[FDS] = {
        [TLS] = {.fd = -1},
        [CLERKS] = {rumor_clerks_fd(site->clerks), .events = POLLIN},
        [CALLERS] = {!is_pausing && room_for_callers(site) ? server->listener.fd : -1,
                     .events = POLLIN},
        [PIN] = {is_pausing ? -1 : server->pin_listener, .events = POLLIN},
    };
    for (size_t i = 0; i < SCHEMES && server->daemons[i]; i++) {
        MHD_UNSIGNED_LONG_LONG daemon_wait_ms;
        if (MHD_get_timeout(server->daemons[i], &daemon_wait_ms) == MHD_YES) {
            wait_ms = RUMOR_MIN(wait_ms, (int64_t)daemon_wait_ms);
        }
        fds[i].fd = MHD_get_daemon_info(server->daemons[i], MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
        fds[i].events = POLLIN;
    }
    poll(fds, FDS, (int)RUMOR_MAX(wait_ms, 0));
    if (fds[CLERKS].revents) {
        rumor_clerks_collect(site->clerks);
    }
    if (fds[CALLERS].revents) {
        take_callers(server);
    }
    if (fds[PIN].revents) {
        rumor_pin_tell(server->pin_listener, server->first_pin);
    }
    rumor_inquiries_resume(site);
    for (size_t i = 0; i < SCHEMES && server->daemons[i]; i++) {
        MHD_run(server->daemons[i]);
    }
    int64_t next_ms = rumor_service_advance(site->service);
    rumor_inquiries_encode(site, atomic_load(&server->stopping));
    return next_ms;
}

static void *run_loop(void *argument)
{
    rumor_server *server = argument;
    rumor_site *site = &server->site;
    int64_t deadline_ms = 0;
    while (!atomic_load(&server->stopping)) {
        deadline_ms = turn(server, deadline_ms);
    }
    rumor_service_close(site->service);
    int64_t drained_ms = rumor_now_ms() + DRAIN_MS;
    deadline_ms = 0;
    /* libmicrohttpd cannot stop while a connection is suspended. */
    while (!rumor_service_idle(site->service) || site->suspended > 0 ||
           (site->inquiries > 0 && rumor_now_ms() < drained_ms)) {
        deadline_ms = turn(server, deadline_ms);
    }
    return NULL;
}

static void note_connection(void *context, struct MHD_Connection *connection, void **surplus,
                            enum MHD_ConnectionNotificationCode code)
{
    rumor_server *server = context;
    rumor_site *site = &server->site;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED) {
        site->connections--;
        return;
    }
    if (server->certificate) {
        rumor_certificate_present(server->certificate, connection);
    }
    if (++site->connections > site->max_connections) {
        *surplus = site;
        MHD_set_connection_option(connection, MHD_CONNECTION_OPTION_TIMEOUT,
                                  (unsigned)SURPLUS_IDLE_SECONDS);
    }
}

/* Every path and query that means something is printable ASCII. Above all, "a%00b" is not "a". */
static size_t unescape(void *context, struct MHD_Connection *connection, char *text)
{
    (void)context;
    (void)connection;
    size_t length = MHD_http_unescape(text);
    for (size_t i = 0; i < length; i++) {
        if (text[i] < ' ' || text[i] > '~') {
            text[i] = '?';
        }
    }
    return length;
}

__attribute__((format(printf, 2, 0))) static void keep_complaint(void *context, const char *format,
                                                                 va_list arguments)
{
    rumor_error *complaint = context;
    if (!complaint->message[0]) {
        vsnprintf(complaint->message, sizeof complaint->message, format, arguments);
        complaint->message[strcspn(complaint->message, "\n")] = '\0';
    }
}

static size_t raise_file_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    struct rlimit raised = {RUMOR_MIN(limit.rlim_max, MAX_OPEN_FILES), limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

/* With `fd` below 0 it is handed its connections. Otherwise it closes `fd`, also when it fails. */
static rumor_status start_daemon(rumor_server *server, size_t scheme, int fd, uint32_t idle_seconds,
                                 rumor_error *err)
{
    rumor_site *site = &server->site;
    const rumor_certificate *certificate = scheme == TLS ? server->certificate : NULL;
    const struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, certificate ? rumor_certificate_chain(certificate) : NULL},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, certificate ? rumor_certificate_key(certificate) : NULL},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"},
        {MHD_OPTION_END, 0, NULL},
    };
    const struct MHD_OptionItem listening[] = {
        {fd >= 0 ? MHD_OPTION_LISTEN_SOCKET : MHD_OPTION_END, fd, NULL},
        {MHD_OPTION_END, 0, NULL},
    };
    const struct MHD_OptionItem values[] = {
        {MHD_OPTION_ARRAY, 0, (void *)listening},
        {MHD_OPTION_CONNECTION_LIMIT, (intptr_t)site->max_connections + SURPLUS_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY_BYTES, NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT, idle_seconds, NULL},
        {certificate ? MHD_OPTION_ARRAY : MHD_OPTION_END, 0, (void *)tls},
        {MHD_OPTION_END, 0, NULL},
    };
    unsigned flags = MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG |
                     (certificate ? MHD_USE_TLS : 0) | (fd < 0 ? MHD_USE_NO_LISTEN_SOCKET : 0);
    server->daemons[scheme] = MHD_start_daemon(
        flags, 0, NULL, NULL, rumor_inquiry_step, site, MHD_OPTION_EXTERNAL_LOGGER, keep_complaint,
        &server->complaint, MHD_OPTION_NOTIFY_COMPLETED, rumor_inquiry_end, site,
        MHD_OPTION_NOTIFY_CONNECTION, note_connection, server, MHD_OPTION_UNESCAPE_CALLBACK,
        unescape, NULL, MHD_OPTION_ARRAY, values, MHD_OPTION_END);
    return server->daemons[scheme] ? RUMOR_OK
                                   : rumor_fail(err, RUMOR_IO, "cannot serve on %s: %s",
                                                server->url, server->complaint.message);
}

static rumor_status start_daemons(rumor_server *server, const rumor_server_options *options,
                                  rumor_error *err)
{
    rumor_site *site = &server->site;
    size_t kept = RESERVED_FILES + SURPLUS_CONNECTIONS;
    size_t files = raise_file_limit();
    site->max_connections = RUMOR_MAX(files, 2 * kept) - kept;
    if (options->max_connections) {
        site->max_connections = RUMOR_MIN(site->max_connections, options->max_connections);
    }
    uint32_t idle_seconds = options->idle_seconds ? options->idle_seconds : DEFAULT_IDLE_SECONDS;
    if (!server->certificate) {
        int fd = server->listener.fd;
        server->listener.fd = -1;
        return start_daemon(server, PLAIN, fd, idle_seconds, err);
    }
    RUMOR_TRY(rumor_listener_await_speech(&server->listener, idle_seconds, err));
    RUMOR_TRY(start_daemon(server, PLAIN, -1, idle_seconds, err));
    return start_daemon(server, TLS, -1, idle_seconds, err);
}

static rumor_status load_secrets(rumor_server *server, const rumor_server_options *options,
                                 rumor_error *err)
{
    char own_token[RUMOR_SECRET_LENGTH + 1];
    RUMOR_TRY(rumor_secret_make(own_token, err));
    server->admin_token = strdup(options->admin_token ? options->admin_token : own_token);
    if (!server->admin_token) {
        return rumor_fail_memory(err, "the admin token");
    }
    if (!options->tls_cert != !options->tls_key) {
        return rumor_fail(err, RUMOR_INVALID, "TLS needs both a certificate and a key");
    }
    if (options->tls_cert && options->plain_http) {
        return rumor_fail(err, RUMOR_INVALID, "give --tls-cert or --plain-http, not both");
    }
    return options->tls_cert ? rumor_certificate_open(options->tls_cert, options->tls_key,
                                                      &server->certificate, err)
                             : RUMOR_OK;
}

static rumor_status adopt_own_certificate(rumor_server *server, rumor_arena *scratch,
                                          rumor_error *err)
{
    const char *pem = NULL;
    RUMOR_TRY(rumor_self_signed_make(scratch, &pem, err));
    RUMOR_TRY(rumor_service_keep_certificate(server->site.service, scratch, &pem, err));
    server->pin_listener = rumor_pin_listen(server->listener.port);
    return rumor_certificate_adopt(pem, &server->certificate, err);
}

static void spell_url(const rumor_server *server, const char *host, char url[static URL_SIZE])
{
    snprintf(url, URL_SIZE, "%s://%s:%u", server->certificate ? "https" : "http", host,
             server->listener.port);
}

static rumor_status set_up_launching(const rumor_server *server,
                                     const rumor_server_options *options, rumor_error *err)
{
    char host[RUMOR_HOST_SIZE];
    char guess[URL_SIZE];
    rumor_listener_guess_host(&server->listener, host);
    spell_url(server, host, guess);
    const char *url = options->advertise ? options->advertise : guess;
    rumor_launching_options launching = {
        .advertise = url,
        .is_guess = !options->advertise,
        .pin = server->certificate ? rumor_certificate_pin(server->certificate) : NULL,
        .pin_may_change = options->tls_cert != NULL,
        .plain_http = options->plain_http && strncasecmp(url, "https:", strlen("https:")) != 0,
        .kubernetes = options->kubernetes,
        .account = options->kubernetes_account,
        .grants = options->kubernetes_allow,
    };
    return rumor_service_set_up_launching(server->site.service, &launching, err);
}

static rumor_status build(rumor_server *server, const rumor_server_options *options,
                          rumor_error *err)
{
    rumor_site *site = &server->site;
    RUMOR_TRY(load_secrets(server, options, err));
    RUMOR_TRY(rumor_listener_open(options->listen, !options->admin_token, &server->listener, err));
    RUMOR_TRY(rumor_clerks_create(&site->clerks, err));
    size_t plan_mib = options->plan_mib ? options->plan_mib : DEFAULT_PLAN_MIB;
    RUMOR_TRY(rumor_service_create(options->db_path,
                                   options->max_jobs ? options->max_jobs : DEFAULT_MAX_JOBS,
                                   plan_mib << 20, site->clerks, &site->service, err));
    if (!server->certificate && !server->listener.loopback && !options->plain_http) {
        rumor_arena scratch = {0};
        rumor_status status = adopt_own_certificate(server, &scratch, err);
        rumor_arena_free(&scratch);
        RUMOR_TRY(status);
    }
    if (server->certificate) {
        memcpy(server->first_pin, rumor_certificate_pin(server->certificate), RUMOR_PIN_SIZE);
    }
    spell_url(server, server->listener.host, server->url);
    RUMOR_TRY(set_up_launching(server, options, err));
    site->gate = (rumor_gate){
        .listener = &server->listener,
        .service = site->service,
        .admin_token = server->admin_token,
        .admits_own_user = !options->admin_token,
        .demands_tls = server->certificate != NULL,
        .kernel = options->admin_token ? -1 : rumor_socket_user_open(),
    };
    site->openapi = rumor_openapi_print();
    if (!site->openapi) {
        return rumor_fail_memory(err, "the API description");
    }
    RUMOR_TRY(start_daemons(server, options, err));
    RUMOR_TRY(rumor_thread_start(&server->loop, "rumor-loop", run_loop, server, err));
    server->looping = true;
    return RUMOR_OK;
}

rumor_status rumor_server_start(const rumor_server_options *options, rumor_server **out,
                                rumor_error *err)
{
    *out = NULL;
    rumor_server *server = calloc(1, sizeof *server);
    if (!server) {
        return rumor_fail_memory(err, "the coordinator");
    }
    server->listener.fd = server->pin_listener = server->site.gate.kernel = -1;
    rumor_inquiries_init(&server->site);
    mallopt(M_MMAP_THRESHOLD, RETURNED_BLOCK_BYTES);
    rumor_status status = build(server, options, err);
    if (status != RUMOR_OK) {
        rumor_server_stop(server);
        return status;
    }
    *out = server;
    return RUMOR_OK;
}

const char *rumor_server_url(const rumor_server *server)
{
    return server->url;
}

const char *rumor_server_pin(const rumor_server *server)
{
    return *server->first_pin ? server->first_pin : NULL;
}

const char *rumor_server_token(const rumor_server *server)
{
    return server->admin_token;
}

void rumor_server_stop(rumor_server *server)
{
    if (!server) {
        return;
    }
    if (server->looping) {
        atomic_store(&server->stopping, true);
        rumor_clerks_wake(server->site.clerks);
        pthread_join(server->loop, NULL);
    }
    for (size_t i = 0; i < SCHEMES; i++) {
        if (server->daemons[i]) {
            MHD_stop_daemon(server->daemons[i]);
        }
    }
    const int fds[] = {server->listener.fd, server->pin_listener, server->site.gate.kernel};
    for (size_t i = 0; i < RUMOR_COUNT(fds); i++) {
        if (fds[i] >= 0) {
            close(fds[i]);
        }
    }
    rumor_service_destroy(server->site.service);
    rumor_clerks_destroy(server->site.clerks);
    free(server->site.openapi);
    free(server->admin_token);
    rumor_certificate_close(server->certificate);
    free(server);
}
