/* What attention.h works on: tokens that lie in one row, and the sequences that they make up. */

#define KEYS_AT_ONCE 64
#define WIDEST_TILE 32
#define LOG2_E 1.44269504f

/* A vector for each token and head. */
typedef struct {
    float *data;
    int64_t token_step, head_step;
} Heads;

/* Its tokens are `length` entries of `tokens`, from `start` on. The last of them ask, with consecutive queries. */
typedef struct {
    int64_t start, length, first_query, queries;
} Sequence;

typedef struct {
    Heads query, key, value, out;
    Heads normalisers; /* the highest score, and the inverse of the weights' sum */
    Heads d_out, d_query, d_key, d_value;
    const Sequence *sequences;
    const int64_t *tokens;
    int64_t count, longest;
    int64_t key_heads, group, size; /* `group` heads of queries share one of keys; `size` is a multiple of 4 */
    int64_t window;                 /* a query sees so many keys up to its own, or with 0 the whole sequence */
    int64_t halved;                 /* whether keys and values are in half precision; their steps still count floats */
    int64_t threads;
    float scale;
    int64_t shares, has_failed; /* the kernel's own */
} Attention;

/* Queries of one sequence that share a head of keys, in the order of their tokens. Spare lanes see nothing. */
typedef struct __attribute__((aligned(64))) {
    int32_t first_seen[WIDEST_TILE], last_seen[WIDEST_TILE];
    int32_t token[WIDEST_TILE], head[WIDEST_TILE];
    int count;
} Tile;

static inline float *of_query(const Heads *heads, const Tile *tile, int lane) {
    return heads->data + tile->token[lane] * heads->token_step + tile->head[lane] * heads->head_step;
}

static inline float *of_key(const Attention *a, const Heads *heads, const Sequence *s, int64_t place, int64_t head) {
    return heads->data + a->tokens[s->start + place] * heads->token_step + head * heads->head_step;
}

BASELINE static inline int is_zero(const float *values, int64_t size) {
    if (values[0] != 0) return 0;
    int any = 0;
    for (int64_t i = 0; i < size; i++) any |= values[i] != 0;
    return !any;
}

/* Takes the queries from the `next`-th on, but for any whose gradient is 0. Returns how many it found. */
BASELINE static int fill_tile(Tile *tile, const Attention *a, const Sequence *s, int64_t head, int64_t *next, int lanes) {
    int count = 0;
    for (; count < lanes && *next < s->queries * a->group; ++*next) {
        const int32_t query = (int32_t)*next / (int32_t)a->group, place = s->length - s->queries + query;
        tile->token[count] = s->first_query + query;
        tile->head[count] = (head - query) * a->group + *next;
        tile->first_seen[count] = a->window && place >= a->window ? place - a->window + 1 : 0;
        tile->last_seen[count] = a->window ? place : s->length - 1;
        count += !a->d_out.data || !is_zero(of_query(&a->d_out, tile, count), a->size);
    }
    for (int lane = count; lane < lanes; lane++) tile->first_seen[lane] = tile->last_seen[lane] = -1;
    return tile->count = count;
}
