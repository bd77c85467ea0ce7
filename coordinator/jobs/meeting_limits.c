/* What a worker's request for a meeting may hold, since the coordinator keeps and searches it. */
#include <string.h>

#include "coordinator/jobs/meetings.h"
#include "coordinator/plan/spec.h"

enum { MOST_PART_BYTES = 1 << 20, MOST_NAME_BYTES = 255, MOST_REMEMBERED = 2 * MOST_LASTING };

static rumor_status check_occasion(const Rumor__V1__Occasion *occasion, rumor_error *err)
{
    if (!occasion || !occasion->at) {
        return rumor_fail(err, RUMOR_INVALID, "a meeting needs an `occasion` with `at`");
    }
    if (strlen(occasion->name) > MOST_NAME_BYTES) {
        return rumor_fail(err, RUMOR_INVALID, "a meeting's name has at most %d bytes",
                          MOST_NAME_BYTES);
    }
    for (size_t i = 0; i < occasion->n_ranks; i++) {
        if (occasion->ranks[i] >= RUMOR_MAX_WORKERS ||
            (i > 0 && occasion->ranks[i] <= occasion->ranks[i - 1])) {
            return rumor_fail(err, RUMOR_INVALID, "a meeting's ranks must ascend, and be below %d",
                              RUMOR_MAX_WORKERS);
        }
    }
    return RUMOR_OK;
}

static rumor_status check_part(ProtobufCBinaryData part, rumor_error *err)
{
    return part.len <= MOST_PART_BYTES
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_INVALID, "a meeting's part has at most %d bytes",
                            MOST_PART_BYTES);
}

static rumor_status check_attendances(Rumor__V1__Attendance *const *all, size_t count,
                                      rumor_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (all[i]->caller == 0 || all[i]->rank >= RUMOR_MAX_WORKERS ||
            (i > 0 && all[i]->rank <= all[i - 1]->rank)) {
            return rumor_fail(err, RUMOR_INVALID,
                              "each who was at a meeting needs a `caller`, and their ranks must "
                              "ascend and be below %d",
                              RUMOR_MAX_WORKERS);
        }
        RUMOR_TRY(check_part(all[i]->part, err));
    }
    return RUMOR_OK;
}

static rumor_status check_remembered(const Rumor__V1__Outcome *outcome, rumor_error *err)
{
    /* The next meeting's number is higher, and 0 stands for none. */
    if (outcome->number > INT32_MAX || *outcome->refusal) {
        return rumor_fail(err, RUMOR_INVALID, "no meeting can have had the remembered outcome %u",
                          outcome->number);
    }
    RUMOR_TRY(check_occasion(outcome->occasion, err));
    return check_attendances(outcome->present, outcome->n_present, err);
}

rumor_status rumor_meeting_check(const Rumor__V1__MeetRequest *request, rumor_error *err)
{
    if (!request->at || request->caller == 0) {
        return rumor_fail(err, RUMOR_INVALID, "a meeting needs `caller` and `at`");
    }
    if (request->n_remembered > MOST_REMEMBERED) {
        return rumor_fail(err, RUMOR_INVALID, "a worker remembers at most %d meetings",
                          MOST_REMEMBERED);
    }
    for (size_t i = 0; i < request->n_remembered; i++) {
        RUMOR_TRY(check_remembered(request->remembered[i], err));
    }
    RUMOR_TRY(request->occasion ? check_occasion(request->occasion, err) : RUMOR_OK);
    RUMOR_TRY(check_part(request->part, err));
    return check_attendances(request->companions, request->n_companions, err);
}
