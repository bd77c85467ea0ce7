/* What the codecs in AVX2 and AVX-512 share. */
#ifndef RUMOR_WORKER_BACKEND_CPU_CODEC_X86_H
#define RUMOR_WORKER_BACKEND_CPU_CODEC_X86_H

/* A block's codes, from a byte for each. */
RUMOR_INLINE void store_code_bytes(uint16_t *codes, int bits, __m256i bytes)
{
    if (bits == 8) {
        _mm256_storeu_si256((void *)codes, bytes);
        return;
    }
    __m256i pairs = _mm256_maddubs_epi16(_mm256_and_si256(bytes, _mm256_set1_epi8(0xF)),
                                         _mm256_set1_epi16(1 | 16 << 8));
    _mm_storeu_si128((void *)codes, _mm_packus_epi16(_mm256_castsi256_si128(pairs),
                                                     _mm256_extracti128_si256(pairs, 1)));
}

#endif
