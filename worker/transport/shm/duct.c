/* The rings of a duct; see duct.h. A transfer is a *record*: its size, and then its bytes, each
 * padded to whole cache lines. */
#include "worker/transport/shm/duct.h"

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

/* This end stores a count and loads a wish, and rumor_duct_may_sleep does the reverse. Both are
 * sequentially consistent, so one of the two ends sees the other. */
static void count_up(rumor_duct *duct, rumor_duct_counter counter, uint64_t more)
{
    if (more > 0) {
        uint64_t before = duct->counts[counter];
        duct->own.counters->counts[counter] = duct->counts[counter] = before + more;
        uint64_t awaited = duct->other.counters->awaits[counter];
        duct->must_wake_peer |= before < awaited && awaited <= before + more;
    }
}

void rumor_duct_start(rumor_duct *duct, rumor_operation *operation)
{
    struct rumor_duct_line *line = &duct->lines[operation->transfer.is_send];
    operation->next = NULL;
    *(line->first ? &line->last->next : &line->first) = operation;
    line->last = operation;
    count_up(duct, RUMOR_DUCT_POSTED, !operation->transfer.is_send);
}

static bool lacks_receive(const rumor_duct *duct)
{
    return duct->sends_when_posted &&
           duct->other.counters->counts[RUMOR_DUCT_POSTED] == duct->finished_sends;
}

/* A ring gets memory as it is first used. Without any left, touching it would raise SIGBUS.
 * Kernels before 5.14 cannot be asked. */
static rumor_status back(rumor_duct *duct, size_t end, rumor_error *err)
{
    for (; duct->backed_bytes < end; duct->backed_bytes += RUMOR_LEAST_RING_BYTES) {
        uint8_t *start = duct->own.ring + duct->backed_bytes;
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
static rumor_status copy(rumor_duct *duct, bool is_send, size_t possible, rumor_error *err)
{
    struct rumor_duct_line *line = &duct->lines[is_send];
    const rumor_duct_side *side = is_send ? &duct->own : &duct->other;
    rumor_duct_counter counter = is_send ? RUMOR_DUCT_WRITTEN : RUMOR_DUCT_READ;
    /* What fits goes with one wake-up. For the rest, each end copies a half of the ring. */
    bool fits = record_bytes(line->first) - line->offset <= side->ring_bytes;
    size_t limit = fits ? possible : RUMOR_MIN(possible, side->ring_bytes / 2);
    size_t moved = 0;
    while (line->first && moved < limit && !(is_send && lacks_receive(duct))) {
        rumor_operation *operation = line->first;
        size_t at = (duct->counts[counter] + moved) % side->ring_bytes;
        size_t left = line->offset == 0 ? LINE_BYTES : record_bytes(operation) - line->offset;
        size_t length = RUMOR_MIN(left, RUMOR_MIN(limit - moved, side->ring_bytes - at));
        RUMOR_TRY(back(duct, is_send ? at + length : 0, err));
        if (line->offset == 0) {
            RUMOR_TRY(pass_size(&operation->transfer, side->ring + at, err));
        } else {
            pass_bytes(operation, side->ring + at, length);
        }
        moved += length;
        line->offset += length;
        if (line->offset == record_bytes(operation)) {
            *line = (struct rumor_duct_line){operation->next, line->last, 0};
            duct->finished_sends += is_send;
            operation->done = true;
        }
    }
    count_up(duct, counter, moved);
    return RUMOR_OK;
}

static rumor_status check_fill(uint64_t bytes, const rumor_duct_side *side, rumor_error *err)
{
    return bytes <= side->ring_bytes && bytes % LINE_BYTES == 0
               ? RUMOR_OK
               : rumor_fail(err, RUMOR_IO, "its shared memory is damaged");
}

static rumor_status pump_sends(rumor_duct *duct, rumor_error *err)
{
    uint64_t written = duct->counts[RUMOR_DUCT_WRITTEN];
    uint64_t fill = written - duct->other.counters->counts[RUMOR_DUCT_READ];
    RUMOR_TRY(check_fill(fill, &duct->own, err));
    double started_seconds = rumor_now_seconds();
    RUMOR_TRY(copy(duct, true, duct->own.ring_bytes - fill, err));
    uint64_t bytes = duct->counts[RUMOR_DUCT_WRITTEN] - written;
    double seconds = 2 * (rumor_now_seconds() - started_seconds); /* the peer copies them too */
    if (bytes >= LEAST_TIMED_BYTES && seconds > 0) {
        duct->bytes_per_second = fmax(duct->bytes_per_second * KEPT_SHARE, (double)bytes / seconds);
    }
    return RUMOR_OK;
}

static rumor_status pump_receives(rumor_duct *duct, rumor_error *err)
{
    uint64_t fill =
        duct->other.counters->counts[RUMOR_DUCT_WRITTEN] - duct->counts[RUMOR_DUCT_READ];
    RUMOR_TRY(check_fill(fill, &duct->other, err));
    return copy(duct, false, fill, err);
}

rumor_status rumor_duct_pump(rumor_duct *duct, rumor_error *err)
{
    RUMOR_TRY(duct->lines[true].first ? pump_sends(duct, err) : RUMOR_OK);
    return duct->lines[false].first ? pump_receives(duct, err) : RUMOR_OK;
}

/* Whether the peer's count is still `value`. */
static bool stays_at(rumor_duct *duct, rumor_duct_counter counter, uint64_t value)
{
    if (duct->other.counters->counts[counter] != value) {
        return false;
    }
    duct->own.counters->awaits[counter] = value + 1;
    return duct->other.counters->counts[counter] == value;
}

static bool sends_wait(rumor_duct *duct)
{
    uint64_t written = duct->counts[RUMOR_DUCT_WRITTEN];
    if (lacks_receive(duct)) {
        return stays_at(duct, RUMOR_DUCT_POSTED, duct->finished_sends);
    }
    return stays_at(duct, RUMOR_DUCT_READ, written - duct->own.ring_bytes);
}

bool rumor_duct_may_sleep(rumor_duct *duct)
{
    return !duct->must_wake_peer && (!duct->lines[true].first || sends_wait(duct)) &&
           (!duct->lines[false].first ||
            stays_at(duct, RUMOR_DUCT_WRITTEN, duct->counts[RUMOR_DUCT_READ]));
}
