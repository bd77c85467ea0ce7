#include "tests/unit/jobs/desk.h"

#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "coordinator/plan/spec.h"
#include "proto/json.h"

enum { SPARE_RANKS = 32 };

static void *parse(desk *self, const ProtobufCMessageDescriptor *type, const char *fields)
{
    char *text = rumor_arena_printf(&self->arena, "{'name': 'job', %s}", fields);
    for (char *quote = strchr(text, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    void *message = NULL;
    if (rumor_json_parse(&self->arena, type, text, strlen(text), &message, &self->err)) {
        fail_msg("%s: %s", text, self->err.message);
    }
    return message;
}

void desk_open(desk *self, const char *fields)
{
    *self = (desk){.now_ms = 1000};
    self->spec = parse(self, &rumor__v1__job_spec__descriptor, fields);
    if (!self->spec->sync) {
        self->spec->sync = rumor_message_new(&self->arena, &rumor__v1__sync_spec__descriptor);
        self->spec->sync->algorithm = "gossip";
    }
    if (rumor_spec_normalize(&self->arena, self->spec, &self->err)) {
        fail_msg("%s: %s", fields, self->err.message);
    }
    size_t ranks = self->spec->workers + SPARE_RANKS;
    self->stored.members = RUMOR_NEW(&self->arena, Rumor__V1__MemberRecord *, ranks);
    self->stored.layouts = RUMOR_NEW(&self->arena, Rumor__V1__LayoutRecord *, ranks);
    self->woken = RUMOR_NEW(&self->arena, bool, ranks);
    assert_int_equal(rumor_cluster_create(self->spec, NULL, self->now_ms, &self->cluster, NULL), 0);
    desk_commit(self);
}

void desk_close(desk *self)
{
    rumor_cluster_destroy(self->cluster);
    rumor_arena_free(&self->arena);
    free(self->events);
}

static void store(rumor_cluster_records *stored, const rumor_cluster_records *records)
{
    stored->cluster = records->cluster ? records->cluster : stored->cluster;
    stored->epoch = records->epoch ? records->epoch : stored->epoch;
    for (size_t i = 0; i < records->member_count; i++) {
        stored->members[records->members[i]->rank] = records->members[i];
        stored->member_count = RUMOR_MAX(stored->member_count, records->members[i]->rank + 1);
    }
    for (size_t i = 0; i < records->layout_count; i++) {
        stored->layouts[records->layouts[i]->shard] = records->layouts[i];
        stored->layout_count = RUMOR_MAX(stored->layout_count, records->layouts[i]->shard + 1);
    }
}

void desk_commit(desk *self)
{
    rumor_cluster_changes changes;
    assert_int_equal(
        rumor_cluster_advance(self->cluster, self->now_ms, &self->arena, &changes, NULL), 0);
    assert_true(changes.deadline_ms > self->now_ms);
    self->deadline_ms = changes.deadline_ms;
    store(&self->stored, &changes.records);
    for (size_t i = 0; i < changes.event_count; i++) {
        if (self->event_count % 64 == 0) {
            self->events = reallocarray(self->events, self->event_count + 64, sizeof(void *));
        }
        self->events[self->event_count++] = changes.events[i];
        assert_int_equal(changes.events[i]->id, self->event_count);
    }
    for (size_t i = 0; i < changes.woken_count; i++) {
        self->woken[changes.woken[i]] = true;
    }
}

void desk_wait(desk *self, int64_t span_ms)
{
    int64_t end_ms = self->now_ms + span_ms;
    while (self->deadline_ms <= end_ms) {
        self->now_ms = self->deadline_ms;
        desk_commit(self);
    }
    self->now_ms = end_ms;
}

static void *without_gaps(desk *self, const void *records, size_t *count)
{
    void *const *sparse = records;
    void **dense = RUMOR_NEW(&self->arena, void *, *count);
    size_t kept = 0;
    for (size_t i = 0; i < *count; i++) {
        if (sparse[i]) {
            dense[kept++] = sparse[i];
        }
    }
    *count = kept;
    return dense;
}

void desk_restart(desk *self)
{
    rumor_cluster_records records = self->stored;
    records.members = without_gaps(self, records.members, &records.member_count);
    records.layouts = without_gaps(self, records.layouts, &records.layout_count);
    rumor_cluster_destroy(self->cluster);
    assert_int_equal(rumor_cluster_create(self->spec, &records, self->now_ms, &self->cluster, NULL),
                     0);
    desk_commit(self);
}

rumor_status desk_update(desk *self, const char *fields)
{
    Rumor__V1__JobSpec *spec;
    RUMOR_TRY(rumor_spec_update(&self->arena, self->spec,
                                parse(self, &rumor__v1__update_job_request__descriptor, fields),
                                &spec, &self->err));
    rumor_status status = rumor_cluster_update(self->cluster, spec, self->now_ms, &self->err);
    self->spec = status == RUMOR_OK ? spec : self->spec;
    desk_commit(self);
    return status;
}

Rumor__V1__Job desk_job(desk *self)
{
    Rumor__V1__Job job = RUMOR__V1__JOB__INIT;
    assert_int_equal(rumor_cluster_describe(self->cluster, &self->arena, &job, NULL), 0);
    return job;
}

const Rumor__V1__Worker *desk_worker(desk *self, uint32_t rank)
{
    Rumor__V1__ListWorkersResponse *list;
    assert_int_equal(rumor_cluster_workers(self->cluster, &self->arena, &list, NULL), 0);
    for (size_t i = 0; i < list->n_workers; i++) {
        if (list->workers[i]->rank == rank) {
            return list->workers[i];
        }
    }
    return NULL;
}

size_t desk_count(const desk *self, const char *kind, const char *text)
{
    size_t count = 0;
    for (size_t i = 0; i < self->event_count; i++) {
        count += strcmp(self->events[i]->kind, kind) == 0 && strstr(self->events[i]->message, text);
    }
    return count;
}

void desk_print_events(const desk *self)
{
    for (size_t i = self->event_count > 60 ? self->event_count - 60 : 0; i < self->event_count;
         i++) {
        print_message("%s: %s\n", self->events[i]->kind, self->events[i]->message);
    }
}
