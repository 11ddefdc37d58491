/* Integer matrix products for x86 and ARM64, called through ctypes from quant/kernels/cpu.py.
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

/* `first` is the sum of a block's first 16 rounded values, and `all` of all 32. */
static inline BlockInfo block_info(float peak, int32_t first, int32_t all) {
    const float scale = peak / 127.0f;
    return (BlockInfo){scale, all * scale, first * scale, -128 * all};
}

/* How a block is summed: codes of up to 5 bits, int8 with a scale a row or a block, or with a scale for each half. */
enum { NARROW, ROW_INT8, BLOCK_INT8, HALVES };
#define IS_INT8(mode) (mode == ROW_INT8 || mode == BLOCK_INT8)

#define TARGET(features) __attribute__((target(features)))
#define ALWAYS_INLINE __attribute__((always_inline)) static inline

/* Each processor's file defines `round_row`, which rounds one row of activations into the layout that product.h reads,
 * by the rule of kernels/activations.py. `instruction_sets` names the products that this CPU runs. */
#if defined(__x86_64__)
#include "x86.h"
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#include "arm.h"
#else
const char *instruction_sets(void) { return ""; }
#endif
