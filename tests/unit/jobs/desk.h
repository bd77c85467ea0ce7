/* A coordinator without a network: a cluster, what it has committed, and a clock moved by hand. */
#ifndef RUMOR_TESTS_JOBS_DESK_H
#define RUMOR_TESTS_JOBS_DESK_H

#include "coordinator/jobs/cluster.h"
#include "tests/unit/check.h"

typedef struct {
    rumor_cluster *cluster;
    Rumor__V1__JobSpec *spec;
    int64_t now_ms;
    int64_t deadline_ms;
    rumor_arena arena; /* everything below, and the views */
    rumor_cluster_records stored;
    Rumor__V1__Event **events;
    size_t event_count;
    bool *woken; /* by rank; for the test to clear */
    rumor_error err;
} desk;

/* `fields` is the inside of a JSON job without its name, with ' for ". One without a `sync`
 * gossips. */
void desk_open(desk *self, const char *fields);
void desk_close(desk *self);
void desk_commit(desk *self);
/* Commits at every deadline on the way. */
void desk_wait(desk *self, int64_t span_ms);
/* Forget all but what was committed. */
void desk_restart(desk *self);
rumor_status desk_update(desk *self, const char *fields);

Rumor__V1__Job desk_job(desk *self);
/* NULL for a rank that has had no worker. */
const Rumor__V1__Worker *desk_worker(desk *self, uint32_t rank);
/* How many events of that kind contain `text`. */
size_t desk_count(const desk *self, const char *kind, const char *text);
void desk_print_events(const desk *self);

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr((text), (part))) {                                                             \
            fail_msg("'%s' lacks '%s'", (text), (part));                                           \
        }                                                                                          \
    } while (0)

#endif
