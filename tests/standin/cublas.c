/* The stand-in's cuBLAS: OpenBLAS, column-major, queued on a stream. */
#include <cblas.h>
#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdlib.h>

#include "common/macros.h"
#include "tests/standin/gpu.h"

struct standin_blas {
    __typeof__(cblas_sgemm) *sgemm;
    int ordinal;
    cudaStream_t stream;
};

/* As it is stored, whether or not the product transposes it. */
typedef struct {
    const float *data;
    int rows, columns, stride;
    bool transposed;
} matrix;

typedef struct {
    standin_task task;
    __typeof__(cblas_sgemm) *sgemm;
    matrix a, b, c;
    int inner;
    float alpha, beta;
} product_task;

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_SUCCESS         ? "the operation completed successfully"
           : status == CUBLAS_STATUS_INVALID_VALUE ? "an unsupported value or parameter was passed"
                                                   : "the library was not initialized";
}

/* OpenBLAS starts threads as it loads, so a process that multiplies nothing goes without it. */
cublasStatus_t cublasCreate(cublasHandle_t *handle)
{
    void *library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
    REQUIRE(library, "OpenBLAS is installed (the package libopenblas0)");
    if (standin_enter_unsafe() != cudaSuccess) {
        return CUBLAS_STATUS_NOT_INITIALIZED;
    }
    *handle = standin_alloc(sizeof **handle);
    (*handle)->sgemm = dlsym(library, "cblas_sgemm");
    (*handle)->ordinal = standin_ordinal();
    standin_leave(cudaSuccess);
    return CUBLAS_STATUS_SUCCESS;
}

static void check_handle(cublasHandle_t handle)
{
    REQUIRE(handle->ordinal == standin_ordinal(), "a cuBLAS handle is used on its own GPU");
}

/* Like the real one, it waits for the whole device. */
cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    check_handle(handle);
    free(handle);
    return cudaDeviceSynchronize() == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                  : CUBLAS_STATUS_NOT_INITIALIZED;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream)
{
    check_handle(handle);
    REQUIRE(standin_stream_ordinal(stream) == handle->ordinal, "cuBLAS gets a stream of its GPU");
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

static matrix operand(const float *data, cublasOperation_t op, int rows, int columns, int stride)
{
    return op == CUBLAS_OP_T ? (matrix){data, columns, rows, stride, true}
                             : (matrix){data, rows, columns, stride, false};
}

static bool is_valid(matrix of)
{
    return of.rows >= 0 && of.columns >= 0 && of.stride >= RUMOR_MAX(of.rows, 1);
}

static float *resolve(matrix of)
{
    if (of.rows == 0 || of.columns == 0) {
        return NULL;
    }
    size_t count = (size_t)(of.columns - 1) * (size_t)of.stride + (size_t)of.rows;
    return standin_resolve(of.data, count * sizeof(float));
}

static bool run_product(standin_task *task)
{
    const product_task *call = (product_task *)task;
    call->sgemm(CblasColMajor, call->a.transposed ? CblasTrans : CblasNoTrans,
                call->b.transposed ? CblasTrans : CblasNoTrans, call->c.rows, call->c.columns,
                call->inner, call->alpha, resolve(call->a), call->a.stride, resolve(call->b),
                call->b.stride, call->beta, resolve(call->c), call->c.stride);
    return true;
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                           int m, int n, int k, const float *alpha, const float *a, int lda,
                           const float *b, int ldb, const float *beta, float *c, int ldc)
{
    check_handle(handle);
    const product_task call = {
        .task.run = run_product,
        .sgemm = handle->sgemm,
        .a = operand(a, op_a, m, k, lda),
        .b = operand(b, op_b, k, n, ldb),
        .c = operand(c, CUBLAS_OP_N, m, n, ldc),
        .inner = k,
        .alpha = *alpha,
        .beta = *beta,
    };
    if (op_a > CUBLAS_OP_T || op_b > CUBLAS_OP_T || !is_valid(call.a) || !is_valid(call.b) ||
        !is_valid(call.c)) {
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (m > 0 && n > 0) {
        product_task *queued = standin_alloc(sizeof *queued);
        *queued = call;
        standin_enter();
        standin_enqueue(handle->stream, &queued->task);
        standin_leave(cudaSuccess);
    }
    return CUBLAS_STATUS_SUCCESS;
}
