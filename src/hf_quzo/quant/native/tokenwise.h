/* A block's steps that treat each token alone, each in one sweep, and their gradients. Memory bounds them, so the
 * narrowest vectors do. kernels/tokenwise.py names the operands, which are contiguous rows of whole vectors. */

typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
    const float *x, *other, *third;
    float *out, *second_out;
    int64_t rows, width, heads, threads;
    float epsilon;
} Tokenwise;

#define FLOATS_A_THREAD 16384 /* fewer are done before another thread wakes */
#define EACH_VECTOR(count) for (int64_t i = 0; i < (count); i += LANES)
#define OWN(operand) AT(Unaligned, job.operand + row * job.width + i)
/* Defines an exported function, and opens the body that it runs on each row. */
#define FOR_EACH_ROW(name)                                                                              \
    BASELINE ALWAYS_INLINE void name##_row(const Tokenwise job, int64_t row);                           \
    BASELINE static void name##_rows(int64_t begin, int64_t end, void *context) {                       \
        const Tokenwise job = *(Tokenwise *)context;                                                    \
        for (int64_t row = begin; row < end; row++) name##_row(job, row);                               \
    }                                                                                                   \
    int name(Tokenwise *job) {                                                                          \
        share_out(name##_rows, job, job->rows, MIN(job->threads, job->rows * job->width / FLOATS_A_THREAD)); \
        return 0;                                                                                       \
    }                                                                                                   \
    BASELINE ALWAYS_INLINE void name##_row(const Tokenwise job, int64_t row)

BASELINE ALWAYS_INLINE float sum_of_lanes(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

/* `other` is the gain. The inverse of the root mean square goes to `second_out`. */
FOR_EACH_ROW(normalise) {
    Floats squares = {0};
    EACH_VECTOR(job.width) squares += OWN(x) * OWN(x);
    const float inverse = job.second_out[row] = 1.0f / __builtin_sqrtf(sum_of_lanes(squares) / job.width + job.epsilon);
    EACH_VECTOR(job.width) OWN(out) = OWN(x) * inverse * AT(Unaligned, job.other + i);
}

/* `third` is the result's gradient, and `second_out` is read. */
FOR_EACH_ROW(normalise_backward) {
    const float inverse = job.second_out[row];
    Floats along = {0};
    EACH_VECTOR(job.width) along += OWN(third) * AT(Unaligned, job.other + i) * OWN(x);
    const float share = sum_of_lanes(along) * inverse * inverse / job.width;
    EACH_VECTOR(job.width) OWN(out) = (OWN(third) * AT(Unaligned, job.other + i) - OWN(x) * share) * inverse;
}

BASELINE ALWAYS_INLINE Floats sigmoid(Floats x) {
    const Floats small = SIZED(power_of_two)((Floats)((Ints)x | INT32_MIN) * LOG2_E);
    const Ints is_negative = x < 0.0f;
    return (Floats)(((Ints)small & is_negative) | ((Ints)((Floats){0} + 1.0f) & ~is_negative)) / (1.0f + small);
}

/* SiLU(x) · other */
FOR_EACH_ROW(gate) { EACH_VECTOR(job.width) OWN(out) = OWN(x) * sigmoid(OWN(x)) * OWN(other); }

/* `third` is the result's gradient. */
FOR_EACH_ROW(gate_backward) {
    EACH_VECTOR(job.width) {
        const Floats x = OWN(x), share = sigmoid(x), passed = OWN(third) * share;
        OWN(out) = passed * OWN(other) * (1.0f + x * (1.0f - share));
        OWN(second_out) = passed * x;
    }
}

/* Each head's first half is paired with its second. `other` and `third` are the cosines and the sines of one head. */
BASELINE ALWAYS_INLINE void rotate_heads(const Tokenwise job, int64_t row, const int is_backward) {
    const int64_t size = job.width / job.heads, half = size / 2;
    const float *cosines = job.other + row * size, *sines = job.third + row * size;
    for (int64_t at = row * job.width; at < (row + 1) * job.width; at += size)
        EACH_VECTOR(half) {
            const Floats first = AT(Unaligned, job.x + at + i), second = AT(Unaligned, job.x + at + half + i);
            const Floats early = -AT(Unaligned, sines + i), late = AT(Unaligned, sines + half + i);
            AT(Unaligned, job.out + at + i) = first * AT(Unaligned, cosines + i) + second * (is_backward ? late : early);
            AT(Unaligned, job.out + at + half + i) = second * AT(Unaligned, cosines + half + i) + first * (is_backward ? early : late);
        }
}

FOR_EACH_ROW(rotate) { rotate_heads(job, row, 0); }

FOR_EACH_ROW(rotate_backward) { rotate_heads(job, row, 1); }
