/* Waiting for a batch of transfers, under the job's timeouts. */
#ifndef RUMOR_WORKER_CHANNEL_WAITING_H
#define RUMOR_WORKER_CHANNEL_WAITING_H

#include "worker/control/control.h"

/* How long a worker that is to stop goes on with a transfer. */
enum { RUMOR_STOP_GRACE_SECONDS = 1 };

/* As rumor_link_wait, for as long as it takes. A wait that must end breaks `epoch`. Only
 * RUMOR_DEVICE, for a stream that hangs, fills `err`. */
rumor_status rumor_await_posting(rumor_control *control, uint32_t epoch, uint32_t steps_a_round,
                                 rumor_ticket ticket, rumor_error *err);

#endif
