/* A job's figures over time, thinned as they age. Private to db/. */
#ifndef RUMOR_DB_METRICS_H
#define RUMOR_DB_METRICS_H

#include <rumor/v1/metrics.pb-c.h>

#include "db/sql.h"

rumor_status rumor_metrics_write(rumor_sql *sql, int64_t job, const Rumor__V1__MetricPoint *points,
                                 size_t count, rumor_error *err);
/* Sets only `points`. */
rumor_status rumor_metrics_read(rumor_sql *sql, int64_t job, double after, rumor_arena *arena,
                                Rumor__V1__JobMetrics *out, rumor_error *err);

#endif
