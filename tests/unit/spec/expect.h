/* Tables of jobs, each with a piece of the JSON or of the refusal that it should give. */
#ifndef RUMOR_TESTS_UNIT_SPEC_EXPECT_H
#define RUMOR_TESTS_UNIT_SPEC_EXPECT_H

#include <rumor/v1/job.pb-c.h>

#include "common/arena.h"
#include "common/error.h"

typedef struct {
    const char *text;
    const char *want; /* in JSON, ' stands for " */
} job_row;

typedef rumor_status (*job_reader)(rumor_arena *arena, const char *text, Rumor__V1__JobSpec **out,
                                   rumor_error *err);

void expect_jobs(job_reader reader, const job_row *rows, size_t count);
void expect_refusals(job_reader reader, const job_row *rows, size_t count);

#endif
