/* A worker's transports, and which of them is each peer's route. For the transport thread, unless
 * said otherwise. */
#ifndef RUMOR_WORKER_LINK_ROUTER_H
#define RUMOR_WORKER_LINK_ROUTER_H

#include "worker/link/peers.h"

typedef struct rumor_router rumor_router;

/* Of all its transports together, and so the same for every worker of a job. */
typedef struct {
    bool concurrent, aborts_look_done; /* as in rumor_transport */
    bool runs_collectives;
} rumor_router_traits;

typedef struct {
    rumor_transport_report transports;
    bool is_hopeless; /* as in rumor_link_state */
} rumor_router_report;

/* These six are for any thread. `options` outlives the router; destroy it after a failure too. */
rumor_status rumor_router_create(const rumor_link_options *options, rumor_router **out,
                                 rumor_error *err);
void rumor_router_destroy(rumor_router *router);
rumor_router_traits rumor_router_get_traits(const rumor_router *router);
void rumor_router_share_gpu(rumor_router *router);
void rumor_router_set_background_share(rumor_router *router, double share);
void rumor_router_wake(rumor_router *router);

/* Fill in the address, or else the failure. */
rumor_status rumor_router_prepare(rumor_router *router, rumor_link_state *state);
/* Choose the routes and begin to connect. `peers` lives until rumor_router_close. */
rumor_status rumor_router_open(rumor_router *router, const rumor_peers *peers, rumor_error *err);
/* After a failure: forget all operations and stop touching their buffers. */
void rumor_router_halt(rumor_router *router);
/* The same, and leave the epoch. Both may be repeated. */
void rumor_router_close(rumor_router *router);

/* Each by its peer's route. It may reorder operations with different peers. */
void rumor_router_start(rumor_router *router, rumor_operation *operations, size_t count);
/* By the base transport. Takes a router, and is a rumor_signal. */
void rumor_router_start_on_base(void *router, rumor_operation *operations, size_t count);
/* Whether a transport runs those of the group, or of all members. The others among them get the
 * same answer. For any thread while the link is up. */
bool rumor_router_runs_collective(const rumor_router *router, bool in_group);
/* As in rumor_transport, if so. */
void rumor_router_start_collective(rumor_router *router, const rumor_collective *collective,
                                   bool in_group, rumor_operation *operations, size_t count);

/* Do a bounded amount of work. Between epochs it does not fail. */
rumor_status rumor_router_advance(rumor_router *router, rumor_router_report *report,
                                  rumor_error *err);
/* Until there may be more, rumor_router_wake is called, or the time is up. */
void rumor_router_sleep(rumor_router *router, int64_t limit_us);

Rumor__V1__PeerRoute rumor_router_route(const rumor_router *router, size_t slot);
/* A route that does not measure itself has no rate, and the base's round trip. */
rumor_route_speed rumor_router_speed(rumor_router *router, size_t slot);

#endif
