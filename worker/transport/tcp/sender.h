/* Cuts posted sends and notices into frames, straight from the caller's buffers. No I/O. */
#ifndef RUMOR_WORKER_TRANSPORT_TCP_SENDER_H
#define RUMOR_WORKER_TRANSPORT_TCP_SENDER_H

#include "worker/transport/tcp/frames.h"

typedef struct rumor_sender rumor_sender;

/* NULL when memory runs out. */
rumor_sender *rumor_sender_create(void);
/* Accepts NULL. */
void rumor_sender_destroy(rumor_sender *sender);

void rumor_sender_push(rumor_sender *sender, rumor_operation *operation);
/* It goes before all that is not yet cut, and replaces one of its kind that is not. */
void rumor_sender_notify(rumor_sender *sender, rumor_frame notice);
/* Forget all operations and their buffers. Of a burst that is half sent it keeps a copy; if there
 * is no memory for that, it returns false and can only be destroyed. */
bool rumor_sender_abandon(rumor_sender *sender);

/* Some posted bytes are not yet cut. */
bool rumor_sender_has_uncut(const rumor_sender *sender);
/* Cut bursts that cost at most `credit`, as far as there is room. Returns their cost. */
uint64_t rumor_sender_cut(rumor_sender *sender, uint32_t epoch, uint64_t credit);

/* Bursts are cut or notices due, and not all sent. */
bool rumor_sender_has_frames(const rumor_sender *sender);
void rumor_sender_next(rumor_sender *sender, rumor_vectors *vectors);
/* So many of those bytes have gone. Marks finished transfers done. */
void rumor_sender_advance(rumor_sender *sender, size_t bytes);
/* The transfers' bytes that have gone since it last abandoned any. */
uint64_t rumor_sender_moved(const rumor_sender *sender);

#endif
