#include "coordinator/plan/writer.h"

#include <string.h>

void *rumor_writer_check(rumor_writer *writer, void *memory)
{
    if (!memory && writer->status == RUMOR_OK) {
        writer->status = rumor_fail_memory(writer->err, "the ranks' tasks");
    }
    return memory;
}

bool rumor_writer_spend(rumor_writer *writer, size_t items)
{
    writer->items += items;
    if (writer->items > RUMOR_MAX_PLAN_ITEMS && writer->status == RUMOR_OK) {
        writer->status = rumor_fail(writer->err, RUMOR_INVALID,
                                    "model.ops: the plan would have more than %d instructions and "
                                    "transfers; use fewer operators or a shorter model axis",
                                    RUMOR_MAX_PLAN_ITEMS);
    }
    return writer->status == RUMOR_OK;
}

void rumor_writer_begin(rumor_writer *writer, const Rumor__V1__Chain *chain, const char *kind,
                        const char *pass)
{
    writer->section++;
    writer->chain = chain;
    writer->kind = kind;
    writer->pass = pass;
}

Rumor__V1__Task *rumor_writer_task(rumor_writer *writer, rumor_rank_writer *rank)
{
    if (!rumor_writer_spend(writer, 1)) {
        return NULL;
    }
    if (rank->section == writer->section) {
        return rank->plan->tasks[rank->plan->n_tasks - 1];
    }
    Rumor__V1__Task *task =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, rank->plan, tasks, task));
    if (task) {
        rank->section = writer->section;
        task->kind = (char *)writer->kind;
        task->chain = writer->chain->id;
        task->parallel = writer->chain->parallel;
        task->index = rank->plan->index;
        task->count = (uint32_t)writer->chain->n_ranks;
        task->pass = (char *)writer->pass;
    }
    return task;
}

uint32_t rumor_write_buffer(rumor_writer *writer, rumor_rank_writer *rank, uint32_t rows,
                            uint32_t columns)
{
    if (writer->status != RUMOR_OK) {
        return 0;
    }
    Rumor__V1__Buffer *buffer =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, rank->plan, buffers, buffer));
    if (!buffer) {
        return 0;
    }
    buffer->rows = rows;
    buffer->columns = columns;
    return (uint32_t)rank->plan->n_buffers - 1;
}

Rumor__V1__Instruction *rumor_write_instruction(rumor_writer *writer, rumor_rank_writer *rank,
                                                const rumor_sketch *sketch)
{
    Rumor__V1__Task *task = rumor_writer_task(writer, rank);
    if (!task) {
        return NULL;
    }
    Rumor__V1__Instruction *instruction =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, task, instructions, instruction));
    uint32_t *buffers = rumor_writer_check(
        writer, RUMOR_NEW(writer->arena, uint32_t, sketch->read_count + sketch->write_count));
    if (!instruction || !buffers) {
        return NULL;
    }
    instruction->kind = (char *)sketch->kind;
    instruction->name = (char *)sketch->name;
    instruction->backward = sketch->backward;
    instruction->scores = sketch->scores;
    instruction->adds = sketch->adds;
    instruction->weight = sketch->weight;
    instruction->reads = memcpy(buffers, sketch->reads, sketch->read_count * sizeof *buffers);
    instruction->n_reads = sketch->read_count;
    instruction->writes =
        memcpy(buffers + sketch->read_count, sketch->writes, sketch->write_count * sizeof *buffers);
    instruction->n_writes = sketch->write_count;
    return instruction;
}

void rumor_write_copy(rumor_writer *writer, const rumor_move *move)
{
    rumor_sketch sketch = {
        .kind = "copy",
        .name = move->tensor,
        .backward = move->backward,
        .adds = move->adds,
        .reads = {move->from.buffer},
        .read_count = 1,
        .writes = {move->to.buffer},
        .write_count = 1,
    };
    Rumor__V1__Instruction *copy = rumor_write_instruction(writer, move->to.rank, &sketch);
    if (!copy) {
        return;
    }
    Rumor__V1__Block *block = copy->block =
        rumor_writer_check(writer, rumor_message_new(writer->arena, &rumor__v1__block__descriptor));
    if (block) {
        block->rows = move->piece.rows;
        block->columns = move->piece.columns;
        block->from_row = move->piece.row - move->from.part.row;
        block->from_column = move->piece.column - move->from.part.column;
        block->to_row = move->piece.row - move->to.part.row;
        block->to_column = move->piece.column - move->to.part.column;
    }
}

static Rumor__V1__Route *find_route(rumor_writer *writer, Rumor__V1__RankPlan *rank, uint32_t stage,
                                    bool backward)
{
    for (size_t i = rank->n_routes; i-- > 0;) {
        if (rank->routes[i]->stage == stage && (bool)rank->routes[i]->backward == backward) {
            return rank->routes[i];
        }
    }
    Rumor__V1__Route *route =
        rumor_writer_check(writer, RUMOR_ADD(writer->arena, rank, routes, route));
    if (route) {
        route->stage = stage;
        route->backward = backward;
    }
    return route;
}

static void write_end(rumor_writer *writer, const rumor_move *move, bool send)
{
    const rumor_portion *own = send ? &move->from : &move->to;
    const Rumor__V1__RankPlan *other = (send ? move->to : move->from).rank->plan;
    Rumor__V1__Transfer *transfer = NULL;
    if (other->stage == own->rank->plan->stage) {
        Rumor__V1__Task *task = rumor_writer_task(writer, own->rank);
        transfer = task ? RUMOR_ADD(writer->arena, task, transfers, transfer) : NULL;
    } else if (rumor_writer_spend(writer, 1)) {
        Rumor__V1__Route *route = find_route(writer, own->rank->plan, other->stage, move->backward);
        transfer = route ? RUMOR_ADD(writer->arena, route, transfers, transfer) : NULL;
    }
    if (rumor_writer_check(writer, transfer)) {
        transfer->shard = other->shard;
        transfer->send = send;
        transfer->buffer = own->buffer;
        transfer->first_row = move->piece.row - own->part.row;
        transfer->rows = move->piece.rows;
    }
}

void rumor_write_transfer(rumor_writer *writer, const rumor_move *move)
{
    write_end(writer, move, true);
    write_end(writer, move, false);
}
