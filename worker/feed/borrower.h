/* Writing the mean of borrowed weights into the tensors, a piece at a time. */
#ifndef RUMOR_WORKER_FEED_BORROWER_H
#define RUMOR_WORKER_FEED_BORROWER_H

#include "worker/feed/loan.h"

/* Set `kit`, and zero the rest. */
typedef struct {
    const rumor_kit *kit;
    /* Read only. The pieces before this one hold their mean, whatever becomes of the epoch. */
    uint32_t done;
    /* Private. */
    rumor_loan_order order;
    uint32_t *ranks; /* of the lenders and this worker, ascending, so that all add in one order */
    size_t count;
    uint32_t slots; /* of each */
    uint32_t posted;
    float *room; /* pinned: their slots, and then one for the mean */
    rumor_ticket *tickets;
    double *sums;
    float *staging; /* a piece on the device */
    rumor_arena arena;
} rumor_borrower;

/* Order what is missing from the lenders of the channel's epoch. */
rumor_status rumor_borrower_open(rumor_borrower *borrower, uint32_t rank, rumor_error *err);
/* The link must have let go of its memory. It is then as new. */
void rumor_borrower_close(rumor_borrower *borrower);

/* Take the next piece, if it comes within a moment. If not, `awaited` gets a rank that owes it.
 * This worker's own weights must be aside. */
rumor_status rumor_borrower_advance(rumor_borrower *borrower, const rumor_loan_party *self,
                                    int32_t *awaited, void *stream, rumor_error *err);

#endif
