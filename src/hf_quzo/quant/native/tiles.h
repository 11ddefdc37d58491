/* Multiplies panels by a tile of rows, with one instruction set. A processor's file includes this once for each.
 *
 * Sums within a block are exact integers. On x86 without VNNI, two products are first added in int16, which saturates
 * at full range; it cannot here, because a block's scale keeps the sum of each pair of activations within ±128, and
 * 255 · 128 < 2¹⁵. The floats are then added by explicit FMAs in the order of the blocks, so a row's result is the
 * same in a tile of any height. */

#define SPLAT(value) ((Ints){0} + (value))
#define WIDEN(shorts) ((Ints)MADD16(shorts, (Shorts){0} + 1))
#define EACH_SUM UNROLL for (int row = 0; row < height; row++) UNROLL for (int side = 0; side < 2; side++)
#define OF_SIDE(Type, array) AT(Type, (array) + lane + side * LANES)
/* Keeps a value in its register and the steps in order. Left to the compiler, the unrolled sums spill. */
#define PIN(value) __asm__ volatile("" : VECTOR_REGISTER(value))

/* The integer sums of some quads of a block, for two vectors of outputs. */
ATTRIBUTES ALWAYS_INLINE void NAME(sum_quads)(
    const int mode, const int height, const Panel *w, int lane, const Rounded *a, const int half, Ints sums[][2]) {
    const int quads = mode & HALVES ? QUADS / 2 : QUADS;
#ifdef DOT
    const int is_narrow = 0;
#else /* The sum fits in int16 for a block of 5 bits, and for half a block of 6. */
    const int is_narrow = mode != BYTES;
#endif
    EACH_SUM sums[row][side] = SPLAT(mode & SHIFTED || is_narrow ? 0 : a[row].terms[half].offset);
#ifdef ADD_ROW_PAIRS
    if (height % 2 == 0) {
        ADD_ROW_PAIRS(w, lane, a, height, half * quads, quads, (void *)sums);
        return;
    }
#endif
    UNROLL for (int quad = half * quads; quad < (half + 1) * quads; quad++) {
        Ints codes[2] = {AT(Ints, w->codes[quad] + lane), AT(Ints, w->codes[quad] + lane + LANES)};
        PIN(codes[0]);
        PIN(codes[1]);
        EACH_SUM {
            Ints *sum = &sums[row][side], values = SPLAT(a[row].quads[quad]);
#ifdef DOT
            *sum = (Ints)DOT(*sum, codes[side], values);
#else
            const Shorts pairs = (Shorts)MADD8(codes[side], values);
            *sum = is_narrow ? (Ints)((Shorts)*sum + pairs) : *sum + WIDEN(pairs);
#endif
            PIN(*sum);
        }
    }
#ifndef DOT
    if (is_narrow) EACH_SUM sums[row][side] = WIDEN(sums[row][side]) + (mode & SHIFTED ? 0 : a[row].terms[half].offset);
#endif
}

ATTRIBUTES ALWAYS_INLINE void NAME(tile)(
    const int mode, const int height, const Panel *w, int64_t count, int lane, const Rounded *a, float out[][WIDTH]) {
    const int halves = mode & HALVES ? 2 : 1;
    Floats y[HEIGHT][2];
    EACH_SUM y[row][side] = OF_SIDE(Floats, out[row]);
    for (const Panel *end = w + count; w < end; w++, a += HEIGHT)
        UNROLL for (int half = 0; half < halves; half++) {
            Ints sums[HEIGHT][2];
            NAME(sum_quads)(mode, height, w, lane, a, half, sums);
            EACH_SUM {
                Floats *total = &y[row][side];
                *total = FMA(AS_FLOATS(sums[row][side]), OF_SIDE(Floats, w->scale[half]) * a[row].scale, *total);
                if (mode & SHIFTED) *total = FMA(OF_SIDE(Floats, w->minimum[half]), a[row].terms[half].total - (Floats){0}, *total);
                if (REGISTERS > 16) PIN(*total);
            }
        }
    EACH_SUM OF_SIDE(Floats, out[row]) = y[row][side];
}

ATTRIBUTES ALWAYS_INLINE void NAME(tiles)(
    const int mode, const Panel *panels, int64_t count, const Rounded *rows, int height, float sums[][WIDTH]) {
    for (int lane = 0; lane < WIDTH; lane += 2 * LANES) {
        if (height == HEIGHT) {
            NAME(tile)(mode, HEIGHT, panels, count, lane, rows, sums);
            continue;
        }
        for (int row = 0; row + 2 <= height; row += 2) NAME(tile)(mode, 2, panels, count, lane, rows + row, sums + row);
        if (height % 2) NAME(tile)(mode, 1, panels, count, lane, rows + height - 1, sums + height - 1);
    }
}

ATTRIBUTES static void NAME(multiply)(
    int mode, const Panel *panels, int64_t count, const Rounded *rows, int height, float sums[][WIDTH]) {
#ifdef DOT
    if (mode == BYTES) mode = CENTRED;
#else
    if (mode == BYTES) NAME(tiles)(BYTES, panels, count, rows, height, sums);
#endif
    if (mode == CENTRED) NAME(tiles)(CENTRED, panels, count, rows, height, sums);
    if (mode == SHIFTED) NAME(tiles)(SHIFTED, panels, count, rows, height, sums);
    if (mode == HALVES) NAME(tiles)(HALVES, panels, count, rows, height, sums);
    if (mode == (SHIFTED | HALVES)) NAME(tiles)(SHIFTED | HALVES, panels, count, rows, height, sums);
}

int NAME(product)(const Product *p) {
    Unpack *unpack = p->transposed ? SIZED(unpack_transposed) : SIZED(unpack);
    return run_product(p, (Steps){unpack, NAME(multiply), SIZED(project), SIZED(expand), HEIGHT, TILE});
}

#undef NAME
#undef ATTRIBUTES
#undef MADD16
#undef MADD8
#undef DOT
#undef ADD_ROW_PAIRS
