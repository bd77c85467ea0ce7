/* Sending the weights to those who borrow them, a window at a time and with no wait. */
#ifndef RUMOR_WORKER_FEED_LENDER_H
#define RUMOR_WORKER_FEED_LENDER_H

#include "worker/feed/loan.h"

/* Set `kit`, and zero the rest, which is private. */
typedef struct {
    const rumor_kit *kit;
    uint32_t epoch;
    struct rumor_loan *loans;
    size_t count;
    uint32_t slots; /* of each */
    float *staging; /* a piece on the device */
    rumor_arena arena;
} rumor_lender;

/* Take up the loans of the channel's epoch, which together take at most about `window_bytes`. */
rumor_status rumor_lender_open(rumor_lender *lender, uint32_t rank, size_t window_bytes,
                               rumor_error *err);
/* The link must have let go of its memory. */
void rumor_lender_close(rumor_lender *lender);

/* Send what there is room for, to the borrowers whose step is before `step`. */
rumor_status rumor_lender_serve(rumor_lender *lender, const rumor_loan_party *self, uint32_t step,
                                void *stream, rumor_error *err);
/* A borrower that is still owed something, or RUMOR_NO_RANK. */
int32_t rumor_lender_creditor(const rumor_lender *lender);
/* Rises as pieces go. */
uint64_t rumor_lender_sent(const rumor_lender *lender);

#endif
