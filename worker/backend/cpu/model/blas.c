/* OpenBLAS reads its settings from the environment as it loads, which for a linked library is
 * before any of our code runs. So it is loaded by hand, and a worker on a GPU never loads it. */
#include "worker/backend/cpu/model/blas.h"

#include <cblas.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

enum { THIN_ROWS = 64, THIN_INNER = 384, SLICE_COLUMNS = 16, SLICE_INNER = 960 };

static struct {
    __typeof__(cblas_sgemm) *sgemm;
    void (*set_threads)(int threads);
    char *(*core_name)(void);
    bool prefers_slices;
    rumor_error failure;
} blas;

/* Before main, because setenv is safe only with one thread. What the user has set stays. */
__attribute__((constructor)) static void configure(void)
{
    /* It would start a thread for every core, in every worker of the machine. */
    setenv("OPENBLAS_NUM_THREADS", "1", 0);
    /* An idle thread sleeps after 2^18 cycles, which bridges two products in a row. */
    setenv("OPENBLAS_THREAD_TIMEOUT", "18", 0);
#ifdef __x86_64__
    /* It goes by model numbers, and gives a CPU that is newer than itself SSE3 code. */
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
        setenv("OPENBLAS_CORETYPE", "SkylakeX", 0);
    } else if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        setenv("OPENBLAS_CORETYPE", "Haswell", 0);
    }
#endif
}

static void load(void)
{
    void *library = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL);
    if (library) {
        blas.sgemm = dlsym(library, "cblas_sgemm");
        blas.set_threads = dlsym(library, "openblas_set_num_threads");
        blas.core_name = dlsym(library, "openblas_get_corename");
    }
    if (!blas.sgemm || !blas.set_threads || !blas.core_name) {
        rumor_error_set(&blas.failure, RUMOR_DEVICE,
                        "cannot load OpenBLAS (the package libopenblas0): %s", dlerror());
    }
}

rumor_status rumor_blas_open(uint32_t threads, rumor_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (blas.failure.code != RUMOR_OK) {
        return rumor_fail(err, RUMOR_DEVICE, "%s", blas.failure.message);
    }
    blas.set_threads((int)threads);
    blas.prefers_slices = threads == 1 && strcmp(blas.core_name(), "SkylakeX") == 0;
    return RUMOR_OK;
}

static bool is_thin(const rumor_product *product)
{
    return blas.prefers_slices && !product->a_transposed && product->b_transposed &&
           product->rows <= THIN_ROWS && product->inner >= THIN_INNER;
}

/* For a few rows, rearranging the weights costs OpenBLAS as much as multiplying by them. Its
 * AVX-512 code spares that in products of up to 1,200 results and a million terms. */
static void multiply_in_slices(const rumor_product *product, rumor_gradient_out out)
{
    int columns = (int)product->columns;
    int inner = (int)product->inner;
    int parts = (inner - 1) / SLICE_INNER + 1;
    int width = (inner - 1) / parts + 1;
    for (size_t column = 0; column < product->columns; column += SLICE_COLUMNS) {
        const float *weights = product->b + column * product->inner;
        for (size_t first = 0; first < product->inner; first += (size_t)width) {
            blas.sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)product->rows,
                       RUMOR_MIN(columns - (int)column, SLICE_COLUMNS),
                       RUMOR_MIN(inner - (int)first, width), 1, product->a + first, inner,
                       weights + first, inner, out.accumulate || first > 0 ? 1 : 0,
                       out.data + column, columns);
        }
    }
}

void rumor_blas_multiply(const rumor_product *product, rumor_gradient_out out)
{
    if (is_thin(product)) {
        multiply_in_slices(product, out);
        return;
    }
    int rows = (int)product->rows;
    int columns = (int)product->columns;
    int inner = (int)product->inner;
    blas.sgemm(CblasRowMajor, product->a_transposed ? CblasTrans : CblasNoTrans,
               product->b_transposed ? CblasTrans : CblasNoTrans, rows, columns, inner, 1,
               product->a, product->a_transposed ? rows : inner, product->b,
               product->b_transposed ? inner : columns, out.accumulate ? 1 : 0, out.data, columns);
}
