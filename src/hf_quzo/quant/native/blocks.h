/* GGUF's block types, read where they lie. layouts/block_formats.py has the same formats in torch. */

enum { Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14 };
enum { IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39 };

#define HAS_BYTE_CODES(type) (type == Q8_0 || type == IQ4_NL || type == IQ4_XS) /* unpacked with 128 added */
#define HAS_HALVES(type) (type == Q2_K || type == Q3_K || type == Q6_K)

typedef uint32_t Words __attribute__((vector_size(BLOCK)));
typedef uint64_t Longs __attribute__((vector_size(BLOCK)));

/* 32 weights, each scale·code − shift with the scale and the shift of its half. Codes are unsigned. */
typedef struct {
    Words codes;
    float scale[2], shift[2];
} Unpacked;

#define INLINE BASELINE ALWAYS_INLINE
#define EACH_BYTE(value) (0x01010101u * (value))
#define BITS(bytes, from, mask) (load(bytes) >> (from) & EACH_BYTE(mask))

INLINE Words load(const uint8_t *bytes) {
    Words words;
    memcpy(&words, bytes, sizeof words);
    return words;
}

/* The low nibbles of 16 bytes, and then the high ones. */
INLINE Words nibbles(const uint8_t *bytes) {
    uint64_t halves[2];
    memcpy(halves, bytes, sizeof halves);
    const Longs twice = {halves[0], halves[1], halves[0], halves[1]};
    return (Words)(twice >> (Longs){0, 0, 4, 4}) & EACH_BYTE(15);
}

/* 16 in each byte whose bit, of these 32, is set. The product puts a word's four bits one in each byte. */
INLINE Words fifth_bits(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, 4);
    return (word >> (Words){0, 4, 8, 12, 16, 20, 24, 28} & 15) * 0x02040810u & EACH_BYTE(16);
}

INLINE Unpacked whole(Words codes, float scale, float shift) { return (Unpacked){codes, {scale, scale}, {shift, shift}}; }

/* Q4_K and Q5_K have a 6-bit scale and minimum for each eighth, in 12 bytes. */
INLINE Unpacked eighth(Words codes, const uint8_t *block, int part) {
    const uint8_t *s = block + 4 + part;
    const int scale = part < 4 ? s[0] & 63 : (s[4] & 15) | s[-4] >> 6 << 4;
    const int minimum = part < 4 ? s[4] & 63 : s[4] >> 4 | s[0] >> 6 << 4;
    return whole(codes, half_at(block) * scale, half_at(block + 2) * minimum);
}

INLINE Unpacked centred_halves(Words codes, float first, float second, int zero) {
    return (Unpacked){codes, {first, second}, {zero * first, zero * second}};
}

/* The values that these types' codes stand for, with 128 and with 12 added. */
static const uint8_t IQ4_VALUES[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
static const uint8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

INLINE Unpacked from_table(const uint8_t *table, const uint8_t *bytes, float scale, int zero) {
    Words codes = nibbles(bytes);
    look_up_bytes(table, (uint8_t *)&codes);
    return whole(codes, scale, zero * scale);
}

/* 2 to the power of `exponent` − 128. */
INLINE float power_of_two(uint32_t exponent) {
    const uint32_t bits = exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

/* Q3_K has a 6-bit scale for each sixteenth, in 12 bytes. */
INLINE float q3_k_scale(const uint8_t *block, int part) {
    const int low = block[96 + part % 8] >> part / 8 * 4 & 15;
    const int high = block[104 + part % 4] >> part / 4 * 2 & 3;
    return half_at(block + 108) * ((low | high << 4) - 32);
}

/* The `index`-th 32 weights of a matrix. */
INLINE Unpacked unpack(int64_t type, const uint8_t *data, int64_t index) {
    const int part = index % 8;
    const uint8_t *b;
    switch (type) {
    case Q8_0: b = data + 34 * index; return whole(load(b + 2) ^ EACH_BYTE(128), half_at(b), 128 * half_at(b));
    case Q4_0: b = data + 18 * index; return whole(nibbles(b + 2), half_at(b), 8 * half_at(b));
    case Q4_1: b = data + 20 * index; return whole(nibbles(b + 4), half_at(b), -half_at(b + 2));
    case Q5_0: b = data + 22 * index; return whole(nibbles(b + 6) | fifth_bits(b + 2), half_at(b), 16 * half_at(b));
    case Q5_1: b = data + 24 * index; return whole(nibbles(b + 8) | fifth_bits(b + 4), half_at(b), -half_at(b + 2));
    case Q4_K: b = data + index / 8 * 144; return eighth(BITS(b + 16 + part / 2 * 32, part % 2 * 4, 15), b, part);
    case Q5_K:
        b = data + index / 8 * 176;
        return eighth(BITS(b + 48 + part / 2 * 32, part % 2 * 4, 15) | BITS(b + 16, part, 1) << 4, b, part);
    case IQ4_NL: b = data + 18 * index; return from_table(IQ4_VALUES, b + 2, half_at(b), 128);
    case MXFP4: b = data + 17 * index; return from_table(FP4_VALUES, b + 1, power_of_two(b[0]), 12);
    case IQ4_XS: {
        b = data + index / 8 * 136;
        const int low = b[4 + part / 2] >> part % 2 * 4 & 15;
        const int high = b[2 + part / 4] >> part % 4 * 2 & 3;
        return from_table(IQ4_VALUES, b + 8 + 16 * part, half_at(b) * ((low | high << 4) - 32), 128);
    }
    case Q2_K: {
        b = data + index / 8 * 84;
        const uint8_t *s = b + 2 * part;
        const float scale = half_at(b + 80), minimum = half_at(b + 82);
        const Words codes = BITS(b + 16 + part / 4 * 32, part % 4 * 2, 3);
        return (Unpacked){codes, {scale * (s[0] & 15), scale * (s[1] & 15)}, {minimum * (s[0] >> 4), minimum * (s[1] >> 4)}};
    }
    case Q3_K: {
        b = data + index / 8 * 110;
        const Words codes = BITS(b + 32 + part / 4 * 32, part % 4 * 2, 3) | BITS(b, part, 1) << 2;
        return centred_halves(codes, q3_k_scale(b, 2 * part), q3_k_scale(b, 2 * part + 1), 4);
    }
    default: {
        b = data + index / 8 * 210;
        const Words low = BITS(b + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 15);
        const Words high = BITS(b + 128 + part / 4 * 32, part % 4 * 2, 3);
        const float first = half_at(b + 208) * (int8_t)b[192 + 2 * part];
        const float second = half_at(b + 208) * (int8_t)b[193 + 2 * part];
        return centred_halves(low | high << 4, first, second, 32);
    }
    }
}

BASELINE void dequantize(int64_t type, const uint8_t *data, int64_t count, float *restrict out) {
    for (int64_t index = 0; index < count / BLOCK; index++, out += BLOCK) {
        const Unpacked block = unpack(type, data, index);
        uint8_t codes[BLOCK];
        memcpy(codes, &block.codes, BLOCK);
        UNROLL for (int half = 0; half < 2; half++)
            for (int i = 16 * half; i < 16 * half + 16; i++) out[i] = codes[i] * block.scale[half] - block.shift[half];
    }
}
