/* The contract of worker/backend/device.h, on every backend. */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "common/macros.h"
#include "tests/unit/link/traffic.h"
#include "worker/backend/fingerprint.h"

static void memory_comes_zeroed_and_aligned(member *self)
{
    static const size_t sizes[] = {0, 1, 255, 4096, (5 << 20) + 3};
    static char found[6 << 20];
    static const char zeros[sizeof found];
    /* Twice, so that the second gets memory that the first has written to. */
    for (size_t i = 0; i < 2 * RUMOR_COUNT(sizes); i++) {
        size_t bytes = sizes[i / 2];
        void *memory = device_allocate(self, bytes);
        assert_non_null(memory);
        assert_int_equal((uintptr_t)memory % 256, 0);
        device_copy(self, found, memory, bytes);
        assert_int_equal(memcmp(found, zeros, bytes), 0);
        pattern_write(self, memory, bytes, i);
        device_release(self, memory);
    }
    device_release(self, NULL);
}

static void no_bytes_need_no_address(member *self)
{
    device_copy(self, NULL, NULL, 0);
    MUST(self->device.ops->zero(&self->device, NULL, 0, NULL, &self->err));
}

static void too_much_memory_is_an_error_that_passes(member *self)
{
    void *memory = &memory;
    rumor_device *device = &self->device;
    assert_int_equal(device->ops->allocate(device, (size_t)1 << 63, &memory, &self->err),
                     RUMOR_NO_MEMORY);
    assert_null(memory);
    assert_mentions(self->err.message, "9223372036854775808 bytes");

    float *sum = device_allocate(self, 2 * sizeof *sum);
    MUST(device->ops->add(device, sum, sum + 1, 1, NULL, &self->err));
    device_release(self, sum);
}

static void a_stream_runs_its_work_in_order(member *self)
{
    enum { BYTES = 100003 };
    rumor_device *device = &self->device;
    void *stream = NULL;
    void *event = NULL;
    char *first = device_allocate(self, BYTES);
    char *second = device_allocate(self, BYTES);
    pattern_write(self, first, BYTES, 1);
    MUST(device->ops->create_stream(device, &stream, &self->err));
    MUST(device->ops->create_event(device, &event, &self->err));
    MUST(device->ops->copy(device, second, first, BYTES, stream, &self->err));
    MUST(device->ops->zero(device, first + 7, BYTES - 7, stream, &self->err));
    MUST(device->ops->record_event(device, event, stream, &self->err));
    for (bool done = false; !done;) {
        MUST(device->ops->query_event(device, event, &done, &self->err));
    }
    void *pinned = NULL;
    MUST(device->ops->allocate_pinned(device, 1, &pinned, &self->err));
    *(char *)pinned = 1;
    MUST(device->ops->copy(device, pinned, first + 7, 1, stream, &self->err));
    MUST(device->ops->record_event(device, event, stream, &self->err));
    MUST(device->ops->wait_event(device, event, &self->err));
    assert_int_equal(*(char *)pinned, 0);
    device->ops->release_pinned(device, pinned);

    pattern_check(self, second, BYTES, 1);
    pattern_check(self, first, 7, 1);
    char ends[2] = {1, 1};
    device_copy(self, &ends[0], first + 7, 1);
    device_copy(self, &ends[1], first + BYTES - 1, 1);
    assert_true(ends[0] == 0 && ends[1] == 0);
    device->ops->destroy_event(device, event);
    device->ops->destroy_stream(device, stream);
    device_release(self, first);
    device_release(self, second);
}

static void add_touches_exactly_its_slice(member *self)
{
    enum { ROOM = 4200 };
    static const size_t counts[] = {0, 1, 15, 16, 17, 1023, 1024, 1025, 4099};
    static float values[ROOM];
    static float found[ROOM];
    for (size_t i = 0; i < ROOM; i++) {
        values[i] = (float)i + 0.25F;
    }
    float *to = device_allocate(self, sizeof values);
    float *from = device_allocate(self, sizeof values);
    device_copy(self, from, values, sizeof values);
    for (size_t c = 0; c < RUMOR_COUNT(counts); c++) {
        device_copy(self, to, values, sizeof values);
        MUST(self->device.ops->add(&self->device, to + 1, from + 3, counts[c], NULL, &self->err));
        device_copy(self, found, to, sizeof found);
        for (size_t i = 0; i < ROOM; i++) {
            bool inside = i >= 1 && i <= counts[c];
            assert_true(found[i] == (inside ? values[i] + values[i + 2] : values[i]));
        }
    }
    device_release(self, to);
    device_release(self, from);
}

static void a_wrong_name_is_refused(member *self)
{
    static const char *const names[] = {"", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:1x", "cuda0"};
    rumor_device device;
    for (size_t i = 0; i < RUMOR_COUNT(names); i++) {
        assert_int_equal(rumor_device_open(names[i], &device, &self->err), RUMOR_INVALID);
        assert_mentions(self->err.message, "use cpu, cuda or cuda:N");
    }
    if (self->device.is_host) {
        setenv("RUMOR_CUDA_LIBRARY", "./no-such-library.so", 1);
    }
    assert_int_equal(rumor_device_open("cuda:999", &device, &self->err), RUMOR_DEVICE);
    assert_mentions(self->err.message, "cannot use cuda:999");
    assert_mentions(self->err.message, self->device.is_host ? "no-such-library.so" : "last GPU");
}

static void a_gpu_has_a_uuid_and_the_cpu_none(member *self)
{
    assert_int_equal(strlen(self->device.uuid), self->device.is_host ? 0 : 40);
    rumor_device again;
    must(self, rumor_device_open(self->device.name, &again, &self->err), "open");
    assert_string_equal(again.uuid, self->device.uuid);

    rumor_gpu_facts gpu = {.uuid = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 0x80, 0xFF}};
    rumor_gpu_uuid_text(&gpu, again.uuid);
    assert_string_equal(again.uuid, "GPU-00010203-0405-0607-0809-0a0b0c0d80ff");
}

static void threads_are_shared_among_local_workers(member *self)
{
    (void)self;
    cpu_set_t allowed;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    uint32_t cores = (uint32_t)CPU_COUNT(&allowed);
    unsetenv("RUMOR_THREADS");
    unsetenv("RUMOR_LOCAL_WORKERS");
    assert_int_equal(rumor_thread_share(0), cores);
    assert_int_equal(rumor_thread_share(cores), 1);
    assert_int_equal(rumor_thread_share(cores + 1), 1);
    setenv("RUMOR_LOCAL_WORKERS", "1", 1);
    assert_int_equal(rumor_thread_share(cores), cores);
    setenv("RUMOR_THREADS", "77", 1);
    assert_int_equal(rumor_thread_share(cores), 77);
}

static rumor_fingerprint print_of(member *self, const rumor_specimen *specimens, size_t count)
{
    rumor_fingerprint print;
    rumor_fingerprint *on_device = device_allocate(self, sizeof print);
    pattern_write(self, on_device, sizeof print, count + (uintptr_t)on_device);
    MUST(rumor_fingerprint_take(&self->device, specimens, count, on_device, NULL, &self->err));
    device_copy(self, &print, on_device, sizeof print);
    device_release(self, on_device);
    return print;
}

static bool has_print(member *self, const rumor_specimen *specimens, size_t count,
                      const rumor_fingerprint *print)
{
    rumor_fingerprint now = print_of(self, specimens, count);
    return memcmp(&now, print, sizeof now) == 0;
}

static void flip_bit(member *self, char *at)
{
    char byte = 0;
    device_copy(self, &byte, at, 1);
    byte ^= 1;
    device_copy(self, at, &byte, 1);
}

static void a_fingerprint_shows_any_change_of_its_own_bytes(member *self)
{
    /* More specimens than one launch takes, at every even alignment, and with gaps between. */
    enum { COUNT = 131, SMALL = 22, STRIDE = 26, LARGE = 300006, BYTES = COUNT * STRIDE + LARGE };
    char *memory = device_allocate(self, BYTES);
    pattern_write(self, memory, BYTES, 3);
    rumor_specimen specimens[COUNT + 1] = {{memory, LARGE, 0}};
    for (size_t i = 0; i < COUNT; i++) {
        specimens[i + 1] = (rumor_specimen){memory + LARGE + i * STRIDE, SMALL, i + 1};
    }
    rumor_fingerprint print = print_of(self, specimens, COUNT + 1);
    static const size_t places[] = {0,     LARGE / 2,         LARGE - 7,     LARGE - 1,
                                    LARGE, LARGE + SMALL - 1, LARGE + SMALL, BYTES - STRIDE};
    for (size_t i = 0; i < RUMOR_COUNT(places); i++) {
        flip_bit(self, memory + places[i]);
        assert_int_equal(has_print(self, specimens, COUNT + 1, &print), places[i] == LARGE + SMALL);
        flip_bit(self, memory + places[i]);
    }
    assert_false(has_print(self, specimens, COUNT, &print));
    specimens[5].label = COUNT + 1;
    assert_false(has_print(self, specimens, COUNT + 1, &print));
    device_release(self, memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_RANKS(memory_comes_zeroed_and_aligned, 1),
        ON_RANKS(no_bytes_need_no_address, 1),
        ON_RANKS(too_much_memory_is_an_error_that_passes, 1),
        ON_RANKS(a_stream_runs_its_work_in_order, 1),
        ON_RANKS(add_touches_exactly_its_slice, 1),
        ON_RANKS(a_fingerprint_shows_any_change_of_its_own_bytes, 1),
        ON_RANKS(a_wrong_name_is_refused, 1),
        ON_RANKS(a_gpu_has_a_uuid_and_the_cpu_none, 1),
        ON_RANKS(threads_are_shared_among_local_workers, 1),
    };
    return cluster_run_contract(getenv("RUMOR_TEST_DEVICE"), tests, RUMOR_COUNT(tests));
}
