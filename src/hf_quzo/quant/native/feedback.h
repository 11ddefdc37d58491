/* Rounds a change into evenly spaced levels, by the rule of `_round_with_feedback` in pending.py. A lane follows a row,
 * so that the error of TILE rows stays in the cache from their first column to their last. */

#ifndef COLUMNS_AT_ONCE
#define COLUMNS_AT_ONCE 16

typedef struct {
    float *levels;                       /* (rows, columns), like the next three */
    const float *change, *scale, *noise;
    const float *inputs, *gains;         /* (columns, samples), with samples a multiple of 8 */
    int64_t rows, columns, samples, threads;
    float low, high;
    int64_t changed, clamped, has_failed; /* results */
} Feedback;
#endif

ATTRIBUTES static void SIZED(round_tiles_with_feedback)(int64_t begin, int64_t end, void *context) {
    Feedback *shared = context;
    const Feedback job = *shared;
    void *memory;
    float *error = scratch(job.samples * TILE, &memory, &shared->has_failed);
    if (!error) return;
    float operands[4][COLUMNS_AT_ONCE * TILE] __attribute__((aligned(64))), owed[COLUMNS_AT_ONCE * TILE] __attribute__((aligned(64)));
    float *levels = operands[0], *change = operands[1], *scale = operands[2], *noise = operands[3];
    const float *const sources[4] = {job.levels, job.change, job.scale, job.noise};
    for (int64_t top = begin * TILE; top < end * TILE; top += TILE) {
        const int64_t height = MIN(TILE, job.rows - top);
        Ints changed[2] = {{0}}, clamped[2] = {{0}}; /* a true comparison is −1 */
        memset(error, 0, job.samples * TILE * sizeof *error);
        for (int64_t left = 0; left < job.columns; left += COLUMNS_AT_ONCE) {
            for (int operand = 0; operand < 4; operand++) {
                const float *rows[TILE];
                for (int i = 0; i < TILE; i++) rows[i] = sources[operand] + (top + MIN(i, height - 1)) * job.columns + left;
                SIZED(to_columns)(operands[operand], TILE, rows, COLUMNS_AT_ONCE, 1.0f);
                for (int i = 0; i < TILE; i++) __builtin_prefetch(rows[i] + COLUMNS_AT_ONCE, 0, 2);
            }
            SIZED(matmul)(owed, 0, job.gains + left * job.samples, job.samples, 1, error, COLUMNS_AT_ONCE, job.samples, TILE);
            for (int at = 0; at < COLUMNS_AT_ONCE * TILE; at += TILE)
                BOTH_SIDES {
                    const Floats old = OF_TILE(Floats, levels + at), spacing = OF_TILE(Floats, scale + at);
                    const Floats step = (OF_TILE(Floats, change + at) - OF_TILE(Floats, owed + at)) / spacing + OF_TILE(Floats, noise + at);
                    const Floats near = -FLOAT_MAX(-FLOAT_MAX(step, -512.0f - (Floats){0}), -512.0f - (Floats){0});
                    const Ints whole = __builtin_convertvector(near, Ints);
                    const Floats wanted = old + AS_FLOATS(whole + (near < AS_FLOATS(whole)));
                    const Floats kept = -FLOAT_MAX(-FLOAT_MAX(wanted, job.low - (Floats){0}), -job.high - (Floats){0});
                    changed[side] -= kept != old;
                    clamped[side] -= kept != wanted;
                    OF_TILE(Floats, levels + at) = kept;
                    OF_TILE(Floats, owed + at) = (kept - old) * spacing - OF_TILE(Floats, change + at);
                }
            SIZED(matmul)(error, 1, job.inputs + left * job.samples, 1, job.samples, owed, job.samples, COLUMNS_AT_ONCE, TILE);
            for (int64_t row = 0; row < height; row++)
                for (int i = 0; i < COLUMNS_AT_ONCE; i++) job.levels[(top + row) * job.columns + left + i] = levels[i * TILE + row];
        }
        for (int64_t row = 0; row < height; row++) {
            __atomic_fetch_add(&shared->changed, changed[row / LANES][row % LANES], __ATOMIC_RELAXED);
            __atomic_fetch_add(&shared->clamped, clamped[row / LANES][row % LANES], __ATOMIC_RELAXED);
        }
    }
    free(memory);
}

int SIZED(round_with_feedback)(Feedback *job) {
    share_out(SIZED(round_tiles_with_feedback), job, rounded_up(job->rows, TILE) / TILE, job->threads);
    return job->has_failed;
}
