/* How much more memory this process can use. An allocation succeeds long after that is spent, and
 * the process is killed when it touches the pages. */
#ifndef RUMOR_WORKER_STATE_HEADROOM_H
#define RUMOR_WORKER_STATE_HEADROOM_H

#include <stdint.h>

/* The least that the machine, the control groups and the address space have left, with the first
 * two shared by `host_workers`. /proc and /sys are looked for under `root`, which is "" but in
 * tests. */
uint64_t rumor_headroom_bytes(const char *root, uint32_t host_workers);

#endif
