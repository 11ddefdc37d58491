/* What is particular to ARM64: rounding activations, the byte products, and which of them this CPU has. */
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
#define EXTENSION(name) TARGET(name)
#else
#define EXTENSION(name) TARGET("arch=armv8.2-a+" name)
#endif
#define BASELINE
#define VECTOR_REGISTER "+w"
#define SIGNED_CODES 1

static inline float half_at(const uint8_t *bytes) {
    __fp16 value;
    memcpy(&value, bytes, 2);
    return value;
}

/* Replaces each of 32 bytes by its entry in a table of 16. */
ALWAYS_INLINE void look_up_bytes(const uint8_t *table, uint8_t *bytes) {
    vst1q_u8(bytes, vqtbl1q_u8(vld1q_u8(table), vld1q_u8(bytes)));
    vst1q_u8(bytes + 16, vqtbl1q_u8(vld1q_u8(table), vld1q_u8(bytes + 16)));
}

/* Compared as integers, a NaN is the largest magnitude, so it reaches the output through the scale. */
#define MAGNITUDE(v) vreinterpretq_u32_f32(vabsq_f32(v))

static void round_row(const float *x, int64_t blocks, int8_t *out, BlockInfo *info) {
    for (; blocks--; x += BLOCK, info += MR, out += MR * BLOCK) {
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
            vst1q_s8(out + 16 * half, bytes);
            sums[half] = vaddlvq_s8(bytes);
        }
        *info = block_info(peak, sums[0], sums[0] + sums[1]);
    }
}

#include "blocks.h"
#include "codebooks.h"
#include "update.h"

#define NAME(name) name##_neon
#define LANES 4
#define ATTRIBUTES
/* Two products fit in int16, since no activation is −128. */
#define PAIRS(w, a) vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a))
#define DOT(sum, w, a) vpadalq_s16((int32x4_t)(sum), PAIRS((int8x16_t)(w), (int8x16_t)(a)))
#include "product.h"

#define NAME(name) name##_dotprod
#define LANES 4
#define ATTRIBUTES EXTENSION("dotprod")
#define DOT(sum, w, a) vdotq_s32((int32x4_t)(sum), (int8x16_t)(w), (int8x16_t)(a))
#include "product.h"

#define NAME(name) name##_i8mm
#define LANES 4
#define ATTRIBUTES EXTENSION("i8mm")
#define SUM_TILE sum_by_matrices
/* One instruction multiplies two rows by two features over eight values, so both are interleaved in pairs. */
ATTRIBUTES ALWAYS_INLINE void sum_by_matrices(const int32x4_t codes[][2], const int32_t *a, int quads, int32x4_t sums[MR][2]) {
    UNROLL for (int row = 0; row < MR; row += 2) UNROLL for (int half = 0; half < 2; half++) {
        int32x4_t first = vdupq_n_s32(0), second = first;
        UNROLL for (int quad = 0; quad < quads; quad += 2) {
            const int32_t *own = a + row * QUADS + quad;
            const int8x16_t rows = (int8x16_t)vcombine_s32(vld1_s32(own), vld1_s32(own + QUADS));
            first = vmmlaq_s32(first, rows, (int8x16_t)vzip1q_s32(codes[quad][half], codes[quad + 1][half]));
            second = vmmlaq_s32(second, rows, (int8x16_t)vzip2q_s32(codes[quad][half], codes[quad + 1][half]));
        }
        sums[row][half] = vcombine_s32(vget_low_s32(first), vget_low_s32(second));
        sums[row + 1][half] = vcombine_s32(vget_high_s32(first), vget_high_s32(second));
    }
}
#include "product.h"

const char *instruction_sets(void) { return !HAS_DOTPROD ? "neon" : HAS_I8MM ? "neon dotprod i8mm" : "neon dotprod"; }
