#include "coordinator/plan/renditions.h"

static rumor_rendition *find_rendition(const rumor_renditions *renditions, uint32_t node,
                                       uint32_t stage, rumor_spread spread)
{
    rumor_rendition *rendition = renditions->of[node];
    while (rendition &&
           !(rendition->stage == stage &&
             rumor_spreads_agree(renditions->writer->model, rendition->spread, spread))) {
        rendition = rendition->next;
    }
    return rendition;
}

rumor_rendition *rumor_rendition_read_by(const rumor_renditions *renditions,
                                         const rumor_node *reader, uint32_t input)
{
    return find_rendition(renditions, reader->inputs[input], reader->stage,
                          rumor_input_spread(reader));
}

static void add_rendition(rumor_renditions *renditions, uint32_t node, uint32_t stage,
                          rumor_spread spread)
{
    const rumor_model *model = renditions->writer->model;
    if (find_rendition(renditions, node, stage, spread) ||
        !rumor_writer_spend(renditions->writer, model->width)) {
        return;
    }
    rumor_rendition *rendition = rumor_writer_check(
        renditions->writer,
        rumor_arena_alloc(renditions->scratch, 1,
                          sizeof *rendition + model->width * sizeof *rendition->buffers));
    if (!rendition) {
        return;
    }
    rendition->tensor = &model->nodes[node];
    rendition->stage = stage;
    rendition->spread = spread;
    for (uint32_t index = 0; index < model->width; index++) {
        rendition->buffers[index] = (struct rumor_rendition_buffers){RUMOR_NONE, RUMOR_NONE};
    }
    rumor_rendition **place =
        renditions->of[node] ? &renditions->of[node]->next : &renditions->of[node];
    rendition->next = *place;
    *place = rendition;
}

void rumor_renditions_create(rumor_arena *scratch, rumor_writer *writer, rumor_renditions *out)
{
    const rumor_model *model = writer->model;
    *out = (rumor_renditions){.writer = writer, .scratch = scratch};
    out->of = rumor_writer_check(writer, RUMOR_NEW(scratch, rumor_rendition *, model->y + 1));
    for (uint32_t i = 0; out->of && i < model->count; i++) {
        const rumor_node *node = &model->nodes[model->order[i]];
        add_rendition(out, model->order[i], node->stage, rumor_output_spread(node));
        for (uint32_t j = 0; j < node->input_count; j++) {
            add_rendition(out, node->inputs[j], node->stage, rumor_input_spread(node));
        }
    }
}

rumor_portion rumor_rendition_portion(rumor_writer *writer, rumor_rendition *rendition,
                                      uint32_t index, bool gradient)
{
    rumor_rank_writer *rank = rumor_writer_rank(writer, rendition->stage, index);
    rumor_rectangle part =
        rumor_rectangle_of(writer->model, rendition->tensor, rendition->spread, index);
    uint32_t *buffer =
        gradient ? &rendition->buffers[index].gradient : &rendition->buffers[index].value;
    if (*buffer == RUMOR_NONE) {
        *buffer = rumor_write_buffer(writer, rank, part.rows, part.columns);
    }
    return (rumor_portion){rank, *buffer, part};
}

/* Keep a copy for after the transfers. The array is reused from one boxing to the next. */
static void defer_copy(rumor_renditions *renditions, const rumor_move *move)
{
    if (renditions->move_count == renditions->move_capacity &&
        !rumor_writer_check(renditions->writer,
                            rumor_append(renditions->scratch, &renditions->moves,
                                         &renditions->move_capacity, sizeof *move))) {
        return;
    }
    renditions->moves[renditions->move_count++] = *move;
}

static rumor_portion stage_piece(rumor_writer *writer, rumor_rank_writer *rank,
                                 rumor_rectangle piece)
{
    return (rumor_portion){rank, rumor_write_buffer(writer, rank, piece.rows, piece.columns),
                           piece};
}

/* Whole rows go straight from one buffer to the other. Anything else is packed or unpacked. */
static void move_piece(rumor_renditions *renditions, rumor_move move)
{
    rumor_writer *writer = renditions->writer;
    if (move.from.rank == move.to.rank) {
        defer_copy(renditions, &move);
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
        defer_copy(renditions, &unpack);
        move.to = unpack.from;
    }
    rumor_write_transfer(writer, &move);
}

static void box_rendition(rumor_renditions *renditions, rumor_rendition *from, rumor_rendition *to,
                          bool backward)
{
    rumor_writer *writer = renditions->writer;
    for (uint32_t receiver = 0; receiver < writer->model->width; receiver++) {
        if (writer->status != RUMOR_OK) {
            return;
        }
        rumor_move move = {
            .tensor = from->tensor->name,
            .backward = backward,
            .adds = backward && to->buffers[receiver].gradient != RUMOR_NONE,
        };
        move.to = rumor_rendition_portion(writer, to, receiver, backward);
        /* Under one spread on both sides, only ranks of one index have anything in common. */
        bool aligned = from->spread == to->spread;
        uint32_t end = aligned ? receiver + 1 : writer->model->width;
        for (uint32_t sender = aligned ? receiver : 0; sender < end; sender++) {
            move.from = rumor_rendition_portion(writer, from, sender, backward);
            if (rumor_overlap(move.from.part, move.to.part, &move.piece)) {
                move_piece(renditions, move);
                move.adds |= from->spread == RUMOR_WHOLE;
            } else {
                rumor_writer_spend(writer, 1);
            }
        }
    }
}

void rumor_renditions_box(rumor_renditions *renditions, const Rumor__V1__Chain *chain,
                          const uint32_t *nodes, uint32_t count, bool backward)
{
    const char *pass = backward ? "backward" : "forward";
    renditions->move_count = 0;
    rumor_writer_begin(renditions->writer, chain, "boxing", pass);
    for (uint32_t i = 0; i < count; i++) {
        rumor_rendition *own = renditions->of[nodes[i]];
        for (rumor_rendition *other = own->next; other; other = other->next) {
            if (!backward) {
                box_rendition(renditions, own, other, false);
            } else if (own->tensor->trains) {
                box_rendition(renditions, other, own, true);
            }
        }
    }
    rumor_writer_begin(renditions->writer, chain, "boxing", pass);
    for (size_t i = 0; i < renditions->move_count; i++) {
        rumor_write_copy(renditions->writer, &renditions->moves[i]);
    }
}
