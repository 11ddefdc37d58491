/* GGUF's IQ2 and IQ3 types, in which a run of weights is one entry of a codebook, with a sign for each weight. They are
 * only read. The caller passes the codebook, whose entries have eight magnitudes in IQ2 and four in IQ3. */

enum { IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ3_S = 21, IQ2_S = 22 };

/* Eight weights: where the magnitudes of each four lie in the codebook, a bit for each sign, and the scale. */
typedef struct {
    int first, second, signs;
    float scale;
} Run;

BASELINE ALWAYS_INLINE uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return word;
}

/* Where seven signs are stored, the eighth makes the count of negative weights even. */
BASELINE ALWAYS_INLINE int eight_signs(uint32_t seven) { return (seven & 127) | __builtin_parity(seven & 127) << 7; }

BASELINE ALWAYS_INLINE Run of_one_entry(int entry, int signs, float scale) { return (Run){8 * entry, 8 * entry + 4, signs, scale}; }

/* The `run`-th eight of a block's 256 weights. */
BASELINE ALWAYS_INLINE Run read_run(int64_t type, const uint8_t *block, int run) {
    const float d = half_at(block);
    const uint8_t *b = block + 2;
    const int part = run / 4, within = run % 4;
    switch (type) {
    case IQ2_XXS: {
        const uint32_t word = word_at(b + 8 * part + 4);
        return of_one_entry(b[8 * part + within], eight_signs(word >> 7 * within), d * (0.5f + (word >> 28)) * 0.25f);
    }
    case IQ2_XS: {
        const int word = b[2 * run] | b[2 * run + 1] << 8;
        return of_one_entry(word & 511, eight_signs(word >> 9), d * (0.5f + (b[64 + part] >> within / 2 * 4 & 15)) * 0.25f);
    }
    case IQ2_S: {
        const int entry = b[run] | (b[64 + part] >> 2 * within & 3) << 8;
        return of_one_entry(entry, b[32 + run], d * (0.5f + (b[72 + part] >> within / 2 * 4 & 15)) * 0.25f);
    }
    case IQ3_XXS: {
        const uint32_t word = word_at(b + 64 + 4 * part);
        return (Run){4 * b[2 * run], 4 * b[2 * run + 1], eight_signs(word >> 7 * within), d * (0.5f + (word >> 28)) * 0.5f};
    }
    default: {
        const int high = b[64 + part] >> 2 * within;
        const int first = b[2 * run] | (high & 1) << 8, second = b[2 * run + 1] | (high & 2) << 7;
        return (Run){4 * first, 4 * second, b[72 + run], d * (1 + 2 * (b[104 + part / 2] >> part % 2 * 4 & 15))};
    }
    }
}

BASELINE void dequantize_by_codebook(int64_t type, const uint8_t *data, int64_t blocks, int64_t block_size,
                                     const float *codebook, float *restrict out) {
    typedef float Four __attribute__((vector_size(16), aligned(4)));
    typedef uint32_t FourWords __attribute__((vector_size(16)));
    for (; blocks--; data += block_size)
        for (int index = 0; index < 32; index++, out += 8) {
            const Run run = read_run(type, data, index);
            UNROLL for (int half = 0; half < 2; half++) {
                const Four values = *(const Four *)(codebook + (half ? run.second : run.first)) * run.scale;
                const FourWords signs = ((FourWords){0} + (run.signs >> 4 * half)) >> (FourWords){0, 1, 2, 3} << 31;
                *(Four *)(out + 4 * half) = (Four)((FourWords)values ^ signs);
            }
        }
}
