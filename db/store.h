/* What the coordinator keeps on disk. Every call blocks; one thread at a time. What is read lives
 * in the caller's arena. */
#ifndef RUMOR_DB_STORE_H
#define RUMOR_DB_STORE_H

#include <rumor/v1/metrics.pb-c.h>

#include "coordinator/jobs/cluster.h"

/* Of each job, the newest so many are kept. */
enum { RUMOR_KEPT_EVENTS = 100000, RUMOR_KEPT_EPOCHS = 1000, RUMOR_KEPT_LOGS = 1024 };
/* And the newest logs of processes that failed, however many others came after them. */
enum { RUMOR_KEPT_FAILED_LOGS = 100 };

typedef struct rumor_store rumor_store;

/* Makes the file or upgrades it, and locks it against a second store. NULL is in memory. */
rumor_status rumor_store_open(const char *path, rumor_store **out, rumor_error *err);
/* Accepts NULL. */
void rumor_store_close(rumor_store *store);

/* Random, and the same for the life of the file. */
rumor_status rumor_store_read_id(rumor_store *store, rumor_arena *arena, const char **id,
                                 rumor_error *err);

/* Stores *pem unless there is one already, and sets *pem to the stored one. It holds a private key,
 * so the files become their owner's alone. */
rumor_status rumor_store_keep_certificate(rumor_store *store, rumor_arena *arena, const char **pem,
                                          rumor_error *err);

typedef struct {
    int64_t key; /* above 0; chosen by the caller */
    const char *id;
    const char *token;
    const char *link_secret;
    double create_time;
    Rumor__V1__JobSpec *spec;
    uint32_t shrunk_to;
} rumor_job_row;

/* One step in a job's life. Whatever is NULL or empty stays as it is. */
typedef struct rumor_store_change {
    const struct rumor_store_change *next;
    int64_t job;
    bool removes;
    const rumor_job_row *row; /* of a job that is there, only `spec` and `shrunk_to` change */
    rumor_cluster_records records;
    const Rumor__V1__Epoch *epoch; /* describes records.epoch; the first for a number stays */
    Rumor__V1__Event **events;
    size_t event_count;
    const Rumor__V1__MetricPoint *points;
    size_t point_count;
    const Rumor__V1__Log *log; /* adds to what is known of its process */
} rumor_store_change;

/* A list of changes in order, all or none. They are on disk when it returns. */
rumor_status rumor_store_commit(rumor_store *store, const rumor_store_change *first,
                                rumor_error *err);

/* The lowest key above `after`, or 0. */
rumor_status rumor_store_next_job(rumor_store *store, int64_t after, int64_t *key,
                                  rumor_error *err);
/* All that a restart needs. RUMOR_NOT_FOUND when there is no such job. */
rumor_status rumor_store_read_job(rumor_store *store, int64_t key, rumor_arena *arena,
                                  rumor_job_row *row, rumor_cluster_records *records,
                                  rumor_error *err);

/* Number 0 is the newest. *out is NULL when there is no such epoch. */
rumor_status rumor_store_read_epoch(rumor_store *store, int64_t job, uint32_t number,
                                    rumor_arena *arena, Rumor__V1__EpochRecord **out,
                                    rumor_error *err);

/* Up to `limit` numbers that lie strictly between `above` and `below`, from one end. */
typedef struct {
    int64_t above;
    int64_t below;
    uint32_t limit;
    bool descending;
} rumor_store_page;

rumor_status rumor_store_list_events(rumor_store *store, int64_t job, rumor_store_page page,
                                     rumor_arena *arena, Rumor__V1__ListEventsResponse *out,
                                     rumor_error *err);
/* Always ascending. */
rumor_status rumor_store_list_epochs(rumor_store *store, int64_t job, rumor_store_page page,
                                     rumor_arena *arena, Rumor__V1__ListEpochsResponse *out,
                                     rumor_error *err);

/* At most `page_size`, oldest first. It reads neither `name` nor `page_token`. */
rumor_status rumor_store_list_logs(rumor_store *store, int64_t job,
                                   const Rumor__V1__ListLogsRequest *which, rumor_arena *arena,
                                   Rumor__V1__ListLogsResponse *out, rumor_error *err);

/* The points and epochs later than `after`, oldest first. Old points are merged into longer ones,
 * so their number grows only with the logarithm of a job's age. */
rumor_status rumor_store_read_metrics(rumor_store *store, int64_t job, double after,
                                      rumor_arena *arena, Rumor__V1__JobMetrics *out,
                                      rumor_error *err);

#endif
