/* The bitwise OR of a byte over the group, by signals: small transfers of host memory on the
 * base transport, which wait for no kernel and are never wrong. */
#ifndef RUMOR_WORKER_LINK_GROUP_OR_H
#define RUMOR_WORKER_LINK_GROUP_OR_H

#include "worker/link/peers.h"

typedef struct {
    const rumor_peers *peers;
    rumor_signal *signal;
    void *context;
    uint8_t value; /* this member's, and in the end the group's */

    /* Zero at first. */
    size_t levels; /* begun */
    uint8_t heard;
    rumor_operation receive, send;
    bool done;
} rumor_group_or;

/* Begin the first level, or the next if the last one has ended. Sets `moved` if so. */
rumor_status rumor_group_or_advance(rumor_group_or *self, bool *moved, rumor_error *err);

#endif
