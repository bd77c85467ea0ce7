/* A GPU's transfers on a route that moves only host memory. They go in chunks through pinned
 * memory, so that some are copied while others travel. For the transport thread. */
#ifndef RUMOR_WORKER_LINK_STAGING_H
#define RUMOR_WORKER_LINK_STAGING_H

#include "worker/transport/transport.h"

typedef struct rumor_staging rumor_staging;

/* Start a chunk on its peer's route. */
typedef void rumor_carry(void *context, rumor_operation *chunk);

/* These two are for any thread. Destroy *out after a failure too; `destroy` accepts NULL. */
rumor_status rumor_staging_create(const rumor_transport_options *options, rumor_carry *carry,
                                  void *context, rumor_staging **out, rumor_error *err);
void rumor_staging_destroy(rumor_staging *staging);

rumor_status rumor_staging_open(rumor_staging *staging, size_t peer_count, rumor_error *err);
/* Once the routes have let go of the chunks, and no kernel waits for a peer. Afterwards no buffer
 * is touched. May be repeated. */
void rumor_staging_close(rumor_staging *staging);

/* Those of host memory too, so that they keep their place. */
void rumor_staging_start(rumor_staging *staging, rumor_operation *operations, size_t count);
/* After the routes have advanced. */
rumor_status rumor_staging_advance(rumor_staging *staging, rumor_error *err);

#endif
