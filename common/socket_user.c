#include "common/socket_user.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <string.h>

enum { LOOPBACK_INTERFACE = 1 };

int rumor_socket_user_open(void)
{
    return socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
}

static void spell(const rumor_ip *end, uint32_t address[static 4], uint16_t *port)
{
    if (end->any.sa_family == AF_INET) {
        address[0] = end->v4.sin_addr.s_addr;
        *port = end->v4.sin_port;
    } else {
        memcpy(address, &end->v6.sin6_addr, sizeof end->v6.sin6_addr);
        *port = end->v6.sin6_port;
    }
}

/* The kernel answers within the send. It finds an IPv4 connection whichever family either end's
 * socket has. */
static bool look_up(int kernel, const rumor_ip *near, const rumor_ip *far,
                    struct inet_diag_msg *found)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } question = {
        {sizeof question, SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        {(uint8_t)far->any.sa_family, IPPROTO_TCP, .idiag_states = ~0U,
         .id = {.idiag_if = LOOPBACK_INTERFACE,
                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    struct inet_diag_sockid *id = &question.body.id;
    spell(far, id->idiag_src, &id->idiag_sport);
    spell(near, id->idiag_dst, &id->idiag_dport);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } answer;
    /* One answer is read for each question, so none is ever taken for another's. */
    if (send(kernel, &question, sizeof question, 0) != sizeof question ||
        recv(kernel, &answer, sizeof answer, 0) != sizeof answer ||
        answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
        return false;
    }
    *found = answer.body;
    return true;
}

static bool find_far_end(int connection, rumor_ip *far)
{
    return getpeername(connection, &far->any, &(socklen_t){sizeof *far}) == 0;
}

rumor_status rumor_socket_user_of_caller(int kernel, int connection, uid_t *user, rumor_error *err)
{
    rumor_ip near = {.v6 = {0}};
    rumor_ip far = {.v6 = {0}};
    struct inet_diag_msg found;
    bool is_found = getsockname(connection, &near.any, &(socklen_t){sizeof near}) == 0 &&
                    find_far_end(connection, &far) && look_up(kernel, &near, &far, &found);
    bool is_connected = find_far_end(connection, &far);
    if (!is_found && is_connected) {
        return rumor_fail(err, RUMOR_UNAVAILABLE, "this system's sock_diag does not tell");
    }
    /* A closed socket shows as root's. When it has gone, the kernel offers a listener on its port
     * instead, and after a reset the same two ports may be a new connection's. */
    if (!is_found || !is_connected || found.idiag_inode == 0 || found.idiag_state == TCP_LISTEN) {
        return rumor_fail(err, RUMOR_CANCELLED, "the caller has hung up");
    }
    *user = found.idiag_uid;
    return RUMOR_OK;
}

/* The connection's own far end shows as root's until it is accepted, so the listener is asked for:
 * it is what the kernel offers for a call from port 0. */
rumor_status rumor_socket_user_of_listener(int kernel, rumor_ip near, rumor_ip far, uid_t *user)
{
    struct inet_diag_msg found;
    rumor_ip nobody = near;
    *rumor_ip_port(&nobody) = 0;
    if (look_up(kernel, &nobody, &far, &found) && found.idiag_state == TCP_LISTEN) {
        *user = found.idiag_uid;
        return RUMOR_OK;
    }
    return look_up(kernel, &near, &far, &found) ? RUMOR_CANCELLED : RUMOR_UNAVAILABLE;
}
