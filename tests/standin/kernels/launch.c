/* A kernel's launch: a task on a stream, which runs the grid's blocks one after another. */
#include <stdalign.h>
#include <string.h>

#include "tests/standin/gpu.h"
#include "tests/standin/kernels/access.h"
#include "tests/standin/kernels/block.h"

enum { MAX_GRID_YZ = 65535, MAX_BLOCK_Z = 64 };

typedef struct {
    standin_task task;
    standin_kernel kernel;
    alignas(max_align_t) char arguments[];
} kernel_task;

static bool run_kernel(standin_task *task)
{
    /* A result that depends on the order of threads or blocks then differs between launches. */
    static bool backwards;
    backwards = !backwards;

    const standin_kernel *kernel = &((kernel_task *)task)->kernel;
    uint64_t blocks = standin_volume(kernel->grid);
    standin_expose(true);
    standin_access_begin_kernel(kernel);
    for (uint64_t i = 0; i < blocks; i++) {
        standin_block_run(kernel, backwards ? blocks - 1 - i : i, backwards);
    }
    return true;
}

static bool is_within(uint3 size, unsigned x, unsigned y, unsigned z)
{
    return size.x - 1 < x && size.y - 1 < y && size.z - 1 < z;
}

cudaError_t standin_launch(const standin_kernel *kernel, cudaStream_t stream)
{
    standin_enter();
    if (!is_within(kernel->grid, INT32_MAX, MAX_GRID_YZ, MAX_GRID_YZ) ||
        !is_within(kernel->block, STANDIN_MAX_THREADS, STANDIN_MAX_THREADS, MAX_BLOCK_Z) ||
        standin_volume(kernel->block) > STANDIN_MAX_THREADS) {
        return standin_leave(cudaErrorInvalidConfiguration);
    }
    if (standin_stream_ordinal(stream) != standin_ordinal()) {
        return standin_leave(cudaErrorInvalidResourceHandle);
    }
    kernel_task *queued = standin_alloc(sizeof *queued + kernel->argument_bytes);
    queued->task.run = run_kernel;
    queued->kernel = *kernel;
    queued->kernel.arguments = memcpy(queued->arguments, kernel->arguments, kernel->argument_bytes);
    standin_enqueue(stream, &queued->task);
    return standin_leave(cudaSuccess);
}
