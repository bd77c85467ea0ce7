/* What NCCL needs from the process before its first communicator. */
#ifndef RUMOR_WORKER_TRANSPORT_NCCL_ENVIRONMENT_H
#define RUMOR_WORKER_TRANSPORT_NCCL_ENVIRONMENT_H

#include <rumor/status.h>
#include <stdint.h>

/* Refuse a version or a setting that cannot work. */
rumor_status rumor_nccl_check_environment(rumor_error *err);

/* NCCL refuses two ranks on one GPU unless it takes them for different hosts. It reads a process's
 * host once, for the first communicator, so only the first of these calls does anything.
 *
 * The choice of interface stays NCCL's, and so the same as in the worker that does not pose. */
rumor_status rumor_nccl_pose_as_own_host(uint32_t rank, rumor_error *err);

#endif
