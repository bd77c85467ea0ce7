/* The figures that heartbeats carry: each rank's latest, and their sum over a job. */
#ifndef RUMOR_COORDINATOR_SERVICE_GAUGES_H
#define RUMOR_COORDINATOR_SERVICE_GAUGES_H

#include <rumor/v1/coordinator.pb-c.h>
#include <rumor/v1/worker.pb-c.h>
#include <stdbool.h>

#include "common/arena.h"
#include "common/error.h"

/* A worker's further values, and those with longer names, are ignored. */
enum { RUMOR_GAUGE_VALUES = 64, RUMOR_GAUGE_NAME_SIZE = 64 };

typedef struct {
    double seconds, steps, samples, sent_bytes, wait_seconds;
} rumor_totals;

typedef struct {
    char name[RUMOR_GAUGE_NAME_SIZE];
    double value;
} rumor_gauge_value;

/* Each is 0 while unknown. */
typedef struct {
    double bytes_per_second, round_trip_seconds;
    Rumor__V1__PeerRoute route;
} rumor_gauge_speed;

typedef struct {
    uint32_t peer;
    double sent_bytes, wait_seconds;
    rumor_gauge_speed speed;
} rumor_gauge_edge;

/* One worker. Zero has heard nothing. */
typedef struct {
    bool heard;
    bool has_rates;
    rumor_totals latest;
    rumor_totals window_start;
    rumor_totals rates; /* each for one second */
    double disagreement, lr;
    uint32_t total_steps;
    uint32_t epoch; /* of `edges` */
    rumor_gauge_value *values;
    size_t value_count;
    rumor_gauge_edge *edges;
    size_t edge_count;
} rumor_gauge;

/* Rates and sums stay finite, whatever a worker sends. */
void rumor_gauge_update(rumor_gauge *gauge, const Rumor__V1__WorkerMetrics *metrics);
void rumor_gauge_clear(rumor_gauge *gauge);

rumor_status rumor_gauge_describe(const rumor_gauge *gauge, rumor_arena *arena,
                                  Rumor__V1__Worker *worker, rumor_error *err);

/* Sets all but `step` and `live`. */
void rumor_gauges_sum(const rumor_gauge *gauges, size_t count, Rumor__V1__JobProgress *progress);

#endif
