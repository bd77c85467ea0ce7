/* Loops that the compiler vectorises, once for each instruction set. */
#ifndef RUMOR_COMMON_SIMD_H
#define RUMOR_COMMON_SIMD_H

/* Before a function with `#pragma omp simd` loops: the loader picks the widest copy that the CPU
 * runs. It does so before ThreadSanitizer is ready, so that build keeps only the portable one. */
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define RUMOR_SIMD_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define RUMOR_SIMD_CLONES
#endif

#endif
