/* The modelled host: its GPUs, those that this process sees, and each thread's current one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "tests/standin/gpu.h"

enum { DEFAULT_MEMORY_MIB = 4096, MAX_MEMORY_MIB = 1 << 20, UUID_TEXT_BYTES = 41 };

static struct {
    bool is_known;
    char name[STANDIN_HOST_BYTES];
    int gpu_count;
    size_t memory_bytes;
    int visible[STANDIN_MAX_GPUS]; /* the index of each ordinal */
    int visible_count;
} host;

static pthread_mutex_t host_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int current_ordinal = -1;

static long number_from(const char *variable, long otherwise, long most)
{
    const char *text = getenv(variable);
    if (!text) {
        return otherwise;
    }
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text || *end || number < 0 || number > most) {
        char rule[128];
        snprintf(rule, sizeof rule, "%s is a number from 0 to %ld", variable, most);
        standin_break(rule);
    }
    return number;
}

static cudaUUID_t uuid_of(int index)
{
    XXH128_hash_t hash = XXH3_128bits_withSeed(host.name, strlen(host.name), (XXH64_hash_t)index);
    cudaUUID_t uuid;
    memcpy(&uuid, &hash, sizeof uuid);
    return uuid;
}

/* As nvidia-smi prints it. */
static void format_uuid(int index, char text[UUID_TEXT_BYTES])
{
    cudaUUID_t uuid = uuid_of(index);
    text = stpcpy(text, "GPU");
    for (size_t i = 0; i < sizeof uuid.bytes; i++) {
        bool starts_part = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += snprintf(text, 4, "%s%02x", starts_part ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
}

/* An entry of CUDA_VISIBLE_DEVICES is an index or the start of one UUID. -1 if it is neither. */
static int index_named(const char *entry, size_t length)
{
    char *end;
    long number = strtol(entry, &end, 10);
    if (end != entry) {
        return number >= 0 && number < host.gpu_count ? (int)number : -1;
    }
    int found = -1;
    int matches = 0;
    for (int index = 0; index < host.gpu_count && length > strlen("GPU-"); index++) {
        char text[UUID_TEXT_BYTES];
        format_uuid(index, text);
        if (strncmp(text, entry, length) == 0) {
            found = index;
            matches++;
        }
    }
    return matches == 1 ? found : -1;
}

/* As in CUDA, the list ends at its first bad entry, and a repeated one hides every GPU. */
static int list_visible(const char *entry)
{
    bool listed[STANDIN_MAX_GPUS] = {0};
    for (int count = 0;; count++) {
        size_t length = strcspn(entry, ",");
        int index = index_named(entry, length);
        if (index < 0 || listed[index]) {
            return index < 0 ? count : 0;
        }
        listed[index] = true;
        host.visible[count] = index;
        entry += length + (entry[length] == ',');
    }
}

static void read_environment(void)
{
    const char *name = getenv("RUMOR_STANDIN_HOST");
    snprintf(host.name, sizeof host.name, "%s", name ? name : "localhost");
    host.gpu_count = (int)number_from("RUMOR_STANDIN_GPUS", 1, STANDIN_MAX_GPUS);
    host.memory_bytes =
        (size_t)number_from("RUMOR_STANDIN_MEMORY_MIB", DEFAULT_MEMORY_MIB, MAX_MEMORY_MIB) << 20;
    for (int index = 0; index < host.gpu_count; index++) {
        host.visible[index] = index;
    }
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    host.visible_count = list ? list_visible(list) : host.gpu_count;
}

/* The environment counts as it is at the first call, as in CUDA. */
static int visible_count(void)
{
    pthread_mutex_lock(&host_lock);
    if (!host.is_known) {
        read_environment();
        host.is_known = true;
    }
    pthread_mutex_unlock(&host_lock);
    return host.visible_count;
}

static void forget_host(void)
{
    pthread_mutex_init(&host_lock, NULL);
    host.is_known = false;
}

/* A test's forked child may play another host. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_host);
}

static cudaError_t check_ordinal(int ordinal)
{
    int count = visible_count();
    if (count == 0) {
        return standin_result(cudaErrorNoDevice);
    }
    return standin_result(ordinal >= 0 && ordinal < count ? cudaSuccess : cudaErrorInvalidDevice);
}

int standin_ordinal(void)
{
    REQUIRE(current_ordinal >= 0, "a thread selects the device before it uses it");
    return current_ordinal;
}

standin_gpu standin_current_gpu(void)
{
    int ordinal = standin_ordinal();
    REQUIRE(ordinal < visible_count(), "the current GPU is visible");
    standin_gpu gpu = {.index = host.visible[ordinal], .memory_bytes = host.memory_bytes};
    memcpy(gpu.host, host.name, sizeof gpu.host);
    return gpu;
}

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = visible_count();
    return check_ordinal(0);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int ordinal)
{
    cudaError_t result = check_ordinal(ordinal);
    if (result == cudaSuccess) {
        *properties = (struct cudaDeviceProp){
            .name = "Stand-in (no GPU)",
            .uuid = uuid_of(host.visible[ordinal]),
            .totalGlobalMem = host.memory_bytes,
            .major = 9,
            .multiProcessorCount = 1,
        };
    }
    return result;
}

cudaError_t cudaGetDevice(int *ordinal)
{
    *ordinal = current_ordinal < 0 ? 0 : current_ordinal;
    return check_ordinal(*ordinal);
}

cudaError_t cudaSetDevice(int ordinal)
{
    cudaError_t result = check_ordinal(ordinal);
    if (result == cudaSuccess) {
        current_ordinal = ordinal;
    }
    return result;
}
