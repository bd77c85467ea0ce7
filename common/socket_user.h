/* Which user is at the other end of a loopback connection, as the kernel's sock_diag tells. */
#ifndef RUMOR_COMMON_SOCKET_USER_H
#define RUMOR_COMMON_SOCKET_USER_H

#include <sys/types.h>

#include "common/error.h"
#include "common/ip.h"

/* The socket to ask on, or -1 where there is none. The caller closes it. */
int rumor_socket_user_open(void);

/* Of an accepted connection. RUMOR_CANCELLED if no process holds its other end any more, and
 * RUMOR_UNAVAILABLE if the kernel does not tell. */
rumor_status rumor_socket_user_of_caller(int kernel, int connection, uid_t *user, rumor_error *err);

/* Who listens at the far end of a connection that has just been made. RUMOR_CANCELLED if whoever
 * took the call listens no longer. RUMOR_UNAVAILABLE if the kernel does not tell, as when root has
 * redirected the port. */
rumor_status rumor_socket_user_of_listener(int kernel, rumor_ip near, rumor_ip far, uid_t *user);

#endif
