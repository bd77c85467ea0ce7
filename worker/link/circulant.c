/* The hops of a collective; see circulant.h. */
#include "worker/link/circulant.h"

#include <math.h>

#include "common/macros.h"
#include "common/split.h"

rumor_status rumor_workspace_init(rumor_workspace *workspace, const rumor_device *device,
                                  rumor_error *err)
{
    *workspace = (rumor_workspace){.device = *device};
    return rumor_device_open("cpu", &workspace->host, err);
}

rumor_status rumor_workspace_open(rumor_workspace *workspace, rumor_error *err)
{
    rumor_device *device = &workspace->device;
    return workspace->stream ? RUMOR_OK
                             : device->ops->create_stream(device, &workspace->stream, err);
}

void rumor_workspace_free(rumor_workspace *workspace)
{
    rumor_scratch_free(&workspace->on_device, &workspace->device);
    rumor_scratch_free(&workspace->on_host, &workspace->host);
    workspace->device.ops->destroy_stream(&workspace->device, workspace->stream);
}

rumor_status rumor_circulant_init(rumor_circulant *circulant, const Rumor__V1__Team *team,
                                  const rumor_collective *collective, rumor_error *err)
{
    if (!team) {
        return rumor_fail(err, RUMOR_INVALID, "a collective needs a team");
    }
    *circulant = (rumor_circulant){.collective = *collective, .size = team->size};
    circulant->index = team->index;
    circulant->levels = rumor_team_skips(team->size, circulant->skips);
    if (team->index >= team->size || team->n_ahead != circulant->levels ||
        team->n_behind != circulant->levels) {
        return rumor_fail(err, RUMOR_INVALID,
                          "member %u of a team of %u cannot have %zu ranks ahead and %zu behind",
                          team->index, team->size, team->n_ahead, team->n_behind);
    }
    for (uint32_t level = 0; level < circulant->levels; level++) {
        circulant->ahead[level] = team->ahead[level];
        circulant->behind[level] = team->behind[level];
    }
    return RUMOR_OK;
}

uint32_t rumor_circulant_hops(const rumor_circulant *circulant)
{
    return circulant->collective.reduces ? 2 * circulant->levels : circulant->levels;
}

/* The first level moves the most: half of the blocks, of which the first are the longest. */
static size_t landing_bytes(const rumor_circulant *circulant, const rumor_payload *part)
{
    size_t elements = rumor_split_begin(part->count, circulant->size, circulant->size / 2);
    return rumor_scratch_span(elements * part->element_bytes);
}

rumor_status rumor_circulant_place(rumor_circulant *circulant, rumor_workspace *workspace,
                                   rumor_error *err)
{
    const rumor_collective *collective = &circulant->collective;
    if (!collective->reduces || circulant->levels == 0) {
        return RUMOR_OK;
    }
    RUMOR_TRY(rumor_workspace_open(workspace, err));
    size_t offsets[RUMOR_MAX_PARTS] = {0};
    size_t device_bytes = 0;
    size_t host_bytes = 0;
    for (size_t i = 0; i < collective->count; i++) {
        size_t *used = collective->parts[i].on_host ? &host_bytes : &device_bytes;
        offsets[i] = *used;
        *used += landing_bytes(circulant, &collective->parts[i]);
    }
    RUMOR_TRY(rumor_scratch_reserve(&workspace->on_device, &workspace->device, device_bytes, err));
    RUMOR_TRY(rumor_scratch_reserve(&workspace->on_host, &workspace->host, host_bytes, err));
    for (size_t i = 0; i < collective->count; i++) {
        const rumor_payload *part = &collective->parts[i];
        char *memory = part->on_host ? workspace->on_host.memory : workspace->on_device.memory;
        circulant->landing[i] = part->count > 0 ? memory + offsets[i] : NULL;
    }
    return RUMOR_OK;
}

/* In a level, the "near" blocks start at this member's own and the "far" ones at the block of the
 * member ahead, for whom they are the near ones. */
typedef struct {
    bool reducing;
    uint32_t level, blocks, far;
} hop_shape;

static hop_shape shape_of(const rumor_circulant *circulant, uint32_t hop)
{
    bool reducing = circulant->collective.reduces && hop < circulant->levels;
    uint32_t level = reducing ? hop : rumor_circulant_hops(circulant) - 1 - hop;
    uint32_t skip = circulant->skips[level];
    return (hop_shape){
        .reducing = reducing,
        .level = level,
        .blocks = (level == 0 ? circulant->size : circulant->skips[level - 1]) - skip,
        .far = (circulant->index + skip) % circulant->size,
    };
}

typedef struct {
    char *data;
    size_t bytes;
} extent;

/* The memory of a run of blocks. Empty extents are left out, at both ends alike. */
static size_t extents_of(const rumor_payload *part, uint32_t size, uint32_t first, uint32_t blocks,
                         extent out[2])
{
    uint32_t before_wrap = RUMOR_MIN(blocks, size - first);
    const uint32_t runs[2][2] = {{first, first + before_wrap}, {0, blocks - before_wrap}};
    size_t count = 0;
    for (size_t i = 0; i < 2; i++) {
        size_t begin = rumor_split_begin(part->count, size, runs[i][0]) * part->element_bytes;
        size_t end = rumor_split_begin(part->count, size, runs[i][1]) * part->element_bytes;
        if (end > begin) {
            out[count++] = (extent){(char *)part->data + begin, end - begin};
        }
    }
    return count;
}

/* With `landing`, the extents lie there one after the other instead of in the part itself. */
static size_t append_blocks(const rumor_circulant *circulant, const rumor_payload *part,
                            uint32_t first, uint32_t blocks, rumor_transfer transfer, char *landing,
                            rumor_operation *out)
{
    extent extents[2];
    size_t count = extents_of(part, circulant->size, first, blocks, extents);
    size_t offset = 0;
    for (size_t i = 0; i < count; i++) {
        transfer.on_host = part->on_host;
        transfer.data = landing ? landing + offset : extents[i].data;
        transfer.bytes = extents[i].bytes;
        out[i] = (rumor_operation){.transfer = transfer};
        offset += extents[i].bytes;
    }
    return count;
}

size_t rumor_circulant_transfers(const rumor_circulant *circulant, uint32_t hop,
                                 rumor_operation out[RUMOR_MAX_HOP_OPERATIONS])
{
    hop_shape shape = shape_of(circulant, hop);
    rumor_transfer near = {.peer = circulant->behind[shape.level], .is_send = !shape.reducing};
    rumor_transfer far = {.peer = circulant->ahead[shape.level], .is_send = shape.reducing};
    size_t count = 0;
    for (size_t i = 0; i < circulant->collective.count; i++) {
        const rumor_payload *part = &circulant->collective.parts[i];
        count += append_blocks(circulant, part, circulant->index, shape.blocks, near,
                               shape.reducing ? circulant->landing[i] : NULL, out + count);
        count += append_blocks(circulant, part, shape.far, shape.blocks, far, NULL, out + count);
    }
    return count;
}

static rumor_status fold(rumor_workspace *workspace, rumor_reduce_kind reduction, void *to,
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

rumor_status rumor_circulant_combine(const rumor_circulant *circulant, uint32_t hop,
                                     rumor_workspace *workspace, rumor_error *err)
{
    hop_shape shape = shape_of(circulant, hop);
    if (!shape.reducing) {
        return RUMOR_OK;
    }
    for (size_t i = 0; i < circulant->collective.count; i++) {
        const rumor_payload *part = &circulant->collective.parts[i];
        extent extents[2];
        size_t count = extents_of(part, circulant->size, circulant->index, shape.blocks, extents);
        const char *arrived = circulant->landing[i];
        for (size_t k = 0; k < count; k++) {
            RUMOR_TRY(fold(workspace, part->reduction, extents[k].data, arrived,
                           extents[k].bytes / part->element_bytes, err));
            arrived += extents[k].bytes;
        }
    }
    return workspace->device.ops->synchronize(&workspace->device, workspace->stream, err);
}

size_t rumor_circulant_barrier(const rumor_circulant *circulant, uint32_t level,
                               rumor_operation out[2])
{
    out[0] = (rumor_operation){.transfer = {.peer = circulant->behind[level]}};
    out[1] = (rumor_operation){.transfer = {.peer = circulant->ahead[level], .is_send = true}};
    return 2;
}

size_t rumor_circulant_as_ring(const rumor_circulant *circulant, rumor_operation out[2])
{
    size_t bytes = 0;
    for (size_t i = 0; i < circulant->collective.count; i++) {
        bytes +=
            circulant->collective.parts[i].count * circulant->collective.parts[i].element_bytes;
    }
    bytes = (bytes - bytes / circulant->size) * (circulant->collective.reduces ? 2 : 1);
    uint32_t last = circulant->levels - 1;
    out[0] = (rumor_operation){.transfer = {.peer = circulant->behind[last], .bytes = bytes}};
    out[1] = (rumor_operation){
        .transfer = {.peer = circulant->ahead[last], .is_send = true, .bytes = bytes}};
    return 2;
}
