/* Loading librumor-cuda.so, and the libraries of NVIDIA's that it needs. */
#ifndef RUMOR_WORKER_BACKEND_LOADER_H
#define RUMOR_WORKER_BACKEND_LOADER_H

#include "common/error.h"

/* From $RUMOR_CUDA_LIBRARY or the run path. A library that it needs is the copy that the process
 * has already, else the one that the system's loader finds, else one from pip's `nvidia` packages.
 * `driver_version` is the newest CUDA that the driver runs. NULL, with the cause and the remedy,
 * on failure. */
void *rumor_cuda_library_open(int driver_version, rumor_error *err);

/* The path of the loaded file that holds `address`, or NULL. */
const char *rumor_library_holding(const void *address);

#endif
