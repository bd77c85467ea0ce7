/* The RPC client, against a server on loopback that gives prepared answers. */
#include <arpa/inet.h>
#include <rumor/v1/coordinator.pb-c.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/thread.h"
#include "proto/client.h"
#include "tests/unit/check.h"

enum { PATIENCE_MS = 30000 };

/* It accepts one connection only. Without a `status_line` it interrupts instead of answering. */
typedef struct {
    int listener;
    char url[64];
    rumor_client *client;
    pthread_t thread;
    pthread_barrier_t interrupted;
    const char *status_line;
    const char *type;
    const char *body;
    char request[1024]; /* the latest */
} server;

/* Every request of these tests ends with this job's name. */
static char job_name[] = "the-end";

static bool read_request(server *s, int connection)
{
    char request[sizeof s->request] = "";
    for (size_t size = 0; !strstr(request, job_name);) {
        ssize_t count = read(connection, request + size, sizeof request - 1 - size);
        if (count <= 0) {
            return false;
        }
        size += (size_t)count;
    }
    memcpy(s->request, request, sizeof request);
    return true;
}

static void *serve(void *argument)
{
    server *s = argument;
    int connection = accept(s->listener, NULL, NULL);
    while (read_request(s, connection)) {
        if (!s->status_line) {
            rumor_client_interrupt(s->client);
            pthread_barrier_wait(&s->interrupted);
            continue;
        }
        dprintf(connection, "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n\r\n%s",
                s->status_line, s->type, strlen(s->body), s->body);
    }
    close(connection);
    return NULL;
}

static void open_server(server *s)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    s->listener = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(s->listener, (struct sockaddr *)&address, size), 0);
    assert_int_equal(getsockname(s->listener, (struct sockaddr *)&address, &size), 0);
    snprintf(s->url, sizeof s->url, "127.0.0.1:%u/", ntohs(address.sin_port));
    static const char as_an_editor_saves_it[] = "\xEF\xBB\xBFsecret \r\n";
    assert_int_equal(rumor_client_create(s->url, as_an_editor_saves_it, &s->client, NULL),
                     RUMOR_OK);
}

static void start_server(server *s)
{
    open_server(s);
    assert_int_equal(listen(s->listener, 1), 0);
    assert_int_equal(rumor_thread_start(&s->thread, "server", serve, s, NULL), RUMOR_OK);
}

static void stop_server(server *s)
{
    rumor_client_destroy(s->client);
    pthread_join(s->thread, NULL);
    close(s->listener);
}

static rumor_status call(server *s, int64_t timeout_ms, rumor_error *err)
{
    rumor_arena arena = {0};
    Rumor__V1__JobName request = RUMOR__V1__JOB_NAME__INIT;
    Rumor__V1__Job *job = NULL;
    request.name = job_name;
    rumor_status status =
        rumor_client_call(s->client, "GetJob", &request, timeout_ms, &arena, (void *)&job, err);
    if (status == RUMOR_OK) {
        assert_string_equal(job->name, "xy");
    }
    rumor_arena_free(&arena);
    return status;
}

static void calls_share_a_connection_and_pass_by_the_proxy(void **state)
{
    (void)state;
    server proxy = {0};
    open_server(&proxy); /* it refuses connections */
    setenv("http_proxy", proxy.url, 1);
    setenv("no_proxy", "elsewhere", 1);
    server s = {.status_line = "200 OK", .type = "application/proto", .body = "\x0A\x02xy"};
    start_server(&s);
    assert_string_equal(rumor_client_local_address(s.client), "");
    for (int i = 0; i < 3; i++) {
        assert_int_equal(call(&s, PATIENCE_MS, NULL), RUMOR_OK);
        assert_string_equal(rumor_client_local_address(s.client), "127.0.0.1");
    }
    stop_server(&s);
    assert_non_null(strstr(s.request, "POST /rumor.v1.Coordinator/GetJob HTTP/1.1\r\n"));
    assert_non_null(strstr(s.request, "\r\nAuthorization: Bearer secret\r\nContent-Length"));
    rumor_client_destroy(proxy.client);
    close(proxy.listener);
}

static void refusals_keep_their_code_and_strangers_mean_unavailable(void **state)
{
    (void)state;
    static const struct {
        const char *status_line;
        const char *type;
        const char *body;
        rumor_status want;
        const char *want_message;
    } rows[] = {
        {"400 No", "application/json", "{\"code\":\"failed_precondition\",\"message\":\"dropped\"}",
         RUMOR_PRECONDITION, "dropped"},
        {"404 No", "application/json", "{\"code\":\"not_found\",\"message\":\"no job\"}",
         RUMOR_NOT_FOUND, "no job"},
        {"404 No", "text/html", "<h1>An ingress</h1>", RUMOR_UNAVAILABLE, "HTTP status 404"},
        {"401 No", "text/plain", "", RUMOR_UNAUTHENTICATED, "HTTP status 401"},
        {"200 OK", "text/html", "<h1>A portal</h1>", RUMOR_UNAVAILABLE, "HTTP status 200"},
        {"200 OK", "application/proto", "\x0A\x7F", RUMOR_INTERNAL, "cannot read the answer"},
    };
    for (size_t i = 0; i < RUMOR_COUNT(rows); i++) {
        server s = {.status_line = rows[i].status_line, .type = rows[i].type, .body = rows[i].body};
        rumor_error err;
        start_server(&s);
        assert_int_equal(call(&s, PATIENCE_MS, &err), rows[i].want);
        assert_non_null(strstr(err.message, rows[i].want_message));
        stop_server(&s);
    }
}

static void silence_names_the_url(void **state)
{
    (void)state;
    server s = {0};
    rumor_error err;
    open_server(&s);
    assert_int_equal(call(&s, PATIENCE_MS, &err), RUMOR_UNAVAILABLE);
    assert_non_null(strstr(err.message, "http://127.0.0.1:"));
    assert_int_equal(listen(s.listener, 1), 0);
    assert_int_equal(call(&s, 0, &err), RUMOR_TIMEOUT);
    assert_non_null(strstr(err.message, "http://127.0.0.1:"));
    rumor_client_destroy(s.client);
    close(s.listener);
}

static void an_interruption_ends_this_call_or_the_next_only(void **state)
{
    (void)state;
    server s = {0};
    pthread_barrier_init(&s.interrupted, NULL, 2);
    start_server(&s);
    rumor_client_interrupt(s.client);
    assert_int_equal(call(&s, PATIENCE_MS, NULL), RUMOR_INTERRUPTED);
    assert_int_equal(call(&s, PATIENCE_MS, NULL), RUMOR_INTERRUPTED);
    pthread_barrier_wait(&s.interrupted);
    /* Both are spent, so this one waits for a server that accepts nobody else. */
    assert_int_equal(call(&s, 1, NULL), RUMOR_TIMEOUT);
    stop_server(&s);
    pthread_barrier_destroy(&s.interrupted);
}

static void bad_urls_and_tokens_are_refused(void **state)
{
    (void)state;
    static const char *const urls[] = {"",
                                       "http://",
                                       "ftp://localhost",
                                       "localhost:port",
                                       "http://me:pw@localhost",
                                       "http://localhost/#/jobs"};
    rumor_client *client = NULL;
    for (size_t i = 0; i < RUMOR_COUNT(urls); i++) {
        assert_int_equal(rumor_client_create(urls[i], NULL, &client, NULL), RUMOR_INVALID);
    }
    assert_int_equal(rumor_client_create("localhost", "a\nX: b", &client, NULL), RUMOR_INVALID);
    assert_null(client);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_share_a_connection_and_pass_by_the_proxy),
        cmocka_unit_test(refusals_keep_their_code_and_strangers_mean_unavailable),
        cmocka_unit_test(silence_names_the_url),
        cmocka_unit_test(an_interruption_ends_this_call_or_the_next_only),
        cmocka_unit_test(bad_urls_and_tokens_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
