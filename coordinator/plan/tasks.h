/* The steps that turn chains into each rank's tasks, in the order that they are taken. */
#ifndef RUMOR_COORDINATOR_PLAN_TASKS_H
#define RUMOR_COORDINATOR_PLAN_TASKS_H

#include "coordinator/plan/chains.h"

/* Add the plan's ranks, with their weights, buffers, tasks and routes. */
rumor_status rumor_tasks_create(rumor_arena *arena, rumor_arena *scratch, const rumor_model *model,
                                const rumor_chains *chains, Rumor__V1__Plan *plan,
                                rumor_error *err);

/* Give each buffer its offset. Those that are never needed at the same time share memory. */
rumor_status rumor_buffers_assign(rumor_arena *scratch, Rumor__V1__RankPlan *rank,
                                  rumor_error *err);

/* Add a rank's slots, its one-forward-one-backward schedule and its evaluation. */
rumor_status rumor_pipeline_schedule(rumor_arena *arena, uint32_t stages, uint32_t micro_batches,
                                     Rumor__V1__RankPlan *rank, rumor_error *err);

/* Prove that in a step and in an evaluation every send meets a receive of its size, and that no
 * rank waits for ever, even if each rank's batches finish strictly in order and nothing is
 * buffered. Otherwise RUMOR_INTERNAL. */
rumor_status rumor_plan_dry_run(const Rumor__V1__Plan *plan, rumor_error *err);

#endif
