/* Moves pieces of the state between two workers that do nothing else meanwhile, through a few slots
 * of pinned memory. */
#ifndef RUMOR_WORKER_RECOVERY_CONVEYOR_H
#define RUMOR_WORKER_RECOVERY_CONVEYOR_H

#include "worker/channel/channel.h"
#include "worker/state/extras.h"
#include "worker/state/pieces.h"

/* Set the first five fields and zero the rest. */
typedef struct {
    rumor_channel *channel;
    rumor_control *control;
    rumor_device *device;
    uint32_t peer;
    void *stream;
    /* Private. */
    char *slots;
    size_t slot_count;
    uint64_t awaited_bytes;
    uint64_t received_bytes;
    double since_seconds;
} rumor_conveyor;

/* For copies of up to so many pieces, which both ends must give alike. Close it even after a
 * failure. */
rumor_status rumor_conveyor_open(rumor_conveyor *conveyor, size_t most_pieces, rumor_error *err);
void rumor_conveyor_close(rumor_conveyor *conveyor);

rumor_status rumor_conveyor_hash(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                 rumor_piece_hash *hashes, rumor_error *err);

/* Before receiving, so that the coordinator can tell how far it has come. */
void rumor_conveyor_expect(rumor_conveyor *conveyor, uint64_t bytes);

/* `wanted` has a byte for each piece. They are written as they arrive. */
rumor_status rumor_conveyor_send(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                 const uint8_t *wanted, rumor_error *err);
rumor_status rumor_conveyor_receive(rumor_conveyor *conveyor, const rumor_pieces *pieces,
                                    const uint8_t *wanted, rumor_error *err);

rumor_status rumor_conveyor_send_blob(rumor_conveyor *conveyor, rumor_blob blob, rumor_error *err);
rumor_status rumor_conveyor_receive_blob(rumor_conveyor *conveyor, size_t size, rumor_spool *spool,
                                         rumor_error *err);

#endif
