/* Using a mapped file without keeping it in memory. */
#ifndef RUMOR_WORKER_STATE_PAGES_H
#define RUMOR_WORKER_STATE_PAGES_H

#include <stdbool.h>
#include <stddef.h>

/* Whether these bytes would come back if they were let go: they are a shared mapping of a file.
 * Ask once, since it is slow. */
bool rumor_pages_come_back(const void *bytes, size_t size);
/* Of such bytes, all that have been read so far: each read brings in pages before it too. */
void rumor_pages_let_go(const void *bytes, size_t size);

/* A writable mapping of a new file without a name, in $TMPDIR or else /var/tmp, since /tmp is often
 * memory. NULL if there is no room. It goes with munmap. */
void *rumor_pages_on_disk(size_t size);

#endif
