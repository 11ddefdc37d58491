/* GGUF's block types, read where they lie. layouts/blocks.py has the same formats in torch. */

enum { Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14 };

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
    default: {
        b = data + index / 8 * 210;
        const Words low = BITS(b + part / 4 * 64 + part % 2 * 32, part % 4 / 2 * 4, 15);
        const Words high = BITS(b + 128 + part / 4 * 32, part % 4 * 2, 3);
        const float first = half_at(b + 208) * (int8_t)b[192 + 2 * part];
        const float second = half_at(b + 208) * (int8_t)b[193 + 2 * part];
        return (Unpacked){low | high << 4, {first, second}, {32 * first, 32 * second}};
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
