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

#include "tests/unit/fakes/wraps.h"

WRAPS(malloc);
WRAPS(calloc);
WRAPS(realloc);
WRAPS(reallocarray);
WRAPS(posix_memalign);
WRAPS(strdup);
WRAPS(asprintf);
WRAPS(free);
WRAPS(XXH3_createState);
WRAPS(XXH3_freeState);
WRAPS(open);
WRAPS(close);
WRAPS(mmap);
WRAPS(munmap);

struct fake_holding {
    void *thing;
    void (*release)(void *thing, size_t size);
    size_t size;
};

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

void fake_hold(void *thing, void (*release)(void *thing, size_t size), size_t size)
{
    fake_process *self = fake_self();
    if (!self || outside_depth > 0) {
        return;
    }
    if (self->holding_count == self->holding_room) {
        self->holding_room = 2 * self->holding_room + 64;
        self->holdings =
            __real_reallocarray(self->holdings, self->holding_room, sizeof *self->holdings);
    }
    self->holdings[self->holding_count++] = (struct fake_holding){thing, release, size};
}

/* Most things go soon after they came, so the search starts from the newest. */
void fake_let_go(void *thing, void (*release)(void *thing, size_t size))
{
    fake_process *self = fake_self();
    for (size_t i = self ? self->holding_count : 0; i-- > 0;) {
        if (self->holdings[i].thing == thing && self->holdings[i].release == release) {
            self->holdings[i] = self->holdings[--self->holding_count];
            return;
        }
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
        for (size_t i = 0; i < count; i++) {
            const struct fake_holding *holding = &process->holdings[i];
            if ((holding->release == release_memory) == is_memory) {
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
