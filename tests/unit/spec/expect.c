#include "tests/unit/spec/expect.h"

#include <stdlib.h>
#include <string.h>

#include "proto/json.h"
#include "tests/unit/check.h"

void expect_jobs(job_reader reader, const job_row *rows, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        rumor_arena arena = {0};
        rumor_error err;
        Rumor__V1__JobSpec *spec = NULL;
        if (reader(&arena, rows[i].text, &spec, &err) != RUMOR_OK) {
            FAIL("%s: %s", rows[i].text, err.message);
        }
        char *json = rumor_json_print(spec, false);
        for (char *quote = strchr(json, '"'); quote; quote = strchr(quote, '"')) {
            *quote = '\'';
        }
        if (!strstr(json, rows[i].want)) {
            FAIL("%s became %s", rows[i].text, json);
        }
        free(json);
        rumor_arena_free(&arena);
    }
}

void expect_refusals(job_reader reader, const job_row *rows, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        rumor_arena arena = {0};
        rumor_error err = {0};
        Rumor__V1__JobSpec *spec = NULL;
        rumor_status status = reader(&arena, rows[i].text, &spec, &err);
        if (status != RUMOR_INVALID || !strstr(err.message, rows[i].want)) {
            FAIL("%.200s gave %d: %s", rows[i].text, status, err.message);
        }
        rumor_arena_free(&arena);
    }
}
