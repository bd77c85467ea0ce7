/* The wires' codecs in AVX2. */
#include "worker/backend/cpu/optim.h"

#ifdef __x86_64__
#include "worker/backend/cpu/lanes_avx2.h"

#include "worker/backend/cpu/codec_lanes.h"
#include "worker/backend/cpu/codec_x86.h"

RUMOR_INLINE lane_bits lane_to_whole(lane x)
{
    return (lane_bits)_mm256_cvtps_epi32(x);
}

RUMOR_INLINE lane_bits lane_bits_max(lane_bits x, lane_bits y)
{
    return (lane_bits)_mm256_max_epi32((__m256i)x, (__m256i)y);
}

RUMOR_INLINE uint32_t block_largest(lane_bits x)
{
    __m128i largest =
        _mm_max_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    largest = _mm_max_epi32(largest, _mm_shuffle_epi32(largest, _MM_SHUFFLE(1, 0, 3, 2)));
    largest = _mm_max_epi32(largest, _mm_shuffle_epi32(largest, _MM_SHUFFLE(2, 3, 0, 1)));
    return (uint32_t)_mm_cvtsi128_si32(largest);
}

RUMOR_INLINE lane block_load_codes(const uint16_t *codes, int bits, int i)
{
    const uint16_t *from = codes + i * LANES * bits / 16;
    if (bits == 8) {
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
    }
    uint32_t word;
    memcpy(&word, from, sizeof word);
    lane_bits raised = (word + (lane_bits){0}) << (28 - 4 * lane_counting());
    return __builtin_convertvector((lane_wholes)raised >> 28, lane);
}

RUMOR_INLINE void block_store_codes(uint16_t *codes, int bits, const lane_bits *lanes)
{
    __m256i low = _mm256_packs_epi32((__m256i)((lane_wholes)lanes[0] >> 16),
                                     (__m256i)((lane_wholes)lanes[1] >> 16));
    __m256i high = _mm256_packs_epi32((__m256i)((lane_wholes)lanes[2] >> 16),
                                      (__m256i)((lane_wholes)lanes[3] >> 16));
    /* Packing keeps to each half of a register, and so leaves runs of four codes out of order. */
    if (bits == 16) {
        _mm256_storeu_si256((void *)codes, _mm256_permute4x64_epi64(low, _MM_SHUFFLE(3, 1, 2, 0)));
        _mm256_storeu_si256((void *)(codes + RUMOR_BLOCK / 2),
                            _mm256_permute4x64_epi64(high, _MM_SHUFFLE(3, 1, 2, 0)));
        return;
    }
    __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high),
                                                _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    store_code_bytes(codes, bits, bytes);
}

#include "worker/backend/cpu/codec_sweep.h"

const rumor_cpu_codec rumor_codec_avx2 = {sweep_blocks, recode};
#endif
