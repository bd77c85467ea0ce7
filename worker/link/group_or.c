/* Each level passes on all that a member has heard; see group_or.h. */
#include "worker/link/group_or.h"

static rumor_status signal_peer(rumor_group_or *self, rumor_operation *operation, uint32_t peer,
                                bool is_send, rumor_error *err)
{
    uint8_t *data = is_send ? &self->value : &self->heard;
    *operation = (rumor_operation){.transfer = {peer, is_send, true, data, sizeof *data}};
    RUMOR_TRY(rumor_peers_place(self->peers, operation, 1, err));
    self->signal(self->context, operation, 1);
    return RUMOR_OK;
}

rumor_status rumor_group_or_advance(rumor_group_or *self, bool *moved, rumor_error *err)
{
    if (self->done || (self->levels > 0 && !(self->receive.done && self->send.done))) {
        return RUMOR_OK;
    }
    *moved = true;
    self->value |= self->heard;
    const Rumor__V1__Team *group = self->peers->group;
    self->done = self->levels == group->n_ahead;
    if (self->done) {
        return RUMOR_OK;
    }
    size_t level = self->levels++;
    RUMOR_TRY(signal_peer(self, &self->receive, group->behind[level], false, err));
    return signal_peer(self, &self->send, group->ahead[level], true, err);
}
