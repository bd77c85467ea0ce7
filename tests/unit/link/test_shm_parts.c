/* Both ends of a duct, of a region and of a mailbox, in one process. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/macros.h"
#include "common/random.h"
#include "tests/unit/link/cluster.h"
#include "worker/transport/shm/mailbox.h"
#include "worker/transport/shm/region.h"

enum { RING_BYTES = RUMOR_LEAST_RING_BYTES, MANY_PEERS = 1000, TRANSFERS = 200 };

/* Arrays are by `is_send`. */
typedef struct {
    rumor_region regions[2];
    rumor_duct ducts[2];
} two_ends;

static void join_ends(two_ends *ends, bool sends_when_posted)
{
    for (size_t i = 0; i < 2; i++) {
        close(rumor_region_make(&ends->regions[i], MANY_PEERS));
        assert_int_equal(ends->regions[i].ring_bytes, RING_BYTES);
    }
    for (size_t i = 0; i < 2; i++) {
        ends->ducts[i] =
            (rumor_duct){.own = rumor_region_side(&ends->regions[i], RUMOR_STEP_QUEUE),
                         .other = rumor_region_side(&ends->regions[1 - i], RUMOR_STEP_QUEUE),
                         .sends_when_posted = sends_when_posted};
    }
}

static void part_ends(two_ends *ends)
{
    rumor_region_unmap(&ends->regions[0]);
    rumor_region_unmap(&ends->regions[1]);
}

static void make_transfers(rumor_operation operations[2][TRANSFERS], uint64_t *seed)
{
    static const size_t most_bytes[] = {2, 200, RING_BYTES / 4, 3 * (size_t)RING_BYTES};
    for (size_t i = 0; i < TRANSFERS; i++) {
        size_t most = most_bytes[rumor_random_next(seed) % RUMOR_COUNT(most_bytes)];
        size_t bytes = rumor_random_next(seed) % most;
        for (size_t is_send = 0; is_send < 2; is_send++) {
            uint8_t *data = calloc(bytes + (bytes == 0), 1);
            for (size_t k = 0; is_send && k < bytes; k++) {
                data[k] = (uint8_t)(i + k % 251);
            }
            operations[is_send][i] = (rumor_operation){.transfer = {0, is_send, true, data, bytes}};
        }
    }
}

/* An end that may sleep is left alone until its peer wakes it, or it starts a transfer. */
static void move_in_any_order(uint64_t seed, bool sends_when_posted)
{
    two_ends ends;
    join_ends(&ends, sends_when_posted);
    static rumor_operation operations[2][TRANSFERS];
    make_transfers(operations, &seed);
    size_t started[2] = {0};
    bool sleeps[2] = {false};
    while (!sleeps[0] || !sleeps[1] || started[0] < TRANSFERS || started[1] < TRANSFERS) {
        size_t end = rumor_random_next(&seed) % 2;
        rumor_duct *duct = &ends.ducts[end];
        if (started[end] < TRANSFERS && rumor_random_next(&seed) % 3 == 0) {
            rumor_duct_start(duct, &operations[end][started[end]++]);
            sleeps[end] = false;
        } else if (!sleeps[end]) {
            assert_int_equal(rumor_duct_pump(duct, NULL), RUMOR_OK);
            sleeps[1 - end] &= !duct->must_wake_peer;
            duct->must_wake_peer = false;
            sleeps[end] = rumor_duct_may_sleep(duct);
        }
        if (sends_when_posted && started[false] < TRANSFERS) {
            const rumor_operation *early = &operations[true][started[false]];
            assert_true(!early->done && early->moved_bytes == 0);
        }
    }
    for (size_t i = 0; i < TRANSFERS; i++) {
        const rumor_transfer *sent = &operations[true][i].transfer;
        assert_true(operations[true][i].done && operations[false][i].done);
        assert_true(memcmp(sent->data, operations[false][i].transfer.data, sent->bytes) == 0);
        free(sent->data);
        free(operations[false][i].transfer.data);
    }
    part_ends(&ends);
}

static void transfers_arrive_in_any_order_of_turns_and_no_wake_up_is_lost(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 6; seed++) {
        move_in_any_order(seed, seed % 2 == 1);
    }
}

static void a_count_that_cannot_be_is_refused(void **state)
{
    (void)state;
    static const uint64_t counts[] = {1, 72, RING_BYTES + 64, UINT64_C(1) << 63, UINT64_MAX};
    for (size_t i = 0; i < 2 * RUMOR_COUNT(counts); i++) {
        two_ends ends;
        join_ends(&ends, false);
        bool is_send = i % 2;
        uint8_t data[8] = {0};
        rumor_operation operation = {.transfer = {0, is_send, true, data, sizeof data}};
        rumor_duct *duct = &ends.ducts[is_send];
        rumor_duct_start(duct, &operation);
        assert_int_equal(rumor_duct_may_sleep(duct), !is_send);
        duct->other.counters->counts[is_send ? RUMOR_DUCT_READ : RUMOR_DUCT_WRITTEN] =
            counts[i / 2];
        rumor_error err;
        assert_false(rumor_duct_may_sleep(duct));
        assert_int_equal(rumor_duct_pump(duct, &err), RUMOR_IO);
        assert_mentions(err.message, "damaged");
        assert_false(operation.done);
        part_ends(&ends);
    }
}

static void a_region_cannot_shrink_and_no_other_file_passes_for_one(void **state)
{
    (void)state;
    rumor_region own;
    rumor_region other = {0};
    int fd = rumor_region_make(&own, 1);
    struct stat file;
    assert_int_equal(fstat(fd, &file), 0);
    assert_int_equal(ftruncate(fd, 0), -1);
    assert_true(rumor_region_map(&other, fd));
    rumor_region_unmap(&own);
    rumor_region_unmap(&other);
    close(fd);

    fd = memfd_create("unsealed, and then short", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    assert_int_equal(ftruncate(fd, file.st_size), 0);
    assert_false(rumor_region_map(&other, fd));
    assert_int_equal(ftruncate(fd, file.st_size - 1), 0);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), 0);
    assert_false(rumor_region_map(&other, fd));
    close(fd);
}

static ino_t inode_of(int fd)
{
    struct stat file;
    assert_int_equal(fstat(fd, &file), 0);
    return file.st_ino;
}

static void a_mailbox_takes_only_its_peers_parcel(void **state)
{
    (void)state;
    enum { OWN, PEER, OTHER, COUNT };
    rumor_mailbox_name names[COUNT];
    int mailboxes[COUNT];
    rumor_parcel parcels[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        mailboxes[i] = rumor_mailbox_open(&names[i]);
        parcels[i].memory = parcels[i].bell = memfd_create("a parcel", MFD_CLOEXEC);
    }
    /* It is full of another's parcels before the peers have begun. */
    assert_true(rumor_mailbox_send(mailboxes[OTHER], &names[OWN], parcels[OTHER]));
    while (rumor_mailbox_send(mailboxes[OTHER], &names[OWN], parcels[OTHER])) {
    }
    assert_true(rumor_mailbox_send(mailboxes[OWN], &names[PEER], parcels[OWN]));
    assert_true(rumor_mailbox_send(mailboxes[PEER], &names[OWN], parcels[PEER]));

    rumor_parcel taken;
    assert_true(rumor_mailbox_take(mailboxes[OWN], &names[PEER], &taken));
    assert_int_equal(inode_of(taken.memory), inode_of(parcels[PEER].memory));
    close(taken.memory);
    close(taken.bell);
    assert_false(rumor_mailbox_send(mailboxes[OTHER], &names[OWN], parcels[OTHER]));
    assert_false(rumor_mailbox_take(mailboxes[OWN], &names[PEER], &taken));
    assert_false(rumor_mailbox_take(mailboxes[OTHER], &names[OWN], &taken));
    for (size_t i = 0; i < COUNT; i++) {
        close(mailboxes[i]);
        close(parcels[i].memory);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(transfers_arrive_in_any_order_of_turns_and_no_wake_up_is_lost),
        cmocka_unit_test(a_count_that_cannot_be_is_refused),
        cmocka_unit_test(a_region_cannot_shrink_and_no_other_file_passes_for_one),
        cmocka_unit_test(a_mailbox_takes_only_its_peers_parcel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
