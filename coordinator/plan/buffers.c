/* Where each buffer of a rank lies.
 *
 * Other micro-batches run between a micro-batch's two passes, and routes move data between passes.
 * So what both passes or a route use is kept in the micro-batch's slot. The rest lives within one
 * pass, and shares a scratch area. */
#include <string.h>

#include "coordinator/plan/tasks.h"

enum { ALIGNMENT = 256, SIZE_CLASSES = 64, MOST_TRIED = 8 };

struct use {
    uint32_t remaining; /* mentions by instructions and transfers that are still to come */
    bool forward, backward;
    bool is_placed;
    uint64_t capacity;
    struct use *next_free;
};

struct assigner {
    Rumor__V1__RankPlan *rank;
    struct use *uses;
    bool backward;
    struct use *free[SIZE_CLASSES]; /* by the logarithm of their capacity */
};

static uint64_t padded_bytes(const Rumor__V1__Buffer *buffer)
{
    uint64_t bytes = (uint64_t)buffer->rows * buffer->columns * sizeof(float);
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static int size_class(uint64_t bytes)
{
    return SIZE_CLASSES - 1 - __builtin_clzll(bytes | 1);
}

static void count_use(struct assigner *self, uint32_t buffer)
{
    struct use *use = &self->uses[buffer];
    use->remaining++;
    *(self->backward ? &use->backward : &use->forward) = true;
    self->rank->buffers[buffer]->kept |= use->forward && use->backward;
}

static struct use *take_free(struct assigner *self, uint64_t bytes)
{
    for (int size = size_class(bytes); size < SIZE_CLASSES; size++) {
        struct use **link = &self->free[size];
        for (int tried = 0; *link && tried < MOST_TRIED; tried++, link = &(*link)->next_free) {
            struct use *found = *link;
            if (found->capacity >= bytes) {
                *link = found->next_free;
                return found;
            }
        }
    }
    return NULL;
}

static void acquire(struct assigner *self, uint32_t number)
{
    Rumor__V1__RankPlan *rank = self->rank;
    Rumor__V1__Buffer *buffer = rank->buffers[number];
    struct use *use = &self->uses[number];
    use->capacity = use->is_placed ? use->capacity : padded_bytes(buffer);
    if (buffer->kept || use->is_placed || use->capacity == 0) {
        return;
    }
    use->is_placed = true;
    const struct use *freed = take_free(self, use->capacity);
    if (freed) {
        buffer->offset = rank->buffers[freed - self->uses]->offset;
        use->capacity = freed->capacity;
    } else {
        buffer->offset = rank->scratch_bytes;
        rank->scratch_bytes += use->capacity;
    }
}

static void release(struct assigner *self, uint32_t number)
{
    struct use *use = &self->uses[number];
    if (--use->remaining == 0 && use->is_placed) {
        struct use **list = &self->free[size_class(use->capacity)];
        use->next_free = *list;
        *list = use;
    }
}

typedef void visitor(struct assigner *self, uint32_t buffer);

static void visit_instruction(struct assigner *self, const Rumor__V1__Instruction *instruction,
                              visitor *visit)
{
    for (size_t i = 0; visit && i < instruction->n_reads; i++) {
        visit(self, instruction->reads[i]);
    }
    for (size_t i = 0; visit && i < instruction->n_writes; i++) {
        visit(self, instruction->writes[i]);
    }
}

static void visit_transfers(struct assigner *self, const Rumor__V1__Task *task, visitor *visit)
{
    for (size_t i = 0; visit && i < task->n_transfers; i++) {
        visit(self, task->transfers[i]->buffer);
    }
}

/* Visit the buffers of each instruction or batch before it, and all of them again after it. */
static void sweep(struct assigner *self, visitor *before, visitor *after)
{
    for (size_t i = 0; i < self->rank->n_tasks; i++) {
        const Rumor__V1__Task *task = self->rank->tasks[i];
        self->backward = strcmp(task->pass, "backward") == 0;
        for (size_t j = 0; j < task->n_instructions; j++) {
            visit_instruction(self, task->instructions[j], before);
            visit_instruction(self, task->instructions[j], after);
        }
        visit_transfers(self, task, before);
        visit_transfers(self, task, after);
    }
}

rumor_status rumor_buffers_assign(rumor_arena *scratch, Rumor__V1__RankPlan *rank, rumor_error *err)
{
    struct assigner self = {rank, .uses = RUMOR_NEW(scratch, struct use, rank->n_buffers)};
    if (!self.uses) {
        return rumor_fail_memory(err, "the buffers' lifetimes");
    }
    for (size_t i = 0; i < rank->n_routes; i++) {
        for (size_t j = 0; j < rank->routes[i]->n_transfers; j++) {
            rank->buffers[rank->routes[i]->transfers[j]->buffer]->kept = true;
        }
    }
    sweep(&self, count_use, NULL);
    sweep(&self, acquire, release);
    for (size_t i = 0; i < rank->n_buffers; i++) {
        if (rank->buffers[i]->kept) {
            rank->buffers[i]->offset = rank->slot_bytes;
            rank->slot_bytes += padded_bytes(rank->buffers[i]);
        }
    }
    return RUMOR_OK;
}
