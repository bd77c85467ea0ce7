#include "coordinator/launch/claims.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "coordinator/launch/local.h"

/* A claim outlasts the lease, and at least this many of its launcher's calls. */
enum { SHORTEST_AGAIN_MS = 500, MISSED_CALLS = 6 };

struct rumor_claim {
    uint64_t launcher_id;
    int64_t until_ms;
    int64_t used_ms; /* when it was granted, or last had a worker that was not lost */
};

/* The job's ranks in a row, each node's side by side. A *place* is a position in that row. */
typedef struct {
    const Rumor__V1__JobSpec *spec;
    uint32_t node_size;
    bool *is_free; /* by place */
} row;

typedef struct {
    uint32_t first;
    uint32_t count;
    uint32_t nodes;     /* that it touches */
    uint32_t gap_count; /* of the free places around it */
} stretch;

static uint32_t rank_at(const row *ranks, uint32_t place)
{
    const Rumor__V1__JobSpec *spec = ranks->spec;
    uint32_t shards = rumor_shard_count(spec->grid);
    uint32_t replica = rumor_group_replica(spec->sync->group, place / ranks->node_size,
                                           place % ranks->node_size / shards);
    return rumor_rank_at(spec->grid, replica, place % shards);
}

static stretch stretch_at(const row *ranks, uint32_t first, uint32_t count, uint32_t gap_count)
{
    uint32_t nodes = (first + count - 1) / ranks->node_size - first / ranks->node_size + 1;
    return (stretch){first, count, nodes, gap_count};
}

/* The tightest gap leaves the wide ones to larger machines, and gives a replacement the ranks of
 * the machine that it replaces. */
static bool is_better(stretch one, stretch other)
{
    if (one.count != other.count) {
        return one.count > other.count;
    }
    return one.nodes != other.nodes ? one.nodes < other.nodes : one.gap_count < other.gap_count;
}

static stretch best_stretch(const row *ranks, uint32_t wanted)
{
    stretch best = {0};
    for (uint32_t first = 0, end; first < ranks->spec->workers; first = end + 1) {
        for (end = first; end < ranks->spec->workers && ranks->is_free[end];) {
            end++;
        }
        uint32_t count = RUMOR_MIN(wanted, end - first);
        uint32_t starts[] = {first, (first / ranks->node_size + 1) * ranks->node_size};
        for (size_t i = 0; i < RUMOR_COUNT(starts) && count > 0 && starts[i] + count <= end; i++) {
            stretch offer = stretch_at(ranks, starts[i], count, end - first);
            best = is_better(offer, best) ? offer : best;
        }
    }
    return best;
}

static bool is_in(const Rumor__V1__Worker *worker, const char *state)
{
    return worker && strcmp(worker->state, state) == 0;
}

/* A launcher restarts a worker that hangs, and the new one may take long to come. Only after both
 * does a spare get the rank. */
static bool is_free(const struct rumor_claim *claim, const Rumor__V1__Worker *worker,
                    const Rumor__V1__JobSpec *spec, int64_t now_ms)
{
    if (!claim->launcher_id) {
        return !worker || is_in(worker, "lost");
    }
    return is_in(worker, "lost") &&
           (double)(now_ms - claim->used_ms) >
               1000 * (spec->timeouts->stall_seconds + spec->timeouts->join_seconds);
}

static bool grant(const rumor_claims *claims, const Rumor__V1__JobSpec *spec,
                  const Rumor__V1__Worker **workers, const Rumor__V1__EnlistRequest *request,
                  int64_t now_ms, rumor_arena *arena, Rumor__V1__EnlistResponse *response)
{
    uint32_t wanted = request->wanted;
    row ranks = {spec, rumor_shard_count(spec->grid) * spec->sync->group->size,
                 RUMOR_NEW(arena, bool, spec->workers)};
    response->granted = RUMOR_NEW(arena, uint32_t, wanted);
    if (!ranks.is_free || !response->granted) {
        return false;
    }
    for (uint32_t place = 0; place < spec->workers; place++) {
        uint32_t rank = rank_at(&ranks, place);
        const struct rumor_claim *claim = &claims->by_rank[rank];
        ranks.is_free[place] = claim->launcher_id != request->launcher_id &&
                               is_free(claim, workers[rank], spec, now_ms);
    }
    for (stretch next; (next = best_stretch(&ranks, wanted)).count > 0; wanted -= next.count) {
        for (uint32_t place = next.first; place < next.first + next.count; place++) {
            ranks.is_free[place] = false;
            response->granted[response->n_granted++] = rank_at(&ranks, place);
        }
    }
    return true;
}

static bool make_room(rumor_claims *claims, uint32_t ranks)
{
    if (ranks <= claims->capacity) {
        return true;
    }
    struct rumor_claim *grown = reallocarray(claims->by_rank, ranks, sizeof *grown);
    if (!grown) {
        return false;
    }
    memset(grown + claims->capacity, 0, (ranks - claims->capacity) * sizeof *grown);
    claims->by_rank = grown;
    claims->capacity = ranks;
    return true;
}

static void take(rumor_claims *claims, const Rumor__V1__EnlistRequest *request, uint32_t rank,
                 int64_t until_ms)
{
    claims->by_rank[rank].launcher_id = request->launcher_id;
    claims->by_rank[rank].until_ms = until_ms;
    if (rank == 0) {
        snprintf(claims->master_address, sizeof claims->master_address, "%s",
                 request->master_address);
        claims->master_port = request->master_port;
    }
}

static rumor_status check_request(const Rumor__V1__EnlistRequest *request, rumor_error *err)
{
    if (request->launcher_id == 0) {
        return rumor_fail(err, RUMOR_INVALID, "launcherId: missing");
    }
    if (request->n_ranks + (uint64_t)request->wanted > RUMOR_MAX_LOCAL_WORKERS) {
        return rumor_fail(err, RUMOR_INVALID, "wanted: a launcher runs at most %d workers",
                          RUMOR_MAX_LOCAL_WORKERS);
    }
    if (request->n_process_ids != request->n_ranks) {
        return rumor_fail(err, RUMOR_INVALID, "processIds: must have one for each of `ranks`");
    }
    size_t length = strspn(request->master_address, "0123456789abcdef.:");
    if (request->master_address[length] || length >= RUMOR_MASTER_ADDRESS_SIZE) {
        return rumor_fail(err, RUMOR_INVALID, "masterAddress: must be an IP address");
    }
    return RUMOR_OK;
}

/* NULL for a rank that has had no worker. */
static const Rumor__V1__Worker **by_rank(const Rumor__V1__ListWorkersResponse *members,
                                         uint32_t count, rumor_arena *arena)
{
    const Rumor__V1__Worker **workers = RUMOR_NEW(arena, const Rumor__V1__Worker *, count);
    for (size_t i = 0; workers && i < members->n_workers; i++) {
        workers[members->workers[i]->rank] = members->workers[i];
    }
    return workers;
}

static bool is_shard_held(const Rumor__V1__JobSpec *spec, const Rumor__V1__Worker **workers,
                          uint32_t shard)
{
    for (uint32_t replica = 0; replica < spec->workers / rumor_shard_count(spec->grid); replica++) {
        if (is_in(workers[rumor_rank_at(spec->grid, replica, shard)], "active")) {
            return true;
        }
    }
    return false;
}

/* Of the request's rank at `index`. */
static void keep(rumor_claims *claims, const Rumor__V1__JobSpec *spec,
                 const Rumor__V1__Worker **workers, const Rumor__V1__EnlistRequest *request,
                 size_t index, int64_t now_ms, Rumor__V1__EnlistResponse *response)
{
    uint32_t rank = request->ranks[index];
    const struct rumor_claim *claim = &claims->by_rank[rank];
    const Rumor__V1__Worker *worker = workers[rank];
    bool is_its_own = worker && worker->process_id == request->process_ids[index];
    /* Where two launchers have started the rank, it goes to the one whose worker got in. */
    if (!claim->launcher_id || (is_its_own && !is_in(worker, "lost"))) {
        response->kept[response->n_kept++] = rank;
    }
    if (!worker) {
        response->unused[response->n_unused++] = rank;
    } else if (is_in(worker, "finished") && (is_its_own || !worker->process_id)) {
        response->finished[response->n_finished++] = rank;
    } else if (is_its_own && is_in(worker, "lost") &&
               (double)(now_ms - claim->used_ms) > 1000 * spec->timeouts->stall_seconds &&
               is_shard_held(spec, workers, rumor_shard_of(spec->grid, rank))) {
        response->hung[response->n_hung++] = rank;
    }
}

rumor_status rumor_claims_renew(rumor_claims *claims, const Rumor__V1__JobSpec *spec,
                                const Rumor__V1__ListWorkersResponse *members,
                                const Rumor__V1__EnlistRequest *request, int64_t now_ms,
                                rumor_arena *arena, Rumor__V1__EnlistResponse *response,
                                rumor_error *err)
{
    RUMOR_TRY(check_request(request, err));
    /* A call takes time for each worker, so those of a large job come less often. */
    response->again_ms = RUMOR_MAX(spec->workers, (uint32_t)SHORTEST_AGAIN_MS);
    int64_t silence_ms = (int64_t)MISSED_CALLS * response->again_ms;
    /* The ranks of a machine that dies then come free together, after its workers' leases. */
    int64_t lease_ms = (int64_t)(1000 * spec->timeouts->lease_seconds + 2 * response->again_ms);
    int64_t until_ms = now_ms + RUMOR_MAX(silence_ms, lease_ms);
    bool is_open = !claims->restored_ms || now_ms >= claims->restored_ms + silence_ms;
    const Rumor__V1__Worker **workers = by_rank(members, spec->workers, arena);
    response->hung = RUMOR_NEW(arena, uint32_t, request->n_ranks);
    response->kept = RUMOR_NEW(arena, uint32_t, request->n_ranks);
    response->unused = RUMOR_NEW(arena, uint32_t, request->n_ranks);
    response->finished = RUMOR_NEW(arena, uint32_t, request->n_ranks);
    if (!workers || !response->hung || !response->kept || !response->unused ||
        !response->finished || !make_room(claims, spec->workers)) {
        return rumor_fail_memory(err, "a launcher's ranks");
    }
    for (uint32_t rank = 0; rank < claims->capacity; rank++) {
        struct rumor_claim *claim = &claims->by_rank[rank];
        if (claim->launcher_id == request->launcher_id || claim->until_ms < now_ms) {
            claim->launcher_id = 0;
        }
        if (claim->until_ms < now_ms || rank >= spec->workers || !is_in(workers[rank], "lost")) {
            claim->used_ms = now_ms;
        }
    }
    for (size_t i = 0; i < request->n_ranks; i++) {
        if (request->ranks[i] < spec->workers) {
            keep(claims, spec, workers, request, i, now_ms, response);
        }
    }
    for (size_t i = 0; i < response->n_kept; i++) {
        take(claims, request, response->kept[i], until_ms);
    }
    if (request->wanted > 0 && is_open &&
        !grant(claims, spec, workers, request, now_ms, arena, response)) {
        return rumor_fail_memory(err, "a launcher's ranks");
    }
    for (size_t i = 0; i < response->n_granted; i++) {
        take(claims, request, response->granted[i], until_ms);
        claims->by_rank[response->granted[i]].used_ms = now_ms;
    }
    response->master_port = claims->master_port;
    response->master_address = rumor_arena_strdup(arena, claims->master_address);
    return response->master_address ? RUMOR_OK : rumor_fail_memory(err, "an answer");
}

void rumor_claims_free(rumor_claims *claims)
{
    free(claims->by_rank);
}
