/* The optimizer's kernels on the stand-in: the CPU's, queued on a stream. */
#include "worker/backend/cuda/optim.h"

#include <string.h>

#include "tests/standin/gpu.h"
#include "worker/backend/cpu/optim.h"

static const rumor_optim_kernels *const cpu = &rumor_cpu_optim_kernels;

typedef struct {
    standin_task task;
    void *state;
    const char *(*kernel)(void *state, const rumor_pass *pass, void *stream); /* NULL: `sum` */
    rumor_pass pass;
    uint32_t first, count;
} kernel_task;

static bool run_kernel(standin_task *task)
{
    const kernel_task *call = (kernel_task *)task;
    standin_expose(true);
    if (call->kernel) {
        call->kernel(call->state, &call->pass, NULL);
    } else {
        cpu->sum(call->state, &call->pass.tables, call->first, call->count, NULL);
    }
    standin_expose(false);
    return true;
}

static const char *queue(void *stream, standin_task *task)
{
    standin_enter();
    standin_enqueue(stream, task);
    standin_leave(cudaSuccess);
    return NULL;
}

static const char *launch(void *stream, const kernel_task *call)
{
    kernel_task *queued = standin_alloc(sizeof *queued);
    *queued = *call;
    queued->task.run = run_kernel;
    return queue(stream, &queued->task);
}

static const char *open_kernels(int ordinal, uint32_t threads, uint32_t chunk_count,
                                rumor_kernel_context *context)
{
    (void)threads;
    return cpu->open(ordinal, 1, chunk_count, context);
}

static void close_kernels(rumor_kernel_context *context)
{
    cudaDeviceSynchronize();
    cpu->close(context);
}

typedef struct {
    standin_task task;
    void *to;
    size_t bytes;
    char words[];
} upload_task;

static bool run_upload(standin_task *task)
{
    const upload_task *call = (upload_task *)task;
    memcpy(standin_resolve(call->to, call->bytes), call->words, call->bytes);
    return true;
}

static const char *upload(void *state, void *to, const void *from, size_t bytes, void *stream)
{
    (void)state;
    if (bytes == 0) {
        return NULL;
    }
    upload_task *queued = standin_alloc(sizeof *queued + bytes);
    *queued = (upload_task){{.run = run_upload}, to, bytes};
    memcpy(queued->words, from, bytes);
    return queue(stream, &queued->task);
}

static const char *prepare(void *state, const rumor_pass *pass, void *stream)
{
    return launch(stream, &(kernel_task){.state = state, .kernel = cpu->prepare, .pass = *pass});
}

static const char *sweep(void *state, const rumor_pass *pass, void *stream)
{
    return launch(stream, &(kernel_task){.state = state, .kernel = cpu->sweep, .pass = *pass});
}

static const char *sum(void *state, const rumor_tables *tables, uint32_t first, uint32_t count,
                       void *stream)
{
    const kernel_task call = {
        .state = state, .pass.tables = *tables, .first = first, .count = count};
    return launch(stream, &call);
}

static const char *finish(void *state, const rumor_pass *pass, void *stream)
{
    return launch(stream, &(kernel_task){.state = state, .kernel = cpu->finish, .pass = *pass});
}

const rumor_optim_kernels rumor_cuda_optim_kernels = {
    .open = open_kernels,
    .close = close_kernels,
    .upload = upload,
    .prepare = prepare,
    .sweep = sweep,
    .sum = sum,
    .finish = finish,
};
