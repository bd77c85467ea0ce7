/* A job's metrics as named figures, and as a table in CSV. */
#ifndef RUMOR_COORDINATOR_SERVICE_METRIC_TABLE_H
#define RUMOR_COORDINATOR_SERVICE_METRIC_TABLE_H

#include <rumor/v1/metrics.pb-c.h>
#include <stdio.h>

#include "common/arena.h"

/* All that a point has but its time and step: Rumor's own first, then what was logged. No two share
 * a name. NULL when memory runs out. */
Rumor__V1__NamedValue *rumor_metric_figures(const Rumor__V1__MetricPoint *point, rumor_arena *arena,
                                            size_t *count);

/* A row for each point. False when memory runs out; the caller checks the stream. */
bool rumor_metric_write_csv(const Rumor__V1__JobMetrics *metrics, FILE *out);

#endif
