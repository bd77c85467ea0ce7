/* The leader fetches the model from its replica's ranks a chunk at a time, as it writes. */
#ifndef RUMOR_WORKER_RECOVERY_MODEL_RELAY_H
#define RUMOR_WORKER_RECOVERY_MODEL_RELAY_H

#include "worker/recovery/recovery.h"
#include "worker/state/model_file.h"
#include "worker/state/outline.h"

typedef struct {
    rumor_model_shards shards; /* on the leader */
    /* Private. */
    rumor_recovery *recovery;
    void *stream;
    rumor_outline outline;
    rumor_safetensors *headers;
    double greeted_seconds;
} rumor_model_relay;

/* On every rank of the leader's replica. The others return once the leader has dismissed them.
 * Free it even after a failure. */
rumor_status rumor_model_relay_open(rumor_recovery *self, void *stream, rumor_model_relay *relay,
                                    rumor_error *err);
/* Let the others know, now and then, that the leader is still at work. */
rumor_status rumor_model_relay_greet(rumor_model_relay *relay, rumor_error *err);
rumor_status rumor_model_relay_dismiss(rumor_model_relay *relay, rumor_error *err);
void rumor_model_relay_free(rumor_model_relay *relay);

#endif
