#include "coordinator/jobs/deadlines.h"

#include "common/macros.h"

enum { GATHER_MS = 50, LONGEST_GATHER_MS = 1000 };

/* Each deadline is RUMOR_NEVER when unset. */
struct rumor_deadlines {
    int64_t review_ms;
    int64_t gather_limit_ms; /* more arrivals put the review off no further than this */
    int64_t member_timer_ms; /* no roll call or benching ends before it */
    int64_t patience_ms;
    int64_t grace_ms;
    int64_t reviewed_ms; /* when the last review began */
};

rumor_deadlines *rumor_deadlines_create(rumor_arena *arena)
{
    return RUMOR_NEW(arena, rumor_deadlines, 1);
}

void rumor_deadlines_reset(rumor_deadlines *deadlines, int64_t now_ms)
{
    *deadlines = (rumor_deadlines){
        .review_ms = now_ms,
        .gather_limit_ms = now_ms,
        .member_timer_ms = RUMOR_NEVER,
        .patience_ms = RUMOR_NEVER,
        .grace_ms = RUMOR_NEVER,
    };
}

/* Grace stays set once it has run out, so that it is not granted twice, but brings one review. */
static int64_t next_review(const rumor_deadlines *deadlines)
{
    int64_t grace_ms =
        deadlines->grace_ms > deadlines->reviewed_ms ? deadlines->grace_ms : RUMOR_NEVER;
    return RUMOR_MIN(RUMOR_MIN(deadlines->review_ms, deadlines->patience_ms), grace_ms);
}

int64_t rumor_deadlines_next(const rumor_deadlines *deadlines)
{
    return RUMOR_MIN(deadlines->member_timer_ms, next_review(deadlines));
}

void rumor_deadlines_gather(rumor_deadlines *deadlines, int64_t now_ms)
{
    if (deadlines->gather_limit_ms == RUMOR_NEVER) {
        deadlines->gather_limit_ms = now_ms + LONGEST_GATHER_MS;
    }
    deadlines->review_ms = RUMOR_MIN(now_ms + GATHER_MS, deadlines->gather_limit_ms);
}

void rumor_deadlines_review_by(rumor_deadlines *deadlines, int64_t at_ms)
{
    deadlines->review_ms = at_ms;
    deadlines->gather_limit_ms = at_ms;
}

bool rumor_deadlines_begin_review(rumor_deadlines *deadlines, int64_t now_ms)
{
    if (now_ms < next_review(deadlines)) {
        return false;
    }
    deadlines->reviewed_ms = now_ms;
    return true;
}

void rumor_deadlines_end_review(rumor_deadlines *deadlines)
{
    rumor_deadlines_review_by(deadlines, RUMOR_NEVER);
}

void rumor_deadlines_watch_member(rumor_deadlines *deadlines, int64_t at_ms)
{
    if (at_ms) {
        deadlines->member_timer_ms = RUMOR_MIN(deadlines->member_timer_ms, at_ms);
    }
}

bool rumor_deadlines_take_members(rumor_deadlines *deadlines, int64_t now_ms)
{
    if (now_ms < deadlines->member_timer_ms) {
        return false;
    }
    deadlines->member_timer_ms = RUMOR_NEVER;
    return true;
}

void rumor_deadlines_set_patience(rumor_deadlines *deadlines, int64_t until_ms)
{
    deadlines->patience_ms = until_ms;
}

bool rumor_deadlines_patience_is_over(const rumor_deadlines *deadlines, int64_t now_ms)
{
    return now_ms >= deadlines->patience_ms;
}

bool rumor_deadlines_grant_grace(rumor_deadlines *deadlines, int64_t now_ms, int64_t length_ms)
{
    if (deadlines->grace_ms == RUMOR_NEVER) {
        deadlines->grace_ms = now_ms + length_ms;
    }
    return now_ms < deadlines->grace_ms;
}

void rumor_deadlines_end_grace(rumor_deadlines *deadlines)
{
    deadlines->grace_ms = RUMOR_NEVER;
}
