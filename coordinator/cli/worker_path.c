#include "coordinator/cli/worker_path.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

rumor_status rumor_worker_path(rumor_arena *arena, char **path, rumor_error *err)
{
    char self[PATH_MAX];
    if (!realpath("/proc/self/exe", self)) {
        return rumor_fail(err, RUMOR_IO, "cannot find this program's folder: %s", strerror(errno));
    }
    *path = rumor_arena_printf(arena, "%s/rumor-worker", dirname(self));
    return *path ? RUMOR_OK : rumor_fail_memory(err, "a path");
}
