/* The wires' codecs in AVX-512. */
#include "worker/backend/cpu/optim.h"

#ifdef __x86_64__
#include "worker/backend/cpu/lanes_avx512.h"

#include "worker/backend/cpu/codec_lanes.h"
#include "worker/backend/cpu/codec_x86.h"

RUMOR_INLINE lane_bits lane_to_whole(lane x)
{
    return (lane_bits)_mm512_cvtps_epi32(x);
}

RUMOR_INLINE lane_bits lane_bits_max(lane_bits x, lane_bits y)
{
    return (lane_bits)_mm512_max_epi32((__m512i)x, (__m512i)y);
}

RUMOR_INLINE uint32_t block_largest(lane_bits x)
{
    return (uint32_t)_mm512_reduce_max_epi32((__m512i)x);
}

RUMOR_INLINE lane block_load_codes(const uint16_t *codes, int bits, int i)
{
    const void *from = codes + i * LANES * bits / 16;
    if (bits == 8) {
        return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
    }
    __m128i pairs = _mm_loadl_epi64(from);
    lane_bits twice = (lane_bits)_mm512_cvtepi8_epi32(_mm_unpacklo_epi8(pairs, pairs));
    lane_bits raised = twice << (28 - 4 * (lane_counting() & 1));
    return __builtin_convertvector((lane_wholes)raised >> 28, lane);
}

RUMOR_INLINE void block_store_codes(uint16_t *codes, int bits, const lane_bits *lanes)
{
    if (bits == 16) {
        EACH_LANE (i) {
            lane_halves halves = lane_narrow(lanes[i] >> 16);
            memcpy(codes + lane_in_block(i), &halves, sizeof halves);
        }
        return;
    }
    store_code_bytes(codes, bits,
                     _mm256_setr_m128i(_mm512_cvtepi32_epi8((__m512i)(lanes[0] >> 16)),
                                       _mm512_cvtepi32_epi8((__m512i)(lanes[1] >> 16))));
}

#include "worker/backend/cpu/codec_sweep.h"

const rumor_cpu_codec rumor_codec_avx512 = {sweep_blocks, recode};
#endif
