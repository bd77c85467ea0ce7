/* What a setting costs: in time for each step, and in steps for a given loss. */
#include <math.h>

#include "common/team.h"
#include "coordinator/plan/choice/choice.h"

/* Until steps have been timed. */
static const double ASSUMED_STEP_SECONDS = 0.15;
/* What a loss costs everyone in lock step: steps that are cut short or waited for, and exchanges
 * that no longer hide, since epochs are new and the gradients also go to the worker that heals. */
static const double STEPS_A_LOSS = 3, EXCHANGES_A_LOSS = 20;
/* Shorter steps are mostly overhead on a shared processor, which no method hides. */
static const double SHORTEST_STEP_SECONDS = 0.01;
/* Of a link's rate, and of the step during which buckets can travel. */
static const double USABLE_RATE = 0.87, BACKWARD_SHARE = 0.45;
/* Gradients travel in buckets of at least so many values, and the last leaves after that pass. */
enum { EXACT_BUCKET = 256 << 10, ROUNDED_BUCKET = 32 << 10, MOST_BUCKETS = 8 };
static const double CPU_CODEC_SECONDS = 1.5e-9, GPU_CODEC_SECONDS = 2e-11;
enum { FRAGMENTS_IN_FLIGHT = 3 };

typedef struct {
    double usual, slowest, mean;
} pace;

static pace pace_of(const rumor_conditions *conditions)
{
    if (conditions->step_seconds == 0) {
        return (pace){ASSUMED_STEP_SECONDS, ASSUMED_STEP_SECONDS, ASSUMED_STEP_SECONDS};
    }
    return (pace){fmax(conditions->step_seconds, SHORTEST_STEP_SECONDS),
                  fmax(conditions->slowest_step_seconds, SHORTEST_STEP_SECONDS),
                  fmax(conditions->mean_step_seconds, SHORTEST_STEP_SECONDS)};
}

static double model_bytes(const rumor_conditions *conditions, const rumor_wire *wire)
{
    return conditions->parameters * rumor_wire_value_bytes(wire);
}

static double sending_seconds(double bytes, double bytes_per_second)
{
    return bytes / (USABLE_RATE * bytes_per_second);
}

/* A reduce-scatter and an all-gather, in models sent by each member. */
static double allreduce_models(double members)
{
    return 2 * (members - 1) / members;
}

static double collective_latency(const rumor_conditions *conditions, double members)
{
    return ceil(log2(members)) * conditions->round_trip_seconds;
}

static double reducing_seconds(const rumor_conditions *conditions, const rumor_wire *wire)
{
    double replicas = conditions->replicas;
    double island = conditions->island_size;
    double models = 2 * (replicas - island) / replicas;
    if (wire == rumor_wires && replicas > island) {
        /* NCCL's rings leave each machine only once. */
        bool by_nccl = conditions->on_gpu && !conditions->has_tls_routes;
        models = allreduce_models(replicas) / (by_nccl ? island : 1);
    }
    return sending_seconds(models * model_bytes(conditions, wire),
                           conditions->slowest_bytes_per_second);
}

double rumor_forecast_exact_seconds(const rumor_conditions *conditions)
{
    return reducing_seconds(conditions, rumor_wires) +
           collective_latency(conditions, conditions->replicas);
}

/* Rounding slows small gradients beside large ones: hardly in 8 bits, and somewhat in 4. */
static double rounding_penalty(const rumor_wire *wire)
{
    return 1 + 0.009 * pow(log2(sizeof(float) / rumor_wire_value_bytes(wire)), 2);
}

static double coding_seconds(const rumor_conditions *conditions, const rumor_wire *wire)
{
    double each = conditions->on_gpu ? GPU_CODEC_SECONDS : CPU_CODEC_SECONDS;
    return wire == rumor_wires ? 0 : conditions->parameters * each;
}

static rumor_forecast in_lock_step(const rumor_conditions *conditions, const rumor_wire *wire)
{
    wire = conditions->replicas > RUMOR_MOST_MESHED ? rumor_wires : wire;
    pace step = pace_of(conditions);
    double sending = reducing_seconds(conditions, wire);
    double buckets =
        floor(conditions->parameters / (wire == rumor_wires ? EXACT_BUCKET : ROUNDED_BUCKET));
    buckets = conditions->is_sharded || conditions->hides_nothing
                  ? 1
                  : fmin(fmax(buckets, 1), MOST_BUCKETS);
    double exposed = fmax(sending - BACKWARD_SHARE * step.slowest, sending / buckets);
    double latency = collective_latency(conditions, conditions->replicas);
    if (wire != rumor_wires) {
        /* Slices go straight to their owners and back, however many there are. */
        latency = fmin(latency, 2 * conditions->round_trip_seconds);
    }
    double seconds = step.slowest + exposed + coding_seconds(conditions, wire) + latency;
    double loss_seconds = STEPS_A_LOSS * seconds + EXCHANGES_A_LOSS * sending;
    double repeated = fmin(loss_seconds * conditions->losses_a_second, 1);
    return (rumor_forecast){seconds * (1 + repeated), rounding_penalty(wire)};
}

/* Fitted to the loss of a small GPT on 4, 8 and 16 nodes, which is hard on local steps. */
static double drift_penalty(const rumor_traits *traits, double nodes, double interval)
{
    double on_four =
        traits->uses_graph ? 0.35 * pow(interval, 0.85) : 0.3 + 0.04 * pow(interval, 0.7);
    return 1 + on_four * pow(fmin(fmax(nodes, 4), 16) / 4, 0.8);
}

/* The ranks of a group pool their rates. */
static double round_seconds(const rumor_conditions *conditions, const rumor_setting *setting)
{
    double nodes = (double)conditions->replicas / setting->group_size;
    double bytes = nodes > 1 ? model_bytes(conditions, setting->wire) / setting->group_size : 0;
    double slowest = sending_seconds(bytes, conditions->slowest_bytes_per_second);
    if (setting->traits->uses_graph) {
        return slowest * setting->peers;
    }
    if (!setting->traits->overlaps) {
        return slowest * allreduce_models(nodes) + collective_latency(conditions, nodes);
    }
    /* A node with a slow link owns nothing, and only sends its own model. */
    return fmax(slowest, sending_seconds(bytes * allreduce_models(nodes),
                                         conditions->mean_bytes_per_second));
}

static rumor_forecast in_background(const rumor_conditions *conditions,
                                    const rumor_setting *setting)
{
    const rumor_traits *traits = setting->traits;
    pace step = pace_of(conditions);
    bool skips = setting->staleness > 1 && (traits->uses_graph || !conditions->is_sharded);
    double seconds = (skips ? step.usual : step.slowest) +
                     coding_seconds(conditions, setting->wire) / setting->every;
    double fragments = traits->uses_graph ? setting->fragments : setting->every;
    double steps_apart = setting->every / fragments;
    double sending = round_seconds(conditions, setting) / fragments;
    double delay = sending + conditions->round_trip_seconds;

    double interval = setting->every;
    if (!traits->overlaps || setting->staleness == 0) {
        seconds += (traits->overlaps ? delay : sending) / steps_apart;
    } else if (traits->uses_graph || setting->staleness == 1) {
        seconds = fmax(seconds, fmax(delay / setting->staleness, delay / steps_apart));
    } else {
        /* Steps start fewer fragments before they wait, and those queue behind each other. */
        double spacing = fmax(sending, delay / FRAGMENTS_IN_FLIGHT);
        delay = spacing > seconds ? FRAGMENTS_IN_FLIGHT * spacing : delay;
        seconds = fmax(seconds, delay / setting->staleness);
        interval *= fmax(spacing / seconds, 1);
    }
    if (traits->uses_graph) {
        /* A round needs every peer's model, so rounds come no faster than the slowest steps. */
        interval = fmax(interval, step.slowest / seconds);
    }
    double lateness = traits->overlaps ? fmax(delay / seconds - 1, 0) : 0;
    /* What is rounded off a model is not lost, but sent later. */
    double rounding = 1 + (rounding_penalty(setting->wire) - 1) / 3;
    double nodes = (double)conditions->replicas / setting->group_size;
    double skipped = skips ? fmax(step.mean / step.usual, 1) : 1;
    return (rumor_forecast){seconds,
                            drift_penalty(traits, nodes, interval + lateness) * rounding * skipped};
}

rumor_forecast rumor_forecast_of(const rumor_conditions *conditions, const rumor_setting *setting)
{
    return setting->traits->lock_step ? in_lock_step(conditions, setting->wire)
                                      : in_background(conditions, setting);
}
