#include "worker/runtime/doctor.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/macros.h"
#include "common/thread.h"
#include "common/utf8.h"
#include "worker/backend/cpu/optim.h"
#include "worker/backend/cuda/backend.h"
#include "worker/backend/driver.h"
#include "worker/backend/loader.h"
#include "worker/runtime/kernel_checks.h"

/* Long enough for the driver to compile the kernels for a GPU that the build did not know. */
enum { CHECK_SECONDS = 60 };

typedef struct {
    json_t *findings;
    json_t *gpus;
    json_t *checks;
    json_t *problems;
    bool is_stuck;
} examination;

typedef struct {
    rumor_kernel_check_function *run;
    rumor_device device;
    double difference;
    rumor_error err;
} running_check;

/* A path or a driver's message need not be UTF-8. */
static json_t *text_or_null(const char *text)
{
    if (!text) {
        return json_null();
    }
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", text);
    if (!rumor_utf8_is_valid(copy, strlen(copy))) {
        rumor_utf8_keep_ascii(copy);
    }
    return json_string(copy);
}

/* The file behind the links, whose name often holds the full version. */
static json_t *real_path(const char *path)
{
    char resolved[PATH_MAX];
    return text_or_null(path && realpath(path, resolved) ? resolved : path);
}

static json_t *path_of_symbol(const char *symbol)
{
    return real_path(rumor_library_holding(rumor_cuda_table(symbol)));
}

static json_t *cuda_version_text(int version)
{
    return json_sprintf("%d.%d", version / 1000, version % 1000 / 10);
}

static void add_problem(examination *exam, const char *message)
{
    json_array_append_new(exam->problems, text_or_null(message));
}

static void find_simd(examination *exam)
{
    rumor_kernel_context context = {0};
    const char *failure = rumor_cpu_optim_kernels.open(0, 1, 0, &context);
    json_object_set_new(exam->findings, "simd", text_or_null(failure ? NULL : context.name));
    rumor_cpu_optim_kernels.close(&context);
}

static void find_libraries(examination *exam, bool has_gpu)
{
    const rumor_cuda_backend *backend = rumor_cuda_table(RUMOR_CUDA_BACKEND_SYMBOL);
    if (!backend || strcmp(backend->version, RUMOR_VERSION) != 0) {
        return;
    }
    int cuda = 0;
    int nccl = 0;
    backend->read_versions(&cuda, &nccl);
    json_t *found = json_pack("{s:{s:o}, s:{s:o, s:o}, s:{s:o}, s:{s:o, s:o}}", "backend", "path",
                              path_of_symbol(RUMOR_CUDA_BACKEND_SYMBOL), "cuda", "version",
                              cuda ? cuda_version_text(cuda) : json_null(), "path",
                              path_of_symbol("cudaMalloc"), "cublas", "path",
                              path_of_symbol("cublasCreate_v2"), "nccl", "version",
                              json_sprintf("%d.%d.%d", nccl / 10000, nccl / 100 % 100, nccl % 100),
                              "path", path_of_symbol("ncclGetVersion"));
    json_object_update(exam->findings, found);
    json_decref(found);
    if (has_gpu && nccl < RUMOR_OLDEST_NCCL) {
        json_array_append_new(
            exam->problems, json_sprintf("NCCL is older than %d.%d; upgrade it, or put a newer "
                                         "one's folder on LD_LIBRARY_PATH",
                                         RUMOR_OLDEST_NCCL / 10000, RUMOR_OLDEST_NCCL / 100 % 100));
    }
}

static void list_gpu(examination *exam, int ordinal, bool is_usable)
{
    rumor_gpu_facts gpu = {0};
    rumor_error err;
    if (!is_usable) {
        rumor_driver_identify(ordinal, &gpu);
    } else if (rumor_cuda_describe(ordinal, &gpu, &err) != RUMOR_OK) {
        add_problem(exam, err.message);
        return;
    }
    char uuid[RUMOR_UUID_BYTES];
    rumor_gpu_uuid_text(&gpu, uuid);
    json_t *entry = json_pack("{s:o, s:o, s:s}", "device", json_sprintf("cuda:%d", ordinal), "name",
                              text_or_null(gpu.name), "uuid", uuid);
    if (is_usable) {
        json_object_set_new(entry, "memoryMib", json_integer((json_int_t)(gpu.memory_bytes >> 20)));
        json_object_set_new(entry, "capability",
                            json_sprintf("%d.%d", gpu.capability_major, gpu.capability_minor));
    }
    json_array_append_new(exam->gpus, entry);
}

/* Returns how many are usable. */
static int find_gpus(examination *exam)
{
    rumor_driver driver;
    rumor_driver_ask(&driver);
    if (driver.path) {
        json_object_set_new(exam->findings, "driver",
                            json_pack("{s:o, s:o}", "cuda", cuda_version_text(driver.cuda_version),
                                      "path", real_path(driver.path)));
    }
    rumor_error why;
    int usable = rumor_cuda_device_count(&why);
    if (usable == 0) {
        const char *cause = rumor_driver_blame(&driver, &why)->message;
        json_object_set_new(exam->findings, "whyNoGpu", text_or_null(cause));
        if (rumor_driver_has_gpu(&driver)) {
            add_problem(exam, "this machine has a GPU that workers cannot use");
        }
    }
    find_libraries(exam, usable > 0);
    for (int ordinal = 0; ordinal < (usable > 0 ? usable : driver.gpu_count); ordinal++) {
        list_gpu(exam, ordinal, usable > 0);
    }
    return usable;
}

int rumor_doctor_count_gpus(void)
{
    rumor_driver driver;
    rumor_driver_ask(&driver);
    rumor_error why;
    int usable = rumor_cuda_device_count(&why);
    return usable > 0 ? usable : driver.gpu_count;
}

static void *run_check(void *context)
{
    running_check *check = context;
    check->err.code = check->run(&check->device, &check->difference, &check->err);
    return NULL;
}

/* On a thread, because nothing interrupts a wait for a GPU. */
static rumor_status run_in_time(examination *exam, rumor_kernel_check_function *run,
                                const char *device, double *difference, rumor_error *err)
{
    /* Static, since a thread that is stuck outlives this call. No other is started after it. */
    static running_check check;
    check = (running_check){.run = run};
    RUMOR_TRY(rumor_device_open(device, &check.device, err));
    pthread_t thread;
    RUMOR_TRY(rumor_thread_start(&thread, "rumor-check", run_check, &check, err));
    struct timespec deadline = {.tv_sec = time(NULL) + CHECK_SECONDS};
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0) {
        exam->is_stuck = true;
        return rumor_fail(err, RUMOR_TIMEOUT, "the device has not answered in %d s", CHECK_SECONDS);
    }
    *difference = check.difference;
    *err = check.err;
    return err->code;
}

static void check_kernels(examination *exam, const char *device)
{
    static const struct {
        const char *name;
        rumor_kernel_check_function *run;
    } kinds[] = {{"optimizer", rumor_check_optimizer_kernels},
                 {"model", rumor_check_model_kernels}};
    for (size_t i = 0; i < RUMOR_COUNT(kinds) && !exam->is_stuck; i++) {
        rumor_error err;
        double difference = NAN;
        double start = rumor_now_seconds();
        bool passed = run_in_time(exam, kinds[i].run, device, &difference, &err) == RUMOR_OK;
        json_array_append_new(exam->checks,
                              json_pack("{s:s, s:s, s:b, s:o, s:f}", "device", device, "kernels",
                                        kinds[i].name, "passed", passed, "difference",
                                        passed ? json_real(difference) : json_null(), "seconds",
                                        rumor_now_seconds() - start));
        if (!passed) {
            rumor_error_prefix(&err, "the %s on %s", kinds[i].name, device);
            add_problem(exam, err.message);
        }
    }
}

json_t *rumor_doctor_examine(bool *is_stuck)
{
    examination exam = {0};
    *is_stuck = false;
    exam.findings = json_pack("{s:s, s:n, s:n, s:n, s:n, s:n, s:n, s:[], s:n, s:[], s:[]}",
                              "version", RUMOR_VERSION, "simd", "driver", "backend", "cuda",
                              "cublas", "nccl", "gpus", "whyNoGpu", "checks", "problems");
    if (!exam.findings) {
        return NULL;
    }
    exam.gpus = json_object_get(exam.findings, "gpus");
    exam.checks = json_object_get(exam.findings, "checks");
    exam.problems = json_object_get(exam.findings, "problems");
    find_simd(&exam);
    int usable = find_gpus(&exam);
    check_kernels(&exam, "cpu");
    for (int ordinal = 0; ordinal < usable; ordinal++) {
        char device[24];
        snprintf(device, sizeof device, "cuda:%d", ordinal);
        check_kernels(&exam, device);
    }
    *is_stuck = exam.is_stuck;
    return exam.findings;
}
