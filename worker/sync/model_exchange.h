/* The leader fetches the model from its replica's ranks a chunk at a time, as it writes. */
#ifndef RUMOR_WORKER_SYNC_MODEL_EXCHANGE_H
#define RUMOR_WORKER_SYNC_MODEL_EXCHANGE_H

#include "worker/state/model_file.h"
#include "worker/state/outline.h"

typedef struct {
    rumor_model_pieces pieces; /* on the leader */
    /* Private. */
    rumor_worker *worker;
    void *stream;
    rumor_outline outline;
    rumor_safetensors *headers;
    double greeted_seconds;
} rumor_model_exchange;

/* On every rank of the leader's replica. The others return once the leader has dismissed them.
 * Free it even after a failure. */
rumor_status rumor_model_exchange_open(rumor_worker *worker, void *stream,
                                       rumor_model_exchange *exchange, rumor_error *err);
/* Let the others know, now and then, that the leader is still at work. */
rumor_status rumor_model_exchange_greet(rumor_model_exchange *exchange, rumor_error *err);
rumor_status rumor_model_exchange_dismiss(rumor_model_exchange *exchange, rumor_error *err);
void rumor_model_exchange_free(rumor_model_exchange *exchange);

#endif
