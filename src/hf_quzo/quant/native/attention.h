/* Attention in fp32 and its gradient, for vectors of LANES floats. sequences.h has the types.
 *
 * The queries of a tile lie in the lanes, so that keys are only ever broadcast and the softmax needs no sums across a
 * vector. Scores are in powers of 2. A query's result does not depend on the others in its tile, or on the threads. */

/* The tile's vectors of `heads`, times `factor`, as (size, TILE). Spare lanes repeat the last. */
ATTRIBUTES static void SIZED(load_columns)(float *out, const Heads *heads, const Tile *tile, int64_t size, float factor) {
    const float *vectors[TILE];
    for (int i = 0; i < TILE; i++) vectors[i] = of_query(heads, tile, MIN(i, tile->count - 1));
    SIZED(to_columns)(out, TILE, vectors, size, factor);
}

/* Copies `size` floats, and fills up with zeros to `width`. */
ATTRIBUTES ALWAYS_INLINE void SIZED(copy_padded)(float *out, const float *in, int64_t size, int64_t width) {
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES) memcpy(out + d, in + d, sizeof(Floats));
    for (; d < width; d++) out[d] = d < size ? in[d] : 0;
}

/* Likewise for one token's key or value. */
ATTRIBUTES ALWAYS_INLINE void SIZED(copy_stored)(float *out, const Attention *a, const float *in, int64_t size, int64_t width) {
    if (!a->halved) {
        SIZED(copy_padded)(out, in, size, width);
        return;
    }
    const uint16_t *halves = (const uint16_t *)in;
    int64_t d = 0;
    for (; d + LANES <= size; d += LANES) AT(Floats, out + d) = LOAD_HALVES(halves + d);
    for (; d < width; d++) out[d] = d < size ? half_at((const uint8_t *)(halves + d)) : 0;
}

/* A sequence's keys or values side by side, where they do not evict each other from the cache. */
ATTRIBUTES static void SIZED(gather)(float *out, const Attention *a, const Heads *heads, const Sequence *s, int64_t head, int64_t width) {
    for (int64_t j = 0; j < s->length; j++) SIZED(copy_stored)(out + j * width, a, of_key(a, heads, s, j, head), a->size, width);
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

ATTRIBUTES ALWAYS_INLINE void SIZED(store_result)(const Attention *a, const Tile *tile, int lane, const float *sum, float peak, float total) {
    float *restrict result = of_query(&a->out, tile, lane), *normaliser = of_query(&a->normalisers, tile, lane);
    normaliser[0] = peak;
    const float inverse = normaliser[1] = 1.0f / total;
    for (int64_t d = 0, size = a->size; d < size; d++) result[d] = sum[d] * inverse;
}

/* Up to STRIP queries, as in generation, would leave most lanes empty. So the keys lie in the lanes, and are read where
 * they are. The sums have the same order. `scores` has room for STRIP of each key, and `spare` for three tiles. */
ATTRIBUTES static void SIZED(attend_few)(const Attention *a, const Sequence *s, int64_t head, float *scores, float *spare) {
    const int64_t size = a->size, width = rounded_up(size, TILE);
    float *queries = spare + TILE * width, *out = queries + TILE * width;
    Tile tile;
    int64_t next = 0;
    fill_tile(&tile, a, s, head, &next, STRIP);
    const int64_t first = tile.first_seen[0], count = s->length - first;
    const float factor = a->scale * LOG2_E;
    memset(queries, 0, STRIP * width * sizeof *queries);
    for (int i = 0; i < tile.count; i++) {
        const float *restrict query = of_query(&a->query, &tile, i);
        for (int64_t d = 0; d < size; d++) queries[i * width + d] = query[d] * factor;
    }
    for (int64_t done = 0; done < count; done += TILE) {
        const float *keys[TILE];
        for (int j = 0; j < TILE; j++) {
            const int64_t place = first + MIN(done + j, count - 1);
            keys[j] = of_key(a, &a->key, s, place, head);
            for (int64_t d = 0; d < size >> a->halved; d += 16) {
                __builtin_prefetch(keys[j] + d);
                __builtin_prefetch(of_key(a, &a->value, s, place, head) + d, 0, 2);
            }
        }
        for (int j = 0; a->halved && j < TILE; j++) {
            SIZED(copy_stored)(out + j * width, a, keys[j], size, width);
            keys[j] = out + j * width;
        }
        SIZED(to_columns)(spare, TILE, keys, size, 1.0f);
        SIZED(matmul)(scores + done * STRIP, 0, queries, width, 1, spare, STRIP, size, TILE);
    }
    float peaks[STRIP], totals[STRIP] = {0};
    for (int i = 0; i < tile.count; i++) {
        float *own = scores + i * TILE;
#define SCORE(j) own[(j) / TILE * TILE * STRIP + (j) % TILE]
        for (int64_t j = 0; j < tile.first_seen[i] - first; j++) SCORE(j) = -__builtin_inff();
        for (int64_t j = tile.last_seen[i] + 1 - first; j < rounded_up(count, TILE); j++) SCORE(j) = -__builtin_inff();
        Floats peak = AT(Floats, own);
        for (int64_t j = LANES; j < count; j += LANES) peak = FLOAT_MAX(peak, AT(Floats, &SCORE(j)));
        peaks[i] = peak[0];
        for (int lane = 1; lane < LANES; lane++) peaks[i] = peak[lane] > peaks[i] ? peak[lane] : peaks[i];
        for (int64_t j = 0; j < count; j += LANES) AT(Floats, &SCORE(j)) = SIZED(power_of_two)(AT(Floats, &SCORE(j)) - peaks[i]);
        float total = 0;
        for (uint64_t j = 0; j < (uint64_t)count; j++) total += SCORE(j);
        totals[i] = total;
    }
    memset(out, 0, STRIP * width * sizeof *out);
    for (int64_t done = 0; done < count; done += TILE) {
        const int64_t some = MIN(TILE, count - done);
        for (int64_t j = 0; j < some; j++) SIZED(copy_stored)(spare + j * width, a, of_key(a, &a->value, s, first + done + j, head), size, width);
        SIZED(matmul)(out, 1, scores + done * STRIP, TILE, 1, spare, STRIP, some, width);
    }
    for (int i = 0; i < tile.count; i++) SIZED(store_result)(a, &tile, i, out + i * width, peaks[i], totals[i]);
}

/* A job is a share of the tiles of one sequence and one head of keys. */
ATTRIBUTES static void SIZED(attend_jobs)(int64_t begin, int64_t end, void *context) {
    Attention *a = context;
    const int64_t size = a->size, width = rounded_up(size, TILE), room = a->longest + STRIP;
    const float scale = a->scale;
    void *memory;
    float *spare = scratch(3 * TILE * width + room * TILE + 2 * room * width, &memory, &a->has_failed);
    if (!spare) return;
    float *queries = spare, *out = queries + TILE * width, *scores = spare + 3 * TILE * width;
    float *keys = scores + room * TILE, *values = keys + room * width;
    for (int64_t job = begin; job < end; job++) {
        const Sequence *s = a->sequences + job / a->shares / a->key_heads;
        const int64_t head = job / a->shares % a->key_heads, share = job % a->shares;
        if (share * TILE >= s->queries * a->group) continue;
        if (s->queries * a->group <= STRIP) {
            SIZED(attend_few)(a, s, head, scores, spare);
            continue;
        }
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
            for (int i = 0; i < tile.count; i++)
                SIZED(store_result)(a, &tile, i, out + i * width, peak[i / LANES][i % LANES], total[i / LANES][i % LANES]);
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
    float *keys = scratch(4 * by_key + 6 * by_query, &memory, &a->has_failed);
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
