#include "worker/state/extras.h"

#include <string.h>

/* A copy, since the next hook may reuse the memory. */
static rumor_status fetch_own(const rumor_hooks *hooks, rumor_spool *copy, rumor_blob *own,
                              rumor_error *err)
{
    const void *bytes = NULL;
    RUMOR_TRY(hooks->save_own(hooks->context, &bytes, &own->size, err));
    RUMOR_TRY(rumor_spool_open(copy, own->size, err));
    RUMOR_TRY(rumor_spool_append(copy, bytes, own->size, err));
    own->name = RUMOR_OWN_STATE;
    own->bytes = rumor_spool_view(copy);
    return RUMOR_OK;
}

rumor_status rumor_extras_fetch(const rumor_state *state, rumor_spool *own_copy, rumor_extras *out,
                                rumor_error *err)
{
    const rumor_hooks *hooks = &state->hooks;
    *out = (rumor_extras){.extra.name = hooks->save ? RUMOR_EXTRA_STATE : NULL};
    RUMOR_TRY(hooks->save_own ? fetch_own(hooks, own_copy, &out->own, err) : RUMOR_OK);
    return hooks->save ? hooks->save(hooks->context, &out->extra.bytes, &out->extra.size, err)
                       : RUMOR_OK;
}

rumor_status rumor_extras_give(const rumor_state *state, const rumor_extras *extras, uint32_t step,
                               rumor_error *err)
{
    const rumor_hooks *hooks = &state->hooks;
    if (extras->extra.name && hooks->restore) {
        RUMOR_TRY(hooks->restore(hooks->context, extras->extra.bytes, extras->extra.size, err));
    }
    /* Before the first step each worker has what its program gave it. */
    bool lacks_own = !state->has_own_state && step > 0;
    return lacks_own && extras->own.name && hooks->restore_own
               ? hooks->restore_own(hooks->context, extras->own.bytes, extras->own.size, false, err)
               : RUMOR_OK;
}

rumor_offer rumor_offer_make(const rumor_state *state, const rumor_extras *extras)
{
    /* It is sent as it lies in memory, padding included. */
    rumor_offer offer;
    memset(&offer, 0, sizeof offer);
    offer.own_size = extras->own.size;
    offer.extra_size = extras->extra.size;
    offer.has_own = extras->own.name != NULL;
    offer.has_extra = extras->extra.name != NULL;
    offer.progress = state->progress;
    offer.weight = state->weight;
    offer.stretch = state->stretch;
    return offer;
}

rumor_status rumor_offer_make_room(const rumor_offer *offer, rumor_spool *spool, rumor_error *err)
{
    if (offer->own_size > PTRDIFF_MAX || offer->extra_size > PTRDIFF_MAX) {
        return rumor_fail(err, RUMOR_INVALID, "a donor announced more state than there can be");
    }
    return rumor_spool_open(spool, offer->own_size + offer->extra_size, err);
}

rumor_status rumor_offer_accept(rumor_state *state, const rumor_offer *offer, rumor_spool *spool,
                                rumor_error *err)
{
    state->weight = offer->weight;
    state->stretch = offer->stretch;
    const char *bytes = rumor_spool_view(spool);
    rumor_extras extras = {
        {offer->has_own ? RUMOR_OWN_STATE : NULL, bytes, offer->own_size},
        {offer->has_extra ? RUMOR_EXTRA_STATE : NULL, bytes + offer->own_size, offer->extra_size}};
    return rumor_extras_give(state, &extras, offer->progress.step, err);
}
