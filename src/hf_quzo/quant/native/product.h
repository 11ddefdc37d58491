/* y = Q(x)·Wᵀ, or Q(x)·W where `transposed`: the order of the work, and its sharing among threads.
 *
 * A band of rows is rounded once. Each thread then takes some outputs, and passes every tile of the band over a few of
 * their panels at a time. Each output is summed in one order, whatever the batch and the threads. */

#define BAND_ROWS 288         /* a multiple of every tile's height */
#define BAND_BYTES (15 << 17) /* under 2 MB, which an allocator hands out again without fresh pages */

typedef struct {
    Matrix w;
    const float *x;      /* rows of whole blocks */
    const int64_t *rows; /* the m rows of x and y to compute, or NULL for the first m */
    float *y;
    const float *left, *right; /* (outputs, rank) and (rank, inputs): x·rightᵀ·leftᵀ is added, with x unrounded */
    int64_t rank;              /* a multiple of 8, or 0 */
    int64_t m, transposed, threads;
} Product;

typedef struct Band Band;

/* The parts that depend on the instruction set. */
typedef struct {
    Unpack *unpack;
    Multiply *multiply;
    Range *project;
    void (*expand)(const Band *band, int64_t output, float sums[][WIDTH]);
    int64_t tile_height, rows_projected_at_once;
} Steps;

struct Band {
    const Product *p;
    Steps steps;
    Format format;
    int64_t blocks, outputs;
    int64_t top, height;
    Rounded *rounded; /* [run of PANELS blocks][tile][block][row of the tile] */
    float *projected; /* x·rightᵀ, as [rows projected at once][rank][row among those] */
};

static inline int64_t row_at(const Band *band, int64_t row) {
    return band->p->rows ? band->p->rows[band->top + row] : band->top + row;
}

/* The tile that starts at the row `top`, for the run of blocks that starts at `first`. */
static inline Rounded *tile_at(const Band *band, int64_t first, int64_t top) {
    return band->rounded + first * rounded_up(band->height, band->steps.tile_height) + top * MIN(PANELS, band->blocks - first);
}

BASELINE static void round_tiles(int64_t begin, int64_t end, void *context) {
    const Band *band = context;
    const Format format = band->format;
    const int64_t height = band->steps.tile_height;
    for (int64_t row = begin * height; row < MIN(end * height, band->height); row++) {
        const float *x = band->p->x + row_at(band, row) * band->blocks * BLOCK;
        for (int64_t first = 0; first < band->blocks; first += PANELS) {
            Rounded *out = tile_at(band, first, row - row % height) + row % height;
            for (int64_t left = MIN(PANELS, band->blocks - first); left--; x += BLOCK, out += height) round_block(x, format, out);
        }
    }
}

BASELINE static void multiply_outputs(int64_t begin, int64_t end, void *context) {
    const Band *band = context;
    Panel panels[PANELS];
    float sums[BAND_ROWS][WIDTH] __attribute__((aligned(64)));
    for (int64_t output = begin * WIDTH; output < end * WIDTH; output += WIDTH) {
        const int64_t width = MIN(WIDTH, band->outputs - output);
        if (band->p->rank) band->steps.expand(band, output, sums);
        else memset(sums, 0, band->height * sizeof *sums);
        for (int64_t first = 0; first < band->blocks; first += PANELS) {
            const int64_t count = MIN(PANELS, band->blocks - first);
            const Rounded *tile = tile_at(band, first, 0);
            band->steps.unpack(&band->p->w, output, first, count, panels);
            for (int64_t top = 0; top < band->height; top += band->steps.tile_height, tile += count * band->steps.tile_height) {
                const int height = MIN(band->steps.tile_height, band->height - top);
                band->steps.multiply(band->format.mode, panels, count, tile, height, sums + top);
                for (int64_t row = top; row < top + height; row++) {
                    float *y = band->p->y + row_at(band, row) * band->outputs + output;
                    if (first + count < band->blocks) {
                        if (first + count + PANELS < band->blocks) break;
                        __builtin_prefetch(y, 1, 2);
                        __builtin_prefetch(y + WIDTH / 2, 1, 2);
                    } else if (width == WIDTH) {
                        memcpy(y, sums[row], sizeof *sums);
                    } else {
                        memcpy(y, sums[row], width * sizeof *y);
                    }
                }
            }
        }
    }
}

/* Returns 0, or 1 when memory runs out. */
static int run_product(const Product *p, Steps steps) {
    const int64_t tile_height = steps.tile_height, at_once = steps.rows_projected_at_once;
    Band band = {.p = p, .steps = steps, .format = format_of(&p->w), .blocks = p->w.k / BLOCK, .outputs = p->w.n};
    if (p->transposed) {
        band.format = INT8_FORMAT;
        band.blocks = rounded_up(p->w.n, BLOCK) / BLOCK;
        band.outputs = p->w.k;
    }
    const int64_t row_size = band.blocks * sizeof(Rounded);
    const int64_t fitting = BAND_BYTES / row_size / tile_height * tile_height;
    const int64_t tallest = fitting < BAND_ROWS / 3 ? BAND_ROWS / 3 : MIN(fitting, BAND_ROWS);
    const int64_t bands = rounded_up(p->m, tallest) / tallest;
    const int64_t height = rounded_up(rounded_up(p->m, bands) / bands, tile_height);
    const int64_t projected_size = rounded_up(height, at_once) * p->rank;
    void *memory;
    int64_t has_failed = 0;
    band.projected = scratch(projected_size + height * row_size / sizeof(float), &memory, &has_failed);
    if (has_failed) return 1;
    band.rounded = (Rounded *)(band.projected + projected_size);
    for (; band.top < p->m; band.top += height) {
        band.height = MIN(height, p->m - band.top);
        share_out(round_tiles, &band, rounded_up(band.height, tile_height) / tile_height, p->threads);
        if (p->rank) share_out(steps.project, &band, rounded_up(band.height, at_once) / at_once, p->threads);
        share_out(multiply_outputs, &band, rounded_up(band.outputs, WIDTH) / WIDTH, p->threads);
    }
    free(memory);
    return 0;
}
