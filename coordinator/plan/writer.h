/* Appending to all ranks' plans at once, so that a send and its receive are written together.
 *
 * A failure sticks: later calls do nothing, and the caller checks `status` at the end. */
#ifndef RUMOR_COORDINATOR_PLAN_WRITER_H
#define RUMOR_COORDINATOR_PLAN_WRITER_H

#include "coordinator/plan/boxing.h"

/* Instructions and transfers in a whole plan, which bounds its memory and time. */
enum { RUMOR_MAX_PLAN_ITEMS = 4000000 };

typedef struct {
    Rumor__V1__RankPlan *plan;
    uint32_t section; /* of its last task */
} rumor_rank_writer;

typedef struct {
    rumor_arena *arena;
    const rumor_model *model;
    rumor_rank_writer *ranks; /* by stage, then by index */
    size_t items;
    /* What a rank writes in one section becomes one task. */
    uint32_t section;
    const Rumor__V1__Chain *chain;
    const char *kind;
    const char *pass;
    rumor_status status;
    rumor_error *err;
} rumor_writer;

static inline rumor_rank_writer *rumor_writer_rank(rumor_writer *writer, uint32_t stage,
                                                   uint32_t index)
{
    return &writer->ranks[stage * writer->model->width + index];
}

/* Returns `memory`, after noting a failure if it is NULL. */
void *rumor_writer_check(rumor_writer *writer, void *memory);
/* Count items against the limit. False once anything has failed. */
bool rumor_writer_spend(rumor_writer *writer, size_t items);

void rumor_writer_begin(rumor_writer *writer, const Rumor__V1__Chain *chain, const char *kind,
                        const char *pass);
/* The rank's task in this section, or NULL after a failure. */
Rumor__V1__Task *rumor_writer_task(rumor_writer *writer, rumor_rank_writer *rank);

uint32_t rumor_write_buffer(rumor_writer *writer, rumor_rank_writer *rank, uint32_t rows,
                            uint32_t columns);

enum { RUMOR_MAX_READS = 3, RUMOR_MAX_WRITES = 2 };

typedef struct {
    const char *kind;
    const char *name;
    bool backward, scores, adds;
    uint32_t weight;
    uint32_t reads[RUMOR_MAX_READS];
    uint32_t read_count;
    uint32_t writes[RUMOR_MAX_WRITES];
    uint32_t write_count;
} rumor_sketch;

/* NULL after a failure. */
Rumor__V1__Instruction *rumor_write_instruction(rumor_writer *writer, rumor_rank_writer *rank,
                                                const rumor_sketch *sketch);

/* A buffer, and the part of a tensor that it holds. */
typedef struct {
    rumor_rank_writer *rank;
    uint32_t buffer;
    rumor_rectangle part;
} rumor_portion;

/* Some of a tensor, or of its gradient, going from one buffer to another. */
typedef struct {
    const char *tensor;
    rumor_portion from, to;
    rumor_rectangle piece;
    bool backward, adds;
} rumor_move;

/* Within a rank. */
void rumor_write_copy(rumor_writer *writer, const rumor_move *move);
/* Between ranks, of whole rows of both buffers: in their tasks within a stage, else in a route. */
void rumor_write_transfer(rumor_writer *writer, const rumor_move *move);

#endif
