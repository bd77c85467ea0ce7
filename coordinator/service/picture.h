/* An epoch's peer graph as people see it. A pure function, safe on any thread. */
#ifndef RUMOR_COORDINATOR_SERVICE_PICTURE_H
#define RUMOR_COORDINATOR_SERVICE_PICTURE_H

#include <rumor/v1/cluster.pb-c.h>
#include <rumor/v1/metrics.pb-c.h>

#include "coordinator/service/gauges.h"

/* The most edges in one answer's rounds, and in its traffic. */
enum { RUMOR_PICTURE_EDGES = 1 << 16 };

/* What one rank has said about one peer. */
typedef struct {
    uint32_t rank;
    rumor_gauge_edge edge;
} rumor_link_load;

typedef struct {
    const Rumor__V1__GetTopologyRequest *request;
    const Rumor__V1__JobSpec *spec;
    const Rumor__V1__EpochRecord *epoch; /* NULL: the job as configured */
    const rumor_link_load *loads;        /* in this epoch */
    size_t load_count;
    /* The schedule without its rounds. When NULL it is worked out, and left here. */
    Rumor__V1__Topology *outline;
} rumor_picture_input;

/* *out points into the arena, the spec, the epoch and the outline. */
rumor_status rumor_picture_draw(rumor_picture_input *input, rumor_arena *arena,
                                Rumor__V1__JobTopology **out, rumor_error *err);

#endif
