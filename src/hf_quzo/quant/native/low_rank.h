/* The low-rank term of a product, in fp32. The integer sums start from it, so it costs no pass over the result. */

#define DEPTH_AT_ONCE 64

ATTRIBUTES static void SIZED(project)(int64_t begin, int64_t end, void *context) {
    const Band *band = context;
    const int64_t inputs = band->blocks * BLOCK, rank = band->p->rank;
    float columns[DEPTH_AT_ONCE * TILE] __attribute__((aligned(64)));
    for (int64_t top = begin * TILE; top < end * TILE; top += TILE) {
        float *out = band->projected + top * rank;
        memset(out, 0, rank * TILE * sizeof *out);
        for (int64_t done = 0; done < inputs; done += DEPTH_AT_ONCE) {
            const int64_t some = MIN(DEPTH_AT_ONCE, inputs - done);
            const float *rows[TILE];
            for (int i = 0; i < TILE; i++) {
                rows[i] = band->p->x + row_at(band, MIN(top + i, band->height - 1)) * inputs + done;
                UNROLL for (int d = 0; d < DEPTH_AT_ONCE; d += 16) __builtin_prefetch(rows[i] + DEPTH_AT_ONCE + d, 0, 2);
            }
            SIZED(to_columns)(columns, TILE, rows, some, 1.0f);
            SIZED(matmul)(out, 1, band->p->right + done, inputs, 1, columns, rank, some, TILE);
        }
    }
}

ATTRIBUTES static void SIZED(expand)(const Band *band, int64_t output, float sums[][WIDTH]) {
    const int64_t rank = band->p->rank;
    float columns[DEPTH_AT_ONCE * WIDTH] __attribute__((aligned(64)));
    for (int64_t done = 0; done < rank; done += DEPTH_AT_ONCE) {
        const int64_t some = MIN(DEPTH_AT_ONCE, rank - done);
        const float *rows[WIDTH];
        for (int i = 0; i < WIDTH; i++) rows[i] = band->p->left + MIN(output + i, band->outputs - 1) * rank + done;
        for (int i = 0; i < WIDTH; i += TILE) SIZED(to_columns)(columns + i, WIDTH, rows + i, some, 1.0f);
        for (int64_t top = 0; top < band->height; top += TILE) {
            const float *projected = band->projected + top * rank + done * TILE;
            SIZED(matmul)(sums[top], done > 0, projected, 1, TILE, columns, MIN(TILE, band->height - top), some, WIDTH);
        }
    }
}
