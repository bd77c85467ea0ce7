/* Whatever a peer writes to its side of a duct, while this end sends and receives. */
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "worker/transport/shm/duct.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The input starts with each transfer's size. Then each turn sets one of the peer's words. */
enum { TRANSFERS = 4, RING_BYTES = RUMOR_LEAST_RING_BYTES, SIZE_UNIT = 997 };

typedef struct {
    uint16_t place; /* a count, or else a line of the ring */
    uint16_t is_in_lines;
    int32_t value;
} turn;

static void apply(const rumor_duct_side *peer, turn change)
{
    uint64_t value = (uint64_t)change.value * (change.is_in_lines ? 64 : 1);
    if (change.place < RUMOR_DUCT_COUNTERS) {
        peer->counters->counts[change.place] = value;
    } else {
        size_t at = (size_t)(change.place - RUMOR_DUCT_COUNTERS) * 64 % RING_BYTES;
        memcpy(peer->ring + at, &value, sizeof value);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < TRANSFERS) {
        return 0;
    }
    rumor_duct_counters counters[2] = {0};
    rumor_duct duct = {.own = {&counters[0], calloc(RING_BYTES, 1), RING_BYTES},
                       .other = {&counters[1], calloc(RING_BYTES, 1), RING_BYTES},
                       .sends_when_posted = data[0] % 2};
    rumor_operation operations[TRANSFERS];
    for (size_t i = 0; i < TRANSFERS; i++) {
        size_t bytes = (size_t)data[i] * SIZE_UNIT;
        operations[i] =
            (rumor_operation){.transfer = {0, i % 2, true, calloc(RUMOR_MAX(bytes, 1), 1), bytes}};
        rumor_duct_start(&duct, &operations[i]);
    }
    rumor_status status = RUMOR_OK;
    for (size_t at = TRANSFERS; status == RUMOR_OK && at + sizeof(turn) <= size;
         at += sizeof(turn)) {
        turn change;
        memcpy(&change, data + at, sizeof change);
        apply(&duct.other, change);
        status = rumor_duct_pump(&duct, NULL);
    }
    for (size_t i = 0; i < TRANSFERS; i++) {
        if (operations[i].done && operations[i].moved_bytes != operations[i].transfer.bytes) {
            abort();
        }
        free(operations[i].transfer.data);
    }
    free(duct.own.ring);
    free(duct.other.ring);
    return 0;
}
