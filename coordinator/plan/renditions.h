/* The copies of each tensor that its readers need, and the boxing that fills them.
 *
 * A rendition is a tensor in one stage under one spread. The first is the one that its operator
 * writes. Readers that need the same rendition share it, so a tensor reaches a stage once, and its
 * gradients are summed there before they go back. */
#ifndef RUMOR_COORDINATOR_PLAN_RENDITIONS_H
#define RUMOR_COORDINATOR_PLAN_RENDITIONS_H

#include "coordinator/plan/writer.h"

typedef struct rumor_rendition {
    const rumor_node *tensor;
    uint32_t stage;
    rumor_spread spread;
    struct rumor_rendition *next;
    /* By `model` index. Each is RUMOR_NONE until something writes it. */
    struct rumor_rendition_buffers {
        uint32_t value;
        uint32_t gradient;
    } buffers[];
} rumor_rendition;

typedef struct {
    rumor_writer *writer;
    rumor_rendition **of; /* by node */
    rumor_arena *scratch;
    /* The boxing that is being written. */
    rumor_move *moves;
    size_t move_count;
    size_t move_capacity;
} rumor_renditions;

/* Failures are the writer's. */
void rumor_renditions_create(rumor_arena *scratch, rumor_writer *writer, rumor_renditions *out);

/* Where an operator finds one of its inputs. */
rumor_rendition *rumor_rendition_read_by(const rumor_renditions *renditions,
                                         const rumor_node *reader, uint32_t input);

/* A rank's buffer of a rendition or of its gradient, which is made on first use. */
rumor_portion rumor_rendition_portion(rumor_writer *writer, rumor_rendition *rendition,
                                      uint32_t index, bool gradient);

/* Send these nodes' tensors to their other renditions, or bring those renditions' gradients back.
 */
void rumor_renditions_box(rumor_renditions *renditions, const Rumor__V1__Chain *chain,
                          const uint32_t *nodes, uint32_t count, bool backward);

#endif
