/* A whole matrix in float, through the same panels that a product reads. */

typedef struct {
    Matrix w;
    float *out;
    int64_t threads;
} Dequantizing;

BASELINE ALWAYS_INLINE void dequantize_block(const Panel *panel, int lane, Format format, float *restrict out) {
    typedef uint32_t Half __attribute__((vector_size(BLOCK / 2)));
    UNROLL for (int half = 0; half < 2; half++, out += BLOCK / 2) {
        const int own = format.mode & HALVES ? half : 0;
        const float scale = panel->scale[own][lane];
        const float minimum = format.mode & SHIFTED ? panel->minimum[own][lane] : 0;
        const uint32_t(*quads)[WIDTH] = panel->codes + half * QUADS / 2;
        const Half words = {quads[0][lane], quads[1][lane], quads[2][lane], quads[3][lane]};
        Code codes[BLOCK / 2];
        memcpy(codes, &words, sizeof codes);
        for (int i = 0; i < BLOCK / 2; i++) out[i] = (codes[i] - format.zero) * scale + minimum;
    }
}

BASELINE static void dequantize_rows(int64_t begin, int64_t end, void *context) {
    const Dequantizing *job = context;
    const Matrix *w = &job->w;
    const Format format = format_of(w);
    Panel panels[PANELS];
    for (int64_t top = begin * WIDTH; top < end * WIDTH; top += WIDTH)
        for (int64_t first = 0; first < w->k / BLOCK; first += PANELS) {
            const int64_t count = MIN(PANELS, w->k / BLOCK - first);
            SIZED(unpack)(w, top, first, count, panels);
            for (int lane = 0; lane < MIN(WIDTH, w->n - top); lane++)
                for (int64_t i = 0; i < count; i++)
                    dequantize_block(panels + i, lane, format, job->out + (top + lane) * w->k + (first + i) * BLOCK);
        }
}

int dequantize(Dequantizing *job) {
    share_out(dequantize_rows, job, rounded_up(job->w.n, WIDTH) / WIDTH, job->threads);
    return 0;
}
