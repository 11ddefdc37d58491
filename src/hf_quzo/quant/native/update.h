/* Adds a float change to int8 codes by stochastic rounding, in one sweep. layouts/ has the same rule in torch,
 * and the two give the same codes. `tally` receives the counts of changed and of clamped codes. */

BASELINE void add_rounded(int8_t *restrict codes, const float *restrict change, const float *scale,
                          const int16_t *restrict noise, float offset, int64_t rows, int64_t columns, int64_t *tally) {
    for (int64_t row = 0; row < rows; row++, codes += columns, change += columns, noise += columns) {
        const float spacing = scale[row];
        int32_t changed = 0, clamped = 0;
        for (int64_t i = 0; i < columns; i++) {
            float step = change[i] / spacing + (noise[i] * 0x1p-16f + offset);
            step = step < -256.0f ? -256.0f : step > 256.0f ? 256.0f : step;
            const int32_t whole = (int32_t)step, wanted = codes[i] + whole - (step < (float)whole);
            const int32_t kept = wanted < -128 ? -128 : wanted > 127 ? 127 : wanted;
            changed += kept != codes[i];
            clamped += kept != wanted;
            codes[i] = (int8_t)kept;
        }
        tally[0] += changed;
        tally[1] += clamped;
    }
}
