/* Postings on the transport thread: starting them, taking collectives from hop to hop, and handing
 * them back. */
#ifndef RUMOR_WORKER_LINK_FLOW_H
#define RUMOR_WORKER_LINK_FLOW_H

#include "worker/link/ledger.h"
#include "worker/link/queue.h"
#include "worker/link/router.h"

typedef struct rumor_flow rumor_flow;

/* All of these outlive the flow. */
typedef struct {
    const rumor_device *device;
    const rumor_peers *peers;
    rumor_router *router;
    rumor_ledger *ledger;
    rumor_queue *queues[RUMOR_QUEUES];
} rumor_flow_parts;

/* Destroy *out after a failure too. */
rumor_status rumor_flow_create(const rumor_flow_parts *parts, rumor_flow **out, rumor_error *err);
/* Accepts NULL. */
void rumor_flow_destroy(rumor_flow *flow);

/* Start the postings whose turn has come. `limit_us` is lowered if one waits for a stream. */
rumor_status rumor_flow_start(rumor_flow *flow, int64_t *limit_us, rumor_error *err);
/* Go on with those whose operations are done. Sets `moved` if there were any. */
rumor_status rumor_flow_collect(rumor_flow *flow, bool *moved, rumor_error *err);
/* Interrupt every posting, once the transports have let go of them. */
void rumor_flow_interrupt(rumor_flow *flow);

#endif
