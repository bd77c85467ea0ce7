/* What meetings.c and the files meeting_*.c share. See rumor/v1/meeting.proto. */
#ifndef RUMOR_COORDINATOR_JOBS_MEETINGS_H
#define RUMOR_COORDINATOR_JOBS_MEETINGS_H

#include "coordinator/jobs/state.h"

#define STAGE(name) RUMOR__V1__STAGE__STAGE_##name
#define STOPPED_STEP UINT32_MAX

enum { MOST_LASTING = 8192 };

/* An outcome, for as long as a list or a caller holds it. */
struct record {
    rumor_arena arena;
    Rumor__V1__Outcome *outcome;
    size_t bytes;
    uint32_t holders;
    TAILQ_ENTRY(record) link;
};

/* The newest first. */
struct record_list {
    TAILQ_HEAD(record_queue, record) queue;
    size_t count;
    size_t bytes;
};

/* The latest process of a rank that has a world open. */
struct caller {
    uint64_t number;
    char worker_id[ID_BYTES];
    uint32_t sequence;
    Rumor__V1__Whereabouts at;
    int64_t heard_ms;
    bool was_away; /* when it was heard, so that `at` is where it has stepped out */
    bool has_closed;
    uint32_t holds_up; /* a rank whose call was last found waiting for it, or NO_RANK */

    uint32_t serial;
    int64_t called_ms;
    rumor_arena arena;
    const Rumor__V1__Occasion *occasion; /* NULL unless that call is open */
    ProtobufCBinaryData part;
    struct record *answer;
};

struct meetings {
    uint64_t memory;
    int64_t since_ms;
    struct caller *callers; /* by rank */
    uint32_t capacity;
    uint32_t last_number;
    bool gave_up_on_missing;
    struct record_list lasting;
    struct record_list recent;
};

static inline bool is_before_training(const Rumor__V1__Occasion *occasion)
{
    return occasion->at->stage < STAGE(TRAINING);
}

/* meeting_limits.c */

rumor_status rumor_meeting_check(const Rumor__V1__MeetRequest *request, rumor_error *err);

/* meeting_records.c */

/* A copy that nobody holds yet. NULL when memory runs out. */
struct record *rumor_records_make(rumor_cluster *cluster, const Rumor__V1__Outcome *outcome);
/* Accepts NULL. */
void rumor_records_release(struct record *record);
/* A lasting outcome that has no room stops being one. */
void rumor_records_keep(struct meetings *meetings, struct record *record);
/* One that an earlier coordinator has decided. */
void rumor_records_recall(rumor_cluster *cluster, const Rumor__V1__Outcome *outcome);
/* The outcome of the meeting that a caller's open call is for, if that went on without it. */
struct record *rumor_records_missed(const struct meetings *meetings, const struct caller *caller);
/* The latest outcome of such a call in any step. */
struct record *rumor_records_alike(const struct meetings *meetings,
                                   const Rumor__V1__Occasion *occasion);
const Rumor__V1__Outcome *rumor_records_numbered(const struct meetings *meetings, uint32_t number);
void rumor_records_clear(struct meetings *meetings);

/* meeting_rules.c */

enum role_in_meeting {
    ABSENT,  /* not to be waited for */
    AWAITED, /* it may yet come */
    PRESENT,
    PASSED,  /* it is further on */
    SKIPPED, /* the same, and no fault explains why it made no such call */
};

bool rumor_occasions_share_ranks(const Rumor__V1__Occasion *one, const Rumor__V1__Occasion *other);
/* NULL unless the rank's worker is in the job and has a world open. */
const struct caller *rumor_meeting_caller(const rumor_cluster *cluster, uint32_t rank);
/* Whether the rank's worker will make no more calls. */
bool rumor_meeting_is_gone(const rumor_cluster *cluster, uint32_t rank);
/* What `rank` is to the meeting that `host` has an open call for. */
enum role_in_meeting rumor_meeting_role(const rumor_cluster *cluster, uint32_t host, uint32_t rank);
/* Whether one that is awaited cannot come before the host has entered an epoch, or lent. */
bool rumor_meeting_needs_host(const rumor_cluster *cluster, uint32_t host);

#endif
