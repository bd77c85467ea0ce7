#include "worker/state/reading.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/state/outline.h"

enum { BLOCK_BYTES = 256 << 10 };

typedef struct {
    char folder[PATH_MAX];
    const char *pattern;
    rumor_arena arena;
    rumor_listing found;
} listing;

static rumor_status list(rumor_destination *destination, void *argument, rumor_error *err)
{
    (void)destination;
    listing *task = argument;
    return rumor_folder_list(task->folder, task->pattern, &task->arena, &task->found, err);
}

static rumor_status copy_listing(const rumor_listing *from, rumor_arena *arena, rumor_listing *to,
                                 rumor_error *err)
{
    const char **paths = RUMOR_NEW(arena, const char *, from->count);
    bool is_copied = paths != NULL;
    for (size_t i = 0; is_copied && i < from->count; i++) {
        is_copied = (paths[i] = rumor_arena_strdup(arena, from->paths[i])) != NULL;
    }
    *to = (rumor_listing){paths, is_copied ? from->count : 0};
    return is_copied ? RUMOR_OK : rumor_fail_memory(err, "a list of files");
}

rumor_status rumor_reading_list(rumor_destination *destination, const char *folder,
                                const char *pattern, rumor_arena *arena, rumor_listing *out,
                                rumor_error *err)
{
    *out = (rumor_listing){0};
    listing task = {.pattern = pattern};
    RUMOR_TRY(rumor_path_print(task.folder, err, "%s", folder));
    rumor_status status = rumor_destination_run(destination, list, &task, sizeof task, err);
    status = status == RUMOR_OK ? copy_listing(&task.found, arena, out, err) : status;
    rumor_arena_free(&task.arena);
    return status;
}

typedef struct {
    char path[PATH_MAX];
    int file;
    size_t offset;
    size_t size;
} file_part;

static rumor_status open_file(rumor_destination *destination, void *argument, rumor_error *err)
{
    (void)destination;
    file_part *task = argument;
    task->file = open(task->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return task->file >= 0 ? RUMOR_OK : rumor_file_fail("open", task->path, err);
}

rumor_status rumor_reading_open(rumor_destination *destination, const char *path,
                                rumor_reading *reading, rumor_error *err)
{
    *reading = (rumor_reading){0};
    file_part task = {0};
    RUMOR_TRY(rumor_path_print(task.path, err, "%s", path));
    RUMOR_TRY(rumor_destination_run(destination, open_file, &task, sizeof task, err));
    *reading = (rumor_reading){destination, path, task.file};
    return RUMOR_OK;
}

void rumor_reading_close(rumor_reading *reading)
{
    /* A read that is stuck keeps both. */
    if (reading->destination && rumor_destination_drop_chunk(reading->destination)) {
        close(reading->file);
    }
    *reading = (rumor_reading){0};
}

static rumor_status read_part(rumor_destination *destination, void *argument, rumor_error *err)
{
    const file_part *task = argument;
    if (!destination->chunk && !(destination->chunk = malloc(RUMOR_CHUNK_BYTES))) {
        return rumor_fail_memory(err, "room to read a file");
    }
    for (size_t done = 0; done < task->size;) {
        ssize_t got =
            pread(task->file, destination->chunk + done, RUMOR_MIN(task->size - done, BLOCK_BYTES),
                  (off_t)(task->offset + done));
        if (got == 0) {
            return rumor_fail(err, RUMOR_IO, "%s was cut short while it was read", task->path);
        }
        if (got < 0 && errno != EINTR) {
            return rumor_file_fail("read", task->path, err);
        }
        done += (size_t)RUMOR_MAX(got, 0);
        atomic_fetch_add(destination->draft.pulse, 1);
    }
    return RUMOR_OK;
}

rumor_status rumor_reading_fetch(const rumor_reading *reading, size_t offset, size_t size,
                                 const void **bytes, rumor_error *err)
{
    file_part task = {.file = reading->file, .offset = offset, .size = size};
    RUMOR_TRY(rumor_path_print(task.path, err, "%s", reading->path));
    RUMOR_TRY(rumor_destination_run(reading->destination, read_part, &task, sizeof task, err));
    *bytes = reading->destination->chunk;
    return RUMOR_OK;
}

rumor_status rumor_reading_compare(const rumor_reading *reading, const void *bytes, size_t size,
                                   bool *is_equal, rumor_error *err)
{
    *is_equal = true;
    for (size_t done = 0; *is_equal && done < size; done += RUMOR_CHUNK_BYTES) {
        size_t some = RUMOR_MIN(size - done, RUMOR_CHUNK_BYTES);
        const void *found = NULL;
        RUMOR_TRY(rumor_reading_fetch(reading, done, some, &found, err));
        *is_equal = memcmp(found, (const char *)bytes + done, some) == 0;
    }
    return RUMOR_OK;
}

rumor_status rumor_reading_map(const rumor_reading *reading, size_t offset, size_t size,
                               rumor_mapping *mapping, rumor_error *err)
{
    *mapping = (rumor_mapping){.bytes = ""};
    if (size == 0) {
        return RUMOR_OK;
    }
    size_t before = offset % (size_t)sysconf(_SC_PAGESIZE);
    char *start =
        mmap(NULL, before + size, PROT_READ, MAP_PRIVATE, reading->file, (off_t)(offset - before));
    if (start == MAP_FAILED) {
        return rumor_file_fail("map", reading->path, err);
    }
    *mapping = (rumor_mapping){start + before, start, before + size};
    return RUMOR_OK;
}

void rumor_mapping_close(rumor_mapping *mapping)
{
    if (mapping->start) {
        munmap(mapping->start, mapping->length);
    }
    *mapping = (rumor_mapping){0};
}
