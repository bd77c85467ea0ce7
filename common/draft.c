#include "common/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/files.h"
#include "common/macros.h"

enum {
    WRITE_BYTES = 256 << 10,
    FLUSH_BYTES = 8 << 20,
    RESERVE_TRIES = 4,
    MOST_PAUSE_US = 100000,
};

static void note_progress(rumor_draft *draft)
{
    if (draft->pulse) {
        atomic_fetch_add(draft->pulse, 1);
    }
}

static bool is_unsupported(int cause)
{
    return cause == ENOSYS || cause == EOPNOTSUPP || cause == EINVAL;
}

static bool is_disk_fault(int cause)
{
    return cause == EIO || cause == ENOSPC || cause == EDQUOT || cause == EFBIG;
}

void rumor_draft_discard(rumor_draft *draft)
{
    if (draft->is_open) {
        draft->is_open = false;
        close(draft->file);
        unlink(draft->partial);
    }
}

static rumor_status give_up(rumor_draft *draft, rumor_error *err)
{
    rumor_status status = rumor_file_fail("write", draft->path, err);
    rumor_draft_discard(draft);
    return status;
}

static bool create(rumor_draft *draft)
{
    draft->file = open(draft->partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    draft->is_open = draft->file >= 0;
    draft->written = draft->flushed = 0;
    note_progress(draft);
    return draft->is_open;
}

static bool reserve(const rumor_draft *draft, size_t size)
{
    return size == 0 || fallocate(draft->file, FALLOC_FL_KEEP_SIZE, 0, (off_t)size) == 0 ||
           !is_disk_fault(errno);
}

/* Writers that each got a part of the last room all let go of it, and come back one by one. */
static rumor_status create_with_room(rumor_draft *draft, size_t size, uint64_t chance,
                                     rumor_error *err)
{
    for (int tries = 1; create(draft); tries++) {
        if (reserve(draft, size)) {
            return RUMOR_OK;
        }
        if (tries == RESERVE_TRIES) {
            break;
        }
        rumor_draft_discard(draft);
        usleep(chance % MOST_PAUSE_US);
        chance /= MOST_PAUSE_US;
    }
    return give_up(draft, err);
}

static rumor_status open_as(rumor_draft *draft, const char *path, size_t size, bool in_place,
                            rumor_error *err)
{
    rumor_draft_discard(draft);
    char copy[PATH_MAX];
    RUMOR_TRY(rumor_path_print(draft->path, err, "%s", path));
    RUMOR_TRY(rumor_path_print(copy, err, "%s", path));
    const char *folder = dirname(copy);
    RUMOR_TRY(rumor_folder_make(folder, err));
    /* Random, since workers on several machines may write to one shared folder. */
    uint64_t tag;
    if (getrandom(&tag, sizeof tag, 0) != sizeof tag) {
        return rumor_file_fail("name a file beside", path, err);
    }
    RUMOR_TRY(in_place
                  ? rumor_path_print(draft->partial, err, "%s", path)
                  : rumor_path_print(draft->partial, err, "%s/.partial-%016" PRIx64, folder, tag));
    return create_with_room(draft, size, tag, err);
}

rumor_status rumor_draft_open(rumor_draft *draft, const char *path, size_t size, rumor_error *err)
{
    rumor_draft_discard(draft);
    return open_as(draft, path, size, draft->cannot_rename && access(path, F_OK) != 0, err);
}

/* Unwritten pages count against a container's memory, and a long last sync looks like a dead disk.
 * An fsync would end the file on an object store. */
static bool flush_behind(rumor_draft *draft)
{
    if (draft->written - draft->flushed < FLUSH_BYTES) {
        return true;
    }
    draft->flushed = draft->written;
    return sync_file_range(draft->file, 0, (off_t)draft->written,
                           SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) == 0 ||
           !is_disk_fault(errno);
}

rumor_status rumor_draft_write(rumor_draft *draft, const void *bytes, size_t size, rumor_error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t written =
            write(draft->file, (const char *)bytes + done, RUMOR_MIN(size - done, WRITE_BYTES));
        if (written < 0 && errno == EINTR) {
            continue;
        }
        if (written < 0) {
            return give_up(draft, err);
        }
        done += (size_t)written;
        draft->written += (size_t)written;
        if (!flush_behind(draft)) {
            return give_up(draft, err);
        }
        note_progress(draft);
    }
    return RUMOR_OK;
}

/* Many file systems sync no folders. */
static rumor_status sync_folder_of(const char *path, rumor_error *err)
{
    char copy[PATH_MAX];
    RUMOR_TRY(rumor_path_print(copy, err, "%s", path));
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) {
        return RUMOR_OK;
    }
    rumor_status status = fsync(folder) != 0 && is_disk_fault(errno)
                              ? rumor_file_fail("sync the folder of", path, err)
                              : RUMOR_OK;
    close(folder);
    return status;
}

static rumor_status close_whole(rumor_draft *draft, rumor_error *err)
{
    if (fsync(draft->file) != 0 && !is_unsupported(errno)) {
        return give_up(draft, err);
    }
    draft->is_open = false;
    note_progress(draft);
    if (close(draft->file) != 0 && errno != EINTR) {
        rumor_status status = rumor_file_fail("write", draft->path, err);
        unlink(draft->partial);
        return status;
    }
    return RUMOR_OK;
}

static rumor_status write_block(void *draft, const void *bytes, size_t size, rumor_error *err)
{
    return rumor_draft_write(draft, bytes, size, err);
}

static rumor_status copy_bytes(const rumor_draft *like, const char *from, const char *to,
                               rumor_error *err)
{
    struct stat about;
    if (stat(from, &about) != 0) {
        return rumor_file_fail("read", from, err);
    }
    rumor_draft copy = {.pulse = like->pulse};
    RUMOR_TRY(open_as(&copy, to, (size_t)about.st_size, true, err));
    rumor_status status = rumor_file_scan(from, 0, (size_t)about.st_size, write_block, &copy, err);
    status = status == RUMOR_OK ? close_whole(&copy, err) : status;
    rumor_draft_discard(&copy);
    return status;
}

rumor_status rumor_draft_copy(rumor_draft *draft, const char *from, const char *to,
                              rumor_error *err)
{
    RUMOR_TRY(link(from, to) == 0 ? RUMOR_OK : copy_bytes(draft, from, to, err));
    return sync_folder_of(to, err);
}

rumor_status rumor_draft_move(rumor_draft *draft, const char *from, const char *to,
                              rumor_error *err)
{
    if (rename(from, to) != 0) {
        if (!is_unsupported(errno) && errno != EPERM && errno != EXDEV && errno != EEXIST) {
            return rumor_file_fail("write", to, err);
        }
        draft->cannot_rename = true;
        if (unlink(to) != 0 && errno != ENOENT) {
            return rumor_file_fail("replace", to, err);
        }
        RUMOR_TRY(copy_bytes(draft, from, to, err));
        unlink(from);
    }
    note_progress(draft);
    return sync_folder_of(to, err);
}

rumor_status rumor_draft_commit(rumor_draft *draft, rumor_error *err)
{
    RUMOR_TRY(close_whole(draft, err));
    if (strcmp(draft->partial, draft->path) == 0) {
        return sync_folder_of(draft->path, err);
    }
    rumor_status status = rumor_draft_move(draft, draft->partial, draft->path, err);
    if (status != RUMOR_OK) {
        unlink(draft->partial);
    }
    return status;
}
