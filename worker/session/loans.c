/* A worker's two ends of loans: lending its weights between steps, and borrowing the others'. */
#include "common/clock.h"
#include "worker/session/internal.h"
#include "worker/state/headroom.h"

enum { SLICE_MS = 100, NAP_MS = 2, MODEL_WINDOWS = 5, MOST_WINDOW_BYTES = 256 << 20 };

static rumor_loan_party own_part(const rumor_worker *worker)
{
    bool counts = rumor_recovery_look(worker->recovery).holds &&
                  !rumor_exchange_get_state(rumor_stepper_exchange(worker->stepper)).listens;
    return (rumor_loan_party){worker->origin.rank, worker->averaging.aside, counts};
}

rumor_status rumor_session_open_loans(rumor_worker *worker, rumor_error *err)
{
    size_t bytes = worker->kit.layout->flat_count * sizeof(float) / MODEL_WINDOWS +
                   rumor_feed_get_sizes()->least_window_bytes;
    if (rumor_channel_assignment(worker->channel)->n_loans > 0) {
        uint64_t headroom = rumor_headroom_bytes("", rumor_control_host_workers(worker->control));
        bytes = RUMOR_MIN(RUMOR_MIN(bytes, (size_t)MOST_WINDOW_BYTES), headroom / 2);
    }
    worker->lender.kit = &worker->kit;
    return rumor_lender_open(&worker->lender, worker->origin.rank, bytes, err);
}

/* A worker that has not passed the borrower's step may be about to borrow too. If it waits until
 * then, those who ask at one step all get the mean of that step. */
rumor_status rumor_session_lend(rumor_worker *worker, void *stream, rumor_error *err)
{
    if (rumor_lender_creditor(&worker->lender) == RUMOR_NO_RANK) {
        return RUMOR_OK;
    }
    bool steps_on = !worker->averaging.aside && worker->phase != RUMOR_DRAINING &&
                    worker->phase != RUMOR_SERVING;
    rumor_loan_party party = own_part(worker);
    uint32_t step = steps_on ? rumor_channel_progress(worker->channel).step : UINT32_MAX;
    return rumor_lender_serve(&worker->lender, &party, step, stream, err);
}

rumor_status rumor_session_lend_now(rumor_worker *worker, void *stream, rumor_error *err)
{
    rumor_loan_party party = own_part(worker);
    return rumor_lender_creditor(&worker->lender) == RUMOR_NO_RANK
               ? RUMOR_OK
               : rumor_lender_serve(&worker->lender, &party, UINT32_MAX, stream, err);
}

static rumor_status check_course(rumor_worker *worker, const rumor_view *view, rumor_error *err)
{
    if (view->verdict != RUMOR_OK) {
        return rumor_control_explain(worker->control, err);
    }
    return rumor_control_should_stop(worker->control)
               ? rumor_fail(err, RUMOR_CANCELLED, "stopped on request at step %u",
                            rumor_channel_progress(worker->channel).step)
               : RUMOR_OK;
}

/* While the coordinator answers, the job's own timeouts bound this wait. */
static rumor_status await_seat(rumor_worker *worker, uint32_t borrowing, rumor_error *err)
{
    for (;;) {
        rumor_view view = rumor_control_look(worker->control);
        RUMOR_TRY(check_course(worker, &view, err));
        if ((double)view.silent_ms > worker->seat->spec->timeouts->join_seconds * 1000) {
            return rumor_control_explain(worker->control, err);
        }
        if (view.up_epoch != 0 && view.up_epoch != rumor_channel_epoch(worker->channel) &&
            rumor_channel_enter(worker->channel, view.up_epoch, NULL) == RUMOR_OK &&
            rumor_channel_assignment(worker->channel)->borrowing == borrowing) {
            return RUMOR_OK;
        }
        rumor_control_await(worker->control, &view, SLICE_MS);
    }
}

/* `awaited` stays RUMOR_NO_RANK if a piece was taken, and once all is done. */
static rumor_status advance(rumor_worker *worker, int32_t *awaited, void *stream, rumor_error *err)
{
    rumor_view view = rumor_control_look(worker->control);
    RUMOR_TRY(check_course(worker, &view, err));
    RUMOR_TRY(rumor_session_lend(worker, stream, err));
    if (worker->borrower.done < rumor_loan_pieces(&worker->kit)) {
        rumor_loan_party party = own_part(worker);
        return rumor_borrower_advance(&worker->borrower, &party, awaited, stream, err);
    }
    *awaited = rumor_lender_creditor(&worker->lender);
    if (*awaited != RUMOR_NO_RANK) {
        rumor_control_await(worker->control, &view, NAP_MS);
    }
    return RUMOR_OK;
}

/* The coordinator drops a peer that is stuck. The limit is for one that trains on and yet sends
 * nothing. */
static rumor_status borrow_in_epoch(rumor_worker *worker, void *stream, rumor_error *err)
{
    /* Orders come before pieces, in either direction. */
    RUMOR_TRY(rumor_session_open_loans(worker, err));
    RUMOR_TRY(rumor_borrower_open(&worker->borrower, worker->origin.rank, err));
    const Rumor__V1__Timeouts *timeouts = worker->seat->spec->timeouts;
    uint64_t pieces = 0;
    double since_seconds = rumor_now_seconds();
    while (worker->borrower.done < rumor_loan_pieces(&worker->kit) ||
           rumor_lender_creditor(&worker->lender) != RUMOR_NO_RANK) {
        int32_t awaited = RUMOR_NO_RANK;
        RUMOR_TRY(advance(worker, &awaited, stream, err));
        uint64_t before = pieces;
        pieces = worker->borrower.done + rumor_lender_sent(&worker->lender);
        since_seconds = pieces != before ? rumor_now_seconds() : since_seconds;
        double silent_seconds = rumor_now_seconds() - since_seconds;
        if (silent_seconds > timeouts->join_seconds + timeouts->stall_seconds) {
            return rumor_fail(err, RUMOR_TIMEOUT, "waited %.0f s for rank %d, to take the mean",
                              silent_seconds, awaited);
        }
    }
    return RUMOR_OK;
}

rumor_status rumor_session_borrow(rumor_worker *worker, void *stream, rumor_error *err)
{
    worker->borrower.kit = &worker->kit;
    uint32_t borrowing = rumor_control_begin_borrowing(worker->control);
    rumor_status status = RUMOR_INTERRUPTED;
    while (status == RUMOR_INTERRUPTED) {
        RUMOR_TRY(await_seat(worker, borrowing, err));
        /* Only now has the link let go of the boxes in `flat`. */
        if (!worker->averaging.aside) {
            RUMOR_TRY(rumor_session_set_weights_aside(worker, worker->kit.flat, stream, err));
        }
        status = borrow_in_epoch(worker, stream, err);
    }
    RUMOR_TRY(status);
    rumor_control_end_borrowing(worker->control, rumor_channel_epoch(worker->channel));
    rumor_borrower_close(&worker->borrower);
    rumor_lender_close(&worker->lender);
    return RUMOR_OK;
}
