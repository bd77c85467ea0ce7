/* The few numbers that a team agrees on with its gradients. A member that has the result knows that
 * every other has begun to share its own, so sent last, they also confirm what went before. */
#ifndef RUMOR_WORKER_EXCHANGE_TALLY_H
#define RUMOR_WORKER_EXCHANGE_TALLY_H

#include "worker/channel/channel.h"

typedef struct {
    double *votes; /* each 0 or 1, and in the end their sum */
    size_t vote_count;
    void *figures; /* doubles, and in the end the highest of each */
    size_t figure_bytes;
    /* Room for each member's note, where they go straight to everyone; else NULL. */
    uint8_t *notes;
} rumor_tally;

/* What `notes` needs, with these sizes. */
size_t rumor_tally_note_room(const rumor_tally *tally);

/* With `notes`, the team lists its members. Without, `rider` (may be NULL) is reduced too. */
rumor_status rumor_tally_post(rumor_tally *tally, rumor_channel *channel,
                              const Rumor__V1__Team *team, const rumor_reduce_part *rider,
                              void *stream, rumor_ticket *ticket, rumor_error *err);
/* Once the ticket is done. */
void rumor_tally_count(rumor_tally *tally, const Rumor__V1__Team *team);

#endif
