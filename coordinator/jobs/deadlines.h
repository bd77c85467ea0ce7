/* When a job next needs attention though nobody asks. Leases and epochs keep their own times. */
#ifndef RUMOR_COORDINATOR_JOBS_DEADLINES_H
#define RUMOR_COORDINATOR_JOBS_DEADLINES_H

#include "coordinator/jobs/cluster.h"

typedef struct rumor_deadlines rumor_deadlines;

/* NULL when memory runs out. */
rumor_deadlines *rumor_deadlines_create(rumor_arena *arena);
/* Forget all, and ask for a review at once. */
void rumor_deadlines_reset(rumor_deadlines *deadlines, int64_t now_ms);
/* The earliest, or RUMOR_NEVER. */
int64_t rumor_deadlines_next(const rumor_deadlines *deadlines);

/* Ask for a review once changes have stopped coming, or have come for too long. */
void rumor_deadlines_gather(rumor_deadlines *deadlines, int64_t now_ms);
/* Ask for one that further changes do not put off. */
void rumor_deadlines_review_by(rumor_deadlines *deadlines, int64_t at_ms);
/* False unless one is due: it was asked for, or patience or grace has run out. */
bool rumor_deadlines_begin_review(rumor_deadlines *deadlines, int64_t now_ms);
void rumor_deadlines_end_review(rumor_deadlines *deadlines);

/* A member's roll call or benching ends then. 0 is no time. */
void rumor_deadlines_watch_member(rumor_deadlines *deadlines, int64_t at_ms);
/* True when one of those times has come. All are then forgotten, and must be given again. */
bool rumor_deadlines_take_members(rumor_deadlines *deadlines, int64_t now_ms);

/* Patience is how long a pending or paused job waits; RUMOR_NEVER in any other. */
void rumor_deadlines_set_patience(rumor_deadlines *deadlines, int64_t until_ms);
bool rumor_deadlines_patience_is_over(const rumor_deadlines *deadlines, int64_t now_ms);

/* Grace is for dropped holders to come back. This starts it unless it has been started, and tells
 * whether it still lasts. */
bool rumor_deadlines_grant_grace(rumor_deadlines *deadlines, int64_t now_ms, int64_t length_ms);
void rumor_deadlines_end_grace(rumor_deadlines *deadlines);

#endif
