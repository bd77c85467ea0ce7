/* A temporary working folder, and files in it. */
#ifndef RUMOR_TESTS_UNIT_DATA_SCRATCH_H
#define RUMOR_TESTS_UNIT_DATA_SCRATCH_H

#include <stddef.h>

/* A cmocka group's set-up and tear-down. */
int scratch_enter(void **state);
int scratch_leave(void **state);

void write_bytes(const char *path, const void *bytes, size_t size);
void write_npy_dict(const char *path, const char *dict, const void *data, size_t size);
/* Row-major; `shape` is a Python tuple. */
void write_npy(const char *path, const char *descr, const char *shape, const void *data,
               size_t size);

/* The bytes of a string literal, as two arguments. */
#define BYTES(literal) (literal), sizeof(literal) - 1

#endif
