/* The steps of a collective; see schedule.h. */
#include "worker/link/schedule.h"

#include <math.h>

#include "common/macros.h"
#include "common/split.h"

rumor_status rumor_workspace_init(rumor_workspace *workspace, const rumor_device *device,
                                  rumor_error *err)
{
    *workspace = (rumor_workspace){.device = *device};
    return rumor_device_open("cpu", &workspace->host, err);
}

void rumor_workspace_free(rumor_workspace *workspace)
{
    rumor_scratch_free(&workspace->on_device, &workspace->device);
    rumor_scratch_free(&workspace->on_host, &workspace->host);
    workspace->device.ops->destroy_stream(&workspace->device, workspace->stream);
}

rumor_status rumor_schedule_init(rumor_schedule *schedule, const Rumor__V1__Team *team,
                                 const rumor_collective *collective, rumor_error *err)
{
    if (!team) {
        return rumor_fail(err, RUMOR_INVALID, "a collective needs a team");
    }
    *schedule = (rumor_schedule){.collective = *collective, .size = team->size};
    schedule->index = team->index;
    schedule->rounds = rumor_team_skips(team->size, schedule->skips);
    if (team->index >= team->size || team->n_ahead != schedule->rounds ||
        team->n_behind != schedule->rounds) {
        return rumor_fail(err, RUMOR_INVALID,
                          "member %u of a team of %u cannot have %zu ranks ahead and %zu behind",
                          team->index, team->size, team->n_ahead, team->n_behind);
    }
    for (uint32_t round = 0; round < schedule->rounds; round++) {
        schedule->ahead[round] = team->ahead[round];
        schedule->behind[round] = team->behind[round];
    }
    return RUMOR_OK;
}

uint32_t rumor_schedule_steps(const rumor_schedule *schedule)
{
    return schedule->collective.reduces ? 2 * schedule->rounds : schedule->rounds;
}

/* The first round moves the most: half of the blocks, of which the first are the longest. */
static size_t landing_bytes(const rumor_schedule *schedule, const rumor_payload *part)
{
    size_t elements = rumor_split_begin(part->count, schedule->size, schedule->size / 2);
    return rumor_scratch_span(elements * part->element_bytes);
}

rumor_status rumor_schedule_place(rumor_schedule *schedule, rumor_workspace *workspace,
                                  rumor_error *err)
{
    const rumor_collective *collective = &schedule->collective;
    if (!collective->reduces || schedule->rounds == 0) {
        return RUMOR_OK;
    }
    if (!workspace->stream) {
        RUMOR_TRY(
            workspace->device.ops->create_stream(&workspace->device, &workspace->stream, err));
    }
    size_t offsets[RUMOR_MAX_PARTS] = {0};
    size_t device_bytes = 0;
    size_t host_bytes = 0;
    for (size_t i = 0; i < collective->count; i++) {
        size_t *used = collective->parts[i].on_host ? &host_bytes : &device_bytes;
        offsets[i] = *used;
        *used += landing_bytes(schedule, &collective->parts[i]);
    }
    RUMOR_TRY(rumor_scratch_reserve(&workspace->on_device, &workspace->device, device_bytes, err));
    RUMOR_TRY(rumor_scratch_reserve(&workspace->on_host, &workspace->host, host_bytes, err));
    for (size_t i = 0; i < collective->count; i++) {
        const rumor_payload *part = &collective->parts[i];
        char *memory = part->on_host ? workspace->on_host.memory : workspace->on_device.memory;
        schedule->landing[i] = part->count > 0 ? memory + offsets[i] : NULL;
    }
    return RUMOR_OK;
}

/* In a round, the "near" blocks start at this member's own and the "far" ones at the block of the
 * member ahead, for whom they are the near ones. */
typedef struct {
    bool reducing;
    uint32_t round, blocks, far;
} step_shape;

static step_shape shape_of(const rumor_schedule *schedule, uint32_t step)
{
    bool reducing = schedule->collective.reduces && step < schedule->rounds;
    uint32_t round = reducing ? step : rumor_schedule_steps(schedule) - 1 - step;
    uint32_t skip = schedule->skips[round];
    return (step_shape){
        .reducing = reducing,
        .round = round,
        .blocks = (round == 0 ? schedule->size : schedule->skips[round - 1]) - skip,
        .far = (schedule->index + skip) % schedule->size,
    };
}

typedef struct {
    char *data;
    size_t bytes;
} piece;

/* The memory of a run of blocks. Empty pieces are left out, at both ends alike. */
static size_t pieces_of(const rumor_payload *part, uint32_t size, uint32_t first, uint32_t blocks,
                        piece out[2])
{
    uint32_t before_wrap = RUMOR_MIN(blocks, size - first);
    const uint32_t runs[2][2] = {{first, first + before_wrap}, {0, blocks - before_wrap}};
    size_t count = 0;
    for (size_t i = 0; i < 2; i++) {
        size_t begin = rumor_split_begin(part->count, size, runs[i][0]) * part->element_bytes;
        size_t end = rumor_split_begin(part->count, size, runs[i][1]) * part->element_bytes;
        if (end > begin) {
            out[count++] = (piece){(char *)part->data + begin, end - begin};
        }
    }
    return count;
}

/* With `landing`, the pieces lie there one after the other instead of in the part itself. */
static size_t append_blocks(const rumor_schedule *schedule, const rumor_payload *part,
                            uint32_t first, uint32_t blocks, rumor_transfer transfer, char *landing,
                            rumor_operation *out)
{
    piece pieces[2];
    size_t count = pieces_of(part, schedule->size, first, blocks, pieces);
    size_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        transfer.on_host = part->on_host;
        transfer.data = landing ? landing + offset : pieces[i].data;
        transfer.bytes = pieces[i].bytes;
        out[i] = (rumor_operation){.transfer = transfer};
        offset += pieces[i].bytes;
    }
    return count;
}

size_t rumor_schedule_transfers(const rumor_schedule *schedule, uint32_t step,
                                rumor_operation out[RUMOR_MAX_STEP_OPERATIONS])
{
    step_shape shape = shape_of(schedule, step);
    rumor_transfer near = {.peer = schedule->behind[shape.round], .is_send = !shape.reducing};
    rumor_transfer far = {.peer = schedule->ahead[shape.round], .is_send = shape.reducing};
    size_t count = 0;
    for (size_t i = 0; i < schedule->collective.count; i++) {
        const rumor_payload *part = &schedule->collective.parts[i];
        count += append_blocks(schedule, part, schedule->index, shape.blocks, near,
                               shape.reducing ? schedule->landing[i] : NULL, out + count);
        count += append_blocks(schedule, part, shape.far, shape.blocks, far, NULL, out + count);
    }
    return count;
}

static rumor_status fold(rumor_workspace *workspace, rumor_reduction reduction, void *to,
                         const void *from, size_t count, rumor_error *err)
{
    if (reduction == RUMOR_SUM_FLOATS) {
        rumor_device *device = &workspace->device;
        return device->ops->add(device, to, from, count, workspace->stream, err);
    }
    double *ours = to;
    const double *theirs = from;
    for (size_t i = 0; i < count; i++) {
        ours[i] =
            reduction == RUMOR_SUM_HOST_DOUBLES ? ours[i] + theirs[i] : fmax(ours[i], theirs[i]);
    }
    return RUMOR_OK;
}

rumor_status rumor_schedule_combine(const rumor_schedule *schedule, uint32_t step,
                                    rumor_workspace *workspace, rumor_error *err)
{
    step_shape shape = shape_of(schedule, step);
    if (!shape.reducing) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < schedule->collective.count; i++) {
        const rumor_payload *part = &schedule->collective.parts[i];
        piece pieces[2];
        size_t count = pieces_of(part, schedule->size, schedule->index, shape.blocks, pieces);
        const char *arrived = schedule->landing[i];
        for (size_t k = 0; k < count; k++) {
            RUMOR_TRY(fold(workspace, part->reduction, pieces[k].data, arrived,
                           pieces[k].bytes / part->element_bytes, err));
            arrived += pieces[k].bytes;
        }
    }
    return workspace->device.ops->synchronize(&workspace->device, workspace->stream, err);
}

size_t rumor_schedule_barrier(const rumor_schedule *schedule, uint32_t round,
                              rumor_operation out[2])
{
    out[0] = (rumor_operation){.transfer = {.peer = schedule->behind[round]}};
    out[1] = (rumor_operation){.transfer = {.peer = schedule->ahead[round], .is_send = true}};
    return 2;
}

size_t rumor_schedule_as_ring(const rumor_schedule *schedule, rumor_operation out[2])
{
    size_t bytes = 0;
    for (size_t i = 0; i < schedule->collective.count; i++) {
        bytes += schedule->collective.parts[i].count * schedule->collective.parts[i].element_bytes;
    }
    bytes = (bytes - bytes / schedule->size) * (schedule->collective.reduces ? 2 : 1);
    uint32_t last = schedule->rounds - 1;
    out[0] = (rumor_operation){.transfer = {.peer = schedule->behind[last], .bytes = bytes}};
    out[1] = (rumor_operation){
        .transfer = {.peer = schedule->ahead[last], .is_send = true, .bytes = bytes}};
    return 2;
}
