#include "worker/backend/loader.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BACKEND_NAME "librumor-cuda.so"
#define BACKEND_FOR_12 "librumor-cuda-12.so"
#define BACKEND_FOR_13 "librumor-cuda-13.so"
/* Debian's Python says dist-packages, and every other one site-packages. */
#define PACKAGES_OF_PREFIX "/lib/python3*/*-packages"

enum { MOST_NEEDS = 8 };

const char *rumor_library_holding(const void *address)
{
    Dl_info found;
    return address && dladdr(address, &found) ? found.dli_fname : NULL;
}

/* `packages` is a pattern that leads from the first `length` bytes of `folder` to Python's
 * packages. CUDA 12 has a folder for each library, and CUDA 13 one for nearly all. */
static bool load_from(const char *folder, size_t length, const char *packages, const char *name)
{
    /* What is loaded must not depend on the current folder. */
    if (length == 0 || length >= PATH_MAX || folder[0] != '/') {
        return false;
    }
    char pattern[3 * PATH_MAX];
    size_t used = 0;
    for (size_t i = 0; i < length; i++) {
        if (strchr("*?[\\", folder[i])) {
            pattern[used++] = '\\';
        }
        pattern[used++] = folder[i];
    }
    snprintf(pattern + used, sizeof pattern - used, "%s/nvidia/*/lib/%s", packages, name);
    glob_t found = {0};
    bool loaded = false;
    if (glob(pattern, 0, NULL, &found) == 0) {
        for (size_t i = 0; i < found.gl_pathc && !loaded; i++) {
            loaded = dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_LOCAL) != NULL;
        }
    }
    globfree(&found);
    return loaded;
}

static bool load_from_each(const char *variable, const char *packages, const char *name)
{
    for (const char *folder = secure_getenv(variable); folder && *folder;) {
        size_t length = strcspn(folder, ":");
        if (load_from(folder, length, packages, name)) {
            return true;
        }
        folder += length + (folder[length] == ':');
    }
    return false;
}

/* In Rumor's Python package, this code is in rumor/bin or rumor/lib. */
static bool load_from_beside_package(const char *name)
{
    char path[PATH_MAX];
    const char *own = rumor_library_holding(load_from_beside_package);
    /* A program is known by the name that it was started with, which may be no path. */
    bool is_library = own && strstr(own, "/librumor.so");
    return realpath(is_library ? own : "/proc/self/exe", path) &&
           load_from(path, (size_t)(strrchr(path, '/') - path), "/../..", name);
}

static bool load_from_pip(const char *name)
{
    return load_from_beside_package(name) || load_from_each("PYTHONPATH", "", name) ||
           load_from_each("PATH", "/.." PACKAGES_OF_PREFIX, name) ||
           load_from_each("HOME", "/.local" PACKAGES_OF_PREFIX, name);
}

/* The loader's message starts with the file at fault: a path if it was found, else a bare name. */
static bool name_missing(const char *message, char name[static NAME_MAX])
{
    size_t length = strcspn(message, ":/");
    snprintf(name, NAME_MAX, "%.*s", (int)length, message);
    return message[length] == ':';
}

/* NULL and no error where `path` is a name that the run path does not have. */
static void *open_backend(const char *path, bool given, rumor_error *err)
{
    for (int attempt = 0;; attempt++) {
        void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
        if (library) {
            return library;
        }
        const char *message = dlerror();
        char missing[NAME_MAX];
        bool is_named = name_missing(message, missing);
        bool is_itself = is_named && strcmp(missing, path) == 0;
        if (is_itself && !given) {
            return NULL;
        }
        if (!is_named || is_itself) {
            rumor_error_set(err, RUMOR_DEVICE, "the CUDA backend cannot be loaded: %s; %s", message,
                            given ? "check RUMOR_CUDA_LIBRARY"
                                  : "build Rumor again on this machine");
            return NULL;
        }
        if (attempt == MOST_NEEDS || !load_from_pip(missing)) {
            rumor_error_set(err, RUMOR_DEVICE,
                            "the CUDA backend needs %s, which was not found; add its folder to "
                            "LD_LIBRARY_PATH, or activate a Python environment that has it among "
                            "its `nvidia` packages, as one with PyTorch does",
                            missing);
            return NULL;
        }
    }
}

/* A process should not get a second runtime beside PyTorch's, nor one that its driver refuses. */
static bool prefers_cuda_12(int driver_version)
{
    if (dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD)) {
        return false;
    }
    return dlopen("libcudart.so.12", RTLD_LAZY | RTLD_NOLOAD) || driver_version < 13000;
}

void *rumor_cuda_library_open(int driver_version, rumor_error *err)
{
    const char *given = getenv("RUMOR_CUDA_LIBRARY");
    if (given && *given) {
        return open_backend(given, true, err);
    }
    /* A build from source has the first, and the portable wheel has the others. */
    bool older_first = prefers_cuda_12(driver_version);
    const char *names[] = {BACKEND_NAME, older_first ? BACKEND_FOR_12 : BACKEND_FOR_13,
                           older_first ? BACKEND_FOR_13 : BACKEND_FOR_12};
    rumor_error first = {0};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        rumor_error later = {0};
        void *library = open_backend(names[i], false, first.code == RUMOR_OK ? &first : &later);
        if (library) {
            return library;
        }
    }
    rumor_error_set(err, RUMOR_DEVICE, "%s",
                    first.code != RUMOR_OK
                        ? first.message
                        : "the CUDA backend (" BACKEND_NAME ") was not built; install nvcc and "
                          "NCCL (beside PyTorch, pip install 'cuda-toolkit[nvcc,cccl]' does it), "
                          "then build or install Rumor again");
    return NULL;
}
