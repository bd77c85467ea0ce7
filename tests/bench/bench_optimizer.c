/* Times AdamW with the overlapped mix and snapshot, beside a copy, for bench_optimizer.py.
 *
 *     bench_optimizer DEVICE THREADS SIZE...
 *
 * It prints median seconds as JSON, or exits with 3 if there is no such device. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/arena.h"
#include "common/macros.h"
#include "tests/bench/device_memory.h"
#include "worker/backend/cpu/optim_pool.h"
#include "worker/optim/engine.h"

enum { REPEATS = 5, SLICES_PER_THREAD = 2 };

typedef struct {
    rumor_device device;
    uint32_t threads;
    uint32_t count;
    uint64_t *sizes;
    rumor_tensor *tensors;
    void **gradients[2]; /* bound in turns, so that every step has new addresses */
    void *inbox;
    void *outbox;
    size_t flat_bytes;
    rumor_optimizer *optimizer;
    rumor_pool *pool;
    atomic_uint next_slice;
    uint32_t turn;
} bench;

static rumor_arena arena;

static void make_tensors(bench *b, char **sizes)
{
    b->sizes = RUMOR_NEW(&arena, uint64_t, b->count);
    b->tensors = RUMOR_NEW(&arena, rumor_tensor, b->count);
    b->gradients[0] = RUMOR_NEW(&arena, void *, b->count);
    b->gradients[1] = RUMOR_NEW(&arena, void *, b->count);
    for (uint32_t i = 0; i < b->count; i++) {
        b->sizes[i] = strtoull(sizes[i], NULL, 10);
        b->tensors[i] = (rumor_tensor){.size = sizeof *b->tensors,
                                       .name = rumor_arena_printf(&arena, "%u", i),
                                       .data = random_floats(&b->device, b->sizes[i]),
                                       .shape = &b->sizes[i],
                                       .dims = 1};
        b->gradients[0][i] = b->gradients[1][i] = random_floats(&b->device, b->sizes[i]);
    }
    b->gradients[1][b->count - 1] = random_floats(&b->device, b->sizes[b->count - 1]);
}

static void use_optimizer(bench *b, const char *description, bool untouched)
{
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = b->count,
                                       .tensors = b->tensors,
                                       .description = description,
                                       .device = b->device.name,
                                       .threads = b->threads,
                                       .weights_untouched = untouched};
    rumor_optimizer_destroy(b->optimizer);
    must(rumor_optimizer_create(&options, &b->optimizer, &error));
}

static void step(bench *b)
{
    rumor_update update = {.lr_scale = 1, .delta_scale = 1};
    rumor_mix mix = {.outbox = b->outbox,
                     .mixes = true,
                     .snapshots = true,
                     .snapshot_is_current = rumor_engine_describe(b->optimizer)->weights_untouched,
                     .keep = 1,
                     .inbox_count = 1,
                     .inboxes = (const void *[]){b->inbox},
                     .shares = (const float[]){0.5F}};
    must(rumor_optimizer_bind(b->optimizer, NULL, b->gradients[b->turn++ % 2], &error));
    must(rumor_engine_measure(b->optimizer, &update, NULL, &error));
    must(rumor_engine_apply(b->optimizer, &update, &mix, 1, NULL, &error));
}

static void copy_slices(void *context)
{
    bench *b = context;
    uint32_t slices = b->threads * SLICES_PER_THREAD;
    size_t bytes = b->flat_bytes / slices;
    for (uint32_t i = 0; (i = b->next_slice++) < slices;) {
        memcpy((char *)b->outbox + i * bytes, (char *)b->inbox + i * bytes, bytes);
    }
}

static void copy(bench *b)
{
    if (b->device.is_host) {
        b->next_slice = 0;
        rumor_pool_run(b->pool, copy_slices, b);
    } else {
        must(b->device.ops->copy(&b->device, b->outbox, b->inbox, b->flat_bytes, NULL, &error));
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int by_value(const void *left, const void *right)
{
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

/* A GPU gets a queue of calls, as in training, so that launching hides behind running. */
static double median_seconds(bench *b, void (*work)(bench *))
{
    int calls = b->device.is_host ? 1 : 20;
    double times[1 + REPEATS];
    for (int i = 0; i <= REPEATS; i++) {
        double start = now();
        for (int call = 0; call < calls; call++) {
            work(b);
        }
        must(b->device.ops->synchronize(&b->device, NULL, &error));
        times[i] = (now() - start) / calls;
    }
    qsort(times + 1, REPEATS, sizeof *times, by_value);
    return times[1 + REPEATS / 2];
}

int main(int argc, char **argv)
{
    static bench b;
    if (argc < 4) {
        fprintf(stderr, "usage: bench_optimizer DEVICE THREADS SIZE...\n");
        return 2;
    }
    if (rumor_device_open(argv[1], &b.device, &error) != RUMOR_OK) {
        fprintf(stderr, "%s\n", error.message);
        return NO_DEVICE;
    }
    b.threads = (uint32_t)RUMOR_MAX(strtoul(argv[2], NULL, 10), 1);
    b.count = (uint32_t)argc - 3;
    b.pool = rumor_pool_create(b.threads - 1);
    make_tensors(&b, argv + 3);

    use_optimizer(&b, "{}", true);
    const rumor_engine_layout *layout = rumor_engine_describe(b.optimizer);
    b.flat_bytes = layout->flat_count * sizeof(float);
    b.inbox = random_floats(&b.device, layout->flat_count);
    b.outbox = random_floats(&b.device, layout->flat_count);
    printf("{\"copy\": %g", median_seconds(&b, copy));
    printf(", \"plain\": %g", median_seconds(&b, step));
    use_optimizer(&b, "{\"clipNorm\": 1}", true);
    printf(", \"clipped\": %g", median_seconds(&b, step));
    use_optimizer(&b, "{}", false);
    printf(", \"editable\": %g}\n", median_seconds(&b, step));
    rumor_optimizer_destroy(b.optimizer);
    rumor_pool_destroy(b.pool);
    return 0;
}
