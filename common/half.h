/* bf16 and fp16 as bits, to and from fp32. Rounding is to nearest, ties to even. */
#ifndef RUMOR_COMMON_HALF_H
#define RUMOR_COMMON_HALF_H

#include <stdint.h>
#include <string.h>

/* For per-element math that both the C and the CUDA compiler build into their loops. */
#ifdef __CUDACC__
#define RUMOR_ELEMENT static __host__ __device__ __forceinline__
#else
#define RUMOR_ELEMENT static inline __attribute__((always_inline))
#endif

RUMOR_ELEMENT uint32_t rumor_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

RUMOR_ELEMENT float rumor_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

RUMOR_ELEMENT float rumor_bf16_to_float(uint16_t bits)
{
    return rumor_bits_float((uint32_t)bits << 16);
}

RUMOR_ELEMENT uint16_t rumor_float_to_bf16(float value)
{
    uint32_t bits = rumor_float_bits(value);
    uint32_t rounded = bits + 0x7FFFU + (bits >> 16 & 1U);
    uint32_t quiet_nan = bits | 0x400000U;
    return (uint16_t)(((bits & 0x7FFFFFFFU) > 0x7F800000U ? quiet_nan : rounded) >> 16);
}

RUMOR_ELEMENT float rumor_fp16_to_float(uint16_t bits)
{
    uint32_t magnitude = bits & 0x7FFFU;
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00U ? 224U << 23 : 112U << 23);
    uint32_t subnormal = rumor_float_bits((float)(int32_t)magnitude * 0x1p-24F);
    return rumor_bits_float((uint32_t)(bits & 0x8000U) << 16 |
                            (magnitude < 0x400U ? subnormal : normal));
}

RUMOR_ELEMENT uint16_t rumor_float_to_fp16(float value)
{
    uint32_t bits = rumor_float_bits(value);
    uint32_t magnitude = bits & 0x7FFFFFFFU;
    uint32_t normal = (magnitude - (112U << 23) + 0xFFFU + (magnitude >> 13 & 1U)) >> 13;
    /* Floats next to 0.5 are as far apart as fp16's subnormals, so the addition rounds. */
    uint32_t subnormal = rumor_float_bits(rumor_bits_float(magnitude) + 0.5F) - (126U << 23);
    uint32_t beyond = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
    uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
    return (uint16_t)((bits >> 16 & 0x8000U) | (magnitude >= 143U << 23 ? beyond : finite));
}

#endif
