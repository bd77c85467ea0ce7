/* The simulated job's output: real files, in memory where the machine allows, on a slow disk. */
#include <errno.h>
#include <glob.h>
#include <stdio.h>
#include <unistd.h>

#include "common/files.h"
#include "tests/unit/fakes/wraps.h"
#include "tests/unit/folders.h"
#include "tests/unit/sim/sim.h"

WRAPS(fsync);
WRAPS(fopen);

/* How much memory the real machine has left must not change a run. */
FILE *__wrap_fopen(const char *path, const char *mode)
{
    if (strstr(path, "/proc/") == path || strstr(path, "/sys/") == path) {
        errno = ENOENT;
        return NULL;
    }
    return __real_fopen(path, mode);
}

int __wrap_fsync(int file)
{
    (void)file;
    fake_sleep(sim_current()->disk_ms);
    return 0;
}

void sim_disk_open(sim *self)
{
    snprintf(self->folder, sizeof self->folder, "%s/rumor-sim-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : P_tmpdir);
    assert_non_null(mkdtemp(self->folder));
    char rescue[sizeof self->folder + 16];
    snprintf(rescue, sizeof rescue, "%s/rescue", self->folder);
    setenv("RUMOR_RESCUE", rescue, 1);
}

void sim_disk_close(sim *self)
{
    (void)remove_tree(self->folder);
}

static uint32_t number_after(const char *path, const char *word)
{
    return (uint32_t)strtoul(strstr(path, word) + strlen(word), NULL, 10);
}

uint32_t sim_checkpoint_step(const sim *self)
{
    char pattern[sizeof self->folder + 64];
    snprintf(pattern, sizeof pattern, "%s/checkpoints/step-*/rank-*.safetensors", self->folder);
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    const Rumor__V1__GridSpec *grid = self->desk.spec->grid;
    uint32_t newest = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        uint32_t step = number_after(files.gl_pathv[i], "/step-");
        uint32_t shards = 0;
        for (size_t j = 0; j < files.gl_pathc; j++) {
            if (number_after(files.gl_pathv[j], "/step-") == step) {
                shards |= 1U << rumor_shard_of(grid, number_after(files.gl_pathv[j], "/rank-"));
            }
        }
        newest = shards + 1 == 1U << rumor_shard_count(grid) ? RUMOR_MAX(newest, step) : newest;
    }
    globfree(&files);
    return newest;
}
