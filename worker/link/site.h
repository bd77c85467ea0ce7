/* Which members may use NCCL together. Two peers are *near* if they share a machine or a private
 * network, and a *site* is all those whom near pairs connect, with no far pair of peers among
 * them. Its members find that out among themselves, by signals, as each epoch opens. */
#ifndef RUMOR_WORKER_LINK_SITE_H
#define RUMOR_WORKER_LINK_SITE_H

#include "worker/link/peers.h"

typedef struct rumor_scout rumor_scout;

/* All of these outlive the scout. */
typedef struct {
    const rumor_transport_options *options;
    const rumor_peers *peers;
    const rumor_transport *base;
    void *base_state;
    rumor_signal *signal;
    void *context;
    rumor_status (*make_bootstrap)(uint8_t bootstrap[RUMOR_BOOTSTRAP_BYTES], rumor_error *err);
    bool stays_on_machine; /* and so will the near workers on it */
} rumor_scout_parts;

typedef struct {
    bool *is_near; /* by slot */
    rumor_crew members;
    rumor_crew group; /* empty unless it lies within the site */
    bool spans_machines;
    bool is_whole_epoch;
} rumor_site;

/* The base is up. The scout lives in the arena. */
rumor_status rumor_scout_begin(const rumor_scout_parts *parts, rumor_arena *arena,
                               rumor_scout **out, rumor_error *err);
/* `site` stays NULL until it is known. */
rumor_status rumor_scout_advance(rumor_scout *scout, const rumor_site **site, rumor_error *err);

#endif
