/* The rings of a lane; see lane.h. A transfer is a *record*: its size, and then its bytes, each
 * padded to whole cache lines. */
#include "worker/transport/shm/lane.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "common/clock.h"
#include "common/macros.h"

enum { LINE_BYTES = 64, LEAST_TIMED_BYTES = 16 << 10 };
/* The thread may lose its core in a copy, so the best time counts, and fades. */
static const double KEPT_SHARE = 0.9;

static size_t record_bytes(const rumor_operation *operation)
{
    return LINE_BYTES + (operation->transfer.bytes + LINE_BYTES - 1) / LINE_BYTES * LINE_BYTES;
}

/* This end stores a count and loads a wish, and rumor_lane_may_sleep does the reverse. Both are
 * sequentially consistent, so one of the two ends sees the other. */
static void count_up(rumor_lane *lane, rumor_lane_counter counter, uint64_t more)
{
    if (more > 0) {
        uint64_t before = lane->counts[counter];
        lane->own.counters->counts[counter] = lane->counts[counter] = before + more;
        uint64_t awaited = lane->other.counters->awaits[counter];
        lane->must_wake_peer |= before < awaited && awaited <= before + more;
    }
}

void rumor_lane_start(rumor_lane *lane, rumor_operation *operation)
{
    struct rumor_lane_line *line = &lane->lines[operation->transfer.is_send];
    operation->next = NULL;
    *(line->first ? &line->last->next : &line->first) = operation;
    line->last = operation;
    count_up(lane, RUMOR_LANE_POSTED, !operation->transfer.is_send);
}

static bool lacks_receive(const rumor_lane *lane)
{
    return lane->sends_when_posted &&
           lane->other.counters->counts[RUMOR_LANE_POSTED] == lane->finished_sends;
}

/* A ring gets memory as it is first used. Without any left, touching it would raise SIGBUS.
 * Kernels before 5.14 cannot be asked. */
static rumor_status back(rumor_lane *lane, size_t end, rumor_error *err)
{
    for (; lane->backed_bytes < end; lane->backed_bytes += RUMOR_LEAST_RING_BYTES) {
        uint8_t *start = lane->own.ring + lane->backed_bytes;
        if (madvise(start, RUMOR_LEAST_RING_BYTES, MADV_POPULATE_WRITE) != 0 && errno != EINVAL) {
            return rumor_fail_memory(err, "a ring in shared memory");
        }
    }
    return RUMOR_OK;
}

static rumor_status pass_size(const rumor_transfer *transfer, uint8_t *place, rumor_error *err)
{
    uint64_t bytes = transfer->bytes;
    if (transfer->is_send) {
        memcpy(place, &bytes, sizeof bytes);
        return RUMOR_OK;
    }
    memcpy(&bytes, place, sizeof bytes);
    return bytes == transfer->bytes
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "it sent %" PRIu64 " bytes where %zu were expected",
                            bytes, transfer->bytes);
}

static void pass_bytes(rumor_operation *operation, uint8_t *place, size_t padded_bytes)
{
    const rumor_transfer *transfer = &operation->transfer;
    uint8_t *data = (uint8_t *)transfer->data + operation->moved_bytes;
    size_t bytes = RUMOR_MIN(padded_bytes, transfer->bytes - operation->moved_bytes);
    memcpy(transfer->is_send ? place : data, transfer->is_send ? data : place, bytes);
    operation->moved_bytes += bytes;
}

/* `possible` is the room in the ring for sends, and what it holds for receives. */
static rumor_status copy(rumor_lane *lane, bool is_send, size_t possible, rumor_error *err)
{
    struct rumor_lane_line *line = &lane->lines[is_send];
    const rumor_lane_side *side = is_send ? &lane->own : &lane->other;
    rumor_lane_counter counter = is_send ? RUMOR_LANE_WRITTEN : RUMOR_LANE_READ;
    /* What fits goes with one wake-up. For the rest, each end copies a half of the ring. */
    bool fits = record_bytes(line->first) - line->offset <= side->ring_bytes;
    size_t limit = fits ? possible : RUMOR_MIN(possible, side->ring_bytes / 2);
    size_t moved = 0;
    while (line->first && moved < limit && !(is_send && lacks_receive(lane))) {
        rumor_operation *operation = line->first;
        size_t at = (lane->counts[counter] + moved) % side->ring_bytes;
        size_t left = line->offset == 0 ? LINE_BYTES : record_bytes(operation) - line->offset;
        size_t length = RUMOR_MIN(left, RUMOR_MIN(limit - moved, side->ring_bytes - at));
        RUMOR_TRY(back(lane, is_send ? at + length : 0, err));
        if (line->offset == 0) {
            RUMOR_TRY(pass_size(&operation->transfer, side->ring + at, err));
        } else {
            pass_bytes(operation, side->ring + at, length);
        }
        moved += length;
        line->offset += length;
        if (line->offset == record_bytes(operation)) {
            *line = (struct rumor_lane_line){operation->next, line->last, 0};
            lane->finished_sends += is_send;
            operation->done = true;
        }
    }
    count_up(lane, counter, moved);
    return RUMOR_OK;
}

static rumor_status check_fill(uint64_t bytes, const rumor_lane_side *side, rumor_error *err)
{
    return bytes <= side->ring_bytes && bytes % LINE_BYTES == 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "its shared memory is damaged");
}

static rumor_status pump_sends(rumor_lane *lane, rumor_error *err)
{
    uint64_t written = lane->counts[RUMOR_LANE_WRITTEN];
    uint64_t fill = written - lane->other.counters->counts[RUMOR_LANE_READ];
    RUMOR_TRY(check_fill(fill, &lane->own, err));
    double started_seconds = rumor_now_seconds();
    RUMOR_TRY(copy(lane, true, lane->own.ring_bytes - fill, err));
    uint64_t bytes = lane->counts[RUMOR_LANE_WRITTEN] - written;
    double seconds = 2 * (rumor_now_seconds() - started_seconds); /* the peer copies them too */
    if (bytes >= LEAST_TIMED_BYTES && seconds > 0) {
        lane->bytes_per_second = fmax(lane->bytes_per_second * KEPT_SHARE, (double)bytes / seconds);
    }
    return RUMOR_OK;
}

static rumor_status pump_receives(rumor_lane *lane, rumor_error *err)
{
    uint64_t fill =
        lane->other.counters->counts[RUMOR_LANE_WRITTEN] - lane->counts[RUMOR_LANE_READ];
    RUMOR_TRY(check_fill(fill, &lane->other, err));
    return copy(lane, false, fill, err);
}

rumor_status rumor_lane_pump(rumor_lane *lane, rumor_error *err)
{
    RUMOR_TRY(lane->lines[true].first ? pump_sends(lane, err) : RUMOR_OK);
    return lane->lines[false].first ? pump_receives(lane, err) : RUMOR_OK;
}

/* Whether the peer's count is still `value`. */
static bool stays_at(rumor_lane *lane, rumor_lane_counter counter, uint64_t value)
{
    if (lane->other.counters->counts[counter] != value) {
        return false;
    }
    lane->own.counters->awaits[counter] = value + 1;
    return lane->other.counters->counts[counter] == value;
}

static bool sends_wait(rumor_lane *lane)
{
    uint64_t written = lane->counts[RUMOR_LANE_WRITTEN];
    if (lacks_receive(lane)) {
        return stays_at(lane, RUMOR_LANE_POSTED, lane->finished_sends);
    }
    return stays_at(lane, RUMOR_LANE_READ, written - lane->own.ring_bytes);
}

bool rumor_lane_may_sleep(rumor_lane *lane)
{
    return !lane->must_wake_peer && (!lane->lines[true].first || sends_wait(lane)) &&
           (!lane->lines[false].first ||
            stays_at(lane, RUMOR_LANE_WRITTEN, lane->counts[RUMOR_LANE_READ]));
}
