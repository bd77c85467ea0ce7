/* Sizes and names of element types, and conversions on the host. */
#ifndef RUMOR_COMMON_DTYPE_H
#define RUMOR_COMMON_DTYPE_H

#include <rumor/dtype.h>
#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

/* 0 for a number that is no type. */
size_t rumor_dtype_size(rumor_dtype dtype);
/* "fp32", "bf16", "int64" and so on. */
const char *rumor_dtype_name(rumor_dtype dtype);
bool rumor_dtype_is_float(rumor_dtype dtype);
/* One of fp32, bf16 and fp16 by name; otherwise an error that starts with `path`. */
rumor_status rumor_dtype_parse(const char *path, const char *name, rumor_dtype *out,
                               rumor_error *err);

/* Between any two real types, rounding to nearest; integers saturate, and NaN becomes 0. Neither
 * side needs to be aligned. */
void rumor_dtype_convert(void *to, rumor_dtype to_type, const void *from, rumor_dtype from_type,
                         size_t count);

#endif
