/* What is particular to ARM64: rounding activations, the vector instructions, and which of them this CPU has. */
#include <arm_neon.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
static int has(const char *feature) {
    int found = 0;
    size_t size = sizeof found;
    return !sysctlbyname(feature, &found, &size, NULL, 0) && found;
}
#define HAS_DOTPROD has("hw.optional.arm.FEAT_DotProd")
#define HAS_I8MM has("hw.optional.arm.FEAT_I8MM")
#else
#include <sys/auxv.h>
#define HAS_DOTPROD (getauxval(AT_HWCAP) >> 20 & 1)
#define HAS_I8MM (getauxval(AT_HWCAP2) >> 13 & 1)
#endif

#ifdef __clang__
#define DOTPROD TARGET("dotprod")
#define I8MM TARGET("dotprod,i8mm")
#else
#define DOTPROD TARGET("arch=armv8.2-a+dotprod")
#define I8MM TARGET("arch=armv8.2-a+dotprod+i8mm")
#endif
#define BASELINE
#define VECTOR_REGISTER "+w"
#define SIGNED_CODES 1

#include "matrix.h"

static inline float half_at(const uint8_t *bytes) {
    __fp16 value;
    memcpy(&value, bytes, 2);
    return value;
}

/* Compared as integers, a NaN is the largest magnitude, so it reaches the output through the scale. */
#define MAGNITUDE(v) vreinterpretq_u32_f32(vabsq_f32(v))

/* By the rule of kernels/activations.py. */
ALWAYS_INLINE void round_block(const float *x, Format format, Rounded *out) {
    uint32x4_t top = vdupq_n_u32(0);
    UNROLL for (int i = 0; i < 8; i++) {
        const float32x4_t values = vld1q_f32(x + 4 * i), pairs = values + vrev64q_f32(values);
        top = vmaxq_u32(top, vmaxq_u32(MAGNITUDE(values), MAGNITUDE(pairs)));
    }
    const float peak = vreinterpretq_f32_u32(vdupq_n_u32(vmaxvq_u32(top)))[0];
    const float inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
    int16x4_t q[8];
    UNROLL for (int i = 0; i < 8; i++) q[i] = vqmovn_s32(vcvtnq_s32_f32(vld1q_f32(x + 4 * i) * inverse));
    int32_t sums[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const int16x4_t *four = q + 4 * half;
        const int8x16_t bytes = vqmovn_high_s16(vqmovn_s16(vcombine_s16(four[0], four[1])), vcombine_s16(four[2], four[3]));
        vst1q_s8((int8_t *)out->quads + 16 * half, bytes);
        sums[half] = vaddlvq_s8(bytes);
    }
    describe_block(out, format, peak, sums[0], sums[1]);
}

ALWAYS_INLINE void transposed_load_4(uint32x4_t *words, const uint8_t *const *rows, int64_t at) {
    uint32x4_t loaded[4];
    UNROLL for (int i = 0; i < 4; i++) loaded[i] = (uint32x4_t)vld1q_u8(rows[i] + at);
    const uint32x4x2_t even = vzipq_u32(loaded[0], loaded[2]), odd = vzipq_u32(loaded[1], loaded[3]);
    UNROLL for (int i = 0; i < 2; i++) {
        words[2 * i] = vzip1q_u32(even.val[i], odd.val[i]);
        words[2 * i + 1] = vzip2q_u32(even.val[i], odd.val[i]);
    }
}

#include "codebooks.h"
#include "product.h"
#include "sequences.h"
#include "update.h"

#define LANES 4
#define REGISTERS 32
#define HEIGHT 4
#define FMA(a, b, sum) vfmaq_f32(sum, a, b)
#define FLOAT_MAX vmaxq_f32
#define LOAD_HALVES(halves) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)))
#define ATTRIBUTES
#define FROM_HALF(words) vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)(words))))
#define SHUFFLE(table, indices) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(indices))
#define REPEATED(bytes) vld1q_s8(bytes)
#define MAX(a, b) vmaxq_s32((int32x4_t)(a), (int32x4_t)(b))
#include "panels.h"
#include "floats.h"
#include "attention.h"
#include "low_rank.h"
#include "feedback.h"
#include "dequantize.h"
#include "tokenwise.h"

#define NAME(name) name##_neon
/* Two products fit in int16, since no activation is −128. */
#define PAIRS(w, a) vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a))
#define DOT(sum, w, a) vpadalq_s16((int32x4_t)(sum), PAIRS((int8x16_t)(w), (int8x16_t)(a)))
#include "tiles.h"

#define NAME(name) name##_dotprod
#define ATTRIBUTES DOTPROD
#define DOT(sum, w, a) vdotq_s32((int32x4_t)(sum), (int8x16_t)(w), (int8x16_t)(a))
#include "tiles.h"

/* An older clang declares it only where every function may use it. */
#if !defined(__clang__) || __clang_major__ >= 16 || defined(__ARM_FEATURE_MATMUL_INT8)
/* One instruction multiplies two rows by two outputs over eight values, so both are interleaved in pairs. */
I8MM ALWAYS_INLINE void add_row_pairs(
    const Panel *w, int lane, const Rounded *a, const int height, const int from, const int quads, int32x4_t sums[][2]) {
    UNROLL for (int row = 0; row < height; row += 2) UNROLL for (int side = 0; side < 2; side++) {
        int32x4_t first = vdupq_n_s32(0), second = first;
        UNROLL for (int quad = from; quad < from + quads; quad += 2) {
            const int8x16_t rows = (int8x16_t)vcombine_s32(vld1_s32(a[row].quads + quad), vld1_s32(a[row + 1].quads + quad));
            const int32x4_t early = OF_SIDE(int32x4_t, w->codes[quad]), late = OF_SIDE(int32x4_t, w->codes[quad + 1]);
            first = vmmlaq_s32(first, rows, (int8x16_t)vzip1q_s32(early, late));
            second = vmmlaq_s32(second, rows, (int8x16_t)vzip2q_s32(early, late));
        }
        sums[row][side] += vcombine_s32(vget_low_s32(first), vget_low_s32(second));
        sums[row + 1][side] += vcombine_s32(vget_high_s32(first), vget_high_s32(second));
    }
}

#define NAME(name) name##_i8mm
#define ATTRIBUTES I8MM
#define DOT(sum, w, a) vdotq_s32((int32x4_t)(sum), (int8x16_t)(w), (int8x16_t)(a))
#define ADD_ROW_PAIRS add_row_pairs
#include "tiles.h"
#else
#undef HAS_I8MM
#define HAS_I8MM 0
#endif

const char *instruction_sets(void) { return !HAS_DOTPROD ? "neon" : HAS_I8MM ? "neon dotprod i8mm" : "neon dotprod"; }
