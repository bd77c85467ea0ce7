/* The methods that read a job's past from the store: events, logs, epochs and metrics. */
#include "common/macros.h"
#include "coordinator/service/handlers.h"
#include "coordinator/service/paging.h"
#include "coordinator/service/series.h"
#include "coordinator/service/transcript.h"

enum { DETAIL_BYTES = 4 << 10, LARGEST_PAGE_OF_TEXTS = 50 };

struct reading {
    rumor_task task;
    rumor_store *store;
    int64_t job;
    rumor_call *call;
    void *response;
    rumor_status (*read)(const struct reading *reading, rumor_arena *arena, rumor_error *err);
    Rumor__V1__MetricPoint *recent; /* a copy of the job's, which the store may not have yet */
    size_t recent_count;
};

static void read_beside_loop(void *context)
{
    const struct reading *reading = context;
    rumor_call *call = reading->call;
    if (reading->read(reading, &call->arena, &call->err) == RUMOR_OK) {
        call->response = reading->response;
    }
}

static void finish(void *context)
{
    const struct reading *reading = context;
    reading->call->done(reading->call);
}

static rumor_status start(rumor_job *job, rumor_call *call, struct reading what)
{
    struct reading *reading = RUMOR_NEW(&call->arena, struct reading, 1);
    what.response = rumor_call_new_response(call);
    if (!reading || !what.response) {
        return rumor_fail_memory(&call->err, "an answer");
    }
    *reading = what;
    reading->store = job->service->store;
    reading->job = job->key;
    reading->call = call;
    reading->task = (rumor_task){.work = read_beside_loop, .done = finish, .context = reading};
    rumor_clerks_submit(job->service->clerks, RUMOR_CLERK_STORE, &reading->task);
    return RUMOR_OK;
}

static rumor_status add_detail(const struct reading *reading, Rumor__V1__Event *event,
                               rumor_arena *arena, rumor_error *err)
{
    Rumor__V1__ListLogsRequest which = RUMOR__V1__LIST_LOGS_REQUEST__INIT;
    Rumor__V1__ListLogsResponse found = RUMOR__V1__LIST_LOGS_RESPONSE__INIT;
    which.process_id = event->process_id;
    which.page_size = 1;
    rumor_arena scratch = {0};
    rumor_status status =
        rumor_store_list_logs(reading->store, reading->job, &which, &scratch, &found, err);
    if (status == RUMOR_OK && found.n_logs > 0) {
        const Rumor__V1__Log *log = found.logs[0];
        const char *text = *log->traceback ? log->traceback : log->output;
        event->detail = rumor_arena_strdup(arena, rumor_transcript_end(text, DETAIL_BYTES));
        status = event->detail ? RUMOR_OK : rumor_fail_memory(err, "an event");
    }
    rumor_arena_free(&scratch);
    return status;
}

/* A page's token is its last number. One item more is read, to learn whether there is any. */
static rumor_status read_events(const struct reading *reading, rumor_arena *arena, rumor_error *err)
{
    const Rumor__V1__ListEventsRequest *request = reading->call->request;
    Rumor__V1__ListEventsResponse *out = reading->response;
    uint32_t size = rumor_page_size(request->page_size);
    rumor_store_page page = {
        .below = INT64_MAX, .limit = size + 1, .descending = request->newest_first};
    RUMOR_TRY(rumor_page_token_read(request->page_token,
                                    page.descending ? &page.below : &page.above, err));
    page.above = RUMOR_MAX(page.above, request->after);
    RUMOR_TRY(rumor_store_list_events(reading->store, reading->job, page, arena, out, err));
    for (size_t i = 0; i < out->n_events; i++) {
        if (out->events[i]->process_id) {
            RUMOR_TRY(add_detail(reading, out->events[i], arena, err));
        }
    }
    if (out->n_events <= size) {
        return RUMOR_OK;
    }
    out->n_events = size;
    return rumor_page_token_write(arena, out->events[size - 1]->id, &out->next_page_token, err);
}

rumor_status rumor_handle_list_events(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    return start(job, call, (struct reading){.read = read_events});
}

static rumor_status read_logs(const struct reading *reading, rumor_arena *arena, rumor_error *err)
{
    Rumor__V1__ListLogsRequest which = *(Rumor__V1__ListLogsRequest *)reading->call->request;
    Rumor__V1__ListLogsResponse *out = reading->response;
    uint32_t size = rumor_page_size(which.page_size);
    size = which.brief ? size : RUMOR_MIN(size, (uint32_t)LARGEST_PAGE_OF_TEXTS);
    int64_t last = 0;
    RUMOR_TRY(rumor_page_token_read(which.page_token, &last, err));
    which.after = RUMOR_MAX(which.after, (uint32_t)RUMOR_MIN(last, UINT32_MAX));
    which.page_size = size + 1;
    RUMOR_TRY(rumor_store_list_logs(reading->store, reading->job, &which, arena, out, err));
    if (out->n_logs <= size) {
        return RUMOR_OK;
    }
    out->n_logs = size;
    return rumor_page_token_write(arena, out->logs[size - 1]->revision, &out->next_page_token, err);
}

rumor_status rumor_handle_list_logs(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    return start(job, call, (struct reading){.read = read_logs});
}

static rumor_status read_epochs(const struct reading *reading, rumor_arena *arena, rumor_error *err)
{
    const Rumor__V1__ListEpochsRequest *request = reading->call->request;
    Rumor__V1__ListEpochsResponse *out = reading->response;
    uint32_t size = rumor_page_size(request->page_size);
    rumor_store_page page = {.below = INT64_MAX, .limit = size + 1};
    RUMOR_TRY(rumor_page_token_read(request->page_token, &page.above, err));
    RUMOR_TRY(rumor_store_list_epochs(reading->store, reading->job, page, arena, out, err));
    if (out->n_epochs <= size) {
        return RUMOR_OK;
    }
    out->n_epochs = size;
    return rumor_page_token_write(arena, out->epochs[size - 1]->number, &out->next_page_token, err);
}

rumor_status rumor_handle_list_epochs(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    return start(job, call, (struct reading){.read = read_epochs});
}

static rumor_status read_metrics(const struct reading *reading, rumor_arena *arena,
                                 rumor_error *err)
{
    const Rumor__V1__GetMetricsRequest *request = reading->call->request;
    Rumor__V1__JobMetrics *out = reading->response;
    RUMOR_TRY(
        rumor_store_read_metrics(reading->store, reading->job, request->after, arena, out, err));
    Rumor__V1__MetricPoint **points =
        RUMOR_NEW(arena, Rumor__V1__MetricPoint *, out->n_points + reading->recent_count);
    if (!points) {
        return rumor_fail_memory(err, "a job's metrics");
    }
    double newest = request->after;
    for (size_t i = 0; i < out->n_points; i++) {
        points[i] = out->points[i];
        newest = points[i]->time;
    }
    out->points = points;
    for (size_t i = 0; i < reading->recent_count; i++) {
        if (reading->recent[i].time > newest) {
            points[out->n_points++] = &reading->recent[i];
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_handle_get_metrics(rumor_service *service, rumor_job *job, rumor_call *call)
{
    (void)service;
    const rumor_series *series = &job->series;
    struct reading reading = {.read = read_metrics, .recent_count = series->count};
    reading.recent = rumor_series_copy(series, series->count, &call->arena);
    if (!reading.recent) {
        return rumor_fail_memory(&call->err, "a job's metrics");
    }
    return start(job, call, reading);
}
