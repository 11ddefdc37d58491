/* Adds a float change to int8 codes by stochastic rounding, in one sweep. layouts/ has the same rule in torch,
 * and the two give the same codes. `stats` receives the counts of changed and of clamped codes. */

#define EIGHT(type) type __attribute__((vector_size(8 * sizeof(type))))
#define AS(type, values) __builtin_convertvector(values, EIGHT(type))
#define CHOOSE(mask, yes, no) (((mask) & (EIGHT(int32_t))(yes)) | (~(mask) & (EIGHT(int32_t))(no)))

/* Up to eight codes. Written on vectors, because compilers leave the plain loop scalar. A true comparison is -1. */
BASELINE ALWAYS_INLINE void add_eight(int8_t *codes, const float *change, float spacing, const int16_t *noise,
                                      float offset, int64_t count, EIGHT(int32_t) stats[2]) {
    int32_t levels[8] = {0}, noises[8] = {0};
    EIGHT(float) step = {0};
    EIGHT(int32_t) old, bits;
    UNROLL for (int i = 0; i < count; i++) levels[i] = codes[i], noises[i] = noise[i];
    memcpy(&old, levels, sizeof old);
    memcpy(&bits, noises, sizeof bits);
    memcpy(&step, change, count * sizeof *change);
    const EIGHT(float) far = (EIGHT(float)){0} + 256.0f;
    const EIGHT(int32_t) top = (EIGHT(int32_t)){0} + 127;
    step = step / spacing + (AS(float, bits) * 0x1p-16f + offset);
    step = (EIGHT(float))CHOOSE(step < -far, -far, CHOOSE(step > far, far, step));
    const EIGHT(int32_t) whole = AS(int32_t, step), wanted = old + whole + (step < AS(float, whole));
    const EIGHT(int32_t) kept = CHOOSE(wanted < ~top, ~top, CHOOSE(wanted > top, top, wanted));
    stats[0] -= kept != old;
    stats[1] -= kept != wanted;
    const EIGHT(int8_t) bytes = AS(int8_t, AS(int16_t, kept));
    memcpy(codes, &bytes, count);
}

BASELINE void add_rounded(int8_t *restrict codes, const float *restrict change, const float *scale,
                          const int16_t *restrict noise, float offset, int64_t rows, int64_t columns, int64_t *stats) {
    for (int64_t row = 0; row < rows; row++, codes += columns, change += columns, noise += columns) {
        EIGHT(int32_t) counts[2] = {{0}};
        int64_t i = 0;
        for (; i + 8 <= columns; i += 8) add_eight(codes + i, change + i, scale[row], noise + i, offset, 8, counts);
        if (i < columns) add_eight(codes + i, change + i, scale[row], noise + i, offset, columns - i, counts);
        for (int lane = 0; lane < 8; lane++) stats[0] += counts[0][lane], stats[1] += counts[1][lane];
    }
}
