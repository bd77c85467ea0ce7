#include "coordinator/cli/tensorboard.h"

#include <endian.h>
#include <rumor/v1/tensorboard.pb-c.h>

#include "coordinator/service/metric_table.h"

/* CRC-32C, which zlib lacks, masked as the format demands. */
static uint32_t checksum(const uint8_t *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= bytes[i];
        for (int bit = 0; bit < 8; bit++) {
            crc = (crc >> 1U) ^ (crc & 1U ? 0x82F63B78U : 0);
        }
    }
    crc = ~crc;
    return ((crc >> 15U) | (crc << 17U)) + 0xA282EAD8U;
}

static void write_checked(const void *bytes, size_t size, FILE *out)
{
    uint32_t sum = htole32(checksum(bytes, size));
    fwrite(bytes, 1, size, out);
    fwrite(&sum, sizeof sum, 1, out);
}

static bool write_record(const Rumor__V1__BoardEvent *event, rumor_arena *arena, FILE *out)
{
    size_t size;
    const void *bytes = rumor_message_pack(arena, event, &size);
    if (!bytes) {
        return false;
    }
    uint64_t length = htole64(size);
    write_checked(&length, sizeof length, out);
    write_checked(bytes, size, out);
    return true;
}

bool rumor_tensorboard_begin(double time, rumor_arena *arena, FILE *out)
{
    Rumor__V1__BoardEvent event = RUMOR__V1__BOARD_EVENT__INIT;
    event.wall_time = time;
    event.file_version = "brain.Event:2";
    return write_record(&event, arena, out);
}

bool rumor_tensorboard_write(const Rumor__V1__MetricPoint *point, rumor_arena *arena, FILE *out)
{
    Rumor__V1__BoardSummary summary = RUMOR__V1__BOARD_SUMMARY__INIT;
    const Rumor__V1__NamedValue *figures = rumor_metric_figures(point, arena, &summary.n_values);
    summary.values =
        rumor_message_array(arena, &rumor__v1__board_value__descriptor, summary.n_values);
    if (!figures || !summary.values) {
        return false;
    }
    for (size_t i = 0; i < summary.n_values; i++) {
        summary.values[i]->tag = figures[i].name;
        summary.values[i]->kind_case = RUMOR__V1__BOARD_VALUE__KIND_SCALAR;
        summary.values[i]->scalar = (float)figures[i].value;
    }
    Rumor__V1__BoardEvent event = RUMOR__V1__BOARD_EVENT__INIT;
    event.wall_time = point->time;
    event.step = point->step;
    event.summary = &summary;
    return write_record(&event, arena, out);
}
