/* CUDA's fp16 conversions, for kernels on the host. */
#ifndef RUMOR_TESTS_STANDIN_CUDA_FP16_H
#define RUMOR_TESTS_STANDIN_CUDA_FP16_H

#include "common/half.h"

struct __half {
    unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits)
{
    return {bits};
}

inline unsigned short __half_as_ushort(__half value)
{
    return value.bits;
}

inline float __half2float(__half value)
{
    return rumor_fp16_to_float(value.bits);
}

/* CUDA gives every NaN the same bits. */
inline __half __float2half_rn(float value)
{
    return {isnan(value) ? uint16_t{0x7FFF} : rumor_float_to_fp16(value)};
}

#endif
