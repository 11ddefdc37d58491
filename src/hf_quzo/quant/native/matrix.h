/* Weights as they are stored, and both sides of a product as they are multiplied. */

#define BLOCK 32 /* activations that share a scale */
#define QUADS (BLOCK / 4)
#define WIDTH 32  /* outputs of a panel */
#define PANELS 16 /* unpacked at once, to stay in the first-level cache */

#if SIGNED_CODES
typedef int8_t Code;
#define BYTE_ZERO 0
#else
typedef uint8_t Code;
#define BYTE_ZERO 128
#endif

typedef struct {
    const uint8_t *codes;
    const float *scale, *shift; /* quanto's, one per group; shift is NULL for int8 */
    int64_t n, k, bits, group;
    int64_t type; /* one of GGUF's, whose blocks hold their own scales, or 0 */
} Matrix;

/* A weight is scale·(code − zero) or, where SHIFTED, scale·code + minimum. With HALVES, each half of a block has its
 * own scale and minimum. Codes have up to 5 bits, or 6 with HALVES, unless they are BYTES. */
enum { CENTRED = 0, SHIFTED = 1, HALVES = 2, BYTES = 4 };

typedef struct {
    int mode, zero;
    int size, parts; /* the bytes of one of GGUF's blocks, and how many of our blocks it holds */
} Format;

#define GGUF_TYPES(X)                       \
    X(Q4_0, 2, CENTRED, 8, 18, 1)           \
    X(Q4_1, 3, SHIFTED, 0, 20, 1)           \
    X(Q5_0, 6, CENTRED, 16, 22, 1)          \
    X(Q5_1, 7, SHIFTED, 0, 24, 1)           \
    X(Q8_0, 8, BYTES, BYTE_ZERO, 34, 1)     \
    X(Q2_K, 10, SHIFTED | HALVES, 0, 84, 8) \
    X(Q3_K, 11, HALVES, 4, 110, 8)          \
    X(Q4_K, 12, SHIFTED, 0, 144, 8)         \
    X(Q5_K, 13, SHIFTED, 0, 176, 8)         \
    X(Q6_K, 14, HALVES, 32, 210, 8)         \
    X(IQ4_NL, 20, BYTES, BYTE_ZERO, 18, 1)  \
    X(IQ4_XS, 23, BYTES, BYTE_ZERO, 136, 8) \
    X(MXFP4, 39, CENTRED, 12, 17, 1)
#define AS_NUMBER(name, number, ...) name = number,
#define AS_FORMAT(name, number, ...) [name] = {__VA_ARGS__},
enum { GGUF_TYPES(AS_NUMBER) };
static const Format FORMATS[] = {GGUF_TYPES(AS_FORMAT)};
static const Format INT8_FORMAT = {BYTES, BYTE_ZERO, 0, 0}, PACKED_FORMAT = {SHIFTED, 0, 0, 0};

static inline Format format_of(const Matrix *w) {
    if (w->type) return FORMATS[w->type];
    return w->bits == 8 ? INT8_FORMAT : PACKED_FORMAT;
}

/* The values that these types' codes stand for, the second with 12 added. */
static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* One block of weights for each of WIDTH outputs. A word holds four consecutive codes of one output. */
typedef struct __attribute__((aligned(64))) {
    uint32_t codes[QUADS][WIDTH];
    float scale[2][WIDTH], minimum[2][WIDTH]; /* for each half, or the first for both */
} Panel;

/* Fills `count` panels, with the blocks from `first` on of the outputs from `output` on. */
typedef void Unpack(const Matrix *w, int64_t output, int64_t first, int64_t count, Panel *panels);

/* One block of activations. */
typedef struct {
    int32_t quads[QUADS];
    float scale;
    union {
        int32_t offset; /* what the weights' zero adds to the integer sum */
        float total;    /* of the rounded values, which meets the weights' minimum */
    } terms[2];         /* for each half, or the first for both */
} Rounded;

/* `first` and `second` are the sums of the levels in each half. */
static inline void describe_block(Rounded *block, Format format, float peak, int32_t first, int32_t second) {
    const int32_t sums[2] = {format.mode & HALVES ? first : first + second, second};
    block->scale = peak / 127.0f;
    for (int half = 0; half < 2; half++) {
        if (format.mode & SHIFTED) block->terms[half].total = sums[half] * block->scale;
        else block->terms[half].offset = -format.zero * sums[half];
    }
}

/* Adds the products of `count` panels with `height` rows to `sums`. `rows` is [block][row of a whole tile]. */
typedef void Multiply(int mode, const Panel *panels, int64_t count, const Rounded *rows, int height, float sums[][WIDTH]);

/* panels.h and tiles.h are included once for each width of vector, whose number of LANES ends these names. */
#define PASTED(name, lanes) name##_##lanes
#define WITH_LANES(name, lanes) PASTED(name, lanes)
#define SIZED(name) WITH_LANES(name, LANES)
#define Words SIZED(Words)
#define Ints SIZED(Ints)
#define Shorts SIZED(Shorts)
#define Floats SIZED(Floats)
#define AS_FLOATS(integers) __builtin_convertvector((Ints)(integers), Floats)
#define AT(Type, array) (*(Type *)(array))
