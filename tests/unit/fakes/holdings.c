#include "tests/unit/fakes/holdings.h"

#include <fcntl.h>
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "common/random.h"
#include "proto/json.h"
#include "tests/unit/fakes/wraps.h"

WRAPS(malloc);
WRAPS(calloc);
WRAPS(realloc);
WRAPS(reallocarray);
WRAPS(posix_memalign);
WRAPS(strdup);
WRAPS(asprintf);
WRAPS(rumor_json_print);
WRAPS(free);
WRAPS(XXH3_createState);
WRAPS(XXH3_freeState);
WRAPS(open);
WRAPS(close);
WRAPS(mmap);
WRAPS(munmap);

/* A slot of a process's hash table, which is empty without `release`. */
struct fake_holding {
    void *thing;
    void (*release)(void *thing, size_t size);
    size_t size;
};

enum { FIRST_SLOTS = 256 };

static unsigned outside_depth;

void fake_step_outside(void)
{
    outside_depth++;
}

void fake_step_inside(void)
{
    outside_depth--;
}

bool fake_is_outside(void)
{
    return outside_depth > 0;
}

void fake_holdings_reset(void)
{
    outside_depth = 0;
    json_set_alloc_funcs(__wrap_malloc, __wrap_free);
}

/* Its slot, or else the empty one that it would take. */
static size_t find(const fake_process *process, const struct fake_holding *wanted)
{
    uint64_t key = (uintptr_t)wanted->thing;
    for (size_t i = rumor_random_next(&key);; i++) {
        const struct fake_holding *slot = &process->holdings[i & (process->holding_room - 1)];
        if (!slot->release || (slot->thing == wanted->thing && slot->release == wanted->release)) {
            return (size_t)(slot - process->holdings);
        }
    }
}

static void grow(fake_process *process)
{
    struct fake_holding *old = process->holdings;
    size_t old_room = process->holding_room;
    process->holding_room = old_room ? 2 * old_room : FIRST_SLOTS;
    process->holdings = __real_calloc(process->holding_room, sizeof *old);
    for (size_t i = 0; i < old_room; i++) {
        if (old[i].release) {
            process->holdings[find(process, &old[i])] = old[i];
        }
    }
    __real_free(old);
}

void fake_hold(void *thing, void (*release)(void *thing, size_t size), size_t size)
{
    fake_process *self = fake_self();
    if (!self || outside_depth > 0) {
        return;
    }
    if (4 * self->holding_count++ >= self->holding_room) {
        grow(self);
    }
    struct fake_holding holding = {thing, release, size};
    self->holdings[find(self, &holding)] = holding;
}

void fake_let_go(void *thing, void (*release)(void *thing, size_t size))
{
    fake_process *self = fake_self();
    if (!self || !self->holdings) {
        return;
    }
    struct fake_holding *slots = self->holdings;
    size_t mask = self->holding_room - 1;
    size_t i = find(self, &(struct fake_holding){thing, release, 0});
    if (!slots[i].release) {
        return;
    }
    slots[i].release = NULL;
    self->holding_count--;
    /* Those behind it may have been pushed there by it. */
    for (i = (i + 1) & mask; slots[i].release; i = (i + 1) & mask) {
        struct fake_holding moved = slots[i];
        slots[i].release = NULL;
        slots[find(self, &moved)] = moved;
    }
}

static void release_memory(void *memory, size_t size)
{
    (void)size;
    __real_free(memory);
}

size_t fake_holdings_release(fake_process *process)
{
    size_t count = process->holding_count;
    for (int is_memory = 0; is_memory < 2; is_memory++) {
        for (size_t i = 0; i < process->holding_room; i++) {
            const struct fake_holding *holding = &process->holdings[i];
            if (holding->release && (holding->release == release_memory) == is_memory) {
                holding->release(holding->thing, holding->size);
            }
        }
    }
    __real_free(process->holdings);
    process->holdings = NULL;
    process->holding_count = process->holding_room = 0;
    return count;
}

static void *held(void *memory)
{
    if (memory) {
        fake_hold(memory, release_memory, 0);
    }
    return memory;
}

static void *given_up(void *memory)
{
    if (memory) {
        fake_let_go(memory, release_memory);
    }
    return memory;
}

void *__wrap_malloc(size_t size)
{
    return held(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size)
{
    return held(__real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size)
{
    return held(__real_realloc(given_up(memory), size));
}

void *__wrap_reallocarray(void *memory, size_t count, size_t size)
{
    return held(__real_reallocarray(given_up(memory), count, size));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size)
{
    int failure = __real_posix_memalign(memory, alignment, size);
    held(failure ? NULL : *memory);
    return failure;
}

char *__wrap_strdup(const char *text)
{
    return held(__real_strdup(text));
}

__attribute__((format(printf, 2, 3))) int __wrap_asprintf(char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(text, format, arguments);
    va_end(arguments);
    held(length < 0 ? NULL : *text);
    return length;
}

/* Its text is allocated inside the C library. */
char *__wrap_rumor_json_print(const void *message, bool indented)
{
    return held(given_up(__real_rumor_json_print(message, indented)));
}

void __wrap_free(void *memory)
{
    __real_free(given_up(memory));
}

static void release_hash(void *state, size_t size)
{
    (void)size;
    __real_XXH3_freeState(state);
}

XXH3_state_t *__wrap_XXH3_createState(void)
{
    XXH3_state_t *state = __real_XXH3_createState();
    fake_hold(state, release_hash, 0);
    return state;
}

XXH_errorcode __wrap_XXH3_freeState(XXH3_state_t *state)
{
    fake_let_go(state, release_hash);
    return __real_XXH3_freeState(state);
}

static void release_file(void *file, size_t size)
{
    (void)size;
    __real_close((int)(intptr_t)file);
}

int __wrap_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    int file = __real_open(path, flags, flags & O_CREAT ? va_arg(arguments, mode_t) : 0);
    va_end(arguments);
    if (file >= 0) {
        fake_hold((void *)(intptr_t)file, release_file, 0);
    }
    return file;
}

int __wrap_close(int file)
{
    fake_let_go((void *)(intptr_t)file, release_file);
    return __real_close(file);
}

static void release_mapping(void *mapping, size_t size)
{
    __real_munmap(mapping, size);
}

void *__wrap_mmap(void *wish, size_t size, int protection, int flags, int file, off_t offset)
{
    void *mapping = __real_mmap(wish, size, protection, flags, file, offset);
    if (mapping != MAP_FAILED) {
        fake_hold(mapping, release_mapping, size);
    }
    return mapping;
}

int __wrap_munmap(void *mapping, size_t size)
{
    fake_let_go(mapping, release_mapping);
    return __real_munmap(mapping, size);
}
