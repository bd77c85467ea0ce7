/* The bytes moved with each peer, and each route's speed. The transport thread writes, and any
 * thread may read. */
#ifndef RUMOR_WORKER_LINK_LEDGER_H
#define RUMOR_WORKER_LINK_LEDGER_H

#include "worker/link/peers.h"

typedef struct rumor_ledger rumor_ledger;

typedef struct {
    uint64_t sent, received;
    rumor_route_speed speed;
    Rumor__V1__PeerRoute route;
} rumor_ledger_entry;

/* NULL when memory runs out. */
rumor_ledger *rumor_ledger_create(void);
/* Accepts NULL. */
void rumor_ledger_destroy(rumor_ledger *ledger);

rumor_status rumor_ledger_begin_epoch(rumor_ledger *ledger, const rumor_peers *peers,
                                      rumor_error *err);
/* Of operations that are done. */
void rumor_ledger_book(rumor_ledger *ledger, const rumor_operation *operations, size_t count);
/* With what its transport has measured. */
void rumor_ledger_note_route(rumor_ledger *ledger, size_t slot, Rumor__V1__PeerRoute route,
                             rumor_route_speed speed);
/* So many bytes took no longer than this. It counts where the transport measures no rate. */
void rumor_ledger_note_time(rumor_ledger *ledger, size_t slot, uint64_t bytes, double seconds);

/* Zeros unless that is a peer in that epoch. */
rumor_ledger_entry rumor_ledger_read(rumor_ledger *ledger, uint32_t epoch, uint32_t peer);
uint64_t rumor_ledger_total_sent(rumor_ledger *ledger);

#endif
