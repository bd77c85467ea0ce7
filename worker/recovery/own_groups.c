/* Tensors that have a replica group of their own are saved with every group's values. */
#include <string.h>
#include <sys/mman.h>

#include "common/macros.h"
#include "common/placement.h"
#include "worker/recovery/internal.h"
#include "worker/recovery/own_groups.h"
#include "worker/state/pages.h"

struct rumor_own_groups {
    rumor_group_values *room; /* for each tensor, or NULL */
    /* The same in a file, where there is room for one. The memory then stays untouched. */
    rumor_group_values *on_disk;
    float *file;
    size_t file_bytes;
};

typedef struct {
    const rumor_engine_tensor *entry;
    rumor_group_values *out;
    uint32_t own_row;
    bool fills; /* this rank is its group's first member */
    double *filled;
    float *table; /* on the device, with a row of `width` for each group */
    size_t width;
} row_gathering;

/* Sum, over all replicas, a table in which each group's first member has filled its own row. */
static rumor_status sum_rows(rumor_recovery *self, const row_gathering *gather, size_t first,
                             void *stream, rumor_error *err)
{
    const rumor_engine_tensor *entry = gather->entry;
    rumor_device *device = self->kit->device;
    uint32_t groups = gather->out->groups;
    size_t count = RUMOR_MIN(entry->count - first, gather->width);
    size_t row_bytes = count * sizeof(float);
    RUMOR_TRY(device->ops->zero(device, gather->table, groups * row_bytes, stream, err));
    memset(gather->filled, 0, groups * sizeof(double));
    if (gather->fills) {
        gather->filled[gather->own_row] = 1;
        RUMOR_TRY(device->ops->copy(device, gather->table + gather->own_row * count,
                                    self->kit->flat + entry->flat_begin + first, row_bytes, stream,
                                    err));
    }
    const rumor_reduce_part parts[] = {{RUMOR_SUM_FLOATS, gather->table, groups * count},
                                       {RUMOR_SUM_HOST_DOUBLES, gather->filled, groups}};
    RUMOR_TRY(rumor_channel_reduce(self->channel, rumor_channel_assignment(self->channel)->replicas,
                                   parts, 2, stream, err));
    for (uint32_t row = 0; row < groups; row++) {
        uint32_t source = gather->filled[row] == 0 ? gather->own_row : row;
        if (source != row && first == 0) {
            rumor_control_warn(self->control, "a replica group has no live member; the model "
                                              "file holds the leader's values in its place");
        }
        RUMOR_TRY(rumor_device_copy_now(device, gather->out->values + row * entry->count + first,
                                        gather->table + source * count, row_bytes, stream, err));
    }
    return RUMOR_OK;
}

static rumor_status gather_tensor(rumor_recovery *self, const rumor_engine_tensor *entry,
                                  rumor_group_values *out, void *stream, rumor_error *err)
{
    const Rumor__V1__GroupSpec *group = self->kit->layout->own_groups[entry->own_group];
    row_gathering gather = {
        .entry = entry,
        .out = out,
        .own_row = rumor_group_of(group, self->origin->replica),
        .fills = rumor_channel_assignment(self->channel)->own_groups[entry->own_group]->index == 0,
        .filled = RUMOR_NEW(&self->arena, double, out->groups),
        .width = RUMOR_MIN(entry->count, RUMOR_CHUNK_BYTES / sizeof(float) / out->groups + 1)};
    if (!gather.filled) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    rumor_device *device = self->kit->device;
    rumor_status status = device->ops->allocate(device, out->groups * gather.width * sizeof(float),
                                                (void **)&gather.table, err);
    for (size_t first = 0; status == RUMOR_OK && first < entry->count; first += gather.width) {
        status = sum_rows(self, &gather, first, stream, err);
        if (self->own_groups->file) {
            rumor_pages_let_go(self->own_groups->file, self->own_groups->file_bytes);
        }
    }
    device->ops->release(device, gather.table);
    return status;
}

rumor_status rumor_own_groups_reserve(rumor_recovery *self, rumor_error *err)
{
    const rumor_engine_layout *layout = self->kit->layout;
    if (!self->own_groups &&
        !(self->own_groups = RUMOR_NEW(&self->arena, struct rumor_own_groups, 1))) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    rumor_group_values **room = &self->own_groups->room;
    if (layout->own_group_count == 0 || !rumor_job_keeps_model(self->spec)) {
        return RUMOR_OK;
    }
    if (!*room && !(*room = RUMOR_NEW(&self->arena, rumor_group_values, layout->tensor_count))) {
        return rumor_fail_memory(err, "every replica group's tensors");
    }
    for (size_t t = 0; t < layout->tensor_count; t++) {
        const rumor_engine_tensor *entry = &layout->tensors[t];
        if (entry->own_group == RUMOR_COMMON_GROUP || entry->tensor.role != RUMOR_TRAINABLE) {
            continue;
        }
        rumor_group_values *values = &(*room)[t];
        uint32_t groups = self->origin->replicas / layout->own_groups[entry->own_group]->size;
        if (groups > values->groups &&
            !(values->values = RUMOR_NEW(&self->arena, float, groups * entry->count))) {
            return rumor_fail_memory(err, "every replica group's tensors");
        }
        values->groups = groups;
    }
    return RUMOR_OK;
}

void rumor_own_groups_release(rumor_recovery *self)
{
    if (self->own_groups && self->own_groups->file) {
        munmap(self->own_groups->file, self->own_groups->file_bytes);
        self->own_groups->file = NULL;
    }
}

static void move_to_disk(rumor_recovery *self)
{
    struct rumor_own_groups *own = self->own_groups;
    const rumor_engine_layout *layout = self->kit->layout;
    rumor_own_groups_release(self);
    own->file_bytes = 0;
    for (size_t t = 0; own->room && t < layout->tensor_count; t++) {
        own->file_bytes += own->room[t].groups * layout->tensors[t].count * sizeof(float);
    }
    if (own->file_bytes > RUMOR_CHUNK_BYTES &&
        (own->on_disk = RUMOR_NEW(&self->arena, rumor_group_values, layout->tensor_count))) {
        own->file = rumor_pages_on_disk(own->file_bytes);
    }
    float *next = own->file;
    for (size_t t = 0; next && t < layout->tensor_count; t++) {
        own->on_disk[t] = (rumor_group_values){own->room[t].groups, next};
        next += own->room[t].groups * layout->tensors[t].count;
    }
}

static rumor_group_values *values_of(const struct rumor_own_groups *own)
{
    return own->file ? own->on_disk : own->room;
}

rumor_status rumor_own_groups_gather(rumor_recovery *self, void *stream, rumor_error *err)
{
    const rumor_engine_layout *layout = self->kit->layout;
    /* The job may have grown. */
    RUMOR_TRY(rumor_own_groups_reserve(self, err));
    move_to_disk(self);
    rumor_group_values *room = values_of(self->own_groups);
    for (size_t t = 0; room && t < layout->tensor_count; t++) {
        if (room[t].groups > 0) {
            RUMOR_TRY(gather_tensor(self, &layout->tensors[t], &room[t], stream, err));
        }
    }
    return RUMOR_OK;
}

const rumor_group_values *rumor_own_groups_values(const rumor_recovery *self)
{
    return values_of(self->own_groups);
}
