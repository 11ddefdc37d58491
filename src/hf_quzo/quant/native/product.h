/* y = Q(x) · Wᵀ for one instruction set. A processor's file includes this once for each.
 *
 * A vector lane holds four consecutive codes of one output feature, as bytes that are unsigned on x86 and signed on
 * ARM. Sums within a block are exact integers. On x86 without VNNI, two products are first added in int16, which
 * saturates at full range; it cannot here, because a block's scale keeps the sum of each pair of activations within
 * ±128, and 255 · 128 < 2¹⁵. */
#define Ints NAME(Ints)
#define Shorts NAME(Shorts)
#define Floats NAME(Floats)
#define Panel NAME(Panel)
#define NR (2 * LANES) /* output features of a register tile */

typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef float Floats __attribute__((vector_size(4 * LANES)));
#define SPLAT(value) ((Ints){0} + (value))
#define WIDEN(shorts) ((Ints)MADD16(shorts, (Shorts){0} + 1))

/* One block of NR features. */
typedef struct {
    Ints codes[QUADS][2];
    Floats scale[2], shift[2], late_scale[2], late_shift[2]; /* the late ones are for a block's second half */
} Panel;

ATTRIBUTES static void NAME(pack_blocks)(const Product *p, int64_t first, Panel *panel) {
    const int64_t blocks = p->k / BLOCK;
    const uint32_t flip = SIGNED_CODES && HAS_BYTE_CODES(p->type) ? EACH_BYTE(128) : 0;
    for (int column = 0; column < NR; column++) {
        const int64_t start = (first + column < p->n ? first + column : p->n - 1) * blocks;
        for (int64_t i = 0; i < blocks; i++) {
            const Unpacked block = unpack(p->type, p->codes, start + i);
            UNROLL for (int quad = 0; quad < QUADS; quad++)
                ((uint32_t *)panel[i].codes[quad])[column] = block.codes[quad] ^ flip;
            ((float *)panel[i].scale)[column] = block.scale[0];
            ((float *)panel[i].shift)[column] = block.shift[0];
            if (!HAS_HALVES(p->type)) continue;
            ((float *)panel[i].late_scale)[column] = block.scale[1];
            ((float *)panel[i].late_shift)[column] = block.shift[1];
        }
    }
}

ATTRIBUTES static void NAME(pack)(const Product *p, int64_t first, Panel *panel) {
    const int64_t size = p->group, bits = p->bits, per_row = p->k / size, planes = 8 / bits;
    const int64_t packed_rows = (p->n * per_row + planes - 1) / planes;
    const uint32_t mask = EACH_BYTE((1u << bits) - 1), flip = bits == 8 && !SIGNED_CODES ? EACH_BYTE(128) : 0;
    for (int column = 0; column < NR; column++) {
        int64_t group = (first + column < p->n ? first + column : p->n - 1) * per_row;
        int64_t packed_row = group % packed_rows, offset = group / packed_rows * bits;
        Panel *block = panel;
        for (int64_t done = 0; done < per_row; done++, group++) {
            const uint8_t *source = p->codes + packed_row * size;
            const float scale = p->scale[group], shift = p->shift ? p->shift[group] : 0;
            for (int64_t i = 0; i < size; i += BLOCK, block++) {
                uint32_t words[QUADS];
                memcpy(words, source + i, BLOCK);
                UNROLL for (int quad = 0; quad < QUADS; quad++)
                    ((uint32_t *)block->codes[quad])[column] = (words[quad] >> offset & mask) ^ flip;
                ((float *)block->scale)[column] = scale;
                ((float *)block->shift)[column] = shift;
            }
            if (++packed_row == packed_rows) packed_row = 0, offset += bits;
        }
    }
}

#define EACH_SUM UNROLL for (int row = 0; row < MR; row++) UNROLL for (int half = 0; half < 2; half++)
/* Keeps a value in its register and the steps in order. Left to the compiler, the unrolled sums spill. */
#define PIN(value) __asm__ volatile("" : VECTOR_REGISTER(value))

ATTRIBUTES ALWAYS_INLINE void NAME(tile)(
    const int mode, const Panel *w, int64_t blocks, const int32_t *a, const BlockInfo *info, Floats y[MR][2]) {
    const int quads = mode == HALVES ? QUADS / 2 : QUADS;
    for (const Panel *end = w + blocks; w < end; w++, info += MR, a += MR * QUADS)
        UNROLL for (int from = 0; from < QUADS; from += quads) {
            Ints sums[MR][2];
#ifdef SUM_TILE
            SUM_TILE((const void *)(w->codes + from), a + from, quads, (void *)sums);
#else
            EACH_SUM sums[row][half] = SPLAT(IS_INT8(mode) && !SIGNED_CODES ? info[row].offset : 0);
            UNROLL for (int quad = from; quad < from + quads; quad++) {
                Ints codes[2] = {w->codes[quad][0], w->codes[quad][1]};
                PIN(codes[0]);
                PIN(codes[1]);
                EACH_SUM {
                    Ints *sum = &sums[row][half], values = SPLAT(a[row * QUADS + quad]);
#ifdef DOT
                    *sum = (Ints)DOT(*sum, codes[half], values);
#else /* The sum fits in int16 for a block of 5 bits, and for half a block of 6. */
                    Shorts pairs = (Shorts)MADD8(codes[half], values);
                    *sum = IS_INT8(mode) ? *sum + WIDEN(pairs) : (Ints)((Shorts)*sum + pairs);
#endif
                    PIN(*sum);
                }
            }
#endif
            EACH_SUM {
#ifdef MADD16
                if (!IS_INT8(mode)) sums[row][half] = WIDEN(sums[row][half]);
#endif
                const Floats sum = __builtin_convertvector(sums[row][half], Floats);
                const Floats scale = (from ? w->late_scale : w->scale)[half], shift = (from ? w->late_shift : w->shift)[half];
                const float total = mode != HALVES ? info[row].sum : from ? info[row].sum - info[row].half_sum : info[row].half_sum;
                if (mode == ROW_INT8) y[row][half] += sum * info[row].scale;
                else if (mode == BLOCK_INT8) y[row][half] += sum * info[row].scale * scale;
                else y[row][half] = y[row][half] + sum * info[row].scale * scale - shift * total;
            }
            __asm__("" ::: "memory"); /* y belongs in memory: the registers are full */
        }
    if (mode == ROW_INT8) EACH_SUM y[row][half] *= w[-1].scale[half];
}

/* Multiplies every row by one panel. Inlined, it would have to share its registers. */
ATTRIBUTES __attribute__((noinline)) static void NAME(sweep)(
    const Product *p, int64_t first, const Panel *panel, const int8_t *rounded, const BlockInfo *info) {
    const int64_t blocks = p->k / BLOCK;
    for (int64_t top = 0; top < p->m; top += MR) {
        const int32_t *a = (const int32_t *)(rounded + top * p->k);
        Floats y[MR][2];
        EACH_SUM y[row][half] = (Floats){0};
        if (HAS_HALVES(p->type)) NAME(tile)(HALVES, panel, blocks, a, info + top * blocks, y);
        else if (HAS_BYTE_CODES(p->type)) NAME(tile)(BLOCK_INT8, panel, blocks, a, info + top * blocks, y);
        else if (p->bits == 8) NAME(tile)(ROW_INT8, panel, blocks, a, info + top * blocks, y);
        else NAME(tile)(NARROW, panel, blocks, a, info + top * blocks, y);
        for (int64_t row = top; row < top + MR && row < p->m; row++) {
            float *out = p->y + (p->rows ? p->rows[row] : row) * p->n + first;
            if (first + NR <= p->n) memcpy(out, y[row - top], sizeof y[0]);
            else memcpy(out, y[row - top], (p->n - first) * sizeof(float));
        }
    }
}

/* Returns 0, or 1 when memory runs out. Each output is summed in one order, whatever the batch and the threads. */
ATTRIBUTES int NAME(product)(const Product *p) {
    const int64_t blocks = p->k / BLOCK, padded = (p->m + MR - 1) / MR * MR;
    int8_t *rounded = malloc(padded * p->k); /* [tile][block][row of the tile][BLOCK] */
    BlockInfo *info = malloc(padded * blocks * sizeof *info);
    int failed = !rounded || !info;
    if (!failed) {
#pragma omp parallel num_threads(p->threads) reduction(| : failed)
        {
            Panel *panel = aligned_alloc(sizeof(Ints), blocks * sizeof *panel);
            failed = !panel;
#pragma omp for schedule(static)
            for (int64_t row = 0; row < padded; row++) {
                const int64_t within = row % MR, top = row - within, source = row < p->m ? row : p->m - 1;
                round_row(p->x + (p->rows ? p->rows[source] : source) * p->k, blocks,
                          rounded + top * p->k + within * BLOCK, info + top * blocks + within);
            }
#pragma omp for schedule(guided, 2)
            for (int64_t first = 0; first < p->n; first += NR) {
                if (!panel) continue;
                (p->type ? NAME(pack_blocks) : NAME(pack))(p, first, panel);
                NAME(sweep)(p, first, panel, rounded, info);
            }
            free(panel);
        }
    }
    free(rounded);
    free(info);
    return failed;
}

#undef NAME
#undef LANES
#undef ATTRIBUTES
#undef MADD16
#undef MADD8
#undef DOT
#undef SUM_TILE
