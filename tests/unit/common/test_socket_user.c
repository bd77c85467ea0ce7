/* The user at the other end of real loopback connections. */
#include <netdb.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "common/socket_user.h"
#include "tests/unit/check.h"

enum { OTHER_USER = 54321, PATIENCE_MS = 30000 };

typedef struct {
    int near;
    int far;
    uid_t user; /* who made `far` */
} connection;

static int open_socket(const char *host, const char *port,
                       int (*attach)(int, const struct sockaddr *, socklen_t))
{
    struct addrinfo *info = NULL;
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    assert_int_equal(getaddrinfo(host, port, &hints, &info), 0);
    int fd = socket(info->ai_family, SOCK_STREAM, 0);
    if (fd >= 0 && attach(fd, info->ai_addr, info->ai_addrlen) != 0) {
        close(fd);
        fd = -1;
    }
    freeaddrinfo(info);
    return fd;
}

static int bind_to(int fd, const struct sockaddr *address, socklen_t size)
{
    return bind(fd, address, size);
}

static int connect_to(int fd, const struct sockaddr *address, socklen_t size)
{
    return connect(fd, address, size);
}

/* Root calls as somebody else, since a closed socket would pass for its own. */
static connection open_connection(const char *listening, const char *dialled)
{
    int listener = open_socket(listening, "0", bind_to);
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char port[NI_MAXSERV];
    assert_int_equal(listen(listener, 1), 0);
    assert_int_equal(getsockname(listener, (struct sockaddr *)&address, &size), 0);
    assert_int_equal(
        getnameinfo((struct sockaddr *)&address, size, NULL, 0, port, sizeof port, NI_NUMERICSERV),
        0);
    uid_t own = geteuid();
    connection made = {.user = own == 0 && seteuid(OTHER_USER) == 0 ? OTHER_USER : own};
    made.far = open_socket(dialled, port, connect_to);
    assert_int_equal(seteuid(own), 0);
    assert_true(made.far >= 0);
    made.near = accept(listener, NULL, NULL);
    close(listener);
    return made;
}

static void expect_user(int kernel, connection made)
{
    uid_t user = 0;
    assert_int_equal(rumor_socket_user_of_caller(kernel, made.near, &user, NULL), RUMOR_OK);
    assert_int_equal(user, made.user);
}

static void expect_nobody(int kernel, connection made, rumor_status why)
{
    uid_t user = 0;
    assert_int_equal(rumor_socket_user_of_caller(kernel, made.near, &user, NULL), why);
}

static void await_end(connection made)
{
    assert_int_equal(poll(&(struct pollfd){made.near, .events = POLLIN}, 1, PATIENCE_MS), 1);
}

static void check_every_stage(const char *listening, const char *dialled)
{
    int kernel = rumor_socket_user_open();
    connection made = open_connection(listening, dialled);
    expect_user(kernel, made);
    expect_nobody(-1, made, RUMOR_UNAVAILABLE);
    shutdown(made.far, SHUT_WR);
    await_end(made);
    expect_user(kernel, made);
    close(made.far);
    expect_nobody(kernel, made, RUMOR_CANCELLED);
    close(made.near);

    made = open_connection(listening, dialled);
    expect_user(kernel, made);
    const struct linger reset = {.l_onoff = 1};
    assert_int_equal(setsockopt(made.far, SOL_SOCKET, SO_LINGER, &reset, sizeof reset), 0);
    close(made.far);
    await_end(made);
    expect_nobody(kernel, made, RUMOR_CANCELLED);
    close(made.near);
    close(kernel);
}

static void a_listener_that_has_gone_is_nobodys(void **state)
{
    (void)state;
    int kernel = rumor_socket_user_open();
    connection made = open_connection("127.0.0.1", "127.0.0.1");
    rumor_ip caller;
    rumor_ip called;
    uid_t user = 0;
    assert_int_equal(getsockname(made.far, &caller.any, &(socklen_t){sizeof caller}), 0);
    assert_int_equal(getpeername(made.far, &called.any, &(socklen_t){sizeof called}), 0);
    assert_int_equal(rumor_socket_user_of_listener(kernel, caller, called, &user), RUMOR_CANCELLED);
    close(made.far);
    close(made.near);
    close(kernel);
}

static void only_an_open_socket_has_a_user(void **state)
{
    (void)state;
    check_every_stage("127.0.0.1", "127.0.0.1");
    check_every_stage("127.0.1.1", "127.0.1.1");
}

static void either_end_may_be_ipv6(void **state)
{
    (void)state;
    int probe = open_socket("::1", "0", bind_to);
    if (probe < 0) {
        skip();
    }
    close(probe);
    check_every_stage("::1", "::1");
    check_every_stage("127.0.0.1", "::ffff:127.0.0.1");
    check_every_stage("::ffff:127.0.0.1", "127.0.0.1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_an_open_socket_has_a_user),
        cmocka_unit_test(a_listener_that_has_gone_is_nobodys),
        cmocka_unit_test(either_end_may_be_ipv6),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
