/* The optimizer's kernels on the CPU. */
#ifndef RUMOR_WORKER_BACKEND_CPU_OPTIM_H
#define RUMOR_WORKER_BACKEND_CPU_OPTIM_H

#include "worker/kernels/pass.h"

extern const rumor_optim_kernels rumor_cpu_optim_kernels;

/* One pass over the chunks from `first` up to `end`. All three give the same bits. */
void rumor_sweep_portable(const rumor_pass *pass, uint32_t first, uint32_t end);
#ifdef __x86_64__
void rumor_sweep_avx2(const rumor_pass *pass, uint32_t first, uint32_t end);
void rumor_sweep_avx512(const rumor_pass *pass, uint32_t first, uint32_t end);
#endif

#endif
