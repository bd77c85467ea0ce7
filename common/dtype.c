#include "common/dtype.h"

#include <math.h>
#include <string.h>

#include "common/half.h"
#include "common/macros.h"
#include "common/suggest.h"

static double unchanged(double value)
{
    return value;
}

/* To fp32 with an inexact result made odd, so that rounding it again equals rounding once. */
static float round_to_odd(double value)
{
    float nearest = (float)value;
    uint32_t toward_zero = rumor_float_bits(nearest) - (fabs((double)nearest) > fabs(value));
    return rumor_bits_float(toward_zero | ((double)nearest != value));
}

static uint16_t to_bf16(double value)
{
    return rumor_float_to_bf16(round_to_odd(value));
}

static uint16_t to_fp16(double value)
{
    return rumor_float_to_fp16(round_to_odd(value));
}

static int64_t to_integer(double value, int64_t least, int64_t most)
{
    if (isnan(value)) {
        return 0;
    }
    return value <= (double)least ? least : value >= (double)most ? most : llrint(value);
}

/* Defines load_NAME and store_NAME, between unaligned elements and doubles. */
#define CONVERSIONS(name, type, widen, narrowed)                                                   \
    static void load_##name(double *to, const char *from, size_t count)                            \
    {                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            type element;                                                                          \
            memcpy(&element, from + i * sizeof element, sizeof element);                           \
            to[i] = (double)widen(element);                                                        \
        }                                                                                          \
    }                                                                                              \
    static void store_##name(char *to, const double *from, size_t count)                           \
    {                                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            double value = from[i];                                                                \
            type element = (type)(narrowed);                                                       \
            memcpy(to + i * sizeof element, &element, sizeof element);                             \
        }                                                                                          \
    }

CONVERSIONS(fp32, float, unchanged, value)
CONVERSIONS(bf16, uint16_t, rumor_bf16_to_float, to_bf16(value))
CONVERSIONS(fp16, uint16_t, rumor_fp16_to_float, to_fp16(value))
CONVERSIONS(fp64, double, unchanged, value)
CONVERSIONS(int64, int64_t, unchanged, to_integer(value, INT64_MIN, INT64_MAX))
CONVERSIONS(int32, int32_t, unchanged, to_integer(value, INT32_MIN, INT32_MAX))
CONVERSIONS(int16, int16_t, unchanged, to_integer(value, INT16_MIN, INT16_MAX))
CONVERSIONS(int8, int8_t, unchanged, to_integer(value, INT8_MIN, INT8_MAX))
CONVERSIONS(uint8, uint8_t, unchanged, to_integer(value, 0, UINT8_MAX))
CONVERSIONS(flag, uint8_t, !!, value != 0)

static const struct {
    const char *name;
    size_t size;
    void (*load)(double *to, const char *from, size_t count);
    void (*store)(char *to, const double *from, size_t count);
} TYPES[] = {
    [RUMOR_FP32] = {"fp32", 4, load_fp32, store_fp32},
    [RUMOR_BF16] = {"bf16", 2, load_bf16, store_bf16},
    [RUMOR_FP16] = {"fp16", 2, load_fp16, store_fp16},
    [RUMOR_FP64] = {"fp64", 8, load_fp64, store_fp64},
    [RUMOR_INT64] = {"int64", 8, load_int64, store_int64},
    [RUMOR_INT32] = {"int32", 4, load_int32, store_int32},
    [RUMOR_INT16] = {"int16", 2, load_int16, store_int16},
    [RUMOR_INT8] = {"int8", 1, load_int8, store_int8},
    [RUMOR_UINT8] = {"uint8", 1, load_uint8, store_uint8},
    [RUMOR_BOOL] = {"bool", 1, load_flag, store_flag},
    [RUMOR_COMPLEX64] = {"complex64", 8, NULL, NULL},
};

size_t rumor_dtype_size(rumor_dtype dtype)
{
    return (size_t)dtype < RUMOR_COUNT(TYPES) ? TYPES[dtype].size : 0;
}

const char *rumor_dtype_name(rumor_dtype dtype)
{
    return (size_t)dtype < RUMOR_COUNT(TYPES) ? TYPES[dtype].name : "unknown";
}

bool rumor_dtype_is_float(rumor_dtype dtype)
{
    return (size_t)dtype <= RUMOR_FP64;
}

rumor_status rumor_dtype_parse(const char *path, const char *name, rumor_dtype *out,
                               rumor_error *err)
{
    size_t index;
    RUMOR_TRY(rumor_choose(path, "type", name, TYPES, RUMOR_FP16 + 1, sizeof *TYPES, &index, err));
    *out = (rumor_dtype)index;
    return RUMOR_OK;
}

void rumor_dtype_convert(void *to, rumor_dtype to_type, const void *from, rumor_dtype from_type,
                         size_t count)
{
    if (to_type == from_type && count > 0) {
        memmove(to, from, count * TYPES[to_type].size);
        return;
    }
    double values[256];
    for (size_t done = 0; done < count; done += RUMOR_COUNT(values)) {
        size_t part = RUMOR_MIN(count - done, RUMOR_COUNT(values));
        TYPES[from_type].load(values, (const char *)from + done * TYPES[from_type].size, part);
        TYPES[to_type].store((char *)to + done * TYPES[to_type].size, values, part);
    }
}
