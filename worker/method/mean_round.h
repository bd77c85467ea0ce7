/* What methods with rounds have in common: when one is due, and the round that is an exact mean. */
#ifndef RUMOR_WORKER_METHOD_MEAN_ROUND_H
#define RUMOR_WORKER_METHOD_MEAN_ROUND_H

#include "worker/method/method.h"

/* The step after which the next round is due: the next multiple of `every`. */
uint32_t rumor_round_next_step(const rumor_turn *turn);

/* Whether that round is an outer step that all nodes take together. */
bool rumor_round_is_exact_outer(const rumor_sync *sync, uint32_t round);

/* Take the coming round as the exact mean of all nodes, with the outer step if it is one. */
rumor_status rumor_round_take_mean(rumor_turn *turn, rumor_error *err);

#endif
