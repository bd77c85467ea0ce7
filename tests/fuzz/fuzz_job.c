/* Any bytes as a job file, through every check that a new job meets. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/cli/job_file.h"
#include "coordinator/plan/plan.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static void check_idempotent(rumor_arena *arena, Rumor__V1__JobSpec *spec)
{
    char *once = rumor_json_print(spec, false);
    rumor_status status = rumor_spec_normalize(arena, spec, NULL);
    char *twice = rumor_json_print(spec, false);
    assert(status == RUMOR_OK && strcmp(once, twice) == 0);
    free(once);
    free(twice);
}

static rumor_status check(rumor_arena *arena, const char *text, size_t size, rumor_error *err)
{
    Rumor__V1__JobSpec *spec = NULL;
    RUMOR_TRY(rumor_job_text_parse(arena, text, size, &spec, err));
    RUMOR_TRY(rumor_spec_normalize(arena, spec, err));
    check_idempotent(arena, spec);
    Rumor__V1__Plan *plan = NULL;
    RUMOR_TRY(rumor_plan_create(arena, spec, &plan, err));

    Rumor__V1__UpdateJobRequest changes = RUMOR__V1__UPDATE_JOB_REQUEST__INIT;
    changes.has_workers_case = RUMOR__V1__UPDATE_JOB_REQUEST__HAS_WORKERS_WORKERS;
    changes.workers = (uint32_t)(size % 16);
    return rumor_spec_update(arena, spec, &changes, &spec, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    rumor_arena arena = {0};
    rumor_error err;
    rumor_status status = check(&arena, (const char *)bytes, size, &err);
    assert(status == RUMOR_OK || status == RUMOR_INVALID);
    rumor_arena_free(&arena);
    return 0;
}
