/* The copies of each tensor that its readers need, and the boxing that fills them.
 *
 * A view is a tensor in one stage under one spread. The first is the one that its operator writes.
 * Readers that need the same view share it, so a tensor reaches a stage once, and its gradients
 * are summed there before they go back. */
#ifndef RUMOR_COORDINATOR_PLAN_VIEWS_H
#define RUMOR_COORDINATOR_PLAN_VIEWS_H

#include "coordinator/plan/writer.h"

typedef struct rumor_view {
    const rumor_node *tensor;
    uint32_t stage;
    rumor_spread spread;
    struct rumor_view *next;
    /* By `model` index. Each is RUMOR_NONE until something writes it. */
    struct rumor_view_buffers {
        uint32_t value;
        uint32_t gradient;
    } buffers[];
} rumor_view;

typedef struct {
    rumor_writer *writer;
    rumor_view **of; /* by node */
    rumor_arena *scratch;
    /* The boxing that is being written. */
    rumor_move *moves;
    size_t move_count;
    size_t move_capacity;
} rumor_views;

/* Failures are the writer's. */
void rumor_views_create(rumor_arena *scratch, rumor_writer *writer, rumor_views *out);

/* Where an operator finds one of its inputs. */
rumor_view *rumor_view_read_by(const rumor_views *views, const rumor_node *reader, uint32_t input);

/* A rank's buffer of a view or of its gradient, which is made on first use. */
rumor_holding rumor_view_hold(rumor_writer *writer, rumor_view *view, uint32_t index,
                              bool gradient);

/* Send these nodes' tensors to their other views, or bring those views' gradients back. */
void rumor_views_box(rumor_views *views, const Rumor__V1__Chain *chain, const uint32_t *nodes,
                     uint32_t count, bool backward);

#endif
