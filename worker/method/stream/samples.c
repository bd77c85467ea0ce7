#include "worker/method/stream/samples.h"

#include <math.h>

#include "common/macros.h"
#include "common/random.h"
#include "common/split.h"
#include "worker/codec/codec.h"

enum { SIZE_SAMPLES = 256 };
/* A leap is this many times the recent changes. A first change has none to compare with, and is one
 * if the weights that it changes are less than this many times as large. */
static const double LEAP_FACTOR = 8;
/* What rounding left out of a leap comes with the next changes, each a tenth of the last or less.
 */
static const double ECHO_FACTOR = 4;
/* Slow enough that the changes of weights which seldom get a gradient are no leaps. */
static const double PEAK_KEPT = 0.75;
static const double SPREAD_KEPT = 0.8; /* in a round */

static size_t count_units(const rumor_cut *cut, uint32_t flight)
{
    return cut->values[flight % cut->fragments] / RUMOR_SAMPLE_VALUES;
}

static uint32_t count_samples(const rumor_cut *cut, uint32_t flight, uint32_t most)
{
    return (uint32_t)RUMOR_MIN(count_units(cut, flight), most);
}

/* Where in the box a sample begins: somewhere in its own share, and elsewhere for another seed. */
static size_t place_of(const rumor_cut *cut, uint32_t flight, uint32_t count, uint32_t index,
                       uint64_t seed)
{
    size_t units = count_units(cut, flight);
    seed = seed * SIZE_SAMPLES + index;
    size_t within = rumor_random_below(&seed, (uint32_t)rumor_split_count(units, count, index));
    return (rumor_split_begin(units, count, index) + within) * RUMOR_SAMPLE_VALUES;
}

static double sum_squares(const float *values)
{
    double sum = 0;
    for (size_t i = 0; i < RUMOR_SAMPLE_VALUES; i++) {
        sum += (double)values[i] * values[i];
    }
    return sum;
}

/* Of one sample of box - minus. `minus` may be NULL. */
static double sum_coded_squares(const rumor_cut *cut, size_t place, const char *box,
                                const char *minus)
{
    static const float signs[] = {1, -1};
    size_t offset = rumor_cut_bytes(cut, place);
    const void *boxes[] = {box + offset, minus ? minus + offset : NULL};
    rumor_terms terms = {.count = minus ? 2 : 1, .boxes = boxes, .weights = signs};
    rumor_coding coding = {.wire = cut->wire, .count = RUMOR_SAMPLE_VALUES};
    _Alignas(16) float values[RUMOR_SAMPLE_VALUES] = {0};
    (void)rumor_codec_unpack_sum(NULL, &coding, &terms, values, NULL, NULL);
    return sum_squares(values);
}

rumor_status rumor_samples_take(const rumor_kit *kit, const rumor_cut *cut, uint32_t flight,
                                rumor_anchor_samples *out, void *stream, rumor_error *err)
{
    uint32_t count = count_samples(cut, flight, RUMOR_ANCHOR_SAMPLES);
    for (uint32_t i = 0; i < count; i++) {
        size_t place = place_of(cut, flight, count, i, flight);
        const rumor_range *range = rumor_cut_ranges(cut, flight);
        for (; place >= range->count; range++) {
            place -= range->count;
        }
        const float *from = rumor_engine_anchor(kit->optimizer) + range->begin + place;
        RUMOR_TRY(
            kit->device->ops->copy(kit->device, out->of[i], from, sizeof out->of[i], stream, err));
    }
    return RUMOR_OK;
}

/* Sample by sample, since a few large weights would hide the rest. */
static bool rivals_the_anchor(const rumor_cut *cut, uint32_t flight, const char *box,
                              const rumor_anchor_samples *anchor)
{
    uint32_t count = count_samples(cut, flight, RUMOR_ANCHOR_SAMPLES);
    uint32_t rivals = 0;
    for (uint32_t i = 0; i < count; i++) {
        double change = sum_coded_squares(cut, place_of(cut, flight, count, i, flight), box, NULL);
        rivals += change * LEAP_FACTOR * LEAP_FACTOR > sum_squares(anchor->of[i]);
    }
    return 4 * rivals > count;
}

bool rumor_samples_find_leap(const rumor_cut *cut, uint32_t flight, const char *box,
                             const rumor_anchor_samples *anchor, rumor_change_history *history)
{
    uint32_t count = count_samples(cut, flight, SIZE_SAMPLES);
    double squares = 0;
    for (uint32_t i = 0; i < count; i++) {
        squares += sum_coded_squares(cut, place_of(cut, flight, count, i, 0), box, NULL);
    }
    double size = sqrt(squares / RUMOR_MAX(count, 1) / RUMOR_SAMPLE_VALUES);
    bool is_echo = history->was_leap && size * ECHO_FACTOR < history->last_size;
    bool is_leap = history->is_known ? is_echo || size > LEAP_FACTOR * history->peak_size
                                     : rivals_the_anchor(cut, flight, box, anchor);
    *history =
        (rumor_change_history){true, is_leap, size, fmax(size, PEAK_KEPT * history->peak_size)};
    return is_leap;
}

void rumor_spread_add(rumor_spread *spread, const rumor_cut *cut, uint32_t flight, const char *own,
                      const char *mean, const rumor_anchor_samples *anchor)
{
    uint32_t count = count_samples(cut, flight, RUMOR_ANCHOR_SAMPLES);
    /* A small fragment has as many samples as a large one. */
    double share = (double)count_units(cut, flight) / RUMOR_MAX(count, 1);
    double kept = pow(SPREAD_KEPT, 1.0 / cut->fragments);
    *spread = (rumor_spread){kept * spread->gaps, kept * spread->anchors};
    for (uint32_t i = 0; i < count; i++) {
        size_t place = place_of(cut, flight, count, i, flight);
        spread->gaps += share * sum_coded_squares(cut, place, own, mean);
        spread->anchors += share * sum_squares(anchor->of[i]);
    }
}

double rumor_spread_disagreement(const rumor_spread *spread, uint32_t nodes)
{
    /* Two nodes are further from each other than from the mean, which has a share of both. */
    return nodes > 1 && spread->anchors > 0
               ? sqrt(2.0 * nodes / (nodes - 1) * spread->gaps / spread->anchors)
               : 0;
}
