/* Rounds one row of activations to int8, block by block, into the layout that product.h reads.
 * matmul.py's round_activations is the same rule in torch. */

#define FOLD(op, v)                                \
    v = op(v, _mm256_permute2x128_si256(v, v, 1)); \
    v = op(v, _mm256_shuffle_epi32(v, 0x4E));      \
    v = op(v, _mm256_shuffle_epi32(v, 0xB1))
/* Compared as integers, a NaN is the largest magnitude, so it reaches the output through the scale. */
#define MAGNITUDE(v) ((__m256i)(v) & _mm256_set1_epi32(INT32_MAX))

TARGET("avx2,fma") static void round_row(const float *x, int64_t blocks, int8_t *out, BlockInfo *info) {
    for (; blocks--; x += BLOCK, info += MR, out += MR * BLOCK) {
        __m256i top = _mm256_setzero_si256(), q[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const __m256 values = _mm256_loadu_ps(x + 8 * i), pairs = values + _mm256_permute_ps(values, 0xB1);
            top = _mm256_max_epi32(top, _mm256_max_epi32(MAGNITUDE(values), MAGNITUDE(pairs)));
        }
        FOLD(_mm256_max_epi32, top);
        const float peak = _mm256_cvtss_f32((__m256)top), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
        UNROLL for (int i = 0; i < 4; i++) q[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(x + 8 * i) * inverse);
        const __m256i low = _mm256_packs_epi32(q[0], q[1]), high = _mm256_packs_epi32(q[2], q[3]);
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((__m256i *)out, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
        __m256i sum = _mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1));
        FOLD(_mm256_add_epi32, sum);
        __m256i half_sum = _mm256_madd_epi16(low, _mm256_set1_epi16(1));
        FOLD(_mm256_add_epi32, half_sum);
        info->scale = peak / 127.0f;
        info->half_sum = _mm256_cvtsi256_si32(half_sum) * info->scale;
        info->sum = _mm256_cvtsi256_si32(sum) * info->scale;
        info->offset = -128 * _mm256_cvtsi256_si32(sum);
    }
}
