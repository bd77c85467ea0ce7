/* A launcher's standard output and error. Threads do the writing, since the reader may stop for
 * good, as behind an ssh session that hangs, and the launcher must still stop its workers. */
#ifndef RUMOR_COORDINATOR_CLI_SPOUT_H
#define RUMOR_COORDINATOR_CLI_SPOUT_H

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

/* Once. The threads last as long as the process. */
rumor_status rumor_spouts_open(rumor_error *err);
/* From now on nobody waits for a reader that has stopped, and what is added for it is dropped. */
void rumor_spouts_hurry(void);

/* `fd` is 1 or 2, and any thread may call these. Adding never waits. */
void rumor_spout_add(int fd, const char *bytes, size_t size);
/* Until all that was added is written, or its reader has gone. */
void rumor_spout_drain(int fd);
/* The same, but false as soon as the reader pauses. */
bool rumor_spout_keeps_up(int fd);

#endif
