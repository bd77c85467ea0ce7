/* What /proc says about other processes. */
#ifndef RUMOR_COORDINATOR_LAUNCH_PROCESS_H
#define RUMOR_COORDINATOR_LAUNCH_PROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

typedef struct {
    pid_t pid;
    pid_t parent;
    pid_t group;
    uint64_t birth; /* tells it from a later one with its number */
} rumor_process;

/* False when there is none, or it has ended. */
bool rumor_process_read(pid_t pid, rumor_process *out);
bool rumor_process_is_alive(const rumor_process *process);

bool rumor_process_is_shell(pid_t pid);
bool rumor_process_has_thread(pid_t pid, const char *name);
bool rumor_process_waits_for_disk(pid_t pid);
/* 0 when the kernel does not say. */
uint64_t rumor_process_written_bytes(pid_t pid);
/* The processes that the kernel has killed for lack of memory since it booted. */
uint64_t rumor_process_count_oom_kills(void);

#endif
