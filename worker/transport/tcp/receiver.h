/* Puts the bursts of the current epoch straight into the posted receives, skips all other bursts,
 * and keeps the latest notice of each kind. No I/O. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_RECEIVER_H
#define RUMOR_WORKER_TRANSPORT_TCP_RECEIVER_H

#include "worker/transport/tcp/frames.h"

typedef struct rumor_receiver rumor_receiver;

/* NULL when memory runs out. Release it with free(). */
rumor_receiver *rumor_receiver_create(void);

/* Forget all operations and their buffers, and go on in this epoch, or in none if it is 0.
 *
 * With `foresees`, the epoch's first burst is followed by nothing but bursts of the largest size
 * that fits. Many are then read in one call, and their headers checked afterwards. */
void rumor_receiver_reset(rumor_receiver *receiver, uint32_t epoch, bool foresees);
void rumor_receiver_push(rumor_receiver *receiver, rumor_operation *operation);

/* False while it can take nothing until another receive is posted. */
bool rumor_receiver_has_room(const rumor_receiver *receiver);
/* Where the next bytes go. What is skipped goes to `bin`. There may be no vector, if a header that
 * came before its receive is all there is to deal with; advance by 0 then. */
void rumor_receiver_next(rumor_receiver *receiver, struct iovec bin, rumor_vectors *vectors);
/* So many of them have come. Marks finished transfers done. After a failure the place in the
 * stream is lost. */
rumor_status rumor_receiver_advance(rumor_receiver *receiver, size_t bytes, rumor_error *err);

/* Of epoch 0 if none has come. */
rumor_frame rumor_receiver_notice(const rumor_receiver *receiver, rumor_frame_kind kind);
/* In this epoch, by rumor_frame_cost. */
uint64_t rumor_receiver_posted(const rumor_receiver *receiver);
uint64_t rumor_receiver_arrived(const rumor_receiver *receiver);
/* A transfer has come in part. */
bool rumor_receiver_is_midway(const rumor_receiver *receiver);

#endif
