/* What NCCL needs from the process before its first communicator. */
#ifndef RUMOR_WORKER_BACKEND_CUDA_NCCL_ENVIRONMENT_H
#define RUMOR_WORKER_BACKEND_CUDA_NCCL_ENVIRONMENT_H

#include "worker/link/link.h"

/* Refuse a version or a setting that cannot work, and set the variables that let workers share a
 * GPU. A variable that is already set is left alone. */
rumor_status rumor_nccl_set_up_environment(const rumor_link_options *options, rumor_error *err);

#endif
