/* What ties this process's place in a job to its log. */
#ifndef RUMOR_WORKER_CONTROL_PROCESS_ID_H
#define RUMOR_WORKER_CONTROL_PROCESS_ID_H

#include <stdint.h>

/* As in SendLogRequest: its launcher's, or else one that stays the same while the process lives. */
uint64_t rumor_process_id(void);

#endif
