#include "worker/state/spool.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "common/macros.h"
#include "worker/state/pages.h"

enum { MOST_IN_MEMORY = 4 << 20 };

rumor_status rumor_spool_open(rumor_spool *spool, size_t size, rumor_error *err)
{
    char *mapping = size > MOST_IN_MEMORY ? rumor_pages_on_disk(size) : NULL;
    *spool = (rumor_spool){
        .size = size, .bytes = mapping ? mapping : malloc(size + 1), .is_on_disk = mapping != NULL};
    return spool->bytes ? RUMOR_OK : rumor_fail_memory(err, "the program's own state");
}

void rumor_spool_close(rumor_spool *spool)
{
    if (spool->is_on_disk) {
        munmap(spool->bytes, spool->size);
    } else {
        free(spool->bytes);
    }
    *spool = (rumor_spool){0};
}

/* After `count` bytes up to `end` have been used. */
static void let_go(const rumor_spool *self, size_t end, size_t count)
{
    if (self->is_on_disk && end / MOST_IN_MEMORY != (end - count) / MOST_IN_MEMORY) {
        rumor_pages_let_go(self->bytes, end);
    }
}

rumor_status rumor_spool_append(rumor_spool *spool, const void *bytes, size_t count,
                                rumor_error *err)
{
    if (count > spool->size - spool->filled) {
        return rumor_fail(err, RUMOR_INVALID, "more of the program's own state came than was due");
    }
    /* What a hook gives may be a mapped file too. */
    bool is_mapped = count > MOST_IN_MEMORY && rumor_pages_come_back(bytes, count);
    for (size_t done = 0; done < count;) {
        size_t some = RUMOR_MIN(count - done, (size_t)MOST_IN_MEMORY);
        memcpy(spool->bytes + spool->filled, (const char *)bytes + done, some);
        done += some;
        spool->filled += some;
        let_go(spool, spool->filled, some);
        if (is_mapped) {
            rumor_pages_let_go(bytes, done);
        }
    }
    return RUMOR_OK;
}

void rumor_spool_read(const rumor_spool *spool, size_t offset, void *to, size_t count)
{
    memcpy(to, spool->bytes + offset, count);
    let_go(spool, offset + count, count);
}

const char *rumor_spool_view(rumor_spool *spool)
{
    /* Its reader may then let the pages go. */
    if (spool->is_on_disk) {
        (void)mprotect(spool->bytes, spool->size, PROT_READ);
    }
    return spool->bytes;
}
