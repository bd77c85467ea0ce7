/* Times each codec on each wire, and a copy just before it, for bench_codecs.py.
 *
 *     bench_codecs DEVICE VALUES REPEATS
 *
 * Each line has a codec, a wire, the bytes that it moves for a value, its seconds and the copy's,
 * with tabs between. It exits with 3 if there is no such device. */
#include <string.h>
#include <time.h>

#include "tests/bench/device_memory.h"
#include "worker/codec/codec.h"

enum { TERMS = 4 };

static rumor_device device;
static rumor_optimizer *optimizer;
static rumor_coding coding;
static float *floats;
static float *residual;
static void *boxes[TERMS + 1]; /* the last is written, and the others are read */

static void copy(void)
{
    must(device.ops->copy(&device, boxes[TERMS], floats, coding.count * sizeof *floats, NULL,
                          &error));
}

static void pack_randomly(void)
{
    must(rumor_codec_pack(&device, &coding, floats, boxes[TERMS], NULL, &error));
}

static void pack_with_residual(void)
{
    rumor_coding nearest = {.wire = coding.wire, .count = coding.count, .residual = residual};
    must(rumor_codec_pack(&device, &nearest, floats, boxes[TERMS], NULL, &error));
}

static void unpack(void)
{
    must(rumor_codec_unpack(&device, &coding, boxes[0], boxes[TERMS], NULL, &error));
}

static void sum(void)
{
    const float weights[TERMS] = {0.25F, 0.25F, 0.25F, 0.25F};
    rumor_terms terms = {NULL, TERMS, (const void *const *)boxes, weights};
    must(rumor_codec_pack_sum(&device, &coding, &terms, boxes[TERMS], NULL, &error));
}

static void gather(void)
{
    must(rumor_engine_gather_box(optimizer, NULL, false, coding.wire, coding.rounding, boxes[TERMS],
                                 NULL, &error));
}

static void encode_change(void)
{
    must(rumor_engine_encode_change(optimizer, NULL, coding.wire, (rumor_rounding){0}, boxes[TERMS],
                                    NULL, &error));
}

static void apply_change(void)
{
    rumor_mean_change change = {coding.wire, boxes[0], boxes[1], {true, 0.5, 0.5, 0}, false};
    must(rumor_engine_apply_change(optimizer, NULL, &change, NULL, &error));
}

static void gossip(void)
{
    rumor_update update = {.lr_scale = 1, .delta_scale = 1};
    rumor_decoding room;
    rumor_mix mix = rumor_codec_begin(coding.wire, NULL, boxes[1]);
    rumor_codec_decode(&mix, &room, boxes[0], 0.5F);
    rumor_codec_encode(&mix);
    mix.rounding = coding.rounding;
    must(rumor_engine_measure(optimizer, &update, NULL, &error));
    must(rumor_engine_apply(optimizer, &update, &mix, 1, NULL, &error));
}

/* With how many floats and how many values of the wire each reads or writes, for a value. */
static const struct {
    const char *name;
    void (*run)(void);
    int floats;
    int wired;
} codecs[] = {
    {"encode at random", pack_randomly, 1, 1},
    {"encode with a residual", pack_with_residual, 3, 1},
    {"decode", unpack, 1, 1},
    {"sum 4 boxes and encode", sum, 0, TERMS + 1},
    {"gather and encode gradients", gather, 1, 1},
    {"encode a change", encode_change, 2, 1},
    {"apply a mean change", apply_change, 6, 2},
    {"AdamW, mix and snapshot", gossip, 7, 3},
};

/* The CPU works on this thread alone, and its time is not counted while others run. */
static double now(void)
{
    must(device.ops->synchronize(&device, NULL, &error));
    struct timespec time;
    clock_gettime(device.is_host ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* A GPU gets a queue of calls, so that launching hides behind running. */
static double seconds(void (*work)(void))
{
    int calls = device.is_host ? 1 : 20;
    double start = now();
    for (int call = 0; call < calls; call++) {
        work();
    }
    return (now() - start) / calls;
}

static void make_optimizer(void)
{
    uint64_t count = coding.count;
    rumor_tensor tensor = {.size = sizeof tensor,
                           .name = "weights",
                           .data = random_floats(&device, count),
                           .shape = &count,
                           .dims = 1};
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensor_count = 1,
                                       .tensors = &tensor,
                                       .description = "{}",
                                       .device = device.name,
                                       .threads = 1};
    must(rumor_optimizer_create(&options, &optimizer, &error));
    must(rumor_optimizer_bind(optimizer, NULL, (void *[]){floats}, &error));
    must(rumor_engine_add_outer(optimizer, &error));
}

static void time_wire(const rumor_wire *wire, long repeats)
{
    coding.wire = wire;
    for (size_t i = 0; i < TERMS; i++) {
        must(rumor_codec_pack(&device, &coding, floats, boxes[i], NULL, &error));
    }
    for (size_t i = 0; i < RUMOR_COUNT(codecs); i++) {
        double bytes = 4 * codecs[i].floats + rumor_wire_value_bytes(wire) * codecs[i].wired;
        if (codecs[i].run == gossip && wire->code_bits == 4) {
            continue; /* weights need 8 bits at least */
        }
        codecs[i].run();
        for (long repeat = 0; repeat < repeats; repeat++) {
            double copying = seconds(copy);
            printf("%s\t%s\t%g\t%g\t%g\n", codecs[i].name, wire->name, bytes,
                   seconds(codecs[i].run), copying);
        }
    }
}

int main(int argc, char **argv)
{
    if (argc != 4) {
        fprintf(stderr, "usage: bench_codecs DEVICE VALUES REPEATS\n");
        return 2;
    }
    if (rumor_device_open(argv[1], &device, &error) != RUMOR_OK) {
        fprintf(stderr, "%s\n", error.message);
        return NO_DEVICE;
    }
    coding.count = strtoull(argv[2], NULL, 10) / RUMOR_BLOCK * RUMOR_BLOCK;
    coding.rounding = rumor_codec_random(NULL, 0);
    floats = random_floats(&device, coding.count);
    residual = random_floats(&device, coding.count);
    for (size_t i = 0; i <= TERMS; i++) {
        boxes[i] = random_floats(&device, coding.count);
    }
    make_optimizer();
    for (size_t i = 0; i < rumor_wire_count; i++) {
        time_wire(&rumor_wires[i], strtol(argv[3], NULL, 10));
    }
    rumor_optimizer_destroy(optimizer);
    return 0;
}
