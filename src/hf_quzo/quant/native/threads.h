/* Shares work out among torch's own threads. A second pool would fight them for the cores, and OpenMP is not
 * everywhere. */

typedef void Range(int64_t begin, int64_t end, void *context);
typedef int32_t ParallelFor(int64_t begin, int64_t end, int64_t grain, Range *range, void *context);

static ParallelFor *parallel_for;

/* Takes `torch_parallel_for`. Until then, the caller's thread does all the work. */
void use_threads(ParallelFor *function) { parallel_for = function; }

typedef struct {
    Range *range;
    void *context;
    int64_t count, run, next;
} Queue;

static void take_runs(int64_t begin, int64_t end, void *context) {
    Queue *queue = context;
    while ((begin = __atomic_fetch_add(&queue->next, queue->run, __ATOMIC_RELAXED)) < queue->count) {
        end = MIN(begin + queue->run, queue->count);
        queue->range(begin, end, queue->context);
    }
}

/* Each thread takes several short runs, since a laptop's cores differ in speed. */
static void share_out(Range *range, void *context, int64_t count, int64_t threads) {
    threads = MIN(threads, count);
    if (parallel_for && threads > 1) {
        Queue queue = {range, context, count, 1 + count / (8 * threads), 0};
        parallel_for(0, threads, 1, take_runs, &queue);
    } else {
        range(0, count, context);
    }
}
