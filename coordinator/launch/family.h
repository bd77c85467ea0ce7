/* Stopping workers without cutting their saves short. A worker's family is its process group and
 * all that descends from it: wrappers above the worker, and helpers such as a DataLoader's below.
 *
 * SIGTERM goes to a process only once those that may need it have ended. That is the worker before
 * all others, and a parent before its children. Shells pass no signal on, so they hold nobody up.
 */
#ifndef RUMOR_COORDINATOR_LAUNCH_FAMILY_H
#define RUMOR_COORDINATOR_LAUNCH_FAMILY_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct rumor_families rumor_families;

/* The processes that exist now. `groups` is by rank, with 0 for none. NULL when memory runs out or
 * /proc cannot be read. */
rumor_families *rumor_families_find(const pid_t *groups, uint32_t ranks);
/* Accepts NULL. */
void rumor_families_free(rumor_families *families);

/* Look at them again. With `stopping`, send SIGTERM to those whose turn has come. */
void rumor_families_follow(rumor_families *families, bool stopping);
/* As of the last look. */
bool rumor_families_has(const rumor_families *families, uint32_t rank);
/* When one of them was last seen writing much, or else when they were found. While one waits for a
 * disk, as it does to sync a file, that counts too, for up to `longest_sync_ms` at a time. */
int64_t rumor_families_active_ms(const rumor_families *families, int64_t longest_sync_ms);
void rumor_families_kill(const rumor_families *families, uint32_t rank);

#endif
