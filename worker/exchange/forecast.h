/* Which buckets of gradients go while the backward pass runs, and in which order. No I/O.
 *
 * A team's members must post alike, so all of this follows from the findings that they have agreed
 * on. A bucket goes early only after *rehearsals*: steps in which it was watched but not sent, and
 * in which nobody's gradients changed once they seemed final. So a program that always edits them
 * never sends anything twice. */
#ifndef RUMOR_WORKER_EXCHANGE_FORECAST_H
#define RUMOR_WORKER_EXCHANGE_FORECAST_H

#include <stdbool.h>
#include <stdint.h>

enum { RUMOR_MOST_BUCKETS = 8 };

/* Bit i stands for bucket i. */
typedef uint32_t rumor_bucket_set;

enum { RUMOR_UNSEEN, RUMOR_HELD, RUMOR_CHANGED };

/* What a step showed. The team's is the highest of each. */
typedef struct {
    double collectives; /* the caller's own, before its last announcement */
    struct {
        double position; /* of its last announcement among the step's, from 1; 0 without one */
        double verdict;  /* what became of its gradients after they seemed final */
    } of[RUMOR_MOST_BUCKETS];
} rumor_findings;

/* Zero is how an epoch begins. */
typedef struct {
    rumor_bucket_set watched; /* includes the early ones */
    rumor_bucket_set early;
    uint32_t early_count;
    uint32_t order[RUMOR_MOST_BUCKETS];
    /* None goes before so many of the caller's collectives, and all go before one more. */
    uint32_t collectives;

    struct rumor_bucket_past {
        uint32_t calm_steps;
        uint32_t distrust; /* each point doubles the rehearsals that it needs */
        uint32_t rest_steps;
    } past[RUMOR_MOST_BUCKETS];
} rumor_forecast;

/* The early buckets that must be reduced again. */
rumor_bucket_set rumor_forecast_misses(const rumor_forecast *forecast,
                                       const rumor_findings *agreed);
void rumor_forecast_learn(rumor_forecast *forecast, const rumor_findings *agreed);

#endif
