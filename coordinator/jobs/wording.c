/* The wording that reasons and events share. */
#include <stdio.h>
#include <string.h>

#include "common/utf8.h"
#include "coordinator/jobs/state.h"

enum { MOST_RANGES = 6 };

enum obstacle { NONE, MISSING, LEAVING, IS_LOADING, IS_AWAY, BENCHED, STALLED, OBSTACLES };
static const char *const obstacle_names[OBSTACLES] = {
    NULL, "missing", "leaving", "loading", "away", "backing off", "stalled",
};

void rumor_wording_vformat(char *text, size_t size, const char *format, va_list arguments)
{
    if (vsnprintf(text, size, format, arguments) >= (int)size) {
        text[rumor_utf8_character_start(text, size - 2)] = '\0';
    }
}

void rumor_wording_format(char text[REASON_BYTES], const char *format, ...)
{
    FORMAT_ARGUMENTS(text);
}

PRINTF_LIKE(2) static void append(char text[REASON_BYTES], const char *format, ...)
{
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, REASON_BYTES - used, format, arguments);
    va_end(arguments);
}

static enum obstacle obstacle_of(const rumor_cluster *cluster, const struct member *member)
{
    if (!is_present(member)) {
        return MISSING;
    }
    if (is_available(cluster, member)) {
        return NONE;
    }
    if (member->record.leaving) {
        return LEAVING;
    }
    if (member->benched_ms) {
        return BENCHED;
    }
    if (is_stalled(cluster, member)) {
        return STALLED;
    }
    return member->standing.activity == AWAY ? IS_AWAY : IS_LOADING;
}

const char *rumor_wording_obstacle(const rumor_cluster *cluster, const struct member *member)
{
    return obstacle_names[obstacle_of(cluster, member)];
}

static void append_ranks(const rumor_cluster *cluster, enum obstacle obstacle,
                         char text[REASON_BYTES])
{
    char list[REASON_BYTES] = "";
    uint32_t count = 0;
    uint32_t listed = 0;
    uint32_t ranges = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        uint32_t first = rank;
        while (rank < cluster->spec->workers &&
               obstacle_of(cluster, cluster->members[rank]) == obstacle) {
            rank++;
        }
        count += rank - first;
        if (rank > first && ranges++ < MOST_RANGES) {
            listed = count;
            append(list, "%s%u", ranges > 1 ? ", " : "", first);
            if (rank - first > 1) {
                append(list, "%s%u", rank - first == 2 ? ", " : "-", rank - 1);
            }
        }
    }
    if (count > listed) {
        append(list, " and %u more", count - listed);
    }
    if (count > 0) {
        append(text, "%s%s %s %s %s", text[0] ? "; " : "", count == 1 ? "rank" : "ranks", list,
               count == 1 ? "is" : "are", obstacle_names[obstacle]);
    }
}

void rumor_wording_absentees(const rumor_cluster *cluster, char text[REASON_BYTES])
{
    text[0] = '\0';
    for (enum obstacle obstacle = MISSING; obstacle < OBSTACLES; obstacle++) {
        append_ranks(cluster, obstacle, text);
    }
}
