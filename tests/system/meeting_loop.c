/* A loop that meets the others before joining, in each step and after the end, with little data and
 * with much, and checks all that it gets. Standard output gets each meeting's ranks.
 *
 *     meeting_loop [STEP]
 *
 * At STEP it dies within a large meeting: after all have come, and before its data has moved. */
#include <rumor.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/error.h"
#include "worker/backend/device.h"

enum { STEPS = 4, WEIGHTS = 64, SMALL_BYTES = 8, LARGE_BYTES = 2 << 20 };

static rumor_world *world;
static uint32_t own_rank;
static uint8_t data[LARGE_BYTES];

static void die(int number)
{
    (void)number;
    raise(SIGKILL);
}

static rumor_status gather(const void *given, size_t bytes, rumor_error *err)
{
    rumor_meeting meeting;
    rumor_meeting_init(&meeting);
    meeting.name = "gather";
    meeting.data = given;
    meeting.bytes = bytes;
    rumor_attendance *attendance = NULL;
    RUMOR_TRY(rumor_world_meet(world, &meeting, &attendance, err));
    rumor_status status = RUMOR_OK;
    for (uint32_t i = 0; i < attendance->count; i++) {
        const uint8_t *part = attendance->parts[i];
        if (part[0] != attendance->ranks[i] + 1 || memcmp(part, part + 1, bytes - 1) != 0) {
            status = rumor_fail(err, RUMOR_INTERNAL, "wrong data of rank %u", attendance->ranks[i]);
        }
        printf("%u", attendance->ranks[i]);
    }
    printf(" ");
    rumor_attendance_destroy(attendance);
    return status;
}

static rumor_status meet_twice(bool dies, rumor_error *err)
{
    memset(data, (int)own_rank + 1, sizeof data);
    RUMOR_TRY(gather(data, SMALL_BYTES, err));
    if (!dies) {
        return gather(data, LARGE_BYTES, err);
    }
    signal(SIGSEGV, die);
    return gather(mmap(NULL, LARGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
                  LARGE_BYTES, err);
}

static rumor_status train(rumor_worker *worker, rumor_optimizer *optimizer, long fatal_step,
                          rumor_error *err)
{
    RUMOR_TRY(meet_twice(false, err));
    RUMOR_TRY(rumor_worker_join(worker, optimizer, NULL, NULL, err));
    for (uint32_t step = 0;;) {
        RUMOR_TRY(rumor_worker_next(worker, NULL, &step, err));
        if (step >= STEPS) {
            return rumor_worker_finish(worker, NULL, err);
        }
        RUMOR_TRY(meet_twice(step == fatal_step, err));
        RUMOR_TRY(rumor_worker_step(worker, NULL, err));
    }
}

static rumor_status run(rumor_worker *worker, long fatal_step, rumor_error *err)
{
    rumor_worker_info info = {.size = sizeof info};
    rumor_worker_get_info(worker, &info);
    own_rank = info.rank;
    rumor_device device;
    RUMOR_TRY(rumor_device_open(rumor_worker_device(worker), &device, err));
    const uint64_t shape[] = {WEIGHTS};
    rumor_tensor tensor = {.size = sizeof tensor, .name = "weight", .shape = shape, .dims = 1};
    RUMOR_TRY(device.ops->allocate(&device, WEIGHTS * sizeof(float), &tensor.data, err));
    rumor_optimizer_options options = {.size = sizeof options,
                                       .tensors = &tensor,
                                       .tensor_count = 1,
                                       .description = "{\"kind\": \"sgd\", \"lr\": 0.1}",
                                       .device = device.name};
    rumor_optimizer *optimizer = NULL;
    RUMOR_TRY(rumor_optimizer_create(&options, &optimizer, err));
    RUMOR_TRY(rumor_world_open(worker, &world, err));
    RUMOR_TRY(train(worker, optimizer, fatal_step, err));
    rumor_worker_close(worker);
    rumor_optimizer_destroy(optimizer);
    device.ops->release(&device, tensor.data);
    RUMOR_TRY(meet_twice(false, err));
    rumor_world_close(world);
    return RUMOR_OK;
}

int main(int argc, char **argv)
{
    rumor_error err;
    rumor_worker *worker = NULL;
    if (rumor_worker_open(NULL, &worker, &err) != RUMOR_OK ||
        run(worker, argc > 1 ? strtol(argv[1], NULL, 10) : -1, &err) != RUMOR_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    return 0;
}
