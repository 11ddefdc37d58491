/* What is particular to x86: rounding activations, the byte products, and which of them this CPU has. */
#include <immintrin.h>

#define BASELINE TARGET("avx2,fma,f16c")
#define VECTOR_REGISTER "+v"
#define SIGNED_CODES 0

BASELINE ALWAYS_INLINE float half_at(const uint8_t *bytes) { return _cvtsh_ss(bytes[0] | bytes[1] << 8); }

/* Replaces each of 32 bytes by its entry in a table of 16. */
BASELINE ALWAYS_INLINE void look_up_bytes(const uint8_t *table, uint8_t *bytes) {
    const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    _mm256_storeu_si256((__m256i *)bytes, _mm256_shuffle_epi8(twice, _mm256_loadu_si256((const __m256i *)bytes)));
}

#define FOLD(op, v)                                \
    v = op(v, _mm256_permute2x128_si256(v, v, 1)); \
    v = op(v, _mm256_shuffle_epi32(v, 0x4E));      \
    v = op(v, _mm256_shuffle_epi32(v, 0xB1))
/* Compared as integers, a NaN is the largest magnitude, so it reaches the output through the scale. */
#define MAGNITUDE(v) ((__m256i)(v) & _mm256_set1_epi32(INT32_MAX))

BASELINE static void round_row(const float *x, int64_t blocks, int8_t *out, BlockInfo *info) {
    for (; blocks--; x += BLOCK, info += MR, out += MR * BLOCK) {
        __m256i top = _mm256_setzero_si256(), q[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const __m256 values = _mm256_loadu_ps(x + 8 * i), pairs = values + _mm256_permute_ps(values, 0xB1);
            top = _mm256_max_epi32(top, _mm256_max_epi32(MAGNITUDE(values), MAGNITUDE(pairs)));
        }
        FOLD(_mm256_max_epi32, top);
        const float peak = _mm256_cvtss_f32((__m256)top), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
        UNROLL for (int i = 0; i < 4; i++) q[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * inverse);
        const __m256i low = _mm256_packs_epi32(q[0], q[1]), high = _mm256_packs_epi32(q[2], q[3]);
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((__m256i *)out, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
        __m256i sum = _mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1));
        FOLD(_mm256_add_epi32, sum);
        __m256i half_sum = _mm256_madd_epi16(low, _mm256_set1_epi16(1));
        FOLD(_mm256_add_epi32, half_sum);
        *info = block_info(peak, _mm256_cvtsi256_si32(half_sum), _mm256_cvtsi256_si32(sum));
    }
}

#include "blocks.h"
#include "codebooks.h"
#include "update.h"

#define NAME(name) name##_avx2
#define LANES 8
#define ATTRIBUTES BASELINE
#define MADD16(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define MADD8(w, a) _mm256_maddubs_epi16((__m256i)(w), (__m256i)(a))
#include "product.h"

#define NAME(name) name##_avx512
#define LANES 16
#define ATTRIBUTES TARGET("avx512f,avx512bw,fma,f16c")
#define MADD16(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define MADD8(w, a) _mm512_maddubs_epi16((__m512i)(w), (__m512i)(a))
#include "product.h"

#define NAME(name) name##_vnni
#define LANES 16
#define ATTRIBUTES TARGET("avx512f,avx512bw,avx512vnni,fma,f16c")
#define DOT(sum, w, a) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(w), (__m512i)(a))
#include "product.h"

/* Every CPU with AVX2 and FMA also has F16C. */
const char *instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
    if (!__builtin_cpu_supports("avx512bw")) return "avx2";
    return __builtin_cpu_supports("avx512vnni") ? "avx2 avx512 vnni" : "avx2 avx512";
}
