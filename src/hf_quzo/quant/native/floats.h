/* Arithmetic in fp32, for vectors of LANES floats. */

#define TILE (2 * LANES)      /* columns of a matrix product that are summed at once */
#define STRIP (REGISTERS / 4) /* and its rows */
#define BOTH_SIDES UNROLL for (int side = 0; side < 2; side++)
#define OF_TILE(Type, array) AT(Type, (array) + side * LANES)

/* c (rows, width) = or += a (rows, depth) · b (depth, width). Rows are rounded up to whole strips. */
ATTRIBUTES ALWAYS_INLINE void SIZED(matmul)(float *c, const int adds, const float *a, int64_t row_step, int64_t depth_step,
                                            const float *b, int64_t rows, int64_t depth, int64_t width) {
    for (int64_t top = 0; top < rows; top += STRIP)
        for (int64_t left = 0; left < width; left += TILE) {
            Floats sums[STRIP][2];
            UNROLL for (int row = 0; row < STRIP; row++)
                BOTH_SIDES sums[row][side] = adds ? OF_TILE(Floats, c + (top + row) * width + left) : (Floats){0};
            for (int64_t i = 0; i < depth; i++)
                UNROLL for (int row = 0; row < STRIP; row++) {
                    const Floats value = a[(top + row) * row_step + i * depth_step] - (Floats){0};
                    BOTH_SIDES sums[row][side] = FMA(value, OF_TILE(Floats, b + i * width + left), sums[row][side]);
                }
            UNROLL for (int row = 0; row < STRIP; row++) BOTH_SIDES OF_TILE(Floats, c + (top + row) * width + left) = sums[row][side];
        }
}

/* For x ≤ 0. What is negligible becomes 0, since subnormal numbers are slow. */
ATTRIBUTES ALWAYS_INLINE Floats SIZED(power_of_two)(Floats x) {
    const Floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f); /* the nearest integer is in the low bits */
    const Floats high = 0.0555041087f + f * (0.00961812911f + f * (0.00133335581f + f * 0.000154035304f));
    const Floats series = 1.0f + f * (0.693147181f + f * (0.240226507f + f * high));
    return (Floats)((Ints)(series * (Floats)(((Words)shifted + 127) << 23)) & ~(x < -60.0f));
}

/* TILE vectors of `size` floats, a multiple of 4, as the columns of a matrix `width` wide. */
ATTRIBUTES static void SIZED(to_columns)(float *out, int64_t width, const float *const *vectors, int64_t size, float factor) {
    BOTH_SIDES for (int64_t d = 0; d < size; d += 4) {
        Floats four[4];
        SIZED(transposed_load)((void *)four, (const uint8_t *const *)vectors + side * LANES, d * sizeof(float));
        UNROLL for (int i = 0; i < 4; i++) OF_TILE(Floats, out + (d + i) * width) = four[i] * factor;
    }
}
