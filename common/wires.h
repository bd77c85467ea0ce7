/* The formats in which models travel. */
#ifndef RUMOR_COMMON_WIRES_H
#define RUMOR_COMMON_WIRES_H

#include <rumor/dtype.h>
#include <stddef.h>

#include "common/error.h"

/* Values travel in blocks, which are never split. A block of a *coded* wire is a bf16 scale and a
 * whole number, its code, for each value. Bytes that are all zero mean zeros on every wire. */
typedef struct {
    const char *name;  /* a job's sync.wire */
    rumor_dtype dtype; /* as which the kernels load and store it */
    size_t block_values;
    size_t block_bytes;
    int code_bits; /* 0 on a wire of floats */
} rumor_wire;

/* The first is the default, and rounds nothing. */
extern const rumor_wire rumor_wires[];
extern const size_t rumor_wire_count;

/* The error starts with "sync.wire". */
rumor_status rumor_wire_find(const char *name, const rumor_wire **out, rumor_error *err);

static inline double rumor_wire_value_bytes(const rumor_wire *wire)
{
    return (double)wire->block_bytes / (double)wire->block_values;
}

#endif
