/* Taking workers' last lines and endings to the coordinator, on a thread that nobody waits for. */
#ifndef RUMOR_COORDINATOR_CLI_LOG_SENDER_H
#define RUMOR_COORDINATOR_CLI_LOG_SENDER_H

#include "coordinator/cli/relay.h"

typedef struct rumor_log_sender rumor_log_sender;
typedef struct rumor_parcel rumor_parcel;

/* `job` must outlive it. */
rumor_status rumor_log_sender_open(const char *url, const char *token, const char *job,
                                   rumor_log_sender **out, rumor_error *err);
/* Accepts NULL. */
void rumor_log_sender_close(rumor_log_sender *sender);

/* For a process that has started. It takes over `relay`, even when it gives NULL for lack of
 * memory. */
rumor_parcel *rumor_log_sender_add(rumor_log_sender *sender, rumor_relay *relay,
                                   const rumor_local_worker *worker, pid_t pid);
/* Waits a moment for its last lines to be shown. `parcel` is not the caller's from then on. */
void rumor_log_sender_end(rumor_log_sender *sender, rumor_parcel *parcel,
                          const rumor_local_exit *exit, bool was_stopped);

/* Waits a few seconds at most for the endings to arrive. */
void rumor_log_sender_flush(rumor_log_sender *sender);
/* Adds to `err` what the coordinator has made of the latest failure, if that says more than its
 * exit status. */
void rumor_log_sender_explain(rumor_log_sender *sender, rumor_error *err);

#endif
