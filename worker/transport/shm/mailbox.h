/* Passing open files to one process on this machine, through abstract unix datagram sockets.
 * Nothing here waits.
 *
 * Any local user can see a mailbox's name, but it is random, so none can have it before its owner
 * does or while its owner has it. A name that comes over TLS therefore stands for the peer. */
#ifndef RUMOR_WORKER_TRANSPORT_SHM_MAILBOX_H
#define RUMOR_WORKER_TRANSPORT_SHM_MAILBOX_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t words[2];
} rumor_mailbox_name;

typedef struct {
    int memory, bell;
} rumor_parcel;

/* Returns a socket, which the caller closes, or -1. */
int rumor_mailbox_open(rumor_mailbox_name *name);
/* From now on it accepts nothing from any other mailbox. The files stay the caller's. */
bool rumor_mailbox_send(int mailbox, const rumor_mailbox_name *peer, rumor_parcel parcel);
/* After that, and once the peer has sent its own. What others have sent is thrown away. */
bool rumor_mailbox_take(int mailbox, const rumor_mailbox_name *peer, rumor_parcel *parcel);

#endif
