/* The doctor's findings, for people. */
#include <string.h>

#include "worker/runtime/doctor.h"

static const char *text_of(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double number_of(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void write_library(const json_t *findings, const char *key, const char *title, FILE *stream)
{
    const json_t *library = json_object_get(findings, key);
    const char *version = text_of(library, "version");
    const char *path = text_of(library, "path");
    if (*version || *path) {
        fprintf(stream, "%-9s%s%s%s\n", title, version, *version && *path ? ", " : "", path);
    }
}

static void write_gpu(const json_t *gpu, FILE *stream)
{
    fprintf(stream, "%-9s%s, ", text_of(gpu, "device"), text_of(gpu, "name"));
    if (json_object_get(gpu, "capability")) {
        fprintf(stream, "%.0f MiB, capability %s, ", number_of(gpu, "memoryMib"),
                text_of(gpu, "capability"));
    }
    fprintf(stream, "%s\n", text_of(gpu, "uuid"));
}

static void write_check(const json_t *check, FILE *stream)
{
    const char *device = text_of(check, "device");
    fprintf(stream, "The %s's kernels on %s ", text_of(check, "kernels"), device);
    if (!json_is_true(json_object_get(check, "passed"))) {
        fputs("FAIL\n", stream);
    } else if (strcmp(device, "cpu") == 0) {
        fputs("run\n", stream);
    } else {
        fprintf(stream, "agree with the CPU's (largest difference %.1g)\n",
                number_of(check, "difference"));
    }
}

void rumor_doctor_write_text(const json_t *findings, FILE *stream)
{
    const json_t *driver = json_object_get(findings, "driver");
    const char *simd = text_of(findings, "simd");
    fprintf(stream, "Rumor    %s\nSIMD     %s\n", text_of(findings, "version"),
            *simd ? simd : "none");
    if (json_is_object(driver)) {
        fprintf(stream, "Driver   for CUDA %s, %s\n", text_of(driver, "cuda"),
                text_of(driver, "path"));
    } else {
        fputs("Driver   none\n", stream);
    }
    write_library(findings, "backend", "Backend", stream);
    write_library(findings, "cuda", "CUDA", stream);
    write_library(findings, "cublas", "cuBLAS", stream);
    write_library(findings, "nccl", "NCCL", stream);

    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(findings, "gpus"), i, item)
    {
        write_gpu(item, stream);
    }
    if (*text_of(findings, "whyNoGpu")) {
        fprintf(stream, "No GPU can be used: %s\n", text_of(findings, "whyNoGpu"));
    }
    fputc('\n', stream);
    json_array_foreach(json_object_get(findings, "checks"), i, item)
    {
        write_check(item, stream);
    }
    fputc('\n', stream);
    const json_t *problems = json_object_get(findings, "problems");
    json_array_foreach(problems, i, item)
    {
        fprintf(stream, "Problem: %s\n", json_string_value(item));
    }
    if (json_array_size(problems) == 0) {
        fputs("No problem was found.\n", stream);
    }
}
