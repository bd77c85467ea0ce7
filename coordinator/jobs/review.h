/* What a review knows while it decides. */
#ifndef RUMOR_COORDINATOR_JOBS_REVIEW_H
#define RUMOR_COORDINATOR_JOBS_REVIEW_H

#include "coordinator/jobs/state.h"

/* What is true of all, or of any, of a node's ranks. */
struct node {
    bool complete;   /* all can be in an epoch */
    bool on_hand;    /* all can, or are only away */
    bool veteran;    /* any has mixed before */
    bool finished;   /* all have finished and hold the last TRAIN epoch's state */
    bool trains;     /* any holds state and has steps to take */
    bool warming_up; /* any is new and still in its first step */
    bool lags;       /* any needs a large copy before it can mix */
};

struct review {
    rumor_cluster *cluster;
    rumor_arena *scratch;
    struct node *nodes;
    uint32_t node_count;
    uint32_t node_ranks;
    enum role *roles; /* by rank */
    bool awaits_rest;
    bool begins_again; /* workers have been cut off, so nothing is decided yet */
};

static inline struct node *node_of(const struct review *review, uint32_t rank)
{
    return &review->nodes[node_of_rank(review->cluster, rank)];
}

/* admission.c */

/* Set each node's `lags`. */
void rumor_admission_survey(const struct review *review);
/* While others train: give the ranks of the nodes that lag their roles. */
void rumor_admission_seat(const struct review *review);

#endif
