#include "worker/exchange/tally.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "common/team.h"

/* A note is the figures, and then a bit for each vote. */
static size_t note_bytes(const rumor_tally *tally)
{
    return tally->figure_bytes + (tally->vote_count + CHAR_BIT - 1) / CHAR_BIT;
}

static uint8_t *note_of(const rumor_tally *tally, uint32_t member)
{
    return tally->notes + member * note_bytes(tally);
}

size_t rumor_tally_note_room(const rumor_tally *tally)
{
    return RUMOR_MOST_MESHED * note_bytes(tally);
}

static rumor_status post_notes(rumor_tally *tally, rumor_channel *channel,
                               const Rumor__V1__Team *team, void *stream, rumor_ticket *ticket,
                               rumor_error *err)
{
    size_t bytes = note_bytes(tally);
    uint8_t *own = memset(note_of(tally, team->index), 0, bytes);
    memcpy(own, tally->figures, tally->figure_bytes);
    for (size_t i = 0; i < tally->vote_count; i++) {
        own[tally->figure_bytes + i / CHAR_BIT] |= (tally->votes[i] != 0) << i % CHAR_BIT;
    }
    rumor_transfer transfers[2 * RUMOR_MOST_MESHED];
    size_t count = 0;
    for (uint32_t i = 0; i < team->size; i++) {
        if (i != team->index) {
            transfers[count++] = (rumor_transfer){team->members[i], true, true, own, bytes};
            transfers[count++] =
                (rumor_transfer){team->members[i], false, true, note_of(tally, i), bytes};
        }
    }
    return rumor_channel_post(channel, transfers, count, stream, ticket, err);
}

rumor_status rumor_tally_post(rumor_tally *tally, rumor_channel *channel,
                              const Rumor__V1__Team *team, const rumor_reduce_part *rider,
                              void *stream, rumor_ticket *ticket, rumor_error *err)
{
    if (tally->notes) {
        return post_notes(tally, channel, team, stream, ticket, err);
    }
    rumor_reduce_part parts[3] = {
        {RUMOR_SUM_HOST_DOUBLES, tally->votes, tally->vote_count},
        {RUMOR_MAX_HOST_DOUBLES, tally->figures, tally->figure_bytes / sizeof(double)}};
    size_t count = 2;
    if (rider) {
        parts[count++] = *rider;
    }
    return rumor_channel_start_reduce(channel, team, parts, count, stream, ticket, err);
}

void rumor_tally_count(rumor_tally *tally, const Rumor__V1__Team *team)
{
    double *figures = tally->figures;
    for (uint32_t member = 0; tally->notes && member < team->size; member++) {
        const uint8_t *note = note_of(tally, member);
        for (size_t i = 0; i < tally->figure_bytes / sizeof(double); i++) {
            double figure = 0;
            memcpy(&figure, note + i * sizeof figure, sizeof figure);
            figures[i] = fmax(figures[i], figure);
        }
        for (size_t i = 0; member != team->index && i < tally->vote_count; i++) {
            tally->votes[i] += note[tally->figure_bytes + i / CHAR_BIT] >> i % CHAR_BIT & 1;
        }
    }
}
