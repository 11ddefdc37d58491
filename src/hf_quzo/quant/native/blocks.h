/* GGUF's block types, read where they lie. layouts/blocks.py has the same formats in torch. */

enum { Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14 };

/* 32 weights, each scale·code − shift with the scale and the shift of its half. Codes are unsigned. */
typedef struct {
    __m256i codes;
    float scale[2], shift[2];
} Unpacked;

#define INLINE TARGET("avx2,fma,f16c") __attribute__((always_inline)) static inline
#define LOAD(bytes) _mm256_loadu_si256((const __m256i *)(bytes))
#define BITS(bytes, from, mask) (_mm256_srl_epi16(LOAD(bytes), _mm_cvtsi32_si128(from)) & _mm256_set1_epi8(mask))

INLINE float half_at(const uint8_t *bytes) { return _cvtsh_ss(bytes[0] | bytes[1] << 8); }

/* The low nibbles of 16 bytes, and then the high ones. */
INLINE __m256i nibbles(const uint8_t *bytes) {
    const __m128i packed = _mm_loadu_si128((const __m128i *)bytes);
    return _mm256_set_m128i(_mm_srli_epi16(packed, 4), packed) & _mm256_set1_epi8(15);
}

/* 16 in each byte whose bit, of these 32, is set. */
INLINE __m256i fifth_bits(const uint8_t *bytes) {
    int32_t word;
    memcpy(&word, bytes, 4);
    const __m256i owner = _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
    const __m256i bit = _mm256_set1_epi64x((int64_t)0x8040201008040201u);
    return _mm256_cmpeq_epi8(_mm256_shuffle_epi8(_mm256_set1_epi32(word), owner) & bit, bit) & _mm256_set1_epi8(16);
}

INLINE Unpacked whole(__m256i codes, float scale, float shift) { return (Unpacked){codes, {scale, scale}, {shift, shift}}; }

/* Q4_K and Q5_K have a 6-bit scale and minimum for each eighth, in 12 bytes. */
INLINE Unpacked eighth(__m256i codes, const uint8_t *block, int part) {
    const uint8_t *s = block + 4 + part;
    const int scale = part < 4 ? s[0] & 63 : (s[4] & 15) | s[-4] >> 6 << 4;
    const int minimum = part < 4 ? s[4] & 63 : s[4] >> 4 | s[0] >> 6 << 4;
    return whole(codes, half_at(block) * scale, half_at(block + 2) * minimum);
}

/* The `index`-th 32 weights of a matrix. */
INLINE Unpacked unpack(int64_t type, const uint8_t *data, int64_t index) {
    const int part = index % 8;
    const uint8_t *b;
    switch (type) {
    case Q8_0: b = data + 34 * index; return whole(LOAD(b + 2) ^ _mm256_set1_epi8(-128), half_at(b), 128 * half_at(b));
    case Q4_0: b = data + 18 * index; return whole(nibbles(b + 2), half_at(b), 8 * half_at(b));
    case Q4_1: b = data + 20 * index; return whole(nibbles(b + 4), half_at(b), -half_at(b + 2));
    case Q5_0: b = data + 22 * index; return whole(nibbles(b + 6) | fifth_bits(b + 2), half_at(b), 16 * half_at(b));
    case Q5_1: b = data + 24 * index; return whole(nibbles(b + 8) | fifth_bits(b + 4), half_at(b), -half_at(b + 2));
    case Q4_K: b = data + index / 8 * 144; return eighth(BITS(b + 16 + part / 2 * 32, part % 2 * 4, 15), b, part);
    case Q5_K:
        b = data + index / 8 * 176;
        return eighth(BITS(b + 48 + part / 2 * 32, part % 2 * 4, 15) | BITS(b + 16, part, 1) << 4, b, part);
    default: {
        b = data + index / 8 * 210;
        const __m256i low = BITS(b + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 15);
        const __m256i high = BITS(b + 128 + part / 4 * 32, part % 4 * 2, 3);
        const float first = half_at(b + 208) * (int8_t)b[192 + 2 * part];
        const float second = half_at(b + 208) * (int8_t)b[193 + 2 * part];
        return (Unpacked){low | high << 4, {first, second}, {32 * first, 32 * second}};
    }
    }
}

TARGET("avx2,fma,f16c") void dequantize(int64_t type, const uint8_t *data, int64_t count, float *out) {
    for (int64_t index = 0; index < count / BLOCK; index++, out += BLOCK) {
        const Unpacked block = unpack(type, data, index);
        UNROLL for (int i = 0; i < 4; i++) {
            const __m256 codes = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(block.codes[i])));
            const __m256 scale = _mm256_set1_ps(block.scale[i / 2]), shift = _mm256_set1_ps(block.shift[i / 2]);
            _mm256_storeu_ps(out + 8 * i, _mm256_fmsub_ps(codes, scale, shift));
        }
    }
}
