/* Machines that cannot connect to each other: learning of them (cuts.c), and going round them or
 * leaving some out (detours.c). All of it is kept in memory only, but for an epoch's detours. */
#ifndef RUMOR_COORDINATOR_JOBS_CUTS_H
#define RUMOR_COORDINATOR_JOBS_CUTS_H

#include "common/reach_map.h"
#include "coordinator/jobs/review.h"

enum { CUT_TEXT_BYTES = 288 };

struct cut {
    rumor_cut ends;
    int64_t found_ms;
    uint32_t findings; /* in a row */
    uint32_t forgotten_epoch;
    bool is_forgotten;
    bool is_outage; /* its workers had been training without it, so it will probably pass */
    bool is_announced;
    bool separates;            /* workers have been left out for it, and may still be */
    char text[CUT_TEXT_BYTES]; /* the workers that found it, and their addresses */
};

/* cuts.c */

/* Whether the failure is one of connecting to other machines, or comes while the epoch is kept open
 * to hear of all those. */
bool rumor_cuts_hear(rumor_cluster *cluster, const struct member *reporter,
                     const Rumor__V1__LinkFailure *failure);
/* Once, when all have told whom they could not reach, or have had their time. */
bool rumor_cuts_are_heard(rumor_cluster *cluster);
int64_t rumor_cuts_hearing_deadline(const rumor_cluster *cluster);
void rumor_cuts_note_machine(rumor_cluster *cluster, struct member *member, uint64_t machine);
/* Workers are left out for it, so it is tried again sooner. */
void rumor_cuts_note_separation(rumor_cluster *cluster, struct cut *cut);
/* When to try again while nobody is left out, or 0. */
int64_t rumor_cuts_outage_retry_ms(const rumor_cluster *cluster);
/* As a review begins. */
void rumor_cuts_forget_old(rumor_cluster *cluster);
/* NULL unless the two machines are cut. */
struct cut *rumor_cuts_find(const rumor_cluster *cluster, uint64_t machine, uint64_t other);
/* Of these ranks' workers. NULL if nothing is known to be cut, or memory runs out. */
rumor_reach_map *rumor_cuts_map(rumor_cluster *cluster, rumor_arena *arena, const uint32_t *ranks,
                                uint32_t count);
void rumor_cuts_free(rumor_cluster *cluster);

/* detours.c */

/* If the ranks that have roles fall into several parts, add workers of other machines that `may`
 * relay, where that joins any. */
void rumor_detours_seat_relays(const struct review *review,
                               bool (*may)(const rumor_cluster *, const struct member *));
/* If the ranks that have roles fall into several parts, cut all but one of those off. Then it is
 * true, and the review must begin again. */
bool rumor_detours_cut_off(struct review *review);
/* Before a review, and after it. */
void rumor_detours_readmit(rumor_cluster *cluster);
void rumor_detours_announce_cut_off(rumor_cluster *cluster);
/* For an epoch that all have entered, and so have told their machines. */
bool rumor_detours_connect_seats(rumor_cluster *cluster);
/* Last, when all else of the epoch is planned. */
void rumor_detours_plan(rumor_cluster *cluster);

#endif
