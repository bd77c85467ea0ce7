/* CUDA's bf16 conversions, for kernels on the host. */
#ifndef RUMOR_TESTS_STANDIN_CUDA_BF16_H
#define RUMOR_TESTS_STANDIN_CUDA_BF16_H

#include "common/half.h"

struct __nv_bfloat16 {
    unsigned short bits;
};

inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short bits)
{
    return {bits};
}

inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 value)
{
    return value.bits;
}

inline float __bfloat162float(__nv_bfloat16 value)
{
    return rumor_bf16_to_float(value.bits);
}

/* CUDA gives every NaN the same bits. */
inline __nv_bfloat16 __float2bfloat16_rn(float value)
{
    return {isnan(value) ? uint16_t{0x7FFF} : rumor_float_to_bf16(value)};
}

#endif
