/* Unpacks stored weights into panels. layouts/block_formats.py has the same formats in torch.
 *
 * The stored bytes are transposed first, so that each lane of a vector follows one row of the matrix. Codes and scales
 * alike are then decoded for LANES rows at once, which is quick enough for a product with a single token.
 *
 * The processor's file defines, for vectors of LANES words:
 *   transposed_load(words, rows, at)  the four words at `at` of each row
 *   FROM_HALF(words)                  the half-precision numbers in their low bits
 *   SHUFFLE(table, indices)           each byte's entry in the same 16 bytes of the table
 *   REPEATED(bytes)                   16 bytes, throughout a vector
 *   MAX(a, b)                         of signed integers */

typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));

/* Some bytes of the stored block, which serve `period` of our blocks. */
#define READ(words, offset, bytes, period)         \
    if (block == first || part % (period) == 0)    \
        UNROLL for (int i = 0; i < (bytes) / 16; i++) SIZED(transposed_load)((void *)(words + 4 * i), rows, at + (offset) + 16 * i)
#define BITS(words, from, mask) ((words) >> (from) & EACH_BYTE(mask))
#define FIELD(words, byte, from, mask) ((words)[(byte) / 4] >> ((byte) % 4 * 8 + (from)) & (mask))
/* The low nibbles of 16 bytes, and then the high ones. */
#define NIBBLES(words) BITS((words)[quad % 4], quad / 4 * 4, 15)
/* 16 in each byte whose bit, of these 32, is set. The product puts a quad's four bits one in each byte. */
#define FIFTH_BITS(bits) (((bits) >> 4 * quad & 15) * 0x02040810u & EACH_BYTE(16))
#define LOOK_UP(table, indices) ((Words)SHUFFLE(REPEATED(table), indices))
#define CODES(value) UNROLL for (int quad = 0; quad < QUADS; quad++) AT(Words, panel->codes[quad] + lane) = (value)
#define SCALE(half) AT(Floats, panel->scale[half] + lane)
#define MINIMUM(half) AT(Floats, panel->minimum[half] + lane)

ATTRIBUTES ALWAYS_INLINE void SIZED(unpack_blocks)(
    const int type, const Matrix *w, int64_t output, int lane, uint64_t first, int64_t count, Panel *panel) {
    const Format format = FORMATS[type];
    const int64_t row_size = w->k / BLOCK / format.parts * format.size;
    const uint8_t *rows[LANES];
    for (int i = 0; i < LANES; i++) rows[i] = w->codes + MIN(output + lane + i, w->n - 1) * row_size;
    Words head[4] = {{0}}, tail[4] = {{0}}, low[16], high[8];
    /* Hardware cannot follow so many rows, so the next panel's are asked for, in the order in which they lie. */
    const int share = LANES * format.size / format.parts;
    const uint8_t *ahead = w->codes + (output + WIDTH + lane) * row_size + first * share;
    for (uint64_t block = first; block < first + count; block++, panel++, ahead += share) {
        const unsigned part = block % format.parts;
        const int64_t at = block / format.parts * format.size;
        if (count > 1) UNROLL for (int line = 0; line < share; line += 64) __builtin_prefetch(ahead + line, 0, 2);
        READ(head, type == Q6_K ? 192 : type == Q3_K ? 94 : 0, 16, 8);
        if (format.parts == 1) {
            const int code_bytes = type == Q8_0 ? 32 : 16;
            READ(low, format.size - code_bytes, code_bytes, 1);
            SCALE(0) = FROM_HALF(head[0]);
            if (format.mode & SHIFTED) MINIMUM(0) = FROM_HALF(head[0] >> 16);
        }
        switch (type) {
        case Q8_0: CODES(low[quad] ^ EACH_BYTE(BYTE_ZERO)); break;
        case Q4_0:
        case Q4_1: CODES(NIBBLES(low)); break;
        case Q5_0: CODES(NIBBLES(low) | FIFTH_BITS(head[0] >> 16 | head[1] << 16)); break;
        case Q5_1: CODES(NIBBLES(low) | FIFTH_BITS(head[1])); break;
        case IQ4_NL: CODES(LOOK_UP(IQ4_VALUES, NIBBLES(low)) ^ EACH_BYTE(BYTE_ZERO)); break;
        case MXFP4: { /* The scale is 2 to the power of a byte less 128. */
            const Words exponent = head[0] & 255, is_subnormal = (Words)(exponent < 2);
            SCALE(0) = (Floats)((is_subnormal & (exponent + 1) << 21) | (~is_subnormal & (exponent - 1) << 23));
            CODES(LOOK_UP(FP4_VALUES, NIBBLES(low)));
            break;
        }
        case IQ4_XS: {
            const Words scale = FIELD(head, 4 + part / 2, part % 2 * 4, 15) | FIELD(head, 2, 2 * part, 3) << 4;
            SCALE(0) = FROM_HALF(head[0]) * AS_FLOATS(scale - 32);
            READ(low, 8 + 16 * part, 16, 1);
            CODES(LOOK_UP(IQ4_VALUES, NIBBLES(low)) ^ EACH_BYTE(BYTE_ZERO));
            break;
        }
        case Q4_K:
        case Q5_K: { /* A 6-bit scale and minimum for each eighth, in 12 bytes. */
            const unsigned from = part % 4 * 8;
            const Words scales = part < 4 ? head[1] : BITS(head[3], 0, 15) | BITS(head[1], 2, 48);
            const Words minimums = part < 4 ? head[2] : BITS(head[3], 4, 15) | BITS(head[2], 2, 48);
            SCALE(0) = FROM_HALF(head[0]) * AS_FLOATS(scales >> from & 63);
            MINIMUM(0) = -FROM_HALF(head[0] >> 16) * AS_FLOATS(minimums >> from & 63);
            READ(low, format.size - 128 + part / 2 * 32, 32, 2);
            if (type == Q5_K) READ(high, 16, 32, 8);
            if (type == Q5_K) CODES(BITS(low[quad], part % 2 * 4, 15) | BITS(high[quad], part, 1) << 4);
            else CODES(BITS(low[quad], part % 2 * 4, 15));
            break;
        }
        case Q2_K:
            READ(tail, 68, 16, 8);
            UNROLL for (int half = 0; half < 2; half++) {
                SCALE(half) = FROM_HALF(tail[3]) * AS_FLOATS(FIELD(head, 2 * part + half, 0, 15));
                MINIMUM(half) = -FROM_HALF(tail[3] >> 16) * AS_FLOATS(FIELD(head, 2 * part + half, 4, 15));
            }
            READ(low, 16 + part / 4 * 32, 32, 4);
            CODES(BITS(low[quad], part % 4 * 2, 3));
            break;
        case Q3_K: /* A 6-bit scale for each sixteenth, in 12 bytes. */
            UNROLL for (int half = 0; half < 2; half++) {
                const unsigned i = 2 * part + half;
                const Words scale = FIELD(head, 2 + i % 8, i / 8 * 4, 15) | FIELD(head, 10 + i % 4, i / 4 * 2, 3) << 4;
                SCALE(half) = FROM_HALF(head[3] >> 16) * AS_FLOATS(scale - 32);
            }
            READ(high, 0, 32, 8);
            READ(low, 32 + part / 4 * 32, 32, 4);
            CODES(BITS(low[quad], part % 4 * 2, 3) | BITS(high[quad], part, 1) << 2);
            break;
        case Q6_K:
            READ(tail, 194, 16, 8);
            UNROLL for (int half = 0; half < 2; half++) {
                const Ints scale = (Ints)(FIELD(head, 2 * part + half, 0, 255) << 24) >> 24;
                SCALE(half) = FROM_HALF(tail[3] >> 16) * AS_FLOATS(scale);
            }
            READ(low, part / 4 * 64, 64, 4);
            READ(high, 128 + part / 4 * 32, 32, 4);
            CODES(BITS(low[part % 2 * 8 + quad], part % 4 / 2 * 4, 15) | BITS(high[quad], part % 4 * 2, 3) << 4);
        }
    }
}

/* quanto's groups lie in planes: the first ones in the lowest bits of each byte, and the next above them. */
ATTRIBUTES static void SIZED(unpack_groups)(
    const Matrix *w, int64_t output, int lane, int64_t first, int64_t count, Panel *panel) {
    const int64_t per_row = w->k / w->group, planes = 8 / w->bits, height = (w->n * per_row + planes - 1) / planes;
    const uint32_t mask = (1u << w->bits) - 1, flip = w->bits == 8 ? EACH_BYTE(BYTE_ZERO) : 0;
    int64_t group = first * BLOCK / w->group, at = first * BLOCK % w->group;
    const uint8_t *rows[LANES];
    Words from = {0}, words[QUADS];
    Floats scale = {0}, minimum = {0};
    for (int64_t done = 0; done < count; done++, panel++) {
        if (!done || !at)
            for (int i = 0; i < LANES; i++) {
                const int64_t own = MIN(output + lane + i, w->n - 1) * per_row + group;
                const int64_t plane = (own >= height) + (own >= 2 * height) + (own >= 3 * height);
                rows[i] = w->codes + (own - plane * height) * w->group;
                from[i] = plane * w->bits;
                scale[i] = w->scale[own];
                minimum[i] = w->shift ? -w->shift[own] : 0;
            }
        if (count > 1 && at % 64 == 0)
            for (int i = 0; i < LANES; i++) __builtin_prefetch(rows[i] + at + WIDTH * w->k, 0, 2);
        SIZED(transposed_load)((void *)words, rows, at);
        SIZED(transposed_load)((void *)(words + 4), rows, at + 16);
        CODES(BITS(words[quad], from, mask) ^ flip);
        SCALE(0) = scale;
        MINIMUM(0) = minimum;
        at += BLOCK;
        if (at < w->group) continue;
        at = 0;
        group++;
    }
}

#define AS_CASE(name, ...) case name: SIZED(unpack_blocks)(name, w, output, lane, first, count, panels); break;

ATTRIBUTES static void SIZED(unpack)(const Matrix *w, int64_t output, int64_t first, int64_t count, Panel *panels) {
    for (int lane = 0; lane < WIDTH; lane += LANES)
        switch (w->type) {
            GGUF_TYPES(AS_CASE)
        default: SIZED(unpack_groups)(w, output, lane, first, count, panels);
        }
}

/* Panels of Wᵀ. Its sums run across the stored scales, so each square of 32 by 32 is rounded anew, to INT8_FORMAT. */
ATTRIBUTES static void SIZED(unpack_transposed)(const Matrix *w, int64_t output, int64_t first, int64_t count, Panel *panel) {
    static const int8_t TRANSPOSED[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const Format format = format_of(w);
    for (int64_t block = first; block < first + count; block++, panel++) {
        Panel stored;
        SIZED(unpack)(w, block * BLOCK, output / BLOCK, 1, &stored);
        Floats values[WIDTH / LANES][BLOCK];
        Ints peaks = {0};
        for (int lane = 0; lane < WIDTH; lane += LANES)
            for (int quad = 0; quad < QUADS; quad++) {
                const int half = format.mode & HALVES && quad >= QUADS / 2;
                const Floats scale = AT(Floats, stored.scale[half] + lane);
                const Floats minimum = format.mode & SHIFTED ? AT(Floats, stored.minimum[half] + lane) : scale * (float)-format.zero;
                UNROLL for (int i = 0; i < 4; i++) {
                    const Words top = AT(Words, stored.codes[quad] + lane) << (24 - 8 * i);
                    const Floats value = AS_FLOATS(SIGNED_CODES ? (Ints)top >> 24 : (Ints)(top >> 24)) * scale + minimum;
                    values[lane / LANES][4 * quad + i] = value;
                    peaks = (Ints)MAX(peaks, (Ints)value & INT32_MAX);
                }
            }
        union { int32_t bits; float value; } peak = {0};
        for (int i = 0; i < LANES; i++) peak.bits = peaks[i] > peak.bits ? peaks[i] : peak.bits;
        const float inverse = peak.value > 1e-30f ? 127.0f / peak.value : 0.0f;
        for (int lane = 0; lane < WIDTH; lane += LANES) {
            SCALE(0) = (Floats){0} + peak.value / 127.0f;
            for (int quad = 0; quad < QUADS; quad++) {
                Words codes = {0};
                UNROLL for (int i = 0; i < 4; i++) { /* Adding 1.5 · 2²³ leaves the nearest integer in the low bits. */
                    const Floats level = values[lane / LANES][4 * quad + i] * inverse + (0x1.8p23f + BYTE_ZERO);
                    codes |= ((Words)level & 255) << 8 * i;
                }
                codes = (Words)SHUFFLE(codes, REPEATED(TRANSPOSED));
                UNROLL for (int i = 0; i < LANES; i += 4) memcpy(panel->codes[(lane + i) / 4] + 4 * quad, (uint32_t *)&codes + i, 16);
            }
        }
    }
}

#undef FROM_HALF
#undef SHUFFLE
#undef REPEATED
#undef MAX
