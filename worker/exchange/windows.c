#include "worker/exchange/windows.h"

#include <math.h>

#include "common/dtype.h"
#include "common/macros.h"

static size_t bytes_of(const rumor_engine_tensor *entry)
{
    bool is_buffer = entry->tensor.role == RUMOR_BUFFER;
    return is_buffer ? entry->count * rumor_dtype_size(entry->tensor.dtype) : 0;
}

/* A pane that does not fit starts the next window, so that only a large buffer is ever cut. */
static void pack(rumor_windows *windows, rumor_pane *pane, size_t capacity)
{
    rumor_window *window = windows->count > 0 ? &windows->list[windows->count - 1] : NULL;
    if (!window || window->bytes + rumor_pane_span(pane) > capacity) {
        window = &windows->list[windows->count++];
        window->panes = pane;
    }
    pane->place = window->bytes;
    window->bytes += rumor_pane_span(pane);
    window->count++;
    windows->most_panes = RUMOR_MAX(windows->most_panes, window->count);
    windows->most_bytes = RUMOR_MAX(windows->most_bytes, window->bytes);
}

bool rumor_windows_plan(const rumor_engine_layout *layout, size_t capacity, rumor_arena *arena,
                        rumor_windows *out)
{
    size_t count = 0;
    for (size_t t = 0; t < layout->tensor_count; t++) {
        count += (bytes_of(&layout->tensors[t]) + capacity - 1) / capacity;
    }
    *out = (rumor_windows){.list = RUMOR_NEW(arena, rumor_window, count)};
    rumor_pane *next = RUMOR_NEW(arena, rumor_pane, count);
    if (!out->list || !next) {
        return false;
    }
    for (size_t t = 0; t < layout->tensor_count; t++) {
        size_t bytes = bytes_of(&layout->tensors[t]);
        for (size_t offset = 0; offset < bytes; offset += capacity) {
            *next = (rumor_pane){.buffer = &layout->tensors[t],
                                 .offset = offset,
                                 .bytes = RUMOR_MIN(bytes - offset, capacity)};
            pack(out, next++, capacity);
        }
    }
    return true;
}

size_t rumor_pane_count_spoiled(const rumor_pane *pane, const char *window)
{
    rumor_dtype dtype = pane->buffer->tensor.dtype;
    size_t size = rumor_dtype_size(dtype);
    size_t total = rumor_dtype_is_float(dtype) ? pane->bytes / size : 0;
    size_t spoiled = 0;
    double values[512];
    for (size_t done = 0; done < total; done += RUMOR_COUNT(values)) {
        size_t count = RUMOR_MIN(total - done, RUMOR_COUNT(values));
        rumor_dtype_convert(values, RUMOR_FP64, window + pane->place + done * size, dtype, count);
        for (size_t i = 0; i < count; i++) {
            spoiled += !(values[i] < INFINITY);
        }
    }
    return spoiled;
}
