/* The codecs that stand alone: against the plain reference, and what they promise. */
#include <float.h>

#include "common/random.h"
#include "tests/unit/optim/wire_reference.h"

/* More than a chunk, and not whole warps. */
enum { COUNT = RUMOR_CHUNK + 5 * RUMOR_BLOCK, BEGIN = 7 * RUMOR_BLOCK, FEW = 4 * RUMOR_BLOCK };

static rig r;
static uint64_t seed;
static const rumor_wire *wire;

static int open_rig(void **state)
{
    (void)state;
    r = (rig){.description = "{}"};
    seed = 1;
    rig_open(&r);
    return 0;
}

static int close_rig(void **state)
{
    (void)state;
    rig_close(&r);
    return 0;
}

static rumor_rounding random_by(uint64_t number)
{
    return rumor_codec_random(&number, 1);
}

/* Through the device's box and back to the host. */
static float *round_trip(const rumor_coding *coding, const float *from, void *box)
{
    ASSERT_OK(rumor_codec_pack(&r.device, coding, from, box, NULL, &err));
    return wire_decode(&r, wire, wire_read(&r, box, wire_bytes(wire, coding->count)),
                       coding->count);
}

/* Every size that a float can have, and blocks of the awkward values. */
static float *hard_values(void)
{
    const float awkward[] = {0,        -0.0F,     FLT_MAX, -FLT_MAX, FLT_MIN,  FLT_TRUE_MIN,
                             INFINITY, -INFINITY, NAN,     65520,    0x1p-25F, 0x1p-108F};
    float *values = wire_values(&r, &seed, COUNT, 127);
    memcpy(values, wire_values(&r, &seed, COUNT / 2, 20), COUNT / 2 * sizeof *values);
    for (size_t i = 0; i < RUMOR_COUNT(awkward); i++) {
        float *blocks = values + 2 * i * RUMOR_BLOCK;
        for (size_t j = 0; j < RUMOR_BLOCK; j++) {
            blocks[j] = j % 3 ? awkward[i] : 0;
        }
        blocks[RUMOR_BLOCK + rumor_random_below(&seed, RUMOR_BLOCK)] = awkward[i];
    }
    return values;
}

static void packing_and_unpacking_give_the_references_bits(void **state)
{
    (void)state;
    const float *values = hard_values();
    float *from = wire_floats(&r, values, COUNT);
    float *to = wire_floats(&r, values, COUNT);
    for (int random = 0; random < 2; random++) {
        rumor_coding coding = {wire, BEGIN, COUNT, {random, rumor_random_next(&seed)}, NULL};
        const uint8_t *want = wire_encode(&r, &coding, values);
        void *box = wire_box(&r, wire, COUNT);
        ASSERT_OK(rumor_codec_pack(&r.device, &coding, from, box, NULL, &err));
        assert_box(&r, wire, box, want, COUNT);
        ASSERT_OK(rumor_codec_unpack(&r.device, &coding, box, to, NULL, &err));
        assert_floats(&r, to, wire_decode(&r, wire, want, COUNT), COUNT);
    }
}

static void the_host_gives_the_devices_bytes(void **state)
{
    (void)state;
    const float *values = hard_values();
    rumor_coding coding = {wire, BEGIN, COUNT, random_by(1), NULL};
    uint8_t *on_host = RUMOR_NEW(&r.arena, uint8_t, wire_bytes(wire, COUNT));
    void *box = wire_box(&r, wire, COUNT);
    ASSERT_OK(rumor_codec_pack(NULL, &coding, values, on_host, NULL, &err));
    round_trip(&coding, wire_floats(&r, values, COUNT), box);
    assert_box(&r, wire, box, on_host, COUNT);
}

static void zeros_stay_zeros_and_finite_values_alone_stay_finite(void **state)
{
    (void)state;
    const float *values = hard_values();
    float *from = wire_floats(&r, values, COUNT);
    for (int random = 0; random < 2; random++) {
        rumor_coding coding = {wire, 0, COUNT, {random, 5}, NULL};
        const float *got = round_trip(&coding, from, wire_box(&r, wire, COUNT));
        for (size_t i = 0; i < COUNT; i++) {
            assert_int_equal(!isfinite(got[i]), !isfinite(values[i]));
            assert_true(values[i] != 0 || got[i] == 0);
        }
    }
}

static void a_sum_is_taken_in_order_and_rounded_once(void **state)
{
    (void)state;
    enum { BOXES = 4, UNREAD = 2 };
    const float weights[BOXES] = {0.3F, -1.7F, 0, 0.01F};
    /* A wire of floats also takes a count that ends inside a block. */
    size_t count = wire->code_bits > 0 ? COUNT : COUNT - 3;
    rumor_coding coding = {wire, BEGIN, count, {wire->code_bits > 0, 9}, NULL};
    float *sum = wire_values(&r, &seed, count, 3);
    void *boxes[BOXES] = {0};
    rumor_terms terms = {wire_floats(&r, sum, count), BOXES, (const void *const *)boxes, weights};
    for (size_t box = 0; box < BOXES; box += box + 1 == UNREAD ? 2 : 1) {
        const uint8_t *bytes = wire_encode(&r, &coding, wire_values(&r, &seed, count, 3));
        const float *term = wire_decode(&r, wire, bytes, count);
        boxes[box] = wire_box(&r, wire, count);
        wire_write(&r, boxes[box], bytes, wire_bytes(wire, count));
        for (size_t i = 0; i < count; i++) {
            sum[i] += weights[box] * term[i];
        }
    }
    float *floats = rig_array(&r, RUMOR_FP32, count, 0);
    ASSERT_OK(rumor_codec_unpack_sum(&r.device, &coding, &terms, floats, NULL, &err));
    assert_floats(&r, floats, sum, count);
    ASSERT_OK(rumor_codec_pack_sum(&r.device, &coding, &terms, boxes[1], NULL, &err));
    assert_box(&r, wire, boxes[1], wire_encode(&r, &coding, sum), count);
}

static void one_overflow_survives_the_mean_of_many(void **state)
{
    (void)state;
    float values[FEW] = {[3] = NAN, [40] = -INFINITY};
    rumor_coding coding = {wire, 0, FEW, random_by(2), NULL};
    void *boxes[] = {wire_box(&r, wire, FEW), wire_box(&r, wire, FEW)};
    round_trip(&coding, wire_floats(&r, values, FEW), boxes[0]);
    round_trip(&coding, wire_floats(&r, wire_values(&r, &seed, FEW, 0), FEW), boxes[1]);
    rumor_terms terms = {NULL, 2, (const void *const *)boxes, (const float[]){1e-6F, 1}};
    ASSERT_OK(rumor_codec_pack_sum(&r.device, &coding, &terms, boxes[1], NULL, &err));
    const float *mean = wire_decode(&r, wire, wire_read(&r, boxes[1], wire_bytes(wire, FEW)), FEW);
    for (size_t i = 0; i < FEW; i++) {
        assert_int_equal(isfinite(mean[i]) != 0, i != 3 && i != 40);
    }
}

/* The most by which two neighbouring values of the wire differ around values[i]. */
static double spacing(const float *values, size_t i)
{
    if (wire->code_bits == 0) {
        return wire->dtype == RUMOR_FP16   ? fmax(fabsf(values[i]) * 0x1p-10, 0x1p-24)
               : wire->dtype == RUMOR_BF16 ? fabsf(values[i]) * 0x1p-7
                                           : 0;
    }
    double largest = 0;
    for (size_t j = 0; j < RUMOR_BLOCK; j++) {
        largest = fmax(largest, fabsf(values[i - i % RUMOR_BLOCK + j]));
    }
    return largest / ((1 << (wire->code_bits - 1)) - 1) * (1 + 0x1p-7);
}

static void the_error_is_half_a_step_to_nearest_and_one_at_random(void **state)
{
    (void)state;
    const float *values = wire_values(&r, &seed, COUNT, wire->dtype == RUMOR_FP16 ? 15 : 90);
    float *from = wire_floats(&r, values, COUNT);
    for (int random = 0; random < 2; random++) {
        rumor_coding coding = {wire, 0, COUNT, {random, 3}, NULL};
        const float *got = round_trip(&coding, from, wire_box(&r, wire, COUNT));
        for (size_t i = 0; i < COUNT; i++) {
            assert_true(fabs((double)got[i] - values[i]) <=
                        spacing(values, i) * (random ? 1 : 0.5001));
        }
    }
}

/* Errors are counted in steps, where their deviation is at most 1/2. The limits are five deviations
 * of each mean. Values of one block, and successive keys, are compared too.
 */
static void random_rounding_is_unbiased_and_independent(void **state)
{
    (void)state;
    enum { KEYS = 400 };
    const float *values = wire_values(&r, &seed, FEW, 15);
    float *from = wire_floats(&r, values, FEW);
    void *box = wire_box(&r, wire, FEW);
    double errors[2][FEW] = {0};
    double sums[FEW] = {0};
    double overall[4] = {0};
    for (uint64_t key = 0; key < KEYS; key++) {
        const float *got =
            round_trip(&(rumor_coding){wire, 0, FEW, random_by(key), NULL}, from, box);
        double *now = errors[key % 2];
        for (size_t i = 0; i < FEW; i++) {
            now[i] = ((double)got[i] - values[i]) / fmax(spacing(values, i), DBL_MIN);
            sums[i] += now[i];
        }
        for (size_t i = 0; i < FEW; i++) {
            overall[0] += values[i] < 0 ? -now[i] : now[i];
            overall[1] += 2 * now[i] * now[(i + 1) % FEW];
            overall[2] += 2 * now[i] * now[(i + RUMOR_BLOCK / 2) % FEW];
            overall[3] += 2 * now[i] * errors[1 - key % 2][i];
        }
    }
    for (size_t i = 0; i < FEW; i++) {
        assert_true(fabs(sums[i]) < 2.5 * sqrt(KEYS));
    }
    for (size_t i = 0; i < RUMOR_COUNT(overall); i++) {
        assert_true(fabs(overall[i]) < 2.5 * sqrt(KEYS * FEW));
    }
}

static void a_residual_keeps_the_sum_and_outlives_an_overflow(void **state)
{
    (void)state;
    enum { ROUNDS = 30 };
    rumor_coding coding = {
        .wire = wire, .count = FEW, .residual = rig_array(&r, RUMOR_FP32, FEW, 0)};
    float *from = wire_floats(&r, (const float[FEW]){[5] = INFINITY}, FEW);
    void *box = wire_box(&r, wire, FEW);
    round_trip(&coding, from, box);
    double owed[FEW] = {0};
    for (int round = 0; round < ROUNDS; round++) {
        const float *values = wire_values(&r, &seed, FEW, 0);
        wire_write(&r, from, values, FEW * sizeof *values);
        const float *sent = round_trip(&coding, from, box);
        for (size_t i = 0; i < FEW; i++) {
            owed[i] += (double)values[i] - sent[i];
        }
    }
    const double *residual = rig_get(&r, coding.residual, RUMOR_FP32, FEW);
    for (size_t i = 0; i < FEW; i++) {
        assert_true(fabs(owed[i] - residual[i]) < ROUNDS * FLT_EPSILON);
        assert_true(fabs(residual[i]) < 0.08);
    }
}

/* Just above a scale's reach, one value in many thousands would round up past the largest code. */
static void the_largest_code_never_wraps_around(void **state)
{
    (void)state;
    enum { MANY = 1 << 18 };
    float *values = RUMOR_NEW(&r.arena, float, MANY);
    float reach = wire->code_bits == 4 ? 7 : 127;
    for (size_t i = 0; i < MANY; i++) {
        float scale = 1 + (float)(i / RUMOR_BLOCK % 128) / 128;
        values[i] = nextafterf(nextafterf(reach * scale, INFINITY), INFINITY);
    }
    rumor_coding coding = {wire, 0, MANY, random_by(6), NULL};
    uint8_t *box = RUMOR_NEW(&r.arena, uint8_t, wire_bytes(wire, MANY));
    float *got = RUMOR_NEW(&r.arena, float, MANY);
    ASSERT_OK(rumor_codec_pack(NULL, &coding, values, box, NULL, &err));
    ASSERT_OK(rumor_codec_unpack(NULL, &coding, box, got, NULL, &err));
    for (size_t i = 0; i < MANY; i++) {
        assert_true(got[i] > 0.8F * values[i]);
    }
}

/* From this size on, the CPU writes past its cache. */
static void a_large_run_equals_its_pieces(void **state)
{
    (void)state;
    enum { LARGE = 1 << 20, HALF = LARGE / 2 };
    assert_true(rumor_is_worth_sending(LARGE) && !rumor_is_worth_sending(HALF));
    const float *values = wire_values(&r, &seed, LARGE, 4);
    float *floats[2];
    for (size_t i = 0; i < 2; i++) {
        floats[i] = aligned_alloc(64, LARGE * sizeof(float));
    }
    uint8_t *box = aligned_alloc(64, LARGE * sizeof(float));
    for (size_t count = HALF; count <= LARGE; count += HALF) {
        for (size_t begin = 0; begin < LARGE; begin += count) {
            rumor_coding coding = {wire, begin, count, random_by(4), NULL};
            uint8_t *piece = box + wire_bytes(wire, begin);
            ASSERT_OK(rumor_codec_pack(NULL, &coding, values + begin, piece, NULL, &err));
            ASSERT_OK(rumor_codec_unpack(NULL, &coding, piece, floats[count / LARGE] + begin, NULL,
                                         &err));
        }
    }
    assert_memory_equal(floats[0], floats[1], LARGE * sizeof(float));
    free(box);
    free(floats[0]);
    free(floats[1]);
}

static void broken_blocks_and_too_many_boxes_are_refused(void **state)
{
    (void)state;
    rumor_coding coding = {.wire = wire_named("int8"), .count = RUMOR_BLOCK + 1};
    ASSERT_FAILS(rumor_codec_pack(&r.device, &coding, NULL, NULL, NULL, &err), RUMOR_INTERNAL,
                 "not whole blocks of int8");
    coding = (rumor_coding){.wire = wire};
    ASSERT_OK(rumor_codec_pack(&r.device, &coding, NULL, NULL, NULL, &err));
    rumor_terms terms = {.count = RUMOR_MAX_INBOXES + 1};
    ASSERT_FAILS(rumor_codec_pack_sum(&r.device, &coding, &terms, NULL, NULL, &err), RUMOR_INTERNAL,
                 "at most 128 boxes");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, open_rig, close_rig)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(packing_and_unpacking_give_the_references_bits),
        TEST(the_host_gives_the_devices_bytes),
        TEST(zeros_stay_zeros_and_finite_values_alone_stay_finite),
        TEST(a_sum_is_taken_in_order_and_rounded_once),
        TEST(one_overflow_survives_the_mean_of_many),
        TEST(the_error_is_half_a_step_to_nearest_and_one_at_random),
        TEST(random_rounding_is_unbiased_and_independent),
        TEST(a_residual_keeps_the_sum_and_outlives_an_overflow),
        TEST(the_largest_code_never_wraps_around),
        TEST(a_large_run_equals_its_pieces),
        TEST(broken_blocks_and_too_many_boxes_are_refused),
    };
    return run_on_every_wire(tests, RUMOR_COUNT(tests), &wire);
}
