/* What Adam makes of small gradients that share a block, and so a scale, with a large one.
 *
 * Random rounding turns them into rare whole steps with the right mean. Adam's second moment takes
 * in that noise, so their weights move more slowly than with exact gradients, and never faster. */
#include "tests/unit/optim/wire_reference.h"

enum { COUNT = 16 * RUMOR_BLOCK, STEPS = 300 };

typedef struct {
    double mean;
    double root_mean_square;
    double backwards; /* the most that any weight went the wrong way */
} travel;

/* How far the small gradients' weights go, as a share of how far they would on an exact wire. */
static travel train(const char *wire_name, double smaller_by)
{
    const rumor_wire *wire = wire_named(wire_name);
    rig r = {.description = "{'kind':'adam','lr':1}", .sizes = {COUNT}};
    rig_open(&r);
    double gradients[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        gradients[i] = i % RUMOR_BLOCK == 0 ? -1 : -1 / smaller_by;
    }
    rig_put(&r, r.gradients[0], RUMOR_FP32, gradients, COUNT);
    void *box = wire_box(&r, wire, COUNT);
    float *received = rig_flat(&r, RUMOR_FP32);
    const double one = 1;
    for (uint64_t step = 0; step < STEPS; step++) {
        rumor_coding coding = {wire, 0, COUNT, rumor_codec_random(&step, 1), NULL};
        ASSERT_OK(rumor_engine_gather_box(r.optimizer, NULL, false, wire, coding.rounding, box,
                                          NULL, &err));
        ASSERT_OK(rumor_codec_unpack(&r.device, &coding, box, received, NULL, &err));
        rumor_update update = {.lr_scale = 1,
                               .delta_scale = 1,
                               .reduced = received,
                               .replicas = &one,
                               .present = &one};
        rig_update(&r, &update, NULL);
    }
    const double *weights = rig_weights(&r, 0);
    const double small_count = COUNT - (double)COUNT / RUMOR_BLOCK;
    travel found = {0};
    for (size_t i = 0; i < COUNT; i++) {
        double share = i % RUMOR_BLOCK == 0 ? 0 : weights[i] / STEPS;
        found.mean += share / small_count;
        found.root_mean_square += share * share / small_count;
        found.backwards = fmax(found.backwards, -share);
    }
    found.root_mean_square = sqrt(found.root_mean_square);
    rig_close(&r);
    return found;
}

/* A gradient of p steps, with p below 1, arrives with a chance of p, and Adam divides by sqrt(p).
 * Each case has time for many arrivals. */
static void drowned_gradients_are_slowed_and_never_amplified(void **state)
{
    (void)state;
    const struct {
        const char *wire;
        double smaller_by;
        double steps;
    } cases[] = {{"int8", 10, 12.7}, {"int8", 1e3, 0.127}, {"int4", 10, 0.7}, {"int4", 100, 0.07}};
    for (size_t i = 0; i < RUMOR_COUNT(cases); i++) {
        travel found = train(cases[i].wire, cases[i].smaller_by);
        double expected = sqrt(fmin(cases[i].steps, 1));
        print_message("%s, %g times smaller: %.3f of the way\n", cases[i].wire, cases[i].smaller_by,
                      found.mean);
        assert_true(found.mean > 0.7 * expected && found.mean < 1.1 * expected);
        assert_true(found.root_mean_square < 1.01 && found.backwards == 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(drowned_gradients_are_slowed_and_never_amplified),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
