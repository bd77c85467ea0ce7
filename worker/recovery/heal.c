/* Copying state between peers at the start of an epoch, while they do nothing else.
 *
 * The donor sends an offer and its pieces' hashes, and the receiver answers which pieces it lacks.
 * Then those follow, and the hooks' bytes. */
#include <string.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/feed/sizes.h"
#include "worker/recovery/conveyor.h"
#include "worker/recovery/internal.h"

/* Either end of one copy. */
typedef struct {
    rumor_recovery *recovery;
    rumor_scope scope;
    rumor_conveyor conveyor;
    rumor_arena arena;
    rumor_offer offer;
    rumor_pieces pieces;
    rumor_piece_hash *hashes;
    uint8_t *wanted;
    rumor_spool extras;
} copy_end;

static rumor_scope scope_of(const rumor_recovery *self, const Rumor__V1__Copy *copy)
{
    const Rumor__V1__GridSpec *grid = rumor_channel_assignment(self->channel)->grid;
    switch (copy->scope) {
    case RUMOR__V1__SCOPE__SCOPE_COMMON:
        return (rumor_scope){.kind = RUMOR_SCOPE_COMMON};
    case RUMOR__V1__SCOPE__SCOPE_UNFROZEN:
        return (rumor_scope){.kind = RUMOR_SCOPE_UNFROZEN};
    case RUMOR__V1__SCOPE__SCOPE_TOP_UP:
        return (rumor_scope){.kind = RUMOR_SCOPE_TOP_UP,
                             .with_outer = self->kit->sync->shares_anchor,
                             .with_replicated = self->kit->sync->model_axis >= 0};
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
    rumor_cutting cutting = {end->scope, rumor_feed_get_sizes()->piece_bytes, false};
    RUMOR_TRY(rumor_pieces_list(rumor_holding_state(end->recovery), cutting, &end->pieces, err));
    size_t count = end->pieces.count;
    end->hashes = RUMOR_NEW(&end->arena, rumor_piece_hash, count);
    end->wanted = RUMOR_NEW(&end->arena, uint8_t, count);
    if (!end->hashes || !end->wanted) {
        return rumor_fail_memory(err, "a list of the state");
    }
    size_t extra_pieces = (end->offer.own_size + end->offer.extra_size) / cutting.piece_bytes;
    RUMOR_TRY(rumor_conveyor_open(&end->conveyor, RUMOR_MAX(count, extra_pieces), err));
    return rumor_conveyor_hash(&end->conveyor, &end->pieces, end->hashes, err);
}

/* A top-up leaves out extras that took the feeds long to bring. */
static rumor_status agree_on_extras(copy_end *end, bool is_donor, uint8_t *are_sent,
                                    rumor_error *err)
{
    *are_sent = rumor_scope_is_whole(end->scope);
    if (end->scope.kind != RUMOR_SCOPE_TOP_UP) {
        return RUMOR_OK;
    }
    *are_sent = !rumor_feeding_brought_large_extras(end->recovery);
    return move(end, !is_donor, are_sent, sizeof *are_sent, err);
}

static rumor_status donate(copy_end *end, rumor_error *err)
{
    /* One that is being healed itself may still have bad tensors beyond this scope. */
    if (rumor_recovery_look(end->recovery).holds || !rumor_holding_has_held(end->recovery)) {
        RUMOR_TRY(rumor_guard_measure(end->recovery->kit->guard, end->conveyor.stream, err));
    }
    const rumor_state *state = rumor_holding_state(end->recovery);
    uint8_t sends_extras = 0;
    rumor_extras extras = {0};
    RUMOR_TRY(agree_on_extras(end, true, &sends_extras, err));
    RUMOR_TRY(sends_extras ? rumor_extras_fetch(state, &end->extras, &extras, err) : RUMOR_OK);
    end->offer = rumor_offer_make(state, &extras);
    end->offer.listens = rumor_exchange_get_state(end->recovery->exchange).listens;
    /* First, so that both ends hash at the same time. */
    RUMOR_TRY(move(end, true, &end->offer, sizeof end->offer, err));
    RUMOR_TRY(take_stock(end, err));
    size_t count = end->pieces.count;
    RUMOR_TRY(move(end, true, &end->pieces.form, sizeof end->pieces.form, err));
    RUMOR_TRY(move(end, true, end->hashes, count * sizeof *end->hashes, err));
    RUMOR_TRY(move(end, false, end->wanted, count, err));
    RUMOR_TRY(rumor_conveyor_send(&end->conveyor, &end->pieces, end->wanted, err));
    RUMOR_TRY(rumor_conveyor_send_blob(&end->conveyor, extras.own, err));
    return rumor_conveyor_send_blob(&end->conveyor, extras.extra, err);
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
    size_t count = end->pieces.count;
    rumor_piece_hash *theirs = RUMOR_NEW(&end->arena, rumor_piece_hash, count);
    if (!theirs) {
        return rumor_fail_memory(err, "a list of the state");
    }
    RUMOR_TRY(move(end, false, theirs, count * sizeof *theirs, err));
    for (size_t i = 0; i < count; i++) {
        end->wanted[i] = memcmp(&theirs[i], &end->hashes[i], sizeof *theirs) != 0;
        *bytes += end->wanted[i] ? end->pieces.list[i].bytes : 0;
    }
    return RUMOR_OK;
}

static bool overwrites_weights(const copy_end *end)
{
    for (size_t i = 0; i < end->pieces.count; i++) {
        if (end->wanted[i] && end->pieces.list[i].layer == RUMOR_LAYER_WEIGHTS) {
            return true;
        }
    }
    return false;
}

static rumor_status fetch(copy_end *end, rumor_error *err)
{
    const rumor_offer *offer = &end->offer;
    uint8_t gets_extras = 0;
    RUMOR_TRY(agree_on_extras(end, false, &gets_extras, err));
    RUMOR_TRY(move(end, false, &end->offer, sizeof end->offer, err));
    RUMOR_TRY(take_stock(end, err));
    size_t bytes = 0;
    RUMOR_TRY(compare(end, &bytes, err));
    RUMOR_TRY(rumor_offer_make_room(offer, &end->extras, err));
    /* A model that is still to be trained is as good as the donor's, should that one die. */
    bool is_worth_keeping = rumor_recovery_look(end->recovery).holds || offer->progress.step == 0;
    if (!is_worth_keeping || overwrites_weights(end)) {
        RUMOR_TRY(rumor_holding_tear(end->recovery, is_worth_keeping, end->conveyor.stream, err));
    }
    RUMOR_TRY(move(end, true, end->wanted, end->pieces.count, err));
    rumor_conveyor_expect(&end->conveyor, bytes + end->extras.size);
    RUMOR_TRY(rumor_conveyor_receive(&end->conveyor, &end->pieces, end->wanted, err));
    RUMOR_TRY(rumor_conveyor_receive_blob(&end->conveyor, offer->own_size, &end->extras, err));
    return rumor_conveyor_receive_blob(&end->conveyor, offer->extra_size, &end->extras, err);
}

static rumor_status commit_copy(rumor_recovery *self, rumor_scope scope, rumor_progress theirs,
                                bool missed_outer_step, void *stream, rumor_error *err)
{
    if (rumor_scope_is_whole(scope)) {
        /* Otherwise a newcomer still lacks the tensors of its own replica groups. */
        RUMOR_TRY(scope.kind != RUMOR_SCOPE_COMMON
                      ? rumor_holding_commit(self, theirs, err)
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
    RUMOR_TRY(rumor_engine_restored(state->optimizer, false, end->conveyor.stream, err));
    return rumor_scope_is_whole(end->scope)
               ? rumor_offer_accept(state, &end->offer, &end->extras, err)
               : RUMOR_OK;
}

static rumor_status receive(copy_end *end, rumor_error *err)
{
    rumor_recovery *self = end->recovery;
    void *stream = end->conveyor.stream;
    bool tops_up = end->scope.kind == RUMOR_SCOPE_TOP_UP;
    /* Loading would hide that the weights, which stay, have gone bad. */
    RUMOR_TRY(tops_up ? rumor_guard_measure(self->kit->guard, stream, err) : RUMOR_OK);
    RUMOR_TRY(fetch(end, err));
    rumor_progress theirs = end->offer.progress;
    bool missed_outer_step = end->scope.kind == RUMOR_SCOPE_OUTER &&
                             theirs.outer_steps > rumor_channel_progress(self->channel).outer_steps;
    RUMOR_TRY(commit_copy(self, end->scope, theirs, missed_outer_step, stream, err));
    rumor_state *state = rumor_holding_begin_load(self, false);
    RUMOR_TRY(rumor_holding_end_load(self, load(end, state, err)));
    if (rumor_scope_is_whole(end->scope)) {
        rumor_holding_set_listening(self, tops_up || end->offer.listens);
    }
    if (rumor_scope_is_whole(end->scope) && theirs.step > 0) {
        rumor_control_say(self->control, "took rank %u's state at step %u", end->conveyor.peer,
                          theirs.step);
    }
    return missed_outer_step || (tops_up && rumor_anchor_is_model(self->kit->sync))
               ? rumor_holding_take_anchor(self, stream, err)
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
    rumor_spool_close(&end.extras);
    rumor_pieces_free(&end.pieces);
    rumor_arena_free(&end.arena);
    rumor_saving_hold_spare(self, true);
    RUMOR_TRY(rumor_holding_mend(self, stream, status == RUMOR_OK ? err : NULL));
    return status;
}

bool rumor_heal_is_planned(const rumor_recovery *self)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    bool gets = assignment->has_restore_case != RUMOR__V1__ASSIGNMENT__HAS_RESTORE__NOT_SET;
    for (size_t i = 0; i < assignment->n_copies; i++) {
        const Rumor__V1__Copy *copy = assignment->copies[i];
        gets |= copy->target == self->origin->rank && (copy->feed != RUMOR__V1__FEED__FEED_NONE ||
                                                       rumor_scope_is_whole(scope_of(self, copy)));
    }
    return gets;
}

rumor_status rumor_heal(rumor_recovery *self, void *stream, rumor_error *err)
{
    const Rumor__V1__Assignment *assignment = rumor_channel_assignment(self->channel);
    for (size_t i = 0; i < assignment->n_copies; i++) {
        if (assignment->copies[i]->feed == RUMOR__V1__FEED__FEED_NONE) {
            RUMOR_TRY(take_part(self, assignment->copies[i], stream, err));
        }
    }
    return RUMOR_OK;
}
