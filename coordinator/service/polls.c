#include "coordinator/service/polls.h"

#include "common/macros.h"
#include "coordinator/service/commit.h"
#include "coordinator/service/job.h"

enum {
    /* Small jobs report this often, so that their progress is live. Larger ones are held a
     * millisecond for each worker, which makes a thousand heartbeats a second. */
    SHORTEST_HOLD_MS = 250,
    /* Polls fall due together this many times in one hold, since each batch of answers costs a walk
     * over all waiting connections. */
    ROUNDS_A_HOLD = 16,
};

void rumor_polls_add(rumor_job *job, rumor_call *call)
{
    TAILQ_INSERT_TAIL(&job->fed, call, link);
    rumor_job_touch(job);
}

static void park(rumor_job *job, rumor_call *call, int64_t now_ms)
{
    int64_t hold_ms = RUMOR_MAX((int64_t)job->blueprint->spec->workers, SHORTEST_HOLD_MS);
    hold_ms = RUMOR_MIN(hold_ms, rumor_cluster_poll_ms(job->cluster));
    int64_t grain_ms = RUMOR_MAX(hold_ms / ROUNDS_A_HOLD, 1);
    call->poll.deadline_ms = (now_ms + hold_ms) / grain_ms * grain_ms;
    TAILQ_INSERT_TAIL(&job->parked, call, link);
    call->poll.same_rank = job->parked_by_rank[call->poll.rank];
    job->parked_by_rank[call->poll.rank] = call;
}

static void unpark(rumor_job *job, rumor_call *call)
{
    TAILQ_REMOVE(&job->parked, call, link);
    rumor_call **slot = &job->parked_by_rank[call->poll.rank];
    while (*slot != call) {
        slot = &(*slot)->poll.same_rank;
    }
    *slot = call->poll.same_rank;
}

static bool try_answer(const rumor_job *job, rumor_call *call, bool due)
{
    if (!call->response && call->err.code == RUMOR_OK) {
        call->poll.answer(job, call, due);
    }
    return call->response || call->err.code != RUMOR_OK;
}

static void try_parked(rumor_job *job, rumor_call *call, bool due)
{
    if (try_answer(job, call, due)) {
        unpark(job, call);
        rumor_commit_answer(job->service, call, job->changeset);
    }
}

int64_t rumor_polls_advance(rumor_job *job, const uint32_t *woken, size_t woken_count,
                            int64_t now_ms)
{
    for (size_t i = 0; i < woken_count; i++) {
        rumor_call *next = woken[i] < job->ranks ? job->parked_by_rank[woken[i]] : NULL;
        while (next) {
            rumor_call *call = next;
            next = call->poll.same_rank;
            try_parked(job, call, false);
        }
    }
    for (rumor_call *call; (call = rumor_calls_pop(&job->fed));) {
        /* A rank beyond the job's is that of a worker on its way out. */
        if (try_answer(job, call, call->poll.rank >= job->ranks)) {
            rumor_commit_answer(job->service, call, job->changeset);
        } else {
            park(job, call, now_ms);
        }
    }
    for (rumor_call *call; (call = TAILQ_FIRST(&job->parked));) {
        if (call->poll.deadline_ms > now_ms) {
            return call->poll.deadline_ms;
        }
        try_parked(job, call, true);
    }
    return RUMOR_NEVER;
}

rumor_call *rumor_polls_pop(rumor_job *job)
{
    rumor_call *call = TAILQ_FIRST(&job->parked);
    if (call) {
        unpark(job, call);
    }
    return call ? call : rumor_calls_pop(&job->fed);
}

void rumor_polls_refuse(rumor_job *job, const rumor_error *why)
{
    for (rumor_call *call; (call = rumor_polls_pop(job));) {
        call->err = *why;
        call->done(call);
    }
}
