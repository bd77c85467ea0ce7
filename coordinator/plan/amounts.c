#include "coordinator/plan/amounts.h"

#include <ctype.h>
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/macros.h"

static const double SMALLEST = 1e-9, LARGEST = 1e18;

static rumor_amount in_thousands(double value, const char *unit)
{
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P"};
    size_t prefix = 0;
    while (value >= 999.5 && prefix + 1 < RUMOR_COUNT(prefixes)) {
        value /= 1000;
        prefix++;
    }
    rumor_amount written;
    snprintf(written.text, sizeof written.text, "%.3g %s%s", value, prefixes[prefix], unit);
    return written;
}

rumor_amount rumor_in_bytes(double bytes)
{
    return in_thousands(bytes, "B");
}

rumor_amount rumor_in_bits_a_second(double bytes_per_second)
{
    return in_thousands(8 * bytes_per_second, "bit/s");
}

rumor_amount rumor_in_seconds(double seconds)
{
    rumor_amount written;
    if (seconds < 0.9995) {
        snprintf(written.text, sizeof written.text, "%.3g ms", 1000 * seconds);
    } else {
        snprintf(written.text, sizeof written.text, seconds < 999.5 ? "%.3g s" : "%.0f s", seconds);
    }
    return written;
}

typedef struct {
    const char *name;
    double factor;
} unit;

/* NaN for a name that is not listed. */
static double factor_of(const char *name, const unit *units, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (strcasecmp(name, units[i].name) == 0) {
            return units[i].factor;
        }
    }
    return NAN;
}

static double rate_factor(const char *name)
{
    static const char prefixes[] = "kmgt";
    static const unit units[] = {
        {"", 0.125},    {"b", 0.125},  {"bit", 0.125},   {"bits", 0.125},   {"bps", 0.125},
        {"b/s", 0.125}, {"be", 0.125}, {"bit/s", 0.125}, {"bits/s", 0.125}, {"byte", 1},
        {"bytes", 1},   {"byte/s", 1}, {"bytes/s", 1},
    };
    if (!*name) {
        return NAN;
    }
    double scale = 1;
    const char *prefix = strchr(prefixes, tolower((unsigned char)*name));
    if (prefix) {
        bool is_binary = *++name == 'i';
        name += is_binary;
        scale = pow(is_binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
    }
    bool is_bytes = !strcmp(name, "B") || !strcmp(name, "B/s") || !strcmp(name, "Bps");
    return scale * (is_bytes ? 1 : factor_of(name, units, RUMOR_COUNT(units)));
}

static double time_factor(const char *name)
{
    static const unit units[] = {{"", 1},      {"s", 1},     {"sec", 1},   {"seconds", 1},
                                 {"ms", 1e-3}, {"us", 1e-6}, {"µs", 1e-6}, {"min", 60}};
    return factor_of(name, units, RUMOR_COUNT(units));
}

static double count_factor(const char *name)
{
    static const unit units[] = {{"", 1},    {"k", 1e3}, {"m", 1e6},
                                 {"b", 1e9}, {"g", 1e9}, {"t", 1e12}};
    return factor_of(name, units, RUMOR_COUNT(units));
}

/* NaN unless it is a number and a known unit. */
static double amount_of(const char *text, double (*factor)(const char *))
{
    char *rest = NULL;
    double number = strtod(text, &rest);
    return rest == text ? NAN : number * factor(rest + strspn(rest, " "));
}

static rumor_status read_amount(const char *what, const char *text, double (*factor)(const char *),
                                const char *examples, double *out, rumor_error *err)
{
    *out = amount_of(text, factor);
    if (!(*out >= SMALLEST && *out <= LARGEST)) {
        return rumor_fail(err, RUMOR_INVALID, "%s: give an amount above 0 such as %s, not '%s'",
                          what, examples, text);
    }
    return RUMOR_OK;
}

rumor_status rumor_read_rate(const char *what, const char *text, double *bytes_per_second,
                             rumor_error *err)
{
    return read_amount(what, text, rate_factor, "1Gbit, 100Mbps or 12MB/s", bytes_per_second, err);
}

rumor_status rumor_read_seconds(const char *what, const char *text, double *seconds,
                                rumor_error *err)
{
    return read_amount(what, text, time_factor, "0.5, 2s or 50ms", seconds, err);
}

rumor_status rumor_read_delay(const char *what, const char *text, double *seconds, rumor_error *err)
{
    *seconds = 0;
    return amount_of(text, time_factor) == 0 ? RUMOR_OK
                                             : rumor_read_seconds(what, text, seconds, err);
}

rumor_status rumor_read_count(const char *what, const char *text, double *count, rumor_error *err)
{
    return read_amount(what, text, count_factor, "124M, 7B or 1.3e9", count, err);
}
