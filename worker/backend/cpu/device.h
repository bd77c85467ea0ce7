/* The CPU as a device. */
#ifndef RUMOR_WORKER_BACKEND_CPU_DEVICE_H
#define RUMOR_WORKER_BACKEND_CPU_DEVICE_H

#include "worker/backend/device.h"

extern const struct rumor_device_ops rumor_cpu_device_ops;

#endif
