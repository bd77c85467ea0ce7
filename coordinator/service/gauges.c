#include "coordinator/service/gauges.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"

static const double first_window_seconds = 0.1;
static const double window_seconds = 1;
/* A window with no step in it stays open for this many of the last step times, so that a job of
 * slow steps does not read zero between them. */
static const double patience_steps = 3;
static const double largest_figure = 1e30;

static double tame(double figure)
{
    return figure > 0 ? fmin(figure, largest_figure) : 0;
}

static bool window_is_full(const rumor_gauge *gauge, double seconds, double steps)
{
    if (seconds < (gauge->has_rates ? window_seconds : first_window_seconds)) {
        return false;
    }
    return steps > 0 || seconds * gauge->rates.steps >= patience_steps;
}

static void update_rates(rumor_gauge *gauge, const Rumor__V1__WorkerMetrics *metrics)
{
    const rumor_totals now = {tame(metrics->seconds), metrics->steps, tame(metrics->samples),
                              tame(metrics->sent_bytes), tame(metrics->wait_seconds)};
    gauge->latest = now;
    const rumor_totals *start = &gauge->window_start;
    double seconds = now.seconds - start->seconds;
    if (!gauge->heard || now.steps == 0) {
        gauge->window_start = now;
    } else if (window_is_full(gauge, seconds, now.steps - start->steps)) {
        gauge->rates = (rumor_totals){
            .steps = tame((now.steps - start->steps) / seconds),
            .samples = tame((now.samples - start->samples) / seconds),
            .sent_bytes = tame((now.sent_bytes - start->sent_bytes) / seconds),
            .wait_seconds = fmin(tame((now.wait_seconds - start->wait_seconds) / seconds), 1),
        };
        gauge->has_rates = true;
        gauge->window_start = now;
    }
}

static rumor_gauge_value *find_value(const rumor_gauge *gauge, const char *name)
{
    for (size_t i = 0; i < gauge->value_count; i++) {
        if (strcmp(gauge->values[i].name, name) == 0) {
            return &gauge->values[i];
        }
    }
    return NULL;
}

static void update_value(rumor_gauge *gauge, const Rumor__V1__NamedValue *named)
{
    rumor_gauge_value *value = find_value(gauge, named->name);
    size_t name_size = strlen(named->name) + 1;
    if (!value && gauge->value_count < RUMOR_GAUGE_VALUES && name_size <= RUMOR_GAUGE_NAME_SIZE) {
        rumor_gauge_value *grown =
            reallocarray(gauge->values, gauge->value_count + 1, sizeof *grown);
        if (grown) {
            gauge->values = grown;
            value = &grown[gauge->value_count++];
            memcpy(value->name, named->name, name_size);
        }
    }
    if (value) {
        value->value = named->value;
    }
}

static void update_edges(rumor_gauge *gauge, const Rumor__V1__WorkerMetrics *metrics)
{
    if (metrics->n_edges != gauge->edge_count) {
        free(gauge->edges);
        gauge->edges = metrics->n_edges ? calloc(metrics->n_edges, sizeof *gauge->edges) : NULL;
        gauge->edge_count = gauge->edges ? metrics->n_edges : 0;
    }
    gauge->epoch = metrics->epoch;
    for (size_t i = 0; i < gauge->edge_count; i++) {
        const Rumor__V1__EdgeTraffic *edge = metrics->edges[i];
        gauge->edges[i] = (rumor_gauge_edge){
            .peer = edge->peer,
            .sent_bytes = tame(edge->sent_bytes),
            .wait_seconds = tame(edge->wait_seconds),
            .speed = {tame(edge->bytes_per_second), tame(edge->round_trip_seconds), edge->route},
        };
    }
}

void rumor_gauge_update(rumor_gauge *gauge, const Rumor__V1__WorkerMetrics *metrics)
{
    update_rates(gauge, metrics);
    update_edges(gauge, metrics);
    for (size_t i = 0; i < metrics->n_values; i++) {
        update_value(gauge, metrics->values[i]);
    }
    gauge->disagreement = tame(metrics->disagreement);
    gauge->lr = tame(metrics->lr);
    gauge->total_steps = metrics->total_steps;
    gauge->heard = true;
}

void rumor_gauge_clear(rumor_gauge *gauge)
{
    free(gauge->values);
    free(gauge->edges);
    *gauge = (rumor_gauge){0};
}

rumor_status rumor_gauge_describe(const rumor_gauge *gauge, rumor_arena *arena,
                                  Rumor__V1__Worker *worker, rumor_error *err)
{
    worker->computed_steps = (uint32_t)gauge->latest.steps;
    worker->sent_bytes = gauge->latest.sent_bytes;
    if (strcmp(worker->state, "active") == 0) {
        worker->steps_per_second = gauge->rates.steps;
        worker->sent_bytes_per_second = gauge->rates.sent_bytes;
        worker->wait_share = gauge->rates.wait_seconds;
        worker->disagreement = gauge->disagreement;
    }
    worker->values =
        rumor_message_array(arena, &rumor__v1__named_value__descriptor, gauge->value_count);
    if (!worker->values) {
        return rumor_fail_memory(err, "the list of workers");
    }
    worker->n_values = gauge->value_count;
    for (size_t i = 0; i < gauge->value_count; i++) {
        worker->values[i]->value = gauge->values[i].value;
        worker->values[i]->name = rumor_arena_strdup(arena, gauge->values[i].name);
        if (!worker->values[i]->name) {
            return rumor_fail_memory(err, "the list of workers");
        }
    }
    return RUMOR_OK;
}

void rumor_gauges_sum(const rumor_gauge *gauges, size_t count, Rumor__V1__JobProgress *progress)
{
    rumor_totals sum = {0};
    double loss_sum = 0;
    size_t rated = 0;
    size_t with_loss = 0;
    for (const rumor_gauge *gauge = gauges; gauge < gauges + count; gauge++) {
        rated += gauge->has_rates;
        sum.steps += gauge->rates.steps;
        sum.samples += gauge->rates.samples;
        sum.sent_bytes += gauge->rates.sent_bytes;
        sum.wait_seconds += gauge->rates.wait_seconds;
        progress->disagreement = fmax(progress->disagreement, gauge->disagreement);
        progress->lr = fmax(progress->lr, gauge->lr);
        progress->total_steps = RUMOR_MAX(progress->total_steps, gauge->total_steps);
        const rumor_gauge_value *loss = find_value(gauge, "loss");
        if (loss && fabs(loss->value) <= largest_figure) {
            loss_sum += loss->value;
            with_loss++;
        }
    }
    if (rated > 0) {
        progress->steps_per_second = sum.steps / (double)rated;
        progress->samples_per_second = sum.samples;
        progress->sent_bytes_per_second = sum.sent_bytes;
        progress->wait_share = sum.wait_seconds / (double)rated;
    }
    if (with_loss > 0) {
        progress->has_loss_case = RUMOR__V1__JOB_PROGRESS__HAS_LOSS_LOSS;
        progress->loss = loss_sum / (double)with_loss;
    }
}
