/* Taking workers' last lines and endings to the coordinator, on a thread that nobody waits for. */
#ifndef RUMOR_COORDINATOR_CLI_COURIER_H
#define RUMOR_COORDINATOR_CLI_COURIER_H

#include "coordinator/cli/relay.h"

typedef struct rumor_courier rumor_courier;
typedef struct rumor_parcel rumor_parcel;

/* `job` must outlive it. */
rumor_status rumor_courier_open(const char *url, const char *token, const char *job,
                                rumor_courier **out, rumor_error *err);
/* Accepts NULL. */
void rumor_courier_close(rumor_courier *courier);

/* For a process that has started. It takes over `relay`, even when it gives NULL for lack of
 * memory. */
rumor_parcel *rumor_courier_add(rumor_courier *courier, rumor_relay *relay,
                                const rumor_local_worker *worker, pid_t pid);
/* Waits a moment for its last lines to be shown. `parcel` is not the caller's from then on. */
void rumor_courier_end(rumor_courier *courier, rumor_parcel *parcel, const rumor_local_exit *exit,
                       bool was_stopped);

/* Waits a few seconds at most for the endings to arrive. */
void rumor_courier_flush(rumor_courier *courier);
/* Adds to `err` what the coordinator has made of the latest failure, if that says more than its
 * exit status. */
void rumor_courier_explain(rumor_courier *courier, rumor_error *err);

#endif
