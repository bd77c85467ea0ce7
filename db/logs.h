/* The logs of a job's processes. Private to db/. */
#ifndef RUMOR_DB_LOGS_H
#define RUMOR_DB_LOGS_H

#include <rumor/v1/logs.pb-c.h>

#include "db/sql.h"

/* Adds to what is known of that process, and gives it the next revision. */
rumor_status rumor_logs_write(rumor_sql *sql, int64_t job, const Rumor__V1__Log *log,
                              rumor_error *err);

#endif
