/* Passing one worker's output on as it comes, and keeping the end of it. The worker gets a
 * pseudo-terminal where this process has a terminal, and otherwise a pipe. */
#ifndef RUMOR_COORDINATOR_CLI_RELAY_H
#define RUMOR_COORDINATOR_CLI_RELAY_H

#include "coordinator/cli/display.h"
#include "coordinator/launch/local.h"
#include "proto/tail.h"

typedef struct rumor_relay rumor_relay;

/* Starts its thread, and sets `output`. With `only_stderr`, standard output goes there too. */
rumor_status rumor_relay_open(rumor_display *display, bool only_stderr, rumor_local_output *output,
                              rumor_relay **out, rumor_error *err);
/* Once the worker has its ends, or will never get them. */
void rumor_relay_let_go(rumor_relay *relay);
/* Once it has ended. A process that has escaped its family is not waited for. */
void rumor_relay_finish(rumor_relay *relay);
/* Waits until the rest has been passed on. */
void rumor_relay_close(rumor_relay *relay);

/* From any thread. */
bool rumor_relay_is_drained(const rumor_relay *relay);
uint64_t rumor_relay_count_bytes(const rumor_relay *relay);
void rumor_relay_copy_tail(rumor_relay *relay, rumor_tail *tail);

#endif
