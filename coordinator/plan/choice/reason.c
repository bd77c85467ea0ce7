/* A choice in words. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/team.h"
#include "coordinator/plan/amounts.h"
#include "coordinator/plan/choice/choice.h"

static const double STRAGGLER = 1.25;

__attribute__((format(printf, 2, 3))) static void add(char *text, const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, RUMOR_CHOICE_TEXT_BYTES - used, format, arguments);
    va_end(arguments);
}

void rumor_sync_in_words(const Rumor__V1__SyncSpec *sync, char text[RUMOR_CHOICE_TEXT_BYTES])
{
    const rumor_traits *traits = rumor_traits_of(sync->algorithm);
    snprintf(text, RUMOR_CHOICE_TEXT_BYTES, "{algorithm: %s, wire: %s", sync->algorithm,
             sync->wire);
    if (!traits->lock_step) {
        add(text, ", every: %u", sync->every);
    }
    if (sync->fragments > 1) {
        add(text, ", fragments: %u", sync->fragments);
    }
    if (traits->overlaps) {
        add(text, ", staleness: %u", sync->staleness);
    }
    if (sync->group->stride > 1) {
        add(text, ", group: {size: %u, stride: %u}", sync->group->size, sync->group->stride);
    } else if (sync->group->size > 1) {
        add(text, ", group: {size: %u}", sync->group->size);
    }
    if (sync->outer) {
        add(text, ", outer: {kind: %s", sync->outer->kind);
        if (sync->outer->every > 1) {
            add(text, ", every: %u", sync->outer->every);
        }
        add(text, ", momentum: %g, lr: %g}", sync->outer->momentum, sync->outer->lr);
    }
    add(text, "}");
}

static void add_figures(char *text, const rumor_conditions *conditions)
{
    if (conditions->step_seconds == 0) {
        add(text, "no step has been timed yet");
    } else {
        add(text, "a step computes for %s", rumor_in_seconds(conditions->step_seconds).text);
    }
    if (conditions->slowest_step_seconds > STRAGGLER * conditions->step_seconds) {
        add(text, " (%s on the slowest worker)",
            rumor_in_seconds(conditions->slowest_step_seconds).text);
    }
    add(text, ", and an exact all-reduce of %s takes %s at %s",
        rumor_in_bytes(conditions->parameters * sizeof(float)).text,
        rumor_in_seconds(rumor_forecast_exact_seconds(conditions)).text,
        rumor_in_bits_a_second(conditions->slowest_bytes_per_second * conditions->island_size)
            .text);
    if (conditions->slow_host &&
        rumor_forecast_exact_seconds(conditions) > conditions->step_seconds / 4) {
        add(text, " (the link of %s)", conditions->slow_host);
    }
    if (conditions->round_trip_seconds > 0) {
        add(text, " with a round trip of %s",
            rumor_in_seconds(conditions->round_trip_seconds).text);
    }
}

static void add_verdict(char *text, const rumor_conditions *conditions,
                        const rumor_setting *setting)
{
    if (setting->traits->lock_step) {
        add(text, "gradients are shared at every step, ");
        add(text, setting->wire == rumor_wires ? "exactly" : "in %s", setting->wire->name);
        return;
    }
    if (setting->group_size > 1) {
        add(text, "groups of %u share gradients over their fast links, and ", setting->group_size);
    }
    add(text, "models are averaged in the background, in %s, every ", setting->wire->name);
    add(text, setting->every > 1 ? "%u steps" : "step", setting->every);
    if (setting->traits->uses_graph) {
        add(text, ", with one peer at a time");
    }
    if (conditions->replicas / setting->group_size > RUMOR_MOST_MESHED) {
        add(text, ", since over %d nodes are too many to all talk to each other",
            RUMOR_MOST_MESHED);
    }
}

void rumor_choice_explain(const rumor_conditions *conditions, const rumor_setting *setting,
                          char text[RUMOR_CHOICE_TEXT_BYTES])
{
    text[0] = '\0';
    if (conditions->replicas < 2) {
        add(text, "one replica has nobody to average with");
        return;
    }
    add_figures(text, conditions);
    if (conditions->losses_a_second > 0) {
        add(text, "; a worker is lost every %s",
            rumor_in_seconds(1 / conditions->losses_a_second).text);
    }
    add(text, "; so ");
    add_verdict(text, conditions, setting);
    if (conditions->needs_lock_step) {
        add(text, "; models cannot be averaged, since %s", conditions->needs_lock_step);
    }
}
