/* Running the same small problems on a device and on the CPU, and comparing the results. */
#ifndef RUMOR_WORKER_RUNTIME_KERNEL_CHECKS_H
#define RUMOR_WORKER_RUNTIME_KERNEL_CHECKS_H

#include "worker/backend/device.h"

/* *difference is the largest, as a share of its tensor's largest value. One that rounding does not
 * explain is a failure, which names the tensor. On the CPU they show that the kernels run, repeat
 * and stay finite. */
typedef rumor_status rumor_kernel_check_function(const rumor_device *device, double *difference,
                                                 rumor_error *err);

rumor_kernel_check_function rumor_check_optimizer_kernels;
rumor_kernel_check_function rumor_check_model_kernels;

#endif
