#include "tests/unit/optim/wire_reference.h"

#include <float.h>

#include "common/dtype.h"
#include "common/half.h"
#include "common/random.h"

int run_on_every_wire(const struct CMUnitTest *tests, size_t count, const rumor_wire **wire)
{
    int failures = 0;
    for (size_t level = 0; rig_use_kernels(level); level++) {
        for (size_t i = 0; i < rumor_wire_count; i++) {
            *wire = &rumor_wires[i];
            print_message("On the wire %s\n", rumor_wires[i].name);
            failures += _cmocka_run_group_tests("tests", tests, count, NULL, NULL);
        }
    }
    return failures;
}

const rumor_wire *wire_named(const char *name)
{
    const rumor_wire *wire = NULL;
    ASSERT_OK(rumor_wire_find(name, &wire, &err));
    return wire;
}

size_t wire_bytes(const rumor_wire *wire, size_t count)
{
    return count / wire->block_values * wire->block_bytes;
}

/* In [0, 1). */
static double dither(uint64_t key, size_t index)
{
    uint32_t x = (uint32_t)(index / RUMOR_BLOCK) * 0x9E3779B9U + (uint32_t)key;
    x = (x ^ x >> 16) * 0x85EBCA6BU + (uint32_t)(key >> 32);
    x = (x ^ x >> 13) * 0xC2B2AE35U;
    x ^= x >> 16;
    return (double)((x % 65536 + x / 65536 * (index % RUMOR_BLOCK)) % 65536) / 65536;
}

static float round_to_type(float value, rumor_dtype type, const double *chance)
{
    if (type == RUMOR_FP32 || !isfinite(value)) {
        return value;
    }
    bool is_bf16 = type == RUMOR_BF16;
    double size = fmin(fabsf(value), is_bf16 ? 0x1.FEp127 : 65504);
    double smallest_normal = is_bf16 ? 0x1p-126 : 0x1p-14;
    double unit = ldexp(1, ilogb(fmax(size, smallest_normal)) - (is_bf16 ? 7 : 10));
    /* The places of an fp32 below the type's last. */
    double parts = is_bf16 ? 65536 : 8192;
    double units = chance ? floor((rint(size / unit * parts) + floor(*chance * parts)) / parts)
                          : rint(size / unit);
    return (float)copysign(units * unit, value);
}

static float choose_scale(const float *values, int largest_code)
{
    float largest = 0;
    for (size_t i = 0; i < RUMOR_BLOCK; i++) {
        if (!isfinite(values[i])) {
            return 0x1p126F;
        }
        largest = fmaxf(largest, fabsf(values[i]));
    }
    double least = fmaxf(largest * (largest_code == 7 ? 0x1.24924p-3F : 0x1.020404p-7F), 0x1p-108F);
    double unit = ldexp(1, ilogb(least) - 7);
    return (float)(fmin(ceil(least / unit), floor((double)FLT_MAX / largest_code / unit)) * unit);
}

static void encode_block(const rumor_coding *coding, const float *values, size_t index, uint8_t *to)
{
    int bits = coding->wire->code_bits;
    int largest = (1 << (bits - 1)) - 1;
    float scale = choose_scale(values, largest);
    uint16_t stored = rumor_float_to_bf16(scale);
    memcpy(to, &stored, sizeof stored);
    for (size_t i = 0; i < RUMOR_BLOCK; i++) {
        double chance = coding->rounding.random ? dither(coding->rounding.key, index + i) : 0.5;
        double code = floor(rintf(values[i] * (65536 / scale)) / 65536.0 + chance);
        code = fmax(-largest, fmin(code, largest));
        if (scale == 0x1p126F) {
            code = isfinite(values[i]) ? 0 : largest;
        }
        size_t bit = i * (size_t)bits;
        to[2 + bit / 8] |= (uint8_t)(((unsigned)(int)code & ((1U << bits) - 1)) << bit % 8);
    }
}

uint8_t *wire_encode(rig *r, const rumor_coding *coding, const float *values)
{
    const rumor_wire *wire = coding->wire;
    uint8_t *box = RUMOR_NEW(&r->arena, uint8_t, wire_bytes(wire, coding->count));
    for (size_t i = 0; i < coding->count; i += wire->block_values) {
        if (wire->code_bits > 0) {
            encode_block(coding, values + i, coding->begin + i, box + wire_bytes(wire, i));
            continue;
        }
        double chance = dither(coding->rounding.key, coding->begin + i);
        float value =
            round_to_type(values[i], wire->dtype, coding->rounding.random ? &chance : NULL);
        rumor_dtype_convert(box + wire_bytes(wire, i), wire->dtype, &value, RUMOR_FP32, 1);
    }
    return box;
}

float *wire_decode(rig *r, const rumor_wire *wire, const uint8_t *box, size_t count)
{
    float *values = RUMOR_NEW(&r->arena, float, count);
    int bits = wire->code_bits;
    if (bits == 0) {
        rumor_dtype_convert(values, RUMOR_FP32, box, wire->dtype, count);
    }
    for (size_t i = 0; bits > 0 && i < count; i++) {
        const uint8_t *block = box + wire_bytes(wire, i);
        size_t bit = i % RUMOR_BLOCK * (size_t)bits;
        int code = (block[2 + bit / 8] >> bit % 8) % (1 << bits);
        code -= code >= 1 << (bits - 1) ? 1 << bits : 0;
        values[i] = (float)code * rumor_bf16_to_float((uint16_t)(block[0] | block[1] << 8));
    }
    return values;
}

float *wire_values(rig *r, uint64_t *seed, size_t count, int spread)
{
    float *values = RUMOR_NEW(&r->arena, float, count);
    int exponent = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % RUMOR_BLOCK == 0) {
            exponent = (int)rumor_random_below(seed, 2 * (uint32_t)spread + 1) - spread;
        }
        values[i] = (float)ldexp(2 * rumor_random_unit(seed) - 1, exponent);
    }
    return values;
}

void wire_write(rig *r, void *to, const void *from, size_t bytes)
{
    ASSERT_OK(rumor_device_copy_now(&r->device, to, from, bytes, NULL, &err));
}

void *wire_read(rig *r, const void *from, size_t bytes)
{
    void *copy = rumor_arena_alloc(&r->arena, bytes, 1);
    wire_write(r, copy, from, bytes);
    return copy;
}

void *wire_box(rig *r, const rumor_wire *wire, size_t count)
{
    size_t bytes = wire_bytes(wire, count);
    void *box = rig_array(r, RUMOR_BF16, bytes / 2, wire->code_bits > 0 ? 1 : 8);
    wire_write(r, box, memset(rumor_arena_alloc(&r->arena, bytes, 1), 0xFF, bytes), bytes);
    return box;
}

float *wire_floats(rig *r, const float *values, size_t count)
{
    float *array = rig_array(r, RUMOR_FP32, count, 0);
    wire_write(r, array, values, count * sizeof *values);
    return array;
}

static void compare(const float *got, const float *want, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (got[i] != want[i] && !(isnan(got[i]) && isnan(want[i]))) {
            FAIL("value %zu of %zu is %a, not %a", i, count, got[i], want[i]);
        }
    }
}

void assert_floats(rig *r, const float *got, const float *want, size_t count)
{
    compare(wire_read(r, got, count * sizeof *got), want, count);
}

void assert_box(rig *r, const rumor_wire *wire, const void *got, const uint8_t *want, size_t count)
{
    const uint8_t *bytes = wire_read(r, got, wire_bytes(wire, count));
    compare(wire_decode(r, wire, bytes, count), wire_decode(r, wire, want, count), count);
    if (wire->code_bits > 0) {
        assert_memory_equal(bytes, want, wire_bytes(wire, count));
    }
}
