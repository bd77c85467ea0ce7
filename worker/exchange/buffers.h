/* Keeping buffers in step. As under DDP they follow the first rank's, since a mean suits neither a
 * counter nor a mask; but sound values win over that rank's NaN.
 *
 * They travel a *window* at a time, so that large constant ones, such as attention masks, cost a
 * small and fixed share of the traffic. Most models' fit in one window. */
#ifndef RUMOR_WORKER_EXCHANGE_BUFFERS_H
#define RUMOR_WORKER_EXCHANGE_BUFFERS_H

#include "worker/exchange/kit.h"

typedef struct rumor_buffers rumor_buffers;

/* *out is NULL if the model has none, which every call below accepts. */
rumor_status rumor_buffers_create(const rumor_kit *kit, rumor_buffers **out, rumor_error *err);
void rumor_buffers_destroy(rumor_buffers *buffers);

/* The caller has taken its last step, so that those who train on have the better values. */
void rumor_buffers_finish(rumor_buffers *buffers);

/* While this node listens, its values lose to those of any peer that does not. */
void rumor_buffers_set_listening(rumor_buffers *buffers, bool listens);

/* Make the windows of that occasion identical over a team. */
rumor_status rumor_buffers_agree(rumor_buffers *buffers, const Rumor__V1__Team *team,
                                 uint32_t occasion, void *stream, rumor_error *err);
rumor_status rumor_buffers_agree_on_all(rumor_buffers *buffers, const Rumor__V1__Team *team,
                                        void *stream, rumor_error *err);

/* On a graph, a window goes along each edge of a round, and spreads from the first node. */

rumor_status rumor_buffers_begin_epoch(rumor_buffers *buffers, size_t inboxes, rumor_error *err);
/* Queue the copy of that round's window. */
rumor_status rumor_buffers_snapshot(rumor_buffers *buffers, uint32_t round, bool node_is_idle,
                                    void *stream, rumor_error *err);
/* Append that window's transfer, if any. `inbox` counts only for a receive. */
rumor_transfer *rumor_buffers_add_transfer(const rumor_buffers *buffers, rumor_transfer *next,
                                           uint32_t peer, bool is_send, size_t inbox);
/* Take what has arrived, if it is newer or sounder. After `is_old`, the own are never newer. */
rumor_status rumor_buffers_adopt(rumor_buffers *buffers, size_t inbox, bool is_old, void *stream,
                                 rumor_error *err);

#endif
