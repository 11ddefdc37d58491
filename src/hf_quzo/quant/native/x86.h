/* What is particular to x86: rounding activations, the vector instructions, and which of them this CPU has. */
#include <cpuid.h>
#include <immintrin.h>

#define BASELINE TARGET("avx2,fma,f16c")
#define AVX512 TARGET("avx512f,avx512bw,fma,f16c")
#define VECTOR_REGISTER "+v"
#define SIGNED_CODES 0

#include "matrix.h"

BASELINE ALWAYS_INLINE float half_at(const uint8_t *bytes) { return _cvtsh_ss(bytes[0] | bytes[1] << 8); }

#define FOLD(op, v)                                \
    v = op(v, _mm256_permute2x128_si256(v, v, 1)); \
    v = op(v, _mm256_shuffle_epi32(v, 0x4E));      \
    v = op(v, _mm256_shuffle_epi32(v, 0xB1))
/* Compared as integers, a NaN is the largest magnitude, so it reaches the output through the scale. */
#define MAGNITUDE(v) ((__m256i)(v) & _mm256_set1_epi32(INT32_MAX))

/* By the rule of kernels/activations.py. */
BASELINE ALWAYS_INLINE void round_block(const float *x, Format format, Rounded *out) {
    __m256i top = _mm256_setzero_si256(), q[4];
    UNROLL for (int i = 0; i < 4; i++) {
        const __m256 values = _mm256_loadu_ps(x + 8 * i), pairs = values + _mm256_permute_ps(values, 0xB1);
        top = _mm256_max_epi32(top, _mm256_max_epi32(MAGNITUDE(values), MAGNITUDE(pairs)));
    }
    FOLD(_mm256_max_epi32, top);
    const float peak = _mm256_cvtss_f32((__m256)top), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
    UNROLL for (int i = 0; i < 4; i++) q[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * inverse);
    const __m256i mixed = _mm256_packs_epi16(_mm256_packs_epi32(q[0], q[1]), _mm256_packs_epi32(q[2], q[3]));
    const __m256i levels = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)out->quads, levels);
    /* The instruction adds unsigned bytes, so each has 128 added. */
    const __m256i eighths = _mm256_sad_epu8(levels ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    const __m256i halves = eighths + _mm256_shuffle_epi32(eighths, 0x4E);
    describe_block(out, format, peak, halves[0] - 16 * 128, halves[2] - 16 * 128);
}

#define SIXTEEN_BYTES(row) _mm_loadu_si128((const __m128i *)(rows[row] + at))
/* Four by four words, within each 16 bytes. */
#define TRANSPOSE(prefix, Vector, in, out)                                                                         \
    const Vector low[2] = {prefix##_unpacklo_epi32(in[0], in[1]), prefix##_unpacklo_epi32(in[2], in[3])};          \
    const Vector high[2] = {prefix##_unpackhi_epi32(in[0], in[1]), prefix##_unpackhi_epi32(in[2], in[3])};         \
    out[0] = prefix##_unpacklo_epi64(low[0], low[1]);                                                              \
    out[1] = prefix##_unpackhi_epi64(low[0], low[1]);                                                              \
    out[2] = prefix##_unpacklo_epi64(high[0], high[1]);                                                            \
    out[3] = prefix##_unpackhi_epi64(high[0], high[1])

BASELINE ALWAYS_INLINE void transposed_load_8(__m256i *words, const uint8_t *const *rows, int64_t at) {
    __m256i loaded[4];
    UNROLL for (int i = 0; i < 4; i++) loaded[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(SIXTEEN_BYTES(i)), SIXTEEN_BYTES(i + 4), 1);
    TRANSPOSE(_mm256, __m256i, loaded, words);
}

AVX512 ALWAYS_INLINE void transposed_load_16(__m512i *words, const uint8_t *const *rows, int64_t at) {
    __m512i loaded[4];
    UNROLL for (int i = 0; i < 4; i++) {
        loaded[i] = _mm512_inserti32x4(_mm512_castsi128_si512(SIXTEEN_BYTES(i)), SIXTEEN_BYTES(i + 4), 1);
        loaded[i] = _mm512_inserti32x4(loaded[i], SIXTEEN_BYTES(i + 8), 2);
        loaded[i] = _mm512_inserti32x4(loaded[i], SIXTEEN_BYTES(i + 12), 3);
    }
    TRANSPOSE(_mm512, __m512i, loaded, words);
}

BASELINE ALWAYS_INLINE __m256 from_half_8(__m256i words) {
    words &= _mm256_set1_epi32(0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}

#include "codebooks.h"
#include "product.h"
#include "sequences.h"
#include "update.h"

#define LANES 8
#define REGISTERS 16
#define HEIGHT 4
#define FMA _mm256_fmadd_ps
#define FLOAT_MAX _mm256_max_ps
#define LOAD_HALVES(halves) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(halves)))
#define ATTRIBUTES BASELINE
#define FROM_HALF(words) from_half_8((__m256i)(words))
#define SHUFFLE(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define REPEATED(bytes) _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(bytes)))
#define MAX(a, b) _mm256_max_epi32((__m256i)(a), (__m256i)(b))
#include "panels.h"
#include "floats.h"
#include "attention.h"
#include "low_rank.h"
#include "feedback.h"
#include "dequantize.h"
#include "tokenwise.h"

#define NAME(name) name##_avx2
#define MADD16(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define MADD8(w, a) _mm256_maddubs_epi16((__m256i)(w), (__m256i)(a))
#include "tiles.h"

#if __has_include(<avxvnniintrin.h>)
#define AVX_VNNI " avxvnni"
#define NAME(name) name##_avxvnni
#define ATTRIBUTES TARGET("avx2,avxvnni,fma,f16c")
#define DOT(sum, w, a) _mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(w), (__m256i)(a))
#include "tiles.h"
#else
#define AVX_VNNI ""
#endif

#undef LANES
#undef REGISTERS
#undef HEIGHT
#undef FMA
#undef FLOAT_MAX
#undef LOAD_HALVES
#define LANES 16
#define REGISTERS 32
#define HEIGHT 6
#define FMA _mm512_fmadd_ps
#define FLOAT_MAX _mm512_max_ps
#define LOAD_HALVES(halves) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(halves)))
#define ATTRIBUTES AVX512
#define FROM_HALF(words) _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(words)))
#define SHUFFLE(table, indices) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define REPEATED(bytes) _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(bytes)))
#define MAX(a, b) _mm512_max_epi32((__m512i)(a), (__m512i)(b))
#include "panels.h"
#include "floats.h"
#include "attention.h"
#include "low_rank.h"
#include "feedback.h"

#define NAME(name) name##_avx512
#define MADD16(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define MADD8(w, a) _mm512_maddubs_epi16((__m512i)(w), (__m512i)(a))
#include "tiles.h"

#define NAME(name) name##_vnni
#define ATTRIBUTES TARGET("avx512f,avx512bw,avx512vnni,fma,f16c")
#define DOT(sum, w, a) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(w), (__m512i)(a))
#include "tiles.h"

/* Every CPU with AVX2 and FMA also has F16C. */
const char *instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "";
    if (__builtin_cpu_supports("avx512bw") && !__builtin_cpu_supports("avx512vnni")) return "avx2 avx512";
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    const int has_avx_vnni = features >> 4 & 1;
    if (!__builtin_cpu_supports("avx512bw")) return has_avx_vnni ? "avx2" AVX_VNNI : "avx2";
    return has_avx_vnni ? "avx2" AVX_VNNI " avx512 vnni" : "avx2 avx512 vnni";
}
