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

typedef struct {
    /* A pass's work in blocks, on one chunk. */
    void (*sweep)(const rumor_pass *pass, uint32_t chunk);
    void (*recode)(const rumor_recoding *recoding);
} rumor_cpu_codec;

extern const rumor_cpu_codec rumor_codec_portable;
#ifdef __x86_64__
extern const rumor_cpu_codec rumor_codec_avx2;
extern const rumor_cpu_codec rumor_codec_avx512;
#endif

#endif
