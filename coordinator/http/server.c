#include "coordinator/http/server.h"

#include <malloc.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/thread.h"
#include "coordinator/http/certificate.h"
#include "coordinator/http/inquiry.h"
#include "coordinator/http/openapi.h"

enum {
    DEFAULT_IDLE_SECONDS = 60,
    DEFAULT_MAX_JOBS = 10000,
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
};

struct rumor_server {
    rumor_site site;
    rumor_listener listener;
    struct MHD_Daemon *daemon;
    char *admin_token;
    rumor_certificate *certificate; /* NULL without TLS */
    char url[RUMOR_HOST_SIZE + sizeof "https://:65535"];
    rumor_error complaint; /* libmicrohttpd's first */
    pthread_t loop;
    bool looping;
    atomic_bool stopping;
};

/* Wait for work until the deadline, and do it. Returns the next deadline. */
static int64_t turn(rumor_server *server, int64_t deadline_ms)
{
    rumor_site *site = &server->site;
    int64_t wait_ms = RUMOR_MIN(deadline_ms, rumor_inquiries_due_ms(site)) - rumor_now_ms();
    MHD_UNSIGNED_LONG_LONG daemon_wait_ms;
    if (MHD_get_timeout(server->daemon, &daemon_wait_ms) == MHD_YES) {
        wait_ms = RUMOR_MIN(wait_ms, (int64_t)daemon_wait_ms);
    }
    struct pollfd fds[] = {
        {.fd = rumor_clerks_fd(site->clerks), .events = POLLIN},
        {.fd = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd,
         .events = POLLIN},
    };
    poll(fds, RUMOR_COUNT(fds), (int)RUMOR_MAX(wait_ms, 0));
    if (fds[0].revents) {
        rumor_clerks_collect(site->clerks);
    }
    rumor_inquiries_resume(site);
    MHD_run(server->daemon);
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

static rumor_status start_daemon(rumor_server *server, const rumor_server_options *options,
                                 rumor_error *err)
{
    rumor_site *site = &server->site;
    size_t kept = RESERVED_FILES + SURPLUS_CONNECTIONS;
    size_t files = raise_file_limit();
    site->max_connections = RUMOR_MAX(files, 2 * kept) - kept;
    if (options->max_connections) {
        site->max_connections = RUMOR_MIN(site->max_connections, options->max_connections);
    }
    const rumor_certificate *certificate = server->certificate;
    const struct MHD_OptionItem tls[] = {
        {MHD_OPTION_HTTPS_MEM_CERT, 0, certificate ? rumor_certificate_chain(certificate) : NULL},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, certificate ? rumor_certificate_key(certificate) : NULL},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"},
        {MHD_OPTION_END, 0, NULL},
    };
    const struct MHD_OptionItem values[] = {
        {MHD_OPTION_LISTEN_SOCKET, server->listener.fd, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, (intptr_t)site->max_connections + SURPLUS_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_MEMORY_BYTES, NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT,
         options->idle_seconds ? options->idle_seconds : DEFAULT_IDLE_SECONDS, NULL},
        {server->certificate ? MHD_OPTION_ARRAY : MHD_OPTION_END, 0, (void *)tls},
        {MHD_OPTION_END, 0, NULL},
    };
    unsigned flags = MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME | MHD_USE_ERROR_LOG |
                     (server->certificate ? MHD_USE_TLS : 0);
    server->daemon = MHD_start_daemon(
        flags, 0, NULL, NULL, rumor_inquiry_step, site, MHD_OPTION_EXTERNAL_LOGGER, keep_complaint,
        &server->complaint, MHD_OPTION_NOTIFY_COMPLETED, rumor_inquiry_end, site,
        MHD_OPTION_NOTIFY_CONNECTION, note_connection, server, MHD_OPTION_UNESCAPE_CALLBACK,
        unescape, NULL, MHD_OPTION_ARRAY, values, MHD_OPTION_END);
    server->listener.fd = -1; /* the daemon closes it, also when it fails to start */
    return server->daemon ? RUMOR_OK
                          : rumor_fail(err, RUMOR_IO, "cannot serve on %s: %s", options->listen,
                                       server->complaint.message);
}

static rumor_status load_secrets(rumor_server *server, const rumor_server_options *options,
                                 rumor_error *err)
{
    if (options->admin_token) {
        server->admin_token = strdup(options->admin_token);
        if (!server->admin_token) {
            return rumor_fail_memory(err, "the admin token");
        }
    }
    if (!options->tls_cert != !options->tls_key) {
        return rumor_fail(err, RUMOR_INVALID, "TLS needs both a certificate and a key");
    }
    return options->tls_cert ? rumor_certificate_open(options->tls_cert, options->tls_key,
                                                      &server->certificate, err)
                             : RUMOR_OK;
}

static rumor_status build(rumor_server *server, const rumor_server_options *options,
                          rumor_error *err)
{
    rumor_site *site = &server->site;
    RUMOR_TRY(load_secrets(server, options, err));
    RUMOR_TRY(rumor_listener_open(options->listen, !server->admin_token, &server->listener, err));
    snprintf(server->url, sizeof server->url, "%s://%s:%u", server->certificate ? "https" : "http",
             server->listener.host, server->listener.port);
    RUMOR_TRY(rumor_clerks_create(&site->clerks, err));
    size_t plan_mib = options->plan_mib ? options->plan_mib : DEFAULT_PLAN_MIB;
    RUMOR_TRY(rumor_service_create(options->db_path,
                                   options->max_jobs ? options->max_jobs : DEFAULT_MAX_JOBS,
                                   plan_mib << 20, site->clerks, &site->service, err));
    rumor_launching_options launching = {options->advertise ? options->advertise : server->url,
                                         options->kubernetes, options->kubernetes_account,
                                         options->kubernetes_allow};
    RUMOR_TRY(rumor_service_set_up_launching(site->service, &launching, err));
    site->gate = (rumor_gate){&server->listener, site->service, server->admin_token};
    site->openapi = rumor_openapi_print();
    if (!site->openapi) {
        return rumor_fail_memory(err, "the API description");
    }
    RUMOR_TRY(start_daemon(server, options, err));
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
    server->listener.fd = -1;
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
    if (server->daemon) {
        MHD_stop_daemon(server->daemon);
    }
    if (server->listener.fd >= 0) {
        close(server->listener.fd);
    }
    rumor_service_destroy(server->site.service);
    rumor_clerks_destroy(server->site.clerks);
    free(server->site.openapi);
    free(server->admin_token);
    rumor_certificate_close(server->certificate);
    free(server);
}
