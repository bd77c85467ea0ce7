/* OpenBLAS reads its settings from the environment as it loads, which for a linked library is
 * before any of our code runs. So it is loaded by hand, and a worker on a GPU never loads it. */
#include "worker/backend/cpu/model/blas.h"

#include <cblas.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

static struct {
    __typeof__(cblas_sgemm) *sgemm;
    void (*set_threads)(int threads);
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
    }
    if (!blas.sgemm || !blas.set_threads) {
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
    return RUMOR_OK;
}

void rumor_blas_multiply(const rumor_product *product, rumor_gradient_out out)
{
    int rows = (int)product->rows;
    int columns = (int)product->columns;
    int inner = (int)product->inner;
    blas.sgemm(CblasRowMajor, product->a_transposed ? CblasTrans : CblasNoTrans,
               product->b_transposed ? CblasTrans : CblasNoTrans, rows, columns, inner, 1,
               product->a, product->a_transposed ? rows : inner, product->b,
               product->b_transposed ? inner : columns, out.accumulate ? 1 : 0, out.data, columns);
}
