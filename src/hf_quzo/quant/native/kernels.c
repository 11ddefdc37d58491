/* Integer matrix products for x86 and ARM64, called through ctypes from quant/kernels/cpu.py.
 *
 * Activations are rounded to int8 with one scale per 32 values. Codes are read where they lie, in quanto's layouts or
 * GGUF's, and unpacked into a few panels at a time, so no second copy of a weight ever exists.
 *
 * matrix.h has the types, panels.h unpacks, tiles.h multiplies, and product.h shares that work out. attention.h
 * and tokenwise.h are the rest of a block's arithmetic. Each processor's file supplies the instructions, and
 * `instruction_sets`, which names the products that this CPU runs. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define UNROLL _Pragma("GCC unroll 8")
#define TARGET(features) __attribute__((target(features)))
#define ALWAYS_INLINE __attribute__((always_inline)) static inline
#define EACH_BYTE(value) (0x01010101u * (value))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

static inline int64_t rounded_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

/* Room for so many floats, aligned for any vector, or NULL. `memory` is what to free. */
static inline float *scratch(int64_t floats, void **memory, int64_t *has_failed) {
    *memory = malloc(floats * sizeof(float) + 63);
    if (!*memory) *has_failed = 1;
    return (float *)rounded_up((intptr_t)*memory, 64);
}

#include "threads.h"

void lookup(const int8_t *table, const uint16_t *index, int8_t *out, int64_t count) {
    UNROLL for (int64_t i = 0; i < count; i++) out[i] = table[index[i]];
}

#if defined(__x86_64__)
#include "x86.h"
#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#include "arm.h"
#else
const char *instruction_sets(void) { return ""; }
#endif
