#include "worker/state/spool.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/macros.h"
#include "worker/state/pages.h"

enum { MOST_IN_MEMORY = 8 << 20 };

rumor_status rumor_spool_open(rumor_spool *spool, size_t size, rumor_error *err)
{
    *spool = (rumor_spool){.size = size, .file = size > MOST_IN_MEMORY ? tmpfile() : NULL};
    if (spool->file) {
        return RUMOR_OK;
    }
    spool->memory = malloc(size + 1);
    return spool->memory ? RUMOR_OK : rumor_fail_memory(err, "the program's own state");
}

void rumor_spool_close(rumor_spool *spool)
{
    if (!spool->file) {
        free(spool->memory);
    } else {
        if (spool->memory) {
            munmap(spool->memory, spool->size);
        }
        (void)fclose(spool->file);
    }
    *spool = (rumor_spool){0};
}

static rumor_status fail(rumor_error *err)
{
    return rumor_fail(err, RUMOR_IO, "cannot keep the program's own state in a file of %s: %s",
                      P_tmpdir, strerror(errno));
}

/* What it writes may be a mapped file itself, which is then not kept in memory. */
static bool write_file(FILE *file, const char *bytes, size_t count)
{
    bool lets_go = count > MOST_IN_MEMORY && rumor_pages_come_back(bytes, count);
    for (size_t done = 0; done < count;) {
        size_t some = RUMOR_MIN(count - done, (size_t)MOST_IN_MEMORY);
        if (fwrite(bytes + done, 1, some, file) != some) {
            return false;
        }
        done += some;
        if (lets_go) {
            rumor_pages_let_go(bytes, done);
        }
    }
    return fflush(file) == 0;
}

rumor_status rumor_spool_append(rumor_spool *spool, const void *bytes, size_t count,
                                rumor_error *err)
{
    if (count > spool->size - spool->filled) {
        return rumor_fail(err, RUMOR_INTERNAL, "more of the program's own state came than was due");
    }
    if (count == 0) {
        return RUMOR_OK;
    }
    if (!spool->file) {
        memcpy(spool->memory + spool->filled, bytes, count);
    } else if (!write_file(spool->file, bytes, count)) {
        return fail(err);
    }
    spool->filled += count;
    return RUMOR_OK;
}

rumor_status rumor_spool_read(const rumor_spool *spool, size_t offset, void *to, size_t count,
                              rumor_error *err)
{
    if (!spool->file) {
        memcpy(to, spool->memory + offset, count);
        return RUMOR_OK;
    }
    return pread(fileno(spool->file), to, count, (off_t)offset) == (ssize_t)count ? RUMOR_OK
                                                                                  : fail(err);
}

rumor_status rumor_spool_view(rumor_spool *spool, const char **bytes, rumor_error *err)
{
    if (!spool->memory) {
        void *mapping = mmap(NULL, spool->size, PROT_READ, MAP_PRIVATE, fileno(spool->file), 0);
        if (mapping == MAP_FAILED) {
            return fail(err);
        }
        spool->memory = mapping;
    }
    *bytes = spool->memory;
    return RUMOR_OK;
}
