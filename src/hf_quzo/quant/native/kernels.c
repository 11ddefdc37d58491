/* Integer matrix products for x86 CPUs, called through ctypes from quant/cpu_kernel.py.
 *
 * Activations are rounded to int8 with one scale per 32 values. Codes are read where they lie, in quanto's
 * layouts or GGUF's, and repacked one narrow panel at a time, so no second copy of a weight ever exists. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK 32 /* activations that share a scale */
#define QUADS (BLOCK / 4)
#define MR 4 /* rows of a register tile */
#define UNROLL _Pragma("GCC unroll 8")

typedef struct {
    const float *x;      /* (any, k) */
    const int64_t *rows; /* the m rows of x and y to compute, or NULL for the first m */
    const uint8_t *codes;
    const float *scale, *shift; /* one per group; shift is NULL for int8 */
    float *y;                   /* (any, n) */
    int64_t m, n, k, bits, group, threads;
    int64_t type; /* one of GGUF's, whose blocks hold their own scales, or 0 */
} Product;

typedef struct {
    float scale;
    float sum;      /* of the rounded values, which meets the weights' shift */
    float half_sum; /* of the first 16 */
    int32_t offset; /* undoes the 128 that makes int8 codes unsigned */
} BlockInfo;

void lookup(const int8_t *table, const uint16_t *index, int8_t *out, int64_t count) {
    UNROLL for (int64_t i = 0; i < count; i++) out[i] = table[index[i]];
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define TARGET(features) __attribute__((target(features)))
#define SUPPORTS(feature) __builtin_cpu_supports(feature)

#include "activations.h"
#include "blocks.h"
#include "update.h"

/* How a block is summed: codes of up to 5 bits, int8 with a scale a row or a block, or with a scale for each half. */
enum { NARROW, ROW_INT8, BLOCK_INT8, HALVES };

#define NAME(name) name##_avx2
#define LANES 8
#define ATTRIBUTES TARGET("avx2,fma,f16c")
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

/* Every CPU with AVX2 and FMA also has F16C. How many of avx2, avx512 and vnni, in that order, this CPU runs. */
int variants(void) {
    if (!SUPPORTS("avx2") || !SUPPORTS("fma")) return 0;
    if (!SUPPORTS("avx512bw")) return 1;
    return SUPPORTS("avx512vnni") ? 3 : 2;
}
#else
int variants(void) { return 0; }
#endif
