/* A block's threads, their barriers and their shuffles; see block.h. */
#include "tests/standin/kernels/block.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/standin/gpu.h"

typedef struct {
    standin_fibre fibre;
    uint3 index;
    /* Its latest shuffle. */
    uint32_t mask;
    int line;
    unsigned from_lane;
    uint64_t given, taken;
} thread;

/* Not zero, since a kernel would take a variable that starts as zero for shared memory. */
uint3 threadIdx = {1, 1, 1}, blockIdx = {1, 1, 1}, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};
standin_turn standin_now;
char *_Atomic standin_stack;

static thread threads[STANDIN_MAX_THREADS];
static standin_fibre host;
static uint64_t phases;
static char fault[512];

static struct {
    const standin_kernel *kernel;
    unsigned size;
    bool backwards;
    uint16_t ready[STANDIN_MAX_THREADS]; /* the last runs next, so a warp goes as far as it can */
    unsigned ready_count;
    unsigned ended, at_barrier;
    int barrier_line;
    uint32_t shuffling[STANDIN_MAX_THREADS / STANDIN_WARP]; /* the lanes that wait, by warp */
} block;

void standin_fault(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char rule[sizeof fault / 2];
    vsnprintf(rule, sizeof rule, format, arguments);
    va_end(arguments);
    if (!standin_is_in_kernel()) {
        standin_break(rule);
    }
    snprintf(fault, sizeof fault, "%s (thread %u of block %u,%u,%u)", rule, standin_now.thread,
             blockIdx.x, blockIdx.y, blockIdx.z);
    /* The process ends on its own stack, which is the one that sanitizers know. */
    standin_fibre_switch(&threads[standin_now.thread].fibre, &host);
    abort();
}

/* Let the next thread run, or the host if none can. */
static void pass_turn(standin_fibre *from)
{
    standin_fibre *to = &host;
    if (block.ready_count > 0) {
        standin_now.thread = block.ready[--block.ready_count];
        thread *next = &threads[standin_now.thread];
        threadIdx = next->index;
        to = &next->fibre;
        atomic_store_explicit(&standin_stack, to->stack, memory_order_relaxed);
    }
    standin_fibre_switch(from, to);
}

static void begin_phase(void)
{
    standin_now.phase = ++phases;
    block.at_barrier = 0;
    for (unsigned i = 0; i < block.size; i++) {
        block.ready[i] = (uint16_t)(block.backwards ? i : block.size - 1 - i);
    }
    block.ready_count = block.size;
}

void standin_barrier(int line)
{
    if (block.at_barrier > 0 && line != block.barrier_line) {
        standin_fault("a block's threads meet at the same __syncthreads: lines %d and %d",
                      block.barrier_line, line);
    }
    block.barrier_line = line;
    if (++block.at_barrier == block.size) {
        begin_phase();
    }
    pass_turn(&threads[standin_now.thread].fibre);
}

unsigned standin_lane(void)
{
    return standin_now.thread % STANDIN_WARP;
}

/* False while a lane of the mask waits in another shuffle. */
static bool exchange(thread *warp, const thread *last)
{
    for (uint32_t left = last->mask; left; left &= left - 1) {
        const thread *lane = &warp[__builtin_ctz(left)];
        if (lane->mask != last->mask || lane->line != last->line) {
            return false;
        }
    }
    for (uint32_t left = last->mask; left; left &= left - 1) {
        thread *lane = &warp[__builtin_ctz(left)];
        lane->taken = warp[lane->from_lane].given;
        if (lane != last) {
            block.ready[block.ready_count++] = (uint16_t)(lane - threads);
        }
    }
    return true;
}

uint64_t standin_shuffle(uint32_t mask, uint64_t value, unsigned from_lane, int line)
{
    unsigned lane = standin_lane();
    if (from_lane >= STANDIN_WARP || !(mask >> lane & 1) || !(mask >> from_lane & 1)) {
        standin_fault("a shuffle's mask names its caller and the lane that it reads: mask %#x, "
                      "reading lane %u, line %d",
                      mask, from_lane, line);
    }
    thread *self = &threads[standin_now.thread];
    self->mask = mask;
    self->line = line;
    self->from_lane = from_lane;
    self->given = value;
    uint32_t *waiting = &block.shuffling[standin_now.thread / STANDIN_WARP];
    *waiting |= 1U << lane;
    if ((*waiting & mask) == mask && exchange(self - lane, self)) {
        *waiting &= ~mask;
    } else {
        pass_turn(&self->fibre);
    }
    return self->taken;
}

static void run_threads(void)
{
    for (;;) {
        block.kernel->thread(block.kernel->arguments);
        block.ended++;
        pass_turn(&threads[standin_now.thread].fibre);
    }
}

static void explain_standstill(void)
{
    for (unsigned i = 0; i < block.size; i++) {
        if (block.shuffling[i / STANDIN_WARP] >> i % STANDIN_WARP & 1) {
            standin_fault("every lane in a shuffle's mask takes part in it, with that mask: "
                          "mask %#x, thread %u, line %d",
                          threads[i].mask, i, threads[i].line);
        }
    }
    standin_fault("every thread of a block reaches its __syncthreads: %u of %u did, line %d",
                  block.at_barrier, block.size, block.barrier_line);
}

static uint3 index_in(uint3 size, uint64_t flat)
{
    return (uint3){flat % size.x, flat / size.x % size.y, flat / size.x / size.y};
}

static void shape_block(uint3 shape)
{
    blockDim = shape;
    block.size = (unsigned)standin_volume(shape);
    thread *next = threads;
    for (unsigned z = 0; z < shape.z; z++) {
        for (unsigned y = 0; y < shape.y; y++) {
            for (unsigned x = 0; x < shape.x; x++, next++) {
                next->index = (uint3){x, y, z};
                if (!next->fibre.stack) {
                    standin_fibre_create(&next->fibre, run_threads);
                }
            }
        }
    }
}

void standin_block_run(const standin_kernel *kernel, uint64_t index, bool backwards)
{
    gridDim = kernel->grid;
    blockIdx = index_in(kernel->grid, index);
    shape_block(kernel->block);
    block.kernel = kernel;
    block.backwards = backwards;
    block.ended = 0;
    begin_phase();
    standin_now.first_phase = standin_now.phase;

    pass_turn(&host);
    REQUIRE(!fault[0], fault);
    if (block.ended < block.size) {
        explain_standstill();
    }
}
