/* Running a plan's transfers, and nothing else, on the strictest transport: a transfer happens only
 * while both of its ranks are in the batch that holds it. */
#include <inttypes.h>
#include <string.h>

#include "coordinator/plan/tasks.h"

/* A transfer that waits for its other end. */
struct offer {
    bool send;
    uint64_t elements;
    uint32_t micro_batch;
    struct offer *next;
};

struct queue {
    struct offer *first, *last;
};

struct runner {
    const Rumor__V1__RankPlan *plan;
    Rumor__V1__Turn **turns;
    size_t turn_count;
    size_t turn; /* at turn_count it records, and after that it is done */
    size_t task; /* the next in `exchanges` */
    /* The tasks with transfers, of the forward and of the backward pass. */
    Rumor__V1__Task **exchanges[2];
    size_t exchange_count[2];
    size_t waiting; /* transfers of its current batch */
    bool is_ready;
};

struct dry_run {
    rumor_arena arena;
    size_t ranks;
    struct runner *runners;
    struct queue *queues; /* by sender, then receiver; each holds only sends or only receives */
    struct offer *spare;
    uint32_t *ready;
    size_t ready_count;
    rumor_error *err;
};

static void wake(struct dry_run *run, uint32_t shard)
{
    if (!run->runners[shard].is_ready) {
        run->runners[shard].is_ready = true;
        run->ready[run->ready_count++] = shard;
    }
}

static rumor_status leave_offer(struct dry_run *run, struct queue *queue, struct offer offer)
{
    struct offer *left = run->spare ? run->spare : RUMOR_NEW(&run->arena, struct offer, 1);
    if (!left) {
        return rumor_fail_memory(run->err, "a dry run");
    }
    run->spare = left->next;
    *left = offer;
    *(queue->first ? &queue->last->next : &queue->first) = left;
    queue->last = left;
    return RUMOR_OK;
}

static rumor_status post(struct dry_run *run, uint32_t shard, const Rumor__V1__Transfer *transfer,
                         uint32_t micro_batch)
{
    struct runner *runner = &run->runners[shard];
    uint64_t columns = transfer->rows ? runner->plan->buffers[transfer->buffer]->columns : 0;
    struct offer own = {transfer->send, transfer->rows * columns, micro_batch, NULL};
    uint32_t peer = transfer->shard;
    struct queue *queue =
        &run->queues[own.send ? shard * run->ranks + peer : peer * run->ranks + shard];
    struct offer *other = queue->first;
    if (!other || other->send == own.send) {
        runner->waiting++;
        return leave_offer(run, queue, own);
    }
    if (other->elements != own.elements || other->micro_batch != own.micro_batch) {
        return rumor_fail(
            run->err, RUMOR_INTERNAL,
            "the plan is wrong: %" PRIu64 " values of micro-batch %u on shard %u meet "
            "%" PRIu64 " of micro-batch %u on shard %u",
            own.elements, own.micro_batch, shard, other->elements, other->micro_batch, peer);
    }
    queue->first = other->next;
    other->next = run->spare;
    run->spare = other;
    if (--run->runners[peer].waiting == 0) {
        wake(run, peer);
    }
    return RUMOR_OK;
}

static rumor_status post_all(struct dry_run *run, uint32_t shard,
                             Rumor__V1__Transfer *const *transfers, size_t count,
                             uint32_t micro_batch)
{
    for (size_t i = 0; i < count; i++) {
        RUMOR_TRY(post(run, shard, transfers[i], micro_batch));
    }
    return RUMOR_OK;
}

static rumor_status post_next_batch(struct dry_run *run, uint32_t shard)
{
    struct runner *runner = &run->runners[shard];
    if (runner->turn == runner->turn_count) {
        runner->turn++;
        return post_all(run, shard, runner->plan->record, runner->plan->n_record, 0);
    }
    const Rumor__V1__Turn *turn = runner->turns[runner->turn];
    bool backward = strcmp(turn->pass, "backward") == 0;
    if (turn->n_handovers == 0 && runner->task < runner->exchange_count[backward]) {
        const Rumor__V1__Task *task = runner->exchanges[backward][runner->task++];
        return post_all(run, shard, task->transfers, task->n_transfers, turn->micro_batch);
    }
    runner->turn++;
    runner->task = 0;
    for (size_t i = 0; i < turn->n_handovers; i++) {
        const Rumor__V1__Route *route = runner->plan->routes[turn->handovers[i]->route];
        RUMOR_TRY(post_all(run, shard, route->transfers, route->n_transfers,
                           turn->handovers[i]->micro_batch));
    }
    return RUMOR_OK;
}

static rumor_status run_all(struct dry_run *run, bool evaluates)
{
    for (uint32_t shard = 0; shard < run->ranks; shard++) {
        struct runner *runner = &run->runners[shard];
        runner->turns = evaluates ? runner->plan->evaluation : runner->plan->schedule;
        runner->turn_count = evaluates ? runner->plan->n_evaluation : runner->plan->n_schedule;
        runner->turn = 0;
        wake(run, shard);
    }
    while (run->ready_count > 0) {
        uint32_t shard = run->ready[--run->ready_count];
        struct runner *runner = &run->runners[shard];
        runner->is_ready = false;
        while (runner->waiting == 0 && runner->turn <= runner->turn_count) {
            RUMOR_TRY(post_next_batch(run, shard));
        }
    }
    for (uint32_t shard = 0; shard < run->ranks; shard++) {
        if (run->runners[shard].waiting > 0) {
            return rumor_fail(run->err, RUMOR_INTERNAL,
                              "the plan is wrong: in %s, shard %u would wait for ever",
                              evaluates ? "an evaluation" : "a step", shard);
        }
    }
    return RUMOR_OK;
}

static bool find_exchanges(rumor_arena *arena, struct runner *runner)
{
    for (size_t i = 0; i < runner->plan->n_tasks; i++) {
        Rumor__V1__Task *task = runner->plan->tasks[i];
        if (task->n_transfers == 0) {
            continue;
        }
        bool backward = strcmp(task->pass, "backward") == 0;
        Rumor__V1__Task **added = rumor_append(arena, &runner->exchanges[backward],
                                               &runner->exchange_count[backward], sizeof *added);
        if (!added) {
            return false;
        }
        *added = task;
    }
    return true;
}

rumor_status rumor_plan_dry_run(const Rumor__V1__Plan *plan, rumor_error *err)
{
    struct dry_run run = {.ranks = plan->n_ranks, .err = err};
    run.runners = RUMOR_NEW(&run.arena, struct runner, run.ranks);
    run.queues = RUMOR_NEW(&run.arena, struct queue, run.ranks * run.ranks);
    run.ready = RUMOR_NEW(&run.arena, uint32_t, run.ranks);
    bool allocated = run.runners && run.queues && run.ready;
    for (size_t shard = 0; allocated && shard < run.ranks; shard++) {
        run.runners[shard].plan = plan->ranks[shard];
        allocated = find_exchanges(&run.arena, &run.runners[shard]);
    }
    rumor_status status = allocated ? run_all(&run, false) : rumor_fail_memory(err, "a dry run");
    if (status == RUMOR_OK) {
        status = run_all(&run, true);
    }
    rumor_arena_free(&run.arena);
    return status;
}
