/* Keeping buffers in step. As under DDP they follow the first rank's, since a mean suits neither a
 * counter nor a mask; but sound values win over that rank's NaN.
 *
 * They travel a *window* at a time, so that large constant ones, such as attention masks, cost a
 * small and fixed share of the traffic. Most models' fit in one window. */
#ifndef RUMOR_WORKER_SYNC_BUFFERS_H
#define RUMOR_WORKER_SYNC_BUFFERS_H

#include <rumor.h>

#include "worker/link/link.h"

typedef struct rumor_buffers rumor_buffers;

/* Leaves worker->buffers NULL if the model has none, and then the calls below do nothing. */
rumor_status rumor_buffers_prepare(rumor_worker *worker, rumor_error *err);
void rumor_buffers_free(rumor_worker *worker);

/* Make the windows whose turn it is identical over a team. */
rumor_status rumor_buffers_agree(rumor_worker *worker, const Rumor__V1__Team *team, uint32_t turn,
                                 void *stream, rumor_error *err);
rumor_status rumor_buffers_agree_on_all(rumor_worker *worker, const Rumor__V1__Team *team,
                                        void *stream, rumor_error *err);

/* With gossip, a window goes along each edge of a round, and spreads from the first node. */

rumor_status rumor_buffers_begin_epoch(rumor_worker *worker, size_t inboxes, rumor_error *err);
/* Queue the copy of the next round's window. */
rumor_status rumor_buffers_snapshot(rumor_worker *worker, void *stream, rumor_error *err);
/* Append that window's transfer, if any. `inbox` counts only for a receive. */
rumor_transfer *rumor_buffers_add_transfer(const rumor_worker *worker, rumor_transfer *next,
                                           uint32_t peer, bool is_send, size_t inbox);
/* Take what has arrived, if it is newer or sounder. */
rumor_status rumor_buffers_adopt(rumor_worker *worker, size_t inbox, void *stream,
                                 rumor_error *err);

#endif
