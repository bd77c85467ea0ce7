/* Getting one proven connection to each peer of an epoch.
 *
 * The lower rank calls the higher. A worker with a wrong address is then the higher end of every
 * link that fails, which is the end that the coordinator drops. */
#ifndef RUMOR_WORKER_BACKEND_CPU_TCP_MESH_H
#define RUMOR_WORKER_BACKEND_CPU_TCP_MESH_H

#include "worker/backend/cpu/tcp/connection.h"

typedef struct {
    const Rumor__V1__Peer *peer;
    rumor_connection *connection; /* NULL while there is none */
    unsigned attempts;
} rumor_channel;

typedef struct {
    const rumor_link_options *options;
    int epoll;
    int listener;
    bool has_callers; /* the listener may have some waiting */

    uint32_t epoch;
    rumor_channel *channels; /* by slot */
    size_t count;
    rumor_connection **lobby; /* callers that have proven nothing yet, oldest first */
    size_t lobby_count;
    bool complete;
} rumor_mesh;

rumor_status rumor_mesh_open(rumor_mesh *mesh, const Rumor__V1__Assignment *assignment,
                             rumor_error *err);
void rumor_mesh_close(rumor_mesh *mesh);

/* Call and answer as far as that goes without waiting; once complete, turn callers away. `peer`
 * gets the rank that failed, else one that is missing. */
rumor_status rumor_mesh_connect(rumor_mesh *mesh, int32_t *peer, rumor_error *err);

#endif
