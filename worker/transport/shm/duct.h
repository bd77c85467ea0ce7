/* One queue's transfers with one peer, through a ring in each direction. It never waits.
 *
 * Each end writes only its own *side*, and checks what it reads of the other's. Bytes are counted
 * only once they have been copied, so an end that dies or freezes leaves nothing half done. */
#ifndef RUMOR_WORKER_TRANSPORT_SHM_DUCT_H
#define RUMOR_WORKER_TRANSPORT_SHM_DUCT_H

#include <stdatomic.h>

#include "worker/transport/transport.h"

enum { RUMOR_LEAST_RING_BYTES = 64 << 10 };

typedef enum {
    RUMOR_DUCT_WRITTEN, /* bytes, into its own ring */
    RUMOR_DUCT_READ,    /* bytes, out of the other's */
    RUMOR_DUCT_POSTED,  /* receives */
    RUMOR_DUCT_COUNTERS,
} rumor_duct_counter;

typedef struct {
    _Alignas(64) _Atomic uint64_t counts[RUMOR_DUCT_COUNTERS];
    /* It wants to be woken when the other end's count reaches this. */
    _Atomic uint64_t awaits[RUMOR_DUCT_COUNTERS];
} rumor_duct_counters;

typedef struct {
    rumor_duct_counters *counters;
    uint8_t *ring;     /* at the start of a page */
    size_t ring_bytes; /* a multiple of RUMOR_LEAST_RING_BYTES */
} rumor_duct_side;

/* Fill in the first three, and leave the rest zero. */
typedef struct {
    rumor_duct_side own, other;
    bool sends_when_posted; /* a send moves only once its receive is posted */

    bool must_wake_peer;     /* whoever does so clears it */
    double bytes_per_second; /* 0 until enough has been sent */

    /* Only duct.c uses these. */
    uint64_t counts[RUMOR_DUCT_COUNTERS];
    uint64_t finished_sends;
    size_t backed_bytes; /* of its own ring, that have memory */
    struct rumor_duct_line {
        rumor_operation *first, *last;
        size_t offset; /* in the first's record */
    } lines[2];        /* by `is_send` */
} rumor_duct;

void rumor_duct_start(rumor_duct *duct, rumor_operation *operation);
/* Copy at most a ring's worth each way. Every receive whose bytes are all there gets done.
 * RUMOR_IO is the peer's fault, and RUMOR_NO_MEMORY is not. */
rumor_status rumor_duct_pump(rumor_duct *duct, rumor_error *err);
/* True if there is nothing to pump. The peer then knows to wake this end once there is. */
bool rumor_duct_may_sleep(rumor_duct *duct);

#endif
