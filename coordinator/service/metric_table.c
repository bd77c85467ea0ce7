#include "coordinator/service/metric_table.h"

#include <stdlib.h>
#include <string.h>

#include "common/log.h"
#include "common/macros.h"
#include "coordinator/plan/lists.h"

static const char *const own_names[] = {
    "loss",
    "lr",
    "rumor/epoch",
    "rumor/live",
    "rumor/steps_per_second",
    "rumor/samples_per_second",
    "rumor/sent_bytes_per_second",
    "rumor/wait_share",
    "rumor/disagreement",
};
enum { OWN_COUNT = RUMOR_COUNT(own_names) };

static bool needs_prefix(const char *name)
{
    return strcmp(name, "time") == 0 || strcmp(name, "step") == 0 || strcmp(name, "lr") == 0 ||
           strncmp(name, "rumor/", 6) == 0 || strncmp(name, "logged/", 7) == 0;
}

Rumor__V1__NamedValue *rumor_metric_figures(const Rumor__V1__MetricPoint *point, rumor_arena *arena,
                                            size_t *count)
{
    const double own[OWN_COUNT] = {
        point->loss,
        point->lr,
        point->epoch,
        point->live,
        point->steps_per_second,
        point->samples_per_second,
        point->sent_bytes_per_second,
        point->wait_share,
        point->disagreement,
    };
    Rumor__V1__NamedValue *figures =
        RUMOR_NEW(arena, Rumor__V1__NamedValue, OWN_COUNT + point->n_values);
    *count = 0;
    for (size_t i = point->has_loss_case ? 0 : 1; figures && i < OWN_COUNT + point->n_values; i++) {
        Rumor__V1__NamedValue *figure = &figures[(*count)++];
        if (i < OWN_COUNT) {
            figure->name = (char *)own_names[i];
            figure->value = own[i];
            continue;
        }
        const Rumor__V1__NamedValue *logged = point->values[i - OWN_COUNT];
        figure->value = logged->value;
        figure->name = rumor_arena_printf(
            arena, "%s%s", needs_prefix(logged->name) ? "logged/" : "", logged->name);
        if (!figure->name) {
            return NULL;
        }
        rumor_log_scrub(figure->name);
    }
    return figures;
}

typedef struct {
    Rumor__V1__NamedValue *figures;
    size_t count;
} row;

typedef struct {
    const char **names;
    size_t count;
} columns;

static bool add_column(columns *all, const char *name, rumor_arena *arena)
{
    for (size_t i = 0; i < all->count; i++) {
        if (strcmp(all->names[i], name) == 0) {
            return true;
        }
    }
    const char **added = rumor_append(arena, (void *)&all->names, &all->count, sizeof *added);
    if (added) {
        *added = name;
    }
    return added != NULL;
}

static void write_name(const char *name, FILE *out)
{
    /* A spreadsheet would run it as a formula, also one that splits cells at semicolons. */
    bool starts_cell = true;
    bool is_quoted = strpbrk(name, ",\";") != NULL;
    fputs(is_quoted ? ",\"" : ",", out);
    for (const char *next = name; *next; next++) {
        if (starts_cell && strchr("=+-@", *next)) {
            fputc('\'', out);
        }
        fputs(*next == '"' ? "\"" : "", out);
        fputc(*next, out);
        starts_cell = *next == ';' || (starts_cell && (*next == ' ' || *next == '"'));
    }
    fputs(is_quoted ? "\"" : "", out);
}

static void write_cell(const row *cells, const char *name, FILE *out)
{
    fputc(',', out);
    for (size_t i = 0; i < cells->count; i++) {
        if (strcmp(cells->figures[i].name, name) == 0) {
            fprintf(out, "%.10g", cells->figures[i].value);
            return;
        }
    }
}

static bool write_csv(const Rumor__V1__JobMetrics *metrics, rumor_arena *arena, FILE *out)
{
    columns all = {0};
    row *rows = RUMOR_NEW(arena, row, metrics->n_points);
    bool fits = rows != NULL;
    for (size_t i = 0; fits && i < OWN_COUNT; i++) {
        fits = add_column(&all, own_names[i], arena);
    }
    for (size_t i = 0; fits && i < metrics->n_points; i++) {
        rows[i].figures = rumor_metric_figures(metrics->points[i], arena, &rows[i].count);
        fits = rows[i].figures != NULL;
        for (size_t j = 0; fits && j < rows[i].count; j++) {
            fits = add_column(&all, rows[i].figures[j].name, arena);
        }
    }
    if (!fits) {
        return false;
    }
    fputs("time,step", out);
    for (size_t j = 0; j < all.count; j++) {
        write_name(all.names[j], out);
    }
    for (size_t i = 0; i < metrics->n_points; i++) {
        fprintf(out, "\n%.3f,%u", metrics->points[i]->time, metrics->points[i]->step);
        for (size_t j = 0; j < all.count; j++) {
            write_cell(&rows[i], all.names[j], out);
        }
    }
    fputc('\n', out);
    return true;
}

bool rumor_metric_write_csv(const Rumor__V1__JobMetrics *metrics, FILE *out)
{
    rumor_arena arena = {0};
    bool fits = write_csv(metrics, &arena, out);
    rumor_arena_free(&arena);
    return fits;
}
