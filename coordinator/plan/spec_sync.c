/* A job's `sync`: its defaults, and the combinations that cannot work. */
#include <string.h>

#include "common/defaults.h"
#include "common/placement.h"
#include "common/suggest.h"
#include "common/team.h"
#include "common/wires.h"
#include "coordinator/plan/spec_parts.h"
#include "coordinator/plan/traits.h"

enum { MOST_STEPS = 1000000, OUTER_ROUNDS = 48, STREAM_STALENESS = 8 };
static const char STREAM_WIRE[] = "int4";

uint32_t rumor_spec_replicas_together(const Rumor__V1__JobSpec *spec, uint32_t ranks)
{
    uint32_t replicas = rumor_axis_size(spec->grid, "data");
    if (ranks < 2 || replicas < 2) {
        return 1;
    }
    uint32_t spacing = rumor_axis_move(spec->grid, "data", 0, 1);
    if (ranks % (spacing * replicas) == 0) {
        return replicas;
    }
    return ranks % spacing == 0 && replicas % (ranks / spacing) == 0 ? ranks / spacing : 1;
}

rumor_status rumor_spec_check_group(const char *path, const Rumor__V1__GroupSpec *group,
                                    const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    if (group->size == 0 || group->stride == 0) {
        return rumor_fail(err, RUMOR_INVALID, "%s.%s: must be at least 1", path,
                          group->size == 0 ? "size" : "stride");
    }
    uint32_t replicas = rumor_axis_size(spec->grid, "data");
    if (replicas % ((uint64_t)group->size * group->stride) != 0) {
        return rumor_fail(err, RUMOR_INVALID,
                          "%s: size %u times stride %u does not divide the %u replicas; change the "
                          "group or `workers`",
                          path, group->size, group->stride, replicas);
    }
    return RUMOR_OK;
}

static rumor_status normalize_group(rumor_arena *arena, Rumor__V1__JobSpec *spec, bool suits_pods,
                                    rumor_error *err)
{
    Rumor__V1__SyncSpec *sync = spec->sync;
    RUMOR_TRY(
        rumor_spec_ensure(arena, (void *)&sync->group, &rumor__v1__group_spec__descriptor, err));
    /* GPUs behind one network card should send one model through it, not one each. */
    bool by_pod = suits_pods && !sync->group->has_stride_case;
    uint32_t gpus = spec->launch ? spec->launch->kubernetes->gpus : 0;
    RUMOR_DEFAULT_FIELD(sync->group, size, by_pod ? rumor_spec_replicas_together(spec, gpus) : 1);
    RUMOR_DEFAULT_FIELD(sync->group, stride, 1);
    return rumor_spec_check_group("sync.group", sync->group, spec, err);
}

/* Momentum makes up for a long interval, and does harm at a short one. */
static double momentum_for(uint64_t interval)
{
    return interval < 2 ? 0 : interval < 3 ? 0.3 : interval < 16 ? 0.5 : 0.6;
}

static rumor_status check_outer_ranges(const Rumor__V1__OuterSpec *outer, rumor_error *err)
{
    RUMOR_TRY(rumor_spec_range("sync.outer.every", outer->every, 1, MOST_STEPS, err));
    RUMOR_TRY(rumor_spec_range("sync.outer.momentum", outer->momentum, 0, 0.9999, err));
    return rumor_spec_range("sync.outer.lr", outer->lr, 1e-6, 1000, err);
}

/* Every fragment's mean is a Nesterov step, whether the job says so or not. */
static rumor_status normalize_streamed_outer(rumor_arena *arena, Rumor__V1__SyncSpec *sync,
                                             rumor_error *err)
{
    RUMOR_TRY(
        rumor_spec_ensure(arena, (void *)&sync->outer, &rumor__v1__outer_spec__descriptor, err));
    Rumor__V1__OuterSpec *outer = sync->outer;
    outer->kind = *outer->kind ? outer->kind : "nesterov";
    RUMOR_DEFAULT_FIELD(outer, every, 1);
    if (strcmp(outer->kind, "nesterov") != 0 || outer->every != 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.outer.%s: `%s` takes a `nesterov` step with every fragment; set "
                          "only sync.outer.momentum and sync.outer.lr",
                          outer->every != 1 ? "every" : "kind", sync->algorithm);
    }
    RUMOR_DEFAULT_FIELD(outer, momentum, momentum_for(sync->every));
    RUMOR_DEFAULT_FIELD(outer, lr, 1);
    return check_outer_ranges(outer, err);
}

static rumor_status check_local_outer(const Rumor__V1__SyncSpec *sync, const rumor_traits *traits,
                                      rumor_error *err)
{
    if (!traits->uses_graph) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.outer.kind: under `%s` all nodes share one anchor; use `nesterov`, "
                          "or the algorithm `%s`",
                          sync->algorithm, rumor_traits_suggest(RUMOR_ABILITY_GRAPH));
    }
    if (sync->outer->every != 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.outer.every: a `local` step is taken in every round; leave it "
                          "out, and set sync.every");
    }
    return RUMOR_OK;
}

static rumor_status normalize_outer(const Rumor__V1__SyncSpec *sync, const rumor_traits *traits,
                                    rumor_error *err)
{
    enum { SLOWMO, NESTEROV, LOCAL };
    const struct {
        const char *name;
        double momentum;
        double lr;
    } kinds[] = {[SLOWMO] = {"slowmo", 0.5, 1},
                 [NESTEROV] = {"nesterov", 0.9, 0.7},
                 [LOCAL] = {"local", sync->every > 4 ? momentum_for(sync->every) : 0,
                            sync->every >= 16 ? 0.8 : 1}};
    Rumor__V1__OuterSpec *outer = sync->outer;
    size_t kind = 0;
    outer->kind = *outer->kind ? outer->kind : "slowmo";
    RUMOR_TRY(RUMOR_CHOOSE("sync.outer.kind", "outer step", outer->kind, kinds, &kind, err));
    /* DiLoCo: many local steps, and an outer step at every mean. */
    bool diloco = kind == NESTEROV && sync->every > 1 &&
                  rumor_traits_can(traits, RUMOR_ABILITY_MEAN_OF_MODELS);
    RUMOR_DEFAULT_FIELD(outer, every, diloco || kind == LOCAL ? 1 : OUTER_ROUNDS);
    RUMOR_DEFAULT_FIELD(outer, momentum, kinds[kind].momentum);
    RUMOR_DEFAULT_FIELD(outer, lr, kinds[kind].lr);
    RUMOR_TRY(kind == LOCAL ? check_local_outer(sync, traits, err) : RUMOR_OK);
    return check_outer_ranges(outer, err);
}

static rumor_status check_wire(const rumor_traits *traits, const rumor_wire *wire, rumor_error *err)
{
    if (rumor_traits_can(traits, RUMOR_ABILITY_MEAN_OF_MODELS) && wire != rumor_wires) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.wire: `%s` takes an exact mean, which %s would round; use %s, or "
                          "the algorithm `%s`",
                          traits->name, wire->name, rumor_wires->name,
                          rumor_traits_suggest(RUMOR_ABILITY_OVERLAP));
    }
    if (traits->uses_graph && rumor_wire_value_bytes(wire) < 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.wire: `%s` sends the weights themselves, for which %s is too "
                          "coarse; use 8 bits or more, or the algorithm `%s`",
                          traits->name, wire->name, rumor_traits_suggest(RUMOR_ABILITY_LOCK_STEP));
    }
    return RUMOR_OK;
}

static rumor_status check_fragments(const Rumor__V1__SyncSpec *sync, const rumor_traits *traits,
                                    rumor_error *err)
{
    RUMOR_TRY(rumor_spec_range("sync.fragments", sync->fragments, 1, RUMOR_MOST_FRAGMENTS, err));
    if (sync->fragments > 1 && !traits->uses_graph) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.fragments: `%s` has no such setting; leave it out, or use the "
                          "algorithm `%s`",
                          traits->name, rumor_traits_suggest(RUMOR_ABILITY_GRAPH));
    }
    if (sync->fragments > sync->every) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.fragments: a step starts one at most, so %u need a sync.every of "
                          "at least that, not %u",
                          sync->fragments, sync->every);
    }
    return RUMOR_OK;
}

static rumor_status check_algorithm(const Rumor__V1__SyncSpec *sync, const rumor_traits *traits,
                                    rumor_error *err)
{
    const char *overlapping = rumor_traits_suggest(RUMOR_ABILITY_OVERLAP);
    const char *averaging = rumor_traits_suggest(RUMOR_ABILITY_MEAN_OF_MODELS);
    if (!traits->overlaps && sync->staleness > 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.staleness: `%s` waits for every worker, so none can run ahead; use "
                          "0 or 1, or the algorithm `%s`",
                          sync->algorithm, overlapping);
    }
    if (traits->lock_step && sync->every != 1) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.every: `%s` averages gradients at every step; to average "
                          "every %u steps use the algorithm `%s`",
                          sync->algorithm, sync->every, averaging);
    }
    if (traits->lock_step && sync->outer) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.outer: under `%s` the replicas never differ; use the "
                          "algorithm `%s` or `%s`",
                          sync->algorithm, averaging, overlapping);
    }
    return RUMOR_OK;
}

static rumor_status check_stream(const Rumor__V1__JobSpec *spec, rumor_error *err)
{
    const Rumor__V1__SyncSpec *sync = spec->sync;
    uint32_t nodes = rumor_axis_size(spec->grid, "data") / sync->group->size;
    if (nodes > RUMOR_MOST_MESHED) {
        return rumor_fail(err, RUMOR_INVALID,
                          "sync.algorithm: `%s` connects every node to every other, and takes %d "
                          "at most, not %u; set sync.group.size, or use the algorithm `%s`",
                          sync->algorithm, RUMOR_MOST_MESHED, nodes,
                          rumor_traits_suggest(RUMOR_ABILITY_GRAPH));
    }
    return rumor_spec_range("sync.every", sync->every, 1, RUMOR_MOST_FRAGMENTS, err);
}

rumor_status rumor_spec_normalize_outer(rumor_arena *arena, Rumor__V1__SyncSpec *sync,
                                        rumor_error *err)
{
    const rumor_traits *traits = rumor_traits_of(sync->algorithm);
    if (rumor_traits_can(traits, RUMOR_ABILITY_STREAM)) {
        return normalize_streamed_outer(arena, sync, err);
    }
    return sync->outer ? normalize_outer(sync, traits, err) : RUMOR_OK;
}

bool rumor_sync_is_auto(const Rumor__V1__SyncSpec *sync)
{
    return strcmp(sync->algorithm, RUMOR_AUTO) == 0;
}

static rumor_status normalize_auto(rumor_arena *arena, Rumor__V1__JobSpec *spec, rumor_error *err)
{
    const Rumor__V1__SyncSpec *sync = spec->sync;
    const char *field = *sync->wire                ? "wire"
                        : sync->has_every_case     ? "every"
                        : sync->has_staleness_case ? "staleness"
                        : sync->has_fragments_case ? "fragments"
                        : sync->outer              ? "outer"
                                                   : NULL;
    if (field) {
        return rumor_fail(
            err, RUMOR_INVALID,
            "sync.%s: `%s` chooses this itself; leave it out, or name another algorithm", field,
            RUMOR_AUTO);
    }
    return normalize_group(arena, spec, true, err);
}

static rumor_status find_method(const char *name, const rumor_traits **out, rumor_error *err)
{
    enum { MOST_NAMES = 16 };
    const char *names[MOST_NAMES] = {RUMOR_AUTO};
    size_t count = 1;
    for (; count <= rumor_method_count && count < MOST_NAMES; count++) {
        names[count] = rumor_methods[count - 1].name;
    }
    size_t index = 0;
    RUMOR_TRY(rumor_choose("sync.algorithm", "algorithm", name, (const void *)names, count,
                           sizeof *names, &index, err));
    *out = index > 0 ? &rumor_methods[index - 1] : NULL;
    return RUMOR_OK;
}

rumor_status rumor_spec_normalize_sync(rumor_arena *arena, Rumor__V1__JobSpec *spec,
                                       rumor_error *err)
{
    RUMOR_TRY(
        rumor_spec_ensure(arena, (void *)&spec->sync, &rumor__v1__sync_spec__descriptor, err));
    Rumor__V1__SyncSpec *sync = spec->sync;
    if (!*sync->algorithm) {
        bool leaves_choice = rumor_spec_is_blank(sync) && rumor_spec_is_blank(spec->topology);
        sync->algorithm = leaves_choice ? RUMOR_AUTO : (char *)rumor_methods->name;
    }
    const rumor_traits *traits = NULL;
    RUMOR_TRY(find_method(sync->algorithm, &traits, err));
    if (!traits) {
        return normalize_auto(arena, spec, err);
    }
    bool streams = rumor_traits_can(traits, RUMOR_ABILITY_STREAM);
    sync->wire = *sync->wire ? sync->wire : (char *)(streams ? STREAM_WIRE : rumor_wires->name);
    RUMOR_DEFAULT_FIELD(sync, every, 1);
    RUMOR_DEFAULT_FIELD(sync, staleness, streams ? STREAM_STALENESS : 1);
    RUMOR_DEFAULT_FIELD(sync, fragments, 1);

    const rumor_wire *wire = NULL;
    RUMOR_TRY(rumor_wire_find(sync->wire, &wire, err));
    RUMOR_TRY(rumor_spec_range("sync.every", sync->every, 1, MOST_STEPS, err));
    RUMOR_TRY(rumor_spec_range("sync.staleness", sync->staleness, 0, MOST_STEPS, err));
    RUMOR_TRY(check_wire(traits, wire, err));
    RUMOR_TRY(check_algorithm(sync, traits, err));
    RUMOR_TRY(check_fragments(sync, traits, err));
    bool suits_pods = streams || (!traits->lock_step && sync->staleness <= 1);
    RUMOR_TRY(normalize_group(arena, spec, suits_pods, err));
    RUMOR_TRY(streams ? check_stream(spec, err) : RUMOR_OK);
    return rumor_spec_normalize_outer(arena, sync, err);
}
