/* The stand-in's hosts and GPUs, their memory, graph captures, and cuBLAS. */
#include <cublas_v2.h>
#include <math.h>
#include <stdio.h>
#include <sys/mman.h>

#include "common/macros.h"
#include "tests/standin/gpu.h"
#include "tests/unit/check.h"
#include "tests/unit/standin/child.h"
#include "tests/unit/standin/samples.h"

enum { MIB = 1 << 20, GPUS = 3 };

/* What a process of a host sees. */
typedef struct {
    const char *host, *visible;
    int count;
    int indices[GPUS];
    cudaUUID_t uuids[GPUS];
} view;

static void look(const void *argument)
{
    view *seen = (view *)argument;
    setenv("RUMOR_STANDIN_HOST", seen->host, 1);
    setenv("RUMOR_STANDIN_GPUS", "3", 1);
    if (seen->visible) {
        setenv("CUDA_VISIBLE_DEVICES", seen->visible, 1);
    }
    cudaError_t result = cudaGetDeviceCount(&seen->count);
    CHECK(result == (seen->count ? cudaSuccess : cudaErrorNoDevice));
    for (int i = 0; i < seen->count; i++) {
        struct cudaDeviceProp properties;
        SUCCEEDS(cudaGetDeviceProperties(&properties, i));
        SUCCEEDS(cudaSetDevice(i));
        standin_gpu gpu = standin_current_gpu();
        CHECK(strcmp(gpu.host, seen->host) == 0);
        seen->indices[i] = gpu.index;
        seen->uuids[i] = properties.uuid;
    }
    RETURNS(cudaSetDevice(seen->count), seen->count ? cudaErrorInvalidDevice : cudaErrorNoDevice);
}

static view view_of(const char *host, const char *visible)
{
    view *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(shared, MAP_FAILED);
    *shared = (view){.host = host, .visible = visible};
    in_child(look, shared, NULL);
    view seen = *shared;
    munmap(shared, sizeof *shared);
    return seen;
}

static void every_gpu_of_every_host_has_its_own_uuid(void **state)
{
    (void)state;
    const view hosts[] = {view_of("north", NULL), view_of("south", NULL)};
    for (int i = 0; i < 2 * GPUS; i++) {
        assert_int_equal(hosts[i / GPUS].count, GPUS);
        for (int j = 0; j < i; j++) {
            assert_memory_not_equal(&hosts[i / GPUS].uuids[i % GPUS],
                                    &hosts[j / GPUS].uuids[j % GPUS], sizeof(cudaUUID_t));
        }
    }
}

static void visible_devices_renumber_the_gpus(void **state)
{
    (void)state;
    const view all = view_of("north", NULL);
    const unsigned char *last = (const unsigned char *)all.uuids[2].bytes;
    char by_uuid[32];
    snprintf(by_uuid, sizeof by_uuid, "GPU-%02x%02x%02x%02x-%02x", last[0], last[1], last[2],
             last[3], last[4]);
    const struct {
        const char *visible;
        int count, indices[GPUS];
    } cases[] = {
        {"2,0", 2, {2, 0}}, {"1,3,0", 1, {1}}, {"0,-1,1", 1, {0}}, {by_uuid, 1, {2}},
        {"", 0, {0}},       {"1,1", 0, {0}},   {"none", 0, {0}},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        view seen = view_of("north", cases[i].visible);
        assert_int_equal(seen.count, cases[i].count);
        for (int j = 0; j < seen.count; j++) {
            assert_int_equal(seen.indices[j], cases[i].indices[j]);
            assert_memory_equal(&seen.uuids[j], &all.uuids[seen.indices[j]], sizeof(cudaUUID_t));
        }
    }
}

static void use_two_gpus(void)
{
    setenv("RUMOR_STANDIN_GPUS", "2", 1);
    setenv("RUMOR_STANDIN_MEMORY_MIB", "3", 1);
    SUCCEEDS(cudaSetDevice(0));
}

static void fill_memory(const void *unused)
{
    (void)unused;
    use_two_gpus();
    void *first, *more;
    size_t left, total;
    SUCCEEDS(cudaMalloc(&first, 2 * MIB));
    SUCCEEDS(cudaMemGetInfo(&left, &total));
    CHECK(left == MIB && total == 3 * MIB);
    RETURNS(cudaMalloc(&more, MIB + 1), cudaErrorMemoryAllocation);
    SUCCEEDS(cudaMalloc(&more, MIB));

    SUCCEEDS(cudaSetDevice(1));
    SUCCEEDS(cudaMalloc(&more, 3 * MIB));
    SUCCEEDS(cudaFree(first));
    RETURNS(cudaMalloc(&more, 1), cudaErrorMemoryAllocation);
    SUCCEEDS(cudaSetDevice(0));
    SUCCEEDS(cudaMalloc(&more, 2 * MIB));
}

static void each_gpu_has_its_own_memory_limit(void **state)
{
    (void)state;
    in_child(fill_memory, NULL, NULL);
}

static void cross_gpus(const void *misuse)
{
    use_two_gpus();
    cudaStream_t far_stream = new_stream();
    float *far = new_zeros(4);
    cudaEvent_t far_event;
    SUCCEEDS(cudaEventCreateWithFlags(&far_event, 0));
    cublasHandle_t far_blas;
    CHECK(cublasCreate(&far_blas) == CUBLAS_STATUS_SUCCESS);

    SUCCEEDS(cudaSetDevice(1));
    float *near = new_zeros(4);
    RETURNS(sample_copy(near, near, false, far_stream), cudaErrorInvalidResourceHandle);
    RETURNS(cudaEventRecord(far_event, new_stream()), cudaErrorInvalidResourceHandle);
    SUCCEEDS(cudaEventRecord(far_event, far_stream));
    SUCCEEDS(cudaMemcpyAsync(near, far, sizeof *near, cudaMemcpyDefault, NULL));
    if (strcmp(misuse, "kernel") == 0) {
        SUCCEEDS(sample_copy(near, far, false, NULL));
    } else if (strcmp(misuse, "fill") == 0) {
        SUCCEEDS(cudaMemsetAsync(far, 0, sizeof *far, NULL));
    } else if (strcmp(misuse, "cuBLAS") == 0) {
        cublasSetStream(far_blas, NULL);
    }
    SUCCEEDS(cudaDeviceSynchronize());
}

static void memory_streams_and_events_belong_to_one_gpu(void **state)
{
    (void)state;
    in_child(cross_gpus, "none", NULL);
    in_child(cross_gpus, "kernel", "stays within live allocations of its GPU");
    in_child(cross_gpus, "fill", "a GPU works on its own memory");
    in_child(cross_gpus, "cuBLAS", "used on its own GPU");
}

typedef struct {
    cudaStreamCaptureMode capture, bystander;
    bool clashes;
} capture_case;

static void *stand_by(void *argument)
{
    const capture_case *of = argument;
    cudaStreamCaptureMode mode = of->bystander;
    SUCCEEDS(cudaThreadExchangeStreamCaptureMode(&mode));
    CHECK(mode == cudaStreamCaptureModeGlobal);
    SUCCEEDS(cudaSetDevice(0));
    cudaStream_t stream = new_stream();
    cudaEvent_t event;
    SUCCEEDS(cudaEventCreateWithFlags(&event, 0));
    SUCCEEDS(cudaEventRecord(event, stream));
    cudaError_t wanted = of->clashes ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
    void *memory;
    RETURNS(cudaEventQuery(event), wanted);
    RETURNS(cudaEventSynchronize(event), wanted);
    RETURNS(cudaStreamQuery(stream), wanted);
    RETURNS(cudaStreamSynchronize(stream), wanted);
    RETURNS(cudaMalloc(&memory, 1), wanted);
    return NULL;
}

static void capture(const void *argument)
{
    const capture_case *of = argument;
    SUCCEEDS(cudaSetDevice(0));
    cudaStream_t stream = new_stream();
    SUCCEEDS(cudaStreamBeginCapture(stream, of->capture));
    pthread_t bystander;
    CHECK(pthread_create(&bystander, NULL, stand_by, (void *)of) == 0);
    pthread_join(bystander, NULL);
    cudaGraph_t graph;
    RETURNS(cudaStreamEndCapture(stream, &graph),
            of->clashes ? cudaErrorStreamCaptureInvalidated : cudaSuccess);
    CHECK(of->clashes ? !graph : cudaGraphDestroy(graph) == cudaSuccess);
    SUCCEEDS(cudaStreamSynchronize(stream));
}

static void a_global_capture_is_spoilt_by_a_thread_that_waits(void **state)
{
    (void)state;
    static const capture_case cases[] = {
        {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeGlobal, true},
        {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed, false},
        {cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal, false},
        {cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeGlobal, false},
    };
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        in_child(capture, &cases[i], NULL);
    }
}

static void multiply(const void *unused)
{
    (void)unused;
    SUCCEEDS(cudaSetDevice(0));
    /* By columns: a is 2 x 3, b is 3 x 1, and c is 2 x 1. */
    float values[] = {1, 2, 3, 4, 5, 6, 1, 10, 100, NAN, NAN};
    float *a = new_zeros(RUMOR_COUNT(values));
    float *b = a + 6;
    float *c = a + 9;
    SUCCEEDS(cudaMemcpyAsync(a, values, sizeof values, cudaMemcpyDefault, NULL));
    cublasHandle_t blas;
    CHECK(cublasCreate(&blas) == CUBLAS_STATUS_SUCCESS);
    const float one = 1;
    const float zero = 0;
#define PRODUCT(op_a, m, lda, ldb, beta, ldc)                                                      \
    cublasSgemm(blas, op_a, CUBLAS_OP_N, m, 1, 3, &one, a, lda, b, ldb, &(beta), c, ldc)
    CHECK(PRODUCT(CUBLAS_OP_N, 2, 2, 3, zero, 2) == CUBLAS_STATUS_SUCCESS);
    CHECK(PRODUCT(CUBLAS_OP_T, 2, 3, 3, one, 2) == CUBLAS_STATUS_SUCCESS);
    CHECK(PRODUCT(CUBLAS_OP_N, 0, 1, 3, zero, 1) == CUBLAS_STATUS_SUCCESS);
    CHECK(PRODUCT(CUBLAS_OP_N, -1, 2, 3, zero, 2) == CUBLAS_STATUS_INVALID_VALUE);
    CHECK(PRODUCT(CUBLAS_OP_T, 2, 2, 3, zero, 2) == CUBLAS_STATUS_INVALID_VALUE);
    CHECK(PRODUCT(CUBLAS_OP_N, 2, 2, 2, zero, 2) == CUBLAS_STATUS_INVALID_VALUE);
    CHECK(PRODUCT(CUBLAS_OP_N, 2, 2, 3, zero, 1) == CUBLAS_STATUS_INVALID_VALUE);
    fetch(values, c, 2);
    CHECK(values[0] == 531 + 321 && values[1] == 642 + 654);
}

static void products_are_column_major_and_checked(void **state)
{
    (void)state;
    in_child(multiply, NULL, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_gpu_of_every_host_has_its_own_uuid),
        cmocka_unit_test(visible_devices_renumber_the_gpus),
        cmocka_unit_test(each_gpu_has_its_own_memory_limit),
        cmocka_unit_test(memory_streams_and_events_belong_to_one_gpu),
        cmocka_unit_test(a_global_capture_is_spoilt_by_a_thread_that_waits),
        cmocka_unit_test(products_are_column_major_and_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
