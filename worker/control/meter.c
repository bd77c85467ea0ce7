#include "worker/control/meter.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/utf8.h"

enum { MAX_VALUES = 64, MAX_NAME_BYTES = 63 };

typedef struct {
    char name[MAX_NAME_BYTES + 1];
    double sum;
    uint32_t count;
} logged_value;

typedef struct {
    uint32_t peer;
    double seconds;
} peer_wait;

struct rumor_meter {
    pthread_mutex_t mutex;
    Rumor__V1__WorkerMetrics totals; /* its scalars */
    uint32_t batch;
    logged_value values[MAX_VALUES];
    size_t value_count;
    peer_wait *waits;
    size_t peer_count;
};

rumor_meter *rumor_meter_create(void)
{
    rumor_meter *meter = calloc(1, sizeof *meter);
    if (meter) {
        pthread_mutex_init(&meter->mutex, NULL);
        rumor__v1__worker_metrics__init(&meter->totals);
    }
    return meter;
}

void rumor_meter_destroy(rumor_meter *meter)
{
    if (meter) {
        pthread_mutex_destroy(&meter->mutex);
        free(meter->waits);
    }
    free(meter);
}

rumor_status rumor_meter_begin_epoch(rumor_meter *meter, const Rumor__V1__Assignment *assignment,
                                     rumor_error *err)
{
    peer_wait *waits = calloc(assignment->n_peers + 1, sizeof *waits);
    if (!waits) {
        return rumor_fail_memory(err, "the peers' figures");
    }
    for (size_t i = 0; i < assignment->n_peers; i++) {
        waits[i].peer = assignment->peers[i]->rank;
    }
    pthread_mutex_lock(&meter->mutex);
    free(meter->waits);
    meter->waits = waits;
    meter->peer_count = assignment->n_peers;
    meter->totals.epoch = assignment->epoch;
    pthread_mutex_unlock(&meter->mutex);
    return RUMOR_OK;
}

void rumor_meter_expect(rumor_meter *meter, uint32_t total_steps, uint32_t batch)
{
    pthread_mutex_lock(&meter->mutex);
    meter->totals.total_steps = total_steps;
    meter->batch = batch;
    pthread_mutex_unlock(&meter->mutex);
}

void rumor_meter_add_step(rumor_meter *meter, double lr, double disagreement)
{
    pthread_mutex_lock(&meter->mutex);
    meter->totals.steps++;
    meter->totals.samples += meter->batch;
    meter->totals.lr = lr;
    if (isfinite(disagreement)) {
        meter->totals.disagreement = disagreement;
    }
    pthread_mutex_unlock(&meter->mutex);
}

void rumor_meter_add_wait(rumor_meter *meter, int32_t peer, double seconds)
{
    pthread_mutex_lock(&meter->mutex);
    meter->totals.wait_seconds += seconds;
    for (size_t i = 0; i < meter->peer_count; i++) {
        if ((int32_t)meter->waits[i].peer == peer) {
            meter->waits[i].seconds += seconds;
        }
    }
    pthread_mutex_unlock(&meter->mutex);
}

double rumor_meter_wait_seconds(rumor_meter *meter)
{
    pthread_mutex_lock(&meter->mutex);
    double seconds = meter->totals.wait_seconds;
    pthread_mutex_unlock(&meter->mutex);
    return seconds;
}

static rumor_status add_name(rumor_meter *meter, const char *name, rumor_error *err)
{
    size_t length = strlen(name);
    /* The coordinator would refuse every heartbeat that carried other text. */
    if (length == 0 || length > MAX_NAME_BYTES || !rumor_utf8_is_valid(name, length)) {
        return rumor_fail(err, RUMOR_INVALID, "a logged name must be 1 to %d bytes of UTF-8",
                          MAX_NAME_BYTES);
    }
    if (meter->value_count == MAX_VALUES) {
        return rumor_fail(err, RUMOR_EXHAUSTED, "cannot log '%s': the limit is %d names", name,
                          MAX_VALUES);
    }
    memcpy(meter->values[meter->value_count++].name, name, length + 1);
    return RUMOR_OK;
}

rumor_status rumor_meter_add_value(rumor_meter *meter, const char *name, double value,
                                   rumor_error *err)
{
    pthread_mutex_lock(&meter->mutex);
    size_t i = 0;
    while (i < meter->value_count && strcmp(meter->values[i].name, name) != 0) {
        i++;
    }
    rumor_status status = i < meter->value_count ? RUMOR_OK : add_name(meter, name, err);
    if (status == RUMOR_OK && isfinite(value)) {
        meter->values[i].sum += value;
        meter->values[i].count++;
    }
    pthread_mutex_unlock(&meter->mutex);
    return status;
}

static void take_values(rumor_meter *meter, Rumor__V1__WorkerMetrics *metrics)
{
    for (size_t i = 0; i < meter->value_count; i++) {
        logged_value *logged = &meter->values[i];
        if (logged->count > 0) {
            Rumor__V1__NamedValue *value = metrics->values[metrics->n_values++];
            value->name = logged->name;
            value->value = logged->sum / logged->count;
            logged->sum = 0;
            logged->count = 0;
        }
    }
}

static void read_edges(const rumor_meter *meter, rumor_link *link,
                       Rumor__V1__WorkerMetrics *metrics)
{
    for (size_t i = 0; i < meter->peer_count; i++) {
        uint64_t sent = 0;
        uint64_t received = 0;
        rumor_link_traffic(link, meter->waits[i].peer, &sent, &received);
        if (sent > 0 || received > 0) {
            Rumor__V1__EdgeTraffic *edge = metrics->edges[metrics->n_edges++];
            edge->peer = meter->waits[i].peer;
            edge->sent_bytes = (double)sent;
            edge->received_bytes = (double)received;
            edge->wait_seconds = meter->waits[i].seconds;
            rumor_route_speed speed = rumor_link_speed(link, edge->peer);
            edge->bytes_per_second = speed.bytes_per_second;
            edge->round_trip_seconds = speed.round_trip_seconds;
            edge->route = rumor_link_route(link, edge->peer);
        }
    }
}

Rumor__V1__WorkerMetrics *rumor_meter_read(rumor_meter *meter, rumor_link *link, rumor_arena *arena)
{
    Rumor__V1__WorkerMetrics *metrics = RUMOR_NEW(arena, Rumor__V1__WorkerMetrics, 1);
    if (!metrics) {
        return NULL;
    }
    pthread_mutex_lock(&meter->mutex);
    *metrics = meter->totals;
    metrics->seconds = rumor_now_seconds();
    metrics->sent_bytes = (double)rumor_link_total_sent(link);
    metrics->values =
        rumor_message_array(arena, &rumor__v1__named_value__descriptor, meter->value_count);
    metrics->edges =
        rumor_message_array(arena, &rumor__v1__edge_traffic__descriptor, meter->peer_count);
    bool allocated = metrics->values && metrics->edges;
    if (allocated) {
        take_values(meter, metrics);
        read_edges(meter, link, metrics);
    }
    pthread_mutex_unlock(&meter->mutex);
    return allocated ? metrics : NULL;
}
