/* Copying state between peers at the start of an epoch.
 *
 * The donor sends an offer and its pieces' hashes, and the receiver answers which pieces it lacks.
 * Then those follow, and the hooks' bytes. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/recovery/conveyor.h"
#include "worker/recovery/internal.h"
#include "worker/state/extras.h"

typedef struct {
    uint64_t own_size;
    uint64_t extra_size;
    uint32_t has_own;
    uint32_t has_extra;
    double weight;
    rumor_stretch stretch;
    rumor_progress progress;
} state_offer;

/* Either end of one copy. */
typedef struct {
    rumor_recovery *recovery;
    rumor_scope scope;
    rumor_conveyor conveyor;
    rumor_arena arena;
    state_offer offer;
    rumor_pieces pieces;
    rumor_piece_hash *hashes;
    uint8_t *wanted;
    rumor_extras extras;
    char *staging;
} copy_end;

static rumor_scope scope_of(const rumor_recovery *self, const Rumor__V1__Copy *copy)
{
    const Rumor__V1__GridSpec *grid = rumor_channel_assignment(self->channel)->grid;
    switch (copy->scope) {
    case RUMOR__V1__SCOPE__SCOPE_COMMON:
        return (rumor_scope){.kind = RUMOR_SCOPE_COMMON};
    case RUMOR__V1__SCOPE__SCOPE_OWN_GROUP:
        return (rumor_scope){.kind = RUMOR_SCOPE_OWN_GROUP, .own_group = (int32_t)copy->own_group};
    case RUMOR__V1__SCOPE__SCOPE_OUTER:
        return (rumor_scope){.kind = RUMOR_SCOPE_OUTER};
    case RUMOR__V1__SCOPE__SCOPE_REPLICATED: {
        uint32_t place = rumor_axis_index(grid, "model", copy->target);
        bool is_one_stage = rumor_axis_move(grid, "model", copy->source, place) == copy->target;
        return (rumor_scope){.kind =
                                 is_one_stage ? RUMOR_SCOPE_REPLICATED : RUMOR_SCOPE_LOSS_SCALE};
    }
    default:
        return (rumor_scope){.kind = RUMOR_SCOPE_ALL};
    }
}

static rumor_status move(copy_end *end, bool is_send, void *data, size_t bytes, rumor_error *err)
{
    return rumor_channel_move(end->recovery->channel, end->conveyor.peer, is_send, data, bytes,
                              err);
}

static rumor_status take_stock(copy_end *end, rumor_error *err)
{
    RUMOR_TRY(rumor_pieces_list(rumor_holding_state(end->recovery), end->scope, &end->arena,
                                &end->pieces, err));
    size_t count = rumor_pieces_count(&end->pieces);
    end->hashes = RUMOR_NEW(&end->arena, rumor_piece_hash, count);
    end->wanted = RUMOR_NEW(&end->arena, uint8_t, count);
    if (!end->hashes || !end->wanted) {
        return rumor_fail_memory(err, "a list of the state");
    }
    size_t extra_pieces = (end->offer.own_size + end->offer.extra_size) / RUMOR_PIECE_BYTES;
    RUMOR_TRY(rumor_conveyor_open(&end->conveyor, RUMOR_MAX(count, extra_pieces), err));
    return rumor_conveyor_hash(&end->conveyor, &end->pieces, end->hashes, err);
}

static rumor_pieces pieces_of_extras(const copy_end *end, rumor_region regions[2])
{
    rumor_pieces pieces = {.device = end->conveyor.device, .regions = regions};
    rumor_pieces_append(&pieces, (void *)end->extras.own.bytes, end->extras.own.size);
    rumor_pieces_append(&pieces, (void *)end->extras.extra.bytes, end->extras.extra.size);
    return pieces;
}

static rumor_status donate(copy_end *end, rumor_error *err)
{
    /* One that is being healed itself may still have bad tensors beyond this scope. */
    if (rumor_recovery_look(end->recovery).holds || !rumor_holding_has_held(end->recovery)) {
        RUMOR_TRY(rumor_guard_measure(end->recovery->kit->guard, end->conveyor.stream, err));
    }
    const rumor_state *state = rumor_holding_state(end->recovery);
    if (rumor_scope_is_whole(end->scope)) {
        RUMOR_TRY(rumor_extras_fetch(state, &end->arena, &end->extras, err));
    }
    state_offer *offer = &end->offer;
    offer->own_size = end->extras.own.size;
    offer->extra_size = end->extras.extra.size;
    offer->has_own = end->extras.own.name != NULL;
    offer->has_extra = end->extras.extra.name != NULL;
    offer->weight = state->weight;
    offer->stretch = state->stretch;
    offer->progress = state->progress;
    /* First, so that both ends hash at the same time. */
    RUMOR_TRY(move(end, true, offer, sizeof *offer, err));
    RUMOR_TRY(take_stock(end, err));
    size_t count = rumor_pieces_count(&end->pieces);
    RUMOR_TRY(move(end, true, &end->pieces.form, sizeof end->pieces.form, err));
    RUMOR_TRY(move(end, true, end->hashes, count * sizeof *end->hashes, err));
    RUMOR_TRY(move(end, false, end->wanted, count, err));
    RUMOR_TRY(rumor_conveyor_send(&end->conveyor, &end->pieces, end->wanted, err));
    rumor_region regions[2];
    rumor_pieces extras = pieces_of_extras(end, regions);
    return rumor_conveyor_send(&end->conveyor, &extras, NULL, err);
}

/* `bytes` gets the size of the pieces that differ from the donor's. */
static rumor_status compare(copy_end *end, size_t *bytes, rumor_error *err)
{
    uint64_t form = 0;
    RUMOR_TRY(move(end, false, &form, sizeof form, err));
    if (form != end->pieces.form) {
        return rumor_fail(err, RUMOR_INVALID,
                          "the tensors that it shares with rank %u differ from that rank's in "
                          "name, order, type or size",
                          end->conveyor.peer);
    }
    size_t count = rumor_pieces_count(&end->pieces);
    rumor_piece_hash *theirs = RUMOR_NEW(&end->arena, rumor_piece_hash, count);
    if (!theirs) {
        return rumor_fail_memory(err, "a list of the state");
    }
    RUMOR_TRY(move(end, false, theirs, count * sizeof *theirs, err));
    for (size_t i = 0; i < count; i++) {
        end->wanted[i] = memcmp(&theirs[i], &end->hashes[i], sizeof *theirs) != 0;
        *bytes += end->wanted[i] ? rumor_piece_bytes(&end->pieces, i) : 0;
    }
    return RUMOR_OK;
}

/* What a holder has may be needed if the donor dies, and so may a model that is still to be
 * trained. Those are replaced only once all pieces have come. */
static rumor_status make_room(copy_end *end, size_t bytes, rumor_error *err)
{
    const state_offer *offer = &end->offer;
    end->extras =
        (rumor_extras){{offer->has_own ? RUMOR_OWN_STATE : NULL,
                        RUMOR_NEW(&end->arena, char, offer->own_size), offer->own_size},
                       {offer->has_extra ? RUMOR_EXTRA_STATE : NULL,
                        RUMOR_NEW(&end->arena, char, offer->extra_size), offer->extra_size}};
    bool stages = rumor_recovery_look(end->recovery).holds || offer->progress.step == 0;
    end->staging = stages && bytes > 0 ? malloc(bytes) : NULL;
    if (!end->extras.own.bytes || !end->extras.extra.bytes ||
        (stages && bytes > 0 && !end->staging)) {
        return rumor_fail(err, RUMOR_NO_MEMORY, "cannot allocate %llu bytes for rank %u's state",
                          (unsigned long long)(stages ? bytes : 0) + offer->own_size +
                              offer->extra_size,
                          end->conveyor.peer);
    }
    if (!stages) {
        rumor_holding_tear(end->recovery);
    }
    return RUMOR_OK;
}

static rumor_status fetch(copy_end *end, rumor_error *err)
{
    RUMOR_TRY(move(end, false, &end->offer, sizeof end->offer, err));
    RUMOR_TRY(take_stock(end, err));
    size_t bytes = 0;
    RUMOR_TRY(compare(end, &bytes, err));
    RUMOR_TRY(make_room(end, bytes, err));
    RUMOR_TRY(move(end, true, end->wanted, rumor_pieces_count(&end->pieces), err));
    rumor_region regions[2];
    rumor_pieces extras = pieces_of_extras(end, regions);
    rumor_conveyor_expect(&end->conveyor, bytes + extras.bytes);
    RUMOR_TRY(rumor_conveyor_receive(&end->conveyor, &end->pieces, end->wanted, end->staging, err));
    return rumor_conveyor_receive(&end->conveyor, &extras, NULL, NULL, err);
}

static rumor_status commit_copy(rumor_recovery *self, rumor_scope scope, rumor_progress theirs,
                                bool missed_outer_step, void *stream, rumor_error *err)
{
    if (rumor_scope_is_whole(scope)) {
        /* Otherwise a newcomer still lacks the tensors of its own replica groups. */
        RUMOR_TRY(scope.kind == RUMOR_SCOPE_ALL ? rumor_holding_commit(self, theirs, err)
                                                : rumor_channel_commit(self->channel, theirs, err));
        rumor_saving_skip_before(self, theirs.step);
        return RUMOR_OK;
    }
    /* Loading would hide that the rest of the state has gone bad. */
    if (rumor_recovery_look(self).holds) {
        RUMOR_TRY(rumor_guard_measure(self->kit->guard, stream, err));
    }
    rumor_progress progress = rumor_channel_progress(self->channel);
    progress.outer_steps = missed_outer_step ? theirs.outer_steps : progress.outer_steps;
    return rumor_channel_commit(self->channel, progress, err);
}

static rumor_status load(copy_end *end, rumor_state *state, rumor_error *err)
{
    void *stream = end->conveyor.stream;
    const char *next = end->staging;
    for (size_t i = 0; next && i < rumor_pieces_count(&end->pieces); i++) {
        if (end->wanted[i]) {
            RUMOR_TRY(rumor_piece_write(&end->pieces, i, next, stream, err));
            next += rumor_piece_bytes(&end->pieces, i);
        }
    }
    RUMOR_TRY(rumor_engine_restored(state->optimizer, false, stream, err));
    if (!rumor_scope_is_whole(end->scope)) {
        return RUMOR_OK;
    }
    state->weight = end->offer.weight;
    state->stretch = end->offer.stretch;
    return rumor_extras_give(state, &end->extras, end->offer.progress.step, err);
}

static rumor_status receive(copy_end *end, rumor_error *err)
{
    rumor_recovery *self = end->recovery;
    void *stream = end->conveyor.stream;
    RUMOR_TRY(fetch(end, err));
    rumor_progress theirs = end->offer.progress;
    bool missed_outer_step = end->scope.kind == RUMOR_SCOPE_OUTER &&
                             theirs.outer_steps > rumor_channel_progress(self->channel).outer_steps;
    RUMOR_TRY(commit_copy(self, end->scope, theirs, missed_outer_step, stream, err));
    rumor_state *state = rumor_holding_begin_load(self, false);
    RUMOR_TRY(rumor_holding_end_load(self, load(end, state, err)));
    if (rumor_scope_is_whole(end->scope) && theirs.step > 0) {
        rumor_control_say(self->control, "took rank %u's state at step %u", end->conveyor.peer,
                          theirs.step);
    }
    rumor_optimizer *optimizer = self->kit->optimizer;
    return missed_outer_step ? rumor_engine_import(optimizer, NULL, rumor_engine_anchor(optimizer),
                                                   1, stream, err)
                             : RUMOR_OK;
}

static rumor_status take_part(rumor_recovery *self, const Rumor__V1__Copy *copy, void *stream,
                              rumor_error *err)
{
    bool is_donor = copy->source == self->origin->rank;
    copy_end end = {.recovery = self,
                    .scope = scope_of(self, copy),
                    .conveyor = {.channel = self->channel,
                                 .control = self->control,
                                 .device = self->kit->device,
                                 .peer = is_donor ? copy->target : copy->source,
                                 .stream = stream}};
    /* The slots fit into it, so that a donor with no memory to spare survives. */
    rumor_saving_hold_spare(self, false);
    rumor_status status = is_donor ? donate(&end, err) : receive(&end, err);
    rumor_conveyor_close(&end.conveyor);
    free(end.staging);
    rumor_arena_free(&end.arena);
    rumor_saving_hold_spare(self, true);
    return status;
}

bool rumor_heal_is_planned(const rumor_recovery *self)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    bool gets = assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        gets |= copy->target == self->origin->rank && rumor_scope_is_whole(scope_of(self, copy));
    }
    return gets;
}

rumor_status rumor_heal(rumor_recovery *self, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        RUMOR_TRY(take_part(self, assignment->copies[i], stream, err));
    }
    return RUMOR_OK;
}
