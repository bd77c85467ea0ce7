/* What everyone but a method itself may know about it. */
#ifndef RUMOR_COMMON_METHODS_H
#define RUMOR_COMMON_METHODS_H

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

typedef struct {
    const char *name; /* a job's sync.algorithm */
    /* All replicas share their gradients at every step and hold the same bits, so no round moves a
     * model, and there is nothing for an outer step to do. */
    bool lock_step;
    /* A round sends models along the edges of the peer graph. Otherwise it is an exact mean. */
    bool uses_graph;
    /* Steps go on during a round, whose result may be late and rounded: sync.staleness and
     * sync.wire apply. */
    bool overlaps;
} rumor_traits;

/* In the order of methods.def. */
extern const rumor_traits rumor_methods[];
extern const size_t rumor_method_count;

/* The error starts with "sync.algorithm". */
rumor_status rumor_traits_find(const char *name, const rumor_traits **out, rumor_error *err);
/* For a name that has been checked. */
const rumor_traits *rumor_traits_of(const char *name);

#endif
