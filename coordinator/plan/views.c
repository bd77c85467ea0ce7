#include "coordinator/plan/views.h"

static rumor_view *find_view(const rumor_views *views, uint32_t node, uint32_t stage,
                             rumor_spread spread)
{
    rumor_view *view = views->of[node];
    while (view && !(view->stage == stage &&
                     rumor_spreads_agree(views->writer->model, view->spread, spread))) {
        view = view->next;
    }
    return view;
}

rumor_view *rumor_view_read_by(const rumor_views *views, const rumor_node *reader, uint32_t input)
{
    return find_view(views, reader->inputs[input], reader->stage, rumor_input_spread(reader));
}

static void add_view(rumor_views *views, uint32_t node, uint32_t stage, rumor_spread spread)
{
    const rumor_model *model = views->writer->model;
    if (find_view(views, node, stage, spread) || !rumor_writer_spend(views->writer, model->width)) {
        return;
    }
    rumor_view *view = rumor_writer_check(
        views->writer,
        rumor_arena_alloc(views->scratch, 1, sizeof *view + model->width * sizeof *view->buffers));
    if (!view) {
        return;
    }
    view->tensor = &model->nodes[node];
    view->stage = stage;
    view->spread = spread;
    for (uint32_t index = 0; index < model->width; index++) {
        view->buffers[index] = (struct rumor_view_buffers){RUMOR_NONE, RUMOR_NONE};
    }
    rumor_view **place = views->of[node] ? &views->of[node]->next : &views->of[node];
    view->next = *place;
    *place = view;
}

void rumor_views_create(rumor_arena *scratch, rumor_writer *writer, rumor_views *out)
{
    const rumor_model *model = writer->model;
    *out = (rumor_views){.writer = writer, .scratch = scratch};
    out->of = rumor_writer_check(writer, RUMOR_NEW(scratch, rumor_view *, model->y + 1));
    for (uint32_t i = 0; out->of && i < model->count; i++) {
        const rumor_node *node = &model->nodes[model->order[i]];
        add_view(out, model->order[i], node->stage, rumor_output_spread(node));
        for (uint32_t j = 0; j < node->input_count; j++) {
            add_view(out, node->inputs[j], node->stage, rumor_input_spread(node));
        }
    }
}

rumor_holding rumor_view_hold(rumor_writer *writer, rumor_view *view, uint32_t index, bool gradient)
{
    rumor_rank_writer *rank = rumor_writer_rank(writer, view->stage, index);
    rumor_rectangle part = rumor_part(writer->model, view->tensor, view->spread, index);
    uint32_t *buffer = gradient ? &view->buffers[index].gradient : &view->buffers[index].value;
    if (*buffer == RUMOR_NONE) {
        *buffer = rumor_write_buffer(writer, rank, part.rows, part.columns);
    }
    return (rumor_holding){rank, *buffer, part};
}

/* Keep a copy for after the transfers. The array is reused from one boxing to the next. */
static void defer_copy(rumor_views *views, const rumor_move *move)
{
    if (views->move_count == views->move_capacity &&
        !rumor_writer_check(views->writer, rumor_append(views->scratch, &views->moves,
                                                        &views->move_capacity, sizeof *move))) {
        return;
    }
    views->moves[views->move_count++] = *move;
}

static rumor_holding stage_piece(rumor_writer *writer, rumor_rank_writer *rank,
                                 rumor_rectangle piece)
{
    return (rumor_holding){rank, rumor_write_buffer(writer, rank, piece.rows, piece.columns),
                           piece};
}

/* Whole rows go straight from one buffer to the other. Anything else is packed or unpacked. */
static void move_piece(rumor_views *views, rumor_move move)
{
    rumor_writer *writer = views->writer;
    if (move.from.rank == move.to.rank) {
        defer_copy(views, &move);
        return;
    }
    if (move.piece.columns != move.from.part.columns) {
        rumor_move pack = move;
        pack.to = stage_piece(writer, move.from.rank, move.piece);
        pack.adds = false;
        rumor_write_copy(writer, &pack);
        move.from = pack.to;
    }
    if (move.piece.columns != move.to.part.columns || move.adds) {
        rumor_move unpack = move;
        unpack.from = stage_piece(writer, move.to.rank, move.piece);
        defer_copy(views, &unpack);
        move.to = unpack.from;
    }
    rumor_write_transfer(writer, &move);
}

static void box_view(rumor_views *views, rumor_view *from, rumor_view *to, bool backward)
{
    rumor_writer *writer = views->writer;
    for (uint32_t receiver = 0; receiver < writer->model->width; receiver++) {
        if (writer->status != RUMOR_OK) {
            return;
        }
        rumor_move move = {
            .tensor = from->tensor->name,
            .backward = backward,
            .adds = backward && to->buffers[receiver].gradient != RUMOR_NONE,
        };
        move.to = rumor_view_hold(writer, to, receiver, backward);
        /* Under one spread on both sides, only ranks of one index have anything in common. */
        bool aligned = from->spread == to->spread;
        uint32_t end = aligned ? receiver + 1 : writer->model->width;
        for (uint32_t sender = aligned ? receiver : 0; sender < end; sender++) {
            move.from = rumor_view_hold(writer, from, sender, backward);
            if (rumor_overlap(move.from.part, move.to.part, &move.piece)) {
                move_piece(views, move);
                move.adds |= from->spread == RUMOR_WHOLE;
            } else {
                rumor_writer_spend(writer, 1);
            }
        }
    }
}

void rumor_views_box(rumor_views *views, const Rumor__V1__Chain *chain, const uint32_t *nodes,
                     uint32_t count, bool backward)
{
    const char *pass = backward ? "backward" : "forward";
    views->move_count = 0;
    rumor_writer_begin(views->writer, chain, "boxing", pass);
    for (uint32_t i = 0; i < count; i++) {
        rumor_view *own = views->of[nodes[i]];
        for (rumor_view *other = own->next; other; other = other->next) {
            if (!backward) {
                box_view(views, own, other, false);
            } else if (own->tensor->trains) {
                box_view(views, other, own, true);
            }
        }
    }
    rumor_writer_begin(views->writer, chain, "boxing", pass);
    for (size_t i = 0; i < views->move_count; i++) {
        rumor_write_copy(views->writer, &views->moves[i]);
    }
}
