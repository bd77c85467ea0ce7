/* The wording that reasons and events share. */
#include <stdio.h>
#include <string.h>

#include "common/utf8.h"
#include "coordinator/jobs/state.h"

enum { MOST_RANGES = 6 };

enum obstacle { NONE, MISSING, LEAVING, IS_LOADING, IS_AWAY, BENCHED, STALLED, CUT_OFF, OBSTACLES };
static const char *const obstacle_names[OBSTACLES] = {
    NULL, "missing", "leaving", "loading", "away", "backing off", "stalled", "cut off",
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
    if (used + 2 > REASON_BYTES) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    rumor_wording_vformat(text + used, REASON_BYTES - used, format, arguments);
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
    if (member->is_cut_off) {
        return CUT_OFF;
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

typedef enum obstacle classifier(const rumor_cluster *cluster, const struct member *member);

/* Also one that has gone since, or whose way has come back too late. */
static enum obstacle lasting_obstacle_of(const rumor_cluster *cluster, const struct member *member)
{
    (void)cluster;
    return member && member->standing.mixed_epoch < member->cut_off_epoch ? CUT_OFF : NONE;
}

static void append_ranks(const rumor_cluster *cluster, classifier *classify, enum obstacle obstacle,
                         char text[REASON_BYTES])
{
    char list[REASON_BYTES] = "";
    uint32_t count = 0;
    uint32_t listed = 0;
    uint32_t ranges = 0;
    for (uint32_t rank = 0; rank < cluster->spec->workers; rank++) {
        uint32_t first = rank;
        while (rank < cluster->spec->workers &&
               classify(cluster, cluster->members[rank]) == obstacle) {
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
    if (count > 0 && obstacle == CUT_OFF) {
        append(text, ": %s", cluster->cuts.separation);
    }
}

void rumor_wording_absentees(const rumor_cluster *cluster, char text[REASON_BYTES])
{
    text[0] = '\0';
    for (enum obstacle obstacle = MISSING; obstacle < OBSTACLES; obstacle++) {
        append_ranks(cluster, obstacle_of, obstacle, text);
    }
}

void rumor_wording_cut_off(const rumor_cluster *cluster, char text[REASON_BYTES])
{
    text[0] = '\0';
    if (cluster->cuts.count > 0) {
        append_ranks(cluster, obstacle_of, CUT_OFF, text);
    }
}

void rumor_wording_left_out(const rumor_cluster *cluster, char text[REASON_BYTES])
{
    text[0] = '\0';
    append_ranks(cluster, lasting_obstacle_of, CUT_OFF, text);
}
