/* Which user is at the other end of a loopback connection, as the kernel's sock_diag tells. */
#ifndef RUMOR_COORDINATOR_HTTP_PEER_H
#define RUMOR_COORDINATOR_HTTP_PEER_H

#include <sys/types.h>

#include "common/error.h"

/* The socket to ask on, or -1 where there is none. The caller closes it. */
int rumor_peer_open(void);

/* Fails unless a process still holds the other end of `connection`. */
rumor_status rumor_peer_user(int kernel, int connection, uid_t *user, rumor_error *err);

#endif
