/* The functions of worker/link/link.h, in memory, for the processes of fibres.h.
 *
 * It keeps to the least that link.h promises. A posting of the step waits for all earlier ones,
 * and a send for its receive. Each end finishes at a moment of its own, so an abort leaves a
 * posting finished on only some, and on the others its buffers are overwritten with ones (NaN).
 * Ends that disagree on a size or on a collective fail the test.
 *
 * A link's address is "pid N". */
#ifndef RUMOR_TESTS_FAKES_NETWORK_H
#define RUMOR_TESTS_FAKES_NETWORK_H

#include "common/arena.h"
#include "tests/unit/fakes/fibres.h"
#include "worker/link/link.h"

enum { FAKE_COPY_BYTES = 100 };

/* Zero is a sound network, on which everything takes a millisecond. */
typedef struct {
    double trouble;  /* the chance that an end is up to 25 ms late */
    int64_t copy_ms; /* for a transfer of host memory of at least FAKE_COPY_BYTES */
    bool is_silent;  /* nobody notices that a peer has gone, and a failure names no peer */
    /* These may be NULL. */
    bool (*is_blocked)(uint32_t rank, uint32_t other);
    /* Unless it is relayed, such a pair never connects, and both wait for their timeout. */
    bool (*is_cut)(uint32_t rank, uint32_t other);
    /* Until when the calling process's transport is stuck in aborting an epoch. */
    int64_t (*aborting_ms)(void);
} fake_network_settings;

/* A test sets them at its start, and may change them at any time. */
extern fake_network_settings fake_network;

/* Have every link look again at whether it is blocked. */
void fake_network_notice(void);

/* For a test with no coordinator, on a fibre: take a link into the epoch of `assignment`, and wait
 * until it is up, which is true, or has failed. The peers' addresses must be set. */
bool fake_link_enter(rumor_link *link, const Rumor__V1__Assignment *assignment);
/* The team of `ranks`, in rising order, as the one at `index` sees it. */
Rumor__V1__Team *fake_team(rumor_arena *arena, const uint32_t *ranks, uint32_t size,
                           uint32_t index);
/* One of ranks 0 to `size` - 1, which have the pids 1 to `size`. Each is the peer of all others,
 * and a replica and a node of its own. It has no rounds. */
Rumor__V1__Assignment *fake_assignment(rumor_arena *arena, uint32_t epoch, uint32_t size,
                                       uint32_t rank);

#endif
