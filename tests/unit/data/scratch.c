#include "tests/unit/data/scratch.h"

#include <stdio.h>
#include <unistd.h>

#include "common/files.h"
#include "tests/unit/check.h"
#include "tests/unit/folders.h"

static char folder[] = "/tmp/rumor-test-XXXXXX";

int scratch_enter(void **state)
{
    (void)state;
    return mkdtemp(folder) ? chdir(folder) : -1;
}

int scratch_leave(void **state)
{
    (void)state;
    return remove_tree(folder);
}

static FILE *create(const char *path)
{
    FILE *file = fopen(path, "wb");
    if (!file) {
        FAIL("cannot create %s", path);
    }
    return file;
}

static void finish(FILE *file, const void *bytes, size_t size)
{
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

void write_bytes(const char *path, const void *bytes, size_t size)
{
    finish(create(path), bytes, size);
}

void write_npy_dict(const char *path, const char *dict, const void *data, size_t size)
{
    FILE *file = create(path);
    int length = (int)strlen(dict) + 1;
    fprintf(file, "\x93NUMPY%c%c%c%c%s\n", 1, 0, length % 256, length / 256, dict);
    finish(file, data, size);
}

void write_npy(const char *path, const char *descr, const char *shape, const void *data,
               size_t size)
{
    char dict[256];
    snprintf(dict, sizeof dict, "{'descr': '%s', 'fortran_order': False, 'shape': %s, }", descr,
             shape);
    write_npy_dict(path, dict, data, size);
}
