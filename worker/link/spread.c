/* Each round passes on all that a member has heard; see spread.h. */
#include "worker/link/spread.h"

static rumor_status signal_peer(rumor_spread *spread, rumor_operation *operation, uint32_t peer,
                                bool is_send, rumor_error *err)
{
    uint8_t *data = is_send ? spread->value : spread->heard;
    *operation = (rumor_operation){.transfer = {peer, is_send, true, data, spread->bytes}};
    RUMOR_TRY(rumor_roster_address(spread->roster, operation, 1, err));
    return spread->signal(spread->transport_state, operation, 1, err);
}

rumor_status rumor_spread_advance(rumor_spread *spread, bool *moved, rumor_error *err)
{
    if (spread->done || (spread->rounds > 0 && !(spread->receive.done && spread->send.done))) {
        return RUMOR_OK;
    }
    *moved = true;
    for (size_t i = 0; i < spread->bytes; i++) {
        spread->value[i] |= spread->heard[i];
    }
    const Rumor__V1__Team *group = spread->roster->group;
    spread->done = spread->rounds == group->n_ahead;
    if (spread->done) {
        return RUMOR_OK;
    }
    size_t round = spread->rounds++;
    RUMOR_TRY(signal_peer(spread, &spread->receive, group->behind[round], false, err));
    return signal_peer(spread, &spread->send, group->ahead[round], true, err);
}
