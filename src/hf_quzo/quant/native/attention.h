/* Attention in fp32 and its gradient, for vectors of LANES floats. sequences.h has the types.
 *
 * The queries of a tile lie in the lanes, so that keys are only ever broadcast and the softmax needs no sums across a
 * vector. Scores are in powers of 2. A query's result does not depend on the others in its tile, or on the threads. */

#define TILE (2 * LANES)       /* queries */
#define STRIP (REGISTERS / 4) /* rows of a matrix product that are summed at once */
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

/* The tile's vectors of `heads`, times `factor`, as (size, TILE). Spare lanes repeat the last. */
ATTRIBUTES static void SIZED(load_columns)(float *out, const Heads *heads, const Tile *tile, int64_t size, float factor) {
    BOTH_SIDES {
        const uint8_t *rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = (const uint8_t *)of_query(heads, tile, MIN(side * LANES + i, tile->count - 1));
        for (int64_t d = 0; d < size; d += 4) {
            Floats four[4];
            SIZED(transposed_load)((void *)four, rows, d * sizeof(float));
            UNROLL for (int i = 0; i < 4; i++) OF_TILE(Floats, out + (d + i) * TILE) = four[i] * factor;
        }
    }
}

/* Copies `size` floats, and fills up with zeros to `width`. */
ATTRIBUTES ALWAYS_INLINE void SIZED(copy_padded)(float *out, const float *in, int64_t size, int64_t width) {
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES) memcpy(out + d, in + d, sizeof(Floats));
    for (; d < width; d++) out[d] = d < size ? in[d] : 0;
}

/* A sequence's keys or values side by side, where they do not evict each other from the cache. */
ATTRIBUTES static void SIZED(gather)(float *out, const Attention *a, const Heads *heads, const Sequence *s, int64_t head, int64_t width) {
    for (int64_t j = 0; j < s->length; j++) SIZED(copy_padded)(out + j * width, of_key(a, heads, s, j, head), a->size, width);
    memset(out + s->length * width, 0, STRIP * width * sizeof *out);
}

/* The scores of `count` keys from `first` on, as (count, TILE). Those that a query does not see are −∞. */
ATTRIBUTES static void SIZED(score)(float *scores, const float *keys, const float *queries, const Tile *tile,
                                    int64_t first, int64_t count, int64_t size, int64_t width) {
    SIZED(matmul)(scores, 0, keys + first * width, width, 1, queries, count, size, TILE);
    if (first >= tile->first_seen[tile->count - 1] && first + count - 1 <= tile->last_seen[0]) return;
    for (int32_t j = first; j < first + count; j++, scores += TILE)
        BOTH_SIDES {
            const Ints is_hidden = (j < OF_TILE(Ints, tile->first_seen)) | (j > OF_TILE(Ints, tile->last_seen));
            OF_TILE(Ints, scores) = (OF_TILE(Ints, scores) & ~is_hidden) | (is_hidden & (Ints)(-__builtin_inff() - (Floats){0}));
        }
}

/* A job is a share of the tiles of one sequence and one head of keys. */
ATTRIBUTES static void SIZED(attend_jobs)(int64_t begin, int64_t end, void *context) {
    Attention *a = context;
    const int64_t size = a->size, width = rounded_up(size, TILE), room = a->longest + STRIP;
    const float scale = a->scale;
    void *memory;
    float *keys = scratch(a, 2 * room * width + room * TILE + 2 * width * TILE, &memory);
    if (!keys) return;
    float *values = keys + room * width, *scores = values + room * width, *queries = scores + room * TILE, *out = queries + width * TILE;
    for (int64_t job = begin; job < end; job++) {
        const Sequence *s = a->sequences + job / a->shares / a->key_heads;
        const int64_t head = job / a->shares % a->key_heads, share = job % a->shares;
        if (share * TILE >= s->queries * a->group) continue;
        SIZED(gather)(keys, a, &a->key, s, head, width);
        SIZED(gather)(values, a, &a->value, s, head, width);
        Tile tile;
        for (int64_t next = share * TILE; fill_tile(&tile, a, s, head, &next, TILE); next += (a->shares - 1) * TILE) {
            const int64_t first = tile.first_seen[0], count = tile.last_seen[tile.count - 1] + 1 - first;
            SIZED(load_columns)(queries, &a->query, &tile, size, scale * LOG2_E);
            Floats peak[2], total[2] = {{0}};
            BOTH_SIDES peak[side] = -__builtin_inff() - (Floats){0};
            for (int64_t done = 0; done < count; done += KEYS_AT_ONCE) {
                const int64_t some = MIN(KEYS_AT_ONCE, count - done);
                SIZED(score)(scores + done * TILE, keys, queries, &tile, first + done, some, size, width);
                for (int64_t j = done; j < done + some; j++) BOTH_SIDES peak[side] = FLOAT_MAX(peak[side], OF_TILE(Floats, scores + j * TILE));
            }
            memset(out, 0, TILE * width * sizeof *out);
            for (int64_t done = 0; done < count; done += KEYS_AT_ONCE) {
                const int64_t some = MIN(KEYS_AT_ONCE, count - done);
                for (int64_t j = done; j < done + some; j++)
                    BOTH_SIDES {
                        Floats *weight = &OF_TILE(Floats, scores + j * TILE);
                        *weight = SIZED(power_of_two)(*weight - peak[side]);
                        total[side] += *weight;
                    }
                SIZED(matmul)(out, 1, scores + done * TILE, 1, TILE, values + (first + done) * width, tile.count, some, width);
            }
            for (int i = 0; i < tile.count; i++) {
                float *restrict result = of_query(&a->out, &tile, i), *normaliser = of_query(&a->normalisers, &tile, i);
                normaliser[0] = peak[i / LANES][i % LANES];
                const float inverse = normaliser[1] = 1.0f / total[i / LANES][i % LANES];
                for (int64_t d = 0; d < size; d++) result[d] = out[i * width + d] * inverse;
            }
        }
    }
    free(memory);
}

/* A job is one head of keys in every sequence, since sequences that start alike add to the same keys' gradients. */
ATTRIBUTES static void SIZED(differentiate_jobs)(int64_t begin, int64_t end, void *context) {
    Attention *a = context;
    const int64_t size = a->size, width = rounded_up(size, TILE), by_key = (a->longest + STRIP) * width, by_query = TILE * width;
    const float scale = a->scale;
    void *memory;
    float *keys = scratch(a, 4 * by_key + 6 * by_query, &memory);
    if (!keys) return;
    float *values = keys + by_key, *d_keys = values + by_key, *d_values = d_keys + by_key;
    float *query_rows = d_values + by_key, *d_out_rows = query_rows + by_query, *d_queries = d_out_rows + by_query;
    float *query_columns = d_queries + by_query, *d_out_columns = query_columns + by_query, *out_columns = d_out_columns + by_query;
    float weights[KEYS_AT_ONCE * TILE] __attribute__((aligned(64))), d_scores[KEYS_AT_ONCE * TILE] __attribute__((aligned(64)));
    for (int64_t head = begin; head < end; head++)
        for (const Sequence *s = a->sequences; s < a->sequences + a->count; s++) {
            Tile tile;
            int64_t next = 0;
            if (!fill_tile(&tile, a, s, head, &next, TILE)) continue;
            SIZED(gather)(keys, a, &a->key, s, head, width);
            SIZED(gather)(values, a, &a->value, s, head, width);
            memset(d_keys, 0, (s->length + STRIP) * width * sizeof(float));
            memset(d_values, 0, (s->length + STRIP) * width * sizeof(float));
            do {
                SIZED(load_columns)(query_columns, &a->query, &tile, size, scale * LOG2_E);
                SIZED(load_columns)(d_out_columns, &a->d_out, &tile, size, 1.0f);
                SIZED(load_columns)(out_columns, &a->out, &tile, size, 1.0f);
                Floats peak[2] = {{0}}, inverse[2] = {{0}}, mean[2] = {{0}}; /* the last of the weights' gradients */
                for (int64_t d = 0; d < size; d++)
                    BOTH_SIDES mean[side] += OF_TILE(Floats, d_out_columns + d * TILE) * OF_TILE(Floats, out_columns + d * TILE);
                for (int i = 0; i < tile.count; i++) {
                    SIZED(copy_padded)(query_rows + i * width, of_query(&a->query, &tile, i), size, width);
                    SIZED(copy_padded)(d_out_rows + i * width, of_query(&a->d_out, &tile, i), size, width);
                    peak[i / LANES][i % LANES] = of_query(&a->normalisers, &tile, i)[0];
                    inverse[i / LANES][i % LANES] = of_query(&a->normalisers, &tile, i)[1];
                }
                memset(d_queries, 0, by_query * sizeof(float));
                const int64_t stop = tile.last_seen[tile.count - 1] + 1;
                for (int64_t first = tile.first_seen[0]; first < stop; first += KEYS_AT_ONCE) {
                    const int64_t some = MIN(KEYS_AT_ONCE, stop - first), whole = rounded_up(some, STRIP);
                    SIZED(score)(weights, keys, query_columns, &tile, first, whole, size, width);
                    SIZED(matmul)(d_scores, 0, values + first * width, width, 1, d_out_columns, some, size, TILE);
                    for (int64_t j = 0; j < whole * TILE; j += TILE)
                        BOTH_SIDES {
                            Floats *weight = &OF_TILE(Floats, weights + j), *d_score = &OF_TILE(Floats, d_scores + j);
                            *weight = SIZED(power_of_two)(*weight - peak[side]) * inverse[side];
                            *d_score = (*d_score - mean[side]) * *weight * scale;
                        }
                    SIZED(matmul)(d_values + first * width, 1, weights, TILE, 1, d_out_rows, some, tile.count, width);
                    SIZED(matmul)(d_keys + first * width, 1, d_scores, TILE, 1, query_rows, some, tile.count, width);
                    SIZED(matmul)(d_queries, 1, d_scores, 1, TILE, keys + first * width, tile.count, some, width);
                }
                for (int i = 0; i < tile.count; i++) memcpy(of_query(&a->d_query, &tile, i), d_queries + i * width, size * sizeof(float));
            } while (fill_tile(&tile, a, s, head, &next, TILE));
            for (int64_t j = 0; j < s->length; j++) {
                float *restrict d_key = of_key(a, &a->d_key, s, j, head), *restrict d_value = of_key(a, &a->d_value, s, j, head);
                for (int64_t d = 0; d < size; d++) d_key[d] += d_keys[j * width + d];
                for (int64_t d = 0; d < size; d++) d_value[d] += d_values[j * width + d];
            }
        }
    free(memory);
}

/* With `d_out`, it computes the gradients, which must start at 0. Returns 0, or 1 when memory runs out. */
int SIZED(attend)(Attention *a) {
    const int64_t jobs = a->count * a->key_heads;
    a->shares = a->threads > 1 ? rounded_up(2 * a->threads, jobs) / jobs : 1;
    if (a->d_out.data) share_out(SIZED(differentiate_jobs), a, a->key_heads, a->threads);
    else share_out(SIZED(attend_jobs), a, jobs * a->shares, a->threads);
    return a->has_failed;
}

#undef FLOAT_MAX
