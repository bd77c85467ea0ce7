/* Turning a job's gauges into points in time, and storing those in batches. */
#ifndef RUMOR_COORDINATOR_SERVICE_SERIES_H
#define RUMOR_COORDINATOR_SERVICE_SERIES_H

#include "coordinator/service/state.h"

/* A heartbeat's metrics. */
void rumor_series_report(rumor_job *job, uint32_t rank, const Rumor__V1__WorkerMetrics *metrics);

/* Take a point and store a batch when it is time. Returns when it next is. */
int64_t rumor_series_advance(rumor_job *job, int64_t now_ms);
/* Store the points that are only in memory. */
void rumor_series_save(rumor_job *job);
/* Copies of the newest `count` points, or NULL when memory runs out. */
Rumor__V1__MetricPoint *rumor_series_copy(const rumor_series *series, size_t count,
                                          rumor_arena *arena);
void rumor_series_free(rumor_series *series);

#endif
